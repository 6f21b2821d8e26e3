import asyncio

import pytest

from perdure import (
    BusinessError,
    Client,
    InvalidInput,
    PerdureError,
    RunConflict,
    Status,
    SyncClient,
    activity,
    query,
    signal,
    update,
    workflow,
)
from tests.engine.helpers import event_types, recorded
from tests.support.waiting import reaches


@pytest.fixture
def charges():
    return []


@pytest.fixture
def cart(charges):
    @activity
    async def charge(cents: int) -> int:
        charges.append(cents)
        return cents

    @workflow
    class Cart:
        def __init__(self):
            self.items, self.closed = [], False

        @signal
        def add(self, cents: int):
            self.items.append(cents)

        @signal(name="close")
        def finish(self):
            self.closed = True

        @query
        def contents(self) -> tuple[int, ...]:
            return tuple(self.items)

        @query
        def meddle(self):
            self.items.clear()

        @update
        async def pay(self, tip: int = 0) -> int:
            if not self.items:
                raise BusinessError("Empty", "nothing to pay", {"tip": tip})
            return await charge(sum(self.items) + tip)

        async def run(self, ctx):
            await ctx.wait_until(lambda: self.closed)
            return self.items

    return Cart


async def test_a_query_answers_for_a_new_loaded_unloaded_and_finished_run(engine, cart):
    client = engine.client
    run = await client.start_workflow(cart)
    assert await client.query_workflow(run, "contents") == ()
    await client.signal_workflow(run, cart.add, 5)
    assert await client.query_workflow(run, cart.contents) == (5,)
    await client.query_workflow(run, "meddle")
    await engine.worker.stop()
    assert await client.query_workflow(run, "contents") == (5,)
    await engine.worker.start()
    await client.signal_workflow(run, "add", 6)
    await client.signal_workflow(run, "close")
    assert await client.get_workflow_result(run) == [5, 6]
    assert await client.query_workflow(run, "contents") == (5, 6)


async def test_an_update_answers_or_raises_and_a_repeat_gets_the_same_answer(engine, cart, charges):
    client = engine.client
    run = await client.start_workflow(cart)
    with pytest.raises(BusinessError) as refused:
        await client.update_workflow(run, "pay", 3)
    assert refused.value.details == {"tip": 3}
    await client.signal_workflow(run, "add", 5)
    assert await client.update_workflow(run, "pay", dedup_id="p") == 5
    await engine.restart()
    assert await client.update_workflow(run, "pay", 1) == 6
    await client.signal_workflow(run, "close")
    await client.get_workflow_result(run)
    assert await client.update_workflow(run, "pay", dedup_id="p") == 5
    with pytest.raises(RunConflict, match="finished"):
        await client.update_workflow(run, "pay")
    assert charges == [5, 6]


async def test_with_the_code_at_hand_a_bad_message_is_refused_and_not_stored(sqlite_client, cart):
    client = sqlite_client
    run = await client.start_workflow(cart)
    for call, name, value, reason in [
        (client.signal_workflow, "add", "five", "cents: Expected `int`"),
        (client.signal_workflow, "close", 1, "takes no value"),
        (client.update_workflow, "pey", None, "Did you mean 'pay'"),
        (client.query_workflow, "content", None, "Did you mean 'contents'"),
    ]:
        with pytest.raises(InvalidInput, match=reason):
            await call(run, name, value)
    await client.signal_workflow(run, "close")
    assert await client.get_workflow_result(run) == []
    assert (await event_types(client, run)).count("signal_received") == 1


def test_a_blocking_client_without_the_code_signals_queries_and_updates(db_url, elsewhere):
    with SyncClient(db_url) as client:
        elsewhere(db_url)
        run = client.start_workflow("Tally", allow_unknown=True)
        client.signal_workflow(run, "add", "five")
        client.signal_workflow(run, "add", 2**70)
        with pytest.raises(BusinessError, match="differs"):
            client.update_workflow(run, "close", 1)
        with pytest.raises(InvalidInput, match="Did you mean 'close'"):
            client.update_workflow(run, "clos", 1)
        client.signal_workflow(run, "add", 1)
        assert client.query_workflow(run, "times") == 2**70 + 1
        with pytest.raises(InvalidInput, match="Expected `int`"):
            client.query_workflow(run, "times", "x")
        assert client.update_workflow(run, "close", 2**70 + 1) == 2**70 + 1
        assert client.get_workflow_result(run) == 2**70 + 1
        assert client.query_workflow(run, "times", 0) == 0
        types = [event.event_type for event in client.get_workflow_events(run)]
        assert types.count("message_rejected") == 1
        assert [found.run_id for found in client.list_workflows()] == [run]


@pytest.mark.filterwarnings("ignore::perdure.NoWorkerWarning")
async def test_a_query_or_update_that_no_worker_answers_times_out_and_says_why(sqlite_url):
    async with Client(sqlite_url) as client:
        await client.start_workflow("Tally", run_id="mine", allow_unknown=True)
        with pytest.raises(TimeoutError, match=r"query 'times' of run mine .*worker"):
            await client.query_workflow("mine", "times", timeout=0.05)
        with pytest.raises(TimeoutError, match=r"update 'close' .*worker"):
            await client.update_workflow("mine", "close", timeout=0.05)


async def test_a_run_ends_after_handlers_in_a_step_but_not_those_that_only_wait(sqlite_client):
    go = asyncio.Event()

    @activity
    async def slow() -> str:
        await go.wait()
        return "done"

    @workflow
    class Flow:
        @update
        async def work(self):
            return await slow()

        @update
        async def linger(self):
            await asyncio.sleep(1000)

        async def run(self, ctx):
            await ctx.wait_for_signal("end")

    client = sqlite_client
    run = await client.start_workflow(Flow)
    work, linger = (asyncio.create_task(client.update_workflow(run, n)) for n in ("work", "linger"))
    await recorded(client, run, "update_received", 2)
    await client.signal_workflow(run, "end")
    await recorded(client, run, "signal_received")
    go.set()
    assert await work == "done"
    with pytest.raises(PerdureError, match="ended before"):
        await linger
    await reaches(client, run, Status.SUCCESS)


async def test_continuing_as_new_from_a_handler_is_an_error_and_not_silence(sqlite_client):
    @workflow
    class Flow:
        @update
        def roll(self):
            self.ctx.continue_as_new()

        async def run(self, ctx):
            self.ctx = ctx
            await ctx.wait_for_signal("end")

    run = await sqlite_client.start_workflow(Flow)
    with pytest.raises(PerdureError, match=r"from run\(\)"):
        await sqlite_client.update_workflow(run, "roll")


async def test_messages_that_come_while_a_run_rolls_over_reach_the_next_generation(sqlite_client):
    go = asyncio.Event()

    @activity
    async def slow():
        await go.wait()

    @workflow
    class Flow:
        def __init__(self):
            self.seen = []

        @signal
        async def work(self):
            await slow()

        @signal
        def add(self, n: int):
            self.seen.append(n)

        async def run(self, ctx, rolled: bool = False):
            if not rolled:
                await ctx.wait_for_signal("roll")
                ctx.continue_as_new({"rolled": True})
            await ctx.wait_until(lambda: self.seen)
            return self.seen

    run = await sqlite_client.start_workflow(Flow)
    for name, value in ("work", None), ("roll", None), ("add", 7):
        await sqlite_client.signal_workflow(run, name, value)
    await recorded(sqlite_client, run, "signal_received", 3)
    go.set()
    assert await sqlite_client.get_workflow_result(run) == [7]
