"""What a big history, and on PostgreSQL an old snapshot, cost claims, lists, search and pages."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from uuid import uuid4

from benchmarks.bench import Bench, measure
from benchmarks.measuring import Stopwatch, expect, kind_of
from benchmarks.table import Row, compared
from perdure.model.lanes import lane_id
from perdure.model.records import RunFilter
from perdure.model.status import Status
from perdure.store.sql.schema import RUNS, search_term
from tests.store.helpers import LANE, OFFER, WORKER, claim, opened, start, turn

SAMPLES = 50
CHUNK = 100_000
FEW = 1000
SEARCHES = {"search that a tenth match": "7", "search that the oldest matches": "first"}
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


async def add_first_run(url: str) -> None:
    """Which makes the tables, and the lane that the filled-in runs are on."""
    async with opened(url) as store:
        await store.commit([start("first of its lane")])
        await store.commit([turn(held, status=Status.SUCCESS) for held in await claim(store)])


def add_history(bench: Bench, url: str, finished: int, sleeping: int) -> None:
    measure(__name__, "add_first_run", url)
    concat = {"concat": "'old ' || n"} if kind_of(url) == "sqlite" else {}
    fill(partial(bench.sql, url), finished, sleeping, **concat)


def searchable_history(bench: Bench, kind: str, runs: int) -> str:
    url = bench.new_database(kind)
    measure("benchmarks.pages", "add_runs", url)
    add_history(bench, url, runs, runs // 10)
    # More than the dashboard's overview looks at fall within its period.
    hour_ago = int(time.time() - 3600) * 10**6
    recent = f"created_at BETWEEN {runs - 20_000} AND {runs}"
    bench.sql(url, f"UPDATE perdure_runs SET created_at = created_at + {hour_ago} WHERE {recent}")
    common, rare = (f"'{search_term('customer', value)}'" for value in SEARCHES.values())
    term = f"CASE WHEN id = 'old 0' THEN {rare} WHEN created_at % 10 = 1 THEN {common} ELSE id END"
    found = f"SELECT id, 'customer', {term}, created_at FROM perdure_runs WHERE id LIKE 'old %'"
    bench.sql(url, f"INSERT INTO perdure_search {found}")
    return url


async def store_times(url: str, *searches: str) -> dict[str, float]:
    """The median milliseconds of each call, with one run to claim."""
    watches = defaultdict(Stopwatch)
    async with opened(url) as store:
        for _ in range(SAMPLES):
            await store.commit([start(uuid4().hex, at=store.now(), due_at=store.now())])
            with watches["poll"]:
                await store.poll(WORKER, OFFER)
            with watches["claim"]:
                (held,) = await claim(store)
            await store.commit([turn(held, status=Status.SUCCESS)])
            with watches["list"]:
                page = await store.list_runs(RunFilter(limit=50))
            expect("the newest run", page[0].run_id, held.run_id)
            for name in searches:
                wanted = RunFilter(search={"customer": SEARCHES[name]}, limit=50)
                with watches[name]:
                    page = await store.list_runs(wanted)
                expect(f"whether the {name} found runs", bool(page), True)
    return {name: watch.median_ms() for name, watch in watches.items()}


async def all_times(url: str) -> dict[str, float]:
    from benchmarks.pages import page_times

    return await store_times(url, *SEARCHES) | await page_times(url)


def history(bench: Bench, kind: str) -> Iterator[Row]:
    many = max(bench.size or 1_000_000, FEW)
    urls = [searchable_history(bench, kind, runs) for runs in (many, FEW)]
    big, small = bench.in_turns(*(partial(measure, __name__, "all_times", url) for url in urls))
    if big.problem:
        yield Row(f"{many:,} runs", big.problem)
        return
    for name in big.values[0]:
        yield compared(f"{many:,} runs, {name}", "ms", big[name], f"{FEW:,} runs", small[name], 0.5)


async def times_under_snapshot(url: str, claims: int) -> dict[str, float]:
    import asyncpg

    async with opened(url) as store:
        reader = await asyncpg.connect(url)
        await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM perdure_runs")
        for first in range(0, claims, 250):
            now = store.now()
            await store.commit([start(f"{first + n}", at=now, due_at=now) for n in range(250)])
            await store.commit(
                [turn(held, status=Status.SUCCESS) for held in await claim(store, 250)]
            )
    times = await store_times(url)
    await reader.close()
    return times


def bloat(bench: Bench, kind: str) -> Iterator[Row]:
    url, claims = bench.new_database(kind), bench.size or 100_000
    empty = bench.once(partial(measure, __name__, "store_times", url))
    held = bench.once(partial(measure, __name__, "times_under_snapshot", url, claims))
    bench.sql(url, "VACUUM")
    vacuumed = bench.once(partial(measure, __name__, "store_times", url))
    for when, times in (f"held through {claims:,} claims", held), ("after a vacuum", vacuumed):
        for name in "poll", "claim", "list":
            yield compared(f"{name}, {when}", "ms", times[name], "an empty database", empty[name])
