"""An SQLite database in memory that belongs to one environment and goes by its clock."""

import asyncio
import sqlite3
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Self

from perdure.model.errors import StoreError
from perdure.store.sql.dialect import Database, T, Work
from perdure.store.sql.migrate import migrate
from perdure.store.sql.schema import WorkerRow
from perdure.store.sql.sqlite import SqliteSession, finish
from perdure.store.url import MEMORY, DatabaseUrl


class UnsharedUrl(DatabaseUrl, frozen=True):
    """Equal to no other URL, so that its user has connections of its own, as a process would."""

    open_store: Callable[[], Awaitable[Any]] | None = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__


class MemoryDatabase(Database):
    """It works in the caller's thread, so an idle event loop has no answer on its way."""

    def __init__(self, clock: Callable[[], int]) -> None:
        super().__init__(DatabaseUrl("sqlite", MEMORY))
        self._clock = clock
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(MEMORY, isolation_level=None, check_same_thread=False)
        self._session = SqliteSession(self._connection)
        finish(migrate, self._session)

    @classmethod
    async def open(cls, url: DatabaseUrl) -> Self:
        raise StoreError("an environment's database cannot be opened by a URL")

    def url_for(self, make_store: Callable[[Self], object]) -> UnsharedUrl:
        async def open_store() -> object:
            return make_store(self)

        return UnsharedUrl("sqlite", MEMORY, open_store=open_store)

    @property
    def changes(self) -> int:
        return self._connection.total_changes

    async def write(self, work: Work[T]) -> T:
        await asyncio.sleep(0)  # others get a turn, as they do beside any database
        with self._lock, self._connection:
            self._connection.execute("BEGIN")
            return finish(work, self._session)

    read = write

    async def close(self) -> None:
        """It outlasts the workers that come and go."""

    def drop(self) -> None:
        with self._lock:
            self._connection.close()

    def is_passing(self, error: Exception) -> bool:
        return False

    def is_own(self, error: Exception) -> bool:
        return isinstance(error, sqlite3.Error)

    async def for_thread(self) -> Self:
        return self

    async def heartbeat(self, worker_id: str) -> bool:
        return worker_id in self.workers

    def now(self) -> int:
        return self._clock()

    def last_seen(self, worker: WorkerRow) -> int | None:
        return self.now() if worker.id in self.workers else None
