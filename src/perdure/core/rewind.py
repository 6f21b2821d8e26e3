"""Takes a run back, for a retry or a resume, and keeps all that does not depend on what is redone.

The history is replayed up to the turn in question. From there the outcomes to redo are withheld,
and each other recorded outcome is delivered again as soon as the code asks for its call. What the
code no longer reaches depended on a withheld outcome, and only that is superseded.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

from perdure.core.execution import Execution
from perdure.core.replay import go_live, replay_entries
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
    Patched,
    Resumed,
    Rewound,
    Trigger,
    Undoing,
)


class _Plan(NamedTuple):
    to: int
    redo: frozenset[int]
    reseed_after: int | None = None


def rewind(fresh: Callable[[], Execution], history: History, now: int) -> Execution:
    """Returns a live execution, with the rewind in its new entries, and updates the history."""
    plan = _plan(history)
    while True:
        execution = fresh()
        _carry_out(execution, history, plan, now)
        # Where the code no longer comes to undo a saga, it would count on steps that were undone.
        lost = _sagas(history.entries[plan.to :]) - _sagas(execution.entries) - plan.redo
        if not lost:
            break
        begun = [
            at for at, e in enumerate(history.entries) if type(e) is Completed and e.step in lost
        ]
        plan = _Plan(min([plan.to, *begun]), plan.redo | lost)
    for entry in execution.entries:
        history.add(entry)
    go_live(execution, history)
    return execution


def _sagas(entries: list[Entry]) -> set[int]:
    return {entry.step for entry in entries if type(entry) is Undoing}


def _plan(history: History) -> _Plan:
    entries, resume = history.entries, history.resume
    to, redo = len(entries), frozenset[int]()
    if history.ended is not None:
        # The first end knows what failed. A later one is a cancel of the run as it lay.
        ended = next(entry for entry in entries if type(entry) is Ended)
        stops = (at for at, e in enumerate(entries) if isinstance(e, CancelRequested | Ended))
        to, redo = next(stops) if ended.cut is None else ended.cut, frozenset(ended.redo)
    if resume is not None and resume.new_input:
        to = 1
    from_step = resume.from_step if resume else None
    turn = calls = 0
    for position, entry in enumerate(entries if from_step else ()):
        if isinstance(entry, Trigger):
            turn, calls = position, 0
        elif type(entry) is Called and entry.step != from_step:
            calls += 1
        elif type(entry) is Called:
            succeeded = any(type(e) is Completed and e.step == from_step for e in entries)
            return _Plan(
                min(to, turn), redo | {entry.step}, calls if succeeded and turn <= to else None
            )
    return _Plan(to, redo)


def _carry_out(execution: Execution, history: History, plan: _Plan, now: int) -> None:
    kept, tail = history.entries[: plan.to], history.entries[plan.to :]
    execution.wall, execution.last_step = now, history.last_step
    extra = replay_entries(execution, kept)
    marks, execution.entries = execution.entries, []
    execution.position = len(kept)
    for entry in Rewound(now, plan.to, plan.reseed_after), *marks:
        execution.deliver(entry)
    # A step that had succeeded and is done again gets a new id, and so a new idempotency key.
    redone = {entry.step for entry in tail if type(entry) is Completed} & plan.redo
    again = [entry for entry in tail if type(entry) is Called and entry.step not in redone]
    recall = execution.past()
    recall.offer([*again, *(c for c in history.unsettled.values() if c.kind not in TIMERS)])
    recall.patches.update(entry.change for entry in tail if type(entry) is Patched)
    execution.copying = True
    execution.record_calls(extra)
    _deliver_again(execution, tail, plan.redo)
    execution.copying = False
    execution.deliver(Resumed(now))


def _deliver_again(execution: Execution, tail: list[Entry], redo: frozenset[int]) -> None:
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
    asked, recall = list(execution.pending.values()), execution.past()
    # Also once the workflow has ended again: what is not copied is lost to the next rewind.
    while True:
        for command in asked:
            if command.step in outcomes:
                heappush(ready, outcomes.pop(command.step))
        if not ready:
            return
        # Code that may yet be handed its old outcomes must take its old way.
        recall.calls_ahead = float("inf") if outcomes else 0
        asked = execution.issued = []
        execution.deliver(tail[heappop(ready)])
