"""The time and memory that `perdure check` takes as a whole command. Linux only."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench, measure
from benchmarks.measuring import ROOT, Stopwatch, expect
from benchmarks.table import Row, alone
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


def cost(url: str, runs: int) -> dict[str, float]:
    command = [sys.executable, "-m", "perdure", "--db", url, "check", "--json"]
    command += ["--import-workflows", "benchmarks.check"]
    with Stopwatch() as watch, subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as check:
        report, (_, _, usage) = json.load(check.stdout), os.wait4(check.pid, 0)
    expect("the number of fine runs", report["fine"], runs)
    return {"seconds": watch.seconds, "megabytes": usage.ru_maxrss / 1000}


def check(bench: Bench, kind: str) -> Iterator[Row]:
    url, many, stored = bench.new_database(kind), bench.size or 10_000, 0
    for runs in max(many // 10, 1), many:
        measure(__name__, "add_runs", url, runs - stored)
        (found,), stored = bench.in_turns(partial(measure, __name__, "cost", url, runs)), runs
        work, limit = f"{runs:,} runs of {STEPS} steps", MOST_SECONDS_PER_RUN * runs
        yield alone(work, "s", found["seconds"], limit if runs == many else None)
        yield alone(f"{work}, peak memory", "MB", found["megabytes"])
