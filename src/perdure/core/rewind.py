"""Takes a run back, for a retry or a resume, and keeps all that does not depend on what is redone.

The history is replayed up to the turn in question. From there the outcomes to redo are withheld,
and each other recorded outcome is delivered again as soon as the code asks for its call. What the
code no longer reaches depended on a withheld outcome, and only that is superseded.
"""

from heapq import heappop, heappush

from perdure.core.execution import TIMERS, Execution
from perdure.core.replay import go_live, offer_calls, replay_entries
from perdure.model.history import History
from perdure.model.journal import (
    Abandoned,
    Called,
    CancelRequested,
    Completed,
    Ended,
    Entry,
    Failed,
    Resumed,
    Rewound,
    Trigger,
)


def rewind(execution: Execution, history: History, now: int) -> None:
    """Leaves the execution live, with the rewind in its new entries."""
    rewound, redo = _plan(history, now)
    tail = history.entries[rewound.to :]
    succeeded = {entry.step for entry in tail if type(entry) is Completed}
    history.add(rewound)
    execution.last_step = history.last_step
    extra = replay_entries(execution, history.entries)
    execution.entries.append(rewound)
    # A step that had succeeded and is done again gets a new id, and so a new idempotency key.
    again = [e for e in tail if type(e) is Called and not (e.step in redo and e.step in succeeded)]
    offered = {call.step for call in again}
    older = [
        c for c in history.unsettled.values() if c.kind not in TIMERS and c.step not in offered
    ]
    offer_calls(execution, [*again, *older])
    execution.record_calls(extra)
    _deliver_again(execution, tail, redo)
    execution.deliver(Resumed(now))
    for entry in execution.entries[1:]:
        history.add(entry)
    go_live(execution, history)


def _plan(history: History, now: int) -> tuple[Rewound, set[int]]:
    entries = history.entries
    to, redo = len(entries), set[int]()
    if history.ended is not None:
        # The first end knows what failed. A later one is a cancel of the run as it lay.
        ended = next(entry for entry in entries if type(entry) is Ended)
        stops = (at for at, e in enumerate(entries) if isinstance(e, CancelRequested | Ended))
        to, redo = next(stops) if ended.cut is None else ended.cut, set(ended.redo)
    from_step = history.resume.from_step if history.resume else None
    turn = calls = 0
    for position, entry in enumerate(entries if from_step else ()):
        if isinstance(entry, Trigger):
            turn, calls = position, 0
        elif type(entry) is Called and entry.step != from_step:
            calls += 1
        elif type(entry) is Called:
            succeeded = any(type(e) is Completed and e.step == from_step for e in entries)
            reseed_after = calls if succeeded and turn <= to else None
            return Rewound(now, min(to, turn), reseed_after), redo | {entry.step}
    return Rewound(now, to), redo


def _deliver_again(execution: Execution, tail: list[Entry], redo: set[int]) -> None:
    """In their recorded order, as far as the code asks for them."""
    outcomes: dict[int, int] = {}
    ready: list[int] = []
    called = {entry.step for entry in tail if type(entry) is Called}
    abandoned = {entry.step for entry in tail if type(entry) is Abandoned}
    for position, entry in enumerate(tail):
        if type(entry) is Completed or type(entry) is Failed:
            # A failure that the workflow never saw would only fail the retry in its turn.
            if entry.step in redo or (type(entry) is Failed and entry.step in abandoned):
                continue
            if entry.step in called:
                outcomes[entry.step] = position
            else:
                ready.append(position)
        elif isinstance(entry, Trigger) and type(entry) is not CancelRequested:
            ready.append(position)
    asked = list(execution.pending.values())
    # Also once the workflow has ended again: what is not copied is lost to the next rewind.
    while True:
        for command in asked:
            if command.step in outcomes:
                heappush(ready, outcomes.pop(command.step))
        if not ready:
            return
        asked = execution.issued = []
        execution.deliver(tail[heappop(ready)])
