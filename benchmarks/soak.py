"""Many runs of mixed kinds, with the resident memory of the worker and the client at each tenth."""

import argparse
import asyncio
import logging
import os
from contextlib import ExitStack

from benchmarks.bench import database_maker
from benchmarks.doors.processes import megabytes, started
from benchmarks.doors.work import add, parent, plain, signalled, threaded
from benchmarks.measuring import Stopwatch, expect
from benchmarks.table import figure
from perdure import (
    Client,
    RetryPolicy,
    Worker,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)

IN_FLIGHT = 200
PARTS = 10


@activity(retry_policy=RetryPolicy(max_retries=1, initial_delay=0.001))
async def add_at_second_try(x: int) -> int:
    if current_activity().attempt == 1:
        raise ConnectionError(f"no answer for {x}")
    return x + 1


@activity
async def refuse(x: int) -> int:
    raise ValueError(x + 3)


@workflow
async def napping(x: int) -> int:
    await asyncio.sleep(0.01)
    return await add(x + 2)


@workflow
async def retrying(x: int) -> int:
    return await add_at_second_try(x + 2)


@workflow
async def failing(x: int) -> int:
    return await refuse(x)


MIX = [*[plain] * 4, threaded, napping, signalled, parent, retrying, failing]


async def run_one(client, x):
    kind = MIX[x % len(MIX)]
    run_id = await client.start_workflow(kind, {"x": x})
    if kind is signalled:
        await client.signal_workflow(run_id, "go", 3)
    try:
        outcome = "result", await client.get_workflow_result(run_id)
    except WorkflowFailed as failure:
        outcome = "error", *failure.__cause__.args
    expect(f"run {x}'s outcome", outcome, ("error" if kind is failing else "result", x + 3))


async def work(ready, url):
    logging.getLogger("perdure").addFilter(lambda record: "failing" not in record.getMessage())
    async with Worker(url):
        ready.set()
        await asyncio.Event().wait()


async def soak(url, runs, worker_pid):
    async def caller(left):
        for x in left:
            await run_one(client, x)

    print("| Runs | Runs/s | Worker MB | Client MB |\n|--:|--:|--:|--:|")
    async with Client(url) as client:
        for part in range(PARTS):
            numbers = range(runs * part // PARTS, runs * (part + 1) // PARTS)
            left = iter(numbers)
            with Stopwatch() as watch:
                await asyncio.gather(*(caller(left) for _ in range(IN_FLIGHT)))
            memory = " | ".join(f"{megabytes(pid):.1f}" for pid in (worker_pid, os.getpid()))
            rate = figure(len(numbers) / watch.seconds)
            print(f"| {numbers.stop:,} | {rate} | {memory} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--db", choices=["sqlite", "postgresql", "mysql"], default="sqlite")
    options = parser.parse_args()
    if options.runs < PARTS:
        parser.error(f"--runs must be {PARTS} or more")
    with ExitStack() as stack:
        url = database_maker(options.db, stack)()
        asyncio.run(soak(url, options.runs, stack.enter_context(started(work, url)).pid))


if __name__ == "__main__":
    main()
