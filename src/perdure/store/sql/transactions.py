"""Opens a SQL database, rides out its faults, and commits to it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from importlib import import_module
from typing import Self

from perdure.model.errors import PerdureError, StoreError, StoreUnavailable
from perdure.model.records import Verdict, Write
from perdure.store.sql.dialect import Database, Session, T, Work
from perdure.store.sql.ledger import Ledger
from perdure.store.sql.migrate import is_current, migrate
from perdure.store.sql.parts import Lanes
from perdure.store.url import DatabaseUrl

log = logging.getLogger("perdure")

PATIENCE_SECONDS = 60.0
_DIALECTS = {"sqlite": ("sqlite", "Sqlite")}


async def connect(url: DatabaseUrl) -> Database:
    if url.dialect not in _DIALECTS:
        raise StoreError(f"cannot open {url}: this version stores runs in SQLite only")
    module, name = _DIALECTS[url.dialect]
    dialect: type[Database] = getattr(import_module(f"perdure.store.sql.{module}"), name)
    return await dialect.open(url)


class Transactions:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.now = database.now
        self._lanes = Lanes()

    @classmethod
    async def open(cls, url: DatabaseUrl) -> Self:
        store = cls(await connect(url))
        try:
            if not await store._read(is_current):
                await store._write(migrate)
        except BaseException:
            await store.close()
            raise
        return store

    async def close(self) -> None:
        await self.database.close()

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]:
        async def apply(session: Session) -> tuple[Ledger, list[Verdict]]:
            ledger = Ledger(session, self.now(), self._lanes.known)
            return ledger, await ledger.apply(writes)

        ledger, verdicts = await self._write(apply)
        self._lanes.known.update(ledger.new_lanes)
        return verdicts

    def _write(self, work: Work[T]) -> Awaitable[T]:
        return self._persist(self.database.write, work)

    def _read(self, work: Work[T]) -> Awaitable[T]:
        return self._persist(self.database.read, work)

    async def _persist(self, do: Callable[[Work[T]], Awaitable[T]], work: Work[T]) -> T:
        """Try the whole piece of work again while the database's fault may pass."""
        database, pause, give_up_at = self.database, 0.0, 0.0
        while True:
            try:
                return await do(work)
            except PerdureError:
                raise
            except Exception as error:
                if not database.is_own(error):
                    raise
                cause = f"{database.url}: {error or type(error).__name__}"
                if not database.is_passing(error):
                    raise StoreError(f"cannot use the database {cause}") from error
                give_up_at = give_up_at or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > give_up_at:
                    raise StoreUnavailable(f"no answer from the database {cause}") from error
                if pause == 0.02:  # the first repeats are routine: a deadlock, a stale connection
                    log.warning("waiting for the database %s", cause)
            await asyncio.sleep(pause)
            pause = min(2 * pause or 0.01, 0.25)
