"""How long the dashboard's pages take with a big history, a long run and a big graph."""

import asyncio
import statistics
import time

import httpx

from benchmarks.history import Sql, database, fill, history_options
from benchmarks.measuring import Stopwatch, expect
from perdure import Client, SpecBuilder, Worker, activity, workflow
from tests.store.helpers import LANE, opened, start
from tests.support.api import local_server

SAMPLES = 11
PAGES = (
    *("", "runs", "runs?status=FAILED", "runs?q=customer%3D7"),
    *(f"runs?name={LANE.name}&status={status}" for status in ("FAILED", "SUCCESS")),
    *("runs?name=short&status=SUCCESS", "runs?until=2001-01-01", "runs/short", "approvals"),
    *("schedules", "schedules/nightly", "registry", "start", "workers", "keys"),
    *("runs/long", "runs/long?tab=events", "runs/graph", "registry/workflow/graph"),
)


@activity
async def step(number: int) -> int:
    return number


@workflow(name="short")
async def steps(count: int) -> None:
    for first in range(0, count, 100):
        await asyncio.gather(*map(step, range(first, min(first + 100, count))))


async def add_runs(url: str) -> None:
    graph = SpecBuilder("graph")
    with graph.parallel():
        for _ in range(27):
            with graph.sequence():
                for number in range(36):
                    graph.task("step", number)
    async with Worker(url), Client(url) as client:
        await client.deploy_spec(graph)
        await client.run_workflow("graph", run_id="graph")
        await client.run_workflow(steps, {"count": 10}, run_id="short")
        await client.run_workflow(steps, {"count": 10_000}, run_id="long")
        for name in "nightly", *map(str, range(19)):
            await client.schedule_workflow(steps, "0 3 * * *", {"count": 1}, schedule_id=name)
            await client.get_workflow_result(await client.trigger_schedule(name))


async def measure(url: str, sql: Sql, runs: int) -> None:
    await add_runs(url)
    async with opened(url) as store:
        await store.commit([start("first of its lane")])
    concat = {"concat": "'old ' || n"} if url.startswith("sqlite") else {}
    await asyncio.to_thread(fill, sql, runs, runs // 10, **concat)
    # More than the overview looks at fall within its period.
    hour_ago = int(time.time() - 3600) * 10**6
    recent = f"created_at BETWEEN {runs - 20_000} AND {runs}"
    sql(f"UPDATE perdure_runs SET created_at = created_at + {hour_ago} WHERE {recent}")
    async with local_server(url) as server, httpx.AsyncClient(trust_env=False, timeout=60) as http:
        for page in PAGES:
            path, seconds = f"/ui/{page}".removesuffix("/"), []
            for _ in range(SAMPLES):
                with Stopwatch() as watch:
                    response = await http.get(server + path)
                expect(f"the status of {path}", response.status_code, 200)
                seconds.append(watch.seconds)
            size = len(response.content) // 1000
            print(f"{statistics.median(seconds) * 1e3:6.1f} ms {size:4} kB  {path}", flush=True)


def main() -> None:
    options = history_options("pages", __doc__)
    with database(options.db) as (url, sql):
        asyncio.run(measure(url, sql, options.runs))


if __name__ == "__main__":
    main()
