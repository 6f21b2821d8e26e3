"""What whoever waits for a run gets from its last entry."""

from typing import Any

from perdure.model import codec
from perdure.model.errors import PerdureError, WorkflowCancelled, WorkflowFailed, WorkflowSuspended
from perdure.model.failure import Failure
from perdure.model.journal import Completed, Ended, Entry, Failed, Suspended
from perdure.model.status import Status


def result_of(run_id: str, last: Entry, hint: Any) -> Any:
    match last:
        case Ended(status=Status.SUCCESS):
            return codec.load(last.value, hint, strict=False)
        case Ended(status=Status.FAILED) if last.failure is not None:
            message = f"run {run_id} failed: {last.summary}"
            raise WorkflowFailed(run_id, message) from last.failure.rebuild(masked=True)
        case Ended():
            raise WorkflowCancelled(run_id, f"run {run_id} was cancelled")
        case Suspended():
            raise WorkflowSuspended(run_id, f"run {run_id} is suspended: {last.reason}")
    raise PerdureError(f"the journal of run {run_id!r} does not end as its status says")


def report(run_id: str, step: int, ended: Ended) -> Entry:
    """A child's end, as the outcome of its parent's step."""
    if ended.status is Status.SUCCESS:
        return Completed(ended.at, step, ended.value)
    if ended.status is Status.FAILED and ended.failure is not None:
        return Failed(ended.at, step, ended.failure)
    cancelled = WorkflowCancelled(run_id, f"run {run_id} was cancelled")
    return Failed(ended.at, step, Failure.of(cancelled))
