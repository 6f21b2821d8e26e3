"""Brings an execution to where its history ends."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice

from perdure.core.command import Command, identity
from perdure.core.execution import TIMERS, Execution
from perdure.model.history import History
from perdure.model.journal import Called, Entry, Trigger


def replay(execution: Execution, history: History) -> None:
    """Raises `Mismatch` if the code does not repeat the history. Afterwards it is live."""
    extra = replay_entries(execution, history.entries)
    execution.last_step = history.last_step
    go_live(execution, history)
    execution.record_calls(extra)


def go_live(execution: Execution, history: History) -> None:
    offer_calls(execution, (c for c in history.unsettled.values() if c.kind not in TIMERS))
    execution.failed_attempts = history.failed_attempts
    execution.issued = list(execution.pending.values())
    execution.abandoned = []


def replay_entries(execution: Execution, entries: Sequence[Entry]) -> list[Command]:
    """Returns the calls that the last turn makes beyond those recorded."""
    starts = [at for at, entry in enumerate(entries) if isinstance(entry, Trigger)]
    for entry in entries[: starts[0] if starts else None]:
        execution.note(entry)
    execution.replaying = True
    extra: list[Command] = []
    for start, end in zip(starts, [*starts[1:], len(entries)], strict=False):
        trigger, rest = entries[start], entries[start + 1 : end]
        assert isinstance(trigger, Trigger)
        execution.position = start
        execution.take_turn(trigger)
        calls = [entry for entry in rest if type(entry) is Called]
        following = islice(entries, end, None) if end < len(entries) else None
        extra = execution.match_calls(execution.collect(), calls, following)
        if len(calls) < len(rest):
            for entry in rest:
                execution.note(entry)
    execution.position = len(entries)
    execution.replaying = False
    return extra


def offer_calls(execution: Execution, calls: Iterable[Called]) -> None:
    """Let new calls take the step ids of these, where they are the same calls."""
    execution.earlier_calls = {}
    for call in calls:
        execution.earlier_calls.setdefault(identity(call), deque()).append(call)
