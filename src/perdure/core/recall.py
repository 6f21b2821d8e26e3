"""What a run's past offers to its code. A run that has never left memory has none of this."""

from collections import deque
from collections.abc import Container, Iterable

from perdure.core.command import Command, Identity, identity
from perdure.model.history import Redraw
from perdure.model.journal import Called


class Recall:
    __slots__ = (
        "calls_ahead",
        "child_ids",
        "failed_attempts",
        "offered",
        "patches",
        "redraws",
        "settled",
        "used_ids",
    )

    def __init__(self) -> None:
        # Recorded calls whose step ids a new call takes over, if it is the same call.
        self.offered: dict[Identity, deque[Called]] = {}
        self.failed_attempts: dict[int, int] = {}  # by step, over the run's whole life
        self.child_ids: dict[int, str] = {}  # by step
        self.used_ids: Container[str] = ()  # of all children so far
        self.redraws: list[Redraw] = []
        # The changes that the journal marks, up to and including the turn that is being replayed.
        self.patches: set[str] = set()
        # How many recorded calls the turn has yet to reach before the journal ends.
        self.calls_ahead: float = 0
        # Digests of calls that all have outcomes, so that replay needs no copy of their arguments.
        self.settled: set[str] = set()

    def offer(self, calls: Iterable[Called]) -> None:
        self.offered = {}
        for call in calls:
            self.offer_too(call)

    def offer_too(self, call: Called) -> None:
        self.offered.setdefault(identity(call), deque()).append(call)

    def child_id(self, call: Identity, nth: int) -> str | None:
        """The child that the turn's nth such call stands for, if it has been started before."""
        equals = self.offered.get(call, ())
        return self.child_ids.get(equals[nth].step) if nth < len(equals) else None

    def take(self, command: Command) -> Called | None:
        key = identity(command)
        if (equals := self.offered.get(key)) is None:
            return None
        if len(equals) == 1:
            del self.offered[key]
        call = equals.popleft()
        return call if call.step else None  # without an id, it only keeps its equals in line
