"""`perdure run`: one run, served by this process to its end."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import perdure
from perdure import Client, InvalidInput, RunNotFound, RunStatus, Status
from perdure.authoring.definition import Definition
from perdure.cli.importing import import_source, import_target, is_pipeline
from perdure.cli.logs import configure_logging, leave_out_ending
from perdure.cli.options import PATH, import_option, input_option, location, metadata_option, verb
from perdure.cli.output import count, local_time, note, printable, show_json, stdout_reserved
from perdure.cli.progress import as_steps_start, progress
from perdure.cli.session import command, how_to_decide, with_client
from perdure.cli.verbs.start import result_of, start_run
from perdure.client.starting import new_run_id
from perdure.model.status import STOPPED

if TYPE_CHECKING:
    from perdure.cli.pipeline import PipelineFile


@verb()
@click.argument("target", type=PATH)
@input_option
@click.option("--run-id", metavar="ID", help="The same id goes on where that run stopped.")
@metadata_option
@import_option
def run(
    target: str,
    imports: tuple[str, ...],
    input_data: dict[str, Any] | None,
    run_id: str | None,
    metadata: dict[str, Any] | None,
) -> None:
    """Run a pipeline or a workflow here, and print its result as JSON.

    TARGET is pipeline.yaml, file.py:name or module:name.
    """
    configure_logging()
    with stdout_reserved():
        for source in imports:
            import_source(source)
        pipeline = None
        if is_pipeline(target):
            from perdure.cli.pipeline import PipelineFile

            pipeline = PipelineFile(target)
        definition = pipeline.definition if pipeline else import_target(target)
        # A pipeline's run may be of an earlier version, with other parameters.
        if run_id is None or (input_data is not None and pipeline is None):
            definition.check_input(input_data or {})
        run_id = new_run_id(time.time_ns() // 1000) if run_id is None else run_id
        leave_out_ending(run_id)
        code = (word for source in imports for word in ("--import-workflows", source))
        again = command("run", target, *code, "--run-id", run_id)
        work = partial(_run, definition, pipeline, input_data, run_id, metadata, again)
        result = with_client(work, create=True)
    show_json(result)


async def _run(
    definition: Definition,
    pipeline: "PipelineFile | None",
    input_data: dict[str, Any] | None,
    run_id: str,
    metadata: dict[str, Any] | None,
    again: str,
    client: Client,
) -> Any:
    earlier = None
    with suppress(RunNotFound):
        earlier = await client.get_workflow_status(run_id)
    # Checked before a worker exists, so that a refused request runs and stores nothing.
    if earlier is None:
        definition.check_input(input_data or {})
    elif earlier.workflow_name != definition.name:
        raise InvalidInput(f"run {run_id!r} already exists, as a run of {earlier.workflow_name!r}")
    if pipeline is not None:
        definition = await pipeline.prepare(client, earlier)
    start = partial(start_run, client, definition, input_data, run_id=run_id, metadata=metadata)
    if earlier is not None and input_data is not None:
        await start()

    began = time.monotonic()
    if earlier is None or earlier.status not in STOPPED:
        batches = pipeline.watch(client, run_id) if pipeline else client.watch_workflow(run_id)
        if earlier is not None:
            await anext(batches)
            note(f"Going on with run {run_id} of {definition.name}.")
            if await client.list_approvals(run_id=run_id, limit=1):
                note(printable(how_to_decide(run_id)))
        async with _serving(run_id, again, pipeline.others if pipeline else None):
            if earlier is None:
                await start()  # beside the worker, so that no other takes it first
                note(f"Started run {run_id} of {definition.name}.")
            with progress(definition.name, earlier.steps if earlier else []) as report:
                async for events in batches:
                    report(as_steps_start(events))
                    if any(event.event_type == "approval_requested" for event in events):
                        note(printable(how_to_decide(run_id)))
    if pipeline is not None:
        await pipeline.show_summary(client, run_id)
    result = await result_of(client, run_id, f", then {again}")
    note(await _summary(client, run_id, earlier, time.monotonic() - began))
    return result


@asynccontextmanager
async def _serving(run_id: str, again: str, pipelines: list[str] | None) -> AsyncIterator[None]:
    worker = perdure.Worker(**location(), pipelines=pipelines).serve_only(run_id)
    await worker.start()
    try:
        yield
    except asyncio.CancelledError:
        note("Stopping once the running steps end. Press Ctrl-C again to cut them short.")
        with suppress(asyncio.CancelledError):
            await worker.stop()
        note(printable(f"Interrupted. To go on: {again}"))
        raise
    finally:
        await worker.stop()


async def _summary(client: Client, run_id: str, earlier: RunStatus | None, seconds: float) -> str:
    finished = f"Run {run_id} finished in {seconds:.2f}s"
    if earlier is None:
        return f"{finished}."
    # Compared at the end, since a resume from a step gives up some of what was recorded.
    kept = _succeeded(earlier) & _succeeded(await client.get_workflow_status(run_id))
    reused = f"reused {count(len(kept), 'recorded step')}"
    if earlier.status is Status.SUCCESS and earlier.finished_at:
        return (
            f"Run {run_id} had already finished, at {local_time(earlier.finished_at)}: {reused} "
            "and ran nothing. This is the result of that time; for a fresh one, change --run-id."
        )
    return f"{finished}; {reused}."


def _succeeded(status: RunStatus) -> set[int]:
    return {step.step_id for step in status.steps if step.status is Status.SUCCESS}
