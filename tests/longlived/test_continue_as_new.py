import asyncio

from perdure import Client, RetryPolicy, Worker, activity, current_activity, workflow
from tests.support.waiting import eventually, reaches


async def test_every_signal_is_seen_once_while_rolling_over_every_seven(client):
    @workflow
    async def collect(ctx, seen: list[int]) -> list[int]:
        for _ in range(7):
            seen.append(await ctx.wait_for_signal("n", int))
            ctx.emit(seen[-1])
            if len(seen) == 500:
                return seen
        return ctx.continue_as_new({"seen": seen})

    run_id, sent = await client.start_workflow(collect, {"seen": []}), list(range(1, 501))
    for number in sent:
        await client.signal_workflow(run_id, "n", number)

    assert await client.get_workflow_result(run_id) == sent
    assert [item.value async for item in client.stream_workflow(run_id, after=490)] == sent[490:]


async def test_no_key_id_or_child_repeats_in_a_later_generation(sqlite_client):
    @activity
    async def key() -> str:
        return current_activity().idempotency_key

    @workflow
    async def child(ctx) -> str:
        return ctx.run_id

    @workflow
    async def rolling(ctx, seen: list[str]) -> list[str]:
        seen += str(ctx.uuid()), await key(), await child()
        return seen if len(seen) == 9 else ctx.continue_as_new({"seen": seen})

    assert len(set(await sqlite_client.run_workflow(rolling, {"seen": []}))) == 9


async def test_a_run_that_only_ever_starts_anew_can_be_cancelled(client):
    @workflow
    async def spinning(ctx) -> None:
        ctx.continue_as_new()

    run_id = await client.start_workflow(spinning)
    assert await client.cancel_workflow(run_id)
    await reaches(client, run_id, "CANCELLED")


async def test_a_child_of_an_earlier_generation_ends_without_a_trace_in_this_one(sqlite_client):
    client = sqlite_client

    @workflow
    async def late(ctx) -> None:
        await ctx.wait_for_signal("go")

    @workflow
    async def rolling(ctx, is_first: bool) -> None:
        if is_first:
            ctx.start_child(late, detached=True)
            ctx.continue_as_new({"is_first": False})
        await ctx.wait_for_signal("go")

    run_id = await client.start_workflow(rolling, {"is_first": True})
    (child,) = await eventually(lambda: client.list_workflows(parent_run_id=run_id))
    for each in child.run_id, run_id:
        await client.signal_workflow(each, "go")
        await client.get_workflow_result(each)

    events = [e.event_type async for batch in client.watch_workflow(run_id) for e in batch]
    assert events[-2:] == ["signal_received", "workflow_completed"]


async def test_a_signal_behind_a_cancel_does_not_hide_it(sqlite_url, world):
    @workflow(retry_policy=RetryPolicy(max_retries=1, initial_delay=3600))
    async def failing() -> None:
        await world.do("first")
        raise ValueError("always")

    async with Client(sqlite_url) as client:
        async with Worker(sqlite_url):
            run_id = await client.start_workflow(failing)
            await reaches(client, run_id, "WAITING")
            await client.cancel_workflow(run_id)
            await reaches(client, run_id, "CANCELLED")
        await client.resume_workflow(run_id)
        await asyncio.gather(client.cancel_workflow(run_id), client.signal_workflow(run_id, "x"))
        async with Worker(sqlite_url):
            await reaches(client, run_id, "CANCELLED")


async def test_searchable_values_are_kept_and_declared_ones_follow_the_new_input(sqlite_client):
    @workflow(searchable=["page", "cursor"])
    async def pages(ctx, page: int, cursor: str | None = None) -> None:
        if page == 1:
            ctx.set_searchable(tenant="a")
        if page < 3:
            ctx.continue_as_new({"page": page + 1})

    client = sqlite_client
    await client.run_workflow(pages, {"page": 1, "cursor": "x"}, run_id="r")

    assert (await client.get_workflow_status("r")).searchable == {"page": "3", "tenant": "a"}
    assert len(await client.list_workflows(search={"tenant": "a", "page": 3})) == 1
    assert not await client.list_workflows(search={"cursor": "x"})
