"""MySQL 8+ and MariaDB 10.6+, through asyncmy."""

import asyncio
import logging
import math
import ssl
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, ClassVar

import asyncmy
from asyncmy.constants import CLIENT
from asyncmy.errors import IntegrityError, MySQLError

from perdure.model.errors import InvalidInput, StoreError
from perdure.model.writes import PART_BYTES
from perdure.store.clock import Clock
from perdure.store.sql.dialect import Change, Stale, Values
from perdure.store.sql.schema import RUNS, SCHEDULES, Row, Table
from perdure.store.sql.server import Server, ServerSession
from perdure.store.url import DatabaseUrl

log = logging.getLogger("perdure")

_MARKS = {
    "in": "IN ?",
    # A locking read locks every row that it passes, so it must not scan a small table.
    "by": {"id": "FORCE INDEX (PRIMARY)"}
    | {i[0]: f"FORCE INDEX ({t.name}_by_{i[0]})" for t in (SCHEDULES, RUNS) for i in t.indexes},
    "now": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
    "lock": "FOR UPDATE",
    "skip": "FOR UPDATE SKIP LOCKED",
}
# An oversized packet looks like a dropped connection, so statements stay well below the limit.
_STATEMENT_BYTES = 3 * PART_BYTES
_SCHEMA_LOCK = "CONCAT('perdure ', SHA2(DATABASE(), 224))"
_PASSING = {
    *(1040, 1203, 1226),  # too many connections
    *(1053, 1152, 1158, 1159, 1160, 1161, 1184, 1317, 1927, 4031),  # dropped, or shutting down
    *(1180, 3100, 3101),  # a commit that a cluster turned down
    *(1205, 1213, 1020, 1062),  # lock timeout, deadlock, a row or key that another has just taken
    *(1290, 1792, 1836, 1047),  # read-only or not ready, as in a failover
    *(1021, 1114),  # disk full
}
_TLS_MODES = {
    **dict.fromkeys(["disabled", "disable", "false"], "disabled"),
    **dict.fromkeys(["preferred", "prefer"], "preferred"),
    **dict.fromkeys(["required", "require", "true", "accept_invalid_certs"], "required"),
    "verify_ca": "verify_ca",
    **dict.fromkeys(["verify_identity", "verify_full", "strict"], "verify_identity"),
}
_TLS_OPTIONS = ("ssl-mode", "ssl_mode", "sslmode", "sslaccept", "ssl")


@lru_cache(maxsize=512)
def translate(sql: str) -> str:
    return sql.format_map(_MARKS).replace("?", "%s")


