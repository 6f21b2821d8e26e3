"""One thing that workflow code asked for and may wait on."""

import sys
from asyncio import Future as _Base
from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec import Raw

from perdure.core.loop import Future, WorkflowLoop
from perdure.model.journal import TIMERS, Called, Kind

Identity: TypeAlias = tuple[Kind, str, str]

_LIBRARIES = ("perdure.", "asyncio.", "contextlib")


class Command(Future):
    """Made by `Execution.issue`, which sets every field that has no default."""

    __slots__ = ("decode", "detail", "digest", "due", "kind", "name", "preview", "step")

    kind: Kind
    name: str
    digest: str
    preview: str
    decode: Callable[[Raw], Any] | None
    # Whatever the layer that issued it needs to carry it out.
    detail: Any
    step: int  # 0 until it is recorded
    due: int | None

    failures = 0  # attempts that count against the retry policy
    detached = False  # it outlives the run
    is_queued = is_delegated = False
    where = ""
    _was_awaited = False

    @property
    def awaited(self) -> bool:
        return self._was_awaited or self.has_callbacks()

    def remove_done_callback(self, fn: Any, /) -> int:
        self._was_awaited = True
        return _Base.remove_done_callback(self, fn)

    def cancel(self, msg: Any = None) -> bool:
        cancelled = _Base.cancel(self, msg)
        if cancelled and self.step:
            loop: Any = self.get_loop()
            loop.owner.abandon(self)
        return cancelled

    def close(self) -> None:
        """What a `TaskGroup` that is shutting down does to a coroutine that it will not run."""
        self.cancel()


def identity(call: Command | Called) -> Identity:
    return call.kind, call.name, call.digest


def describe(call: Command | Called) -> str:
    if call.kind in TIMERS:
        return f"{call.name}({call.preview})"
    return f"{call.kind} {call.name}({call.preview})"


def is_library(module: str) -> bool:
    return module.startswith(_LIBRARIES)


def calling_line() -> str:
    """The nearest line of the user's code on the stack, within the workflow."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not WorkflowLoop.drain.__code__:
        if not is_library(frame.f_globals.get("__name__", "")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
