import asyncio
import sqlite3
import time
from collections import Counter
from contextlib import closing

import pytest

from perdure import (
    Client,
    InvalidInput,
    Limits,
    RetryPolicy,
    Worker,
    activity,
    current_activity,
    remote_activity,
    workflow,
)
from tests.support.waiting import eventually, reaches


class Meter:
    """Counts steps as they run. None ends before `opens_at` are running together."""

    def __init__(self, opens_at=1):
        self.now, self.most, self.order = Counter(), Counter(), []
        self.opens_at = opens_at

    async def measure(self, key):
        self.order.append(key)
        self.now.update([key, "all"])
        self.most |= self.now
        await eventually(lambda: self.most["all"] >= self.opens_at)
        await asyncio.sleep(0.005)
        self.now.subtract([key, "all"])


def metered(meter, *, of_step=None, **options):
    @activity(limits=of_step)
    async def step(key: str):
        await meter.measure(key)

    @workflow(**options)
    async def job(key: str):
        await step(key)

    return job


async def finish(client, runs):
    return [await client.get_workflow_result(run_id, timeout=30) for run_id in runs]


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("on", ["queue", "workflow", "activity"])
async def test_two_workers_reach_a_limit_and_never_exceed_it(db_url, on, keyed):
    meter, limits = Meter(opens_at=3), Limits(concurrency=3, per_key=2)
    job = metered(
        meter,
        limits=limits if on == "workflow" else None,
        of_step=limits if on == "activity" else None,
    )
    async with Client(db_url) as client:
        if on == "queue":
            await client.set_queue_limits("default", limits)
        async with Worker(db_url), Worker(db_url):
            starts = [
                client.start_workflow(job, {"key": k}, key=k if keyed else None)
                for k in "a" * 9 + "bbb"
            ]
            await finish(client, await asyncio.gather(*starts))
            assert list((await client.list_limits()).values()) == [limits]
    assert meter.most["all"] == 3
    assert not keyed or max(meter.most["a"], meter.most["b"]) == 2


async def test_a_workflow_keeps_its_slot_while_it_waits_and_frees_it_however_it_ends(client):
    @workflow(limits=Limits(concurrency=1))
    async def job(ctx):
        assert await ctx.wait_for_signal("go")

    runs = [await client.start_workflow(job) for _ in range(4)]
    for position, ending in enumerate(["SUCCESS", "FAILED", "CANCELLED"]):
        await reaches(client, runs[position], "WAITING")
        assert (await client.get_workflow_status(runs[position + 1])).status == "PENDING"
        if ending == "CANCELLED":
            await client.cancel_workflow(runs[position])
        else:
            await client.signal_workflow(runs[position], "go", ending == "SUCCESS")
        await reaches(client, runs[position], ending)
    await reaches(client, runs[-1], "WAITING")


@pytest.mark.parametrize("key", [None, "a"])
async def test_lifting_a_limit_lets_the_waiting_runs_in(client, key):
    meter = Meter(opens_at=3)
    job = metered(meter)
    await client.set_queue_limits("default", Limits(concurrency=1))
    runs = [await client.start_workflow(job, {"key": "a"}, key=key) for _ in range(3)]
    await eventually(lambda: meter.order)
    await client.set_queue_limits("default", None)
    await finish(client, runs)
    assert (meter.most["all"], await client.list_limits()) == (3, {})


