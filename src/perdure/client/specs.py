"""The client's calls for specs and their logs."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING

from perdure.authoring.definition import Definition
from perdure.authoring.registry import registry
from perdure.authoring.signature import check_keys
from perdure.client import describing
from perdure.client.base import ClientBase
from perdure.model import codec
from perdure.model.errors import InvalidInput, RunNotFound, UnknownWorkflow, did_you_mean
from perdure.model.journal import TIMERS, Called, Shown
from perdure.model.limits import check_name
from perdure.model.records import DefinitionInfo
from perdure.model.views import LogPiece
from perdure.store.link import Pace

if TYPE_CHECKING:
    from perdure.specs.builder import SpecBuilder
    from perdure.specs.checks import Problem
    from perdure.specs.model import Spec, Task


class Specs(ClientBase):
    async def deploy_spec(
        self, spec: "Spec | SpecBuilder | str | os.PathLike[str]", *, allow_unknown: bool = False
    ) -> str:
        """Register a spec, or a YAML file's, for any worker to run. Returns its version.

        It is checked against the tasks that workers have registered; `allow_unknown` lets it name
        some that none has yet.
        """
        from perdure.specs.builder import SpecBuilder
        from perdure.specs.checks import require_sound
        from perdure.specs.definition import define
        from perdure.specs.model import Spec
        from perdure.specs.reader import read_pipeline

        link = await self._open()
        known = [*await link.store.definitions(), *(definition.info for definition in registry)]

        def problems(spec: Spec) -> Iterator["Problem"]:
            yield from shell_problems(spec)
            yield from call_problems(spec, known, allow_unknown)

        if isinstance(spec, str | os.PathLike):
            spec = read_pipeline(spec, problems)
        elif isinstance(spec, Spec | SpecBuilder):
            spec = spec.build() if isinstance(spec, SpecBuilder) else spec
            require_sound(spec, problems(spec))
        else:
            raise InvalidInput(
                f"a spec is a Spec, a SpecBuilder or a file's path, not {spec!r:.60}"
            )
        definition = define(spec, from_file=False)
        from perdure.worker.library import store_spec

        await store_spec(link, spec, definition)
        for worker in link.workers:
            worker.expect_specs()
        return definition.version

    async def get_spec(self, name: str, version: str | None = None) -> "Spec":
        from perdure.specs.model import Spec

        store = (await self._open()).store
        wanted = None if version is None else check_name("a version", version)
        if (stored := await store.get_spec(check_name("a spec's name", name), wanted)) is None:
            raise UnknownWorkflow(f"no spec or pipeline is stored as {name!r}")
        return Spec.decode(stored.body)

    async def get_step_logs(self, run_id: str, step: str | int, attempt: int | None = None) -> str:
        """The stored copy of a shell step's output: of one attempt, or of all in turn."""
        pieces = [piece async for piece in self.read_logs(run_id, step)]
        return "".join(piece.text for piece in pieces if attempt in (None, piece.attempt))

    async def read_logs(
        self, run_id: str, step: str | int | None = None, *, follow: bool = False
    ) -> AsyncIterator[LogPiece]:
        """The output of a run's shell steps so far or, with `follow`, until the run stops."""
        store, pace, cursor = (await self._open()).store, Pace(0.2), 0
        name = None if step is None else await self._step_name(run_id, step)
        while True:
            page = await store.read_stream(check_name("a run id", run_id), cursor)
            if page is None:
                raise RunNotFound(run_id)
            cursor += len(page.chunks)
            for chunk in page.chunks:
                if chunk.value is not None and chunk.value.startswith(b'{"log":'):
                    item = codec.stored_to_json(chunk.value)
                    if item.keys() == {"log", "attempt", "text"} and name in (None, item["log"]):
                        yield LogPiece(item["log"], item["attempt"], item["text"])
            if cursor >= page.end or not page.chunks:
                if page.stopped or not follow:
                    return
                await pace.sleep()

    async def _step_name(self, run_id: str, step: str | int) -> str:
        from perdure.specs.model import Spec, walk

        run, journal, _ = await self._journal(run_id)
        history = describing.read_history(journal)
        entries = history.entries if history else []
        calls = {str(e.step): e.name for e in entries if type(e) is Called and e.kind not in TIMERS}
        names = {*calls.values(), *(entry.name for entry in entries if type(entry) is Shown)}
        if step not in names and str(step) not in calls:
            stored = await (await self._open()).store.get_spec(run.lane.name, run.lane.version)
            names |= (
                {node.name for node in walk(Spec.decode(stored.body).steps)} if stored else set()
            )
            if step not in names:
                raise InvalidInput(
                    f"run {run_id} has no step {step!r}.{did_you_mean(str(step), names)}"
                )
        return str(step) if step in names else calls[str(step)]


async def store_pipeline(client: Specs, spec: "Spec", definition: Definition) -> None:
    """Keep this version, so that a run of it can go on after its file has changed."""
    from perdure.worker.library import store_spec

    await store_spec(await client._open(), spec, definition, is_latest=False)


async def stored_pipeline(client: Specs, name: str, version: str) -> Definition:
    from perdure.worker.library import load_stored

    if (stored := await (await client._open()).store.get_spec(name, version)) is None:
        raise UnknownWorkflow(f"no pipeline is stored as {name!r} with the version {version!r}")
    return load_stored(stored)


def shell_problems(spec: "Spec") -> Iterator["Problem"]:
    from perdure.specs.checks import Problem
    from perdure.specs.model import Shell, walk

    for node in walk(spec.steps):
        if type(node) is Shell:
            why = (
                "a deployed spec cannot run commands; put the file in the workers' pipelines folder"
            )
            yield Problem(f'step "{node.name}": {why}', node, "run")


def call_problems(
    spec: "Spec", known: list[DefinitionInfo], allow_unknown: bool, beside: Iterable[str] = ()
) -> Iterator["Problem"]:
    """Its calls, against what is registered and the specs that are deployed `beside` it."""
    from perdure.specs.checks import Problem
    from perdure.specs.model import Child, Task, walk

    tasks = {info.name: info for info in known if info.kind == "activity"}
    workflows = {spec.name, *beside, *(info.name for info in known if info.kind == "workflow")}
    for node in walk(spec.steps):
        try:
            if type(node) is Task and node.task in tasks:
                _check_arguments(node, tasks[node.task])
            elif type(node) is Task and not allow_unknown:
                advice = did_you_mean(node.task, tasks)
                raise InvalidInput(f"no worker has registered the task {node.task!r}.{advice}")
            elif type(node) is Child and node.workflow not in workflows and not allow_unknown:
                advice = did_you_mean(node.workflow, workflows)
                raise InvalidInput(f"no workflow is named {node.workflow!r}.{advice}")
        except InvalidInput as error:
            yield Problem(
                f'step "{node.name}": {error}', node, "task" if type(node) is Task else "workflow"
            )


def _check_arguments(node: "Task", task: DefinitionInfo) -> None:
    from perdure.client.schemas import check_value
    from perdure.specs.expressions import expressions_in

    schema = task.input_schema
    names = list(schema["properties"])
    if len(node.args) > len(names) and not task.takes_more_args:
        raise InvalidInput(f"{task.name} takes {len(names)} arguments, not {len(node.args)}")
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    check_keys(
        task.name, given, None if schema["additionalProperties"] else names, schema["required"]
    )
    fixed = {name: value for name, value in given.items() if not any(expressions_in(value))}
    check_value(f"{task.name}: argument", fixed, schema | {"required": []})
