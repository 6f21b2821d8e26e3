"""What is timed. Each case is written once, against any door, and checks its results."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from benchmarks.measuring import expect

_KEYS = 50


@dataclass
class Case:
    workflow: str
    # Given the door, the workflow's name and the size.
    drive: Callable
    # The smaller size.
    size: int = 100
    unit: str = "runs"
    # Worker processes. With none, the worker is where the door usually has it.
    workers: int = 0
    # Who has the activity that the worker lacks: a "worker", or a "poller" of the task routes.
    helper: str = ""
    # Whether the workers wait until all runs are stored.
    held: bool = False
    # Makes, for a size, what must not be made while the clock runs.
    ready: Callable = lambda size: None

    @property
    def is_one_run(self):
        return self.unit in ("kB", "children", "items")


def many(one, at_once=None):
    """`size` calls of `one`, which gives its number plus three."""

    async def drive(door, name, size):
        results = await door.each(size, lambda x: one(door, name, x), at_once)
        expect("the list of results", results, [x + 3 for x in range(size)])

    return drive


def run(door, name, x):
    return door.run(name, x)


def run_with_own_id(door, name, x):
    return door.run(name, x, run_id=f"order-{random.getrandbits(64):x}")


def run_with_key(door, name, x):
    return door.run(name, x, key=f"tenant-{x % _KEYS}")


async def signal(door, name, x):
    run_id = await door.start(name, x)
    await door.signal(run_id, "go", 3)
    return await door.result(run_id)


async def approvals(door, name, size):
    run_ids = await door.each(size, lambda x: door.start(name, x))
    while await door.count_approvals(size) < size:
        await door.pause()

    async def decide(door, name, x):
        await door.approve(run_ids[x])
        return await door.result(run_ids[x])

    await many(decide)(door, name, size)


async def update(door, name, x):
    run_id = await door.start(name, 0)
    answer = await door.update(run_id, "increase", x + 3)
    await door.signal(run_id, "go", None)
    return answer


async def queries(door, name, size):
    run_id = await door.start(name, 0)
    await door.update(run_id, "increase", 3)
    await many(lambda door, _, x: door.query(run_id, "total", x))(door, name, size)


async def children(door, name, size):
    results = await door.run(name, list(range(size)))
    expect("the children's results", results, [x + 3 for x in range(size)])


async def stream(door, name, size):
    expect("the stream", await door.stream(await door.start(name, size)), list(range(size)))


async def backlog(door, name, size):
    run_ids = await door.each(size, lambda x: door.start(name, x))
    door.release_workers()
    await many(lambda door, _, x: door.result(run_ids[x]))(door, name, size)


@cache
def text(size):
    return random.Random(size).randbytes(size // 2).hex()


@cache
def records(size):
    """Each is 25 bytes of JSON."""
    return [{"id": 100_000 + n, "at": "abc"} for n in range(size // 25)]


def carry(make, size):
    async def one(door, name, x):
        expect("the payload", await door.run(name, make(size)), make(size))
        return x + 3

    return many(one)


def one_large(make):
    def drive(door, name, kilobytes):
        return carry(make, 1000 * kilobytes)(door, name, 1)

    return Case("carrying", drive, 500, "kB", ready=lambda kilobytes: make(1000 * kilobytes))


CASES = {
    "plain": Case("plain", many(run), 200),
    "lone": Case("plain", many(run, at_once=1), 5),
    "own-ids": Case("plain", many(run_with_own_id)),
    "text-100B": Case("carrying", carry(text, 100)),
    "text-10kB": Case("carrying", carry(text, 10_000), 30),
    "text-large": one_large(text),
    "records-100B": Case("carrying", carry(records, 100)),
    "records-10kB": Case("carrying", carry(records, 10_000), 10),
    "records-large": one_large(records),
    "sync-activities": Case("threaded", many(run)),
    "pydantic": Case("modelled", many(run)),
    "one-child": Case("parent", many(run), 50),
    "many-children": Case("family", children, 200, "children"),
    "signals": Case("signalled", many(signal)),
    "approvals": Case("gated", approvals, 50),
    "updates": Case("tally", many(update), 50),
    "queries": Case("tally", queries, 50, "queries"),
    "stream": Case("streaming", stream, 1000, "items"),
    "limit-per-key": Case("limited", many(run_with_key)),
    "other-worker": Case("distant", many(run), 30, helper="worker"),
    "any-language": Case("distant", many(run), 10, helper="poller"),
    **{f"workers-{n}": Case("plain", many(run), 200, workers=n) for n in (1, 2, 4)},
    "backlog": Case("plain", backlog, 10_000, workers=1, held=True),
}
