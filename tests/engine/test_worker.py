import asyncio
import gc
import logging
import signal
import sqlite3
import sys
import threading
import time
from contextlib import closing
from contextvars import ContextVar

import pytest

from perdure import (
    Client,
    InvalidInput,
    PerdureError,
    Worker,
    WorkflowSuspended,
    activity,
    current_activity,
    workflow,
)
from perdure.worker import watchdog
from tests.engine.helpers import DAY, event_types
from tests.support.waiting import eventually, reaches


@pytest.mark.parametrize("cap", ["max_concurrent_activities", "max_concurrent_workflows"])
@pytest.mark.parametrize("kind", ["async", "def"])
async def test_a_cap_is_reached_and_never_passed(lone_client, db_url, cap, kind):
    running, counts, gate = set(), [], threading.Event()

    def work(n: int):
        running.add(n)
        counts.append(len(running))
        gate.wait(30)
        time.sleep(0.002)
        running.remove(n)

    async def async_work(n: int):
        await asyncio.to_thread(work, n)

    step = activity(work if kind == "def" else async_work)

    @workflow
    async def main(n: int):
        await step(n)

    async with Worker(db_url, **{cap: 2}):
        ids = [await lone_client.start_workflow(main, {"n": n}) for n in range(6)]
        await eventually(lambda: len(running) >= 2)
        gate.set()
        await asyncio.gather(*map(lone_client.get_workflow_result, ids))
    assert (max(counts), len(counts)) == (2, 6)


async def test_waiting_runs_hold_no_slot(lone_client, db_url):
    @workflow
    async def nap(seconds: float):
        await asyncio.sleep(seconds)
        return "awake"

    async with Worker(db_url, max_concurrent_workflows=1):
        for _ in range(3):
            await lone_client.start_workflow(nap, {"seconds": DAY})
        assert await lone_client.run_workflow(nap, {"seconds": 0}) == "awake"


async def test_a_backlog_is_served_by_priority_and_then_by_age(lone_client, db_url):
    order = []

    @activity
    async def note(name: str):
        order.append(name)

    for name, priority in ("first", 0), ("low", -1), ("second", 0), ("high", 5):
        await lone_client.start_workflow(note, {"name": name}, priority=priority)
    async with Worker(db_url, max_concurrent_workflows=1):
        await eventually(lambda: len(order) == 4)
    assert order == ["high", "first", "second", "low"]


async def test_a_drain_lets_running_steps_end_and_hands_the_rest_on(lone_client, db_url, caplog):
    caplog.set_level(logging.INFO, "perdure")
    calls, gate = [], asyncio.Event()

    @activity
    async def step(name):
        calls.append(name)
        await gate.wait()

    @workflow
    async def main():
        await step("first")
        await step("second")

    async with Worker(db_url, drain_timeout=60) as worker:
        run_id = await lone_client.start_workflow(main)
        await eventually(lambda: calls)
        stopping = asyncio.create_task(worker.stop())
        await eventually(lambda: "is stopping" in caplog.text)
        gate.set()
        await stopping
    assert calls == ["first"] and await lone_client.list_workers() == []
    async with Worker(db_url):
        await lone_client.get_workflow_result(run_id)
    assert calls == ["first", "second"]


async def test_a_shutdown_is_neither_a_cancel_nor_a_failure_nor_a_strike(engine):
    attempts, gate = [], asyncio.Event()

    @activity
    async def step():
        attempts.append((current_activity().attempt, current_activity().idempotency_key))
        await gate.wait()

    run_id = await engine.client.start_workflow(step)
    for count in range(1, 7):
        await eventually(lambda count=count: len(attempts) == count)
        await engine.restart()
    gate.set()
    await engine.client.get_workflow_result(run_id)
    assert attempts == attempts[:1] * 7
    assert not [e for e in await event_types(engine.client, run_id) if "cancel" in e or "fail" in e]


async def test_a_worker_serves_only_what_was_registered(lone_client, db_url):
    @workflow
    async def mine():
        return "served"

    @workflow
    async def theirs():
        pass

    async with Worker(db_url).register(workflows=[mine]):
        other = await lone_client.start_workflow(theirs)
        assert await lone_client.run_workflow(mine) == "served"
        assert (await lone_client.get_workflow_status(other)).status == "PENDING"


async def test_bad_runs_in_the_backlog_hold_up_no_others(sqlite_url, tmp_path):
    @workflow
    async def main():
        return "fine"

    async with Client(sqlite_url) as client:
        await client.start_workflow(main, run_id="damaged")
        await client.start_workflow("unheard_of", run_id="unknown", allow_unknown=True)
        ids = [await client.start_workflow(main) for _ in range(5)]
    with closing(sqlite3.connect(tmp_path / "perdure.db")) as database, database:
        database.execute("UPDATE perdure_journal SET body = x'7b7b0a' WHERE run_id = 'damaged'")
    async with Client(sqlite_url, auto_start_worker=True) as client:
        assert [await client.get_workflow_result(run_id) for run_id in ids] == ["fine"] * 5
        with pytest.raises(PerdureError, match="damaged"):
            await client.get_workflow_result("damaged")
        await reaches(client, "damaged", "SUSPENDED")
        with pytest.raises(TimeoutError, match="no live worker serves the workflow 'unheard_of'"):
            await client.get_workflow_result("unknown", timeout=0.01)


async def test_code_that_never_yields_is_suspended_and_can_be_resumed(sqlite_client, monkeypatch):
    endless = True

    @activity
    async def step():
        return "fine"

    @workflow
    async def spin():
        await step()
        while endless:
            pass
        return "mended"

    with monkeypatch.context() as patch, pytest.raises(WorkflowSuspended) as suspended:
        patch.setattr(watchdog, "PATIENCE_SECONDS", 1)
        await sqlite_client.run_workflow(spin, run_id="r")
    assert f"without awaiting, at {__file__}:" in str(suspended.value)
    assert await sqlite_client.run_workflow(step) == "fine"
    endless = False
    await sqlite_client.resume_workflow("r")
    assert await sqlite_client.get_workflow_result("r") == "mended"


async def test_an_embedded_worker_leaves_its_host_alone(sqlite_url):
    loop, request = asyncio.get_running_loop(), ContextVar("request", default=None)

    def host_state():
        return (
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
            (asyncio.get_running_loop(), loop.get_task_factory(), loop.get_exception_handler()),
            (sys.get_asyncgen_hooks(), list(logging.getLogger().handlers)),
        )

    @activity
    def step():
        return request.get()

    @workflow
    async def main():
        return request.get(), await step()

    before, tasks = host_state(), asyncio.all_tasks()
    request.set("the caller's")
    async with Client(sqlite_url, auto_start_worker=True) as client:
        assert await client.run_workflow(main) == (None, None)
        assert host_state() == before
    assert host_state() == before and asyncio.all_tasks() == tasks
    assert [type(h) for h in logging.getLogger("perdure").handlers] == [logging.NullHandler]


@pytest.mark.parametrize(
    ("option", "value"),
    [("queues", []), ("max_concurrent_activities", 0), ("poll_interval", 0), ("drain_timeout", -1)],
)
def test_a_bad_option_is_refused_by_name(sqlite_url, option, value):
    with pytest.raises(InvalidInput, match=option):
        Worker(sqlite_url, **{option: value})
