"""What PostgreSQL and MySQL share: a pool of connections, and a clock on another machine."""

import asyncio
import os
import time
from abc import abstractmethod
from contextlib import suppress
from typing import ClassVar, Self

from perdure.model.environment import lease_seconds
from perdure.model.errors import InvalidInput, PerdureError, StoreError, did_you_mean
from perdure.store.clock import Clock
from perdure.store.sql.dialect import Database, Session, T, Work
from perdure.store.url import DatabaseUrl

_POOL_OPTIONS = {"pool_size": 5.0, "pool_recycle": 1800.0, "connect_timeout": 10.0}
_FILE_OPTIONS = ("sslcert", "sslkey", "sslrootcert", "sslcrl", "ssl_ca", "ssl_cert", "ssl_key")
SYSTEM_ROOTS = "system"
_CHECK_AFTER_SECONDS = 5.0
_PING_SECONDS = 3.0
# No piece of work takes this long unless the way to the server has silently gone.
_WORK_SECONDS = 120.0


class ServerSession(Session):
    opened_at = used_at = 0.0

    @abstractmethod
    async def begin(self) -> None: ...

    @abstractmethod
    async def commit(self) -> None: ...

    @abstractmethod
    async def rollback(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def terminate(self) -> None:
        """Drop the connection without a word; the server rolls back."""


class Server(Database):
    IS_REMOTE = True
    OPTIONS: ClassVar[frozenset[str]]

    def __init__(self, url: DatabaseUrl, clock: Clock | None = None) -> None:
        super().__init__(url)
        self.options = dict(url.options)
        for name in self.options.keys() - self.OPTIONS - _POOL_OPTIONS.keys():
            advice = did_you_mean(name, [*self.OPTIONS, *_POOL_OPTIONS])
            raise InvalidInput(f"the database URL has the unknown option {name!r:.40}.{advice}")
        size, self._recycle, self.connect_timeout = map(self._number, _POOL_OPTIONS)
        # A frozen worker's open transaction must end before its lease does.
        self.idle_transaction_limit = 0.8 * lease_seconds()
        self.idle_limit = self._recycle
        self._clock = clock or Clock()
        self._slots = asyncio.Semaphore(int(size))
        self._idle: list[ServerSession] = []
        self._closed = False

    def _number(self, name: str) -> float:
        with suppress(ValueError):
            if 1 <= (value := float(self.options.pop(name, _POOL_OPTIONS[name]))) < 1e7:
                return value
        raise InvalidInput(f"the database URL's option {name} must be a number, 1 or more")

    @abstractmethod
    async def connect(self) -> ServerSession: ...

    @classmethod
    async def open(cls, url: DatabaseUrl) -> Self:
        """Fails at once: a wrong address is likelier now than an outage."""
        for name, path in url.options:
            is_file = name in _FILE_OPTIONS and (name, path) != ("sslrootcert", SYSTEM_ROOTS)
            if is_file and not os.path.isfile(path):
                raise InvalidInput(f"the database URL's option {name} names no file: {path!r}")
        database = cls(url)
        try:
            database._idle.append(await database._connect())
        except Exception as error:
            if isinstance(error, PerdureError) or not database.is_own(error):
                raise
            cause = database.explain(error)
            raise StoreError(f"cannot connect to the database {url}: {cause}") from None
        return database

    async def for_thread(self) -> Self:
        return type(self)(self.url, self._clock)

    async def close(self) -> None:
        self._closed = True
        idle, self._idle = self._idle, []
        for session in idle:
            try:
                with suppress(Exception):
                    await asyncio.wait_for(session.close(), 1)
            finally:
                session.terminate()

    def now(self) -> int:
        return self._clock.now()

    def explain(self, error: Exception) -> str:
        return (
            "it did not answer in time" if type(error) is TimeoutError else super().explain(error)
        )

    async def _read_clock(self, session: Session) -> None:
        asked_at = time.monotonic()
        self._clock.set(int((await session.fetch("SELECT {now}"))[0][0]), asked_at)

    async def heartbeat(self, worker_id: str) -> bool:
        # One statement, so that a worker cannot freeze with its own row locked.
        renew = "UPDATE perdure_workers SET seen_at = {now} WHERE id = ?"
        return await self.read(lambda session: session.execute(renew, worker_id)) == 1

    async def write(self, work: Work[T]) -> T:
        async def transact(session: Session) -> T:
            assert isinstance(session, ServerSession)
            await session.begin()
            try:
                result = await work(session)
            except Exception as error:
                if not self.is_own(error):
                    await session.rollback()
                raise
            await session.commit()
            return result

        return await self.read(transact)

    async def read(self, work: Work[T]) -> T:
        async with self._slots:
            session = await self._take()
            try:
                async with asyncio.timeout(_WORK_SECONDS):
                    result = await work(session)
            except BaseException as error:
                if isinstance(error, Exception) and not self.is_own(error):
                    self._give_back(session)
                else:
                    # Also a connection that has become read-only: a new one may reach the primary.
                    session.terminate()
                    for other in self._idle:
                        other.used_at = min(other.used_at, time.monotonic() - _CHECK_AFTER_SECONDS)
                raise
            self._give_back(session)
            return result

    def _give_back(self, session: ServerSession) -> None:
        session.used_at = time.monotonic()
        if self._closed:
            session.terminate()
        else:
            self._idle.append(session)

    async def _take(self) -> ServerSession:
        while self._idle:
            session, now, usable = self._idle.pop(), time.monotonic(), False
            try:
                if (
                    now - session.opened_at > self._recycle
                    or now - session.used_at > self.idle_limit
                ):
                    continue
                if now - min(session.used_at, self._clock.read_at) >= _CHECK_AFTER_SECONDS:
                    async with asyncio.timeout(_PING_SECONDS):
                        await self._read_clock(session)
                usable = True
                return session
            except Exception:
                continue
            finally:
                if not usable:
                    session.terminate()
        return await self._connect()

    async def _connect(self) -> ServerSession:
        async with asyncio.timeout(self.connect_timeout):
            session = await self.connect()
            try:
                await self._read_clock(session)
            except BaseException:
                session.terminate()
                raise
        session.opened_at = session.used_at = time.monotonic()
        return session
