"""Perdure on its defaults and the standard event loop."""

import asyncio
from contextlib import asynccontextmanager

from benchmarks.measuring import (
    DURABLE,
    READY,
    SETTLE_SECONDS,
    STEPS,
    WARM_UP_RUNS,
    Stopwatch,
    expect,
    expect_chains,
    in_flight,
    kind_of,
    worker_process,
)
from perdure import Client, Worker, WorkflowContext, activity, workflow
from perdure.store.link import Link
from perdure.store.url import parse_url


@activity
async def add_one(x: int) -> int:
    return x + 1


@workflow
async def in_sequence(x: int, steps: int = STEPS) -> int:
    for _ in range(steps):
        x = await add_one(x)
    return x


@workflow
async def at_once(steps: int) -> list[int]:
    return await asyncio.gather(*map(add_one, range(steps)))


@workflow
async def signalled(ctx: WorkflowContext) -> int:
    return await ctx.wait_for_signal("go", int) + 1


@workflow
async def sleeper(x: int) -> int:
    x = await add_one(x)
    await asyncio.sleep(30 * 86_400)
    return x


async def check_durability(url):
    # The one use of internals: a link is shared within a loop, so this is the writer in use.
    link = await Link.open(parse_url(url))
    try:
        for sql, wanted in DURABLE[kind_of(url)].items():
            rows = await link.store.database.write(lambda session, sql=sql: session.fetch(sql))
            expect(sql, str(rows[0][0]), wanted)
    finally:
        await link.close()


@asynccontextmanager
async def warm_client(url, *, with_worker=True):
    async with Client(url, auto_start_worker=with_worker) as client:
        await check_durability(url)
        for x in range(WARM_UP_RUNS):
            await client.run_workflow(in_sequence, {"x": x})
        yield client


async def for_each(call, size):
    """The results of `call(in_sequence, input)` for `size` inputs, `IN_FLIGHT` at a time."""
    return await in_flight(lambda x: call(in_sequence, {"x": x}), size)


async def throughput(url, size):
    async with warm_client(url) as client:
        with Stopwatch() as watch:
            results = await for_each(client.run_workflow, size)
    expect_chains(results, size)
    return size / watch.seconds


async def latency(url, size):
    results, watch = [], Stopwatch()
    async with warm_client(url) as client:
        for x in range(size):
            with watch:
                results.append(await client.run_workflow(in_sequence, {"x": x}))
    expect_chains(results, size)
    return watch.median_ms()


async def chain(url, size):
    async with warm_client(url) as client:
        with Stopwatch() as watch:
            result = await client.run_workflow(in_sequence, {"x": 0, "steps": size})
    expect("the result", result, size)
    return size / watch.seconds


async def fanout(url, size):
    async with warm_client(url) as client:
        with Stopwatch() as watch:
            result = await client.run_workflow(at_once, {"steps": size})
    expect("the result", result, [x + 1 for x in range(size)])
    return size / watch.seconds


async def signal(url, size):
    watch = Stopwatch()
    async with warm_client(url) as client:
        for x in range(size):
            run_id = await client.start_workflow(signalled)
            await asyncio.sleep(SETTLE_SECONDS)
            with watch:
                await client.signal_workflow(run_id, "go", x)
                result = await client.get_workflow_result(run_id)
            expect("the result", result, x + 1)
    return watch.median_ms()


async def enqueue(url, size):
    async with Client(url) as client:
        await check_durability(url)
        with Stopwatch() as watch:
            run_ids = await for_each(client.start_workflow, size)
        stored = []
        while page := await client.list_workflows("PENDING", before=stored[-1] if stored else None):
            stored += [run.run_id for run in page]
    expect("the list of pending runs", sorted(stored), sorted(run_ids))
    return size / watch.seconds


async def queued(url, size):
    with worker_process("perdure", url):
        async with warm_client(url, with_worker=False) as client:
            with Stopwatch() as watch:
                run_ids = await for_each(client.start_workflow, size)
                results = await asyncio.gather(*map(client.get_workflow_result, run_ids))
    expect_chains(results, size)
    return size / watch.seconds


async def serve(url):
    async with Worker(url):
        await check_durability(url)
        print(READY, flush=True)
        await asyncio.Event().wait()
