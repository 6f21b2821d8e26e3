import asyncio

import pytest

from perdure import (
    BusinessError,
    Client,
    RetryPolicy,
    RunConflict,
    Worker,
    WorkflowCancelled,
    WorkflowFailed,
    activity,
    workflow,
)
from tests.support.waiting import eventually, reaches

ONE_RETRY = RetryPolicy(max_retries=1, initial_delay=0.001)


class OutOfStock(BusinessError):
    def __init__(self, sku):
        super().__init__("out_of_stock", f"none of {sku}", {"sku": sku, "left": 0})


async def test_a_business_error_keeps_class_and_details_across_children_and_workers(db_url):
    attempts = []

    @activity(queue="stock", retry_policy=ONE_RETRY)
    async def pick(sku: str) -> None:
        attempts.append(sku)
        raise OutOfStock(sku)

    @workflow(queue="stock", retry_policy=ONE_RETRY)
    async def middle(sku: str) -> None:
        await inner(sku)

    @workflow(queue="default")
    async def inner(sku: str) -> None:
        await pick(sku)

    @workflow(retry_policy=ONE_RETRY)
    async def outer() -> None:
        await middle("A1")

    workers = Worker(db_url, queues=["default"]), Worker(db_url, queues=["stock"])
    async with workers[0], workers[1], Client(db_url) as client:
        with pytest.raises(WorkflowFailed) as failure:
            await client.run_workflow(outer)

    error = failure.value.cause
    assert (type(error), error.name) == (OutOfStock, "out_of_stock")
    assert error.details == {"sku": "A1", "left": 0}
    assert attempts == ["A1"]


async def test_a_parent_that_waits_holds_no_slot(db_url):
    @workflow
    async def fibonacci(n: int) -> int:
        return n if n < 2 else sum(await asyncio.gather(fibonacci(n - 1), fibonacci(n - 2)))

    async with Worker(db_url, max_concurrent_workflows=1), Client(db_url) as client:
        assert await client.run_workflow(fibonacci, {"n": 4}, timeout=30) == 3


async def test_a_parent_of_more_children_than_slots_is_not_replayed_for_each_batch(sqlite_url):
    loads = []

    @workflow
    async def leaf(number: int) -> int:
        return number

    @workflow
    async def tree() -> int:
        loads.append(None)
        return sum(await asyncio.gather(*map(leaf, range(600))))

    async with Client(sqlite_url) as client, Worker(sqlite_url, max_concurrent_workflows=10):
        assert await client.run_workflow(tree) == sum(range(600))
    assert len(loads) < 5  # a machine that stalls can make it leave memory


async def test_no_descendant_escapes_a_cancel_while_grandchildren_start(client):
    @workflow
    async def tree(depth: int) -> None:
        await (asyncio.gather(tree(depth - 1), tree(depth - 1)) if depth else asyncio.sleep(3600))

    async def cancel_after(seconds):
        run_id = await client.start_workflow(tree, {"depth": 3})
        await asyncio.sleep(seconds)
        assert await client.cancel_workflow(run_id)

    await asyncio.gather(*(cancel_after(n * 0.003) for n in range(6)))

    async def all_are_cancelled():
        return {run.status for run in await client.list_workflows()} == {"CANCELLED"}

    await eventually(all_are_cancelled)


async def test_children_that_finish_beside_a_cancel_and_signals_run_their_steps_once(db_url, world):
    @workflow(queue="children")
    async def child(name: str) -> None:
        await world.do(name)

    @workflow
    async def parent(ctx) -> None:
        await asyncio.gather(*(child(f"{ctx.run_id} {n}") for n in range(8)))
        await asyncio.sleep(3600)

    async def pester(client):
        run_id = await client.start_workflow(parent)
        await eventually(lambda: any(name.startswith(run_id) for name in world.done))
        signals = [client.signal_workflow(run_id, "noise") for _ in range(8)]
        answers = await asyncio.gather(
            client.cancel_workflow(run_id), *signals, return_exceptions=True
        )
        assert answers[0] is True
        assert {type(answer) for answer in answers[1:]} <= {type(None), RunConflict}
        await reaches(client, run_id, "CANCELLED")

    async def all_have_ended():
        return {run.status for run in await client.list_workflows()} <= {"SUCCESS", "CANCELLED"}

    # Another spelling of the URL gives each its own connections, whose transactions compete.
    scheme, rest = db_url.split("://")
    driver = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "asyncmy"}[scheme]
    async with (
        Worker(db_url, queues=["default"]),
        Worker(f"{scheme}+{driver}://{rest}", queues=["children"]),
        Client(db_url) as client,
    ):
        await asyncio.gather(*(pester(client) for _ in range(4)))
        await eventually(all_have_ended)

    assert len(world.done) == len(set(world.done))


