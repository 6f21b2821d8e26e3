"""How much pruning a big history slows the runs that go on meanwhile."""

import asyncio
import sys

from benchmarks.history import Sql, database, fill, history_options
from benchmarks.measuring import ROOT, STEPS, Stopwatch, expect
from perdure import Client, activity, workflow

AT_ONCE = 200
ALONE_SECONDS = 5.0
MOST_SLOWDOWN = 2.0


@activity
async def increment(value: int) -> int:
    return value + 1


@workflow
async def count_up() -> int:
    value = 0
    for _ in range(STEPS):
        value = await increment(value)
    return value


async def load(client: Client, until: asyncio.Future) -> tuple[float, float]:
    """Runs a second, and the seconds that it lasted."""

    async def one_after_another() -> int:
        runs = 0
        while not until.done():
            expect("a run's result", await client.run_workflow(count_up), STEPS)
            runs += 1
        return runs

    with Stopwatch() as watch:
        runs = sum(await asyncio.gather(*(one_after_another() for _ in range(AT_ONCE))))
    return runs / watch.seconds, watch.seconds


async def alone(client: Client) -> float:
    return (await load(client, asyncio.create_task(asyncio.sleep(ALONE_SECONDS))))[0]


async def measure(url: str, sql: Sql, runs: int) -> float:
    async with Client(url, auto_start_worker=True) as client:
        concat = {"concat": "'old ' || n"} if url.startswith("sqlite") else {}
        await asyncio.to_thread(fill, sql, runs, 0, **concat)
        before = await alone(client)
        words = "-m", "perdure", "--db", url, "prune", "--older-than", "1d"
        process = await asyncio.create_subprocess_exec(
            sys.executable, *words, cwd=ROOT, stdout=asyncio.subprocess.PIPE
        )
        said = asyncio.create_task(process.communicate())
        during, seconds = await load(client, said)
        expect("the pruning", said.result()[0].decode().split()[:2], ["Deleted", f"{runs:,}"])
        after = await alone(client)
    slowdown = max(before, after) / during
    print(f"pruned {runs:,} runs in {seconds:.0f} s")
    print(f"runs/s: {before:,.0f} before, {during:,.0f} meanwhile, {after:,.0f} after")
    print(f"slowdown: {slowdown:.2f}x against the faster (the target is below {MOST_SLOWDOWN:g}x)")
    return slowdown


def main() -> None:
    options = history_options("pruning", __doc__)
    with database(options.db) as (url, sql):
        slowdown = asyncio.run(measure(url, sql, options.runs))
    sys.exit(slowdown >= MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
