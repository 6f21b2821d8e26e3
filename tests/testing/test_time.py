import asyncio
import socket
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from perdure import (
    InvalidInput,
    Limits,
    RetryPolicy,
    Status,
    WorkflowCancelled,
    WorkflowFailed,
    activity,
    current_activity,
    remote_activity,
    schedule,
    update,
    workflow,
)
from perdure.testing import Environment, Stuck

DAY = timedelta(days=1)
NEW_YEAR = datetime(2031, 1, 1, tzinfo=UTC)


@workflow
async def kit_nap(ctx, seconds: float) -> datetime:
    await asyncio.sleep(seconds)
    return ctx.now()


@workflow
async def kit_listen(ctx, days: int | None = None) -> str:
    try:
        return await ctx.wait_for_signal("word", str, timeout=days and days * DAY)
    except TimeoutError:
        return "silence"


@pytest.mark.parametrize("seconds", [0.000_001, 0.3, 5, 30 * 86_400, 500 * 365 * 86_400])
def test_a_timer_takes_exactly_its_time(env, seconds):
    for _ in range(2):
        due = env.now + timedelta(seconds=seconds)
        assert env.run_workflow(kit_nap, {"seconds": seconds}) == due == env.now


def test_advance_fires_what_is_due_and_nothing_later():
    with Environment(now=NEW_YEAR) as env:
        run = env.start_workflow(kit_nap, {"seconds": 86_400})
        env.advance(DAY - timedelta(microseconds=1))
        assert env.get_workflow_status(run).status is Status.WAITING
        env.advance(0.000_001)
        assert env.get_workflow_status(run).finished_at == NEW_YEAR + DAY == env.now


def test_runs_started_at_one_instant_all_begin_at_once_and_in_order(env):
    runs = [env.start_workflow(kit_listen, run_id=name) for name in "cab"]
    listed = env.list_workflows(Status.WAITING)
    assert [run.run_id for run in listed] == runs[::-1]


@pytest.mark.parametrize(("days", "heard"), [(6, "hello"), (None, "silence")])
def test_a_signal_arrives_at_the_chosen_moment(env, days, heard):
    began, run = env.now, env.start_workflow(kit_listen, {"days": 7})
    if days:
        env.advance(days * DAY)
        env.signal_workflow(run, "word", "hello")
    assert env.get_workflow_result(run) == heard
    assert env.now - began == (days or 7) * DAY


def test_run_until_stops_at_an_approval_that_opens_later(env):
    @workflow
    async def review(ctx):
        await asyncio.sleep(86_400)
        return (await ctx.wait_for_approval("boss", timeout=DAY)).by

    began, run = env.now, env.start_workflow(review)
    (approval,) = env.run_until(env.list_approvals)
    assert approval.requested_at == env.now == began + DAY
    env.approve_workflow(run, by="ada")
    assert env.get_workflow_result(run) == "ada"


def test_retry_waits_and_timeouts_of_steps_and_runs_are_skipped(env):
    hourly = RetryPolicy(2, 3600, 3600, jitter=False)

    async def tokens():
        await asyncio.sleep(10**6)
        yield

    @activity(retry_policy=hourly, timeout=600)
    async def hang():
        if current_activity().attempt % 2:
            await asyncio.Event().wait()
        async for _ in tokens():
            pass

    @workflow(retry_policy=hourly)
    async def stubborn():
        await hang()

    began = env.now
    with pytest.raises(WorkflowFailed, match="timed out after 10m"):
        env.run_workflow(stubborn)
    assert env.now - began == timedelta(seconds=9 * 600 + 8 * 3600)


def test_delayed_starts_children_and_rate_limits_go_by_the_clock(env):
    @activity(limits=Limits(rate=1, per=3600))
    async def scarce() -> datetime:
        return env.now

    @workflow
    async def parent():
        return [await kit_nap(86_400), await scarce(), await scarce()]

    woke = env.now + 3 * DAY
    assert env.run_workflow(parent, delay=2 * DAY) == [woke, woke, woke + timedelta(hours=1)]


def test_a_callers_timeout_is_virtual(env):
    @workflow
    class Slow:
        async def run(self):
            await asyncio.sleep(10**7)

        @update
        async def ask(self):
            await asyncio.sleep(10**6)

    began, run = env.now, env.start_workflow(Slow)
    with pytest.raises(TimeoutError):
        env.get_workflow_result(run, timeout=DAY)
    with pytest.raises(TimeoutError):
        env.update_workflow(run, "ask", timeout=DAY)
    assert env.now - began == 2 * DAY
    assert env.update_workflow(run, "ask") is None


