"""`start_workflow(..., connection=)`: a run commits or rolls back with the caller's own rows."""

import asyncio
import inspect
import sqlite3
from contextlib import AsyncExitStack

import aiosqlite
import asyncpg
import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from perdure import Client, InvalidInput, RunConflict, SyncClient, workflow
from tests.store.helpers import name_of

BLOCKING = ["sqlite sqlite3", "postgresql psycopg"]
BLOCKING += ["sqlite pysqlite Connection", "sqlite pysqlite Session"]
BLOCKING += ["postgresql psycopg Connection", "postgresql psycopg Session"]
ASYNC = ["sqlite aiosqlite", "postgresql asyncpg", "postgresql pool", "postgresql psycopg-async"]
ASYNC += [
    f"{driver} {form}"
    for driver in ("sqlite aiosqlite", "postgresql asyncpg", "postgresql psycopg", "mysql asyncmy")
    for form in ("AsyncConnection", "AsyncSession")
]


async def done(result):
    return await result if inspect.isawaitable(result) else result


class Caller:
    """An application's connection, whichever library it is from."""

    def __init__(self, url, driver, form=None):
        self.url, self.driver, self.form = url, driver, form
        self.stack = AsyncExitStack()

    async def connect(self, autocommit=False, query="", **options):
        url, driver, closing = self.url, self.driver, self.stack.push_async_callback
        if self.form:
            make = create_async_engine if "Async" in self.form else create_engine
            options |= {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
            self.engine = engine = make(url.replace(":", f"+{driver}:", 1) + query, **options)
            closing(lambda: done(engine.dispose()))
            session = {"Session": Session, "AsyncSession": AsyncSession}.get(self.form)
            connection = session(engine) if session else await done(engine.connect())
        elif "sqlite" in driver:
            library = sqlite3 if driver == "sqlite3" else aiosqlite
            level = None if autocommit else "DEFERRED"
            connection = await done(
                library.connect(name_of(url), timeout=30, isolation_level=level)
            )
            connection.row_factory = lambda _, row: dict(enumerate(row))
        elif "psycopg" in driver:
            cls = psycopg.Connection if driver == "psycopg" else psycopg.AsyncConnection
            connection = await done(cls.connect(url, autocommit=autocommit, row_factory=dict_row))
        elif driver == "pool":
            pool = await self.stack.enter_async_context(asyncpg.create_pool(url, min_size=1))
            connection = await pool.acquire()
        else:
            connection = await asyncpg.connect(url)
        closing(lambda: done(connection.close()))
        self.connection = connection
        if not autocommit and not hasattr(connection, "commit"):
            await connection.execute("BEGIN")
        return connection

    async def execute(self, sql):
        return await done(self.connection.execute(text(sql) if self.form else sql))

    async def end(self, how):
        if hasattr(self.connection, how):
            await done(getattr(self.connection, how)())
        else:
            await self.connection.execute(f"{how}; BEGIN")

    async def orders(self):
        if not hasattr(self.connection, "commit"):
            return len(await self.connection.fetch("SELECT * FROM orders"))
        return len(await done((await self.execute("SELECT * FROM orders")).fetchall()))


@pytest.fixture
async def caller(request, new_database):
    kind, *library = request.param.split()
    caller = Caller(new_database(kind), *library)
    async with caller.stack:
        yield caller


@pytest.fixture
def ship():
    @workflow
    async def ship(item: str) -> str:
        return item.upper()

    return ship


def callers(*names):
    return pytest.mark.parametrize("caller", names, indirect=True)


async def check_transactions(client, caller, ship):
    connection = await caller.connect()
    await caller.execute("CREATE TABLE orders (id INTEGER)")
    await caller.end("commit")

    def start(item, run_id="é🙂 :a %s ?"):
        return done(
            client.start_workflow(ship, {"item": item}, run_id=run_id, connection=connection)
        )

    await caller.execute("INSERT INTO orders VALUES (1)")
    await start("hat")
    assert await done(client.list_workflows()) == []
    await caller.end("rollback")
    assert await done(client.list_workflows()) == []

    run_id = await start("café")
    assert await start("café") == run_id
    await caller.execute("INSERT INTO orders VALUES (2)")
    await caller.end("commit")
    assert await done(client.get_workflow_result(run_id, 30)) == "CAFÉ"

    assert await start("café") == run_id
    with pytest.raises(RunConflict, match="different input"):
        await start("hat")
    await caller.execute("INSERT INTO orders VALUES (3)")
    await caller.end("commit")
    assert await caller.orders() == 2
    assert [run.run_id for run in await done(client.list_workflows())] == [run_id]


@callers(*BLOCKING, *ASYNC)
async def test_a_run_commits_and_rolls_back_with_the_transaction(caller, ship):
    async with Client(caller.url, auto_start_worker=True) as client:
        await check_transactions(client, caller, ship)


@callers(*BLOCKING)
async def test_sync_client_joins_a_transaction_too(caller, ship):
    with SyncClient(caller.url, auto_start_worker=True) as client:
        await check_transactions(client, caller, ship)


@callers(*BLOCKING, *ASYNC)
async def test_autocommit_is_refused(caller, ship):
    async with Client(caller.url) as client:
        connection = await caller.connect(autocommit=True)
        with pytest.raises(InvalidInput, match="autocommit"):
            await client.start_workflow(ship, {"item": "hat"}, connection=connection)
        assert await client.list_workflows() == []


@callers("sqlite aiosqlite", "postgresql asyncpg", "sqlite aiosqlite AsyncSession")
async def test_sync_client_refuses_an_asynchronous_connection(caller, ship):
    with SyncClient(caller.url) as client, pytest.raises(InvalidInput, match="not SyncClient"):
        client.start_workflow(ship, {"item": "hat"}, connection=await caller.connect())


@callers("postgresql psycopg Connection")
async def test_what_is_no_connection_to_the_database_is_refused(caller, sqlite_client, ship):
    connection = await caller.connect()
    for wrong, cause in (connection, "is to postgresql"), (caller.engine, "not Engine"):
        with pytest.raises(InvalidInput, match=cause):
            await sqlite_client.start_workflow(ship, {"item": "hat"}, connection=wrong)


@callers("mysql asyncmy AsyncConnection")
async def test_the_connections_character_set_changes_no_id(caller, ship):
    async with Client(caller.url, auto_start_worker=True) as client:
        connection = await caller.connect(query="?charset=utf8")
        item = "🙂" * 1_000_000
        await client.start_workflow(ship, {"item": item}, run_id="a🙂", connection=connection)
        await caller.end("commit")
        assert await client.get_workflow_result("a🙂", 30) == item


@callers("postgresql asyncpg AsyncConnection", "mysql asyncmy AsyncConnection")
async def test_joining_a_run_from_a_snapshot_does_not_hold_it_up(caller, ship):
    async with Client(caller.url) as client:
        await client.start_workflow(ship, {"item": "hat"}, run_id="a")
        connection = await caller.connect(isolation_level="REPEATABLE READ")
        for _ in range(2):
            await client.start_workflow(ship, {"item": "hat"}, run_id="a", connection=connection)
            assert await asyncio.wait_for(client.cancel_workflow("a"), 20)


@callers("sqlite pysqlite Connection", "postgresql psycopg Connection")
async def test_a_start_that_fails_halfway_leaves_nothing_to_commit(caller, ship):
    async with Client(caller.url) as client:
        connection = await caller.connect()

        @event.listens_for(connection, "before_cursor_execute")
        def interrupt(_connection, _cursor, statement, *_):
            if "INTO perdure_journal" in statement:
                raise LookupError

        with pytest.raises(LookupError):
            await client.start_workflow(ship, {"item": "hat"}, connection=connection)
        await caller.end("commit")
        assert await client.list_workflows() == []


@callers("sqlite sqlite3", "sqlite aiosqlite")
async def test_transactions_and_a_busy_worker_share_one_sqlite_file(caller, ship):
    async with Client(caller.url, auto_start_worker=True) as client:
        connection, starts = await caller.connect(), []
        for _ in range(20):
            starts.append(asyncio.create_task(client.start_workflow(ship, {"item": "hat"})))
            joined = client.start_workflow(ship, {"item": "hat"}, connection=connection)
            starts.append(asyncio.create_task(joined))
            await starts[-1]
            await caller.end("commit")
        assert [await client.get_workflow_result(await run, 30) for run in starts] == ["HAT"] * 40


@callers("postgresql asyncpg", "mysql asyncmy AsyncConnection")
async def test_an_open_transaction_holds_up_no_other_start(caller, ship):
    async with Client(caller.url, auto_start_worker=True) as client:
        await client.start_workflow(ship, {"item": "hat"}, connection=await caller.connect())
        assert await asyncio.wait_for(client.run_workflow(ship, {"item": "cap"}), 20) == "CAP"
