"""What differs between databases.

Statements are written once, with `?` for a value and these marks: `{in}` tests membership in a
list value, `{now}` is the database's clock, `{lock}` locks the selected rows, and `{skip}` locks
them too but passes over those that another transaction holds. `{by[column]}` after the runs
or schedules insists on that column's index, where a planner could pass it over.
"""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeVar

from perdure.model.records import News
from perdure.store.sql.schema import Row, Table, WorkerRow
from perdure.store.url import DatabaseUrl

NO_HINTS: dict[str, str] = defaultdict(str)
T = TypeVar("T")
Values: TypeAlias = Sequence[Sequence[Any]]
Work: TypeAlias = Callable[["Session"], Awaitable[T]]


class Change(NamedTuple):
    """A bulk write. An insert gives whole rows, and a delete gives keys.

    An update's first two columns are a row's id and the revision that it must still have.
    """

    verb: Literal["insert", "insert if absent", "insert or replace", "update", "delete"]
    table: Table[Any]
    rows: Values
    columns: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        table = self.table
        return self.columns or (table.key if self.verb == "delete" else table.row.__struct_fields__)

    @property
    def shape(self) -> "Shape":
        return self.verb, self.table, self.names


Shape: TypeAlias = tuple[str, Table[Any], tuple[str, ...]]


class Stale(Exception):
    """A row is not as a change expected it, so the transaction must be rolled back."""


class Session(ABC):
    """One connection for the length of one piece of work, which awaits nothing else."""

    TYPES: ClassVar[dict[str, str]]
    FIND_TABLE: ClassVar[str]
    PARTIAL_INDEXES: ClassVar[bool] = True

    @abstractmethod
    async def fetch(self, sql: str, *values: Any) -> Values: ...

    @abstractmethod
    async def execute(self, sql: str, *values: Any) -> int:
        """Returns the number of rows matched."""

    async def make(self, change: Change) -> int:
        """Returns the number of rows matched. A dialect has this or its own `apply`."""
        raise TypeError(f"{type(self).__name__} cannot {change.verb}")

    async def apply(self, changes: Sequence[Change]) -> None:
        for change in changes:
            if await self.make(change) < len(change.rows) and change.verb == "update":
                raise Stale

    async def insert(self, table: Table[Any], rows: Values, *, if_absent: bool = False) -> None:
        if rows:
            await self.apply([Change("insert if absent" if if_absent else "insert", table, rows)])

    async def has_table(self, name: str) -> bool:
        return bool(await self.fetch(self.FIND_TABLE, name))

    async def select(self, table: Table[Row], where: str, *values: Any) -> list[Row]:
        rows = await self.fetch(f"SELECT {table.column_list} FROM {table.name} {where}", *values)
        return [table.row(*row) for row in rows]

    async def select_keys(self, table: Table[Row], keys: Values) -> list[Row]:
        """A dialect whose statements cross a network reads them all in one."""
        where = f"WHERE {' AND '.join(f'{name} = ?' for name in table.key)}"
        return [row for key in keys for row in await self.select(table, where, *key)]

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


class Hints:
    """Tells other processes that it is worth polling now. Losing a hint costs only time."""

    # Between one process's hints. Each makes all the others poll, and a busy one polls anyway.
    GAP_SECONDS = 0.02

    def listen(self, tell: Callable[[News], None]) -> None: ...

    def send(self, news: News) -> None: ...

    async def close(self) -> None: ...


class Database(ABC):
    """Connections to one database, and its notion of time and of a live worker."""

    # Whether each statement costs a round trip.
    IS_REMOTE: ClassVar[bool] = False

    def __init__(self, url: DatabaseUrl) -> None:
        self.url = url
        # The workers that run in this process.
        self.workers: set[str] = set()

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

    @abstractmethod
    async def for_thread(self) -> Self:
        """Connections for another thread's event loop."""

    @abstractmethod
    async def heartbeat(self, worker_id: str) -> bool: ...

    async def apply_alone(self, changes: Sequence[Change]) -> bool:
        """A transaction of just these changes. False if a row was stale, and nothing changed."""
        try:
            await self.write(lambda session: session.apply(changes))
        except Stale:
            return False
        return True

    def explain(self, error: Exception) -> str:
        return " ".join(str(error).split()) or type(error).__name__

    def now(self) -> int:
        return time.time_ns() // 1000

    def hints(self) -> Hints:
        """For the running event loop."""
        return Hints()

    async def announce(self, worker_id: str) -> None:
        """Called before a worker's row is stored."""
        self.workers.add(worker_id)

    async def forget(self, worker_id: str) -> None:
        """Called after a worker's row is deleted."""
        self.workers.discard(worker_id)

    def last_seen(self, worker: WorkerRow) -> int | None:
        """When the worker last gave a sign of life, or None if it is known to be dead."""
        return worker.seen_at