def test_a_declared_schedule_fires_every_tick_once_it_is_enabled():
    ticks = []

    @schedule(cron="0 9 * * *")
    @activity
    async def report():
        ticks.append(current_activity().scheduled_for)

    with Environment(now=NEW_YEAR) as env:
        env.advance(2 * DAY)
        env.enable_schedules(report)
        env.advance(5 * DAY)
        with pytest.raises(InvalidInput, match="'kit_nap' declares no schedule"):
            env.enable_schedules(kit_nap)
    assert ticks == [NEW_YEAR + timedelta(days=day, hours=9) for day in range(2, 7)]


def test_time_does_not_skip_past_a_thread_or_a_socket(env):
    @activity(timeout=100)
    def in_thread():
        time.sleep(0.03)

    @activity(timeout=100)
    async def over_socket():
        await asyncio.to_thread(time.sleep, 0.03)
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        threading.Timer(0.03, theirs.close).start()
        await reader.read()
        writer.close()

    @workflow
    async def real_work():
        await asyncio.wait_for(asyncio.gather(in_thread(), over_socket()), 50)

    began = env.now
    env.run_workflow(real_work)
    assert env.now == began


@pytest.mark.parametrize("source", ["executor", "socket"])
def test_a_timeout_on_a_future_does_not_skip_past_the_work_behind_it(env, source):
    @activity
    async def timed():
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        with ours, theirs:
            if source == "executor":
                future = loop.run_in_executor(None, time.sleep, 0.03)
            else:
                future = loop.create_future()
                loop.add_reader(ours, lambda: (loop.remove_reader(ours), future.set_result(None)))
                threading.Timer(0.03, theirs.close).start()
            await asyncio.wait_for(future, 100)

    began = env.now
    env.run_workflow(timed)
    assert env.now == began


def test_a_thread_that_ends_just_as_the_loop_stops_still_gets_its_retry(env):
    contexts, may_end, loop = [], threading.Event(), env._loop

    @activity(timeout=0.02, retry_policy=RetryPolicy(50, initial_delay=0))
    def slow():
        contexts.append(current_activity())
        may_end.wait(30)

    def end_the_thread_and_stop():
        if loop._sockets.was_idle and contexts and contexts[0].cancelled and not may_end.is_set():
            may_end.set()
            while not loop._ready:
                time.sleep(0.001)
        loop.stop()

    loop._sockets.stop = end_the_thread_and_stop
    env.run_workflow(slow)
    assert len(contexts) >= 2


def test_a_thread_that_really_outlasts_its_timeout_times_out(env):
    @activity(timeout=0.02)
    def endless():
        while not current_activity().cancelled:
            time.sleep(0.005)

    with pytest.raises(WorkflowFailed, match="timed out"):
        env.run_workflow(endless)


def test_a_run_that_is_cancelled_before_its_start_ends_the_wait_at_once(env):
    began, run = env.now, env.start_workflow(kit_listen, delay=DAY)
    env.cancel_workflow(run)
    with pytest.raises(WorkflowCancelled):
        env.get_workflow_result(run)
    assert env.now == began


def test_a_wait_that_cannot_end_fails_with_the_reason_and_the_test_can_go_on(env):
    @workflow
    async def parent():
        return await kit_listen()

    run = env.start_workflow(parent)
    with pytest.raises(Stuck, match=r"kit_listen \(run .*\) is WAITING, .* signal 'word'"):
        env.get_workflow_result(run)
    env.signal_workflow(env.list_workflows(name="kit_listen")[0].run_id, "word", "hi")
    assert env.get_workflow_result(run) == "hi"
    with pytest.raises(Stuck, match="No run is unfinished"):
        env.run_until(env.list_approvals)


@pytest.mark.filterwarnings("ignore::perdure.NoWorkerWarning")
def test_a_step_that_nobody_serves_is_named_and_can_be_supplied(env):
    @workflow
    async def needy():
        return await remote_activity("gpu_embed")("text")

    run = env.start_workflow(needy)
    with pytest.raises(Stuck, match=r"(?s)no live worker serves the activity 'gpu_embed'.*replace"):
        env.get_workflow_result(run)
    env.replace("gpu_embed", lambda text: len(text))
    assert env.get_workflow_result(run) == 4


def test_a_schedule_does_not_hide_that_a_run_is_stuck(env):
    env.schedule_workflow(kit_nap, "0 * * * *", {"seconds": 0})
    with pytest.raises(Stuck, match=r"(?s)nothing is left but schedules.*signal 'word'"):
        env.run_workflow(kit_listen)


def test_endless_work_runs_out_of_patience():
    @activity
    async def never():
        await asyncio.Future()

    @workflow
    async def forever():
        while True:
            await asyncio.sleep(60)

    @activity
    async def restless():
        while True:
            await asyncio.sleep(0)

    @workflow
    async def ever_new(ctx):
        ctx.continue_as_new()

    with Environment(patience=1) as env, pytest.raises(Stuck, match="never is still running"):
        env.run_workflow(never)
    for target in forever, restless, ever_new:
        with Environment(patience=0.2) as env, pytest.raises(Stuck, match="still going on"):
            env.run_workflow(target)
