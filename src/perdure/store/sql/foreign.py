"""Starts a run inside the caller's own open transaction, whichever library that belongs to."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from perdure.model.errors import InvalidInput
from perdure.store.interface import Borrowed
from perdure.store.sql.dialect import Change, Session, Stale, Values
from perdure.store.sql.schema import RUNS

# With the database that each speaks to. SQLAlchemy's connections name their own.
_LIBRARIES = {
    "sqlalchemy": None,
    "sqlite3": "sqlite",
    "aiosqlite": "sqlite",
    "asyncpg": "postgresql",
    "psycopg": "postgresql",
}
_IF_ABSENT = {
    "sqlite": "INSERT OR IGNORE INTO {}",
    "postgresql": "INSERT INTO {} ON CONFLICT DO NOTHING",
    "mysql": "INSERT IGNORE INTO {}",
}


async def _call_here(call: Callable[[], Any]) -> Any:
    result = call()
    return await result if inspect.isawaitable(result) else result


class ForeignSession(Session):
    """Only inserts and simple reads, with nothing that would change the caller's session."""

    def __init__(self, connection: Any, dialect: str) -> None:
        borrowed = (
            connection if isinstance(connection, Borrowed) else Borrowed(connection, _call_here)
        )
        self._connection, self._call = borrowed
        self._dialect = dialect
        libraries = (cls.__module__.partition(".")[0] for cls in type(self._connection).__mro__)
        self._library = next((name for name in libraries if name in _LIBRARIES), "")
        if not self._library or not any(
            hasattr(self._connection, name) for name in ("commit", "is_in_transaction")
        ):
            raise InvalidInput(
                "connection must be an open connection of sqlite3, asyncpg or psycopg, or a "
                f"SQLAlchemy connection or session, not {type(self._connection).__name__}"
            )
        is_async = self._library == "asyncpg" or inspect.iscoroutinefunction(
            self._connection.commit
        )
        if is_async and borrowed is connection:
            raise InvalidInput("connection is asynchronous, so it needs Client and not SyncClient")

    async def _run(self, sql: str, values: tuple[Any, ...], fetch: bool) -> Any:
        """The rows, or else how many were inserted."""
        connection, call, library = self._connection, self._call, self._library
        values = tuple(str(value) if isinstance(value, str) else value for value in values)
        if self._dialect == "mysql":
            sql, values = _in_hex(sql, values)
        numbers = iter(range(1, len(values) + 1))
        if library == "asyncpg":
            sql = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
            if fetch:
                return await connection.fetch(sql, *values)
            matched = (await connection.execute(sql, *values)).rpartition(" ")[2]
            return matched if matched.isdigit() else 0
        if library == "sqlalchemy":
            from sqlalchemy import text

            statement = text(re.sub(r"\?", lambda _: f":p{next(numbers)}", sql))
            named = {f"p{number}": value for number, value in enumerate(values, 1)}
            cursor = await call(lambda: connection.execute(statement, named))
        else:
            cursor = await call(connection.cursor)
            # Whatever shape the caller has chosen for rows, these come as tuples.
            if library == "psycopg":
                from psycopg.rows import tuple_row

                cursor.row_factory = tuple_row
            else:
                cursor.row_factory = None
            sql = sql if "sqlite" in library else sql.replace("?", "%s")
            await call(lambda: cursor.execute(sql, values))
        return await call(cursor.fetchall) if fetch else cursor.rowcount

    async def fetch(self, sql: str, *values: Any) -> Values:
        rows = await self._run(sql, values, fetch=True)
        return [[bytes(v) if isinstance(v, memoryview) else v for v in row] for row in rows]

    async def execute(self, sql: str, *values: Any) -> int:
        return int(await self._run(sql, values, fetch=False))

    async def apply(self, changes: Sequence[Change]) -> None:
        """All or nothing, since the caller may catch an error or a timeout and still commit."""
        # Clashing with a run would lock it on MySQL, and can fail a snapshot on PostgreSQL.
        for row in (row for change in changes if change.table is RUNS for row in change.rows):
            if await self.fetch("SELECT 1 FROM perdure_runs WHERE id = ?", row[0]):
                raise Stale
        await self.execute("SAVEPOINT perdure")
        try:
            await super().apply(changes)
        except BaseException:
            with suppress(Exception):  # the whole transaction is gone
                await self.execute("ROLLBACK TO SAVEPOINT perdure")
            raise
        await self.execute("RELEASE SAVEPOINT perdure")

    async def make(self, change: Change) -> int:
        """A clash must not raise, since on PostgreSQL that would end the caller's transaction."""
        marks = ", ".join("?" * len(change.names))
        sql = _IF_ABSENT[self._dialect].format(f"{change.table.name} VALUES ({marks})")
        for row in change.rows:
            if await self.execute(sql, *row) == 0 and change.table is RUNS:
                raise Stale
        return len(change.rows)

    async def check_transaction(self) -> None:
        """Outside a transaction, a worker could see a run before its journal."""
        driver, dialect = await self._driver()
        if dialect != self._dialect:
            raise InvalidInput(f"connection is to {dialect}, but the client uses {self._dialect}")
        # Some drivers begin only with the first write, so this is one that changes nothing.
        await self.execute("DELETE FROM perdure_seen WHERE 1 = 0")
        if not await self._call(lambda: _in_transaction(driver)):
            raise InvalidInput("connection is in autocommit mode; begin a transaction on it first")

    async def _driver(self) -> tuple[Any, str]:
        connection = self._connection
        if dialect := _LIBRARIES[self._library]:
            return connection, dialect
        if hasattr(connection, "flush"):  # a session
            connection = await self._call(connection.connection)
        plain = getattr(connection, "sync_connection", connection)
        return plain.connection.driver_connection, plain.dialect.name.replace("mariadb", "mysql")


def _in_hex(sql: str, values: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """In a connection's narrower character set, INSERT IGNORE would store other text silently."""
    raw = [value.encode() if isinstance(value, str) else value for value in values]
    marks = ("UNHEX(?)" if isinstance(value, bytes) else "?" for value in raw)
    spelled = tuple(value.hex() if isinstance(value, bytes) else value for value in raw)
    return re.sub(r"\?", lambda _: next(marks), sql), spelled


def _in_transaction(driver: Any) -> bool:
    if hasattr(driver, "in_transaction"):
        return bool(driver.in_transaction)
    if hasattr(driver, "is_in_transaction"):
        return bool(driver.is_in_transaction())
    if hasattr(driver, "get_autocommit"):
        return not driver.get_autocommit() or bool(getattr(driver, "server_status", 0) & 1)
    return not hasattr(driver, "info") or bool(driver.info.transaction_status)
