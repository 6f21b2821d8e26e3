import asyncio
import threading
import time
from datetime import timedelta
from itertools import pairwise

import pytest

from perdure import (
    ActivityAborted,
    BusinessError,
    RetryPolicy,
    activity,
    current_activity,
    workflow,
)
from tests.engine.helpers import DAY, at_once, failure_of
from tests.support.waiting import eventually, reaches

TOMORROW = RetryPolicy(initial_delay=DAY, max_delay=DAY, jitter=False)


async def test_a_step_is_retried_with_backoff_under_one_key(client):
    attempts = []

    @activity(retry_policy=RetryPolicy(2, initial_delay=0.02, jitter=False))
    def flaky():
        attempts.append((current_activity().idempotency_key, time.time()))
        raise OSError(f"attempt {current_activity().attempt}")

    assert str(await failure_of(client.run_workflow(flaky, run_id="r"))) == "attempt 3"
    assert len({key for key, _ in attempts}) == 1
    first, second = (later - earlier for (_, earlier), (_, later) in pairwise(attempts))
    assert first >= 0.02 and second >= 0.04
    status = await client.get_workflow_status("r")
    assert (status.error, status.steps[0].attempts) == ("OSError: attempt 3", 3)
    assert "in flaky" in status.traceback


@pytest.mark.parametrize(
    ("error", "policy"),
    [
        (OSError("no policy"), None),
        (BusinessError("declined", "no funds"), at_once()),
        (KeyError("listed"), at_once(no_retry=(LookupError,))),
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
async def test_final_errors_are_tried_once(sqlite_client, error, policy, grouped):
    calls = []

    @activity(retry_policy=policy)
    async def step():
        calls.append(1)
        raise error

    @workflow(retry_policy=policy)
    async def main():
        if grouped:
            async with asyncio.TaskGroup() as group:
                group.create_task(step())
        await step()

    cause = await failure_of(sqlite_client.run_workflow(main))
    assert repr(cause.exceptions[0] if grouped else cause) == repr(error)
    assert calls == [1]


@pytest.mark.parametrize("level", ["step", "workflow"])
async def test_a_wait_for_a_retry_survives_a_restart_unchanged(engine, level):
    calls = []

    @activity(retry_policy=TOMORROW if level == "step" else None)
    async def step():
        calls.append(1)
        raise OSError

    @workflow(retry_policy=TOMORROW)
    async def main():
        await step()

    run_id = await engine.client.start_workflow(main)
    before = await reaches(engine.client, run_id, "WAITING")
    await engine.restart()
    after = await engine.client.get_workflow_status(run_id)
    assert "a retry of" in before.waiting_for
    assert (after.status, after.waiting_for, calls) == ("WAITING", before.waiting_for, [1])


async def test_attempts_are_counted_across_a_restart(engine):
    attempts, gate = [], asyncio.Event()

    @activity(retry_policy=at_once(2))
    async def step():
        attempts.append(current_activity().attempt)
        if len(attempts) == 2:
            await gate.wait()
        raise OSError

    run_id = await engine.client.start_workflow(step)
    await eventually(lambda: len(attempts) == 2)
    await engine.restart()
    await failure_of(engine.client.get_workflow_result(run_id))
    assert attempts == [1, 2, 2, 3]


async def test_a_workflow_retry_goes_on_from_the_failed_step(client):
    calls = []

    @activity
    async def step(name):
        calls.append(name)
        if name == "ship" and calls.count(name) < 3:
            raise OSError
        return name

    @workflow(retry_policy=at_once(5))
    async def main():
        return [await step("charge"), await step("ship")]

    assert await client.run_workflow(main, run_id="r") == ["charge", "ship"]
    assert calls == ["charge", "ship", "ship", "ship"]
    status = await client.get_workflow_status("r")
    assert (status.retry_count, status.max_retries, status.error) == (2, 5, None)


async def test_a_workflow_fails_when_its_retries_are_used_up(sqlite_client):
    @workflow(retry_policy=at_once(2))
    async def main():
        raise ValueError("always")

    assert str(await failure_of(sqlite_client.run_workflow(main, run_id="r"))) == "always"
    assert (await sqlite_client.get_workflow_status("r")).retry_count == 2


async def test_each_attempt_has_its_own_timeout_which_the_workflow_can_catch(sqlite_client):
    stopped = []

    @activity(retry_policy=at_once(1))
    async def stuck():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(current_activity().attempt)

    @workflow
    async def main():
        try:
            await stuck.options(timeout=timedelta(milliseconds=10))()
        except TimeoutError as error:
            return str(error)

    assert await sqlite_client.run_workflow(main) == "activity 'stuck' timed out after 0.01s"
    assert stopped == [1, 2]


@pytest.mark.parametrize("in_a_run", [True, False])
async def test_a_timed_out_thread_is_flagged_and_its_retry_waits_for_it(sqlite_client, in_a_run):
    trace, contexts, release = [], [], threading.Event()

    @activity(timeout=0.05, retry_policy=at_once(50))
    def slow():
        contexts.append(current_activity())
        trace.append("in")
        release.wait(30)
        trace.append("out")

    result = asyncio.ensure_future(sqlite_client.run_workflow(slow) if in_a_run else slow())
    await eventually(lambda: contexts and contexts[0].cancelled)
    await asyncio.sleep(0.05)  # room for a retry to start too early
    release.set()
    await result
    assert trace[:4] == ["in", "out", "in", "out"]


async def test_a_workflow_timeout_covers_waits_and_lets_clean_up_run(client):
    cleaned = []

    @activity
    async def clean():
        cleaned.append(1)

    @workflow(timeout=0.05)
    async def main():
        try:
            await asyncio.sleep(DAY)
        finally:
            await clean()

    cause = await failure_of(client.run_workflow(main))
    assert (repr(cause), cleaned) == (
        repr(TimeoutError("workflow 'main' timed out after 0.05s")),
        [1],
    )


async def test_a_retry_after_a_workflow_timeout_has_its_full_time(sqlite_client):
    @workflow(timeout=0.05, retry_policy=at_once(1))
    async def main():
        await asyncio.sleep(DAY)

    await failure_of(sqlite_client.run_workflow(main, run_id="r"))
    at = {e.event_type: e.timestamp for e in await sqlite_client.get_workflow_events("r")}
    assert at["workflow_failed"] - at["workflow_retrying"] >= timedelta(seconds=0.05)


@pytest.mark.parametrize("error", [SystemExit(1), StopIteration(), asyncio.CancelledError()])
async def test_a_step_that_exits_fails_only_its_own_run(sqlite_client, error):
    @activity
    def in_thread():
        raise error

    @activity
    async def on_loop():
        raise error

    for step in in_thread, on_loop:
        cause = await failure_of(sqlite_client.run_workflow(step))
        assert isinstance(cause, ActivityAborted | RuntimeError)
        assert type(error).__name__ in str(cause)
