import asyncio
import os
import sys
import threading
from dataclasses import dataclass
from unittest.mock import AsyncMock, Mock

import pytest

from perdure import (
    Client,
    InvalidInput,
    Limits,
    PerdureError,
    SyncClient,
    WorkflowFailed,
    activity,
    current_activity,
    remote_activity,
    workflow,
)
from perdure.testing import Environment
from tests.support.waiting import eventually


@activity
async def kit_quote(item: str) -> int:
    return 1


@activity
async def kit_wrapper(item: str) -> int:
    return await kit_quote(item)


@workflow
async def kit_quotes(ctx) -> list[int]:
    return [
        await kit_quote("a"),
        await kit_quote.options(timeout=5, queue="far", label="far")("b"),
        await ctx.execute_activity("kit_quote", "c"),
        await kit_wrapper("d"),
    ]


@pytest.mark.parametrize("target", [kit_quote, "kit_quote", remote_activity("kit_quote")])
@pytest.mark.parametrize("mock", [Mock, AsyncMock])
def test_a_replacement_gets_every_kind_of_call(env, target, mock):
    fake = env.replace(target, mock(return_value=7))
    assert env.run_workflow(kit_quotes) == [7] * 4
    assert env.run_workflow(kit_quote, {"item": "alone"}) == 7
    assert [call.args for call in fake.call_args_list[:4]] == [(item,) for item in "abcd"]


def test_a_replacement_stays_in_its_environment(env):
    env.replace(kit_quote, lambda item: 7)
    with Environment() as other:
        assert other.run_workflow(kit_quotes) == [1] * 4
        assert env.list_workflows() == []
    assert asyncio.run(kit_quote("plain")) == 1


@dataclass
class Size:
    width: int


@pytest.mark.parametrize("fake", [lambda path: {"width": 3}, Mock(return_value={"width": 3})])
def test_remote_and_limited_activities_are_replaced_also_after_a_crash(env, fake):
    measure = remote_activity("measure", returns=Size, queue="gpu")

    @activity(limits=Limits(concurrency=1))
    def scarce() -> str:
        return "real"

    @workflow
    async def both():
        return await measure("a.png"), await scarce()

    env.replace(measure, fake)
    env.replace(scarce, lambda: "fake")
    env.crash()
    assert env.run_workflow(both) == (Size(3), "fake")


@pytest.mark.parametrize(
    ("target", "function", "said"),
    [
        ("kit_qoute", print, "Did you mean 'kit_quote'"),
        (kit_quotes, print, "only an activity"),
        (kit_quote, 7, "plain function"),
        (kit_quote, kit_wrapper, "plain function"),
    ],
)
def test_a_mistaken_replacement_is_refused(env, target, function, said):
    with pytest.raises(InvalidInput, match=said):
        env.replace(target, function)


@pytest.mark.parametrize("setting", ["PERDURE_DATABASE_URL", "PERDURE_SERVER_URL", None])
def test_neither_it_nor_an_activitys_client_touches_the_real_database(
    setting, monkeypatch, tmp_path, sqlite_url
):
    monkeypatch.chdir(tmp_path)
    if setting:
        # As a server's URL it is refused before any connection, so the settings lead nowhere.
        monkeypatch.setenv(setting, sqlite_url)
    url = sqlite_url if setting == "PERDURE_SERVER_URL" else None

    @activity
    async def starts():
        async with Client(url) as client:
            return await client.run_workflow(kit_quote, {"item": "x"})

    @activity
    def starts_blocking():
        with SyncClient(sqlite_url) as client:
            return client.run_workflow(kit_quote, {"item": "x"})

    with Environment() as env:
        assert env.run_workflow(starts) == env.run_workflow(starts_blocking) == 1
        assert len(env.list_workflows(name="kit_quote")) == 2
    assert os.listdir(tmp_path) == []


def test_a_crash_repeats_only_the_step_in_flight_and_with_its_key(env):
    keys = []

    @activity
    async def step(seconds: int):
        keys.append(current_activity().idempotency_key)
        await asyncio.sleep(seconds)

    @workflow
    async def two():
        await step(0)
        await step(60)

    run = env.start_workflow(two)
    env.crash()
    env.get_workflow_result(run)
    assert len(keys) == 3 and keys[0] != keys[1] == keys[2]
    assert "workflow_recovered" in [event.event_type for event in env.get_workflow_events(run)]


def test_it_serves_the_pipelines_that_it_is_given_and_no_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipelines").mkdir()
    (tmp_path / "pipelines/p.yaml").write_text(
        "name: p\nsteps:\n  - {name: s, run: sleep 0.05; touch done, timeout_seconds: 100}"
    )
    with Environment() as env, pytest.raises(InvalidInput, match="no workflow is named 'p'"):
        env.run_workflow("p")
    with Environment(pipelines="pipelines") as env:
        env.run_workflow("p")
    assert (tmp_path / "done").exists()


def test_using_it_from_an_activity_or_after_its_end_is_a_clear_error(env):
    env.replace(kit_quote, lambda item: env.list_workflows())
    with pytest.raises(WorkflowFailed, match="in an activity, open a Client"):
        env.run_workflow(kit_quotes)
    env.close()
    with pytest.raises(PerdureError, match="was closed"):
        env.list_workflows()


def test_a_thread_is_refused_at_every_moment_of_a_call(env):
    def keep_calling(item):
        for _ in range(4000):
            os.stat(".")  # lets the other thread go on
            with pytest.raises(PerdureError, match="one call at a time"):
                env.advance(0)
        return 1

    env.replace(kit_quote, keep_calling)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        assert env.run_workflow(kit_quote, {"item": "a"}) == 1
    finally:
        sys.setswitchinterval(interval)


async def test_an_async_test_can_use_it_and_no_thread_is_left():
    before = set(threading.enumerate())
    with Environment() as env:
        assert env.run_workflow(kit_quotes) == [1] * 4
        env.crash()
    await eventually(lambda: set(threading.enumerate()) <= before)
