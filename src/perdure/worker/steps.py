"""Runs attempts at activities, within the worker's caps, and reports how each one ended."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Protocol

from msgspec import Raw

from perdure.authoring.activity import Activity
from perdure.authoring.attempt import ActivityContext, make_current, running_thread, start_attempt
from perdure.authoring.streams import dump_chunk
from perdure.core.command import Command
from perdure.core.execution import Execution
from perdure.core.loop import running_loop
from perdure.model import codec
from perdure.model.errors import ActivityAborted, OutcomeUnknown, UnstorableValue
from perdure.model.failure import Failure
from perdure.model.journal import Completed, Entry, Failed, Retrying, Tick
from perdure.model.masking import Metadata
from perdure.model.times import SECOND

log = logging.getLogger("perdure")


class Holder(Protocol):
    """The run that an attempt belongs to."""

    def attempt_ended(self, attempt: "Attempt", outcome: Entry) -> None: ...
    def attempt_emitted(self, attempt: "Attempt", value: bytes) -> None: ...
    def record_begun(self, attempt: "Attempt") -> Awaitable[None]: ...


class Attempt(ActivityContext):
    def __init__(self, execution: Execution, command: Command, holder: Holder) -> None:
        self.name = command.name
        self.attempt = execution.attempt_at(command.step)
        self.execution = execution
        self.command = command
        self.holder = holder
        self.stopped = False
        self.task: asyncio.Task[Any] | None = None  # while it runs

    def emit(self, value: Any) -> None:
        data = dump_chunk(value)
        if (task := self.task) is None:
            return  # a thread that has outlived its attempt
        if running_loop() is task.get_loop():
            self.holder.attempt_emitted(self, data)
        else:
            task.get_loop().call_soon_threadsafe(self.holder.attempt_emitted, self, data)

    @property
    def run_id(self) -> str:
        return self.execution.caller_id

    @property
    def idempotency_key(self) -> str:
        return self.execution.idempotency_key(self.command.step)

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.execution.metadata)

    @property
    def _tick(self) -> Tick | None:
        return self.execution.created.tick

    @property
    def _masking(self) -> Metadata:
        return self.execution.metadata

    def stop(self) -> None:
        """Its outcome, if it still has one, is not recorded."""
        self.stopped = self.cancelled = True
        if self.task is not None:
            self.task.cancel()


class Steps:
    def __init__(
        self, most: int, most_threads: int, now: Callable[[], int], dying: Callable[[], bool]
    ) -> None:
        self.paused = False
        self.is_leased: Callable[[], bool] = lambda: True
        self.tasks: dict[Attempt, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()
        self._now = now
        self._dying = dying
        self._free = self._most = most
        self._free_threads = self._most_threads = most_threads
        self._waiting: deque[Attempt] = deque()
        self._waiting_for_thread: deque[Attempt] = deque()
        # Threads that outlived their attempts, by idempotency key.
        self._lingering: dict[str, asyncio.Future[Any]] = {}

    def load(self, is_async: bool) -> int:
        """Attempts that have or wait for a slot of that sort."""
        if is_async:
            return self._most - self._free + len(self._waiting)
        return self._most_threads - self._free_threads + len(self._waiting_for_thread)

    def start(self, attempt: Attempt) -> None:
        if self._free and attempt.command.detail[0].is_async and not (self._waiting or self.paused):
            self._launch(attempt)
        else:
            self._waiting.append(attempt)
            self._start_waiting()

    def _launch(self, attempt: Attempt) -> None:
        self._free -= 1
        self.tasks[attempt] = asyncio.Task(
            self._run(attempt), loop=self._loop, name=attempt.name, context=Context()
        )

    def _start_waiting(self) -> None:
        while self._free and not self.paused:
            if self._waiting_for_thread and self._free_threads:
                attempt = self._waiting_for_thread.popleft()
            elif self._waiting:
                attempt = self._waiting.popleft()
            else:
                return
            if attempt.stopped:
                continue
            if not attempt.command.detail[0].is_async:
                if not self._free_threads:
                    self._waiting_for_thread.append(attempt)
                    continue
                self._free_threads -= 1
            self._launch(attempt)

    async def _run(self, attempt: Attempt) -> None:
        activity, frozen = attempt.command.detail
        outcome: Entry
        try:
            if attempt.stopped:
                return
            attempt.task = self.tasks[attempt]
            make_current(attempt)
            try:
                if self._lingering or activity.at_most_once or not self.is_leased():
                    await self._wait_to_begin(attempt, activity)
                args, kwargs = activity.arguments(frozen)
                timeout = activity.chosen_timeout or activity.timeout
                value = await start_attempt(
                    attempt, activity.target, activity.is_async, args, kwargs, timeout
                )
                try:
                    outcome = Completed(self._now(), attempt.command.step, Raw(codec.dump(value)))
                except Exception as cause:
                    raise UnstorableValue(f"the result of {attempt.name}: {cause}") from None
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:
                # A host loop that shuts down cancels every task, which is no failure of the step.
                if attempt.stopped or self._dying():
                    return
                outcome = await self._failure(attempt, activity, error)
            if not attempt.stopped:
                attempt.holder.attempt_ended(attempt, outcome)
        finally:
            attempt.task = None
            del self.tasks[attempt]
            if not activity.is_async and (thread := running_thread(attempt)):
                self._lingering[attempt.idempotency_key] = thread
                thread.add_done_callback(lambda _: self._thread_ended(attempt))
            else:
                self._give_back(activity.is_async)

    def _thread_ended(self, attempt: Attempt) -> None:
        self._lingering.pop(attempt.idempotency_key, None)
        self._give_back(False)

    def _give_back(self, is_async: bool) -> None:
        self._free += 1
        self._free_threads += not is_async
        if self._waiting or self._waiting_for_thread:
            self._start_waiting()

    async def _wait_to_begin(self, attempt: Attempt, activity: Activity[..., Any]) -> None:
        if thread := self._lingering.get(attempt.idempotency_key):
            await asyncio.shield(thread)
        while not self.is_leased():  # the run may have passed to another worker
            await asyncio.sleep(0.02)
        if activity.at_most_once:
            await attempt.holder.record_begun(attempt)

    async def _failure(
        self, attempt: Attempt, activity: Activity[..., Any], error: BaseException
    ) -> Entry:
        cause = error
        if not isinstance(error, Exception):
            error = ActivityAborted(f"activity {attempt.name!r} raised {cause!r}")
            error.__cause__ = cause
        elif activity.at_most_once and attempt.cancelled:
            error = OutcomeUnknown(f"{cause}, and may have had its effect", attempt.idempotency_key)
            error.__cause__ = cause
        step, failure = attempt.command.step, Failure.of(error)
        delay = activity.policy.delay_after(error, attempt.command.failures + 1)
        if delay is None:
            if not attempt.command.awaited:
                said = attempt.execution.metadata.scrub(failure.summary)
                log.warning("run %s: %s failed unawaited: %s", attempt.run_id, attempt.name, said)
            return Failed(self._now(), step, failure)
        log.info(
            "run %s: attempt %d of %s failed, retrying in %.3gs: %s",
            *(attempt.run_id, attempt.attempt, attempt.name, delay),
            attempt.execution.metadata.scrub(failure.summary),
        )
        if thread := running_thread(attempt):
            # The run stays here until then, so that no other worker starts the retry beside it.
            await asyncio.shield(thread)
        now = self._now()
        return Retrying(now, step, failure, now + round(delay * SECOND))
