import asyncio
import threading

import pytest

from perdure import (
    Client,
    InvalidInput,
    RunNotFound,
    SyncClient,
    UnstorableValue,
    Worker,
    WorkflowFailed,
    activity,
    current_activity,
    remote_activity,
    workflow,
)
from tests.engine.helpers import at_once, failure_of

VOID = "(abandoned)"


async def rest_of(items):
    return [VOID if item.abandoned else item.value async for item in items]


@pytest.mark.parametrize("where", ["async", "def", "another worker", "workflow retry"])
async def test_a_retried_step_never_shows_its_tokens_twice(db_url, lone_client, where):
    seen, attempts = threading.Event(), []

    def talk():
        attempts.append(1)
        current_activity().emit(f"try {len(attempts)}")
        if len(attempts) == 2:
            current_activity().emit("end")

    def blocking():
        talk()
        if len(attempts) == 1:
            seen.wait(30)
            raise ConnectionError

    async def awaiting():
        talk()
        if len(attempts) == 1:
            await asyncio.to_thread(seen.wait, 30)
            raise ConnectionError

    whole = where == "workflow retry"
    declare = activity(name="model", retry_policy=None if whole else at_once())
    model = declare(blocking if where == "def" else awaiting)
    is_remote = where == "another worker"

    @workflow(retry_policy=at_once() if whole else None)
    async def flow(ctx):
        ctx.emit("before")
        await (remote_activity("model") if is_remote else model)()
        ctx.emit("after")

    first, second = Worker(db_url), Worker(db_url)
    first.register(workflows=[flow], activities=[] if is_remote else [model])
    second.register(activities=[model])
    async with first, second:
        run = await lone_client.start_workflow(flow)
        live = lone_client.stream_workflow(run)
        assert (await anext(live)).value == "before"
        token = await anext(live)
        assert token.value == "try 1"
        seen.set()
        assert await rest_of(live) == [VOID, "try 2", "end", "after"]
    assert await rest_of(lone_client.stream_workflow(run)) == ["before", "try 2", "end", "after"]
    back = [item async for item in lone_client.stream_workflow(run, token.cursor)]
    assert (back[0].abandoned, back[0].step_id) == (True, token.step_id)


async def test_a_step_that_is_taken_over_voids_what_it_had_emitted(engine):
    attempts = []

    @activity
    async def model():
        attempts.append(1)
        current_activity().emit(len(attempts))
        if len(attempts) == 1:
            await asyncio.Event().wait()

    @workflow
    async def flow(ctx):
        ctx.emit("once")
        await model()

    live = engine.client.stream_workflow(await engine.client.start_workflow(flow))
    assert [(await anext(live)).value for _ in range(2)] == ["once", 1]
    await engine.restart()
    assert await rest_of(live) == [VOID, 2]


async def test_a_step_whose_worker_is_killed_voids_what_it_had_emitted(sqlite_url, elsewhere):
    @workflow
    async def flow(ctx):
        await ctx.execute_activity("speak")

    async with Client(sqlite_url, auto_start_worker=True) as client:
        doomed = elsewhere(sqlite_url, "first")
        live = client.stream_workflow(await client.start_workflow(flow))
        assert (await anext(live)).value == "first begins"
        doomed.kill()
        elsewhere(sqlite_url, "second")
        assert await rest_of(live) == [VOID, "second begins", "ends"]


def test_a_long_stream_reads_from_any_cursor_and_stays_out_of_the_journal(db_url):
    @activity
    def count():
        for n in range(2500):
            current_activity().emit((n, 2**70))

    with SyncClient(db_url, auto_start_worker=True) as client:
        run = client.start_workflow(count)
        items = list(client.stream_workflow(run))
        assert [item.value for item in items] == [(n, 2**70) for n in range(2500)]
        assert list(client.stream_workflow(run, after=items[1999].cursor)) == items[2000:]
        assert list(client.stream_workflow(run, after=items[-1].cursor)) == []
        assert len(client.get_workflow_events(run)) < 10


async def test_values_that_look_empty_are_items_like_any_other(client):
    values = [None, "", b"", 0, []]

    @workflow
    async def flow(ctx):
        for value in values:
            ctx.emit(value)

    assert await rest_of(client.stream_workflow(await client.start_workflow(flow))) == values


async def test_bad_input_to_a_stream_is_refused(sqlite_client):
    @workflow
    async def flow(ctx):
        ctx.emit("x" * 2**20)

    assert isinstance(await failure_of(sqlite_client.run_workflow(flow)), UnstorableValue)
    with pytest.raises(RunNotFound):
        await rest_of(sqlite_client.stream_workflow("nobody"))
    with pytest.raises(InvalidInput, match="cursor"):
        await rest_of(sqlite_client.stream_workflow("nobody", after=-1))


async def test_resuming_from_a_step_on_another_worker_voids_its_items(sqlite_url):
    attempts = []

    @activity
    async def model():
        attempts.append(1)
        current_activity().emit(len(attempts))

    @workflow
    async def flow():
        await remote_activity("model")()

    first, second = Worker(sqlite_url), Worker(sqlite_url)
    first.register(workflows=[flow])
    second.register(activities=[model])
    async with Client(sqlite_url) as client, first, second:
        await client.run_workflow(flow, run_id="r")
        await client.resume_workflow("r", "model")
        await client.get_workflow_result("r")
        assert await rest_of(client.stream_workflow("r")) == [2]


@pytest.mark.parametrize("first_queue", [None, "cpu"])
async def test_a_step_that_moves_to_another_queue_voids_its_items(sqlite_url, first_queue):
    queue = first_queue

    @activity
    async def model():
        current_activity().emit(queue)
        if queue != "gpu":
            raise OSError("out of memory")

    @workflow
    async def flow():
        await model.options(queue=queue)()

    first = Worker(sqlite_url, queues=["default"])
    second = Worker(sqlite_url, queues=["cpu", "gpu"]).register(activities=[model])
    async with Client(sqlite_url) as client, first, second:
        with pytest.raises(WorkflowFailed):
            await client.run_workflow(flow, run_id="r")
        queue = "gpu"
        await client.resume_workflow("r")
        await client.get_workflow_result("r")
        assert await rest_of(client.stream_workflow("r")) == ["gpu"]
