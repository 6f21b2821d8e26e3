"""The workloads for an engine that is a server with an async client: Temporal and Restate.

`session(folder, workload)` starts the engine and yields an object with `run(workflow, input)`,
`start(workflow, input)`, `signal_and_wait(started, value)`,
`count_waiting(all_started)` and `at_once`.
"""

import asyncio
from functools import partial

import uvloop

from benchmarks.measuring import SETTLE_SECONDS, STEPS, Stopwatch, expect, expect_chains, in_flight


def three_steps(call, x):
    return call("in_sequence", [x, STEPS])


async def throughput(engine, size):
    with Stopwatch() as watch:
        results = await in_flight(partial(three_steps, engine.run), size, engine.at_once)
    expect_chains(results, size)
    return size / watch.seconds


async def latency(engine, size):
    results, watch = [], Stopwatch()
    for x in range(size):
        with watch:
            results.append(await three_steps(engine.run, x))
    expect_chains(results, size)
    return watch.median_ms()


async def chain(engine, size):
    with Stopwatch() as watch:
        result = await engine.run("in_sequence", [0, size])
    expect("the result", result, size)
    return size / watch.seconds


async def fanout(engine, size):
    with Stopwatch() as watch:
        result = await engine.run("at_once", size)
    expect("the result", result, [x + 1 for x in range(size)])
    return size / watch.seconds


async def signal(engine, size):
    watch = Stopwatch()
    for x in range(size):
        started = await engine.start("signalled", 1)
        await asyncio.sleep(SETTLE_SECONDS)
        with watch:
            result = await engine.signal_and_wait(started, x)
        expect("the result", result, x + 1)
    return watch.median_ms()


async def enqueue(engine, size):
    with Stopwatch() as watch:
        started = await in_flight(partial(three_steps, engine.start), size, engine.at_once)
    expect("the number of waiting runs", await engine.count_waiting(started), size)
    return size / watch.seconds


def workloads(session):
    """An engine module's functions. `queued` differs from `throughput` only in its session."""

    async def measure(name, workload, folder, size):
        async with session(folder, name) as engine:
            return await workload(engine, size)

    def function(name, workload):
        return lambda folder, size: uvloop.run(measure(name, workload, folder, size))

    plain = throughput, latency, chain, fanout, signal, enqueue
    return *(function(w.__name__, w) for w in plain), function("queued", throughput)
