"""Frozen workers, lost notifications and deadlocks."""

import asyncio
import random
import signal
from collections import Counter

import pytest

from perdure import Client, activity, current_activity, workflow
from perdure.store.link import Link
from tests.engine.helpers import event_types
from tests.support.processes import freeze
from tests.support.servers import running_server
from tests.support.waiting import eventually, reaches

pytestmark = pytest.mark.filterwarnings("ignore::perdure.NoWorkerWarning")


async def thaw(fleet, frozen, old_ids):
    """Returns once it has found out, and serves under a new id."""
    frozen.send_signal(signal.SIGCONT)

    async def rejoined():
        return set(await fleet.ids_of(frozen)) - set(old_ids)

    await eventually(rejoined)


async def test_a_worker_that_was_frozen_past_its_lease_writes_nothing(fleet):
    echoed = []

    @activity
    async def echo(pid: int) -> None:
        echoed.append(pid)

    stale = await fleet.process("then", "held", lease=1)
    await fleet.worker(echo)
    actions = "result", "retry", "timer", "child"
    run_ids = [await fleet.client.start_workflow("then", {"action": a}) for a in actions]
    await eventually(lambda: len(fleet.effects()) >= len(actions))
    old_ids = await fleet.ids_of(stale)
    freeze(stale, fleet.url)
    heir = await fleet.process("then", "held")
    fleet.release(heir)
    assert await asyncio.gather(*map(fleet.result, run_ids)) == [heir.pid] * len(actions)
    trails = [await fleet.client.get_workflow_events(run_id) for run_id in run_ids]

    (fleet.processes.folder / f"stale-{stale.pid}").touch()
    fleet.release(stale)
    await thaw(fleet, stale, old_ids)

    assert [await fleet.client.get_workflow_events(run_id) for run_id in run_ids] == trails
    assert echoed == [heir.pid]
    assert not set(old_ids) & set(await fleet.ids_of(stale))


async def test_a_worker_that_was_frozen_past_its_lease_begins_no_step(fleet):
    stale = await fleet.process("fan", "held", lease=1, cap=1)
    run_id = await fleet.client.start_workflow("fan", {"labels": list("abcdef")})
    await eventually(fleet.effects)
    old_ids = await fleet.ids_of(stale)
    freeze(stale, fleet.url)
    heir = await fleet.process("fan", "held")
    fleet.release(heir)
    assert await fleet.result(run_id) == [heir.pid] * 6

    fleet.release(stale)
    await thaw(fleet, stale, old_ids)
    assert {label for label, *_ in fleet.effects(stale)} == {"a"}


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
async def test_a_worker_frozen_inside_a_transaction_loses_it_and_its_runs(
    new_database, fleet_on, kind
):
    fleet = await fleet_on(new_database(kind))
    stale = await fleet.process("then", "held", "freeze_in_transaction", lease=1)
    fleet.release(stale)
    (fleet.processes.folder / "freeze").touch()
    run_id = await fleet.client.start_workflow("then", {"action": "result"})
    await eventually((fleet.processes.folder / "frozen").exists)
    heir = await fleet.process("then", "held")
    fleet.release(heir)
    assert await fleet.result(run_id) == heir.pid

    trail = await fleet.client.get_workflow_events(run_id)
    stale.send_signal(signal.SIGCONT)
    heir.terminate()
    await asyncio.to_thread(heir.wait)
    assert await fleet.run("then", {"action": "result"}) == stale.pid
    assert await fleet.client.get_workflow_events(run_id) == trail
    assert [line[2] for line in fleet.effects(stale)].count(run_id) == 0


async def test_runs_finish_when_every_notification_is_lost(fleet, monkeypatch):
    monkeypatch.setattr(Link, "listen", lambda link: None)

    @activity
    async def double(n: int) -> int:
        return 2 * n

    @workflow
    async def job(n: int) -> int:
        return await double(await double(n))

    run_ids = [await fleet.client.start_workflow(job, {"n": n}) for n in range(10)]
    await fleet.worker(job)
    await fleet.worker(double)
    assert await asyncio.gather(*map(fleet.result, run_ids)) == [4 * n for n in range(10)]


async def test_notifications_come_back_after_postgresql_restarts(servers, fleet_on, monkeypatch):
    servers("postgresql")  # which skips the test where there is none
    woken, wake_workers = [], Link.wake_workers
    monkeypatch.setattr(Link, "wake_workers", lambda link: (woken.append(link), wake_workers(link)))

    @workflow
    async def job() -> None: ...

    with running_server("postgresql", durable=False) as server:
        url = server.new_database()
        # Another URL is another set of connections, as in another process.
        async with Client(url, auto_start_worker=True), Client(f"{url}?pool_size=2") as starter:

            async def a_start_is_heard():
                woken.clear()
                await starter.run_workflow(job, timeout=30)
                return any(link.workers for link in woken)

            await eventually(a_start_is_heard)
            await asyncio.to_thread(server.restart)
            await eventually(a_start_is_heard)


async def test_steps_that_finish_while_their_runs_are_cancelled_run_once(db_url, fleet_on):
    # Three sets of connections, so that their transactions meet.
    urls = [db_url if "sqlite" in db_url else f"{db_url}?pool_size={n}" for n in (3, 4, 5)]
    callers, doers, canceller = [await fleet_on(url) for url in urls]
    calls, gates, chance = Counter(), {}, random.Random(1)

    @activity
    async def work(n: int) -> int:
        run_id = current_activity().run_id
        calls[run_id, n] += 1
        await gates.setdefault(run_id, asyncio.Event()).wait()
        await asyncio.sleep(chance.random() / 50)
        return n

    @workflow
    async def job() -> list[int]:
        return await asyncio.gather(*map(work, range(5)))

    async def race(run_id):
        gates[run_id].set()
        await asyncio.sleep(chance.random() / 25)
        cancelled = await canceller.client.cancel_workflow(run_id)
        status = await reaches(canceller.client, run_id, "CANCELLED" if cancelled else "SUCCESS")
        assert "workflow_suspended" not in await event_types(canceller.client, run_id)
        for step in status.steps:
            await eventually(lambda step=step: has_ended(step.child_run_id))

    async def has_ended(run_id):
        status = (await canceller.client.get_workflow_status(run_id)).status
        return status in ("SUCCESS", "CANCELLED")

    await callers.worker(job)
    await doers.worker(work)
    run_ids = [await callers.client.start_workflow(job) for _ in range(20)]
    await eventually(lambda: len(calls) == 100)
    await asyncio.gather(*map(race, run_ids))
    assert set(calls.values()) == {1}