class MysqlSession(ServerSession):
    TYPES: ClassVar = {
        "name": "VARCHAR(255)",
        "text": "MEDIUMTEXT",
        "integer": "BIGINT",
        "bytes": "MEDIUMBLOB",
    }
    FIND_TABLE = (
        "SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = ?"
    )
    PARTIAL_INDEXES = False

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        # The usual collations ignore case, accents or trailing spaces; these compare bytes.
        is_mariadb = "mariadb" in connection.get_server_info().lower()
        self.collation = "utf8mb4_nopad_bin" if is_mariadb else "utf8mb4_0900_bin"
        self._cursor = connection.cursor()
        self._holds_schema = self._must_begin = False

    async def fetch(self, sql: str, *values: Any) -> Values:
        await self.execute(sql, *values)
        rows: Values = await self._cursor.fetchall()
        return rows

    async def execute(self, sql: str, *values: Any) -> int:
        await self._send([])
        return int(await self._cursor.execute(translate(sql), values or None))

    async def select_keys(self, table: Table[Row], keys: Values) -> list[Row]:
        tests = " AND ".join(f"{name} = ?" for name in table.key)
        where = f"FORCE INDEX (PRIMARY) WHERE {' OR '.join([tests] * len(keys))}"
        return await self.select(table, where, *chain.from_iterable(keys))

    async def apply(self, changes: Sequence[Change]) -> None:
        """Several statements to a packet, which saves their round trips."""
        packet, size = list[tuple[str, int]](), 0
        for change in changes:
            for sql, rows in self._statements(change):
                if size + len(sql) > _STATEMENT_BYTES:
                    await self._send(packet)
                    packet, size = [], 0
                packet.append((sql, rows if change.verb == "update" else 0))
                size += len(sql)
        await self._send(packet)

    async def _send(self, statements: list[tuple[str, int]]) -> None:
        """Each comes with the number of rows that it must match."""
        if self._must_begin:
            statements, self._must_begin = [("BEGIN", 0), *statements], False
        if not statements:
            return
        connection, is_stale = self.connection, False
        try:
            for nth, (_, rows) in enumerate(statements):
                if nth == 0:
                    matched = await connection.query(";".join([sql for sql, _ in statements]))
                else:
                    matched = await connection.next_result()
                is_stale = is_stale or matched < rows
        except IntegrityError:
            if not is_stale:  # else the clash only follows from that
                raise
        if is_stale:
            raise Stale

    def _statements(self, change: Change) -> Iterator[tuple[str, int]]:
        literal, chunk, size = self._literal, list[list[str]](), 0
        for row in change.rows:
            values = [str(value) if type(value) is int else literal(value) for value in row]
            length = sum(map(len, values)) + 32 * len(values)
            if chunk and size + length > _STATEMENT_BYTES:
                yield _statement(change, chunk), len(chunk)
                chunk, size = [], 0
            chunk.append(values)
            size += length
        yield _statement(change, chunk), len(chunk)

    def _literal(self, value: Any) -> str:
        if value is None:
            return "NULL"
        text: str = self.connection.escape(str(value) if isinstance(value, str) else value)
        return text

    async def lock_schema(self) -> None:
        # Making a table commits, so only a lock of the session lasts.
        if (await self.fetch(f"SELECT GET_LOCK(LEFT({_SCHEMA_LOCK}, 64), 100)"))[0][0] != 1:
            raise StoreError("another process has been migrating the database for too long")
        self._holds_schema = True

    def table_options(self, table: Table[Any]) -> str:
        return f" ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE={self.collation}"

    async def begin(self) -> None:
        self._must_begin = True  # with the first statement

    async def commit(self) -> None:
        await self._end("COMMIT")

    async def rollback(self) -> None:
        await self._end("ROLLBACK")

    async def _end(self, how: str) -> None:
        if self._must_begin:
            self._must_begin = False
            return
        await self.connection.query(how)
        if self._holds_schema:
            self._holds_schema = False
            await self.execute(f"DO RELEASE_LOCK(LEFT({_SCHEMA_LOCK}, 64))")

    async def close(self) -> None:
        await self.connection.ensure_closed()

    def terminate(self) -> None:
        self.connection.close()


def _statement(change: Change, rows: list[list[str]]) -> str:
    table, names = change.table.name, change.names
    if change.verb.startswith("insert"):
        sql = f"INSERT INTO {table} VALUES ({'),('.join(map(','.join, rows))})"
        # Not INSERT IGNORE, which would also pass over values that do not fit.
        absent = f" ON DUPLICATE KEY UPDATE {names[0]} = {names[0]}"
        if change.verb == "insert or replace":
            return sql.replace("INSERT", "REPLACE", 1)
        return sql + absent if change.verb == "insert if absent" else sql
    keys = 2 if change.verb == "update" else len(names)
    source, values = f"{table} t", rows[0]
    if len(rows) > 1:
        first = ", ".join(f"{value} AS c{i}" for i, value in enumerate(rows[0]))
        others = " UNION ALL SELECT ".join(map(",".join, rows[1:]))
        source = f"(SELECT {first} UNION ALL SELECT {others}) v STRAIGHT_JOIN {table} t"
        values = [f"v.c{i}" for i in range(len(names))]
    pairs = [f"t.{name} = {value}" for name, value in zip(names, values, strict=True)]
    source += " FORCE INDEX (PRIMARY)"
    if change.verb == "delete":
        return f"DELETE t FROM {source} WHERE {' AND '.join(pairs)}"
    return f"UPDATE {source} SET {', '.join(pairs[keys:])} WHERE {' AND '.join(pairs[:keys])}"


def _discard(login: asyncio.Task[Any]) -> None:
    if not login.cancelled() and login.exception() is None:
        login.result().close()


