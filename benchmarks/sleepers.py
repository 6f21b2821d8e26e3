"""What sleeping runs cost the worker that ran them up to their sleep. Linux only."""

import argparse
import asyncio
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.__main__ import database_maker
from benchmarks.engines.perdure import IN_FLIGHT, sleeper, warm_client
from benchmarks.measuring import Stopwatch, expect, worker_process
from benchmarks.workloads import BASELINES
from perdure import Client

MOST_MEGABYTES = 30
MOST_CPU_PERCENT = 0.3


def resident_megabytes(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_seconds(pid: int) -> float:
    """Of the threads that are alive, to the nanosecond; clock ticks are too coarse for this."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


async def put_to_sleep(client: Client, runs: int) -> None:
    left = iter(range(runs))

    async def starter() -> None:
        for x in left:
            await client.start_workflow(sleeper, {"x": x})

    await asyncio.gather(*(starter() for _ in range(IN_FLIGHT)))
    while any([await client.list_workflows(status, limit=1) for status in ("PENDING", "RUNNING")]):
        await asyncio.sleep(0.5)
    asleep, before = 0, None
    while page := await client.list_workflows("WAITING", limit=10_000, before=before):
        asleep, before = asleep + len(page), page[-1].run_id
    expect("the number of sleeping runs", asleep, runs)


async def measure(url: str, runs: int, seconds: float) -> bool:
    with worker_process("perdure", url) as pid:
        async with warm_client(url, with_worker=False) as client:
            base = resident_megabytes(pid)
            await put_to_sleep(client, runs)
        await asyncio.sleep(2)  # the worker polls faster for a moment after work
        spent = cpu_seconds(pid)
        with Stopwatch() as watch:
            await asyncio.sleep(seconds)
        cpu = 100 * (cpu_seconds(pid) - spent) / watch.seconds
        growth = resident_megabytes(pid) - base
    print(f"{runs:,} sleeping runs")
    print(f"memory: {growth:+.1f} MB on {base:.0f} MB (target: under {MOST_MEGABYTES})")
    print(f"CPU over {seconds:g}s: {cpu:.2f}% of a core (target: under {MOST_CPU_PERCENT})")
    return growth < MOST_MEGABYTES and cpu < MOST_CPU_PERCENT


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sleepers", description=__doc__)
    parser.add_argument("--db", choices=BASELINES, default="sqlite")
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=20, help="how long to watch it idle")
    options = parser.parse_args()
    with ExitStack() as stack:
        url = database_maker(options.db, stack)()
        return 0 if asyncio.run(measure(url, options.runs, options.seconds)) else 1


if __name__ == "__main__":
    sys.exit(main())
