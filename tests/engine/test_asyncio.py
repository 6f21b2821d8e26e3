"""Stock asyncio in a workflow. Each case is run live, and then replayed by another worker."""

import asyncio
import gc
import weakref
from contextlib import asynccontextmanager

import pytest

from perdure import activity, workflow
from tests.engine.helpers import DAY, recorded, restartable
from tests.support.waiting import eventually, reaches

CASES = {}


def gives(expected):
    return lambda body: CASES.setdefault(body.__name__, (body, expected))


@gives([1, "ValueError('bad')", 3])
async def gather(step):
    one, bad, three = await asyncio.gather(step(1), step("bad"), step(3), return_exceptions=True)
    return [one, repr(bad), three]


@gives([2, 1])
async def create_task(step):
    async def later():
        await asyncio.sleep(0.001)
        return await step(2)

    first, second = asyncio.create_task(step(1)), asyncio.create_task(later(), name="later")
    return [await second, await first]


@gives(["bad", True])
async def task_group(step):
    try:
        async with asyncio.TaskGroup() as group:
            stuck = group.create_task(step("stuck"))
            group.create_task(step("bad"))
    except* ValueError as errors:
        message = str(errors.exceptions[0])
    return [message, stuck.cancelled()]


@gives([1])
async def wait(step):
    done, pending = await asyncio.wait([step("stuck"), step(1)], return_when="FIRST_COMPLETED")
    _, pending = await asyncio.wait(pending, timeout=0.001)
    pending.pop().cancel()
    return [task.result() for task in done]


@gives([0, 1, 2])
async def as_completed(step):
    return sorted([await each for each in asyncio.as_completed([step(n) for n in range(3)])])


@gives([1, "late"])
async def wait_for(step):
    first = await asyncio.wait_for(step(1), DAY)
    try:
        await asyncio.wait_for(step("stuck"), 0.001)
    except TimeoutError:
        return [first, "late"]


@gives([True, False])
async def timeout(step):
    async with asyncio.timeout(DAY) as outer:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as inner:
                inner.reschedule(asyncio.get_running_loop().time() + 0.001)
                await step("stuck")
    return [inner.expired(), outer.expired()]


@gives(1)
async def shield(step):
    inner = step(1)
    asyncio.shield(inner).cancel()
    return await inner


@gives([0, 0, 1, 1])
async def lock(step):
    held, trace = asyncio.Lock(), []

    async def section(n):
        async with held:
            trace.extend([await step(n), await step(n)])

    await asyncio.gather(section(0), section(1))
    return trace


@gives([0, 1, 2])
async def queue(step):
    items, seen = asyncio.Queue(1), []

    async def consume():
        while True:
            seen.append(await step(await items.get()))
            items.task_done()

    consumer = asyncio.create_task(consume())
    for n in range(3):
        await items.put(n)
    await items.join()
    consumer.cancel()
    return seen


@gives(2)
async def semaphore(step):
    slots, inside, counts = asyncio.Semaphore(2), set(), []

    async def limited(n):
        async with slots:
            inside.add(n)
            counts.append(len(inside))
            inside.remove(await step(n))

    await asyncio.gather(*map(limited, range(5)))
    return max(counts)


@gives([0, 1, "closed"])
async def async_generators(step):
    seen = []

    async def pages():
        for n in range(5):
            yield await step(n)

    @asynccontextmanager
    async def session():
        try:
            yield
        finally:
            seen.append(await step("closed"))

    async with session():
        async for page in pages():
            seen.append(page)
            if page == 1:
                break
    return seen


@pytest.mark.parametrize("case", CASES)
async def test_stock_asyncio_gives_its_usual_result_live_and_on_replay(sqlite_url, case):
    (body, expected), calls, results, gate = CASES[case], [], [], asyncio.Event()

    @activity
    async def step(value):
        calls.append(value)
        if value == "bad":
            raise ValueError(value)
        if value in ("stuck", "gate"):
            await (gate if value == "gate" else asyncio.Event()).wait()
        return value

    @workflow
    async def main():
        results.append(await body(step))
        await step("gate")

    async with restartable(sqlite_url) as engine:
        run_id = await engine.client.start_workflow(main)
        await eventually(lambda: "gate" in calls)
        calls.clear()
        await engine.restart()
        gate.set()
        await engine.client.get_workflow_result(run_id)
    assert (results, calls) == ([expected, expected], ["gate"])


@pytest.mark.parametrize("style", ["wait", "as_completed", "wait_for"])
async def test_the_winner_of_a_race_still_wins_after_a_restart(engine, style):
    winners, gates = [], {name: asyncio.Event() for name in ("slow", "fast", "last")}

    @activity
    async def step(name):
        await gates[name].wait()
        return name

    @workflow
    async def race():
        slow, fast = step("slow"), step("fast")
        if style == "wait":
            (first,), _ = await asyncio.wait([slow, fast], return_when=asyncio.FIRST_COMPLETED)
        elif style == "as_completed":
            first = next(asyncio.as_completed([slow, fast]))
        else:
            try:
                first = await asyncio.wait_for(asyncio.shield(slow), 0.01)
            except TimeoutError:
                first = fast
        winners.append(await first)
        await slow
        await step("last")

    gates["fast"].set()
    run_id = await engine.client.start_workflow(race)
    await eventually(lambda: winners)
    gates["slow"].set()
    await recorded(engine.client, run_id, "activity_started", 3)
    await engine.restart()
    gates["last"].set()
    await engine.client.get_workflow_result(run_id)
    assert winners == ["fast", "fast"]


async def test_a_sleeping_run_leaves_memory_without_running_its_clean_up(client):
    instances, released = weakref.WeakSet(), []

    @activity
    async def release():
        released.append(1)

    @workflow
    class Holder:
        async def run(self, seconds: float):
            instances.add(self)
            try:
                await asyncio.sleep(seconds)
            finally:
                await release()

    run_id = await client.start_workflow(Holder, {"seconds": DAY})
    status = await reaches(client, run_id, "WAITING")
    await eventually(lambda: gc.collect() >= 0 and not instances)
    assert "sleep" in status.waiting_for and released == []
    await client.cancel_workflow(run_id)
    await reaches(client, run_id, "CANCELLED")
    assert released == [1]


async def test_a_timer_outlives_its_worker_and_fires_once_on_time(engine):
    released = []

    @activity
    async def release():
        released.append(1)

    @workflow
    async def main():
        try:
            await asyncio.sleep(0.3)
        finally:
            await release()

    run_id = await engine.client.start_workflow(main)
    await recorded(engine.client, run_id, "timer_started")
    await engine.restart()
    gc.collect()
    await engine.client.get_workflow_result(run_id)
    events = await engine.client.get_workflow_events(run_id)
    started, fired = (event for event in events if event.event_type.startswith("timer"))
    assert fired.timestamp >= started.event_data["due_at"] and released == [1]


async def test_a_step_that_is_never_awaited_still_runs_before_the_end(sqlite_client):
    sent = []

    @activity
    async def notify():
        sent.append(1)

    @workflow
    async def main():
        notify()

    await sqlite_client.run_workflow(main)
    assert sent == [1]
