"""One run's workflow code: a trigger goes in, and the calls that follow from it come out."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import cached_property
from hashlib import sha256
from heapq import heappop, heappush
from random import Random
from typing import Any

from msgspec import Raw

from perdure.core.blame import Blame
from perdure.core.command import Command, calling_line
from perdure.core.draws import Draws
from perdure.core.loop import Callback, Task, WorkflowLoop
from perdure.core.recall import Recall
from perdure.core.throttle import Throttle
from perdure.model.errors import InvalidInput, JournalTooLong
from perdure.model.failure import Failure
from perdure.model.history import load_metadata, turn_name
from perdure.model.journal import (
    NULL,
    TIMERS,
    Abandoned,
    Called,
    CancelRequested,
    Completed,
    Created,
    Delegated,
    Ended,
    Entry,
    Failed,
    Indexed,
    Kind,
    Message,
    Patched,
    Queued,
    Resumed,
    ResumeRequested,
    Retrying,
    Started,
    Trigger,
    Undoing,
)
from perdure.model.limits import MAX_CALLS
from perdure.model.status import CANCELLED, SUCCESS, Status
from perdure.model.times import FOREVER_SECONDS, SECOND, describe_duration

log = logging.getLogger("perdure")

Body = Callable[["Execution"], Coroutine[Any, Any, bytes]]
AT_ONCE = 1  # the due time of what need not wait


class Interrupted(BaseException):
    """Stops workflow code that does not yield."""


class ContinueAsNew(BaseException):
    """Ends this generation of a run. Its one argument is the next one's stored input."""


