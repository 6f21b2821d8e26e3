"""Signals that come as a run is about to end."""

import asyncio
from contextlib import suppress

from perdure import RunConflict, SyncClient, Worker, activity, signal, workflow
from tests.engine.helpers import recorded


async def test_a_signal_that_the_worker_has_not_read_yet_comes_before_the_end(db_url, lone_client):
    done = []

    @activity
    def work(run_id: str, item: int) -> None:
        done.append(item)
        if item < 5:
            # Another connection, of which the worker learns only when it polls.
            with SyncClient(db_url) as other:
                other.signal_workflow(run_id, "add", item + 1)

    @workflow
    class Drain:
        def __init__(self):
            self.items = [1]

        @signal
        def add(self, item: int) -> None:
            self.items.append(item)

        async def run(self, ctx) -> None:
            while self.items:
                await work(ctx.run_id, self.items.pop(0))

    async with Worker(db_url, poll_interval=60):
        await lone_client.run_workflow(Drain)
    assert done == [1, 2, 3, 4, 5]


async def test_a_stream_of_ignored_signals_does_not_keep_a_run_from_ending(client):
    flooded = asyncio.Event()

    @activity
    async def last() -> str:
        await flooded.wait()
        return "done"

    @workflow
    async def deaf() -> str:
        return await last()

    async def flood():
        try:
            for sent in range(10**9):
                await client.signal_workflow(run, "noise")
                if sent == 10:
                    flooded.set()
        except RunConflict:
            return

    run = await client.start_workflow(deaf)
    await asyncio.gather(*(flood() for _ in range(4)))
    assert await client.get_workflow_result(run) == "done"


async def test_a_late_signal_does_not_undo_the_timeout_that_ends_a_run(engine):
    @workflow
    async def auction(ctx) -> str:
        try:
            return await ctx.wait_for_signal("bid", timeout=1)
        except TimeoutError:
            return "unsold"

    client = engine.client
    run = await client.start_workflow(auction)
    await recorded(client, run, "timer_started")
    await engine.worker.stop()
    await asyncio.sleep(1.05)
    try:
        await client.signal_workflow(run, "bid", "late")
    except RunConflict:  # a slow machine let the timer fire before the worker stopped
        return
    await engine.worker.start()
    assert await client.get_workflow_result(run) == "unsold"


async def test_a_late_signal_does_not_undo_a_timeout_beside_an_approval_that_expired(engine):
    @workflow
    async def auction(ctx) -> list[str]:
        waits = ctx.wait_for_approval("reserve", timeout=1), ctx.wait_for_signal("bid", timeout=1)
        ends = await asyncio.gather(*waits, return_exceptions=True)
        return [type(end).__name__ for end in ends]

    client = engine.client
    run = await client.start_workflow(auction)
    await recorded(client, run, "timer_started")
    await engine.worker.stop()
    await asyncio.sleep(1.05)
    with suppress(RunConflict):  # a slow machine let the timers fire before the worker stopped
        await client.signal_workflow(run, "bid", "late")
    await engine.worker.start()
    assert (await client.get_workflow_result(run))[1] == "TimeoutError"
