"""SQLite: one writing thread and one reading thread per file in a process."""

import asyncio
import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from itertools import chain
from queue import SimpleQueue
from typing import Any, ClassVar, Self

import msgspec

from perdure.model.errors import StoreError
from perdure.store.sql.dialect import (
    NO_HINTS,
    Change,
    Database,
    Hints,
    Session,
    Stale,
    T,
    Values,
    Work,
)
from perdure.store.sql.filelock import FileLock, held_since_touched, touch
from perdure.store.sql.pipes import Pipes
from perdure.store.sql.schema import Row, Table, WorkerRow
from perdure.store.sql.sqlite_batch import ON_CONFLICT, Batch, Batches
from perdure.store.url import MEMORY, DatabaseUrl

_OLDEST = (3, 35)
_MOST_ROWS = 256  # per statement, far below the limit of 32,766 values
# A little below the size at which an application's own connections would checkpoint.
_LOG_BYTES = 3_500_000
# From this many rows on, a batch is worth writing beside the event loop and not in turn with it.
_OVERLAP_ROWS = 32
_HANDOVER_SECONDS = 0.001
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_MARKS = {"in": "IN (SELECT value FROM json_each(?))", "by": NO_HINTS, "lock": "", "skip": ""}
_to_json = msgspec.json.Encoder().encode


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    return sql.format_map(_MARKS)


def _chunks(rows: Values) -> Iterator[Values]:
    """Powers of two, so that a few prepared statements serve every batch size."""
    start = 0
    while start < len(rows):
        size = min(1 << (len(rows) - start).bit_length() - 1, _MOST_ROWS)
        yield rows[start : start + size]
        start += size


@lru_cache(maxsize=512)
def _change_sql(verb: str, table: Table[Any], names: tuple[str, ...], count: int) -> str:
    rows = "VALUES " + ",".join([f"({','.join('?' * len(names))})"] * count)
    # OR FAIL saves a statement journal: any error rolls the whole transaction back anyway.
    if verb.startswith("insert"):
        return f"INSERT OR {ON_CONFLICT[verb]} INTO {table.name} {rows}"
    if verb == "delete":
        keys = ", ".join(f"column{i + 1}" for i in range(len(names)))
        return (
            f"DELETE FROM {table.name} WHERE ({', '.join(names)}) IN (SELECT {keys} FROM ({rows}))"
        )
    value, source = ("?", "") if count == 1 else ("v.column{}", f" FROM ({rows}) AS v")
    pairs = [f"{name} = {value.format(i)}" for i, name in enumerate(names, 1)]
    sets, tests = ", ".join(pairs[2:]), " AND ".join(pairs[:2])
    return f"UPDATE OR FAIL {table.name} SET {sets}{source} WHERE {tests}"


@lru_cache(maxsize=256)
def _select_sql(table: Table[Any], where: str) -> tuple[str, Callable[[str], Any]]:
    rows = f"SELECT {table.column_list} FROM {table.name} {_translate(where)}"
    sql = f"SELECT json_group_array(json_array({table.column_list})) FROM ({rows})"
    return sql, msgspec.json.Decoder(list[table.row]).decode  # type: ignore[name-defined]


class SqliteSession(Session):
    """Its methods never suspend. Each step of a statement gives up the interpreter's lock, and
    beside a busy thread getting it back takes milliseconds, so many rows travel in one step."""

    TYPES: ClassVar = {"name": "TEXT", "text": "TEXT", "integer": "INTEGER", "bytes": "BLOB"}
    FIND_TABLE = "SELECT 1 FROM sqlite_master WHERE name = ?"

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def _run(self, sql: str, values: tuple[Any, ...]) -> sqlite3.Cursor:
        bound = [_to_json(v).decode() if type(v) is list else v for v in values]
        return self.connection.execute(sql, bound)

    async def fetch(self, sql: str, *values: Any) -> Values:
        return self._run(_translate(sql), values).fetchall()

    async def execute(self, sql: str, *values: Any) -> int:
        return self._run(_translate(sql), values).rowcount

    async def select(self, table: Table[Row], where: str, *values: Any) -> list[Row]:
        sql, decode = _select_sql(table, where)
        rows: list[Row] = decode(self._run(sql, values).fetchall()[0][0])
        return rows

    async def make(self, change: Change) -> int:
        matched, (verb, table, rows, _), names = 0, change, change.names
        if len(rows) == 1:
            # An update's id and revision are tested last.
            row = (*rows[0][2:], *rows[0][:2]) if verb == "update" else rows[0]
            return self.connection.execute(_change_sql(verb, table, names, 1), row).rowcount
        for chunk in _chunks(rows):
            if len(chunk) == 1:
                return matched + await self.make(change._replace(rows=chunk))
            values = list(chain.from_iterable(chunk))
            sql = _change_sql(verb, table, names, len(chunk))
            matched += self.connection.execute(sql, values).rowcount
        return matched

    def table_options(self, table: Table[Any]) -> str:
        # In a table without rowids, a search reads the whole of each large row that it passes.
        has_payload = "body" in table.columns
        return "" if has_payload else " WITHOUT ROWID"


