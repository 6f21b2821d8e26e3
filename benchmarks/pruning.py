"""How much pruning a big history slows the runs that go on meanwhile."""

import asyncio
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench, measure
from benchmarks.engines.perdure import in_sequence
from benchmarks.history import add_history
from benchmarks.measuring import IN_FLIGHT, ROOT, STEPS, Stopwatch, expect
from benchmarks.table import Row, alone, compared
from perdure import Client


async def load(client: Client, until: asyncio.Future) -> tuple[float, float]:
    """Runs a second, and the seconds that it lasted."""

    async def one_after_another() -> int:
        runs = 0
        while not until.done():
            expect("a run's result", await client.run_workflow(in_sequence, {"x": 0}), STEPS)
            runs += 1
        return runs

    with Stopwatch() as watch:
        runs = sum(await asyncio.gather(*(one_after_another() for _ in range(IN_FLIGHT))))
    return runs / watch.seconds, watch.seconds


async def rates(url: str, runs: int, seconds: int) -> dict[str, float]:
    async def undisturbed() -> float:
        return (await load(client, asyncio.create_task(asyncio.sleep(seconds))))[0]

    async with Client(url, auto_start_worker=True) as client:
        before = await undisturbed()
        words = "-m", "perdure", "--db", url, "prune", "--older-than", "1d"
        process = await asyncio.create_subprocess_exec(
            sys.executable, *words, cwd=ROOT, stdout=asyncio.subprocess.PIPE
        )
        said = asyncio.create_task(process.communicate())
        during, took = await load(client, said)
        expect("the pruning", said.result()[0].decode().split()[:2], ["Deleted", f"{runs:,}"])
        return {"during": during, "took": took, "undisturbed": max(before, await undisturbed())}


def pruning(bench: Bench, kind: str) -> Iterator[Row]:
    url, runs = bench.new_database(kind), bench.size or 1_000_000
    add_history(bench, url, runs, 0)
    found = bench.once(partial(measure, __name__, "rates", url, runs, bench.seconds))
    yield alone(f"pruning {runs:,} runs", "s", found["took"])
    baseline = "before or after, whichever is faster"
    yield compared("meanwhile", "runs/s", found["during"], baseline, found["undisturbed"], 0.5)
