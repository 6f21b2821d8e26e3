"""An event loop whose clock stands still, and that stops when it has nothing to do."""

import asyncio
import math
import selectors
import time
from collections.abc import Callable, Sized
from types import FrameType
from typing import Any, NamedTuple

from perdure.model.times import SECOND
from perdure.store.link import Pace

# Code here awaits only other tasks and timers, or the store, which answers at once.
_WAITS_WITHIN = (
    "asyncio.tasks",
    "asyncio.taskgroups",
    "perdure.client.",
    "perdure.store.",
    "perdure.testing.",
    "perdure.worker.",
)
# Some network libraries wait for their sockets through these, or through `wait_for` on a future.
_WAITS_WITHIN_IF_OFFLINE = ("asyncio.locks", "asyncio.queues")
_SLICE_SECONDS = 0.01


class _Timer(NamedTuple):
    due: int
    handle: asyncio.TimerHandle
    # The engine's pauses between polls lead nowhere by themselves, so time does not stop for them.
    pace: Pace | None
    sleeper: asyncio.Future[Any] | None


class _Selector(selectors.DefaultSelector):
    """Stops its loop when that is idle, or has had its slice of real time."""

    patience = slice_ends_at = 0.0
    was_idle = False
    stop: Callable[[], None]

    def select(self, timeout: float | None = None) -> Any:
        events = super().select(0 if timeout == 0 else self.patience)
        self.was_idle = timeout != 0 and not events
        if timeout != 0:
            self.patience = 0
        if self.was_idle or time.monotonic() > self.slice_ends_at:
            self.stop()
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    _ready: Sized

    def __init__(self, now: int) -> None:
        self.now = self._origin = now
        self._timers: list[_Timer] = []
        self._in_threads: set[asyncio.Future[Any]] = set()
        self._sockets = _Selector()
        self._sockets.stop = self.stop
        super().__init__(self._sockets)

    def time(self) -> float:
        return (self.now - self._origin) / SECOND

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, **options: Any
    ) -> asyncio.TimerHandle:
        if not math.isfinite(when):
            return super().call_at(when, callback, *args, **options)
        due = round(when * SECOND)
        # Just before its microsecond, so that rounding cannot keep it from firing then.
        when = math.nextafter(due / SECOND, -math.inf)
        handle = super().call_at(when, callback, *args, **options)
        owner = getattr(callback, "__self__", None)
        pace = owner if isinstance(owner, Pace) else None
        is_sleep = getattr(callback, "__module__", "") == "asyncio.futures"
        self._timers.append(_Timer(self._origin + due, handle, pace, args[0] if is_sleep else None))
        return handle

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        future = super().run_in_executor(executor, func, *args)
        self._in_threads.add(future)
        future.add_done_callback(self._in_threads.discard)
        return future

    def run_until_idle(
        self, patience: float = 0, is_enough: Callable[[], object] = lambda: False
    ) -> None:
        """Waits up to `patience` real seconds for word from a socket or thread.

        Some code never lets the loop rest, so `is_enough` is asked now and then.
        """
        self._sockets.patience = patience
        while True:
            self._sockets.slice_ends_at = time.monotonic() + _SLICE_SECONDS
            self.run_forever()
            # A thread's word can arrive as the loop stops, and leave work behind.
            if (self._sockets.was_idle and not self._ready) or is_enough():
                break
        self._timers = [t for t in self._timers if t.due > self.now and not t.handle.cancelled()]

    def poll_now(self) -> None:
        for timer in self._timers:
            if timer.pace is not None:
                timer.pace.wake()

    def deadlines(self) -> list[int]:
        return [timer.due for timer in self._timers if timer.pace is None]

    def waiting_outside(self) -> list[str]:
        """The names of the tasks that a thread, socket or process may wake at any moment."""
        is_offline = len(self._sockets.get_map()) == 1  # the loop's own
        asleep = {timer.sleeper for timer in self._timers}
        names = [
            task.get_name()
            for task in asyncio.all_tasks(self)
            if not (_waits_within(task, is_offline) or _waits_for(task, asleep))
        ]
        return names or ["a call in an executor" for _ in self._in_threads]


def _waits_within(task: asyncio.Task[Any], is_offline: bool) -> bool:
    innermost: Any = task.get_coro()
    while hasattr(getattr(innermost, "cr_await", None), "cr_frame"):
        innermost = innermost.cr_await
    if (frame := getattr(innermost, "cr_frame", None)) is None:
        return False
    module = frame.f_globals.get("__name__", "")
    if module.startswith(_WAITS_WITHIN_IF_OFFLINE) or _times_a_plain_future(frame):
        return is_offline
    return bool(module.startswith(_WAITS_WITHIN))


def _times_a_plain_future(frame: FrameType) -> bool:
    is_timing = frame.f_code is asyncio.wait_for.__code__
    return is_timing and not isinstance(frame.f_locals["fut"], asyncio.Task)


def _waits_for(task: asyncio.Task[Any], asleep: set[asyncio.Future[Any] | None]) -> bool:
    """Whether it sleeps, or awaits only other tasks, which are judged by themselves."""
    awaited = getattr(task, "_fut_waiter", None)
    parts = getattr(awaited, "_children", [awaited])
    return all(isinstance(part, asyncio.Task) or (part and part in asleep) for part in parts)
