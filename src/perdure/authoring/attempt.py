"""One attempt at an activity, in a worker or as a plain call."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from datetime import datetime
from hashlib import sha256
from inspect import isawaitable
from typing import Any
from uuid import uuid4

from perdure.authoring.threads import threads
from perdure.model import codec
from perdure.model.errors import ActivityAborted, PerdureError, UnstorableValue
from perdure.model.journal import Tick
from perdure.model.masking import Metadata
from perdure.model.times import describe_duration, to_datetime

_current: ContextVar["ActivityContext"] = ContextVar("perdure_activity")
make_current = _current.set


class ActivityContext(ABC):
    """The running attempt. In a plain call, outside any run, `run_id` is None."""

    name: str
    attempt: int
    # A thread cannot be stopped, so a long `def` activity should look at this now and then.
    cancelled = False
    _thread: asyncio.Future[Any] | None = None
    _inner_calls: Counter[str] | None = None

    @abstractmethod
    def emit(self, value: Any) -> None:
        """Add a value to the run's stream. If the step runs again, readers are told to drop it."""

    @property
    @abstractmethod
    def run_id(self) -> str | None: ...

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """The same for every attempt at this step, also after a crash, and for no other step."""

    @property
    @abstractmethod
    def metadata(self) -> Metadata: ...

    @property
    @abstractmethod
    def _tick(self) -> Tick | None: ...

    @property
    def schedule_id(self) -> str | None:
        return self._tick.schedule_id if self._tick else None

    @property
    def scheduled_for(self) -> datetime | None:
        return to_datetime(self._tick.at) if self._tick else None

    @property
    def has_secrets(self) -> bool:
        return bool(self._masking)

    def scrub(self, text: str) -> str:
        """`text` without the run's metadata values and masked inputs, fit to be shown."""
        return self._masking.scrub(text)

    @property
    def _masking(self) -> Metadata:
        return self.metadata

    def __repr__(self) -> str:
        return f"<attempt {self.attempt} of {self.name}>"


class PlainCall:
    """A call outside workflow code. Within another activity, its key follows from that one's."""

    def __init__(self, name: str, bound: dict[str, Any]) -> None:
        self.name = name
        self.outer = outer = _current.get(None)
        if outer is None:
            self.key = uuid4().hex
            return
        call = name
        with suppress(UnstorableValue):
            call += codec.digest(codec.canonical(bound))
        calls = outer._inner_calls = outer._inner_calls or Counter()
        calls[call] += 1
        self.key = sha256(f"{outer.idempotency_key}:{calls[call]}:{call}".encode()).hexdigest()[:32]

    def attempt(self, number: int) -> ActivityContext:
        return _PlainAttempt(self, number)


class _PlainAttempt(ActivityContext):
    def __init__(self, call: PlainCall, attempt: int) -> None:
        self.name, self.attempt, self._call = call.name, attempt, call

    def emit(self, value: Any) -> None:
        if self._call.outer:
            self._call.outer.emit(value)

    @property
    def run_id(self) -> str | None:
        return self._call.outer.run_id if self._call.outer else None

    @property
    def idempotency_key(self) -> str:
        return self._call.key

    @property
    def _tick(self) -> Tick | None:
        return self._call.outer._tick if self._call.outer else None

    @property
    def metadata(self) -> Metadata:
        return self._call.outer.metadata if self._call.outer else Metadata()


def current_activity() -> ActivityContext:
    try:
        return _current.get()
    except LookupError:
        raise PerdureError("current_activity() was called outside an activity") from None


@contextmanager
def as_current(context: ActivityContext) -> Iterator[None]:
    previous = make_current(context)
    try:
        yield
    finally:
        with suppress(ValueError):  # collected with its task, in another context
            _current.reset(previous)


def start_attempt(
    context: ActivityContext,
    function: Callable[..., Any],
    is_async: bool,
    args: Any,
    kwargs: dict[str, Any],
    timeout: float | None,
) -> Awaitable[Any]:
    work = function(*args, **kwargs) if is_async else _in_thread(context, function, args, kwargs)
    return work if timeout is None else _within(timeout, work, context)


async def _within(timeout: float, work: Awaitable[Any], context: ActivityContext) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            return await work
    except TimeoutError:
        if not limit.expired():
            raise
        context.cancelled = True
        after = describe_duration(timeout)
        raise TimeoutError(f"activity {context.name!r} timed out after {after}") from None


def running_thread(context: ActivityContext) -> asyncio.Future[Any] | None:
    """A future for the end of the attempt's thread, if that has outlived the attempt."""
    thread = context._thread
    return None if thread is None or thread.done() else thread


async def _in_thread(
    context: ActivityContext, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    loop, variables = asyncio.get_running_loop(), copy_context()
    ended: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def job() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = variables.run(function, *args, **kwargs), None
        except BaseException as error:
            outcome = None, error
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.set_result, outcome)

    threads.run(job)
    context._thread = ended
    try:
        value, error = await asyncio.shield(ended)
    except asyncio.CancelledError:
        context.cancelled = True
        raise
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        raise error
    if error is not None:
        raise ActivityAborted(f"activity {context.name!r} raised {error!r}") from error
    # A plain decorator can hide that the function under it is async.
    return await value if isawaitable(value) else value
