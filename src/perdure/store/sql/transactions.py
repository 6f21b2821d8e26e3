"""Opens a SQL database, rides out its faults, and commits to it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Self

from perdure.model.errors import PerdureError, StoreError, StoreUnavailable
from perdure.model.extras import needs_extra
from perdure.model.records import Mail, News
from perdure.model.writes import DONE, Send, Verdict, Write
from perdure.store.sql.dialect import Database, Session, T, Work
from perdure.store.sql.ledger import Ledger, NeedsLocks
from perdure.store.sql.migrate import is_current, migrate
from perdure.store.sql.parts import Lanes
from perdure.store.sql.schema import RUNS, RunRow
from perdure.store.sql.transitions import Transitions, look_up_requests, needs_look_up, touched
from perdure.store.url import DatabaseUrl

log = logging.getLogger("perdure")

PATIENCE_SECONDS = 60.0
_MOST_REMEMBERED = 100_000
# The module, which is also the name of its extra, and the class.
_DIALECTS = {
    "sqlite": ("sqlite", "Sqlite"),
    "postgresql": ("postgres", "Postgres"),
    "mysql": ("mysql", "Mysql"),
}


def dialect_of(url: DatabaseUrl) -> type[Database]:
    module, name = _DIALECTS[url.dialect]
    with needs_extra(module):
        dialect: type[Database] = getattr(import_module(f"perdure.store.sql.{module}"), name)
    return dialect


class Transactions:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.now = database.now
        self._lanes = Lanes()
        self._hints = database.hints()
        # The rows of the runs that this process holds, as it last wrote them.
        self._remembered: dict[str, RunRow] = {}
        self.tell_own_stop: Callable[[], None] = lambda: None
        self.hand_over: Callable[[str, Mail], bool] = lambda *_: False
        self._tell: Callable[[News], None] = lambda _: None

    @classmethod
    async def open(cls, url: DatabaseUrl) -> Self:
        store = cls(await dialect_of(url).open(url))
        try:
            if not await store._read(is_current):
                await store._write(migrate)
        except BaseException:
            await store.close()
            raise
        return store

    async def close(self) -> None:
        try:
            await self._hints.close()
        finally:
            await self.database.close()

    def listen(self, tell: Callable[[News], None]) -> None:
        self._tell = tell
        self._hints.listen(tell)

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]:
        named = touched(writes)
        if (verdicts := await self._commit_unlocked(writes, named)) is not None:
            return verdicts

        async def apply(ledger: Ledger) -> list[Verdict]:
            await ledger.lock(named)
            await look_up_requests(ledger, ledger.session, writes)
            ledger.now = self.now()  # a time taken under the locks orders what they guard
            return await Transitions(ledger).apply(writes)

        return await self._in_ledger(apply)

    async def _in_ledger(self, work: Callable[[Ledger], Awaitable[T]]) -> T:
        """One transaction, which saves what `work` has changed in the ledger."""

        async def transact(session: Session) -> tuple[Ledger, T]:
            ledger = Ledger(session, self.now(), self._lanes.known)
            result = await work(ledger)
            await ledger.save()
            return ledger, result

        ledger, result = await self._write(transact)
        self._committed(ledger)
        return result

    async def _commit_unlocked(
        self, writes: Sequence[Write], named: dict[str, bool]
    ) -> list[Verdict] | None:
        """The same rules on rows that are remembered, or else read without locks.

        The changes apply only if none of those rows has a newer revision.
        """
        ledger, remembered = Ledger(None, self.now(), self._lanes.known), self._remembered
        unknown = []
        for run_id, fresh in named.items():
            if (run := remembered.pop(run_id, None)) is not None:
                ledger.runs[run_id] = ledger.progressed[run_id] = run
            elif fresh:
                ledger.absent.add(run_id)
            else:
                unknown.append(run_id)
        if unknown or (Send in map(type, writes) and any(map(needs_look_up, writes))):
            if not self.database.IS_REMOTE:
                return None  # here locks cost less than a second piece of work
            await self._read(partial(self._read_rest, ledger, unknown, writes))
        try:
            verdicts = await Transitions(ledger).apply(writes)
            for verdict in verdicts:
                if verdict.outcome is not DONE:
                    return None
            if not await self.database.apply_alone(ledger.changes()):
                return None
        except NeedsLocks:
            return None
        except Exception as error:
            if self.database.is_own(error):
                return None  # the locking way finds out whether it was stored
            raise
        self._committed(ledger)
        return verdicts

    async def _read_rest(
        self, ledger: Ledger, run_ids: list[str], writes: Sequence[Write], session: Session
    ) -> None:
        for run in await session.select(RUNS, "WHERE id {in}", run_ids) if run_ids else ():
            ledger.runs[run.id] = ledger.progressed[run.id] = run
        ledger.absent.update(run_ids)
        # After the runs, since whatever changes these also gives its run a new revision.
        await look_up_requests(ledger, session, writes)
        ledger.now = self.now()

    def _committed(self, ledger: Ledger) -> None:
        self._lanes.known.update(ledger.new_lanes)
        remembered = self._remembered
        if len(remembered) > _MOST_REMEMBERED:
            remembered.clear()
        for run_id, run in ledger.runs.items():
            if run.owner in self.database.workers:
                remembered[run_id] = run
            else:
                remembered.pop(run_id, None)
        for worker_id, mail in ledger.mail:
            ledger.has_work |= not self.hand_over(worker_id, mail)
        if ledger.has_work:
            self._announce_work()
        if ledger.has_stops:
            self.tell_own_stop()
            self._hints.send("stop")

    def _announce_work(self) -> None:
        self._tell("work")
        self._hints.send("work")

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
                cause = f"{database.url}: {database.explain(error)}"
                if not database.is_passing(error):
                    raise StoreError(f"cannot use the database {cause}") from error
                give_up_at = give_up_at or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > give_up_at:
                    raise StoreUnavailable(f"no answer from the database {cause}") from error
                if pause == 0.02:  # the first repeats are routine: a deadlock, a stale connection
                    log.warning("waiting for the database %s", cause)
            await asyncio.sleep(pause)
            pause = min(2 * pause or 0.01, 0.25)
