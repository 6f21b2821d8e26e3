import asyncio
from dataclasses import dataclass

import pytest

from perdure import InvalidInput, RunConflict, RunNotFound, Status, Worker, activity, workflow
from tests.engine.helpers import DAY, event_types, recorded
from tests.support.waiting import eventually, reaches


def collector():
    @workflow
    async def collect(ctx, count: int) -> list:
        return [await ctx.wait_for_signal("n") for _ in range(count)]

    return collect


async def test_signals_before_the_first_claim_and_during_a_step_come_once_in_order(
    db_url, lone_client
):
    began, go = asyncio.Event(), asyncio.Event()

    @activity
    async def slow():
        began.set()
        await go.wait()

    @workflow
    async def flow(ctx):
        await slow()
        return [await ctx.wait_for_signal("n", int) for _ in range(4)]

    run = await lone_client.start_workflow(flow)
    await lone_client.signal_workflow(run, "n", 1)
    await lone_client.signal_workflow(run, "other", 0)
    await lone_client.signal_workflow(run, "n", 2)
    async with Worker(db_url):
        await began.wait()
        await lone_client.signal_workflow(run, "n", 3)
        go.set()
        await reaches(lone_client, run, Status.WAITING)
        await lone_client.signal_workflow(run, "n", 4)
        assert await lone_client.get_workflow_result(run) == [1, 2, 3, 4]


async def test_signals_that_race_with_runs_leaving_memory_are_not_lost(db_url, lone_client):
    collect = collector()

    async def feed():
        run = await lone_client.start_workflow(collect, {"count": 15})
        for n in range(15):
            await lone_client.signal_workflow(run, "n", n)
        return await lone_client.get_workflow_result(run)

    # With one slot, each run is parked as soon as it waits.
    async with Worker(db_url, max_concurrent_workflows=1):
        assert await asyncio.gather(*(feed() for _ in range(4))) == [list(range(15))] * 4


@pytest.mark.parametrize("in_time", [True, False])
async def test_after_downtime_a_signal_beats_its_timeout_only_if_it_came_first(engine, in_time):
    @workflow
    async def flow(ctx):
        try:
            return "in time", await ctx.wait_for_signal("n", timeout=1)
        except TimeoutError:
            return "late", await ctx.wait_for_signal("n")

    client = engine.client
    run = await client.start_workflow(flow)
    await recorded(client, run, "timer_started")
    await engine.worker.stop()
    if not in_time:
        await asyncio.sleep(1.05)
    await client.signal_workflow(run, "n", 7)
    if in_time:
        # The clock decides, so on a very slow machine the signal may rightly be late.
        stored = await client.start_workflow(flow, delay=DAY)
        sent_by = (await client.get_workflow_status(stored)).created_at
        (due,) = (e.event_data["due_at"] for e in await timers(client, run))
        await asyncio.sleep(1.05)
    await engine.worker.start()
    outcome, value = await client.get_workflow_result(run)
    assert value == 7
    assert outcome == ("in time" if in_time else "late") or (in_time and sent_by >= due)


async def timers(client, run):
    return [e for e in await client.get_workflow_events(run) if e.event_type == "timer_started"]


async def test_the_loser_of_a_race_leaves_no_timer_or_gate(client):
    @workflow
    async def flow(ctx):
        waits = [
            asyncio.create_task(ctx.wait_for_signal("approve", timeout=7 * DAY)),
            asyncio.create_task(ctx.wait_for_signal("reject", timeout=7 * DAY)),
            asyncio.create_task(ctx.wait_for_approval("boss", timeout=7 * DAY)),
        ]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    run = await client.start_workflow(flow)
    await eventually(client.list_approvals)
    await client.signal_workflow(run, "reject", "no")
    assert await client.get_workflow_result(run) == "no"
    types = await event_types(client, run)
    assert types.count("timer_started") == types.count("timer_cancelled") == 2
    assert await client.list_approvals() == []


