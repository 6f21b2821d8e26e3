"""A deterministic event loop, one per run. All use of asyncio's internals is in this file."""

import asyncio
import sys
from asyncio import events, futures
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any, NoReturn, Protocol, TypeVar

from msgspec import Struct

from perdure.model.errors import PerdureError

_wakes_a_sleeper = futures._set_result_unless_cancelled  # type: ignore[attr-defined]
_set_running_loop = events._set_running_loop
running_loop: Callable[[], asyncio.AbstractEventLoop | None] = events._get_running_loop

T = TypeVar("T")
_UNLOAD_TRIES = 100
# Code that will not unwind is kept: collecting it would run its clean-up on the host's loop.
_would_not_unload: list[object] = []


class Unloaded(BaseException):
    """Unwinds the code of a run that leaves memory. Calls made meanwhile have no effect."""


class Timer(Protocol):
    def cancel(self) -> bool: ...


class Owner(Protocol):
    """What the loop needs from the execution that it belongs to."""

    def elapsed(self) -> float: ...
    def start_timer(self, seconds: float, is_sleep: bool, fire: "Callback") -> Timer: ...
    def report(self, context: dict[str, Any]) -> None: ...


class Future(asyncio.Future[Any]):
    """Hashed by creation number, so that sets of futures iterate the same way on replay."""

    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number

    def has_callbacks(self) -> bool:
        return bool(self._callbacks)

    def ignore_outcome(self) -> None:
        self._log_traceback = False


class Task(asyncio.Task[Any]):
    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number


class Callback(Struct, eq=False):
    """The part of `asyncio.Handle` and `asyncio.TimerHandle` that callers use."""

    function: Any
    args: tuple[Any, ...]
    context: Context
    timer: Timer | None = None
    at: float = 0

    def cancel(self) -> None:
        self.function = None
        if self.timer is not None:
            self.timer.cancel()

    def cancelled(self) -> bool:
        return self.function is None

    def when(self) -> float:
        return self.at


async def _wait_for(future: asyncio.Future[Any]) -> Any:
    return await future


def _refuse(what: str) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise PerdureError(f"workflow code cannot use {what}; move that work into an @activity")

    return refuse


def _hold_generator(generator: AsyncGenerator[Any, Any]) -> None:
    loop: Any = running_loop()
    loop.generators.append(generator)
    loop.prune()


class WorkflowLoop(asyncio.AbstractEventLoop):
    """Runs callbacks first in, first out, and only when drained. Its owner supplies time."""

    def __init__(self, owner: Owner) -> None:
        self.owner: Any = owner
        self.ready: list[Callback] = []
        self.numbers = 0
        self.closed = False
        self.interrupted = False
        # Held strongly, so that the garbage collector never runs a `finally` at a time of its own.
        self.tasks: list[Task] = []
        self.generators: list[AsyncGenerator[Any, Any]] = []
        self._prune_at = 64
        self._host = running_loop()

    def drain(self) -> None:
        """Run until nothing is ready. Call it from a plain callback, not from a host task."""
        hooks = sys.get_asyncgen_hooks()
        try:
            sys.set_asyncgen_hooks(_hold_generator, None)
            _set_running_loop(self)
            while (ready := self.ready) and not self.interrupted:
                self.ready = []
                for callback in ready:
                    if callback.function is not None:
                        try:
                            callback.context.run(callback.function, *callback.args)
                        except SystemExit:
                            pass  # its task already has it as its outcome
                        except Exception as error:
                            self.owner.report({"message": "a callback failed", "exception": error})
        finally:
            _set_running_loop(self._host)
            sys.set_asyncgen_hooks(*hooks)

    def live_tasks(self) -> list[Task]:
        self.tasks = [task for task in self.tasks if not task.done()]
        return self.tasks

    def close_generators(self) -> bool:
        """Start closing the async generators left open, as `asyncio.run` does at its end."""
        generators, self.generators = self.generators, []
        for generator in generators:
            self.create_task(generator.aclose(), context=Context())
        return True

    def prune(self) -> None:
        if len(self.tasks) + len(self.generators) > self._prune_at:
            self.generators = [g for g in self.generators if getattr(g, "ag_frame", None)]
            self._prune_at = 2 * (len(self.live_tasks()) + len(self.generators)) + 64

    def close(self) -> None:
        """Unwind whatever is still waiting, under this loop and without running anything else."""
        self.closed, self.interrupted = True, False
        self.ready = []
        if (self.tasks and self.live_tasks()) or self.generators:
            self.ready.append(Callback(self._unload, (), Context()))
            self.drain()
        self.tasks = []

    def _unload(self) -> None:
        for task in self.tasks:  # grows if clean-up code starts tasks
            self._unwind(task.get_coro())
        for generator in self.generators:
            closing = generator.athrow(Unloaded())
            try:
                closing.send(None)
            except BaseException:
                continue
            self._unwind(closing)
        self.generators = []

    @staticmethod
    def _unwind(coroutine: Any) -> None:
        for _ in range(_UNLOAD_TRIES):
            try:
                coroutine.throw(Unloaded())
            except BaseException:
                return
        _would_not_unload.append(coroutine)

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> Callback:
        handle = Callback(callback, args, copy_context() if context is None else context)
        if not self.closed:
            self.ready.append(handle)
        return handle

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Callback:
        if delay > 0:
            handle = Callback(callback, args, copy_context() if context is None else context)
            handle.timer = self.owner.start_timer(delay, callback is _wakes_a_sleeper, handle)
        else:
            handle = self.call_soon(callback, *args, context=context)
        handle.at = self.time() + delay
        return handle

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Callback:
        return self.call_later(when - self.time(), callback, *args, context=context)

    def time(self) -> float:
        return float(self.owner.elapsed())

    def create_future(self) -> Future:
        future = Future(loop=self)
        future.number = self.numbers = self.numbers + 1
        return future

    def create_task(self, coro: Any, **options: Any) -> Task:
        # A step is already under way when it is called, so it comes as a future.
        step = coro if isinstance(coro, Future) else None
        options.pop("eager_start", None)
        task = Task.__new__(Task)
        task.number = self.numbers = self.numbers + 1
        Task.__init__(task, coro if step is None else _wait_for(step), loop=self, **options)
        if step is not None:
            task.add_done_callback(lambda _: step.cancel())
        self.tasks.append(task)
        if len(self.tasks) > self._prune_at:
            self.prune()
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.closed:
            self.owner.report(context)

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self.closed

    def is_closed(self) -> bool:
        return self.closed

    def get_task_factory(self) -> None:
        return None

    run_in_executor = call_soon_threadsafe = _refuse("threads")
    subprocess_exec = subprocess_shell = _refuse("subprocesses")
    create_connection = create_unix_connection = create_server = _refuse("the network")
    create_datagram_endpoint = getaddrinfo = sock_connect = _refuse("the network")
    add_reader = add_writer = add_signal_handler = _refuse("files or signals")


def outside_tasks(work: Callable[[], T]) -> asyncio.Future[T]:
    """Call `work`, which drains a workflow's loop, from a plain callback of the running one."""
    done: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def call() -> None:
        with suppress(asyncio.InvalidStateError):
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

    done.get_loop().call_soon(call, context=Context())
    return done
