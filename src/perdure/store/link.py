"""One connection to a database per event loop, shared by its clients and workers."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

from perdure.model.extras import needs_extra
from perdure.model.journal import Created, Entry
from perdure.model.lanes import Lane
from perdure.model.records import Mail, News
from perdure.model.writes import NewRun, Send, Verdict
from perdure.store.batcher import Batcher, Done, settle
from perdure.store.interface import Store
from perdure.store.url import DatabaseUrl, ServerUrl

if TYPE_CHECKING:
    from perdure.store.remote.http import HttpStore

Location = DatabaseUrl | ServerUrl
_CLOSE_SECONDS = 10.0
# Set by the test kit: where every connection goes, whatever it asks for.
diversion: ContextVar[Location] = ContextVar("perdure_diversion")


class LocalWorker(Protocol):
    """A worker in this process. Knowing of it saves a claim and a poll; nothing depends on it."""

    def adopt(self, run_id: str, new: NewRun, created: Created, done: Done) -> bool:
        """Store a new run as already held, if there is room for it."""

    def holds(self, run_id: str) -> bool: ...

    def receive(self, worker_id: str, mail: Mail) -> bool:
        """Take mail that has just been stored, if it is for this worker."""

    def offer(self, send: Send, done: Done) -> bool:
        """Store a message with the turn that it causes, if its run is waiting here."""

    def wake(self) -> None: ...

    def expect_specs(self) -> None: ...

    def note_limit(self, scope: str) -> None: ...

    def expect_work(self) -> None:
        """Poll often for a moment, since no hint will come."""


async def _open_store(url: Location) -> Any:
    if own_way := getattr(url, "open_store", None):
        return await own_way()
    if isinstance(url, DatabaseUrl):
        from perdure.store.sql.store import SqlStore

        return await SqlStore.open(url)
    with needs_extra("remote"):
        from perdure.store.remote.http import HttpStore

    return await HttpStore.open(url)


async def open_to_read(url: Location) -> Store | None:
    """Changes nothing, and gives None where there is no database yet."""
    if isinstance(url, DatabaseUrl):
        from perdure.store.sql import readonly

        return await readonly.open_to_read(url)
    store: Store = await _open_store(url)
    return store


class Link:
    def __init__(self, url: Location, store: Any) -> None:
        self.url = url
        self.store: Store = store
        self.remote: HttpStore | None = store if isinstance(url, ServerUrl) else None
        self.loop = asyncio.get_running_loop()
        self.batcher = Batcher(store)
        self.workers: list[LocalWorker] = []
        # Told when a local worker lets go of a run, with its last entry if it has stopped.
        self.listeners: list[Callable[[str, Lane, Entry | None], None]] = []
        self.stop_watchers: list[Callable[[], None]] = []
        # Told of all news, also of stops in this process, which its own waiters hear of directly.
        self.news_watchers: list[Callable[[News], None]] = []
        if self.remote is None:
            store.tell_own_stop = partial(self._pass_on, "stop")
            store.hand_over = lambda *mail: any(worker.receive(*mail) for worker in self.workers)
        self._users = 0

    def listen(self) -> None:
        self.store.listen(self._hear)

    def _pass_on(self, news: News) -> None:
        for watcher in self.news_watchers:
            watcher(news)

    def _hear(self, news: News) -> None:
        self._pass_on(news)
        if news == "work":
            self.wake_workers()
        else:
            for watcher in self.stop_watchers:
                watcher()

    def send(self, send: Send) -> asyncio.Future[Verdict]:
        stored: asyncio.Future[Verdict] = self.loop.create_future()
        done = partial(settle, stored)
        is_plain = send.fresh and send.gate is None and send.start is None and self.remote is None
        if not (is_plain and any(worker.offer(send, done) for worker in self.workers)):
            self.batcher.submit(send, done)
        return stored

    def wake_workers(self) -> None:
        for worker in self.workers:
            worker.wake()

    @classmethod
    async def open(cls, url: Location) -> "Link":
        url = diversion.get(url)
        links = _links.setdefault(asyncio.get_running_loop(), {})
        if url not in links:
            store = await _open_store(url)
            if url in links:  # another task opened it meanwhile
                links[url]._users += 1
                link = links[url]
                await store.close()
                return link
            links[url] = cls(url, store)
        links[url]._users += 1
        return links[url]

    async def close(self) -> None:
        self._users -= 1
        if self._users == 0:
            del _links[asyncio.get_running_loop()][self.url]
            try:
                await self.batcher.close(_CLOSE_SECONDS)
            finally:
                await self.store.close()


_links: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Location, Link]] = WeakKeyDictionary()


class Pace:
    """Sleeps between polls: briefly after news, longer the longer there has been none."""

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._news_at = 0.0
        self._woken = False
        self._sleeper: asyncio.Future[None] | None = None

    def news(self) -> None:
        self._news_at = time.monotonic()

    def wake(self) -> None:
        self._woken = True
        if self._sleeper is not None:
            with suppress(asyncio.InvalidStateError):
                self._sleeper.set_result(None)

    async def sleep(self, at_most: float = float("inf")) -> None:
        if not self._woken:
            loop = asyncio.get_running_loop()
            quiet = time.monotonic() - self._news_at
            self._sleeper = loop.create_future()
            timer = loop.call_later(min(max(quiet / 5, 0.002), self._longest, at_most), self.wake)
            try:
                await self._sleeper
            finally:
                timer.cancel()
                self._sleeper = None
        self._woken = False
