"""A fault of the database stalls work. It fails no run and repeats no step."""

import asyncio
import sqlite3
import time

import pytest

from perdure import Client, RetryPolicy, StoreError, activity, workflow
from perdure.model.status import Status
from perdure.model.writes import DONE, Cancel, Effects, Resume, Send, Tie
from perdure.store.batcher import Batcher
from perdure.store.link import Link
from perdure.store.sql.schema import TABLES, VERSION
from perdure.store.url import parse_url
from tests.store.helpers import (
    WORKER,
    claim,
    holding,
    journal,
    name_of,
    opened,
    outcome,
    start,
    turn,
)
from tests.support.waiting import eventually


class Orders:
    """Runs of two steps without retries, whose first step waits for `gate`."""

    def __init__(self):
        self.gate, self.done = asyncio.Event(), []

        @activity(retry_policy=RetryPolicy(0))
        async def step(number: int) -> int:
            self.done.append(number)
            await self.gate.wait()
            return number + 100

        @workflow
        async def order(number: int) -> int:
            return await step(await step(number))

        self.workflow = order

    async def begin(self, client):
        self.ids = [await client.start_workflow(self.workflow, {"number": n}) for n in range(3)]
        await eventually(lambda: len(self.done) == 3)

    async def finish(self, client):
        self.gate.set()
        assert [await client.get_workflow_result(i, 30) for i in self.ids] == [200, 201, 202]
        assert sorted(self.done) == [0, 1, 2, 100, 101, 102]
        for run_id in self.ids:
            status = await client.get_workflow_status(run_id)
            assert (status.retry_count, [step.attempts for step in status.steps]) == (0, [1, 1])


def stalled(caplog):
    return eventually(lambda: "waiting for the database" in caplog.text)


async def test_work_goes_on_after_a_restart(server, server_url, caplog):
    orders = Orders()
    async with Client(server_url, auto_start_worker=True) as client:
        await orders.begin(client)
        server.stop()
        try:
            orders.gate.set()
            await stalled(caplog)
        finally:
            await asyncio.to_thread(server.start)
        await orders.finish(client)


@pytest.mark.parametrize("way", ["postgresql", "mysql", "pgbouncer"])
async def test_work_goes_on_after_dropped_connections(way, servers, new_database):
    orders, url = Orders(), new_database(way)
    async with Client(url, auto_start_worker=True) as client:
        await orders.begin(client)
        servers(way.replace("pgbouncer", "postgresql")).drop_connections(name_of(url))
        await orders.finish(client)


async def test_work_goes_on_after_a_failover(kind, server, server_url, caplog):
    orders, name = Orders(), name_of(server_url)
    # On PostgreSQL a connection made meanwhile stays read-only, so it has to be discarded.
    read_only = {
        "postgresql": f"ALTER DATABASE {name} SET default_transaction_read_only = %d",
        "mysql": "SET GLOBAL read_only = %d",
    }[kind]
    async with Client(server_url, auto_start_worker=True) as client:
        await orders.begin(client)
        await asyncio.to_thread(server.sql, read_only % 1)
        try:
            server.drop_connections(name)
            orders.gate.set()
            await stalled(caplog)
        finally:
            server.sql(read_only % 0)
        await orders.finish(client)


@pytest.fixture(params=["from memory", "locking"])
def lose_replies(request, monkeypatch):
    """Makes each commit of a store succeed, and then raise the first time that it is made."""

    def lose(store):
        database, lost = store.database, []
        write, apply_alone = database.write, database.apply_alone
        error = ConnectionResetError()
        error.sqlite_errorcode = sqlite3.SQLITE_IOERR

        async def lossy_write(work):
            result = await write(work)
            if work in lost:
                return result
            lost.append(work)
            raise error

        async def lossy_apply(changes):
            if request.param == "locking" or not await apply_alone(changes):
                return False
            lost.append(changes)
            raise error

        monkeypatch.setattr(database, "write", lossy_write)
        monkeypatch.setattr(database, "apply_alone", lossy_apply)
        return lost

    return lose


