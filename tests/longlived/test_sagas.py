import asyncio

import pytest

from perdure import Client, RetryPolicy, Worker, WorkflowSuspended, workflow
from tests.support.waiting import eventually, reaches

NO_RETRY = RetryPolicy(max_retries=0)


def order(world, undo=None, **options):
    undo = undo or world.do.options(retry_policy=NO_RETRY)

    @workflow(**options)
    async def order(ctx, waits: bool = False) -> None:
        await world.do("check")
        async with ctx.saga() as saga:
            await world.do("reserve")
            saga.on_failure(undo, "release")
            await world.do("charge")
            saga.on_failure(undo, "refund")
            if waits:
                await ctx.wait_for_signal("go")
            await world.do("ship")

    return order


UNDONE = ["check", "reserve", "charge", "refund", "release"]
AGAIN = ["reserve", "charge", "ship"]


async def test_a_failure_is_undone_in_reverse_and_a_resume_does_the_saga_again(client, world):
    world.broken = {"ship"}
    run_id = await client.start_workflow(order(world))
    await reaches(client, run_id, "FAILED")
    assert world.done == UNDONE
    world.broken = set()
    await client.resume_workflow(run_id)
    await client.get_workflow_result(run_id)

    assert world.done == UNDONE + AGAIN


async def test_a_cancel_is_undone_and_a_resume_does_the_saga_again(client, world):
    run_id = await client.start_workflow(order(world), {"waits": True})
    await reaches(client, run_id, "WAITING")
    await client.cancel_workflow(run_id)
    await reaches(client, run_id, "CANCELLED")
    assert world.done == UNDONE
    await client.resume_workflow(run_id)
    await client.signal_workflow(run_id, "go")
    await client.get_workflow_result(run_id)

    assert world.done == UNDONE + AGAIN


@pytest.mark.parametrize("kind", ["activity", "remote activity", "workflow"])
async def test_a_failed_undo_is_shown_and_a_resume_tries_it_alone(db_url, world, kind):
    @workflow
    async def undo_in_child(name: str) -> None:
        await world.do(name)

    remote = world.do.options(retry_policy=NO_RETRY, queue="far")
    undo = {"activity": None, "remote activity": remote, "workflow": undo_in_child}[kind]
    definition = order(world, undo)
    near, far = Worker(db_url, queues=["default"]), Worker(db_url, queues=["far"])
    near.register([definition, undo_in_child], [world.do])
    world.broken = {"ship", "refund"}
    async with near, far, Client(db_url) as client:
        run_id = await client.start_workflow(definition)
        with pytest.raises(WorkflowSuspended, match=r"not be undone.*ConnectionError: refund"):
            await client.get_workflow_result(run_id)
        assert world.done[3:] == ["release"]
        world.broken = set()
        await client.resume_workflow(run_id)
        failed = await reaches(client, run_id, "FAILED")

    assert failed.error == "ConnectionError: ship"
    assert world.done[3:] == ["release", "refund"]


async def test_a_charge_whose_refund_failed_is_not_made_again(sqlite_client, world):
    client, world.broken = sqlite_client, {"refund"}
    run_id = await client.start_workflow(order(world), {"waits": True})
    await reaches(client, run_id, "WAITING")
    await client.cancel_workflow(run_id)
    await reaches(client, run_id, "SUSPENDED")
    await client.resume_workflow(run_id, from_step=1)
    with pytest.raises(WorkflowSuspended, match="only partly undone"):
        await client.get_workflow_result(run_id)
    await client.cancel_workflow(run_id)
    world.broken = set()
    await client.resume_workflow(run_id)
    await reaches(client, run_id, "CANCELLED")

    assert world.done == ["check", "reserve", "charge", "release", "refund"]


async def test_a_resume_with_mended_code_does_the_undone_saga_again(sqlite_client, world):
    is_mended = False

    @workflow
    async def faulty(ctx) -> None:
        async with ctx.saga() as saga:
            await world.do("charge")
            saga.on_failure(world.do, "refund")
            if not is_mended:
                raise ValueError("a bug")
            await world.do("ship")

    run_id = await sqlite_client.start_workflow(faulty)
    await reaches(sqlite_client, run_id, "FAILED")
    is_mended = True
    await sqlite_client.resume_workflow(run_id)
    await sqlite_client.get_workflow_result(run_id)

    assert world.done == ["charge", "refund", "charge", "ship"]


async def test_of_two_sagas_side_by_side_only_the_undone_one_is_done_again(sqlite_client, world):
    async def book(ctx, what):
        async with ctx.saga() as saga:
            await world.do(f"book {what}", str(ctx.uuid()))
            saga.on_failure(world.do, f"drop {what}")
            await world.do(f"pay {what}", str(ctx.uuid()))

    @workflow
    async def trip(ctx, note: str) -> None:
        outcomes = await asyncio.gather(book(ctx, "car"), book(ctx, "bed"), return_exceptions=True)
        for error in filter(None, outcomes):
            raise error

    world.broken = {"pay car"}
    run_id = await sqlite_client.start_workflow(trip, {"note": ""})
    await reaches(sqlite_client, run_id, "FAILED")
    world.broken, world.done = set(), []
    fork_id = await sqlite_client.fork_workflow(run_id, input_data={"note": "again"})
    await sqlite_client.get_workflow_result(fork_id)

    assert world.done == ["book car", "pay car"]


async def test_a_cancel_does_not_interrupt_an_undo(sqlite_client, world):
    @workflow
    async def slow_undo(ctx, name: str) -> None:
        await ctx.wait_for_signal("go")
        await world.do(name)

    @workflow
    async def failing(ctx) -> None:
        async with ctx.saga() as saga:
            saga.on_failure(slow_undo, "refund")
            raise ValueError("no")

    client = sqlite_client
    run_id = await client.start_workflow(failing)
    (undo,) = await eventually(lambda: client.list_workflows(parent_run_id=run_id))
    await client.cancel_workflow(run_id)
    await client.signal_workflow(undo.run_id, "go")
    await reaches(client, run_id, "CANCELLED")

    assert world.done == ["refund"]