class Execution:
    """Live and replayed triggers take the same path, `take_turn`, so they cannot differ.

    New journal entries collect in `entries`. The owner commits them, with what is in `outbox`, and
    only then carries out `issued` and stops `abandoned`.
    """

    # Few runs need these, and the others pay nothing for a default that stays on the class.
    ended: Ended | None = None
    error: BaseException | None = None
    recall: Recall | None = None
    throttle: Throttle | None = None
    replaying = False
    copying = False  # a rewind is delivering again what had already happened
    cancelled = False
    wall = 0  # real time, where that is later than `now`: new timers count from it
    # Futures to resolve when their predicates hold, and what each one stands for.
    conditions: dict[asyncio.Future[None], tuple[Callable[[], object], str]] | None = None
    _patches: dict[str, bool] | None = None
    _blame: Blame | None = None
    _winding_down = False
    _trigger: Trigger  # the latest
    _messages = 0
    _random: Random | None = None

    def __init__(self, run_id: str, name: str, created: Created, body: Body) -> None:
        self.run_id = run_id
        self.name = name
        self.created = created
        self.metadata = load_metadata(created)
        self.loop = WorkflowLoop(self)  # type: ignore[abstract]
        self.entries: list[Entry] = []
        self.issued: list[Command] = []
        self.abandoned: list[Command] = []
        self.outbox: list[object] = []
        self.pending: dict[int, Command] = {}
        self.results: list[Any] = []  # each activity's decoder, then its stored result
        self.asked: list[Command] = []  # in this turn
        self.due: list[tuple[int, int]] = []
        self.context: Any = None  # the authoring layer's view of it, which receives messages
        self.main: Task | None = None
        self.now = created.at  # the recorded time of the latest trigger
        self.position = 0  # how many entries of the history are behind
        self.turn = 0  # the position of the latest trigger
        self.last_step = created.last_step
        self._body = body
        self._calls = 0

    @cached_property
    def early_messages(self) -> list[Message]:
        """Those that an earlier generation left unread."""
        return []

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
                "go on with ctx.continue_as_new(), or hand parts of the job to child workflows"
            )
        loop = self.loop
        command = Command(loop=loop)
        command.number = loop.numbers = loop.numbers + 1
        command.kind = kind
        command.name = name
        command.digest = digest
        command.preview = preview
        command.decode = decode
        command.detail = detail
        command.step = 0
        command.due = None
        self.asked.append(command)
        if self.replaying:
            command.where = calling_line()
        return command

    def start_timer(self, seconds: float, is_sleep: bool, fire: Callback) -> Command:
        micros = round(min(seconds, FOREVER_SECONDS) * SECOND)
        kind = Kind.SLEEP if is_sleep else Kind.TIMEOUT
        return self.issue(kind, kind, str(micros), describe_duration(micros / SECOND), None, fire)

    def abandon(self, command: Command) -> None:
        if not self.loop.closed and self.pending.pop(command.step, None) is not None:
            self.abandoned.append(command)
            self.record(Abandoned(self.now, command.step))

    def record(self, note: Entry) -> None:
        if not self.replaying:
            self.entries.append(note)
            self.position += 1

    def send(self, item: object) -> None:
        """Have something stored together with this turn, the first time that it is taken."""
        if not (self.replaying or (self.copying and type(item) is not Indexed)):
            self.outbox.append(item)

    def patched(self, change: str) -> bool:
        if self._patches is None:
            self._patches = {}
        if change not in self._patches:
            recall = self.recall
            marked = recall is not None and change in recall.patches
            past_end = recall is None or len(self.asked) >= recall.calls_ahead
            self._patches[change] = marked or past_end
            if (marked and not self.replaying) or (past_end and not marked):
                self.entries.append(Patched(self.now, change))
                self.position += 1
        return self._patches[change]

    def until(self, predicate: Callable[[], object], what: str) -> asyncio.Future[None]:
        if self.conditions is None:
            self.conditions = {}
        future = self.loop.create_future()
        self.conditions[future] = predicate, what
        return future

    def elapsed(self) -> float:
        return (self.now - self.created.at) / SECOND

    def random(self) -> Random:
        if self._random is None:
            self._random = Draws(self.seed)
        return self._random

    def seed(self) -> str:
        """The same here on every replay, and new after a step before this point is redone."""
        turn, calls = turn_name(self._trigger, self._messages), len(self.asked)
        redraws = self.recall.redraws if self.recall else ()
        generations = [r.generation for r in redraws if r.turn == turn and r.calls <= calls]
        return f"{self.created.seed}:{turn}:{generations}"

    def undoing(self, saga: int, error: BaseException) -> None:
        self.record(Undoing(self.now, saga))
        self._blamer().undoing(self.turn, error)

    def key_of(self, step: int) -> str:
        """No other step of any run has this key, not even under a run id that is used again."""
        return sha256(f"{self.created.seed}:{step}:{self.run_id}".encode()).hexdigest()[:32]

    def idempotency_key(self, step: int) -> str:
        """A run that is one step of another has that step's key."""
        return self.created.call.key if self.created.call else self.key_of(step)

    @property
    def caller_id(self) -> str:
        """The run whose code has called its steps."""
        created = self.created
        return created.parent.run_id if created.call and created.parent else self.run_id

    def attempt_at(self, step: int) -> int:
        """The number of the step's next attempt."""
        failed = 0 if self.recall is None else self.recall.failed_attempts.get(step, 0)
        return failed + 1 + (self.created.call.failed_attempts if self.created.call else 0)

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
            if asked := self.asked:
                self.asked = []
                self.record_calls(asked)
        else:
            self.position += 1
            self.note(entry)

    def take_turn(self, trigger: Trigger) -> None:
        """Hand the code exactly one trigger and run it until it can go no further."""
        if trigger.at > self.now:
            self.now = trigger.at
        self.turn = self.position
        self.position += 1
        self._trigger = trigger
        if type(trigger) is Completed:
            self._complete(trigger)
        elif type(trigger) is Started:
            work = self._body(self) if trigger.timeout is None else self._limited(trigger.timeout)
            self.main = self.loop.create_task(work, context=Context(), name=self.name)
        else:
            self._interrupt(trigger)
        self._drain()
        if self.main is not None and self.main.done() and self.ended is None:
            self._wind_down(self.main)

    def record_calls(self, commands: list[Command]) -> None:
        """A call that was cancelled within its own turn never happened."""
        now, recall = self.now, self.recall
        for command in commands:
            if command.done():
                continue
            if recall is not None and recall.offered and (before := recall.take(command)):
                step, due = before.step, before.due
            else:
                step = self.last_step = self.last_step + 1
                due = command.due
                if due is None and command.kind in _TIMED and command.digest:
                    due = max(now, self.wall) + int(command.digest)
            self.entries.append(
                Called(now, step, command.kind, command.name, command.digest, command.preview, due)
            )
            self.position += 1
            self.bind(command, step, due)
            self.issued.append(command)

    def bind(self, command: Command, step: int, due: int | None) -> None:
        command.step = step
        self.pending[step] = command
        if due is not None:
            self._set_due(command, due)
        if self._blame is not None and command.kind not in TIMERS:
            self._blame.acted()

    def note(self, entry: Entry) -> None:
        """Apply an entry that workflow code does not see."""
        if type(entry) is Retrying:
            if (command := self.pending.get(entry.step)) is not None:
                failed = self.past().failed_attempts
                failed[entry.step] = failed.get(entry.step, 0) + 1
                command.failures += 1
                self._set_due(command, entry.due)
        elif type(entry) is Queued and entry.step in self.pending:
            self.pending[entry.step].is_queued = entry.waits
        elif type(entry) is Delegated and entry.step in self.pending:
            self.pending[entry.step].is_delegated = True
        elif type(entry) is ResumeRequested or type(entry) is Resumed:
            for command in self.pending.values():
                if command.kind is Kind.REPAIR:
                    self._set_due(command, AT_ONCE)
                elif type(entry) is Resumed and command.kind is Kind.ACTIVITY:
                    command.due, command.failures = None, 0
                elif type(entry) is Resumed and command.kind in _TIMEOUTS and command.digest:
                    self._set_due(command, entry.at + int(command.digest))

    def past(self) -> Recall:
        if self.recall is None:
            self.recall = Recall()
        return self.recall

    def next_due(self) -> Command | None:
        """The pending timer or retry that comes first."""
        while self.due:
            due, step = self.due[0]
            command = self.pending.get(step)
            if command is not None and command.due == due:
                return command
            heappop(self.due)
        return None

    def close(self) -> None:
        self.replaying = True  # which keeps the workflow's logger silent
        self.loop.close()
        # Without these cycles, a finished run is freed at once and not by the garbage collector.
        self.context = self.main = None
        if self.pending:
            for command in self.pending.values():
                command.ignore_outcome()
        else:
            self.loop.owner = None

    # Inside a turn

    def _drain(self) -> None:
        loop = self.loop
        loop.drain()
        while self.conditions and not loop.interrupted:
            loop.call_soon(self._check_conditions, context=Context())
            before = len(self.conditions), loop.numbers
            loop.drain()
            if before == (len(self.conditions), loop.numbers):
                break
        if loop.interrupted:
            raise Interrupted

    def _check_conditions(self) -> None:
        assert self.conditions is not None
        for future, (predicate, _) in list(self.conditions.items()):
            try:
                if not (future.done() or predicate()):
                    continue
                if not future.done():
                    future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            del self.conditions[future]

    def _blamer(self) -> Blame:
        if self._blame is None:
            self._blame = Blame()
        return self._blame

    def _set_due(self, command: Command, due: int) -> None:
        command.due = due
        heappush(self.due, (due, command.step))

    def _complete(self, outcome: Completed) -> None:
        command = self.pending.pop(outcome.step, None)
        if command is None:
            return  # it ended after the workflow gave up on it
        decode = command.decode
        if command.due is not None and command.kind in _TIMEOUTS and outcome.value == NULL:
            self._blamer().timed_out(outcome.step, self.turn)
        if decode is None:
            command.set_result(None)
            if command.detail is not None:
                self.loop.ready.append(command.detail)
            return
        try:
            command.set_result(decode(outcome.value))
        except InvalidInput as error:  # not the type that the caller asked for
            command.set_exception(error)
        else:
            if command.kind is _ACTIVITY:
                self.results += decode, outcome.value

    def _interrupt(self, trigger: Trigger) -> None:
        """The triggers that most runs never see."""
        if type(trigger) is Failed:
            if (command := self.pending.pop(trigger.step, None)) is not None:
                error = trigger.failure.rebuild()
                self._blamer().failed(trigger.step, self.turn, error, trigger.failure)
                command.set_exception(error)
                command.ignore_outcome()
        elif isinstance(trigger, Message):
            self._messages += 1
            if self.context is None:
                self.early_messages.append(trigger)
            else:
                self.loop.call_soon(self.context.receive, trigger, context=Context())
        elif type(trigger) is CancelRequested and not self.cancelled and self.main is not None:
            self.cancelled = True
            self._blamer().stopped(self.turn)
            self.main.cancel()

    async def _limited(self, timeout: float) -> bytes:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await self._body(self)
        except TimeoutError:
            if not limit.expired():
                raise
            after = describe_duration(timeout)
            raise TimeoutError(f"workflow {self.name!r} timed out after {after}") from None

    def _wind_down(self, main: Task) -> None:
        """End what the workflow left behind, as `asyncio.run` does. Clean-up may run steps."""
        loop = self.loop
        error = asyncio.CancelledError() if main.cancelled() else main.exception()
        if not self._winding_down:
            self._winding_down = True
            if error is not None:
                self._blamer().stopped(self.turn)
            if len(loop.tasks) == 1 and loop.tasks[0] is main:
                loop.tasks = []
            else:
                for task in loop.live_tasks():
                    task.cancel()
        while loop.ready or (loop.generators and not loop.live_tasks() and loop.close_generators()):
            self._drain()
        if loop.tasks and loop.live_tasks():
            return
        succeeded = not self.cancelled and (error is None or type(error) is ContinueAsNew)
        if (self.pending or self.asked) and self._has_work_left(succeeded):
            return
        if not succeeded:
            self.error = error
            self.ended = self._unsuccessful_end(error)
        elif error is None:
            self.ended = Ended(self.now, SUCCESS, Raw(main.result()))
        else:
            self.ended = Ended(self.now, Status.PENDING, Raw(error.args[0]))

    def _has_work_left(self, succeeded: bool) -> bool:
        """A step that was called and never awaited is still work that was asked for."""
        left = False
        for command in [*self.pending.values(), *self.asked]:
            if succeeded and command.kind in _WORK and not (command.awaited or command.detached):
                left = left or not command.done()
            elif not command.detached:
                command.cancel()
        return left

    def _unsuccessful_end(self, error: BaseException | None) -> Ended:
        blame = self._blamer()
        cut, redo = blame.rewind_point(None if self.cancelled else error)
        failure = blame.failure_of(error) if isinstance(error, Exception) else None
        if self.cancelled:
            return Ended(self.now, CANCELLED, NULL, failure, cut, redo)
        assert error is not None
        return Ended(self.now, Status.FAILED, NULL, failure or Failure.of(error), cut, redo)


_ACTIVITY = Kind.ACTIVITY
_WORK = frozenset({Kind.ACTIVITY, Kind.CHILD})
# The digest of these is their duration in microseconds, if they have one.
_TIMEOUTS = frozenset({Kind.TIMEOUT, Kind.APPROVAL})
_TIMED = _TIMEOUTS | {Kind.SLEEP}
