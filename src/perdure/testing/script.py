"""One case of an exploration: where it crashes, how it orders steps, and the story of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from perdure.model.journal import (
    TIMERS,
    Begun,
    Called,
    CancelRequested,
    Completed,
    Ended,
    Entry,
    Failed,
    Kind,
    Message,
    Retrying,
    decode_entries,
)
from perdure.model.writes import Turn, Write
from perdure.worker.steps import Attempt

_USUAL, _HOLD_BACK = 0, 1


class _Held(NamedTuple):
    """The start of an attempt, or the arrival of its outcome."""

    call: str
    attempt: Attempt
    outcome: Entry | None
    go: Callable[[], None]

    def __str__(self) -> str:
        return f"the {'outcome' if self.outcome else 'start'} of {self.call}"


class Script:
    """Each point at which things could go another way has a number, and option 0 is the usual one.

    Steps start and end one at a time, so a scenario passes the same points whenever it is run.
    """

    def __init__(self, choices: Mapping[int, int]) -> None:
        # How many options each point had.
        self.points: list[int] = []
        # Each line, and whether it tells of a disturbance.
        self.story: list[tuple[str, bool]] = []
        self._choices = choices
        self._arrived: list[_Held] = []
        self._queue: list[_Held] = []
        self._held_back: list[_Held] = []
        self._calls: dict[tuple[str, int], Called] = {}
        self._begun: set[tuple[str, int]] = set()

    def _choose(self, options: int) -> int:
        choice = self._choices.get(len(self.points), _USUAL)
        self.points.append(options)
        return choice if choice < options else _USUAL

    @property
    def disturbances(self) -> int:
        return sum(disturbs for _, disturbs in self.story)

    def tell(self, line: str, disturbs: bool = False) -> None:
        self.story.append((line, disturbs))

    # Races

    def hold(self, attempt: Attempt, outcome: Entry | None, go: Callable[[], None]) -> None:
        call = f"{attempt.name}({attempt.command.preview})"
        self._arrived.append(_Held(call, attempt, outcome, go))

    def release(self) -> bool:
        """Let one thing happen. False if nothing is held."""
        # Runs are claimed in the order of their ids, which differ from case to case.
        self._arrived.sort(key=lambda h: (h.attempt.command.step, h.call))
        queue = self._queue = [h for h in self._queue + self._arrived if not h.attempt.stopped]
        self._arrived = []
        choice = self._choose(len(queue) + 1) if len(queue) > 1 else _USUAL
        if choice == _HOLD_BACK:
            self.tell(f"RACE: {queue[0]} comes last", True)
            self._held_back.append(queue.pop(0))
            return True
        if choice != _USUAL:
            queue.insert(0, queue.pop(choice - 1))
            self.tell(f"RACE: {queue[0]} comes first", True)
        if not (queue := queue or self._held_back):
            return False
        if not (held := queue.pop(0)).attempt.stopped:
            self._let_happen(held)
        return True

    def _let_happen(self, held: _Held) -> None:
        attempt = held.attempt
        if held.outcome is None:
            which = attempt.idempotency_key, attempt.attempt
            again = " again, with the same idempotency key" if which in self._begun else ""
            number = f" (attempt {attempt.attempt})" if attempt.attempt > 1 else ""
            self._begun.add(which)
            self.tell(f"{held.call} runs{again}{number}")
        held.go()

    # Crashes

    def crashes_before(self, writes: Sequence[Write]) -> bool:
        if not (news := self._describe(writes)) or self._choose(2) == _USUAL:
            return False
        self.tell(f"CRASH before this is recorded: {news}", True)
        return True

    def crashes_after(self, writes: Sequence[Write]) -> bool:
        if not (news := self._describe(writes)):
            return False
        self.tell(f"recorded: {news}")
        if crashes := self._choose(2) != _USUAL:
            self.tell("CRASH", True)
        return crashes

    def _describe(self, writes: Sequence[Write]) -> str:
        """Empty for a commit whose loss no workflow could notice."""
        return "; ".join(
            line
            for turn in writes
            if type(turn) is Turn
            for entry in decode_entries(turn.body)
            if (line := self._line(turn.run_id, entry))
        )

    def _line(self, run_id: str, entry: Entry) -> str | None:
        if type(entry) is Called:
            self._calls[run_id, entry.step] = entry
            verb = "calls" if entry.kind in (Kind.ACTIVITY, Kind.CHILD) else "waits for"
            return None if entry.kind is Kind.SAGA else f"{verb} {_name(entry)}"
        if isinstance(entry, Completed | Failed | Retrying | Begun):
            if (call := self._calls.get((run_id, entry.step))) is None or call.kind is Kind.SAGA:
                return None
            if isinstance(entry, Failed | Retrying):
                return f"{_name(call)} failed"
            done = "is over" if call.kind in TIMERS else "returned"
            return f"{_name(call)} {'begins' if type(entry) is Begun else done}"
        if isinstance(entry, Message):
            return f"got the message {entry.name!r}"
        if type(entry) is CancelRequested:
            return "got a cancel"
        return f"a run ends as {entry.status}" if type(entry) is Ended else None


def _name(call: Called) -> str:
    return f"{call.name}({call.preview})" if call.kind in TIMERS else call.name
