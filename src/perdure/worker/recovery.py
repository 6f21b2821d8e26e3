"""Decides, from a claimed run's history, how it goes on."""

from perdure.core.command import describe
from perdure.core.execution import TIMERS, Execution
from perdure.core.replay import replay
from perdure.core.rewind import rewind
from perdure.model.history import History
from perdure.model.journal import Abandoned, Called, Completed, Failed


class NeedsRepair(Exception):
    """The run is suspended, with this message."""


def restore(execution: Execution, history: History, now: int) -> None:
    """Replay the run, and take it back first if it is being retried or resumed."""
    execution.wall = now
    resume = history.resume
    if history.ended is not None or (resume is not None and resume.from_step):
        rewind(execution, history, now)
    else:
        replay(execution, history)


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
