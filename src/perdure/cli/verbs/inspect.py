"""Verbs that look into one run."""

from perdure import Client, Event, RunStatus, Status, StepInfo
from perdure.cli.options import json_option, run_argument, verb
from perdure.cli.output import (
    as_json_text,
    printable,
    shorten,
    show,
    show_json,
    show_table,
    took,
    versioned,
)
from perdure.cli.progress import details
from perdure.cli.session import how_to_decide, with_client
from perdure.model import codec
from perdure.model.status import FINISHED

_MOST_STEPS = 50


@verb()
@run_argument
@json_option
def status(run_id: str, as_json: bool) -> None:
    """Show a run and its steps."""

    async def work(client: Client) -> RunStatus:
        run = await client.get_workflow_status(run_id)
        if not as_json and any(step.kind == "approval" for step in run.steps):
            _add_decisions(run.steps, await client.get_workflow_events(run_id))
        return run

    run = with_client(work)
    run.input_data, run.result = codec.to_json(run.input_data), codec.to_json(run.result)
    if as_json:
        show_json(run)
        return
    show_table(None, [fact for fact in _facts(run).items() if fact[1]])
    if run.steps:
        show("")
        show_steps(run.steps)
    if any(step.kind == "approval" and step.status is Status.WAITING for step in run.steps):
        show("\n" + printable(how_to_decide(run_id)))
    # A traceback ends with the error, and a suspension's reason has several lines.
    if explanation := run.traceback or (run.status is Status.SUSPENDED and run.error):
        show("\n" + printable(explanation.rstrip(), lines=True))


def _add_decisions(steps: list[StepInfo], trail: list[Event]) -> None:
    """An approval's step succeeds whatever the answer, so its line must give the answer."""
    answers = {}
    for event in trail:
        data = event.event_data
        if event.event_type == "approval_timed_out":
            answers[data["step_id"]] = "timed out"
        elif event.event_type == "approval_decided":
            verdict = "approved" if data["approved"] else "rejected"
            answers[data["step_id"]] = f"{verdict} by {data['by']}" if data["by"] else verdict
    for step in steps:
        if step.status is Status.SUCCESS and step.step_id in answers:
            step.arguments = f"({answers[step.step_id]}) {step.arguments}"


def _facts(run: RunStatus) -> dict[str, object]:
    return {
        "Run": run.run_id,
        "Workflow": versioned(run.workflow_name, run.version),
        "Parent": run.parent_run_id,
        "Forked from": run.forked_from,
        "Status": run.status,
        "Cancel": run.cancel_requested and run.status not in FINISHED and "requested",
        "Waiting for": run.waiting_for,
        "Queue": run.queue,
        "Created": run.created_at,
        "Started": run.started_at,
        "Finished": run.finished_at,
        "Took": took(run.started_at, run.finished_at),
        "Retries": run.retry_count and f"{run.retry_count} of {run.max_retries}",
        "Input": shorten(as_json_text(run.input_data), 500),
        "Variables": run.variables and shorten(as_json_text(run.variables), 500),
        "Searchable": run.searchable and as_json_text(run.searchable),
        "Metadata": run.metadata and as_json_text(run.metadata),
        "Result": run.status is Status.SUCCESS and shorten(as_json_text(run.result), 500),
        "Error": run.status is not Status.SUSPENDED and shorten(run.error, 500),
    }


def _step_detail(step: StepInfo) -> str | None:
    detail = shorten(step.error or step.arguments)
    return f"run {step.child_run_id} {detail}" if step.child_run_id else detail


def show_steps(steps: list[StepInfo]) -> None:
    def interest(at: int) -> tuple[bool, bool]:
        return bool(steps[at].error), steps[at].status is not Status.SUCCESS

    shown = [steps[at] for at in sorted(sorted(range(len(steps)), key=interest)[-_MOST_STEPS:])]
    rows = [
        (
            step.step_id or None,
            step.name
            if step.kind in ("activity", "step", step.name)
            else f"{step.kind} {step.name}",
            step.status,
            step.attempts,
            took(step.started_at, step.finished_at),
            _step_detail(step),
        )
        for step in shown
    ]
    show_table(["STEP", "NAME", "STATUS", "ATTEMPTS", "TOOK", "DETAIL"], rows)
    if len(shown) < len(steps):
        show(f"{len(shown)} of {len(steps):,} steps; `status --json` has all.")


@verb()
@run_argument
@json_option
def events(run_id: str, as_json: bool) -> None:
    """Show a run's audit trail, oldest first."""
    trail = with_client(lambda client: client.get_workflow_events(run_id))
    if as_json:
        show_json(trail)
    else:
        rows = [(event.timestamp, event.event_type, details(event)) for event in trail]
        show_table(["TIME", "EVENT", "DETAIL"], rows)


@verb()
@run_argument
@json_option
def why(run_id: str, as_json: bool) -> None:
    """Say what a run is doing or waiting for."""
    answer = with_client(lambda client: client.why(run_id))
    if as_json:
        show_json({"why": answer})
    else:
        show(printable(answer))
