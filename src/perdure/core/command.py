"""One thing that workflow code asked for and may wait on."""

import sys
from asyncio import Future as _Base
from collections.abc import Callable
from contextvars import Context
from typing import Any, TypeAlias

from msgspec import Raw

from perdure.core.loop import Future, WorkflowLoop
from perdure.model.journal import Called, Kind

Identity: TypeAlias = tuple[Kind, str, str]

_LIBRARIES = ("perdure.", "asyncio.", "contextlib")


class Command(Future):
    """`detail` is whatever the layer that issued it needs to carry it out."""

    __slots__ = (
        "awaited",
        "decode",
        "detail",
        "digest",
        "due",
        "failures",
        "kind",
        "name",
        "preview",
        "step",
        "where",
    )

    def __init__(
        self,
        loop: WorkflowLoop,
        kind: Kind,
        name: str,
        digest: str,
        preview: str,
        decode: Callable[[Raw], Any] | None,
        detail: Any,
    ) -> None:
        _Base.__init__(self, loop=loop)
        self.number = loop.numbers = loop.numbers + 1
        self.kind = kind
        self.name = name
        self.digest = digest
        self.preview = preview
        self.decode = decode
        self.detail = detail
        self.step = 0  # until it is recorded
        self.due: int | None = None
        self.failures = 0  # attempts that count against the retry policy
        self.awaited = False
        self.where = ""

    def add_done_callback(self, fn: Any, /, *, context: Context | None = None) -> None:
        self.awaited = True
        if context is None:
            _Base.add_done_callback(self, fn)
        else:
            _Base.add_done_callback(self, fn, context=context)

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
    if call.kind in (Kind.SLEEP, Kind.TIMEOUT):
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
