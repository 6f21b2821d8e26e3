"""PostgreSQL, through asyncpg: directly, or behind a pooler in transaction mode."""

import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, count
from typing import Any, ClassVar
from urllib.parse import urlencode

import asyncpg  # type: ignore[import-untyped]

from perdure.model.errors import InvalidInput
from perdure.store.clock import Clock
from perdure.store.sql.dialect import NO_HINTS, Change, Hints, Shape, Stale, Values
from perdure.store.sql.notices import Notices
from perdure.store.sql.schema import Row, Table
from perdure.store.sql.server import SYSTEM_ROOTS, Server, ServerSession
from perdure.store.url import DatabaseUrl

_MARKS = {
    "in": "= ANY(?)",
    "by": NO_HINTS,
    "now": "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
    "lock": "FOR UPDATE",
    "skip": "FOR UPDATE SKIP LOCKED",
}
_CASTS = {"name": "text", "text": "text", "integer": "bigint", "bytes": "bytea"}
_SCHEMA_LOCK = 0x7065_7264_7572_65  # "perdure"
# Every statement is written for an index. Left to choose, the planner picks a scan while a table
# is empty, and a prepared statement keeps that plan as the table grows.
_PLANNER = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_material": "off",
    "jit": "off",
}
_SETTINGS = (
    "SELECT current_setting('synchronous_commit'), EXISTS (SELECT FROM pg_settings "
    "WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals))"
)
# By the start of the SQLSTATE: connection, deadlock, resources, shutdown, read-only, lock timeout,
# and a key that another transaction has just taken.
_PASSING = ("08", "40", "53", "57", "58", "25006", "25P03", "55P03", "23505")
_DRIVER_OPTIONS = (
    "host port user password passfile dbname sslmode sslcert sslkey sslrootcert sslcrl "
    "sslpassword sslnegotiation target_session_attrs application_name options"
)


@lru_cache(maxsize=512)
def translate(sql: str) -> str:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql.format_map(_MARKS))


def _source(table: Table[Any], columns: Sequence[str], first: int, single: bool) -> str:
    """Rows come as one array for each column. A single row comes plain, which is faster."""
    casts = [f"${i}::{_CASTS[table.columns[n].type]}" for i, n in enumerate(columns, first)]
    rows = f"(VALUES ({', '.join(casts)}))" if single else f"unnest({'[], '.join(casts)}[])"
    return f"{rows} AS v({', '.join(f'c{i}' for i in range(len(columns)))})"


def _change_sql(shape: Shape, first: int, single: bool, condition: str) -> str:
    verb, table, columns = shape
    source = _source(table, columns, first, single)
    if verb.startswith("insert"):
        sql = f"INSERT INTO {table.name} SELECT * FROM {source} WHERE {condition}"
        others = [f"{name} = excluded.{name}" for name in columns if name not in table.key]
        if verb == "insert or replace" and others:
            return f"{sql} ON CONFLICT ({', '.join(table.key)}) DO UPDATE SET {', '.join(others)}"
        return sql if verb == "insert" else f"{sql} ON CONFLICT DO NOTHING"
    match = " AND ".join([*(f"t.{name} = v.c{i}" for i, name in enumerate(table.key)), condition])
    if verb == "delete":
        return f"DELETE FROM {table.name} t USING {source} WHERE {match}"
    sets = ", ".join(f"{name} = v.c{i}" for i, name in enumerate(columns) if i > 1)
    return f"UPDATE {table.name} t SET {sets} FROM {source} WHERE {match}"