@pytest.mark.parametrize("delay", [0, 0.001])
async def test_a_rate_holds_for_every_attempt(client, delay):
    starts = []

    @activity(limits=Limits(rate=4, per=0.2), retry_policy=RetryPolicy(2, initial_delay=delay))
    async def call(number: int):
        starts.append(time.time())
        assert current_activity().attempt == 3

    @workflow
    async def job():
        await asyncio.gather(*map(call, range(4)))

    await client.list_limits()
    began = time.time()
    await client.run_workflow(job, timeout=30)
    # A start can be late, but never early.
    assert len(starts) == 12
    assert all(at - began >= 0.195 * (nth // 4) for nth, at in enumerate(starts))


async def served(db_url, meter, starts):
    """The order in which one slot serves a backlog."""
    async with Client(db_url) as client:
        await client.set_queue_limits("default", Limits(concurrency=1))
        runs = [await client.start_workflow(job, {"key": k}, **more) for job, k, more in starts]
        async with Worker(db_url):
            await finish(client, runs)
    return "".join(meter.order)


async def test_a_free_slot_goes_to_the_highest_priority_and_then_the_oldest(db_url):
    job = metered(meter := Meter())
    ranks = {"e": -1, "c": 0, "a": 5, "d": 0, "b": 5}
    starts = [(job, name, {"priority": rank}) for name, rank in ranks.items()]
    assert await served(db_url, meter, starts) == "abcde"


async def test_keys_take_turns(db_url):
    job = metered(meter := Meter())
    order = await served(db_url, meter, [(job, k, {"key": k}) for k in "aaaaaabbcc"])
    assert [sorted(order[:3]), sorted(order[3:6])] == [list("abc")] * 2


@pytest.mark.parametrize("key", [None, "b"])
async def test_a_keys_backlog_does_not_hold_up_another_workflow_on_its_queue(db_url, key):
    meter = Meter()
    busy, other = metered(meter), metered(meter, name="other")
    starts = [(busy, "a", {"key": "a"})] * 8 + [(other, "b", {"key": key})] * 2
    assert (await served(db_url, meter, starts)).rindex("b") <= 5


async def test_20000_waiting_runs_of_one_key_do_not_delay_another(db_url):
    started = []

    @activity(limits=Limits(concurrency=2))
    async def job(key: str):
        started.append(key)

    async with Client(db_url) as client:
        await asyncio.gather(
            *(client.start_workflow(job, {"key": "a"}, key="a") for _ in range(20_000))
        )
        await client.start_workflow(job, {"key": "b"}, key="b")
        async with Worker(db_url):
            await eventually(lambda: "b" in started)
    assert started.index("b") < 4


async def test_a_worker_for_one_run_gets_it_from_behind_others(db_url):
    job = metered(meter := Meter(), limits=Limits(concurrency=1))
    async with Client(db_url) as client:
        runs = [await client.start_workflow(job, {"key": k}, key=k) for k in "abcdefgaa"]
        async with Worker(db_url).serve_only(runs[-1]):
            await finish(client, runs[-1:])
        assert meter.order == ["a"]
        async with Worker(db_url):
            await finish(client, runs)


async def test_a_step_that_has_outlived_two_workers_still_keeps_to_its_keys_limit(
    sqlite_url, tmp_path
):
    meter = Meter(opens_at=99)

    @activity(limits=Limits(per_key=1))
    async def step(key: str):
        await meter.measure(key)

    async with Client(sqlite_url, auto_start_worker=True) as client:
        runs = [await client.start_workflow(step, {"key": "a"}, key="a")]
        await eventually(lambda: meter.order)
        runs.append(await client.start_workflow(step, {"key": "a"}, key="a", delay=3600))
        with closing(sqlite3.connect(tmp_path / "perdure.db")) as database, database:
            sql = "UPDATE perdure_runs SET strikes = 2, ready = -lane, due_at = 1 WHERE id = ?"
            database.execute(sql, runs[1:])
        runs.append(await client.start_workflow(step, {"key": "b"}, key="b"))
        await eventually(lambda: "b" in meter.order)
        meter.opens_at = 1
        await finish(client, runs)
    assert meter.most["a"] == 1


async def test_children_need_no_second_slot_on_their_parents_queue(client):
    child = metered(meter := Meter())

    @workflow
    async def parent():
        await child("a")

    await client.set_queue_limits("default", Limits(concurrency=1))
    await finish(client, [await client.start_workflow(parent) for _ in range(3)])
    assert meter.most["all"] == 1


async def test_debounced_starts_make_one_run_of_the_last_input_for_each_key(db_url):
    @workflow(debounce=0.2)
    async def index(page: int):
        return page

    async with Client(db_url) as client:
        runs = await asyncio.gather(
            *(client.start_workflow(index, {"page": 0}, key=k) for k in "aaab")
        )
        assert await client.start_workflow(index, {"page": 7}, key="a") == runs[0]
        assert len(set(runs)) == len(await client.list_workflows()) == 2
        async with Worker(db_url):
            assert await finish(client, runs) == [7, 7, 7, 0]
            began = time.monotonic()
            assert await client.run_workflow(index, {"page": 8}, key="a") == 8
            assert time.monotonic() - began >= 0.195


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({}, "needs one of"),
        ({"concurrency": 0}, "concurrency"),
        ({"per_key": 1.5}, "per_key"),
        ({"rate": True}, "rate"),
        ({"rate": 1, "per": 0}, "per"),
    ],
)
def test_a_wrong_limit_is_refused_by_name(given, named):
    with pytest.raises(InvalidInput, match=named):
        Limits(**given)


