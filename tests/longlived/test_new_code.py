"""`patched`, `version=`, resuming from a step, and forks."""

import asyncio

import pytest

from perdure import Client, InvalidInput, Worker, workflow
from tests.support.waiting import eventually, reaches


async def test_a_patch_is_taken_only_by_runs_that_have_not_passed_it(db_url, world):
    def deploy(is_patched):
        @workflow(name="flow")
        async def flow(ctx) -> str:
            await ctx.wait_for_signal("first")
            way = await world.do("new" if is_patched and ctx.patched("change") else "old")
            await ctx.wait_for_signal("second")
            return way[:3]

        worker = Worker(db_url)
        worker.register([flow], [world.do])
        return worker

    async with Client(db_url) as client:
        async with deploy(is_patched=False):
            past, before = [await client.start_workflow("flow") for _ in range(2)]
            await client.signal_workflow(past, "first")
            await eventually(lambda: world.done)
        async with deploy(is_patched=True):
            await client.signal_workflow(before, "first")
            await eventually(lambda: "new" in world.done)
        async with deploy(is_patched=True):
            for run_id in past, before:
                await client.signal_workflow(run_id, "second")
            assert [await client.get_workflow_result(r) for r in (past, before)] == ["old", "new"]


async def test_a_run_stays_with_its_version_through_a_new_start_and_a_fork(db_url):
    def version(number):
        @workflow(name="flow", version=number)
        async def flow(ctx, is_first: bool = True) -> int:
            if is_first:
                await ctx.wait_for_signal("go")
                ctx.continue_as_new({"is_first": False})
            return number

        return flow

    async with Client(db_url) as client:
        old = await client.start_workflow(version(1))
        version(2)
        async with Worker(db_url):
            new = await client.start_workflow("flow")
            for run_id in old, new:
                await client.signal_workflow(run_id, "go")
            assert [await client.get_workflow_result(r) for r in (old, new)] == [1, 2]
            assert await client.get_workflow_result(await client.fork_workflow(old)) == 1


async def test_resuming_from_one_of_several_equal_steps_repeats_it_and_those_after(client, world):
    @workflow
    async def polls() -> list[str]:
        return [await world.do("poll") for _ in range(3)]

    run_id = await client.start_workflow(polls)
    await client.get_workflow_result(run_id)
    with pytest.raises(InvalidInput, match="several steps"):
        await client.resume_workflow(run_id, "do")
    await client.resume_workflow(run_id, 2)

    assert await client.get_workflow_result(run_id) == ["poll1", "poll4", "poll5"]


async def test_no_rewind_changes_the_ids_that_an_independent_branch_drew(sqlite_client, world):
    client = sqlite_client

    async def branch(ctx, name):
        await world.do(f"{name} first")
        await world.do(f"{name} second", drawn := str(ctx.uuid()))
        return drawn

    @workflow
    async def two(ctx) -> list[str]:
        return await asyncio.gather(branch(ctx, "a"), branch(ctx, "b"))

    async def again_from(name):
        steps = (await client.get_workflow_status(run_id)).steps
        world.done.clear()
        await client.resume_workflow(run_id, next(s.step_id for s in steps if name in s.arguments))
        return await client.get_workflow_result(run_id)

    run_id = await client.start_workflow(two)
    a1, b1 = await client.get_workflow_result(run_id)
    a2, b2 = await again_from("b second")
    assert world.done == ["b second"]
    a3, b3 = await again_from("a first")
    assert world.done == ["a first", "a second"]
    assert (a1, b2) == (a2, b3)
    assert len({a1, b1, b2, a3}) == 4


async def test_forks_with_edited_input_repeat_only_what_changes(client, world):
    @workflow
    async def send(to: str) -> str:
        return await world.do(to)

    @workflow(searchable=["to"])
    async def letter(ctx, to: str) -> list[str]:
        ctx.set_searchable(shouted=to.upper())
        return [await world.do("write", str(ctx.uuid())), await send(to), await world.do("file")]

    run_id = await client.start_workflow(letter, {"to": "ann"})
    await client.get_workflow_result(run_id)
    forks = []
    for _ in range(2):
        forks.append(await client.fork_workflow(run_id, "send", {"to": "bob"}))
        await client.get_workflow_result(forks[-1])

    assert world.done == ["write", "ann", "file", "bob", "file", "bob", "file"]
    assert await client.get_workflow_result(run_id) == ["write1", "ann2", "file3"]
    found = await client.list_workflows(search={"to": "bob", "shouted": "BOB"})
    assert {run.run_id for run in found} == set(forks)


async def test_a_fork_has_children_of_its_own_and_goes_on_with_them(client, world):
    @workflow
    async def child(ctx) -> None:
        await world.do("charge")
        await ctx.wait_for_signal("go")
        await world.do("ship")

    @workflow
    async def parent(ctx) -> None:
        handle = await ctx.start_child(child)
        await world.do("prepare")
        handle.signal("go")
        await handle

    world.broken = {"prepare"}
    run_id = await client.start_workflow(parent)
    await reaches(client, run_id, "FAILED")
    (original,) = await client.list_workflows(parent_run_id=run_id)
    await reaches(client, original.run_id, "CANCELLED")
    world.broken, world.done = {"ship"}, []
    fork_id = await client.fork_workflow(run_id)
    await reaches(client, fork_id, "FAILED")
    world.broken = set()
    await client.resume_workflow(fork_id)
    await client.get_workflow_result(fork_id)

    assert sorted(world.done) == ["charge", "prepare", "ship"]
    assert (await client.get_workflow_status(original.run_id)).status == "CANCELLED"


async def test_a_child_that_is_started_by_name_is_of_the_latest_version(sqlite_client):
    for number in 1, 2:

        @workflow(name="child", version=number)
        async def child(number: int = number) -> int:
            return number

    @workflow
    async def parent(ctx) -> int:
        return await ctx.start_child("child").result()

    assert await sqlite_client.run_workflow(parent, timeout=30) == 2
