"""How long the dashboard's pages take, those of a long run and a big graph among them."""

import asyncio
from collections import defaultdict

import aiohttp

from benchmarks.measuring import Stopwatch, expect
from perdure import Client, SpecBuilder, Worker, activity, workflow
from tests.store.helpers import LANE
from tests.support.api import local_server

SAMPLES = 5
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


async def page_times(url: str) -> dict[str, float]:
    """The median milliseconds of each."""
    watches = defaultdict(Stopwatch)
    async with local_server(url) as server, aiohttp.ClientSession() as http:
        for path in (f"/ui/{page}".removesuffix("/") for page in PAGES):
            for _ in range(SAMPLES):
                with watches[path]:
                    response = await http.get(server + path, allow_redirects=False)
                    await response.read()
                expect(f"the status of {path}", response.status, 200)
    return {f"`{path}`": watch.median_ms() for path, watch in watches.items()}
