"""`SyncClient`: the client's calls, blocking."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextvars import Context, copy_context
from functools import partial, wraps
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from perdure.authoring.activity import Activity
from perdure.authoring.workflow import Workflow
from perdure.client.client import Client
from perdure.model.errors import PerdureError
from perdure.store.interface import Borrowed

P = ParamSpec("P")
R = TypeVar("R")
_MOST_AHEAD = 64


# What a calling thread waits on: work that only it may do, and at last the task that has ended.
_Errands = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | asyncio.Task[Any]]


async def _send_errand(errands: _Errands, call: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()
    errands.put((call, outcome))
    return await asyncio.wrap_future(outcome)


def _run_errands(errands: _Errands) -> Any:
    while not isinstance(errand := errands.get(), asyncio.Task):
        call, outcome = errand
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)
    if errand.cancelled():
        raise PerdureError("the client was closed")
    return errand.result()


class _LoopThread:
    """Calls that come together share one wake-up of the loop, and so one commit."""

    def __init__(self) -> None:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = runner.get_loop()
        self._calls: deque[tuple[Coroutine[Any, Any, Any], Context, _Errands]] = deque()
        self._tasks: dict[asyncio.Task[Any], _Errands] = {}
        self._is_woken = False
        self._thread = threading.Thread(
            target=_serve, args=[runner], name="perdure-client", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def run(self, work: Coroutine[Any, Any, Any], errands: _Errands) -> Any:
        if self._thread is threading.current_thread() or not self._thread.is_alive():
            work.close()
            raise PerdureError(
                "a SyncClient cannot be used from its own worker's async code, nor after a fork"
            )
        try:
            self._calls.append((work, copy_context(), errands))
            if not self._is_woken:
                self._is_woken = True
                self._loop.call_soon_threadsafe(self._begin)
            return _run_errands(errands)
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(self._cancel, errands)
            raise

    def _begin(self) -> None:
        self._is_woken = False  # first, so that a call that comes later wakes the loop again
        while self._calls:
            work, context, errands = self._calls.popleft()
            task = self._loop.create_task(work, context=context)
            self._tasks[task] = errands
            task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[Any]) -> None:
        self._tasks.pop(task).put(task)

    def _cancel(self, errands: _Errands) -> None:
        self._begin()
        for task, waiting in self._tasks.items():
            if waiting is errands:
                task.cancel()


def _blocking(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate["SyncClient", P], R]:
    @wraps(method)
    def call(self: "SyncClient", /, *args: P.args, **kwargs: P.kwargs) -> R:
        if (connection := kwargs.get("connection")) is None:
            return self._wait(method(self._client, *args, **kwargs))
        # The caller's connection is used in the caller's thread, as some drivers insist.
        errands: _Errands = SimpleQueue()
        kwargs["connection"] = Borrowed(connection, partial(_send_errand, errands))
        return self._wait(method(self._client, *args, **kwargs), errands)

    return call


def _iterating(
    method: Callable[Concatenate[Client, P], AsyncIterator[R]], *, read_ahead: bool = False
) -> Callable[Concatenate["SyncClient", P], Iterator[R]]:
    @wraps(method)
    def call(self: "SyncClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        items, running = method(self._client, *args, **kwargs), self._running_loop()
        bunches = _in_bunches(items) if read_ahead else ([item] async for item in items)
        while bunch := running.run(_next(bunches), SimpleQueue()):
            yield from bunch
            if self._running is not running:  # which must not pass for the end
                raise PerdureError("the client was closed")

    return call


async def _next(bunches: AsyncIterator[list[R]]) -> list[R] | None:
    return await anext(bunches, None)


async def _in_bunches(items: AsyncIterator[R]) -> AsyncIterator[list[R]]:
    """Items that are ready together cross to the caller's thread together."""
    ready: asyncio.Queue[Any] = asyncio.Queue(_MOST_AHEAD)

    async def read() -> None:
        try:
            async for item in items:
                await ready.put(item)
            await ready.put(StopAsyncIteration())
        except Exception as error:
            await ready.put(error)

    reading = asyncio.create_task(read())
    try:
        while True:
            bunch = [await ready.get(), *(ready.get_nowait() for _ in range(ready.qsize()))]
            end = bunch.pop() if isinstance(bunch[-1], Exception) else None
            if bunch:
                yield bunch
            if isinstance(end, StopAsyncIteration):
                return
            if end is not None:
                raise end
    finally:
        reading.cancel()


