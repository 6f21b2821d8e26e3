"""What a retry or a resume keeps of the work that ended beside a failure."""

import asyncio
from collections import Counter

import pytest

from perdure import RetryPolicy, WorkflowFailed, WorkflowSuspended, activity, workflow

ONE_RETRY = RetryPolicy(max_retries=1, initial_delay=0.001)


async def test_one_retry_repeats_all_the_steps_that_failed_together(client):
    runs = Counter()

    @activity
    async def fails_at_first(name: str) -> str:
        runs[name] += 1
        if runs[name] == 1:
            raise ConnectionError(name)
        return name

    @workflow(retry_policy=ONE_RETRY)
    async def all_three() -> list[str]:
        return await asyncio.gather(*map(fails_at_first, "abc"))

    assert await client.run_workflow(all_three) == ["a", "b", "c"]
    assert runs == {"a": 2, "b": 2, "c": 2}


async def test_a_success_beside_a_failure_outlasts_a_retry_that_fails_the_same_way(client):
    runs, is_mended = Counter(), False

    @activity
    async def charge(name: str) -> str:
        runs[name] += 1
        return name

    @workflow(retry_policy=ONE_RETRY)
    async def faulty() -> list[str]:
        first, second = charge("a"), charge("b")
        await first
        if not is_mended:
            raise ValueError("a bug")
        return [await first, await second]

    run_id = await client.start_workflow(faulty)
    with pytest.raises(WorkflowFailed):
        await client.get_workflow_result(run_id)
    is_mended = True
    await client.resume_workflow(run_id)

    assert await client.get_workflow_result(run_id) == ["a", "b"]
    assert runs == {"a": 1, "b": 1}


async def test_a_failed_step_is_still_redone_after_a_suspension_and_a_cancel(client):
    runs, asks_for = Counter(), "a"

    @activity
    async def fails_at_first(name: str) -> str:
        runs[name] += 1
        if runs[name] == 1:
            raise ConnectionError(name)
        return name

    @activity
    async def echo(name: str) -> str:
        return name

    @workflow
    async def changing() -> str:
        return await fails_at_first(await echo(asks_for))

    run_id = await client.start_workflow(changing)
    with pytest.raises(WorkflowFailed):
        await client.get_workflow_result(run_id)
    asks_for = "b"
    await client.resume_workflow(run_id)
    with pytest.raises(WorkflowSuspended):
        await client.get_workflow_result(run_id)
    await client.cancel_workflow(run_id)
    asks_for = "a"
    await client.resume_workflow(run_id)

    assert await client.get_workflow_result(run_id) == "a"
