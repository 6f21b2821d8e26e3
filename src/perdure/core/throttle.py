"""A cap on how many steps of one run are under way."""

from collections import deque
from typing import TYPE_CHECKING

from perdure.core.command import Command
from perdure.model.journal import Kind, Queued

if TYPE_CHECKING:
    from perdure.core.execution import Execution


class Throttle:
    """Holds back the start and not the call. With a semaphore in the workflow, each later step
    would depend on earlier ones, and so be done again when a failed one is."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._running: set[Command] = set()
        self._held: deque[Command] = deque()

    def let_through(self, execution: "Execution", now: int) -> None:
        """Leaves in `execution.issued` what may start."""
        if len(self._running) + len(self._held) + len(execution.issued) > self.most:
            self._running = {c for c in self._running if not c.done() and not _rests(c)}
        running = self._running
        issued, execution.issued, fresh = execution.issued, [], set()
        for command in issued:
            is_work = command.kind in (Kind.ACTIVITY, Kind.CHILD) and not command.detached
            if not is_work or command.due is not None or command in running:
                execution.issued.append(command)
            else:
                self._held.append(command)
                fresh.add(command)
        while self._held and len(running) < self.most:
            if not (command := self._held.popleft()).done():
                running.add(command)
                execution.issued.append(command)
                fresh.discard(command)
                if command.is_queued:
                    execution.deliver(Queued(now, command.step, False))
        for command in issued:
            if command in fresh and not (command.is_queued or command.done()):
                execution.deliver(Queued(now, command.step, True))


def _rests(command: Command) -> bool:
    """Between attempts on this worker. A delegated step retries alone, and keeps its place."""
    return command.due is not None and not command.is_delegated