async def test_a_child_or_step_that_names_its_parents_queue_needs_no_second_slot(client):
    @activity(queue="q")
    async def step():
        return 1

    @workflow(queue="q")
    async def child():
        return await step()

    @workflow(queue="q")
    async def parent():
        return await child() + await step()

    await client.set_queue_limits("q", Limits(concurrency=1))
    assert await client.run_workflow(parent, timeout=20) == 2


@pytest.mark.parametrize("queues", [None, ["other"]])
async def test_a_step_with_no_queue_is_not_held_to_the_default_queue(db_url, queues):
    @activity(limits=Limits(concurrency=5))
    async def step():
        return 1

    @workflow(queue="other")
    async def child():
        return await step()

    @workflow
    async def parent():
        return await child()

    async with Client(db_url) as client, Worker(db_url, queues=queues):
        await client.set_queue_limits("default", Limits(concurrency=1))
        assert await client.run_workflow(child if queues else parent, timeout=20) == 1


@pytest.mark.parametrize("queue", ["gpu", "default"])
async def test_a_call_by_name_keeps_the_limit_of_the_queue_that_its_activity_declares(
    db_url, queue
):
    meter = Meter(opens_at=2)

    @activity(queue=queue)
    async def render(key: str):
        await meter.measure(key)

    @workflow(queue="studio")
    async def film():
        await asyncio.gather(*map(remote_activity("render"), "abcdef"))

    async with Client(db_url) as client:
        await client.set_queue_limits(queue, Limits(concurrency=2))
        async with Worker(db_url).register([], [render]), Worker(db_url).register([film]):
            await client.run_workflow(film, timeout=30)
    assert meter.most["all"] == 2


@pytest.mark.parametrize("key", [None, "tenant"])
@pytest.mark.parametrize("own_queue", ["default", "gpu"])
async def test_a_queues_limit_holds_for_calls_by_name_that_were_waiting_before_it(
    db_url, key, own_queue
):
    # A caller on that queue has a slot already, which its steps share.
    most = 6 if own_queue == "gpu" else 1
    meter = Meter(opens_at=most)

    @activity(queue="gpu")
    async def render(key: str):
        await meter.measure(key)

    @workflow(queue=own_queue)
    async def film():
        await asyncio.gather(*map(remote_activity("render"), "abcdef"))

    async with Client(db_url) as client, Worker(db_url).register([film]):
        if own_queue == "gpu":
            await client.set_queue_limits("gpu", Limits(concurrency=1))
        run_id = await client.start_workflow(film, key=key)
        await reaches(client, run_id, "WAITING")
        await client.set_queue_limits("gpu", Limits(concurrency=1))
        async with Worker(db_url).register([], [render]):
            await client.get_workflow_result(run_id, 30)
    assert (meter.most["all"], len(meter.order)) == (most, 6)
