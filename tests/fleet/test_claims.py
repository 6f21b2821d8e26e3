"""Which worker takes which work."""

import asyncio
import json
import threading
from collections import Counter

import pytest

from perdure import activity, workflow
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore::perdure.NoWorkerWarning")


async def test_a_worker_claims_only_what_it_has_registered_on_its_queues(fleet):
    @workflow
    async def mine() -> None: ...

    @workflow
    async def theirs() -> None: ...

    start = fleet.client.start_workflow
    others = [await start(theirs, queue="a"), await start(mine, queue="b"), await start(mine)]
    own = await start(mine, queue="a")
    await fleet.worker(mine, queues=["a"])
    await fleet.result(own)

    for run_id in others:
        status = await fleet.client.get_workflow_status(run_id)
        assert (status.status, status.started_at) == ("PENDING", None)
        assert "no live worker serves" in status.waiting_for
    await fleet.worker(mine, theirs)
    await asyncio.gather(*map(fleet.result, others))


@pytest.mark.parametrize("sort", ["async", "thread"])
async def test_an_activity_worker_claims_no_more_than_its_cap(fleet, sort):
    began, go = [], threading.Event()

    def in_thread(n: int) -> int:
        began.append(n)
        go.wait(30)
        return n

    async def on_loop(n: int) -> int:
        began.append(n)
        await eventually(go.is_set)
        return n

    work = activity(on_loop if sort == "async" else in_thread)

    @workflow
    async def job() -> list[int]:
        return await asyncio.gather(*map(work, range(8)))

    await fleet.worker(job)
    await fleet.worker(work, max_concurrent_activities=2)
    run_id = await fleet.client.start_workflow(job)
    await eventually(lambda: len(began) >= 2)
    children = [step.child_run_id for step in await fleet.steps(run_id)]
    statuses = [(await fleet.client.get_workflow_status(child)).status for child in children]
    go.set()

    assert Counter(statuses) == {"RUNNING": 2, "PENDING": 6}
    assert await fleet.result(run_id) == sorted(began) == list(range(8))


async def test_steps_on_another_worker_go_by_their_runs_priority(fleet):
    order = []

    @activity
    async def note(priority: int) -> None:
        order.append(priority)

    @workflow
    async def job(priority: int) -> None:
        await note(priority)

    await fleet.worker(job)
    start = fleet.client.start_workflow
    run_ids = [await start(job, {"priority": p}, priority=p) for p in (0, -5, 7, 3)]
    await asyncio.gather(*map(fleet.child_of, run_ids))
    await fleet.worker(note, max_concurrent_activities=1)
    await asyncio.gather(*map(fleet.result, run_ids))
    assert order == [7, 3, 0, -5]


async def test_urgent_work_is_not_left_to_a_peer_that_is_full(fleet):
    began = []

    @activity
    async def hold(priority: int) -> None:
        began.append(priority)
        await asyncio.Event().wait()

    await fleet.worker(hold, max_concurrent_activities=1)
    await fleet.client.start_workflow(hold, {"priority": 0})
    await eventually(lambda: began)
    for priority in [0] * 4 + [9] * 4:
        await fleet.client.start_workflow(hold, {"priority": priority}, priority=priority)
    await fleet.worker(hold, max_concurrent_activities=4)

    await eventually(lambda: len(began) == 5)
    assert began == [0, 9, 9, 9, 9]


async def test_work_spreads_across_three_workers_and_the_command_line_lists_them(fleet):
    workers = await asyncio.gather(*(fleet.process("held") for _ in range(3)))
    await fleet.worker(job := _fan_out())
    for worker in workers:
        fleet.release(worker)
    listing = fleet.processes.run(
        "-m", "perdure", "workers", "--json", env={"PERDURE_DATABASE_URL": fleet.url}
    )
    listed = {w["pid"]: w["activities"] for w in json.loads(listing.stdout) if not w["workflows"]}
    assert listed == {worker.pid: ["held"] for worker in workers}
    table = fleet.processes.run("-m", "perdure", "workers", env={"PERDURE_DATABASE_URL": fleet.url})
    assert table.stdout.count("held") == 3

    # A worker that is slow to look misses one burst, but not all of them.
    pids = set()

    async def each_had_some():
        pids.update(await fleet.run(job))
        return pids == set(listed)

    await eventually(each_had_some)
    keys = [key for _, key, *_ in fleet.effects()]
    assert len(keys) == len(set(keys))


def _fan_out():
    @workflow
    async def job(ctx) -> list[int]:
        return await asyncio.gather(*(ctx.execute_activity("held", f"n{n}") for n in range(60)))

    return job
