"""Brings an execution to where its history ends."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice

from perdure.core.command import Command, Identity, identity
from perdure.core.execution import Execution
from perdure.core.mismatch import explain
from perdure.model.history import History, Redraw
from perdure.model.journal import TIMERS, Called, Completed, Entry, Failed, Patched, Trigger


def replay(execution: Execution, history: History) -> None:
    """Raises `Mismatch` if the code does not repeat the history. Afterwards it is live."""
    look_back(execution, history, history.redraws)
    extra = replay_entries(execution, history.entries)
    go_live(execution, history)
    execution.record_calls(extra)


def look_back(execution: Execution, history: History, redraws: list[Redraw]) -> None:
    """Give a fresh execution what it needs from all of the journal, superseded or not."""
    execution.last_step, recall = history.last_step, execution.past()
    recall.child_ids, recall.redraws = history.child_ids, redraws
    recall.used_ids = set(history.child_ids.values())


def go_live(execution: Execution, history: History) -> None:
    recall = execution.past()
    recall.offer(call for call in history.unsettled.values() if call.kind not in TIMERS)
    recall.failed_attempts, recall.calls_ahead = history.failed_attempts, 0
    execution.issued = list(execution.pending.values())
    execution.abandoned = []


def replay_entries(execution: Execution, entries: Sequence[Entry]) -> list[Command]:
    """Returns the calls that the last turn makes beyond those recorded."""
    starts = [at for at, entry in enumerate(entries) if isinstance(entry, Trigger)]
    for entry in entries[: starts[0] if starts else None]:
        execution.note(entry)
    recall = execution.past()
    recall.settled, recall.calls_ahead = _settled(entries), float("inf")
    execution.replaying = True
    extra: list[Command] = []
    for start, end in zip(starts, [*starts[1:], len(entries)], strict=False):
        trigger, rest = entries[start], entries[start + 1 : end]
        assert isinstance(trigger, Trigger)
        calls = [entry for entry in rest if type(entry) is Called]
        notes = rest if len(calls) < len(rest) else ()
        if notes:
            recall.patches.update(note.change for note in notes if type(note) is Patched)
        if end == len(entries):
            recall.settled, recall.calls_ahead = set(), len(calls)
        if recall.child_ids:
            recall.offer(calls)
        execution.position = start
        execution.take_turn(trigger)
        asked, execution.asked = execution.asked, []
        alone = len(asked) == len(calls) == 1 and not asked[0].done()
        if alone and identity(asked[0]) == identity(calls[0]):
            execution.bind(asked[0], calls[0].step, calls[0].due)
        elif asked or calls:
            following = islice(entries, end, None) if end < len(entries) else None
            extra = _match(execution, asked, calls, following)
        for entry in notes:
            execution.note(entry)
    execution.position = len(entries) + len(execution.entries)
    execution.replaying, recall.settled = False, set()
    return extra


def _settled(entries: Sequence[Entry]) -> set[str]:
    open_calls: dict[int, str] = {}
    digests = set()
    for entry in entries:
        if type(entry) is Called:
            open_calls[entry.step] = entry.digest
        elif type(entry) is Completed or type(entry) is Failed:
            digests.add(open_calls.pop(entry.step, ""))
    return digests.difference(open_calls.values())


def _match(
    execution: Execution,
    asked: list[Command],
    recorded: Sequence[Called],
    following: Iterable[Entry] | None,
) -> list[Command]:
    """Pair a turn's calls with the recorded ones, by identity and not by position.

    Returns those left over, which only the last turn may have: it has nothing `following`.
    """
    unasked: dict[Identity, deque[Called]] = {}
    for call in recorded:
        unasked.setdefault(identity(call), deque()).append(call)
    extra = []
    for command in asked:
        if command.done():
            continue
        if equals := unasked.get(identity(command)):
            call = equals.popleft()
            execution.bind(command, call.step, call.due)
        else:
            extra.append(command)
    left = (call for calls in unasked.values() for call in calls)
    missing = min(left, key=lambda call: call.step, default=None)
    if missing or (extra and following is not None):
        assert execution.main is not None
        alike = [c for c in extra if missing and c.name == missing.name] or extra
        after = next((e for e in following or () if type(e) is Called), None)
        raise explain(execution.run_id, execution.main, alike[0] if alike else None, missing, after)
    return extra
