"""Times each feature at one size and at ten times that, to show gaps and how the cost grows.

python -m benchmarks.features [CASE...] [--db KIND] [--scale 1]
"""

import argparse
import asyncio
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from pydantic import BaseModel

from benchmarks.__main__ import database_maker, figure, print_table
from benchmarks.engines.perdure import IN_FLIGHT, add_one, in_sequence, signalled
from benchmarks.measuring import Stopwatch, expect
from perdure import Client, Limits, SyncClient, Worker, activity, workflow


class Order(BaseModel):
    number: int
    lines: list[str]


@activity
def add_in_thread(x: int) -> int:
    return x + 1


@activity
async def renumber(order: Order) -> Order:
    return Order(number=order.number + 1, lines=order.lines)


@activity
async def echo(value):
    return value


@workflow
async def threaded(x: int) -> int:
    return await add_in_thread(await add_in_thread(await add_in_thread(x)))


@workflow
async def modelled(x: int) -> int:
    order = Order(number=x, lines=["tea", "milk"])
    return (await renumber(await renumber(await renumber(order)))).number


@workflow
async def parent(x: int) -> int:
    return await in_sequence(x)


@workflow
async def many_children(count: int) -> int:
    return sum(await asyncio.gather(*(in_sequence(0) for _ in range(count))))


@workflow(limits=Limits(per_key=2))
async def per_tenant(x: int) -> int:
    return await add_one(await add_one(await add_one(x)))


@workflow
async def carrying(value) -> int:
    return len(await echo(value))


@workflow
async def streaming(ctx, count: int) -> None:
    for number in range(count):
        ctx.emit(number)
        if number % 100 == 99:
            await add_one(number)


async def each(size, one, at_once=IN_FLIGHT):
    left = iter(range(size))

    async def caller():
        for x in left:
            expect("the result", await one(x), x + 3)

    await asyncio.gather(*(caller() for _ in range(at_once)))


def runs_of(target, options=lambda x: {}):
    return lambda client, url, size: each(
        size, lambda x: client.run_workflow(target, {"x": x}, **options(x))
    )


async def signals(client, url, size):
    async def one(x):
        run_id = await client.start_workflow(signalled)
        await client.signal_workflow(run_id, "go", x + 2)
        return await client.get_workflow_result(run_id)

    await each(size, one)


async def sync_client(client, url, size):
    def run_all():
        with SyncClient(url, auto_start_worker=True) as sync, ThreadPoolExecutor(32) as pool:
            return list(pool.map(lambda x: sync.run_workflow(in_sequence, {"x": x}), range(size)))

    expect("the results", await asyncio.to_thread(run_all), [x + 3 for x in range(size)])


async def backlog(client, url, size):
    run_ids = []

    async def start(x):
        run_ids.append(await client.start_workflow(in_sequence, {"x": 0}))
        return x + 3

    await each(size, start)
    async with Worker(url):
        expect("the last result", await client.get_workflow_result(run_ids[-1]), 3)
        while await client.list_workflows("RUNNING", limit=1):
            await asyncio.sleep(0.01)


def payload(make):
    async def carry(client, url, size):
        value = make(size)
        expect("the length", await client.run_workflow(carrying, {"value": value}), len(value))

    return carry


async def children(client, url, size):
    expect("the sum", await client.run_workflow(many_children, {"count": size}), 3 * size)


async def stream(client, url, size):
    run_id = await client.start_workflow(streaming, {"count": size})
    values = [item.value async for item in client.stream_workflow(run_id)]
    expect("the stream", values, list(range(size)))


# What is counted, the smaller size, and the work.
CASES = {
    "plain": ("runs", 500, runs_of(in_sequence)),
    "own-ids": ("runs", 500, runs_of(in_sequence, lambda x: {"run_id": f"order-{x}"})),
    "sync-client": ("runs", 500, sync_client),
    "sync-activities": ("runs", 500, runs_of(threaded)),
    "pydantic": ("runs", 500, runs_of(modelled)),
    "one-child": ("runs", 500, runs_of(parent)),
    "many-children": ("children", 500, children),
    "signals": ("runs", 500, signals),
    "limit-per-key": ("runs", 500, runs_of(per_tenant, lambda x: {"key": f"tenant-{x % 50}"})),
    "backlog": ("runs", 2000, backlog),
    "stream": ("items", 2000, stream),
    "text": ("kB", 500, payload(lambda size: os.urandom(500 * size).hex())),
    "records": ("records", 10_000, payload(lambda n: [{"id": i, "at": "x"} for i in range(n)])),
}
OWN_WORKER = (sync_client, backlog)


async def measure(case, url, size):
    async with Client(url, auto_start_worker=case not in OWN_WORKER) as client:
        cpu = time.process_time()
        with Stopwatch() as watch:
            await case(client, url, size)
        return watch.seconds, time.process_time() - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--db", choices=["sqlite", "postgresql", "mysql"], default="sqlite")
    parser.add_argument("--scale", type=int, default=1, help="multiplies each size")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no case is named {min(unknown)!r}")
    rows = [["Case", "Size", "Per second", "At 10 times the size", "CPU us each", "Peak MB"]]
    with ExitStack() as stack:
        new_database = database_maker(options.db, stack)
        for name in options.cases or CASES:
            unit, size, case = CASES[name]
            size *= options.scale
            small, _ = asyncio.run(measure(case, new_database(), size))
            large, cpu = asyncio.run(measure(case, new_database(), 10 * size))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            figures = size / small, 10 * size / large, cpu / size * 1e5, peak
            rows.append([name, f"{size:,} {unit}", *map(figure, figures)])
    print_table(rows)


if __name__ == "__main__":
    main()
