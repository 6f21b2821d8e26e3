"""What a big history, and on PostgreSQL an old snapshot, cost a claim, a poll and a first page."""

import argparse
import asyncio
import sqlite3
import statistics
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from benchmarks.measuring import Stopwatch, expect
from perdure.model.records import RunFilter, lane_id
from perdure.model.status import Status
from perdure.store.interface import Store
from perdure.store.sql.schema import RUNS
from tests.store.helpers import LANE, OFFER, WORKER, claim, name_of, opened, start, turn
from tests.support.servers import running_server

SAMPLES = 200
CHUNK = 100_000
Sql = Callable[[str], object]


def fill(sql: Sql, finished: int, sleeping: int, concat: str = "CONCAT('old ', n)") -> None:
    """Adds runs with one journal part each, by bulk SQL."""
    digits = " UNION ALL ".join(f"SELECT {digit} AS d" for digit in range(10))
    places = ", ".join(f"({digits}) p{place}" for place in range(5))
    number = " + ".join(f"p{place}.d * {10**place}" for place in range(5))
    row = {name: "NULL" if column.nullable else "0" for name, column in RUNS.columns.items()}
    row |= {"id": concat, "lane": str(lane_id(LANE)), "name": f"'{LANE.name}'", "seq": "1"}
    row |= {"created_at": "n", "started_at": "n"}
    ended = row | {"status": "'SUCCESS'", "finished_at": "n"}
    asleep = row | {"status": "'WAITING'", "ready": row["lane"], "due_at": f"{2**52} + n"}
    for values, low, high in (ended, 0, finished), (asleep, finished, finished + sleeping):
        for first in range(low, high, CHUNK):
            source = f"FROM (SELECT {first} + {number} AS n FROM {places}) s WHERE n < {high}"
            sql(f"INSERT INTO perdure_runs SELECT {', '.join(values.values())} {source}")
            sql(f"INSERT INTO perdure_journal SELECT {concat}, 0, '{'x' * 200}' {source}")


async def measure(store: Store, label: str) -> dict[str, float]:
    """The median seconds of each call, with one run to claim."""
    times: dict[str, list[float]] = {}

    async def timed(name: str, call: Awaitable):
        with Stopwatch() as watch:
            result = await call
        times.setdefault(name, []).append(watch.seconds)
        return result

    for number in range(SAMPLES):
        await store.commit([start(f"{label} {number}", at=store.now(), due_at=store.now())])
        await timed("poll", store.poll(WORKER, OFFER))
        (held,) = await timed("claim", claim(store))
        await store.commit([turn(held, status=Status.SUCCESS)])
        page = await timed("first page", store.list_runs(RunFilter(limit=50)))
        expect("the newest run", page[0].run_id, held.run_id)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def report(title: str, found: dict[str, float], base: dict[str, float]) -> None:
    ratios = (
        f"{name} {found[name] / base[name]:.1f}x ({found[name] * 1e3:.2f} ms)" for name in base
    )
    print(f"{title}: {', '.join(ratios)}", flush=True)


async def big_history(url: str, sql: Sql, runs: int) -> None:
    async with opened(url) as store:
        base = await measure(store, "empty")
        concat = {"concat": "'old ' || n"} if url.startswith("sqlite") else {}
        await asyncio.to_thread(fill, sql, runs, runs // 10, **concat)
        title = f"{runs:,} finished and {runs // 10:,} sleeping runs"
        report(title, await measure(store, "full"), base)


async def bloat(url: str, sql: Sql, claims: int) -> None:
    import asyncpg

    async with opened(url) as store:
        base = await measure(store, "empty")
        reader = await asyncpg.connect(url)
        await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM perdure_runs")
        for first in range(0, claims, 250):
            now = store.now()
            await store.commit([start(f"{first + n}", at=now, due_at=now) for n in range(250)])
            await store.commit(
                [turn(held, status=Status.SUCCESS) for held in await claim(store, 250)]
            )
        report(f"a snapshot held through {claims:,} claims", await measure(store, "held"), base)
        await reader.close()
        sql("VACUUM")
        report("after its release and a vacuum", await measure(store, "vacuumed"), base)


def on_sqlite(path: str, statement: str) -> None:
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


def history_options(module: str, description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--db", choices=["sqlite", "postgresql", "mysql"], default="sqlite")
    parser.add_argument("--runs", type=int, default=1_000_000, help="finished runs to add")
    return parser.parse_args()


@contextmanager
def database(kind: str) -> Iterator[tuple[str, Sql]]:
    """The URL of an empty database, and a way to run SQL on it."""
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/perdure.db", partial(on_sqlite, f"{folder}/perdure.db")
    else:
        with running_server(kind) as server:
            yield (url := server.new_database()), partial(server.sql, database=name_of(url))


def main() -> None:
    options = history_options("history", __doc__)
    with database(options.db) as (url, sql):
        asyncio.run(big_history(url, sql, options.runs))
    if options.db == "postgresql":
        with database(options.db) as (url, sql):
            asyncio.run(bloat(url, sql, options.runs // 10))


if __name__ == "__main__":
    main()