def finish(work: Work[T], session: Session) -> T:
    """Run work that never suspends."""
    steps = work(session).__await__()
    try:
        steps.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("work on a session awaited something else")


class _Thread:
    """Does one job at a time for any event loop, with less ado than an executor."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = (
            SimpleQueue()
        )
        # A job may leave this to be done once its own outcome is on the way.
        self.next_job: Callable[[], None] | None = None
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        future = asyncio.get_running_loop().create_future()
        self._jobs.put((job, future))
        return future

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            outcome: tuple[Any, Exception | None]
            try:
                outcome = job(), None
            except Exception as error:
                outcome = None, error
            with suppress(RuntimeError):  # its loop has closed
                future.get_loop().call_soon_threadsafe(self._settle, future, *outcome)
            del job, future, outcome
            if (next_job := self.next_job) is not None:
                self.next_job = None
                next_job()

    @staticmethod
    def _settle(future: asyncio.Future[Any], value: Any, error: Exception | None) -> None:
        if future.cancelled():
            return
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)


class Sqlite(Database):
    """Shared by every loop of the process. Lock files live in a folder beside the database.

    Writers take turns by a lock file, which wakes the next one at once where SQLite would poll.
    """

    _shared: ClassVar[dict[tuple[int, str], "Sqlite"]] = {}
    _sharing = threading.Lock()

    def __init__(self, url: DatabaseUrl) -> None:
        super().__init__(url)
        self._users = 0
        self._in_memory = url.database == MEMORY
        self._locks = f"{url.database}-locks"
        self._log = f"{url.database}-wal"
        self._writer = _Thread("perdure-sqlite-writer")
        self._reader = self._writer if self._in_memory else _Thread("perdure-sqlite-reader")
        self._sessions: dict[_Thread, SqliteSession] = {}
        self._write_lock: FileLock | None = None
        self._worker_locks: dict[str, FileLock] = {}
        self._batches: Batches | None = None
        self._guard: sqlite3.Connection | None = None

    @classmethod
    async def open(cls, url: DatabaseUrl) -> Self:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise StoreError(f"Perdure needs SQLite 3.35 or newer, not {sqlite3.sqlite_version}")
        with cls._sharing:
            key = os.getpid(), url.database
            database = cls._shared.get(key) or cls._shared.setdefault(key, cls(url))
            database._users += 1
        assert isinstance(database, cls)
        return database

    async def for_thread(self) -> Self:
        return await self.open(self.url)

    async def close(self) -> None:
        with self._sharing:
            self._users -= 1
            if self._users:
                return
            del self._shared[os.getpid(), self.url.database]
        for thread in dict.fromkeys([self._reader, self._writer]):
            closed = thread.run(partial(self._disconnect, thread))
            thread.stop()
            await closed

    async def write(self, work: Work[T]) -> T:
        return await self._writer.run(partial(self._transact, work))

    async def read(self, work: Work[T]) -> T:
        if self._writer not in self._sessions:  # the writer sets the file up
            await self._writer.run(partial(self._session, self._writer))
        return await self._reader.run(lambda: finish(work, self._session(self._reader)))

    async def apply_alone(self, changes: Sequence[Change]) -> bool:
        if self._in_memory or len(changes[0].rows) + len(changes[-1].rows) < _OVERLAP_ROWS:
            return await super().apply_alone(changes)
        under_way = threading.Lock()
        under_way.acquire()
        written = self._writer.run(partial(self._apply_batch, Batch(changes), under_way))
        # The writer can only begin while this thread leaves the interpreter to it.
        under_way.acquire(timeout=_HANDOVER_SECONDS)
        with suppress(Stale):
            await written
            return True
        return False

    def hints(self) -> Hints:
        return Hints() if self._in_memory or sys.platform == "win32" else Pipes(self._locks)

    def is_passing(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING

    def is_own(self, error: Exception) -> bool:
        return isinstance(error, sqlite3.Error | OSError)

    def _session(self, thread: _Thread) -> SqliteSession:
        if thread not in self._sessions:
            folder = os.path.dirname(self.url.database)
            if not self._in_memory and not os.path.isdir(folder):
                raise StoreError(f"cannot open {self.url}: the folder {folder} does not exist")
            connection = sqlite3.connect(
                self.url.database, timeout=5, isolation_level=None, cached_statements=512
            )
            try:
                if thread is self._writer and not self._in_memory:
                    self._make_durable(connection)
            except BaseException:
                connection.close()
                raise
            self._sessions[thread] = SqliteSession(connection)
        return self._sessions[thread]

    def _make_durable(self, connection: sqlite3.Connection) -> None:
        in_wal = connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA fullfsync=ON")  # macOS's plain fsync stops at the drive's cache
        connection.execute("PRAGMA temp_store=MEMORY")
        connection.execute("PRAGMA wal_autocheckpoint=0")
        connection.execute(f"PRAGMA journal_size_limit={_LOG_BYTES}")
        os.makedirs(self._locks, exist_ok=True)
        self._write_lock = self._write_lock or FileLock(os.path.join(self._locks, "write"))
        if not in_wal:
            self._write_lock.acquire()
            try:
                if connection.execute("PRAGMA journal_mode=WAL").fetchall() != [("wal",)]:
                    raise StoreError(f"{self.url} is on a file system that cannot use SQLite's WAL")
            finally:
                self._write_lock.release()

    def _transact(self, work: Work[T]) -> T:
        session = self._session(self._writer)
        connection, lock = session.connection, self._write_lock
        if lock:
            lock.acquire()
        try:
            connection.execute("BEGIN IMMEDIATE")
            result = finish(work, session)
            connection.execute("COMMIT")
            if lock:
                self._plan_checkpoint()
            return result
        finally:
            try:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
            finally:
                if lock:
                    lock.release()

    def _apply_batch(self, batch: Batch, under_way: threading.Lock) -> None:
        connection, lock = self._session(self._writer).connection, self._write_lock
        assert lock is not None
        batches = self._batches = self._batches or Batches(connection)
        statement, is_free = batches.prepare(batch), lock.acquire(wait=False)
        under_way.release()
        if not is_free:
            lock.acquire()
        try:
            batches.run(statement, batch)
            self._plan_checkpoint()
        finally:
            lock.release()

    def _plan_checkpoint(self) -> None:
        """After the commit has been told, so that its runs go on meanwhile."""
        if os.stat(self._log).st_size > _LOG_BYTES:
            self._writer.next_job = self._checkpoint

    def _checkpoint(self) -> None:
        """Up to SQLite 3.51.2, a checkpoint beside another connection's commit can corrupt the
        file. So a second connection keeps all writers out meanwhile, the application's too."""
        connection, lock = self._sessions[self._writer].connection, self._write_lock
        assert lock is not None
        with suppress(sqlite3.Error, OSError):  # the next commit tries again
            if self._guard is None:
                self._guard = sqlite3.connect(self.url.database, timeout=0, isolation_level=None)
            with ExitStack() as held:
                lock.acquire()
                held.callback(lock.release)
                self._guard.execute("BEGIN IMMEDIATE")
                held.callback(self._guard.execute, "ROLLBACK")
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _disconnect(self, thread: _Thread) -> None:
        if thread is self._writer and self._guard is not None:
            self._guard.close()
        # Closing checkpoints only when no other connection is open, so it needs no lock.
        if session := self._sessions.pop(thread, None):
            session.connection.close()
        if thread is self._writer:
            for lock in filter(None, [self._write_lock, *self._worker_locks.values()]):
                lock.close()

    # A worker is alive while it holds its lock file, and awake while it keeps touching it.

    def _worker_file(self, worker_id: str) -> str:
        return os.path.join(self._locks, worker_id.encode().hex())

    async def announce(self, worker_id: str) -> None:
        await super().announce(worker_id)
        if not self._in_memory and worker_id not in self._worker_locks:
            lock = self._worker_locks[worker_id] = FileLock(self._worker_file(worker_id))
            lock.acquire()

    async def forget(self, worker_id: str) -> None:
        await super().forget(worker_id)
        if lock := self._worker_locks.pop(worker_id, None):
            lock.close()
        if not self._in_memory:
            with suppress(FileNotFoundError, PermissionError):
                os.remove(self._worker_file(worker_id))

    async def heartbeat(self, worker_id: str) -> bool:
        if worker_id in self._worker_locks:
            return touch(self._worker_file(worker_id))
        renew = "UPDATE perdure_workers SET seen_at = ? WHERE id = ?"
        return await self.write(lambda session: session.execute(renew, self.now(), worker_id)) == 1

    def last_seen(self, worker: WorkerRow) -> int | None:
        if worker.remote:  # it outlives the server that it works through
            return worker.seen_at
        if self._in_memory:
            return self.now() if worker.id in self.workers else None
        return held_since_touched(self._worker_file(worker.id))