@lru_cache(maxsize=512)
def _merged_sql(shapes: tuple[Shape, ...], single: bool) -> str:
    """All changes as one statement, which makes them only if every updated row still matches."""
    starts = accumulate((len(columns) for _, _, columns in shapes), initial=1)
    changes = dict(zip(starts, shapes, strict=False))
    updated = [(start, shape[1]) for start, shape in changes.items() if shape[0] == "update"]
    if not updated:
        check = "SELECT true AS ok"
    elif single:  # the one update is its own check
        start = updated[0][0]
        update = _change_sql(changes.pop(start), start, single, "t.rev = v.c1")
        check = f"{update} RETURNING true AS ok"
    else:
        ids = " || ".join(f"${start}::text[]" for start, _ in updated)
        revs = " || ".join(f"${start + 1}::bigint[]" for start, _ in updated)
        # In the order of their ids, as all other transactions lock them.
        check = (
            f"SELECT count(*) = cardinality({ids}) AS ok FROM "
            f'(SELECT * FROM unnest({ids}, {revs}) AS u(id, rev) ORDER BY id COLLATE "C") u, '
            f"LATERAL (SELECT 1 FROM {updated[0][1].name} t WHERE t.id = u.id AND t.rev = u.rev "
            "FOR UPDATE) locked"
        )
    parts = [f"unchanged AS MATERIALIZED ({check})"] + [
        f"change{start} AS ({_change_sql(shape, start, single, '(SELECT ok FROM unchanged)')})"
        for start, shape in changes.items()
    ]
    return f"WITH {', '.join(parts)} SELECT ok FROM unchanged"


def _system_tls(options: dict[str, str]) -> ssl.SSLContext:
    """As in libpq, the system's roots go with a full check of the certificate and its name."""
    context = ssl.create_default_context()
    if "sslcert" in options:
        context.load_cert_chain(
            options["sslcert"], options.get("sslkey"), options.get("sslpassword", "")
        )
    return context


