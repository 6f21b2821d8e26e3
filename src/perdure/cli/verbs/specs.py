"""Verbs for pipelines and specs."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import click

import perdure
from perdure import Client, InvalidInput, LogPiece
from perdure.authoring.registry import registry
from perdure.cli.importing import import_source, import_sources
from perdure.cli.options import PATH, import_option, json_option, run_argument, verb
from perdure.cli.output import as_json_text, count, note, printable, show, stdout_reserved
from perdure.cli.session import with_client
from perdure.client.specs import call_problems, shell_problems

if TYPE_CHECKING:
    from perdure import Spec
    from perdure.specs.checks import Problem

_LONGEST_LINE = 64 * 1024
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def _specs_in(path: str, more: Callable[["Spec"], Iterable["Problem"]]) -> list["Spec"]:
    from perdure.specs.checks import require_sound
    from perdure.specs.reader import read_pipeline

    if not path.endswith(".py"):
        return [read_pipeline(os.path.expanduser(path), more)]
    with stdout_reserved():
        values = list(vars(import_source(path)).values())
    specs = [value for value in values if isinstance(value, perdure.Spec)]
    # A spec that was built from a builder beside it counts once.
    specs += [value.build() for value in values if isinstance(value, perdure.SpecBuilder)]
    by_name: dict[str, Spec] = {}
    for spec in specs:
        require_sound(spec, more(spec))
        if by_name.setdefault(spec.name, spec) != spec:
            raise InvalidInput(f"{path} has two different specs named {spec.name!r}")
    if not by_name:
        raise InvalidInput(f"{path} has no Spec or SpecBuilder at its top level")
    return list(by_name.values())


@verb()
@click.argument("files", metavar="FILE...", type=PATH, nargs=-1)
@click.option("--schema", is_flag=True, help="Print the JSON Schema of pipeline files instead.")
@import_option
def validate(files: tuple[str, ...], schema: bool, imports: tuple[str, ...]) -> None:
    """Check pipelines and specs without running them. It needs no database.

    With --import-workflows, calls to that code are checked too.
    """
    from perdure.specs.model import walk
    from perdure.specs.schema import pipeline_schema

    if schema == bool(files):
        raise click.UsageError("Give either files or --schema.", click.get_current_context())
    if schema:
        show(as_json_text(pipeline_schema(), 2))
    import_sources(imports)
    calls = partial(call_problems, known=[d.info for d in registry], allow_unknown=True)
    problems: list[str] = []
    for path in files:
        try:
            for spec in _specs_in(path, calls):
                size = count(sum(1 for _ in walk(spec.steps)), "step")
                show(printable(f"{path}: {spec.name} is valid: {size}, version {spec.version}"))
        except InvalidInput as error:
            problems += getattr(error, "problems", [str(error)])
    if problems:
        raise perdure.InvalidSpec(problems)


@verb()
@click.argument("file", type=PATH)
@click.option("--allow-unknown", is_flag=True, help="Accept tasks that no worker has registered.")
@import_option
def deploy(file: str, allow_unknown: bool, imports: tuple[str, ...]) -> None:
    """Register specs for any worker to run, and print each one's name and version.

    FILE is YAML without `run:` steps, or Python with Spec or SpecBuilder objects.
    """
    import_sources(imports)
    specs: list[Spec] = []

    async def check(client: Client) -> None:
        stored = await client.list_definitions()

        def problems(spec: "Spec") -> list["Problem"]:
            known = [*stored, *(definition.info for definition in registry)]
            found = call_problems(spec, known, allow_unknown, {each.name for each in beside})
            return [*shell_problems(spec), *found]

        beside = _specs_in(file, lambda _: ()) if file.endswith(".py") else []
        specs.extend(_specs_in(file, problems))

    async def register(client: Client) -> None:
        for spec in specs:
            show(printable(f"{spec.name} {await client.deploy_spec(spec, allow_unknown=True)}"))

    # All are checked first, so that a refused file stores nothing.
    with_client(check)
    with_client(register, create=True)


class _Lines:
    """Holds back the start of a line until it ends, or another step or attempt writes."""

    def __init__(self, *, named: bool) -> None:
        self._named = named
        self._step, self._attempt, self._open = "", 0, ""

    def add(self, piece: LogPiece) -> None:
        if (piece.step, piece.attempt) != (self._step, self._attempt):
            self.finish()
            self._step, self._attempt = piece.step, piece.attempt
        text = self._open + piece.text
        end = text.rfind("\n") + 1 if len(text) < _LONGEST_LINE else len(text)
        self._show(text[:end])
        self._open = text[end:]

    def finish(self) -> None:
        self._show(self._open)
        self._open = ""

    def _show(self, text: str) -> None:
        if text:
            again = f" ({self._attempt})" * (self._attempt > 1)
            prefix = f"{self._step}{again} | " if self._named else ""
            lines = re.split(r"\r\n|\n|\r", _COLOUR.sub("", text).removesuffix("\n").rstrip("\r"))
            show("\n".join("\t".join(map(printable, (prefix + x).split("\t"))) for x in lines))


@verb()
@run_argument
@click.argument("step", required=False)
@click.option("--follow", "-f", is_flag=True, help="Go on until the run stops.")
@json_option
def logs(run_id: str, step: str | None, follow: bool, as_json: bool) -> None:
    """Print the output of a run's shell steps, or of one."""

    async def work(client: Client) -> None:
        lines, piece = _Lines(named=step is None), None
        try:
            async for piece in client.read_logs(run_id, step, follow=follow):
                if as_json:
                    show(as_json_text(piece))
                else:
                    lines.add(piece)
        finally:
            lines.finish()
        if piece is None and not as_json:
            note("No output is stored. Only shell steps have any; other code logs on its worker.")

    with_client(work)
