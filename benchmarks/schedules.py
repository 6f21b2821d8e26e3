"""Lateness of many schedules beside APScheduler, and the cost of idle ones.

    python -m benchmarks.schedules [--schedules 1000] [--seconds 10] [--rounds 3] [--db KIND]

Every schedule ticks each second: all at once ("aligned") or evenly ("spread"). Lateness is from a
tick's time to the first line of its job. APScheduler keeps its jobs in memory and records nothing.
Each figure is the median of the rounds, which take turns and each have a process of their own.
"""

import argparse
import asyncio
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from itertools import count

from benchmarks.measuring import ROOT, expect
from perdure import Client, Worker, activity

WARM_UP_SECONDS = 2
IDLE_SCHEDULES = 10_000


class Tally:
    """Takes each schedule's nth call for its nth tick, so a lost tick shows as a second's delay."""

    def __init__(self, schedules: int, seconds: int, is_spread: bool, lead: float) -> None:
        begin = math.ceil(time.time() + lead)
        self.firsts = [begin + is_spread * n / schedules for n in range(schedules)]
        self.calls: list[list[float]] = [[] for _ in range(schedules)]
        self.ticks = WARM_UP_SECONDS + seconds

    async def job(self, number: int) -> None:
        self.calls[number].append(time.time())

    def starts(self) -> Iterator[tuple[int, datetime]]:
        return enumerate(datetime.fromtimestamp(first, UTC) for first in self.firsts)

    async def measure(self) -> dict[str, float]:
        begin = self.firsts[0]
        expect("whether setting up ended before the first tick", time.time() < begin, True)
        await asyncio.sleep(begin + WARM_UP_SECONDS - time.time())
        cpu = time.process_time()
        await asyncio.sleep(begin + self.ticks - time.time())
        cpu = time.process_time() - cpu
        await asyncio.sleep(0.9)
        late = [
            at - first - nth
            for first, calls in zip(self.firsts, self.calls, strict=True)
            for nth, at in enumerate(calls[: self.ticks])
            if nth >= WARM_UP_SECONDS
        ]
        expect("whether a tick came early", min(late) < -0.001, False)
        return {
            "p50 ms": statistics.median(late) * 1000,
            "p99 ms": statistics.quantiles(late, n=100)[-1] * 1000,
            "lost": sum(max(self.ticks - len(calls), 0) for calls in self.calls),
            "CPU us/tick": cpu / len(late) * 1e6,
        }


async def perdure(url: str, tally: Tally) -> dict[str, float]:
    @activity
    async def job(number: int) -> None:
        await tally.job(number)

    async with Client(url) as client, Worker(url):
        for number, first in tally.starts():
            await client.schedule_workflow(
                job, None, {"number": number}, interval=1, start_at=first
            )
        return await tally.measure()


async def apscheduler(_: str, tally: Tally) -> dict[str, float]:
    from apscheduler.schedulers.asyncio import AsyncIOScheduler

    scheduler = AsyncIOScheduler(timezone=UTC)
    for number, first in tally.starts():
        scheduler.add_job(tally.job, "interval", [number], seconds=1, start_date=first)
    scheduler.start()
    try:
        return await tally.measure()
    finally:
        scheduler.pause()
        await asyncio.sleep(0.1)  # or it logs each job that the shutdown cancels
        scheduler.shutdown()


async def idle(url: str, seconds: int) -> dict[str, float]:
    @activity
    async def job(number: int) -> None: ...

    async with Client(url) as client:
        for number in range(IDLE_SCHEDULES):
            await client.schedule_workflow(job, None, {"number": number}, interval=86_400)
    async with Worker(url):
        await asyncio.sleep(WARM_UP_SECONDS)
        cpu = time.process_time()
        await asyncio.sleep(seconds)
        return {"CPU %": (time.process_time() - cpu) / seconds * 100}


@contextmanager
def databases(kind: str) -> Iterator[Iterator[str]]:
    with ExitStack() as stack:
        if kind == "sqlite":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            yield (f"sqlite:///{folder}/{number}.db" for number in count())
        else:
            from tests.support.servers import running_server

            server = stack.enter_context(running_server(kind, durable=True))
            yield (server.new_database() for _ in count())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in ("schedules", 1000), ("seconds", 10), ("rounds", 3):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--db", choices=["sqlite", "postgresql", "mysql"], default="sqlite")
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        shape, engine, url = options.case
        if shape == "idle":
            work = idle(url, options.seconds)
        else:
            lead = 1 + options.schedules / 200 if engine == "perdure" else 2
            tally = Tally(options.schedules, options.seconds, shape == "spread", lead)
            work = {"perdure": perdure, "apscheduler": apscheduler}[engine](url, tally)
        print(json.dumps(asyncio.run(work)))
        return

    cases = [(s, e) for s in ("aligned", "spread") for e in ("perdure", "apscheduler")]
    rounds: dict[tuple[str, str], list[dict[str, float]]] = {}
    with databases(options.db) as urls:
        for case in [*cases * options.rounds, ("idle", "perdure")]:
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                *sys.argv[1:],
                "--case",
                *case,
                next(urls),
            ]
            rounds.setdefault(case, []).append(
                json.loads(subprocess.check_output(command, cwd=ROOT))
            )
    for (shape, engine), found in rounds.items():
        figures = (
            f"{name} {(sum if name == 'lost' else statistics.median)([r[name] for r in found]):.4g}"
            for name in found[0]
        )
        print(f"{shape:8}{engine:12}", ", ".join(figures))


if __name__ == "__main__":
    main()
