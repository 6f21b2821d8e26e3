"""Verbs that try code on recorded runs."""

import asyncio
import logging
import os
import traceback
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from perdure import DeterminismWarning, InvalidInput, Status
from perdure.authoring.registry import registry
from perdure.cli.importing import import_sources
from perdure.cli.options import (
    PATH,
    import_option,
    json_object_option,
    json_option,
    location,
    run_argument,
    verb,
)
from perdure.cli.output import (
    as_json_text,
    count,
    json_for_terminal,
    note,
    printable,
    shorten,
    show,
    show_json,
    stdout_reserved,
    versioned,
)
from perdure.cli.session import with_client
from perdure.model import codec
from perdure.store.url import locate

if TYPE_CHECKING:
    from perdure.client.checking import Group, Report


@verb()
@import_option
@click.option("--allow-missing", is_flag=True, help="Pass over runs whose code is elsewhere.")
@json_option
def check(imports: tuple[str, ...], allow_missing: bool, as_json: bool) -> None:
    """Replay every unfinished run on this code. Runs no step and writes nothing."""
    from perdure.client import checking

    where = locate(**location())
    with warnings.catch_warnings(action="ignore", category=DeterminismWarning):  # it reports them
        import_sources(imports)
    if not any(registry):
        raise InvalidInput("there is no code to check; name it with --import-workflows")
    logging.getLogger("perdure.workflow").disabled = True
    with stdout_reserved():
        report = asyncio.run(checking.check(where))
    if as_json:
        show_json(report)
    else:
        show("\n".join(map(printable, _lines(report))))
    if not report.has_database:
        note(printable(f"(There is no database at {where} yet.)"))
    if report.diverging or (report.missing and not allow_missing):
        raise click.exceptions.Exit(1)


def _lines(report: "Report") -> list[str]:
    totals = [f"{report.fine:,} fine"]
    for groups, state in (report.diverging, "diverge"), (report.missing, "without code"):
        if groups:
            totals.append(f"{sum(group.count for group in groups):,} {state}{_place(*groups)}")
    lines = ["; ".join(totals)]
    for group in *report.diverging, *report.missing:
        name, more = versioned(group.workflow_name, group.version), group.count > len(group.run_ids)
        lines += ["", f"{count(group.count, 'run')} of {name}{_place(group)}: {group.cause}"]
        lines += [f"  {line}" for line in group.example.splitlines()]
        lines.append(f"  Runs: {', '.join(group.run_ids)}{', ...' if more else ''}")
    if report.warnings:
        lines.append("")
    for hazard in report.warnings:
        name, where = hazard.workflow_name, _relative(hazard.where)
        lines.append(f"warning: {where}: in {name}, {hazard.problem}")
    return lines


def _place(*groups: "Group") -> str:
    where, *others = {group.where for group in groups}
    return f" at {_relative(where)}" if where and not others else ""


def _relative(where: str) -> str:
    return where.removeprefix(os.path.join(os.getcwd(), ""))


@verb()
@run_argument
@click.option(
    "--output", "-o", type=PATH, metavar="FILE", help="Where to write it. Default: stdout."
)
def export(run_id: str, output: str | None) -> None:
    """Write a run's journal as a file for `replay`, without its masked values."""
    text = with_client(lambda client: client.export_workflow(run_id))
    if output is None:
        show(json_for_terminal(text.rstrip("\n")))
    else:
        Path(output).expanduser().write_bytes(text.encode())


@click.command()
@click.argument("file", type=PATH)
@import_option
@json_object_option("--input", "input_data", help="Masked inputs to put back, as a JSON object.")
@json_object_option("--metadata", help="Metadata to put back, as a JSON object.")
@json_option
def replay(file: str, imports: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Run a workflow's code over an export. Runs no step and needs no database."""
    from perdure.client import replaying

    import_sources(imports)
    # Otherwise stdout stays as it is, for a debugger's prompt.
    with stdout_reserved() if as_json else nullcontext():
        done = replaying.replay(file, **values)
    done.result = codec.to_json(done.result)
    if as_json:
        show_json(replace(done, error=codec.to_json(done.error)))
        return
    if done.error is not None:
        note(printable("".join(traceback.format_exception(done.error)).rstrip(), lines=True))
    waits = shorten(", ".join(done.open_calls), 500)
    outcome = {
        Status.SUCCESS: f"returns {shorten(as_json_text(done.result), 500)}",
        Status.FAILED: "fails as it did",
        Status.CANCELLED: "is cancelled",
        Status.WAITING: f"then waits for {waits}" if waits else "then waits",
    }[done.status]
    recorded = f"run {done.run_id} ({done.recorded_status})"
    show(printable(f"{done.workflow_name} repeats what {recorded} recorded, and {outcome}"))
    if done.masked:
        note(
            "(The export has *** in place of masked values; --metadata and --input put them back.)"
        )
