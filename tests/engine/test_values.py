import asyncio
import math
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from perdure import Client, JournalTooLong, UnstorableValue, activity, workflow
from perdure.core import execution
from tests.engine.helpers import at_once, failure_of
from tests.support.waiting import eventually


async def run_twice(engine, body):
    """What `body` gives live, and what it gives on replay."""
    seen, held = [], []

    @activity
    async def hold():
        held.append(1)
        if len(held) == 1:
            await asyncio.Event().wait()

    @workflow
    async def main():
        seen.append(await body())
        await hold()

    run_id = await engine.client.start_workflow(main)
    await eventually(lambda: held)
    await engine.restart()
    await engine.client.get_workflow_result(run_id)
    return seen


async def test_values_are_the_same_live_and_on_replay_however_they_are_mutated(engine):
    when = datetime(2027, 1, 2, tzinfo=UTC)
    shared = [(1, 2), {3}, b"\0", Decimal("1.10"), when, 2**53 + 1, 2**70, "\0é"]
    shared += [math.nan, math.inf, -0.0]
    expected = repr(shared)

    @activity
    async def produce():
        return shared

    async def body():
        value = await produce()
        text = repr(value)
        value.clear()
        shared.clear()
        return text

    assert await run_twice(engine, body) == [expected, expected]


async def test_an_error_is_caught_by_class_with_its_attributes_on_replay(engine):
    class Declined(Exception):
        def __init__(self, code, *, retry):
            super().__init__(f"declined: {code}")
            self.code, self.retry = code, retry

    @activity
    def charge():
        raise Declined(51, retry=False)

    async def body():
        try:
            await charge()
        except Declined as error:
            return type(error), error.code, error.retry

    assert await run_twice(engine, body) == [(Declined, 51, False)] * 2


async def test_a_run_stays_viewable_without_the_class_of_its_error(sqlite_url, processes):
    script = f"""
        from perdure import SyncClient, activity

        class Declined(ValueError):
            pass

        @activity
        def charge():
            raise Declined("no funds")

        with SyncClient({sqlite_url!r}, auto_start_worker=True) as client:
            client.run_workflow(charge, run_id="r")
    """
    assert "WorkflowFailed" in processes.run(processes.write("shop.py", script)).stderr
    async with Client(sqlite_url) as client:
        assert (await client.get_workflow_status("r")).error == "Declined: no funds"
        cause = await failure_of(client.get_workflow_result("r"))
    assert isinstance(cause, ValueError) and str(cause) == "no funds"


@pytest.mark.parametrize("make", [object, lambda: "x" * (17 << 20)], ids=["type", "size"])
async def test_an_unstorable_result_fails_at_once_and_is_never_retried(sqlite_client, make):
    calls = []

    @activity(retry_policy=at_once())
    async def produce():
        calls.append(1)
        return make()

    @workflow(retry_policy=at_once())
    async def main(from_step: bool):
        return await produce() if from_step else make()

    cause = await failure_of(sqlite_client.run_workflow(main, {"from_step": True}))
    assert isinstance(cause, UnstorableValue) and "result of produce" in str(cause)
    assert calls == [1]
    cause = await failure_of(sqlite_client.run_workflow(main, {"from_step": False}))
    assert isinstance(cause, UnstorableValue)


async def test_an_error_with_unstorable_text_fails_only_its_own_run(client):
    @activity
    async def step(n: int):
        if n == 4:
            raise ValueError("a\0b\ud800c")
        return n

    runs = (client.run_workflow(step, {"n": n}, run_id=f"r{n}") for n in range(10))
    results = await asyncio.gather(*runs, return_exceptions=True)
    assert results[:4] + results[5:] == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert (await client.get_workflow_status("r4")).error == r"ValueError: a\x00b\ud800c"
    assert isinstance(results[4].__cause__, ValueError)


async def test_eight_megabytes_pass_through_input_step_and_result(client):
    @activity
    async def echo(data: bytes):
        return data

    @workflow
    async def main(data: bytes):
        return await echo(data)

    data = bytes(range(256)) * (8 << 12)
    intact = await client.run_workflow(main, {"data": data}) == data
    assert intact


async def test_a_run_past_the_limit_of_calls_fails_without_a_retry(sqlite_client, monkeypatch):
    monkeypatch.setattr(execution, "MAX_CALLS", 5)
    calls = []

    @activity
    async def step():
        calls.append(1)

    @workflow(retry_policy=at_once())
    async def endless():
        while True:
            await step()

    cause = await failure_of(sqlite_client.run_workflow(endless))
    assert isinstance(cause, JournalTooLong) and "at most 5 calls" in str(cause)
    assert len(calls) == 5
