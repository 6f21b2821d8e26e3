"""Decides, from a claimed run's history, how it goes on."""

from collections.abc import Callable

from msgspec.structs import replace

from perdure.core.command import Command, describe
from perdure.core.execution import Execution, Interrupted
from perdure.core.mismatch import Mismatch
from perdure.core.replay import replay
from perdure.core.rewind import rewind
from perdure.model.errors import OutcomeUnknown
from perdure.model.exceptions import error_message
from perdure.model.failure import Failure
from perdure.model.history import History
from perdure.model.journal import (
    TIMERS,
    Abandoned,
    Called,
    CancelRequested,
    Completed,
    Ended,
    Entry,
    Failed,
    Retrying,
    encode_entries,
)
from perdure.model.records import new_token
from perdure.worker import watchdog


class NeedsRepair(Exception):
    """The run is suspended, with this message."""


def restore(
    fresh: Callable[[], Execution], history: History, late: list[Entry], now: int
) -> Execution:
    """Replay the run, and take it back first if it is being retried or resumed."""
    if not goes_back(history):
        execution = fresh()
        execution.wall = now
        replay(execution, history)
        return execution
    for entry in late:
        history.add(entry)
    execution = rewind(fresh, history, now)
    execution.entries[:0] = late
    return execution


def goes_back(history: History) -> bool:
    resume = history.resume
    return history.ended is not None or bool(resume and (resume.from_step or resume.new_input))


def next_generation(execution: Execution, ended: Ended, now: int) -> bytes:
    """The journal with which a run continues as new."""
    old = execution.created
    kept = {name: text for name, text in execution.context.indexed.items() if text is not None}
    created = replace(old, at=now, input=ended.value, seed=new_token(), searchable=kept or None)
    created.last_step = execution.last_step
    return encode_entries([created, *execution.context.unread()])


def is_stale(entry: Entry, execution: Execution) -> bool:
    """A cancel that has been delivered, or word from a child of an earlier generation."""
    if isinstance(entry, Completed | Failed | Retrying):
        return entry.step <= execution.created.last_step
    return type(entry) is CancelRequested and execution.cancelled


def cut_off(execution: Execution, command: Command, now: int) -> Failed:
    key = execution.idempotency_key(command.step)
    problem = f"activity {command.name!r} was cut off, and may have had its effect"
    return Failed(now, command.step, Failure.of(OutcomeUnknown(problem, key)))


def undo_failed(run_id: str, repair: Command) -> NeedsRepair:
    return NeedsRepair(
        f"a saga could not be undone: {repair.preview}. Its other steps are undone. "
        f"`perdure resume {run_id}` tries those again, and then the failure goes on."
    )


def why_suspended(run_id: str, error: BaseException, busy_line: str) -> str:
    again = f"`perdure resume {run_id}`"
    if isinstance(error, Interrupted):
        return (
            f"its code ran for {watchdog.PATIENCE_SECONDS}s without awaiting, at {busy_line}. "
            f"End the loop or move the work into an @activity, then run {again}."
        )
    if isinstance(error, Mismatch | NeedsRepair):
        return str(error)
    cause = f"{type(error).__name__}: {error_message(error)}"
    return f"it cannot go on ({cause}). Once that is mended, run {again}."


def quarantine(run_id: str, history: History, strikes: int) -> NeedsRepair:
    running: dict[int, Called] = {}
    for entry in history.entries:
        if type(entry) is Called and entry.kind not in TIMERS:
            running[entry.step] = entry
        elif isinstance(entry, Completed | Failed | Abandoned):
            running.pop(entry.step, None)
    suspects = ", ".join(describe(call) for call in list(running.values())[:5])
    return NeedsRepair(
        f"its worker died {strikes} times in a row while running {suspects or 'its own code'}. "
        "Look for a crash, an exit or too much memory use there, then run "
        f"`perdure resume {run_id}`."
    )
