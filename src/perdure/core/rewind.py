"""Takes a run back, for a retry or a resume, and keeps all that does not depend on what is redone.

The history is replayed up to the turn in question. From there the outcomes to redo are withheld,
and each other recorded outcome is delivered again as soon as the code asks for its call. What the
code no longer reaches depended on a withheld outcome, and only that is superseded.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

from msgspec.structs import replace

from perdure.core.execution import Execution
from perdure.core.mismatch import Mismatch
from perdure.core.replay import go_live, look_back, replay_entries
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
    Kind,
    Patched,
    Resumed,
    Rewound,
    Trigger,
    Undoing,
)


class _Plan(NamedTuple):
    to: int
    redo: frozenset[int]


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
        if _awaits_repair(history.entries):
            raise Mismatch(
                "it cannot go back into a saga that is only partly undone. "
                f"`perdure resume {execution.run_id}`, without --from, finishes that first."
            )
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


def _awaits_repair(entries: list[Entry]) -> bool:
    repairs = {e.step for e in entries if type(e) is Called and e.kind is Kind.REPAIR}
    return bool(repairs - {entry.step for entry in entries if type(entry) is Completed})


def _plan(history: History) -> _Plan:
    entries, resume = history.entries, history.resume
    to, redo = len(entries), frozenset[int]()
    if history.ended is not None:
        # The first end knows what failed. A later one is a cancel of the run as it lay.
        ended = next(entry for entry in entries if type(entry) is Ended)
        # A cancel whose undo steps have not all succeeded cannot be taken back yet.
        stop = Ended if _awaits_repair(entries) else (CancelRequested, Ended)
        stops = (at for at, entry in enumerate(entries) if isinstance(entry, stop))
        to, redo = next(stops) if ended.cut is None else ended.cut, frozenset(ended.redo)
    if resume is not None and resume.new_input:
        to = 1
    if resume is not None and resume.from_step and (found := history.turn_of(resume.from_step)):
        return _Plan(min(to, found[0]), redo | {resume.from_step})
    return _Plan(to, redo)


def _carry_out(execution: Execution, history: History, plan: _Plan, now: int) -> None:
    kept, tail = history.entries[: plan.to], history.entries[plan.to :]
    execution.wall = now
    look_back(execution, history, history.redraws_after_rewind())
    extra = replay_entries(execution, kept)
    marks, execution.entries = execution.entries, []
    execution.position = len(kept)
    for entry in Rewound(now, plan.to), *marks:
        execution.deliver(entry)
    # A step that had succeeded and is done again gets a new id, and so a new idempotency key.
    redone = {entry.step for entry in tail if type(entry) is Completed} & plan.redo
    again = [replace(e, step=0) if e.step in redone else e for e in tail if type(e) is Called]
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
    end = next((at for at, entry in enumerate(tail) if type(entry) is Ended), len(tail))
    asked, recall = list(execution.pending.values()), execution.past()
    # Also once the workflow has ended again: what is not copied is lost to the next rewind.
    while True:
        for command in asked:
            if command.step in outcomes:
                heappush(ready, outcomes.pop(command.step))
        if not ready:
            return
        asked = execution.issued = []
        entry = tail[position := heappop(ready)]
        # What came too late for the code to see has not had its effects yet.
        execution.copying = position < end and getattr(entry, "step", 0) not in abandoned
        # Code that may yet be handed its old outcomes must take its old way.
        recall.calls_ahead = float("inf") if outcomes and execution.copying else 0
        execution.deliver(entry)