class PostgresSession(ServerSession):
    TYPES: ClassVar = {
        "name": 'TEXT COLLATE "C"',
        "text": "TEXT",
        "integer": "BIGINT",
        "bytes": "BYTEA",
    }

    # Not to_regclass, whose cache can miss a table made while this waited for the schema lock.
    FIND_TABLE = (
        "SELECT 1 FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace "
        "WHERE c.relname = ? AND n.nspname = current_schema()"
    )

    def __init__(self, connection: Any, begin: str) -> None:
        self.connection = connection
        self._begin = begin

    async def fetch(self, sql: str, *values: Any) -> Values:
        rows: Values = await self.connection.fetch(translate(sql), *values)
        return rows

    async def execute(self, sql: str, *values: Any) -> int:
        matched = (await self.connection.execute(translate(sql), *values)).rpartition(" ")[2]
        return int(matched) if matched.isdigit() else 0

    async def select_keys(self, table: Table[Row], keys: Values) -> list[Row]:
        match = " AND ".join(f"{name} = v.c{i}" for i, name in enumerate(table.key))
        join = f"JOIN {_source(table, table.key, 1, False)} ON {match}"
        return await self.select(table, join, *zip(*keys, strict=True))

    async def apply(self, changes: Sequence[Change]) -> None:
        if not changes:
            return
        values: list[Any] = []
        single = len(changes) == 1 or changes[1].verb != "update"  # updates come first
        for change in changes:
            single = single and len(change.rows) == 1
            values += change.rows[0]
        if not single:
            values = [column for change in changes for column in zip(*change.rows, strict=True)]
        sql = _merged_sql(tuple([change.shape for change in changes]), single)
        if not await self.connection.fetchval(sql, *values):
            raise Stale

    async def lock_schema(self) -> None:
        await self.execute(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")

    def table_options(self, table: Table[Any]) -> str:
        # Room on each page lets a step's update leave the indexes alone.
        return " WITH (fillfactor = 70)" if "rev" in table.columns else ""

    async def begin(self) -> None:
        await self.connection.execute(self._begin)

    async def commit(self) -> None:
        await self.connection.execute("COMMIT")

    async def rollback(self) -> None:
        await self.connection.execute("ROLLBACK")

    async def close(self) -> None:
        await self.connection.close()

    def terminate(self) -> None:
        self.connection.terminate()


class Postgres(Server):
    # The last means something only to other clients, but a hosted database hands it out.
    OPTIONS = frozenset([*_DRIVER_OPTIONS.split(), "ssl", "pgbouncer", "channel_binding", "supa"])

    def __init__(self, url: DatabaseUrl, clock: Clock | None = None) -> None:
        super().__init__(url, clock)
        options = {"application_name": "perdure", "sslmode": self.options.get("ssl", "")}
        options |= {n: v for n, v in self.options.items() if n in _DRIVER_OPTIONS.split()}
        options["sslmode"] = {"true": "require", "false": "disable"}.get(
            options["sslmode"].lower(), options["sslmode"]
        )
        # The driver cannot bind a login to its channel. A checked certificate protects as much.
        if self.options.get("channel_binding") == "require":
            options.setdefault("sslrootcert", SYSTEM_ROOTS)
            options["sslmode"] = "verify-full"
        self._tls = _system_tls(options) if options.get("sslrootcert") == SYSTEM_ROOTS else None
        parts = {"host": url.address, "port": url.port, "dbname": url.database}
        parts |= {"user": url.user, "password": url.password}
        query = {name: value for name, value in (parts | options).items() if value}
        if "," in str(query.get("host")):
            query.setdefault("target_session_attrs", "read-write")
        self._dsn = f"postgresql://?{urlencode(query)}"
        self._pooled = self.options.get("pgbouncer", "").lower() == "true"

    async def _dial(self) -> Any:
        """A pooler hands out a made-up process id. Behind one, nothing outlasts a transaction."""
        try:
            connection = await asyncpg.connect(
                self._dsn,
                ssl=self._tls,
                statement_cache_size=0 if self._pooled else 512,
                max_cached_statement_lifetime=0,
            )
        except OSError:
            raise  # a certificate that fails its check is a ValueError too
        except ValueError as error:
            cause = self.explain(error)
            raise InvalidInput(f"the database URL has a wrong option: {cause}") from None
        if self._pooled:
            return connection
        try:
            # Without parameters, `execute` prepares nothing.
            same = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
            self._pooled = await connection.execute(same) != "SELECT 1"
        except BaseException:
            connection.terminate()
            raise
        if not self._pooled:
            return connection
        await connection.close()
        return await self._dial()

    async def connect(self) -> ServerSession:
        connection = await self._dial()
        try:
            limit = max(round(self.idle_transaction_limit * 1000), 100)
            settings = _PLANNER | {"idle_in_transaction_session_timeout": str(limit)}
            syncs, has_lz4 = await connection.fetchrow(_SETTINGS)
            if syncs == "off":
                settings["synchronous_commit"] = "on"
            if has_lz4:  # the default compression would be most of what a large value costs
                settings["default_toast_compression"] = "lz4"
            begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
            if self._pooled:
                begin += "".join(f"; SET LOCAL {name} = {to}" for name, to in settings.items())
            else:
                settings["plan_cache_mode"] = "force_generic_plan"
                settings["default_transaction_isolation"] = "'read committed'"
                await connection.execute("; ".join(f"SET {n} = {to}" for n, to in settings.items()))
        except BaseException:
            connection.terminate()
            raise
        return PostgresSession(connection, begin)

    async def apply_alone(self, changes: Sequence[Change]) -> bool:
        if self._pooled:
            return await super().apply_alone(changes)
        # One statement is a transaction by itself: one round trip where there would be three.
        with suppress(Stale):
            await self.read(lambda session: session.apply(changes))
            return True
        return False

    def is_own(self, error: Exception) -> bool:
        own = asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError
        return isinstance(error, own)

    def is_passing(self, error: Exception) -> bool:
        if isinstance(error, asyncpg.PostgresError):
            return str(error.sqlstate).startswith(_PASSING)
        return not isinstance(error, ValueError)

    def hints(self) -> Hints:
        return Notices(self._dial, can_listen=not self._pooled)
