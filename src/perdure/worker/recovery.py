"""Decides, from a claimed run's history, how it goes on."""

from perdure.core.command import describe
from perdure.core.execution import TIMERS, Execution, Interrupted
from perdure.core.mismatch import Mismatch
from perdure.core.replay import replay
from perdure.core.rewind import rewind
from perdure.model.exceptions import error_message
from perdure.model.history import History
from perdure.model.journal import Abandoned, Called, Completed, Entry, Failed
from perdure.worker import watchdog


class NeedsRepair(Exception):
    """The run is suspended, with this message."""


def restore(execution: Execution, history: History, late: list[Entry], now: int) -> bool:
    """Replay the run. Returns whether it was also taken back, for a retry or a resume."""
    execution.wall = now
    resume = history.resume
    if history.ended is None and not (resume is not None and resume.from_step):
        replay(execution, history)
        return False
    for entry in late:
        history.add(entry)
    rewind(execution, history, now)
    execution.entries[:0] = late
    return True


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