class Mysql(Server):
    # Whatever `charset` says, the connection is utf8mb4: anything less would lose characters.
    OPTIONS = frozenset(["charset", "unix_socket", "ssl_ca", "ssl_cert", "ssl_key", *_TLS_OPTIONS])

    def __init__(self, url: DatabaseUrl, clock: Clock | None = None) -> None:
        super().__init__(url, clock)
        if not url.database:
            raise InvalidInput("the database URL names no database, as in mysql://user@host/name")
        self._socket = self.options.get("unix_socket") or (url.host.startswith("/") and url.host)
        default = "disabled" if self._socket else "preferred"
        default = "verify_identity" if "ssl_ca" in self.options else default
        asked = next((self.options[name] for name in _TLS_OPTIONS if name in self.options), default)
        mode = _TLS_MODES.get(asked.lower().replace("-", "_"))
        if mode is None:
            modes = ", ".join(dict.fromkeys(_TLS_MODES.values()))
            raise InvalidInput(f"the database URL's ssl-mode must be one of {modes}")
        self._tls = mode
        # The server can only time out every idle connection, in a transaction or not.
        self._wait_timeout = max(math.floor(self.idle_transaction_limit), 1)
        self.idle_limit = self._wait_timeout / 2
        self._warned = clock is not None

    def _tls_context(self) -> ssl.SSLContext | None:
        if self._tls == "disabled":
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self._tls == "verify_identity"
        if not self._tls.startswith("verify"):
            context.verify_mode = ssl.CERT_NONE
        elif "ssl_ca" in self.options:
            context.load_verify_locations(self.options["ssl_ca"])
        else:
            context.load_default_certs()
        if "ssl_cert" in self.options:
            context.load_cert_chain(self.options["ssl_cert"], self.options.get("ssl_key"))
        return context

    async def _dial(self, tls: ssl.SSLContext | None) -> Any:
        # In a task of its own, since the driver's `wait_for` can swallow a cancel on Python 3.11.
        login = asyncio.create_task(self._log_in(tls))
        try:
            return await asyncio.shield(login)
        except asyncio.CancelledError:
            login.cancel()
            login.add_done_callback(_discard)
            raise
        except RuntimeError as error:
            if "cryptography" not in str(error):
                raise
            raise MySQLError(
                2061, "this login needs TLS (ssl-mode=required) or the package cryptography"
            ) from None

    async def _log_in(self, tls: ssl.SSLContext | None) -> Any:
        url = self.url
        connect: Any = asyncmy.connect
        return await connect(
            host=url.host or "localhost",
            port=url.port or 3306,
            unix_socket=self._socket or None,
            user=url.user or None,
            password=url.password.encode(),
            database=url.database,
            charset="utf8mb4",
            autocommit=True,
            client_flag=CLIENT.FOUND_ROWS,  # count matched rows, not changed ones
            ssl=tls,
            connect_timeout=self.connect_timeout + 1,  # the pool's own limit comes first
        )

    async def connect(self) -> ServerSession:
        try:
            connection = await self._dial(self._tls_context())
        except MySQLError as error:
            # The driver starts TLS whether or not the server offers it.
            refused = isinstance(error.__context__, ssl.SSLError | ConnectionResetError)
            if self._tls != "preferred" or not refused:
                raise
            connection = await self._dial(None)
            if connection.server_capabilities & CLIENT.SSL:  # the handshake was only cut short
                connection.close()
                raise
            self._tls = "disabled"
        try:
            session = MysqlSession(connection)
            await self._set_up(session)
        except BaseException:
            connection.close()
            raise
        return session

    async def _set_up(self, session: MysqlSession) -> None:
        await session.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        await session.execute(
            f"SET NAMES utf8mb4 COLLATE {session.collation}, sql_mode = 'TRADITIONAL', "
            f"wait_timeout = {self._wait_timeout}, sql_notes = 0"
        )
        settings = "SELECT @@max_allowed_packet, @@innodb_flush_log_at_trx_commit"
        packet, flushes = (await session.fetch(settings))[0]
        if packet < 4 * PART_BYTES:
            raise StoreError(f"{self.url}: the server's max_allowed_packet must be 4 MiB or more")
        if flushes not in (1, 3) and not self._warned:
            self._warned = True
            log.warning("%s can lose commits: innodb_flush_log_at_trx_commit is not 1", self.url)

    def is_own(self, error: Exception) -> bool:
        return isinstance(error, MySQLError | OSError | EOFError)

    def is_passing(self, error: Exception) -> bool:
        code = error.args[0] if isinstance(error, MySQLError) and error.args else None
        # The driver's own errors, such as a lost connection, have no code or one from 2000 on.
        return not isinstance(code, int) or code in _PASSING or code == 0 or 2000 <= code < 3000

    def explain(self, error: Exception) -> str:
        has_text = isinstance(error, MySQLError) and len(error.args) == 2
        return str(error.args[1]) if has_text else super().explain(error)
