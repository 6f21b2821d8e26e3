"""What differs between databases.

Statements are written once, with `?` for a value and these marks: `{in}` tests membership in a
list value, `{now}` is the database's clock, `{lock}` locks the selected rows, and `{skip}` locks
them too but passes over those that another transaction holds.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from perdure.store.sql.schema import Row, Table, WorkerRow
from perdure.store.url import DatabaseUrl

T = TypeVar("T")
Values: TypeAlias = Sequence[Sequence[Any]]
Work: TypeAlias = Callable[["Session"], Awaitable[T]]


class Session(ABC):
    """One connection for the length of one piece of work, which awaits nothing else."""

    TYPES: ClassVar[dict[str, str]]
    PARTIAL_INDEXES: ClassVar[bool] = True

    @abstractmethod
    async def fetch(self, sql: str, *values: Any) -> Values: ...

    @abstractmethod
    async def execute(self, sql: str, *values: Any) -> int:
        """Returns the number of rows matched."""

    @abstractmethod
    async def insert(self, table: Table[Any], rows: Values, *, if_absent: bool = False) -> None: ...

    @abstractmethod
    async def update(self, table: Table[Any], columns: tuple[str, ...], rows: Values) -> None:
        """Set `columns` in many rows. The first column is the table's key."""

    @abstractmethod
    async def has_table(self, name: str) -> bool: ...

    async def select(self, table: Table[Row], where: str, *values: Any) -> list[Row]:
        rows = await self.fetch(f"SELECT {table.column_list} FROM {table.name} {where}", *values)
        return [table.row(*row) for row in rows]

    async def lock_schema(self) -> None:  # noqa: B027
        """Keep other processes from migrating until this piece of work is over."""

    async def create(self, table: Table[Any]) -> None:
        parts = [
            f"{c.name} {self.TYPES[c.type]}{'' if c.nullable else ' NOT NULL'}"
            for c in table.columns.values()
        ]
        parts.append(f"PRIMARY KEY ({', '.join(table.key)})")
        indexes = {f"{table.name}_by_{index[0]}": index for index in table.indexes}
        if not self.PARTIAL_INDEXES:
            parts += [f"INDEX {name} ({', '.join(index)})" for name, index in indexes.items()]
            indexes = {}
        options = self.table_options(table)
        await self.execute(f"CREATE TABLE IF NOT EXISTS {table.name} ({', '.join(parts)}){options}")
        for name, index in indexes.items():
            where = f" WHERE {index[0]} IS NOT NULL" if table.columns[index[0]].nullable else ""
            await self.execute(f"CREATE INDEX {name} ON {table.name} ({', '.join(index)}){where}")

    def table_options(self, table: Table[Any]) -> str:
        return ""


class Database(ABC):
    """Connections to one database, and its notion of time and of a live worker."""

    url: DatabaseUrl
    clock_offset = 0

    @classmethod
    @abstractmethod
    async def open(cls, url: DatabaseUrl) -> Self: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def write(self, work: Work[T]) -> T:
        """Do `work` in one transaction, durably."""

    @abstractmethod
    async def read(self, work: Work[T]) -> T:
        """Do `work` outside a transaction: each statement sees what was committed before it."""

    @abstractmethod
    def is_passing(self, error: Exception) -> bool:
        """Whether the same work may succeed if it is tried again."""

    @abstractmethod
    def is_own(self, error: Exception) -> bool:
        """Whether the error comes from the database or the way to it."""

    def now(self) -> int:
        return time.time_ns() // 1000 + self.clock_offset

    async def announce(self, worker_id: str) -> None:  # noqa: B027
        """Called before a worker's row is stored."""

    async def forget(self, worker_id: str) -> None:  # noqa: B027
        """Called after a worker's row is deleted."""

    async def heartbeat(self, worker_id: str) -> bool:
        renew = "UPDATE perdure_workers SET seen_at = {now} WHERE id = ?"
        return await self.write(lambda session: session.execute(renew, worker_id)) == 1

    def last_seen(self, worker: WorkerRow) -> int | None:
        """When the worker last gave a sign of life, or None if it is known to be dead."""
        return worker.seen_at