class SyncClient:
    """A `Client` on an event loop in a thread of its own. Any number of threads can share it."""

    def __init__(
        self,
        database_url: str | None = None,
        *,
        server_url: str | None = None,
        api_key: str | None = None,
        auto_start_worker: bool = False,
    ) -> None:
        self._client = Client(
            database_url,
            server_url=server_url,
            api_key=api_key,
            auto_start_worker=auto_start_worker,
        )
        self._lock = threading.Lock()
        self._running: _LoopThread | None = None

    def __enter__(self) -> Self:
        try:
            self._wait(self._client.__aenter__())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if (running := self._running) is not None:
            self._wait(self._client.close())
            self._running = None
            running.stop()

    def _running_loop(self) -> _LoopThread:
        with self._lock:
            self._running = self._running or _LoopThread()
            return self._running

    def _wait(self, work: Coroutine[Any, Any, R], errands: _Errands | None = None) -> R:
        result: R = self._running_loop().run(work, errands or SimpleQueue())
        return result

    @overload
    def run_workflow(
        self, workflow: Workflow[..., R] | Activity[..., R], input_data: Any = None, **options: Any
    ) -> R: ...
    @overload
    def run_workflow(self, workflow: str | type, input_data: Any = None, **options: Any) -> Any: ...
    def run_workflow(self, workflow: Any, input_data: Any = None, **options: Any) -> Any:
        """`start_workflow`, with the same options, and then `get_workflow_result`."""
        return self._wait(self._client.run_workflow(workflow, input_data, **options))

    start_workflow = _blocking(Client.start_workflow)
    schedule_delayed_workflow = _blocking(Client.schedule_delayed_workflow)
    get_workflow_result = _blocking(Client.get_workflow_result)
    get_workflow_status = _blocking(Client.get_workflow_status)
    get_workflow_events = _blocking(Client.get_workflow_events)
    export_workflow = _blocking(Client.export_workflow)
    why = _blocking(Client.why)
    watch_workflow = _iterating(Client.watch_workflow)
    signal_workflow = _blocking(Client.signal_workflow)
    signal_or_start_workflow = _blocking(Client.signal_or_start_workflow)
    update_workflow = _blocking(Client.update_workflow)
    query_workflow = _blocking(Client.query_workflow)
    stream_workflow = _iterating(Client.stream_workflow, read_ahead=True)
    list_approvals = _blocking(Client.list_approvals)
    approve_workflow = _blocking(Client.approve_workflow)
    fork_workflow = _blocking(Client.fork_workflow)
    schedule_workflow = _blocking(Client.schedule_workflow)
    list_schedules = _blocking(Client.list_schedules)
    get_schedule = _blocking(Client.get_schedule)
    get_schedule_history = _blocking(Client.get_schedule_history)
    pause_schedule = _blocking(Client.pause_schedule)
    resume_schedule = _blocking(Client.resume_schedule)
    trigger_schedule = _blocking(Client.trigger_schedule)
    delete_schedule = _blocking(Client.delete_schedule)
    backfill_schedule = _blocking(Client.backfill_schedule)
    set_queue_limits = _blocking(Client.set_queue_limits)
    list_limits = _blocking(Client.list_limits)
    deploy_spec = _blocking(Client.deploy_spec)
    get_spec = _blocking(Client.get_spec)
    get_step_logs = _blocking(Client.get_step_logs)
    read_logs = _iterating(Client.read_logs)
    prune = _blocking(Client.prune)
    create_key = _blocking(Client.create_key)
    list_keys = _blocking(Client.list_keys)
    revoke_key = _blocking(Client.revoke_key)
    list_workflows = _blocking(Client.list_workflows)
    list_definitions = _blocking(Client.list_definitions)
    list_workers = _blocking(Client.list_workers)
    cancel_workflow = _blocking(Client.cancel_workflow)
    resume_workflow = _blocking(Client.resume_workflow)


def _serve(runner: asyncio.Runner) -> None:
    with runner:
        runner.get_loop().run_forever()
