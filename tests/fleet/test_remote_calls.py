"""A step on another worker behaves as it would beside its workflow."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from perdure import (
    BusinessError,
    InvalidArguments,
    NoWorkerWarning,
    PerdureError,
    RetryPolicy,
    WorkflowCancelled,
    WorkflowFailed,
    activity,
    current_activity,
    remote_activity,
    workflow,
)
from tests.engine.helpers import DAY, at_once, event_types, failure_of, recorded
from tests.support.waiting import eventually, reaches


@dataclass
class Order:
    total: Decimal
    placed: datetime


class Declined(BusinessError):
    pass


class Busy(Exception):
    def __init__(self, seconds):
        super().__init__(f"busy for {seconds}")
        self.seconds = seconds


ORDER = Order(Decimal("9.90"), datetime(2030, 1, 2, tzinfo=UTC))


async def test_an_activity_is_called_by_name_and_its_steps_are_not_listed_as_runs(fleet):
    @activity
    def add(a: int, b: int = 1) -> int:
        return a + b

    @workflow
    async def sums(ctx) -> list[int]:
        return [await remote_activity("add")(1, b=2), await ctx.execute_activity("add", 4)]

    await fleet.worker(sums)
    await fleet.worker(add)
    run_id = await fleet.client.start_workflow(sums)

    assert await fleet.result(run_id) == [3, 5]
    steps = await fleet.steps(run_id)
    assert [(s.name, s.status, s.attempts) for s in steps] == [("add", "SUCCESS", 1)] * 2
    assert all(step.child_run_id for step in steps)
    assert [run.run_id for run in await fleet.client.list_workflows()] == [run_id]
    assert [run.run_id for run in await fleet.client.list_workflows("SUCCESS")] == [run_id]
    assert await fleet.client.list_workflows(name="add") == []


@pytest.mark.parametrize("call", ["declared", "chosen", "by name"])
async def test_a_step_waits_for_a_worker_of_its_queue(fleet, call):
    @activity(queue=None if call == "chosen" else "gpu")
    async def render(order: Order) -> Order:
        return order

    @workflow
    async def film() -> Order:
        by_name = remote_activity("render", returns=Order)
        calls = {"declared": render, "chosen": render.options(queue="gpu"), "by name": by_name}
        return await calls[call](ORDER)

    await fleet.worker(film, render, queues=["default"])
    run_id = await fleet.client.start_workflow(film)
    await fleet.child_of(run_id)
    waiting_for = (await fleet.client.get_workflow_status(run_id)).waiting_for
    assert "no live worker serves the activity 'render' on the queue 'gpu'" in waiting_for

    await fleet.worker(render, queues=["gpu"])
    assert await fleet.result(run_id) == ORDER


async def test_plain_values_become_the_declared_types_on_both_sides(fleet):
    @activity
    async def double(order: Order) -> dict:
        return {"total": str(order.total * 2), "placed": order.placed.isoformat()}

    @workflow
    async def buy() -> bool:
        plain = {"total": "4.95", "placed": "2030-01-02T00:00:00Z"}
        return await remote_activity("double", returns=Order)(plain) == ORDER

    await fleet.worker(buy)
    await fleet.worker(double)
    assert await fleet.run(buy) is True


@pytest.mark.parametrize(("args", "cause"), [(["many"], "argument count"), ([1, 2], "too many")])
async def test_arguments_that_do_not_fit_fail_the_step_without_a_retry(fleet, args, cause):
    @activity(retry_policy=RetryPolicy(initial_delay=DAY))
    async def pack(count: int) -> int:
        return count

    @workflow
    async def ship() -> int:
        return await remote_activity("pack")(*args)

    await fleet.worker(ship)
    await fleet.worker(pack)
    error = await failure_of(fleet.run(ship))
    assert type(error) is InvalidArguments
    assert cause in str(error)


async def test_a_result_that_does_not_fit_is_kept_until_the_caller_is_mended(fleet):
    calls, returns = [], int

    @activity
    async def charge() -> str:
        calls.append(1)
        return "receipt"

    @workflow
    async def pay():
        return await remote_activity("charge", returns=returns)()

    await fleet.worker(pay)
    await fleet.worker(charge)
    with pytest.raises(WorkflowFailed, match="the result of charge") as failed:
        await fleet.run(pay)
    returns = str
    await fleet.client.resume_workflow(failed.value.run_id)
    assert await fleet.result(failed.value.run_id) == "receipt"
    assert calls == [1]


async def test_the_activitys_own_retries_show_in_the_callers_status_and_events(fleet):
    keys = []

    @activity(retry_policy=at_once(2))
    async def flaky() -> int:
        keys.append(current_activity().idempotency_key)
        if current_activity().attempt < 3:
            raise Busy(len(keys))
        return current_activity().attempt

    @workflow
    async def patient() -> int:
        return await remote_activity("flaky")()

    await fleet.worker(patient)
    await fleet.worker(flaky)
    run_id = await fleet.client.start_workflow(patient)

    assert await fleet.result(run_id) == 3
    assert len(set(keys)) == 1
    assert [(s.status, s.attempts) for s in await fleet.steps(run_id)] == [("SUCCESS", 3)]
    events = await fleet.client.get_workflow_events(run_id)
    assert [
        (e.event_type, e.event_data["attempt"], e.event_data.get("error"))
        for e in events
        if "attempt" in e.event_data
    ] == [
        ("activity_retrying", 1, "Busy: busy for 1"),
        ("activity_retrying", 2, "Busy: busy for 2"),
        ("activity_completed", 3, None),
    ]


@pytest.mark.parametrize(
    ("policy", "attempts"), [(at_once(1), 2), (at_once(3, no_retry=(Busy,)), 1)]
)
async def test_the_callers_policy_overrides_the_activitys(fleet, policy, attempts):
    @activity(retry_policy=at_once(5))
    async def refuse() -> None:
        raise Busy(current_activity().attempt)

    @workflow
    async def ask() -> None:
        await remote_activity("refuse", retry_policy=policy)()

    await fleet.worker(ask)
    await fleet.worker(refuse)
    run_id = await fleet.client.start_workflow(ask)

    error = await failure_of(fleet.result(run_id))
    assert (type(error), error.seconds) == (Busy, attempts)
    status = await fleet.client.get_workflow_status(run_id)
    assert [(s.status, s.attempts) for s in status.steps] == [("FAILED", attempts)]
    assert "in refuse" in status.traceback


async def test_a_business_error_keeps_its_class_and_details(fleet):
    @activity(retry_policy=RetryPolicy(initial_delay=DAY))
    async def charge() -> None:
        raise Declined("card", "no funds", {"order": ORDER})

    @workflow
    async def pay() -> list:
        try:
            await charge()
        except Declined as error:
            return [error.name, error.message, error.details]

    await fleet.worker(pay)
    await fleet.worker(charge)
    assert await fleet.run(pay) == ["card", "no funds", {"order": ORDER}]


@pytest.mark.parametrize(("own", "chosen"), [(0.02, None), (DAY, 0.02)])
async def test_each_attempt_times_out(fleet, own, chosen):
    attempts = []

    @activity(timeout=own, retry_policy=at_once(1))
    async def hang() -> None:
        attempts.append(current_activity().attempt)
        await asyncio.sleep(DAY)

    @workflow
    async def wait() -> None:
        await remote_activity("hang", timeout=chosen)()

    await fleet.worker(wait)
    await fleet.worker(hang)
    error = await failure_of(fleet.run(wait))
    assert type(error) is TimeoutError
    assert attempts == [1, 2]


async def test_a_cancel_stops_the_step_on_its_worker_and_clean_up_steps_run(fleet):
    seen = []

    @activity
    async def hang() -> None:
        seen.append("began")
        try:
            await asyncio.sleep(DAY)
        finally:
            seen.append("stopped")

    @activity
    async def tidy() -> None:
        seen.append("tidied")

    @workflow
    async def wait() -> None:
        try:
            await hang()
        finally:
            await tidy()

    await fleet.worker(wait)
    await fleet.worker(hang, tidy)
    run_id = await fleet.client.start_workflow(wait)
    await eventually(lambda: seen)
    await fleet.client.cancel_workflow(run_id)

    with pytest.raises(WorkflowCancelled):
        await fleet.result(run_id)
    await reaches(fleet.client, await fleet.child_of(run_id), "CANCELLED")
    await eventually(lambda: sorted(seen) == ["began", "stopped", "tidied"])


async def test_a_cancel_ends_the_wait_for_a_retry(fleet):
    @activity(retry_policy=RetryPolicy(initial_delay=DAY, max_delay=DAY))
    async def refuse() -> None:
        raise Busy(1)

    @workflow
    async def ask() -> None:
        await refuse()

    await fleet.worker(ask)
    await fleet.worker(refuse)
    run_id = await fleet.client.start_workflow(ask)
    await recorded(fleet.client, run_id, "activity_retrying")
    (step,) = await fleet.steps(run_id)
    assert (step.status, step.attempts, step.error) == ("WAITING", 1, "Busy: busy for 1")

    await fleet.client.cancel_workflow(run_id)
    await reaches(fleet.client, step.child_run_id, "CANCELLED")
    await reaches(fleet.client, run_id, "CANCELLED")
    assert (await event_types(fleet.client, run_id))[-1] == "workflow_cancelled"


async def test_a_step_that_the_caller_gave_up_on_is_withdrawn(fleet):
    @workflow
    async def impatient() -> str:
        try:
            return await asyncio.wait_for(remote_activity("absent")(), 0.02)
        except TimeoutError:
            return "gave up"

    await fleet.worker(impatient)
    run_id = await fleet.client.start_workflow(impatient)
    assert await fleet.result(run_id) == "gave up"
    child = await fleet.client.get_workflow_status(await fleet.child_of(run_id))
    assert child.status == "CANCELLED"


async def test_a_waiter_is_told_of_a_step_that_nobody_serves(fleet):
    @activity
    async def resize() -> None: ...

    @workflow
    async def thumbnail() -> None:
        await remote_activity("resise")()

    await fleet.worker(thumbnail, resize)
    run_id = await fleet.client.start_workflow(thumbnail)
    await fleet.child_of(run_id)
    reason = "no live worker serves the activity 'resise'.*Did you mean 'resize'"

    with pytest.raises(TimeoutError, match=reason):
        await fleet.client.get_workflow_result(run_id, timeout=0.01)
    with pytest.warns(NoWorkerWarning, match=reason) as warned:
        waiter = asyncio.create_task(fleet.result(run_id))
        await eventually(lambda: any(w.category is NoWorkerWarning for w in warned))
    await fleet.client.cancel_workflow(run_id)
    with pytest.raises(WorkflowCancelled):
        await waiter


def test_a_remote_activity_cannot_be_called_outside_a_workflow():
    with pytest.raises(PerdureError, match="can only be called in a workflow"):
        remote_activity("resize")()
