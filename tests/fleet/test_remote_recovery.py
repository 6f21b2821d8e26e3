"""Steps on other workers through retries of the workflow, resumes, replays and crashes."""

import asyncio
from collections import Counter

import pytest

from perdure import WorkflowFailed, activity, current_activity, remote_activity, workflow
from tests.engine.helpers import DAY, at_once, recorded
from tests.support.waiting import eventually, reaches

pytestmark = pytest.mark.filterwarnings("ignore::perdure.NoWorkerWarning")


@pytest.mark.parametrize("way", ["retry", "resume"])
async def test_only_the_failed_step_runs_again_and_it_keeps_its_key(fleet, way):
    calls = []

    @activity
    async def work(label: str) -> str:
        calls.append((label, current_activity().attempt, current_activity().idempotency_key))
        if label == "b" and current_activity().attempt < 3:
            raise ConnectionError
        return label

    @workflow(retry_policy=at_once(2 if way == "retry" else 0))
    async def job() -> str:
        return await work("a") + await work("b") + await work("c")

    await fleet.worker(job)
    await fleet.worker(work)
    run_id = await fleet.client.start_workflow(job)
    for _ in range(2 if way == "resume" else 0):
        with pytest.raises(WorkflowFailed):
            await fleet.result(run_id)
        await fleet.client.resume_workflow(run_id)

    assert await fleet.result(run_id) == "abc"
    assert [call[:2] for call in calls] == [("a", 1), ("b", 1), ("b", 2), ("b", 3), ("c", 1)]
    assert len({key for *_, key in calls}) == 3
    assert [step.attempts for step in await fleet.steps(run_id)] == [1, 3, 1]


async def test_a_retry_brings_back_the_steps_that_the_failure_cancelled(fleet):
    calls = Counter()

    @activity
    async def work(label: str) -> str:
        calls[label] += 1
        if calls[label] == 1 and label == "slow":
            await asyncio.sleep(DAY)
        if calls[label] == 1 and label == "bad":
            await recorded(fleet.client, current_activity().run_id, "activity_completed")
            await eventually(lambda: calls["slow"])
            raise ConnectionError
        return label

    @workflow(retry_policy=at_once(1))
    async def job() -> list[str]:
        return await asyncio.gather(work("quick"), work("slow"), work("bad"))

    await fleet.worker(job)
    await fleet.worker(work)
    assert await fleet.run(job) == ["quick", "slow", "bad"]
    assert calls == {"quick": 1, "slow": 2, "bad": 2}


async def test_a_resume_from_a_step_that_succeeded_runs_it_with_a_new_key(fleet):
    @activity
    async def key() -> str:
        return current_activity().idempotency_key

    @workflow
    async def job() -> str:
        return await key()

    await fleet.worker(job)
    await fleet.worker(key)
    run_id = await fleet.client.start_workflow(job)
    first = await fleet.result(run_id)
    await fleet.client.resume_workflow(run_id, "key")
    assert await fleet.result(run_id) != first


@pytest.mark.parametrize("first_queue", ["gpu", "mistyped"])
async def test_a_cancelled_step_is_resumed_on_the_queue_that_the_code_now_names(fleet, first_queue):
    queue = first_queue

    @activity
    async def render() -> str:
        return "done"

    @workflow
    async def film() -> str:
        return await remote_activity("render", queue=queue)()

    await fleet.worker(film)
    run_id = await fleet.client.start_workflow(film)
    await fleet.child_of(run_id)
    await fleet.client.cancel_workflow(run_id)
    await reaches(fleet.client, run_id, "CANCELLED")

    queue = "gpu"
    await fleet.worker(render, queues=["gpu"])
    await fleet.client.resume_workflow(run_id)
    assert await fleet.result(run_id) == "done"


async def test_a_worker_that_has_the_code_replays_steps_that_ran_elsewhere(fleet):
    calls, go = [], asyncio.Event()

    @activity
    async def work(label: str, times: int = 1) -> str:
        calls.append(label)
        if label == "b":
            await go.wait()
        return label * times

    @workflow
    async def job(ctx) -> list[str]:
        return [await ctx.execute_activity("work", label) for label in "abc"]

    first = await fleet.worker(job)
    await fleet.worker(work)
    run_id = await fleet.client.start_workflow(job)
    await eventually(lambda: "b" in calls)
    await first.stop()
    await fleet.worker(job, work)
    go.set()

    assert await fleet.result(run_id) == calls == ["a", "b", "c"]
    assert [bool(step.child_run_id) for step in await fleet.steps(run_id)] == [True, True, False]


async def test_a_step_that_began_beside_its_workflow_keeps_its_key_elsewhere(fleet):
    keys = []

    @activity
    async def work() -> None:
        keys.append(current_activity().idempotency_key)
        await asyncio.sleep(DAY if len(keys) == 1 else 0)

    @workflow
    async def job() -> None:
        await work()

    first = await fleet.worker(job, work)
    run_id = await fleet.client.start_workflow(job)
    await eventually(lambda: keys)
    await first.stop()
    await fleet.worker(job)
    await fleet.worker(work)

    await fleet.result(run_id)
    assert keys == [keys[0]] * 2


async def test_a_step_that_moves_to_another_worker_goes_on_counting_its_attempts(fleet):
    attempts = []

    @activity(retry_policy=at_once(2))
    async def work() -> None:
        attempts.append(current_activity().attempt)
        await asyncio.sleep(DAY if len(attempts) == 2 else 0)
        raise ConnectionError

    @workflow
    async def job() -> None:
        await work()

    first = await fleet.worker(job, work)
    run_id = await fleet.client.start_workflow(job)
    await eventually(lambda: len(attempts) == 2)
    await first.stop()
    await fleet.worker(job)
    await fleet.worker(work)

    with pytest.raises(WorkflowFailed):
        await fleet.result(run_id)
    assert attempts == [1, 2, 2, 3]


async def test_a_step_keeps_its_key_run_id_and_metadata_when_its_worker_is_killed(fleet):
    @workflow
    async def job() -> int:
        return await remote_activity("held")("step")

    doomed = await fleet.process("held", lease=1)
    await fleet.worker(job)
    run_id = await fleet.client.start_workflow(job, metadata={"tenant": "acme"})
    await eventually(fleet.effects)
    doomed.kill()
    heir = await fleet.process("held")
    fleet.release(heir)

    assert await fleet.result(run_id) == heir.pid
    (before, *_), (after,) = fleet.effects(doomed), fleet.effects(heir)
    assert before[:-1] == after[:-1] == ["step", before[1], run_id, "acme", "1"]
    assert [step.attempts for step in await fleet.steps(run_id)] == [1]