async def test_a_waiter_that_gave_up_takes_no_signal(sqlite_client):
    @workflow
    async def flow(ctx):
        with pytest.raises(TimeoutError, match="no signal 'n' came within"):
            await ctx.wait_for_signal("n", timeout=0.01)
        await ctx.wait_for_signal("go")
        return await ctx.wait_for_signal("n", timeout=0)

    run = await sqlite_client.start_workflow(flow)
    await recorded(sqlite_client, run, "timer_fired")
    await sqlite_client.signal_workflow(run, "n", 1)
    await sqlite_client.signal_workflow(run, "go")
    assert await sqlite_client.get_workflow_result(run) == 1


async def test_a_dedup_id_has_one_effect_even_at_once_and_after_the_end(client):
    run, longest = await client.start_workflow(collector(), {"count": 3}), "é" * 200
    await asyncio.gather(*(client.signal_workflow(run, "n", 1, dedup_id=longest) for _ in "abc"))
    await client.signal_workflow(run, "n", 2, dedup_id="a")
    await client.signal_workflow(run, "n", 3, dedup_id="A")
    assert await client.get_workflow_result(run) == [1, 2, 3]
    await client.signal_workflow(run, "n", 3, dedup_id="A")


async def test_signal_or_start_makes_one_run_for_many_senders(client):
    collect = collector()
    await asyncio.gather(
        *(
            client.signal_or_start_workflow(collect, "one", "n", n, input_data={"count": 8})
            for n in range(8)
        )
    )
    assert sorted(await client.get_workflow_result("one")) == list(range(8))


async def test_big_integers_keep_their_digits_also_on_replay(engine):
    client, numbers = engine.client, [2**53 + 1, 2**70, -(2**70)]

    @workflow
    async def flow(ctx):
        got = [await ctx.wait_for_signal("n", int) for _ in numbers]
        return got, await ctx.wait_for_signal("more", list[int])

    run = await client.start_workflow(flow)
    for number in numbers:
        await client.signal_workflow(run, "n", number)
    await recorded(client, run, "signal_received", 3)
    await engine.restart()
    await client.signal_workflow(run, "more", numbers)
    assert await client.get_workflow_result(run) == (numbers, numbers)
    shown = [e.event_data.get("value") for e in await client.get_workflow_events(run)]
    assert str(2**70) in shown


async def test_a_signal_that_cannot_be_delivered_is_refused_with_the_reason(client):
    with pytest.raises(RunNotFound, match="nobody"):
        await client.signal_workflow("nobody", "n")
    run = await client.start_workflow(collector(), {"count": 1})
    with pytest.raises(InvalidInput, match="name"):
        await client.signal_workflow(run, "a\0b")
    with pytest.raises(InvalidInput):
        await client.signal_workflow(run, "n", object())
    await client.signal_workflow(run, "n", 1)
    assert await client.get_workflow_result(run) == [1]
    with pytest.raises(RunConflict, match="SUCCESS"):
        await client.signal_workflow(run, "n", 2)


@dataclass
class Colour:
    name: str

    def __post_init__(self):
        self.code = {"red": 1}[self.name]


async def test_a_signal_that_does_not_fit_is_recorded_as_rejected_and_harms_nothing(sqlite_client):
    @workflow
    async def flow(ctx):
        return (await ctx.wait_for_signal("paint", Colour)).code

    run = await sqlite_client.start_workflow(flow)
    for value in (5, {"name": "plaid"}, {"name": "red"}):
        await sqlite_client.signal_workflow(run, "paint", value)
    assert await sqlite_client.get_workflow_result(run) == 1
    events = await sqlite_client.get_workflow_events(run)
    first, second = (e.event_data["reason"] for e in events if e.event_type == "message_rejected")
    assert "got `int`" in first
    assert "plaid" in second


async def test_a_workflow_signals_another_once_despite_replay(engine):
    @workflow
    async def sender(ctx, to: str):
        ctx.signal_workflow(to, "n", "first")
        await ctx.wait_for_signal("go")
        ctx.signal_workflow(to, "n", "second")

    client = engine.client
    to = await client.start_workflow(collector(), {"count": 2})
    run = await client.start_workflow(sender, {"to": to})
    await recorded(client, to, "signal_received")
    await engine.restart()
    await client.signal_workflow(run, "go")
    assert await client.get_workflow_result(to) == ["first", "second"]
