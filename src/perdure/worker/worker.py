"""`Worker`: serves workflows and activities until it is stopped."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from perdure import observing
from perdure.authoring.definition import definition_of
from perdure.authoring.registry import Registry, registry
from perdure.model.environment import lease_seconds
from perdure.model.errors import AccessDenied, InvalidInput, PerdureError, StoreError
from perdure.model.extras import needs_extra
from perdure.model.keys import Role
from perdure.model.limits import check_name
from perdure.model.times import Duration, to_seconds
from perdure.store.link import Link
from perdure.store.url import locate
from perdure.worker import settings
from perdure.worker.host import Host
from perdure.worker.library import Library, pipelines_folder
from perdure.worker.observed import ObservedHost
from perdure.worker.poller import Poller
from perdure.worker.retention import keep_pruning

if TYPE_CHECKING:
    from perdure.observing.metrics import Metrics

log = logging.getLogger("perdure")

_LAST_WRITES_SECONDS = 5.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Worker:
    """Serves everything that was imported, or only what `register` names.

    It also serves deployed specs, and the files and folders of `pipelines`: by default, unless
    `register` is used, the pipelines folder.

    `run()` blocks until SIGINT or SIGTERM. `async with Worker(...)` embeds it in an application,
    whose event loop, signal handlers and garbage collector it leaves alone.
    """

    _make_host: Callable[..., Host] = Host

    def __init__(
        self,
        database_url: str | None = None,
        *,
        server_url: str | None = None,
        api_key: str | None = None,
        group_id: str | None = None,
        queues: Iterable[str] | None = None,
        max_concurrent_workflows: int | None = None,
        max_concurrent_activities: int | None = None,
        poll_interval: Duration = settings.POLL_SECONDS,
        drain_timeout: Duration = settings.DRAIN_SECONDS,
        pipelines: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] | None = None,
        retention: Duration | None = None,
        metrics_port: int | None = None,
        metrics_host: str = "127.0.0.1",
    ) -> None:
        self._url = locate(database_url, server_url, api_key)
        cap, most = settings.check_cap, max_concurrent_activities
        self._settings = settings.Settings(
            settings.check_queues(queues),
            cap("max_concurrent_workflows", max_concurrent_workflows, settings.MOST_WORKFLOWS),
            cap("max_concurrent_activities", most, settings.MOST_ACTIVITIES),
            cap("max_concurrent_activities", most, settings.MOST_THREADS),
            to_seconds("poll_interval", poll_interval, allow_zero=False),
            to_seconds("drain_timeout", drain_timeout),
            lease_seconds(),
            None if group_id is None else check_name("group_id", group_id),
        )
        self._retention = (
            None if retention is None else to_seconds("retention", retention, allow_zero=False)
        )
        self._metrics_address = settings.check_address(metrics_host, metrics_port)
        self._metrics: Metrics | None = None
        # Where its metrics are, while it is running.
        self.metrics_url: str | None = None
        if self._metrics_address is not None:
            self._need_metrics()
        self._registry = registry
        paths = [pipelines] if isinstance(pipelines, str | os.PathLike) else pipelines
        self._pipelines = None if paths is None else [os.fspath(path) for path in paths]
        for path in self._pipelines or ():
            if not os.path.exists(path):
                raise InvalidInput(f"there is no pipeline file or folder {path}")
        self._failure: BaseException | None = None
        self._host: Host | None = None
        self._serving: asyncio.Task[None] | None = None
        self._stop: asyncio.Future[None] | None = None
        self._hurry: asyncio.Future[None] | None = None

    @property
    def worker_id(self) -> str | None:
        """Its id in the store, while it is running."""
        return self._host.worker_id if self._host else None

    def register(self, workflows: Iterable[object] = (), activities: Iterable[object] = ()) -> Self:
        """Serve these, and from now on nothing that was merely imported."""
        if self._registry is registry:
            if self._serving is not None:
                raise PerdureError("call register() before the worker starts")
            self._registry = Registry()
        for kind, targets in ("workflow", workflows), ("activity", activities):
            for definition in map(definition_of, targets):
                if definition.kind != kind:
                    raise InvalidInput(f"{definition!r} is listed as a {kind}")
                self._registry.add(definition)
        return self

    def serve_only(self, run_id: str) -> Self:
        """Take this one run and its descendants, and leave all others to other workers."""
        self._settings.only = run_id
        return self

    def _need_metrics(self) -> "Metrics":
        if self._metrics is None:
            with needs_extra("metrics"):
                from perdure.observing.metrics import Metrics

            self._metrics = Metrics()
        return self._metrics

    async def start(self) -> None:
        """Returns once the worker is registered and serving in the background."""
        if self._serving is not None:
            raise PerdureError("the worker is already running")
        loop = asyncio.get_running_loop()
        self._stop, self._hurry, started = (loop.create_future() for _ in range(3))
        serving = self._serving = loop.create_task(self._serve(started), context=Context())
        try:
            await asyncio.wait([serving, started], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            serving.cancel()
            raise
        if serving.done():
            serving.result()

    async def stop(self) -> None:
        """Start nothing new, give running steps `drain_timeout` to end, and hand all runs on."""
        if serving := self._serving:
            _set(self._stop)
            try:
                await asyncio.shield(serving)
            except asyncio.CancelledError:
                _set(self._hurry)
                raise
        if failure := self._failure:
            self._failure = None
            raise failure

    async def serve(self) -> None:
        """Serve until `stop()`, SIGINT or SIGTERM. A second signal cuts the drain short."""
        loop = asyncio.get_running_loop()
        await self.start()

        def on_signal(*_: object) -> None:
            stopping = self._stop is not None and self._stop.done()
            loop.call_soon_threadsafe(_set, self._hurry if stopping else self._stop)

        is_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, on_signal) for number in _SIGNALS if is_main}
        try:
            if self._serving is not None:
                await asyncio.shield(self._serving)
        finally:
            try:
                await self.stop()
            finally:
                for number, handler in previous.items():
                    signal.signal(number, handler)

    def run(self) -> None:
        """`serve()` on an event loop of its own."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise PerdureError("Worker.run() blocks; in async code use `await worker.serve()`")
        asyncio.run(self.serve())

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def _serve(self, started: asyncio.Future[None]) -> None:
        try:
            link = await Link.open(self._url)
            try:
                await self._fit_to_key(link)
                async with self._measuring(link):
                    await self._serve_on(link, started)
            finally:
                await link.close()
        finally:
            self._host = self._serving = self.metrics_url = None

    @asynccontextmanager
    async def _measuring(self, link: Link) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if (metrics := self._metrics) is not None:
                await stack.enter_async_context(metrics.watching(link))
                if address := self._metrics_address:
                    self.metrics_url = await stack.enter_async_context(metrics.serving(*address))
                    log.info("metrics are at %s", self.metrics_url)
            yield

    async def _fit_to_key(self, link: Link) -> None:
        if link.remote is None:
            return
        if self._retention is not None and link.remote.welcome.role is not Role.ADMIN:
            raise AccessDenied("retention needs an admin's key; set it on the server instead")
        allowed, wanted = link.remote.welcome.queues, self._settings.queues
        if allowed is not None and not set(wanted or ()) <= set(allowed):
            raise AccessDenied(f"the API key is limited to the queues {', '.join(allowed)}")
        self._settings.queues = wanted or allowed
        await link.remote.join_group(self._settings.group_id or "default")

    async def _serve_on(self, link: Link, started: asyncio.Future[None]) -> None:
        task = asyncio.current_task()
        assert task is not None and self._stop is not None
        make_host = self._make_host
        if make_host is Host and (self._metrics or observing.spans):
            make_host = partial(ObservedHost, metrics=self._metrics, spans=observing.spans)
        host = self._host = make_host(
            link, Registry(self._registry), self._settings, lambda: task.cancelling() > 0
        )
        default = [pipelines_folder()] if self._registry is registry else []
        library = Library(
            link, host.registry, default if self._pipelines is None else self._pipelines
        )
        poller, polling = Poller(host), list[asyncio.Task[None]]()
        try:
            await library.refresh()
            await poller.join()
            link.workers.append(host)
            link.listen()
            polling += map(asyncio.create_task, [poller.run(), library.watch(host.spec_pace)])
            if self._retention is not None:
                polling.append(asyncio.create_task(keep_pruning(link.store, self._retention)))
            kinds = [definition.kind for definition in host.registry]
            log.info(
                "worker %s is serving %s (workflows: %d, activities: %d)",
                *(host.worker_id, link.url, kinds.count("workflow"), kinds.count("activity")),
            )
            started.set_result(None)
            await asyncio.wait([self._stop, polling[0]], return_when=asyncio.FIRST_COMPLETED)
            if polling[0].done():  # its key was refused
                self._failure = polling[0].exception()
                log.error("worker %s stops: %s", host.worker_id, self._failure)
                return
            await self._drain(host)
        finally:
            host.accepting, host.steps.paused = False, True
            if polling:
                link.workers.remove(host)
                for each in polling:
                    each.cancel()
                await asyncio.wait(polling)
            try:
                async with asyncio.timeout(_LAST_WRITES_SECONDS):
                    await poller.leave()
            except AccessDenied:
                pass  # its runs are taken over when its lease ends
            except (TimeoutError, StoreError) as error:
                log.warning("worker %s left without signing off: %r", host.worker_id, error)
            finally:
                host.watchdog.close()

    async def _drain(self, host: Host) -> None:
        host.accepting, host.steps.paused = False, True
        if running := len(host.steps.tasks):
            log.info("worker %s is stopping; waiting for %d running steps", host.worker_id, running)
        await self._empty(host, self._settings.drain_timeout, self._hurry)
        for run in host.runs.values():
            run.stop_attempts()
        # Cancelled steps get a moment for their own clean-up before another worker repeats them.
        if tasks := list(host.steps.tasks.values()):
            await asyncio.wait(tasks, timeout=1)
        await self._empty(host, _LAST_WRITES_SECONDS, None)

    @staticmethod
    async def _empty(host: Host, patience: float, hurry: asyncio.Future[None] | None) -> None:
        if host.runs:
            host.emptied.clear()
            host.send_away(list(host.runs.values()))
            emptied = asyncio.create_task(host.emptied.wait())
            ends: list[asyncio.Future[Any]] = [emptied] if hurry is None else [emptied, hurry]
            await asyncio.wait(ends, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            emptied.cancel()


def _set(future: asyncio.Future[None] | None) -> None:
    if future is not None:
        with suppress(asyncio.InvalidStateError):
            future.set_result(None)