async def test_each_write_has_one_effect_when_its_reply_is_lost(store, lose_replies):
    (held,) = await holding(store, "p")
    lost = lose_replies(store)
    child = start("c", owner=WORKER, parent="p", tie=Tie.ATTACHED, fresh=True)
    for write in [
        start("fresh", fresh=True),
        start("named"),
        Cancel(run_id="named"),
        Resume(run_id="named", nonce=1),
        turn(held),
        turn(held, seq=2, effects=Effects(children=[child])),
    ]:
        before = len(lost)
        assert await outcome(store, write) is DONE
        assert len(lost) > before
    told = Effects(parent="p", reports=[b"result\n"])
    await store.commit([turn(child, status=Status.SUCCESS, seq=1, effects=told)])
    lines = [(await journal(store, i)).count(b"\n") for i in ("fresh", "named", "p", "c")]
    assert lines == [1, 3, 3, 2]
    assert (await store.reload("p", held.token)).mail.parts == [(0, b"result\n")]


async def test_signals_come_once_when_a_batch_that_was_stored_is_tried_in_halves(
    store, monkeypatch
):
    await store.commit([start("r")])
    commit, batcher = store.commit, Batcher(store)

    async def fails_after_storing(writes):
        monkeypatch.setattr(store, "commit", commit)
        await commit(writes)
        raise StoreError("the reply was lost, and the next connection was refused")

    monkeypatch.setattr(store, "commit", fails_after_storing)
    await asyncio.gather(*(batcher.write(Send("r", name, True, b"line\n")) for name in "ab"))
    assert (await store.get_run("r")).mail_sent == 2


async def test_runs_finish_when_every_commits_reply_is_lost(db_url, lose_replies):
    orders, link = Orders(), await Link.open(parse_url(db_url))
    try:
        lost = lose_replies(link.store)
        async with Client(db_url, auto_start_worker=True) as client:
            await orders.begin(client)
            await orders.finish(client)
        assert lost
    finally:
        await link.close()


async def test_a_run_finishes_when_the_reply_to_its_claim_is_lost(sqlite_url, monkeypatch):
    orders, link, lost = Orders(), await Link.open(parse_url(sqlite_url)), []
    claim = link.store.claim

    async def lossy_claim(*request):
        claims = await claim(*request)
        if lost:
            return claims
        lost.extend(claims)
        return []

    monkeypatch.setattr(link.store, "claim", lossy_claim)
    monkeypatch.setattr("perdure.worker.poller._AUDIT_SECONDS", 0.1)
    try:
        orders.gate.set()
        async with Client(sqlite_url, auto_start_worker=True) as client:
            # With a delay, a run has to be claimed.
            assert await client.run_workflow(orders.workflow, {"number": 5}, delay=0.01) == 205
        assert (len(lost), orders.done) == (1, [5, 105])
    finally:
        await link.close()


async def test_a_deadlocked_transaction_is_retried_whole(kind, server, server_url):
    """The store closes the cycle, since PostgreSQL looks for one only once, early in a wait."""
    lock = "SELECT id FROM perdure_runs WHERE id = ? {lock}"
    count = {
        "postgresql": "SELECT 1, count(*) FROM pg_locks WHERE NOT granted",
        "mysql": "SHOW STATUS LIKE 'Innodb_row_lock_current_waits'",
    }[kind]

    def waiting(transactions):
        return eventually(lambda: int(server.sql(count)[0][1]) >= transactions)

    async with opened(server_url) as store, opened(server_url) as rival:
        held, tasks = await holding(rival, *"abc"), []

        async def hold_up(session):
            await session.fetch(lock, "b")
            tasks.append(asyncio.create_task(rival.database.write(cross)))
            await waiting(2)

        async def cross(session):
            # PostgreSQL ends the transaction that looks first, and MySQL the smaller one.
            if kind == "postgresql":
                await session.execute("SET LOCAL deadlock_timeout = '1min'")
            for number in range(20):
                await session.execute("INSERT INTO perdure_seen VALUES ('x', ?)", str(number))
            await session.fetch(lock, "c")
            tasks.append(asyncio.create_task(store.commit(list(map(turn, held)))))
            await waiting(1)
            await session.fetch(lock, "a")  # only granted once the store's try has been ended

        await rival.database.write(hold_up)
        _, verdicts = await asyncio.gather(*tasks)
        assert [verdict.outcome for verdict in verdicts] == [DONE] * 3
        assert [await journal(store, run_id) for run_id in "abc"] == [b"first\nnext\n"] * 3


