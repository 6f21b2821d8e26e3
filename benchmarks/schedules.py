"""Lateness of many schedules beside APScheduler, and the cost of idle ones.

Lateness is from a tick's time to the first line of its job. APScheduler keeps its jobs in memory
and records nothing.
"""

import asyncio
import math
import os
import statistics
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from benchmarks.bench import Bench, measure
from benchmarks.measuring import expect, idle_costs
from benchmarks.table import MET, MISSED, Row, alone, compared
from perdure import Client, Worker, activity

WARM_UP_SECONDS = 2
FIGURES = {
    "p99": ("p99 lateness", "ms"),
    "p50": ("median lateness", "ms"),
    "cpu": ("CPU per tick", "µs"),
}


class Tally:
    """Takes each schedule's nth call for its nth tick, so a lost tick shows as a second's delay."""

    def __init__(self, schedules: int, seconds: int, is_spread: int, lead: float) -> None:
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
            "p50": statistics.median(late) * 1000,
            "p99": sorted(late)[math.ceil(0.99 * len(late)) - 1] * 1000,
            "lost": sum(max(self.ticks - len(calls), 0) for calls in self.calls),
            "cpu": cpu / len(late) * 1e6,
        }


async def perdure(url: str, schedules: int, seconds: int, is_spread: int) -> dict[str, float]:
    tally = Tally(schedules, seconds, is_spread, lead=1 + schedules / 300)

    @activity
    async def job(number: int) -> None:
        await tally.job(number)

    async with Client(url) as client, Worker(url):
        for number, first in tally.starts():
            await client.schedule_workflow(
                job, None, {"number": number}, interval=1, start_at=first
            )
        return await tally.measure()


async def apscheduler(_: str, schedules: int, seconds: int, is_spread: int) -> dict[str, float]:
    from apscheduler.schedulers.asyncio import AsyncIOScheduler

    tally = Tally(schedules, seconds, is_spread, lead=1)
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


async def idle_worker(url: str, schedules: int, windows: int, seconds: int) -> list[dict]:
    @activity
    async def job(number: int) -> None: ...

    async with Client(url) as client:
        for number in range(schedules):
            await client.schedule_workflow(job, None, {"number": number}, interval=86_400)
    async with Worker(url):
        return await idle_costs(os.getpid(), 0, windows, seconds)


def lateness(bench: Bench, kind: str, is_spread: bool) -> Iterator[Row]:
    count = bench.size or 1000
    sizes = count, bench.seconds, int(is_spread)

    def peer(name: str) -> dict[str, float]:
        bench.require(name)
        return measure(__name__, name, "in memory", *sizes)

    ours, *peers = bench.in_turns(
        partial(bench.on_new_database, __name__, "perdure", kind, *sizes),
        *(partial(peer, name) for name in bench.chosen("apscheduler")),
    )
    for name, (work, unit) in FIGURES.items():
        target = 0.25 if name == "p99" and not is_spread else None
        if not peers:
            yield alone(f"{count:,}, {work}", unit, ours[name])
        for theirs in peers:
            baseline = "APScheduler, in memory"
            yield compared(f"{count:,}, {work}", unit, ours[name], baseline, theirs[name], target)
    if not ours.problem:
        lost = sum(ours["lost"].values)
        verdict = MISSED if lost else MET
        yield Row(f"{count:,}, ticks lost in all rounds", f"{lost:,}", target="0", verdict=verdict)


aligned = partial(lateness, is_spread=False)
spread = partial(lateness, is_spread=True)


def idle(bench: Bench, kind: str) -> Iterator[Row]:
    sizes = bench.size or 10_000, bench.rounds, bench.seconds
    costs = bench.once(partial(bench.on_new_database, __name__, "idle_worker", kind, *sizes))
    yield alone(f"{sizes[0]:,}, CPU", "% of a core", costs["cpu"])
