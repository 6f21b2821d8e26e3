import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from perdure import (
    Client,
    InvalidInput,
    RunConflict,
    RunNotFound,
    Status,
    WorkflowFailed,
    activity,
    workflow,
)
from tests.engine.helpers import DAY, event_types, recorded
from tests.support.waiting import eventually, reaches


@dataclass
class Refund:
    cents: int

    def __post_init__(self):
        if self.cents < 0:
            raise ArithmeticError("a refund cannot be negative")


@pytest.fixture
def gated():
    @workflow
    async def gated(ctx, timeout: float = DAY):
        return await ctx.wait_for_approval("boss", timeout, message="Ship it?", assignee="ops")

    return gated


async def test_the_audit_trail_says_who_decided_when_and_why(engine, gated):
    client = engine.client
    run = await client.start_workflow(gated)
    (gate,) = await eventually(client.list_approvals)
    assert (gate.run_id, gate.name, gate.message) == (run, "boss", "Ship it?")
    assert gate.expires_at - gate.requested_at == timedelta(days=1)
    assert await client.list_approvals(assignee="ops") == [gate]
    assert await client.list_approvals(assignee="Ops") == []
    assert "approval 'boss'" in (await reaches(client, run, Status.WAITING)).waiting_for

    await engine.worker.stop()
    await client.approve_workflow(run, False, by="zoë", comment="too\nsoon")
    decided_by = datetime.now(UTC) + timedelta(seconds=0.1)
    assert await client.list_approvals() == []
    await asyncio.sleep(0.2)
    await engine.worker.start()

    decision = await client.get_workflow_result(run)
    assert not decision
    assert (decision.timed_out, decision.by, decision.comment) == (False, "zoë", "too\nsoon")
    (event,) = (e for e in await client.get_workflow_events(run) if "decided" in e.event_type)
    assert event.event_data.items() >= {"approved": False, "by": "zoë"}.items()
    assert event.event_data["comment"] == "too\nsoon"
    assert gate.requested_at <= event.event_data["decided_at"] <= decided_by


async def answer(client, run, by):
    try:
        await client.approve_workflow(run, by=by)
    except RunConflict:
        return None
    return by


async def test_of_many_answers_at_once_exactly_one_wins(db_url, client, gated):
    run = await client.start_workflow(gated)
    await eventually(client.list_approvals)

    async def from_own_connection(by):
        async with Client(db_url) as other:
            return await answer(other, run, by)

    answers = await asyncio.gather(
        *(answer(client, run, f"near {n}") for n in range(4)),
        *(asyncio.to_thread(asyncio.run, from_own_connection(f"far {n}")) for n in range(3)),
    )
    assert list(filter(None, answers)) == [(await client.get_workflow_result(run)).by]
    assert (await event_types(client, run)).count("approval_decided") == 1


async def test_an_answer_against_the_timeout_counts_exactly_if_it_was_accepted(client, gated):
    async def race(delay):
        run = await client.start_workflow(gated, {"timeout": 0.2})
        await asyncio.sleep(delay)
        accepted = await answer(client, run, "me")
        decision = await client.get_workflow_result(run)
        assert (decision.by, decision.timed_out) == (accepted, accepted is None)
        assert bool(decision) is (accepted is not None)

    await asyncio.gather(*(race(0.15 + n * 0.002) for n in range(40)))
    assert await client.list_approvals() == []


async def test_a_form_is_checked_and_only_a_valid_answer_closes_the_gate(client):
    @workflow
    async def flow(ctx):
        return (await ctx.wait_for_approval("refund", DAY, form=Refund)).data

    run = await client.start_workflow(flow)
    await eventually(client.list_approvals)
    for data, reason in (None, "cents"), ({"cents": "many"}, "cents: 'many'"):
        with pytest.raises(InvalidInput, match=reason):
            await client.approve_workflow(run, data=data)
    await client.approve_workflow(run, data={"cents": -1})
    await recorded(client, run, "message_rejected")
    await client.approve_workflow(run, data={"cents": 2**70})
    assert await client.get_workflow_result(run) == Refund(2**70)


