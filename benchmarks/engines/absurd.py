"""Absurd at its fastest: synchronous worker processes, each with a connection, that poll often."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psycopg
from absurd_sdk import Absurd

from benchmarks.measuring import (
    DURABLE,
    READY,
    SETTLE_SECONDS,
    STEPS,
    WARM_UP_RUNS,
    Stopwatch,
    expect,
    expect_chains,
    worker_process,
)

QUEUE = "benchmark"
BUSY_WORKERS = 4
STARTING_THREADS = 4
CLAIMED_AT_ONCE = 25
WORKER_POLL_SECONDS = 0.001
# The pauses between looks at a result. The SDK's own wait begins with 50 ms.
BRIEF, PATIENT = 0.0005, 0.005


def in_sequence(params, ctx):
    x = params["x"]
    for _ in range(params.get("steps", STEPS)):
        x = ctx.step("add_one", lambda x=x: x + 1)
    return x


def at_once(steps, ctx):
    """As near as Absurd comes: a task's steps share its one connection."""
    begun = [ctx.begin_step(f"add_one {x}") for x in range(steps)]
    return [ctx.complete_step(step, x + 1) for x, step in enumerate(begun)]


def signalled(event, ctx):
    return ctx.await_event(event) + 1


@contextmanager
def connected(url):
    with psycopg.connect(url, autocommit=True) as connection:
        for sql, wanted in DURABLE["postgresql"].items():
            expect(sql, connection.execute(sql).fetchone()[0], wanted)
        with closing(Absurd(connection, QUEUE)) as app:
            for task in in_sequence, at_once, signalled:
                app.register_task(task.__name__)(task)
            yield app


def install(url):
    # What `absurdctl init` applies, with no need for psql.
    from absurdctl import BUNDLED_SCHEMA_SQL

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(BUNDLED_SCHEMA_SQL)
        Absurd(connection, QUEUE).create_queue()


def start(app, task, params):
    return app.spawn(task.__name__, params)["task_id"]


def result_of(app, task_id, pause):
    while (task := app.fetch_task_result(task_id)).state in ("pending", "running", "sleeping"):
        time.sleep(pause)
    expect("the task's state", task.state, "completed")
    return task.result


@contextmanager
def launched(url, workers=1):
    install(url)
    with ExitStack() as stack, connected(url) as app:
        for _ in range(workers):
            stack.enter_context(worker_process("absurd", url))
        for x in range(WARM_UP_RUNS):
            result_of(app, start(app, in_sequence, {"x": x}), PATIENT)
        yield app


def throughput(url, size):
    with launched(url, BUSY_WORKERS) as app, Stopwatch() as watch:
        task_ids = [start(app, in_sequence, {"x": x}) for x in range(size)]
        results = [result_of(app, task_id, PATIENT) for task_id in task_ids]
    expect_chains(results, size)
    return size / watch.seconds


# Every task goes through the queue.
queued = throughput


def latency(url, size):
    results, watch = [], Stopwatch()
    with launched(url) as app:
        for x in range(size):
            with watch:
                results.append(result_of(app, start(app, in_sequence, {"x": x}), BRIEF))
    expect_chains(results, size)
    return watch.median_ms()


def chain(url, size):
    with launched(url) as app, Stopwatch() as watch:
        result = result_of(app, start(app, in_sequence, {"x": 0, "steps": size}), PATIENT)
    expect("the result", result, size)
    return size / watch.seconds


def fanout(url, size):
    with launched(url) as app, Stopwatch() as watch:
        result = result_of(app, start(app, at_once, size), PATIENT)
    expect("the result", result, [x + 1 for x in range(size)])
    return size / watch.seconds


def signal(url, size):
    watch = Stopwatch()
    with launched(url) as app:
        for x in range(size):
            task_id = start(app, signalled, f"go {x}")
            time.sleep(SETTLE_SECONDS)
            with watch:
                app.emit_event(f"go {x}", x)
                result = result_of(app, task_id, BRIEF)
            expect("the result", result, x + 1)
    return watch.median_ms()


def enqueue(url, size):
    def start_share(number):
        for x in range(number, size, STARTING_THREADS):
            start(apps[number], in_sequence, {"x": x})

    install(url)
    with ExitStack() as stack, ThreadPoolExecutor(STARTING_THREADS) as pool:
        apps = [stack.enter_context(connected(url)) for _ in range(STARTING_THREADS)]
        with Stopwatch() as watch:
            list(pool.map(start_share, range(STARTING_THREADS)))
    with psycopg.connect(url) as connection:
        pending = connection.execute(f"SELECT FROM absurd.t_{QUEUE} WHERE state = 'pending'")
        expect("the number of pending tasks", pending.rowcount, size)
    return size / watch.seconds


def serve(url):
    with connected(url) as app:
        print(READY, flush=True)
        app.start_worker(batch_size=CLAIMED_AT_ONCE, poll_interval=WORKER_POLL_SECONDS)
