import pytest

from perdure import InvalidInput, workflow


async def found(client, **search):
    return [run.run_id for run in await client.list_workflows(search=search)]


async def test_a_run_is_found_by_its_input_before_any_worker_has_seen_it(lone_client):
    @workflow(searchable=["who", "n"])
    async def flow(who: str, n: int = 7): ...

    names = ["ann", "Ann", "ann ", "a%", "o'ß\0\n", "x" * 500, "x" * 501, ""]
    runs = [await lone_client.start_workflow(flow, {"who": who}) for who in names]
    for who, run in zip(names, runs, strict=True):
        assert await found(lone_client, who=who, n="7") == [run]
    assert await found(lone_client, who="ann", n=8) == []
    assert await found(lone_client, n=7) == runs[::-1]
    page = await lone_client.list_workflows(search={"n": 7}, limit=2, before=runs[3])
    assert [run.run_id for run in page] == [runs[2], runs[1]]


async def test_the_latest_value_counts_and_none_removes_it(client):
    @workflow(searchable=["order"])
    async def flow(ctx, order: int):
        ctx.set_searchable(stage="new", owner="ann")
        await ctx.wait_for_signal("go")
        ctx.set_searchable(stage="paid", owner=None)

    run = await client.start_workflow(flow, {"order": 2**70})
    await client.signal_workflow(run, "go")
    await client.get_workflow_result(run)
    assert await found(client, stage="paid", order=2**70) == [run]
    assert await found(client, stage="new") == await found(client, owner="ann") == []
    shown = (await client.get_workflow_status(run)).searchable
    assert shown == {"order": str(2**70), "stage": "paid"}


def test_a_searchable_name_must_be_an_input():
    async def flow(order_id: str): ...

    with pytest.raises(InvalidInput, match="Did you mean 'order_id'"):
        workflow(searchable=["orderid"])(flow)