async def test_a_detached_child_outlives_a_cancel_that_ends_an_attached_one(client):
    @workflow
    async def waiter(ctx) -> int:
        return await ctx.wait_for_signal("go", int)

    @workflow
    async def parent(ctx) -> None:
        ctx.start_child(waiter, {"kind": "detached"}, detached=True)
        await waiter(kind="attached")

    run_id = await client.start_workflow(parent)
    await reaches(client, run_id, "WAITING")
    detached, attached = (s.child_run_id for s in (await client.get_workflow_status(run_id)).steps)
    await client.cancel_workflow(run_id)
    with pytest.raises(WorkflowCancelled):
        await client.get_workflow_result(attached)
    await client.signal_workflow(detached, "go", 7)

    assert await client.get_workflow_result(detached) == 7


@pytest.mark.parametrize("in_saga", [False, True])
async def test_a_resumed_parent_goes_on_with_the_child_that_failed(client, world, in_saga):
    @workflow
    async def child(ctx) -> str:
        await world.do("charge")
        await world.do("ship")
        return ctx.run_id

    @workflow
    async def parent(ctx) -> bool:
        async with ctx.saga() as saga:
            if in_saga:
                saga.on_failure(world.do, "release")
            handle = await ctx.start_child(child)
            return await handle == handle.run_id

    world.broken = {"ship"}
    run_id = await client.start_workflow(parent)
    await reaches(client, run_id, "FAILED")
    world.broken = set()
    await client.resume_workflow(run_id)

    assert await client.get_workflow_result(run_id) is True
    assert world.done == ["charge", *["release"] * in_saga, "ship"]


async def test_a_child_that_is_run_again_gets_its_signals_again(client):
    @workflow
    async def echo(ctx) -> str:
        return f"{await ctx.wait_for_signal('word', str)} {ctx.run_id}"

    @workflow
    async def parent(ctx) -> str:
        child = await ctx.start_child(echo)
        child.signal("word", "hello")
        assert await child == f"hello {child.run_id}"
        return child.run_id

    run_id = await client.start_workflow(parent)
    first = await client.get_workflow_result(run_id)
    await client.resume_workflow(run_id, "echo")

    assert await client.get_workflow_result(run_id, timeout=30) != first


async def test_a_child_by_name_gets_the_version_and_queue_that_its_worker_registered(db_url):
    @workflow(version=2, queue="far")
    async def elsewhere(x: int) -> int:
        return x + 1

    @workflow
    async def parent(ctx) -> int:
        return await (await ctx.start_child("elsewhere", {"x": 1}))

    far = Worker(db_url, queues=["far"]).register([elsewhere])
    async with far, Worker(db_url).register([parent]), Client(db_url) as client:
        assert await client.run_workflow(parent, timeout=30) == 2


async def test_a_child_that_is_cancelled_at_once_has_the_same_id_on_replay(sqlite_client, world):
    @workflow
    async def errand() -> None: ...

    @workflow(retry_policy=ONE_RETRY)
    async def parent(ctx) -> None:
        child = ctx.start_child(errand)
        child.cancel()
        await world.do("note", child.run_id)
        await world.do("ship")

    world.broken = {"ship"}
    with pytest.raises(WorkflowFailed):
        await sqlite_client.run_workflow(parent)
    assert world.tried == ["note", "ship", "ship"]
