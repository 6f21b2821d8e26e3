"""An event loop whose clock stands still, and that stops when it has nothing to do."""

import asyncio
import math
import selectors
from collections.abc import Callable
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
# Some network libraries wait for their sockets through these.
_WAITS_WITHIN_IF_OFFLINE = ("asyncio.locks", "asyncio.queues")


class _Timer(NamedTuple):
    due: int
    handle: asyncio.TimerHandle
    # The engine's pauses between polls lead nowhere by themselves, so time does not stop for them.
    pace: Pace | None
    sleeper: asyncio.Future[Any] | None


class _Selector(selectors.DefaultSelector):
    patience = 0.0
    on_idle: Callable[[], None]

    def select(self, timeout: float | None = None) -> Any:
        if timeout == 0:
            return super().select(0)
        if not (events := super().select(self.patience)):
            self.on_idle()
        self.patience = 0
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, now: int) -> None:
        self.now = self._origin = now
        self._timers: list[_Timer] = []
        self._sockets = _Selector()
        self._sockets.on_idle = self.stop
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

    def run_until_idle(self, patience: float = 0) -> None:
        """Waits up to `patience` real seconds for word from a socket or thread."""
        self._sockets.patience = patience
        self.run_forever()
        self._timers = [t for t in self._timers if t.due > self.now and not t.handle.cancelled()]

    def poll_now(self) -> None:
        for timer in self._timers:
            if timer.pace is not None:
                timer.pace.wake()

    def deadlines(self) -> list[int]:
        return [timer.due for timer in self._timers if timer.pace is None]

    def waiting_outside(self) -> list[str]:
        """The names of the tasks that a thread, socket or process may wake at any moment."""
        within: tuple[str, ...] = _WAITS_WITHIN
        if len(self._sockets.get_map()) == 1:  # the loop's own
            within += _WAITS_WITHIN_IF_OFFLINE
        asleep = {timer.sleeper for timer in self._timers}
        return [
            task.get_name()
            for task in asyncio.all_tasks(self)
            if not (_waits_in(task, within) or _waits_for(task, asleep))
        ]


def _waits_in(task: asyncio.Task[Any], modules: tuple[str, ...]) -> bool:
    innermost: Any = task.get_coro()
    while hasattr(getattr(innermost, "cr_await", None), "cr_frame"):
        innermost = innermost.cr_await
    frame = getattr(innermost, "cr_frame", None)
    return frame is not None and frame.f_globals.get("__name__", "").startswith(modules)


def _waits_for(task: asyncio.Task[Any], asleep: set[asyncio.Future[Any] | None]) -> bool:
    """Whether it sleeps, or awaits only other tasks, which are judged by themselves."""
    awaited = getattr(task, "_fut_waiter", None)
    parts = getattr(awaited, "_children", [awaited])
    return all(isinstance(part, asyncio.Task) or (part and part in asleep) for part in parts)
