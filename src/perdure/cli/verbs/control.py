"""Verbs that change a run's course."""

from typing import Any

import click

from perdure import Client, RunConflict, Status
from perdure.cli.options import input_option, run_argument, verb
from perdure.cli.output import show
from perdure.cli.session import with_client


@verb()
@run_argument
def cancel(run_id: str) -> None:
    """Cancel a run. Its clean-up steps may still run."""

    async def work(client: Client) -> Status:
        accepted = await client.cancel_workflow(run_id)
        status = (await client.get_workflow_status(run_id)).status
        if not accepted:
            raise RunConflict(f"run {run_id} has already ended, as {status}")
        return status

    if with_client(work) is Status.CANCELLED:
        show(f"Run {run_id} is cancelled.")
    else:
        show(f"Run {run_id} will be cancelled once a worker delivers the request.")


@verb()
@run_argument
@click.option(
    "--from",
    "step",
    metavar="STEP",
    help="Also run this step (an id or a name), and what depends on it, again.",
)
def resume(run_id: str, step: str | None) -> None:
    """Go on with a failed, cancelled or suspended run."""
    with_client(lambda client: client.resume_workflow(run_id, step))
    show(f"Run {run_id} is resumed; a worker, or `perdure run` with its id, goes on with it.")


@verb()
@run_argument
@click.option("--from", "step", metavar="STEP", help="The first step to run anew: an id or a name.")
@input_option
@click.option("--run-id", "new_id", metavar="ID", help="The id of the new run.")
def fork(
    run_id: str, step: str | None, input_data: dict[str, Any] | None, new_id: str | None
) -> None:
    """Copy a run up to a step, for workers to go on with, and print the copy's id.

    --input replaces the values that it names.
    """
    show(with_client(lambda c: c.fork_workflow(run_id, step, input_data, new_run_id=new_id)))
