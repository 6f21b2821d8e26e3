"""`perdure start`: stores a run for workers to serve."""

import asyncio
from typing import Any

import click

from perdure import (
    Client,
    InvalidInput,
    PerdureError,
    RunConflict,
    UnknownWorkflow,
    WorkflowError,
    WorkflowFailed,
)
from perdure.cli.importing import import_sources
from perdure.cli.options import duration_option, import_option, input_option, metadata_option, verb
from perdure.cli.output import note, printable, show, show_json
from perdure.cli.session import command, with_client
from perdure.model import codec

IF_UNKNOWN = "Start a worker that has it, or pass --import-workflows or --allow-unknown."


@verb()
@click.argument("name")
@input_option
@click.option("--run-id", metavar="ID", help="Starting the same id again joins that run.")
@click.option("--wait", is_flag=True, help="Then wait, and print the result as JSON.")
@duration_option("--delay", default="0", help="Begin later, as in 90s, 5m, 2h or 3d.")
@click.option("--allow-unknown", is_flag=True, help="Accept a name that no worker has registered.")
@metadata_option
@click.option("--queue", metavar="NAME", help="Instead of the workflow's own queue.")
@click.option("--priority", type=int, default=0, help="From -1000 to 1000; higher goes first.")
@click.option("--key", metavar="KEY", help="Such as a tenant: keys take turns, and can be limited.")
@click.option("--version", metavar="VERSION", help="Instead of the latest version.")
@import_option
def start(
    name: str, input_data: object, wait: bool, imports: tuple[str, ...], **options: Any
) -> None:
    """Start a run for workers to serve, and print its id."""
    import_sources(imports)

    async def work(client: Client) -> None:
        run_id = await start_run(client, name, input_data, **options)
        show(run_id)
        if wait:
            try:
                show_json(await result_of(client, run_id))
            except asyncio.CancelledError:
                note(printable(f"The run goes on; see {command('status', run_id)}."))
                raise

    with_client(work, create=bool(imports or options["allow_unknown"]))


async def start_run(client: Client, workflow: object, input_data: object, **options: Any) -> str:
    try:
        return await client.start_workflow(workflow, input_data, **options)
    except UnknownWorkflow as error:
        source, _, name = str(workflow).rpartition(":")
        if source.endswith(".py"):  # as `run` takes it
            way = command("start", name, "--import-workflows", source)
            raise InvalidInput(f"start takes a workflow's name alone: {way}") from None
        raise InvalidInput(f"{error} {IF_UNKNOWN}") from None
    except RunConflict as error:
        raise InvalidInput(f"{error}; use another --run-id") from None


async def result_of(client: Client, run_id: str, then: str = "") -> Any:
    """The result as plain JSON, or an error that tells how to go on."""
    try:
        return codec.to_json(await client.get_workflow_result(run_id))
    except WorkflowError as error:
        lines = [str(error), f"To go on: {command('resume', run_id)}{then}"]
        if isinstance(error, WorkflowFailed):
            lines.insert(1, f"For the traceback: {command('status', run_id)}")
        raise PerdureError("\n".join(lines)) from None
