"""A message from a waiting run's own process is stored with the turn that it causes."""

import asyncio
import random

import pytest

from perdure import Client, StoreError, SyncClient, Worker, activity, signal, update, workflow
from perdure.store.link import Link
from perdure.store.url import parse_url
from tests.engine.helpers import recorded
from tests.support.waiting import reaches


@pytest.fixture
def direct_url(new_database):
    """Never behind a server, where no message takes the short cut."""
    return new_database("sqlite")


@pytest.fixture
def notebook():
    @workflow
    class Notebook:
        def __init__(self):
            self.lines = []

        @signal
        def write(self, line: int) -> None:
            self.lines.append(line)

        @update
        def count(self) -> int:
            return len(self.lines)

        async def run(self, ctx) -> list[int]:
            await ctx.wait_for_signal("close")
            return self.lines

    return Notebook


async def test_it_overtakes_none_that_came_from_elsewhere(db_url, notebook):
    chance = random.Random(1)
    async with Client(db_url) as client, Worker(db_url, poll_interval=60):
        run = await client.start_workflow(notebook)
        with SyncClient(db_url) as elsewhere:
            for line in range(40):
                if chance.random() < 0.5:
                    await asyncio.to_thread(elsewhere.signal_workflow, run, "write", line)
                else:
                    await client.signal_workflow(run, "write", line)
        assert await client.update_workflow(run, "count") == 40
        await client.signal_workflow(run, "close")
        assert await client.get_workflow_result(run) == list(range(40))


@pytest.mark.parametrize("at_most_once", [False, True])
async def test_crossing_with_other_mail_cuts_off_no_running_step(db_url, at_most_once):
    began, may_end, calls = asyncio.Event(), asyncio.Event(), []

    @activity(at_most_once=at_most_once)
    async def charge() -> str:
        calls.append("charge")
        began.set()
        await may_end.wait()
        return "paid"

    @workflow
    async def order(ctx) -> list[str]:
        return [await charge(), *[await ctx.wait_for_signal("note") for _ in range(2)]]

    async with Client(db_url, auto_start_worker=True) as client:
        with SyncClient(db_url) as elsewhere:
            run = await client.start_workflow(order)
            await began.wait()
            elsewhere.signal_workflow(run, "note", "far")  # blocks, so the worker cannot read it
            await client.signal_workflow(run, "note", "near")
        await recorded(client, run, "signal_received", 2)
        may_end.set()
        assert await client.get_workflow_result(run) == ["paid", "far", "near"]
    assert calls == ["charge"]


async def test_several_at_once_keep_their_order_and_cause_no_replay(sqlite_client, notebook):
    client, loads = sqlite_client, []
    notebook.__init__ = lambda self: loads.append(setattr(self, "lines", []))
    run = await client.start_workflow(notebook)
    for first in range(0, 60, 3):
        lines = range(first, first + 3)
        await asyncio.gather(*(client.signal_workflow(run, "write", line) for line in lines))
    await client.signal_workflow(run, "close")
    assert await client.get_workflow_result(run) == list(range(60))
    assert len(loads) < 5  # a machine that stalls can make it leave memory


@pytest.mark.parametrize("is_stored", [False, True])
async def test_it_comes_once_when_its_turn_fails(direct_url, notebook, monkeypatch, is_stored):
    link, failed = await Link.open(parse_url(direct_url)), []
    commit = link.store.commit

    async def fails_once(writes):
        effects = getattr(writes[0], "effects", None)
        if failed or effects is None or effects.received is None:
            return await commit(writes)
        failed.append(await commit(writes) if is_stored else None)
        raise StoreError("no answer")

    monkeypatch.setattr(link.store, "commit", fails_once)
    async with Client(direct_url, auto_start_worker=True) as client:
        run, sent = await client.start_workflow(notebook), 0
        while not failed:
            await reaches(client, run, "WAITING")
            await client.signal_workflow(run, "write", sent)
            sent += 1
    await link.close()
    async with Client(direct_url, auto_start_worker=True) as client:
        if (await client.get_workflow_status(run)).status == "SUSPENDED":
            await client.resume_workflow(run)
        await client.signal_workflow(run, "close")
        assert await client.get_workflow_result(run) == list(range(sent))


async def test_none_is_lost_while_workers_come_and_go(db_url, notebook):
    async def send():
        for line in range(100):
            await lone.signal_workflow(run, "write", line)

    async with Client(db_url) as lone:
        run = await lone.start_workflow(notebook)
        sending = asyncio.create_task(send())
        while not sending.done():
            async with Worker(db_url):
                await asyncio.wait([sending], timeout=0.01)
        await sending
        async with Worker(db_url):
            await lone.signal_workflow(run, "close")
            assert await lone.get_workflow_result(run) == list(range(100))


async def test_its_sender_is_answered_when_the_client_closes_in_an_outage(
    direct_url, notebook, monkeypatch
):
    monkeypatch.setattr("perdure.store.link._CLOSE_SECONDS", 0)
    link, stalled = await Link.open(parse_url(direct_url)), asyncio.Event()

    async def never_answers(writes):
        stalled.set()
        await asyncio.Event().wait()

    async with Client(direct_url) as client, Worker(direct_url, drain_timeout=0):
        run = await client.start_workflow(notebook)
        await client.signal_workflow(run, "write", 0)
        await recorded(client, run, "signal_received")
        monkeypatch.setattr(link.store, "commit", never_answers)
        sending = asyncio.create_task(client.signal_workflow(run, "write", 1))
        await stalled.wait()
    await link.close()
    with pytest.raises(StoreError, match="closed"):
        await asyncio.wait_for(sending, 10)
