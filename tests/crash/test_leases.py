"""A worker that is alive keeps its runs, however slow they are."""

import asyncio

import pytest

from perdure import Client, Worker, activity, workflow
from perdure.store.sql.store import SqlStore
from tests.support.waiting import eventually, reaches

pytestmark = pytest.mark.filterwarnings("ignore::perdure.NoWorkerWarning")

# Long enough that a worker on a busy machine is not rightly given up for dead.
LEASE = 2


async def test_a_step_keeps_its_lease_for_ten_leases_and_a_blocked_loop_for_three(fleet):
    await fleet.serving(fleet.worker(lease=LEASE), fleet.worker(lease=LEASE))
    run_id = await fleet.start("blocker", seconds=3 * LEASE)
    await fleet.began("neighbour", "blocker")
    await asyncio.sleep(10 * LEASE)
    fleet.release("neighbour")

    assert await fleet.result(run_id) == ["NEIGHBOUR", "BLOCKER"]
    assert fleet.counts() == {"neighbour": 1, "blocker": 1}


async def test_two_failed_renewals_are_logged_and_the_run_goes_on(db_url, monkeypatch, caplog):
    monkeypatch.setenv("PERDURE_LEASE_SECONDS", "4")
    renew, tries, runs = SqlStore.heartbeat, [], []

    async def fails_twice(store, worker_id):
        if worker_id == holder.worker_id:
            tries.append(worker_id)
            if len(tries) <= 2:
                raise OSError("the cable is loose")
        return await renew(store, worker_id)

    @activity
    async def outlast_the_fault() -> int:
        runs.append(1)
        await eventually(lambda: len(tries) > 6)  # which takes more than a lease
        return len(runs)

    holder = Worker(db_url)
    monkeypatch.setattr(SqlStore, "heartbeat", fails_twice)
    async with holder, Client(db_url) as client:
        run_id = await client.start_workflow(outlast_the_fault)
        async with Worker(db_url):
            assert await client.get_workflow_result(run_id, timeout=60) == 1
    assert "cannot renew its lease: OSError('the cable is loose')" in caplog.text


async def test_a_timer_of_a_hundred_leases_fires_once_and_holds_no_slot(db_url, monkeypatch):
    # For the worker alone: the setting also limits how long a connection's transaction may idle.
    with monkeypatch.context() as patch:
        patch.setenv("PERDURE_LEASE_SECONDS", "0.015")
        worker = Worker(db_url, max_concurrent_workflows=1)
    effects = []

    @activity
    async def note(what: str) -> None:
        effects.append(what)

    @workflow
    async def nap(seconds: float) -> None:
        await note(f"before {seconds:g}")
        await asyncio.sleep(seconds)
        await note(f"after {seconds:g}")

    async with Client(db_url) as client:
        async with worker:
            long_nap = await client.start_workflow(nap, {"seconds": 3600})
            await reaches(client, long_nap, "WAITING")
            await client.run_workflow(nap, {"seconds": 1.5}, timeout=60)
        # A run that a stopping worker held would be pending now.
        assert (await client.get_workflow_status(long_nap)).status == "WAITING"
    assert effects == ["before 3600", "before 1.5", "after 1.5"]
