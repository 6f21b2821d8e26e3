"""PostgreSQL's statements keep to their indexes as the tables grow."""

import pytest

from benchmarks.history import fill
from perdure.model.records import RunFilter
from perdure.model.status import Status
from tests.store.helpers import OFFER, WORKER, claim, name_of, opened, start, turn
from tests.support.waiting import eventually

ROWS = 10_000


async def work(store, run_id):
    await store.commit([start(run_id)])
    await store.poll(WORKER, OFFER)
    (held,) = await claim(store)
    await store.commit([turn(held)])
    await store.held_up([run_id])
    await store.commit([turn(held, status=Status.SUCCESS, seq=2)])
    await store.progress([run_id])
    await store.read_journal(run_id)
    await store.reap([])
    await store.list_runs(RunFilter(limit=5))


@pytest.mark.parametrize("analysed", [False, True])
@pytest.mark.parametrize("way", ["postgresql", "pgbouncer"])
async def test_statements_first_used_on_empty_tables_scan_no_grown_one(
    way, analysed, servers, new_database
):
    url, server = new_database(way), servers("postgresql")
    name = name_of(url)
    async with opened(f"{url}?pool_size=1") as store:
        if analysed:
            server.sql("ANALYZE perdure_runs, perdure_journal", name)
        for number in range(7):  # a prepared statement settles on a plan after five uses
            await work(store, f"early {number}")
        fill(lambda sql: server.sql(sql, name), finished=ROWS, sleeping=ROWS // 10)
        await work(store, "late")
    server.drop_connections(name)  # a connection reports its counts when it ends
    await eventually(lambda: not server.sessions(name))
    read = server.sql(
        "SELECT relname, seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i "
        "WHERE i.relid = t.relid) FROM pg_stat_user_tables t",
        name,
    )
    assert 0 < max(rows for _, rows in read) < ROWS / 5, read