async def test_a_claim_takes_no_more_than_it_asks_for(kind, server, server_url):
    async with opened(server_url) as store:
        analyse = "ANALYZE TABLE" if kind == "mysql" else "ANALYZE"
        server.sql(f"{analyse} perdure_runs", name_of(server_url))
        assert await claim(store, 5) == []
        await store.commit([start(f"{n:03}", due_at=n + 1) for n in range(1000)])
        taken = sorted(held.run_id for held in await claim(store, 5))
        assert taken == sorted(await store.held(WORKER)) == ["000", "001", "002", "003", "004"]


@pytest.mark.parametrize("way", ["postgresql", "mysql", "pgbouncer"])
async def test_stores_that_open_together_migrate_once(way, servers, new_database, caplog):
    """Each has connections of its own, as a process would."""
    url = new_database(way)

    async def use(number):
        async with opened(url) as store:
            return await outcome(store, start(str(number)))

    assert await asyncio.gather(*map(use, range(6))) == [DONE] * 6
    assert servers(way).sql("SELECT version FROM perdure_schema", name_of(url)) == [(VERSION,)]
    assert not [record for record in caplog.records if record.name == "perdure"]


@pytest.mark.parametrize("made", [1, len(TABLES)])
async def test_a_migration_that_died_halfway_is_finished(servers, new_database, made):
    """Only MySQL commits each table by itself."""
    url, server = new_database("mysql"), servers("mysql")
    async with opened(url):
        server.sql("DELETE FROM perdure_schema", name_of(url))
        for table in TABLES[made:]:
            server.sql(f"DROP TABLE {table.name}", name_of(url))
    async with opened(url) as store:
        assert len(await holding(store, "a")) == 1
    assert server.sql("SELECT version FROM perdure_schema", name_of(url)) == [(VERSION,)]


async def test_a_database_from_a_newer_version_is_refused(server, server_url):
    async with opened(server_url):
        server.sql(f"INSERT INTO perdure_schema VALUES ({VERSION + 1})", name_of(server_url))
    with pytest.raises(StoreError, match="newer Perdure"):
        await Client(server_url).list_workflows()


async def test_notifications_come_again_after_dropped_connections(servers, new_database):
    url, heard = new_database("postgresql"), []
    async with opened(url) as listener, opened(url) as sender:
        listener.listen(heard.append)

        async def is_heard():
            await sender.commit([start(f"{sender.now()}")])
            return "work" in heard

        await eventually(is_heard)
        servers("postgresql").drop_connections(name_of(url))
        await listener.peers()
        heard.clear()
        await eventually(is_heard)


async def test_a_cancel_is_never_lost_while_a_connection_is_made(server_url):
    """A lost one would leave a stopping worker polling for ever."""
    async with opened(server_url) as store:
        for turns in range(40):
            unconnected = await store.for_heartbeat()
            call = asyncio.create_task(unconnected.heartbeat(WORKER))
            for _ in range(turns):
                time.sleep(0.001)  # so that each turn of the loop is likely to be a step
                await asyncio.sleep(0)
            was_running = call.cancel()
            await asyncio.wait([call])
            await unconnected.close()
            assert call.cancelled() == was_running, turns


async def test_a_claim_whose_reply_is_lost_still_gives_its_runs(store, lose_replies):
    await store.commit([start("a")])
    lose_replies(store)
    assert [held.run_id for held in await claim(store)] == ["a"]
