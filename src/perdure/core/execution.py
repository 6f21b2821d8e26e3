"""One run's workflow code: a trigger goes in, and the calls that follow from it come out."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextvars import Context
from hashlib import sha256
from heapq import heappop, heappush
from random import Random
from typing import Any

from msgspec import Raw

from perdure.core.blame import Blame
from perdure.core.command import Command, Identity, calling_line, identity
from perdure.core.loop import Callback, Task, WorkflowLoop
from perdure.core.mismatch import explain
from perdure.model.errors import JournalTooLong
from perdure.model.failure import Failure
from perdure.model.history import load_metadata
from perdure.model.journal import (
    NULL,
    Abandoned,
    Called,
    CancelRequested,
    Completed,
    Created,
    Ended,
    Entry,
    Failed,
    Kind,
    Resumed,
    Retrying,
    Rewound,
    Started,
    Trigger,
)
from perdure.model.limits import MAX_CALLS
from perdure.model.status import Status
from perdure.model.times import FOREVER_SECONDS, SECOND, describe_duration

log = logging.getLogger("perdure")

Body = Callable[["Execution"], Coroutine[Any, Any, bytes]]
TIMERS = frozenset({Kind.SLEEP, Kind.TIMEOUT})


class Interrupted(BaseException):
    """Stops workflow code that does not yield."""


class Execution:
    """Live and replayed triggers take the same path, `take_turn`, so they cannot differ.

    New journal entries collect in `entries`. The owner commits them and only then carries out
    `issued` and stops `abandoned`.
    """

    def __init__(self, run_id: str, name: str, created: Created, body: Body) -> None:
        self.run_id = run_id
        self.name = name
        self.created = created
        self.metadata = load_metadata(created)
        self.loop = WorkflowLoop(self)  # type: ignore[abstract]
        self.entries: list[Entry] = []
        self.issued: list[Command] = []
        self.abandoned: list[Command] = []
        self.pending: dict[int, Command] = {}
        self.ended: Ended | None = None
        self.error: BaseException | None = None
        self.results: list[tuple[Callable[[Raw], Any], Raw]] = []
        self.context: Any = None  # the authoring layer's view of this execution
        self.replaying = False
        self.cancelled = False
        self.now = created.at  # the recorded time of the latest trigger
        self.wall = 0  # real time, where that is later: new timers count from it
        self.position = 0  # how many entries of the history are behind
        self.last_step = 0
        self.earlier_calls: dict[Identity, deque[Called]] = {}
        self.failed_attempts: dict[int, int] = {}  # by step, over the run's whole life
        self.main: Task | None = None
        self._body = body
        self._asked: list[Command] = []
        self._calls = 0
        self._due: list[tuple[int, int]] = []
        self._blame = Blame()
        self._winding_down = False
        self._seed = f"{created.seed}"
        self._next_seed: tuple[int, int] | None = None
        self._random: Random | None = None

    # What workflow code calls

    def issue(
        self,
        kind: Kind,
        name: str,
        digest: str,
        preview: str,
        decode: Callable[[Raw], Any] | None,
        detail: Any,
    ) -> Command:
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise JournalTooLong(
                f"a run can make at most {MAX_CALLS:,} calls (steps and timers); "
                "give each step more work, or split the job into several runs"
            )
        command = Command(self.loop, kind, name, digest, preview, decode, detail)
        self._asked.append(command)
        if self.replaying:
            command.where = calling_line()
        if self._next_seed is not None:
            self._reseed_if_due()
        return command

    def start_timer(self, seconds: float, is_sleep: bool, fire: Callback) -> Command:
        micros = round(min(seconds, FOREVER_SECONDS) * SECOND)
        kind = Kind.SLEEP if is_sleep else Kind.TIMEOUT
        return self.issue(kind, kind, str(micros), describe_duration(micros / SECOND), None, fire)

    def abandon(self, command: Command) -> None:
        if not self.loop.closed and self.pending.pop(command.step, None) is not None:
            self.abandoned.append(command)
            self._record(Abandoned(self.now, command.step))

    def elapsed(self) -> float:
        return (self.now - self.created.at) / SECOND

    def random(self) -> Random:
        if self._random is None:
            self._random = Random(self._seed)
        return self._random

    def key_of(self, step: int) -> str:
        """No other step of any run has this key, not even under a run id that is used again."""
        return sha256(f"{self.created.seed}:{step}:{self.run_id}".encode()).hexdigest()[:32]

    def report(self, context: dict[str, Any]) -> None:
        if not self.replaying:
            error = type(context.get("exception")).__name__
            log.warning("run %s: %s (%s)", self.run_id, context.get("message"), error)

    # What the owner calls

    def deliver(self, entry: Entry) -> None:
        """Record something that has just happened, and act on it."""
        self.entries.append(entry)
        if isinstance(entry, Trigger):
            self.take_turn(entry)
            self.record_calls(self.collect())
        else:
            self.position += 1
            self.note(entry)

    def take_turn(self, trigger: Trigger) -> None:
        """Hand the code exactly one trigger and run it until it can go no further."""
        self.now = max(self.now, trigger.at)
        self._blame.turn = self.position
        self.position += 1
        if self._next_seed is not None:
            self._reseed_if_due()
        if type(trigger) is Completed:
            self._complete(trigger)
        elif type(trigger) is Failed:
            self._fail(trigger)
        elif type(trigger) is Started:
            self.main = self.loop.create_task(self._run(trigger), context=Context())
        elif type(trigger) is CancelRequested:
            self._cancel()
        self.loop.drain()
        if self.loop.interrupted:
            raise Interrupted
        if self.main is not None and self.main.done() and self.ended is None:
            self._wind_down(self.main)

    def collect(self) -> list[Command]:
        """The calls of the last turn. One that was cancelled within it never happened."""
        asked, self._asked = self._asked, []
        return [command for command in asked if not command.done()]

    def record_calls(self, commands: Iterable[Command]) -> None:
        now = self.now
        for command in commands:
            earlier = self.earlier_calls.get(identity(command)) if self.earlier_calls else None
            if earlier:
                before = earlier.popleft()
                step, due = before.step, before.due
            else:
                step = self.last_step = self.last_step + 1
                due = command.due
                if due is None and command.kind in TIMERS:
                    due = max(now, self.wall) + int(command.digest)
            call = Called(
                now, step, command.kind, command.name, command.digest, command.preview, due
            )
            self.entries.append(call)
            self.position += 1
            self._bind(command, call)
            self.issued.append(command)

    def match_calls(
        self, asked: list[Command], recorded: Sequence[Called], following: Iterable[Entry] | None
    ) -> list[Command]:
        """Pair a replayed turn's calls with the recorded ones, by identity and not by position.

        Returns those left over, which only the last turn may have: it has nothing `following`.
        """
        if len(asked) == len(recorded) == 1 and identity(asked[0]) == identity(recorded[0]):
            self._bind(asked[0], recorded[0])
            return []
        unasked: dict[Identity, deque[Called]] = {}
        for call in recorded:
            unasked.setdefault(identity(call), deque()).append(call)
        extra = []
        for command in asked:
            if equals := unasked.get(identity(command)):
                self._bind(command, equals.popleft())
            else:
                extra.append(command)
        missing = min((c for calls in unasked.values() for c in calls), key=_step, default=None)
        if missing or (extra and following is not None):
            assert self.main is not None
            alike = [c for c in extra if missing and c.name == missing.name] or extra
            after = next((e for e in following or () if type(e) is Called), None)
            raise explain(self.run_id, self.main, alike[0] if alike else None, missing, after)
        return extra

    def note(self, entry: Entry) -> None:
        """Apply an entry that workflow code does not see."""
        if type(entry) is Retrying:
            if (command := self.pending.get(entry.step)) is not None:
                self.failed_attempts[entry.step] = self.failed_attempts.get(entry.step, 0) + 1
                command.failures += 1
                self._set_due(command, entry.due)
        elif type(entry) is Rewound and entry.reseed_after is not None:
            self._next_seed = entry.at, entry.reseed_after
        elif type(entry) is Resumed:
            self._next_seed = entry.at, 0
            for command in self.pending.values():
                if command.kind is Kind.TIMEOUT:
                    self._set_due(command, entry.at + int(command.digest))
                elif command.kind is Kind.ACTIVITY:
                    command.due, command.failures = None, 0

    def next_due(self) -> Command | None:
        """The pending timer or retry that comes first."""
        while self._due:
            due, step = self._due[0]
            command = self.pending.get(step)
            if command is not None and command.due == due:
                return command
            heappop(self._due)
        return None

    def close(self) -> None:
        for command in self.pending.values():
            command.ignore_outcome()
        self.replaying = True  # which keeps the workflow's logger silent
        self.loop.close()
        # Without these cycles, a finished run is freed at once and not by the garbage collector.
        self.context = self.main = self.error = None
        if not self.pending:
            self.loop.owner = None

    # Inside a turn

    def _record(self, entry: Entry) -> None:
        if not self.replaying:
            self.entries.append(entry)
            self.position += 1

    def _bind(self, command: Command, call: Called) -> None:
        command.step = call.step
        self.pending[call.step] = command
        if call.due is not None:
            self._set_due(command, call.due)
        if call.kind not in TIMERS:
            self._blame.acted()

    def _set_due(self, command: Command, due: int) -> None:
        command.due = due
        heappush(self._due, (due, command.step))

    def _reseed_if_due(self) -> None:
        assert self._next_seed is not None
        generation, after = self._next_seed
        if len(self._asked) >= after:
            self._seed, self._next_seed = f"{self.created.seed}:{generation}", None
            if self._random is not None:
                self._random.seed(self._seed)

    def _complete(self, outcome: Completed) -> None:
        command = self.pending.pop(outcome.step, None)
        if command is None:
            return  # it ended after the workflow gave up on it
        if command.decode is not None:
            self.results.append((command.decode, outcome.value))
            command.set_result(command.decode(outcome.value))
            return
        command.set_result(None)
        if command.detail is not None:
            self.loop.ready.append(command.detail)
        if command.kind is Kind.TIMEOUT:
            self._blame.timed_out(outcome.step)

    def _fail(self, outcome: Failed) -> None:
        command = self.pending.pop(outcome.step, None)
        if command is not None:
            error = outcome.failure.rebuild()
            self._blame.failed(outcome.step, error, outcome.failure)
            command.set_exception(error)
            command.ignore_outcome()

    def _cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            self._blame.stopped()
            assert self.main is not None
            self.main.cancel()

    async def _run(self, started: Started) -> bytes:
        if started.timeout is None:
            return await self._body(self)
        try:
            async with asyncio.timeout(started.timeout) as limit:
                return await self._body(self)
        except TimeoutError:
            if not limit.expired():
                raise
            after = describe_duration(started.timeout)
            raise TimeoutError(f"workflow {self.name!r} timed out after {after}") from None

    def _wind_down(self, main: Task) -> None:
        """End what the workflow left behind, as `asyncio.run` does. Clean-up may run steps."""
        loop = self.loop
        if not self._winding_down:
            self._winding_down = True
            self._blame.stopped()
            for task in loop.live_tasks():
                task.cancel()
        while loop.ready or (not loop.live_tasks() and loop.close_generators()):
            loop.drain()
            if loop.interrupted:
                raise Interrupted
        if loop.live_tasks():
            return
        error = asyncio.CancelledError() if main.cancelled() else main.exception()
        succeeded = error is None and not self.cancelled
        if self.pending or self._asked:
            unfinished = False
            for command in [*self.pending.values(), *self._asked]:
                # A step that was called and never awaited is still work that was asked for.
                if succeeded and not command.awaited and command.kind not in TIMERS:
                    unfinished = unfinished or not command.done()
                else:
                    command.cancel()
            if unfinished:
                return
        if succeeded:
            self.ended = Ended(self.now, Status.SUCCESS, Raw(main.result()))
        else:
            self.error = error
            self.ended = self._unsuccessful_end(error)

    def _unsuccessful_end(self, error: BaseException | None) -> Ended:
        cut, redo = self._blame.rewind_point(None if self.cancelled else error)
        failure = self._blame.failure_of(error) if isinstance(error, Exception) else None
        if self.cancelled:
            return Ended(self.now, Status.CANCELLED, NULL, failure, cut, redo)
        assert error is not None
        return Ended(self.now, Status.FAILED, NULL, failure or Failure.of(error), cut, redo)


def _step(call: Called) -> int:
    return call.step