@pytest.mark.parametrize(("form", "data"), [(str | None, "why"), (Refund | None, Refund(5))])
async def test_a_form_that_may_be_none_is_optional(client, form, data):
    @workflow
    async def flow(ctx):
        return [(await ctx.wait_for_approval(name, form=form)).data for name in "ab"]

    run = await client.start_workflow(flow)
    for answer in None, data:
        await eventually(client.list_approvals)
        await client.approve_workflow(run, data=answer)
    assert await client.get_workflow_result(run) == [None, data]


async def test_no_data_is_an_empty_form_also_if_its_validator_cannot_take_none(client):
    pydantic = pytest.importorskip("pydantic")

    class Order(pydantic.BaseModel):
        count: int = 1

        @pydantic.model_validator(mode="before")
        @classmethod
        def lower_keys(cls, data):
            return {key.lower(): value for key, value in data.items()}

    @workflow
    async def flow(ctx):
        return (await ctx.wait_for_approval("order", form=Order)).data.count

    run = await client.start_workflow(flow)
    await eventually(client.list_approvals)
    await client.approve_workflow(run)
    assert await client.get_workflow_result(run, 20) == 1


async def test_a_form_may_come_as_a_class_that_the_worker_lacks(sqlite_url, elsewhere):
    async with Client(sqlite_url) as client:
        elsewhere(sqlite_url)
        run = await client.start_workflow("limited", allow_unknown=True)
        await eventually(client.list_approvals)
        await client.approve_workflow(run, data=Refund(5))
        assert await client.get_workflow_result(run) == 5


async def test_an_answer_that_names_no_one_open_gate_is_refused_with_the_reason(sqlite_client):
    @workflow
    async def flow(ctx):
        both = await asyncio.gather(*map(ctx.wait_for_approval, ["legal", "finance"]))
        return [bool(decision) for decision in both]

    client = sqlite_client
    with pytest.raises(RunNotFound):
        await client.approve_workflow("nobody")
    run = await client.start_workflow(flow)
    await eventually(client.list_approvals)
    with pytest.raises(InvalidInput, match=r"several.*legal.*finance"):
        await client.approve_workflow(run)
    with pytest.raises(RunConflict, match="Did you mean 'legal'"):
        await client.approve_workflow(run, name="legl")
    with pytest.raises(InvalidInput, match="True or False"):
        await client.approve_workflow(run, "no", name="legal")
    await client.approve_workflow(run, False, name="finance")
    await client.approve_workflow(run)
    assert await client.get_workflow_result(run) == [True, False]
    with pytest.raises(RunConflict, match="SUCCESS"):
        await client.approve_workflow(run)


async def test_a_cancel_closes_the_gate_and_a_resume_opens_it_again(client, gated):
    run = await client.start_workflow(gated)
    await eventually(client.list_approvals)
    await client.cancel_workflow(run)
    await reaches(client, run, Status.CANCELLED)
    assert await client.list_approvals() == []
    await client.resume_workflow(run)
    await eventually(client.list_approvals)
    await client.approve_workflow(run)
    assert await client.get_workflow_result(run)


async def test_a_resume_after_a_later_failure_does_not_ask_again(sqlite_client):
    outcomes = [ValueError("down")]

    @activity
    async def ship():
        if outcomes:
            raise outcomes.pop()

    @workflow
    async def flow(ctx):
        decision = await ctx.wait_for_approval()
        await ship()
        return decision.by

    run = await sqlite_client.start_workflow(flow)
    await eventually(sqlite_client.list_approvals)
    await sqlite_client.approve_workflow(run, by="me")
    with pytest.raises(WorkflowFailed):
        await sqlite_client.get_workflow_result(run)
    await sqlite_client.resume_workflow(run)
    assert await sqlite_client.get_workflow_result(run) == "me"
    assert (await event_types(sqlite_client, run)).count("approval_decided") == 1
