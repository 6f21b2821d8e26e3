"""DBOS at its fastest: the API, the thread counts and the polling that suit each workload."""

import asyncio
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import sqlalchemy
import uvloop
from dbos import DBOS, DBOSClient

from benchmarks.measuring import (
    DURABLE,
    READY,
    SETTLE_SECONDS,
    STEPS,
    WARM_UP_RUNS,
    Stopwatch,
    expect,
    expect_chains,
    idle_costs,
    in_flight,
    kind_of,
    resident_megabytes,
    worker_process,
)

# More threads than these only contend for the interpreter and for SQLite's write lock.
THREADS = {"sqlite": 1, "postgresql": 3}
FANOUT_THREADS = 2
# For a queue, polls that come more often, a second starting thread and a cap on the worker's
# concurrency each take more from the runs than they give.
QUEUE_POLL_SECONDS = 0.1
RESULT_POLL_SECONDS = 0.02
# On SQLite, DBOS polls for signals; this is the shortest pause that it allows.
SIGNAL_POLL_SECONDS = 0.001
QUEUED = {"workflow_name": "in_sequence", "queue_name": "benchmark"}


@DBOS.step()
def add_one(x):
    return x + 1


@DBOS.step()
async def add_one_async(x):
    return x + 1


@DBOS.workflow()
def in_sequence(x, steps=STEPS):
    for _ in range(steps):
        x = add_one(x)
    return x


@DBOS.workflow()
async def at_once(steps):
    return await asyncio.gather(*map(add_one_async, range(steps)))


@DBOS.workflow()
def signalled():
    return DBOS.recv("go") + 1


@DBOS.workflow()
async def sleeper(x):
    x = await add_one_async(x)
    await DBOS.sleep_async(30 * 86_400)
    return x


@sqlalchemy.event.listens_for(sqlalchemy.Pool, "connect")
def use_wal(connection, _):
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA fullfsync=ON")


def check_durability(dbos, url):
    with dbos._sys_db.engine.connect() as connection:
        for sql, wanted in DURABLE[kind_of(url)].items():
            expect(sql, str(connection.exec_driver_sql(sql).scalar()), wanted)


@contextmanager
def launched(url, threads=8, **settings):
    dbos = DBOS(
        config={
            "name": "benchmark",
            "system_database_url": url,
            "log_level": "ERROR",
            "enable_otlp": False,
            "max_executor_threads": threads,
            "sys_db_pool_size": 8,
            "db_engine_kwargs": {"pool_pre_ping": False},
            **settings,
        }
    )
    DBOS.launch()
    try:
        check_durability(dbos, url)
        for x in range(WARM_UP_RUNS):
            in_sequence(x)
        yield
    finally:
        DBOS.destroy()


@contextmanager
def connected(url):
    client = DBOSClient(system_database_url=url)
    try:
        check_durability(client, url)
        yield client
    finally:
        client.destroy()


def for_each(url, call, items):
    with ThreadPoolExecutor(THREADS[kind_of(url)]) as pool:
        return list(pool.map(call, items))


def throughput(url, size):
    with launched(url), Stopwatch() as watch:
        results = for_each(url, in_sequence, range(size))
    expect_chains(results, size)
    return size / watch.seconds


def latency(url, size):
    results, watch = [], Stopwatch()
    with launched(url):
        for x in range(size):
            with watch:
                results.append(in_sequence(x))
    expect_chains(results, size)
    return watch.median_ms()


def chain(url, size):
    with launched(url), Stopwatch() as watch:
        result = in_sequence(0, size)
    expect("the result", result, size)
    return size / watch.seconds


def fanout(url, size):
    async def timed():
        with Stopwatch() as watch:
            result = await at_once(size)
        expect("the result", result, [x + 1 for x in range(size)])
        return size / watch.seconds

    with launched(url, FANOUT_THREADS):
        # Not `uvloop.run`, which would shut down the executor that DBOS lends to the loop.
        return uvloop.new_event_loop().run_until_complete(timed())


def signal(url, size):
    watch = Stopwatch()
    with launched(url, notification_listener_polling_interval_sec=SIGNAL_POLL_SECONDS):
        for x in range(size):
            handle = DBOS.start_workflow(signalled)
            time.sleep(SETTLE_SECONDS)
            with watch:
                DBOS.send(handle.workflow_id, x, "go")
                result = handle.get_result()
            expect("the result", result, x + 1)
    return watch.median_ms()


def enqueue(url, size):
    with launched(url):
        pass  # which creates the tables
    with connected(url) as client:
        with Stopwatch() as watch:
            for_each(url, lambda x: client.enqueue(QUEUED, x), range(size))
        expect("the number of queued runs", len(client.list_workflows(status="ENQUEUED")), size)
    return size / watch.seconds


def queued(url, size):
    def run_all(count):
        handles = [client.enqueue(QUEUED, x) for x in range(count)]
        return [handle.get_result(polling_interval_sec=RESULT_POLL_SECONDS) for handle in handles]

    with worker_process("dbos", url), connected(url) as client:
        run_all(WARM_UP_RUNS)
        with Stopwatch() as watch:
            results = run_all(size)
    expect_chains(results, size)
    return size / watch.seconds


def sleepers(url, size, windows, seconds):
    async def watched():
        before = resident_megabytes(os.getpid())
        handles = await in_flight(lambda x: DBOS.start_workflow_async(sleeper, x), size, 4)
        while len(await DBOS.list_workflow_steps_async(handles[-1].workflow_id)) < 2:
            await asyncio.sleep(0.1)
        costs = await idle_costs(os.getpid(), before, windows, seconds)
        asleep = await DBOS.list_workflows_async(status="PENDING")
        expect("the number of sleeping runs", len(asleep), size)
        return costs

    with launched(url):
        return uvloop.new_event_loop().run_until_complete(watched())


def serve(url):
    with launched(url, THREADS[kind_of(url)]):
        DBOS.register_queue(QUEUED["queue_name"], polling_interval_sec=QUEUE_POLL_SECONDS)
        print(READY, flush=True)
        threading.Event().wait()
