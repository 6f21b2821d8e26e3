import asyncio

import pytest

from perdure import (
    Client,
    OutcomeUnknown,
    RetryPolicy,
    Worker,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from tests.support.waiting import eventually

RETRIES = RetryPolicy(max_retries=2, initial_delay=0.001)


@pytest.mark.parametrize("where", ["here", "on another worker", "in a child"])
async def test_only_a_person_can_have_an_unknown_outcome_tried_again(db_url, where):
    keys = []

    @activity(at_most_once=True, retry_policy=RETRIES, queue="far" if "another" in where else None)
    async def wire() -> str:
        keys.append(current_activity().idempotency_key)
        await asyncio.sleep(3600 if len(keys) == 1 else 0)
        return "sent"

    def far_and_near():
        workers = (
            Worker(db_url, queues=["far"], drain_timeout=0),
            Worker(db_url, queues=["default"], drain_timeout=0),
        )
        workers[1].register([pay, child], [wire])
        return workers

    @workflow
    async def child() -> str:
        return await wire()

    @workflow(retry_policy=RETRIES)
    async def pay() -> str:
        try:
            return await (child() if where == "in a child" else wire())
        except OutcomeUnknown as unknown:
            raise ConnectionError(unknown.idempotency_key) from unknown

    async with Client(db_url) as client:
        far, near = far_and_near()
        async with far, near:
            run_id = await client.start_workflow(pay)
            await eventually(lambda: keys)
        far, near = far_and_near()
        async with far, near:
            with pytest.raises(WorkflowFailed) as failure:
                await client.get_workflow_result(run_id)
            assert keys == [str(failure.value.cause)]
            await client.resume_workflow(run_id)
            assert await client.get_workflow_result(run_id) == "sent"

    assert keys == [keys[0]] * 2


async def test_a_timeout_is_an_unknown_outcome_but_a_plain_failure_is_retried(sqlite_client):
    attempts = []

    @activity(at_most_once=True, retry_policy=RETRIES, timeout=0.2)
    async def wire() -> None:
        attempts.append(current_activity().attempt)
        if len(attempts) == 1:
            raise ConnectionRefusedError
        await asyncio.sleep(3600)

    with pytest.raises(WorkflowFailed) as failure:
        await sqlite_client.run_workflow(wire)

    assert type(failure.value.cause) is OutcomeUnknown
    assert attempts == [1, 2]
