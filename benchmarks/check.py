"""The time and memory that `perdure check` takes as a whole command. Linux only."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from benchmarks.__main__ import database_maker
from benchmarks.measuring import ROOT, Stopwatch, expect
from benchmarks.workloads import BASELINES
from perdure import Client, activity, workflow

STEPS = 10
MOST_SECONDS_PER_RUN = 0.001


@activity
async def reserve(order: int, item: int) -> dict[str, int]:
    return {"order": order, "item": item}


@workflow
async def shipment(order: int) -> None:
    for item in range(STEPS):
        await reserve(order, item)
    await asyncio.sleep(86_400)


async def add_runs(url: str, runs: int) -> None:
    async with Client(url, auto_start_worker=True) as client:
        for first in range(0, runs, 500):
            orders = range(first, min(first + 500, runs))
            await asyncio.gather(*(client.start_workflow(shipment, {"order": n}) for n in orders))
        while any([await client.list_workflows(s, limit=1) for s in ("PENDING", "RUNNING")]):
            await asyncio.sleep(0.2)


def measure(url: str, runs: int) -> float:
    command = [sys.executable, "-m", "perdure", "--db", url, "check", "--json"]
    command += ["--import-workflows", "benchmarks.check"]
    with Stopwatch() as watch, subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as check:
        report, (_, _, usage) = json.load(check.stdout), os.wait4(check.pid, 0)
    expect("the number of fine runs", report["fine"], runs)
    print(f"{runs:,} runs of {STEPS} steps: {watch.seconds:.2f}s, {usage.ru_maxrss / 1000:.0f} MB")
    return watch.seconds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check", description=__doc__)
    parser.add_argument("--db", choices=BASELINES, default="sqlite")
    parser.add_argument("--runs", type=int, default=10_000)
    options = parser.parse_args()
    with ExitStack() as stack, ProcessPoolExecutor(1) as other:
        url, stored = database_maker(options.db, stack)(), 0
        for runs in options.runs // 10, options.runs:
            # Elsewhere, since a child's peak memory starts from that of its parent.
            other.submit(fill, url, runs - stored).result()
            seconds, stored = measure(url, runs), runs
    return 0 if seconds < MOST_SECONDS_PER_RUN * options.runs else 1


def fill(url: str, runs: int) -> None:
    asyncio.run(add_runs(url, runs))


if __name__ == "__main__":
    sys.exit(main())
