import asyncio
import time

import pytest

from perdure import RetryPolicy, Worker, WorkflowCancelled, activity, current_activity, workflow
from tests.engine.helpers import DAY, event_types, failure_of, recorded
from tests.support.waiting import eventually, reaches

TOMORROW = RetryPolicy(initial_delay=DAY, max_delay=DAY)


async def cancel(client, run_id):
    assert await client.cancel_workflow(run_id) is True
    with pytest.raises(WorkflowCancelled):
        await client.get_workflow_result(run_id)


@pytest.mark.parametrize("delay", [0, DAY])
async def test_a_run_that_has_not_started_is_cancelled_without_a_worker(lone_client, delay):
    @workflow
    async def main():
        pass

    run_id = await lone_client.start_workflow(main, delay=delay)
    await cancel(lone_client, run_id)
    assert "workflow_started" not in await event_types(lone_client, run_id)
    assert await lone_client.cancel_workflow(run_id) is True


async def test_cancel_stops_async_steps_flags_threads_and_runs_clean_up(client):
    trace = []

    @activity
    async def on_loop():
        trace.append("running")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            trace.append("stopped")
            raise

    @activity
    def in_thread():
        trace.append("running")
        while not current_activity().cancelled:
            time.sleep(0.005)
        trace.append("flagged")

    @activity
    async def undo():
        trace.append("undone")

    @workflow
    async def main():
        try:
            await asyncio.gather(on_loop(), in_thread())
        except asyncio.CancelledError:
            await asyncio.sleep(0.001)
            await undo()
            raise

    run_id = await client.start_workflow(main)
    await eventually(lambda: len(trace) == 2)
    await cancel(client, run_id)
    await eventually(lambda: len(trace) == 5)
    assert sorted(trace[2:]) == ["flagged", "stopped", "undone"]
    steps = (await client.get_workflow_status(run_id)).steps
    assert [step.status for step in steps] == ["CANCELLED", "CANCELLED", "SUCCESS"]


@pytest.mark.parametrize("wait", ["timer", "step retry", "workflow retry", "forever"])
async def test_a_waiting_run_is_cancelled_without_waiting(client, wait):
    @activity(retry_policy=TOMORROW if wait == "step retry" else None)
    async def broken():
        raise OSError

    @workflow(retry_policy=TOMORROW)
    async def main():
        if wait == "timer":
            await asyncio.sleep(DAY)
        await (asyncio.Event().wait() if wait == "forever" else broken())

    run_id = await client.start_workflow(main)
    await reaches(client, run_id, "WAITING")
    await cancel(client, run_id)


async def test_a_cancel_shows_as_requested_until_a_worker_delivers_it_once(engine):
    client, trace, gate = engine.client, [], asyncio.Event()

    @activity
    async def undo():
        trace.append("undoing")
        await gate.wait()
        trace.append("undone")

    @workflow
    async def stubborn():
        try:
            await asyncio.sleep(DAY)
        except asyncio.CancelledError:
            await undo()
        return "ignored it"

    run_id = await client.start_workflow(stubborn)
    await reaches(client, run_id, "WAITING")
    await engine.worker.stop()
    await client.cancel_workflow(run_id)
    status = await client.get_workflow_status(run_id)
    assert status.cancel_requested and status.status != "CANCELLED"
    await engine.worker.start()
    await eventually(lambda: trace)
    await client.cancel_workflow(run_id)
    await engine.restart()
    gate.set()
    await reaches(client, run_id, "CANCELLED")
    assert trace == ["undoing", "undoing", "undone"]


async def test_a_suspended_run_can_be_cancelled(engine):
    seconds = DAY

    @workflow
    async def main():
        await asyncio.gather(asyncio.sleep(seconds), hold())

    @activity
    async def hold():
        await asyncio.Event().wait()

    run_id = await engine.client.start_workflow(main)
    await recorded(engine.client, run_id, "timer_started")
    seconds += 1
    await engine.restart()
    await reaches(engine.client, run_id, "SUSPENDED")
    await cancel(engine.client, run_id)


async def test_cancel_leaves_a_finished_run_as_it_is(client):
    @workflow
    async def divide(by: int):
        return 6 // by

    await client.run_workflow(divide, {"by": 2}, run_id="good")
    await failure_of(client.run_workflow(divide, {"by": 0}, run_id="bad"))
    for run_id, status in ("good", "SUCCESS"), ("bad", "FAILED"):
        assert await client.cancel_workflow(run_id) is False
        assert (await client.get_workflow_status(run_id)).status == status


async def test_a_cancel_that_races_the_end_agrees_with_the_final_state(lone_client, db_url):
    @activity
    async def step(n):
        return n

    @workflow
    async def main():
        return [await step(n) for n in range(2)]

    async def race(turns):
        run_id = await lone_client.start_workflow(main)
        for _ in range(turns):
            await lone_client.list_workflows(limit=1)
        accepted = await lone_client.cancel_workflow(run_id)
        await asyncio.gather(lone_client.get_workflow_result(run_id), return_exceptions=True)
        events = await event_types(lone_client, run_id)
        endings = [e for e in events if e in ("workflow_cancelled", "workflow_completed")]
        assert endings == ["workflow_cancelled" if accepted else "workflow_completed"]

    async with Worker(db_url):
        for turns in range(12):
            await race(turns)
