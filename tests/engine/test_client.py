import asyncio
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest

from perdure import (
    Client,
    InvalidInput,
    NoWorkerWarning,
    RunConflict,
    RunNotFound,
    StoreError,
    SyncClient,
    UnknownWorkflow,
    Worker,
    WorkflowFailed,
    activity,
    workflow,
)
from perdure.authoring.registry import registry
from perdure.client import waiting
from tests.engine.helpers import DAY, failure_of
from tests.support.waiting import eventually


@dataclass
class Line:
    count: int
    price: Decimal = Decimal(1)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def checkout(calls):
    @activity
    def charge(line: Line):
        calls.append(line)
        return line.price / line.count

    @workflow
    async def checkout(line: Line, note: str = ""):
        """Take the money."""
        return await charge(line)

    return checkout


ONE = {"line": {"count": 1}}


async def test_starts_under_one_id_make_one_run(client, checkout, calls):
    spellings = [ONE, {"line": Line(1)}, ONE | {"note": ""}] * 3
    runs = (client.run_workflow(checkout, data, run_id="order") for data in spellings)
    assert await asyncio.gather(*runs) == [1] * 9
    assert await client.run_workflow("checkout", ONE, run_id="order") == 1
    assert calls == [Line(1)] and len(await client.list_workflows()) == 1


async def test_a_known_id_with_another_workflow_or_input_is_an_error(client, checkout):
    await client.run_workflow(checkout, ONE, run_id="order")
    with pytest.raises(RunConflict, match="different input"):
        await client.start_workflow(checkout, {"line": Line(2)}, run_id="order")
    with pytest.raises(RunConflict, match="run of 'checkout'"):
        await client.start_workflow("charge", ONE, run_id="order")


async def test_run_ids_are_kept_apart_as_exact_text(client, checkout):
    ids = ["a", "A", "a ", "á", "'; --", "%", "😀" * 200]
    for n, run_id in enumerate(ids):
        await client.start_workflow(checkout, {"line": Line(1, Decimal(n))}, run_id=run_id)
    assert [await client.get_workflow_result(run_id) for run_id in ids] == list(range(len(ids)))


async def test_runs_are_listed_newest_first_in_pages_and_by_filter(client, checkout):
    ids = [await client.start_workflow(checkout, {"line": Line(n)}) for n in range(7)]
    await asyncio.gather(*map(client.get_workflow_result, ids), return_exceptions=True)
    pages, before = [], None
    while page := await client.list_workflows(limit=3, before=before):
        pages.append([run.run_id for run in page])
        before = page[-1].run_id
    assert pages == [ids[:3:-1], ids[3:0:-1], ids[:1]] and ids == sorted(ids)
    assert [run.run_id for run in await client.list_workflows(status="failed")] == ids[:1]
    assert len(await client.list_workflows(status="Success", name="checkout")) == 6
    assert await client.list_workflows(name="other") == []


async def test_a_delayed_run_starts_no_earlier_than_asked(client, checkout):
    late = await client.schedule_delayed_workflow(checkout, DAY, ONE)
    soon = await client.schedule_delayed_workflow(checkout, timedelta(seconds=0.1), ONE)
    await client.get_workflow_result(soon)
    status = await client.get_workflow_status(soon)
    assert status.started_at - status.created_at >= timedelta(seconds=0.1)
    with pytest.raises(TimeoutError, match=r"PENDING \(its start time"):
        await client.get_workflow_result(late, timeout=0.01)
    assert await client.get_workflow_result(soon, timeout=0) == 1


async def test_waiting_on_a_run_that_no_worker_serves_says_so(
    lone_client, db_url, checkout, monkeypatch, recwarn
):
    monkeypatch.setattr(waiting, "_NOTICE_SECONDS", 0.01)
    async with Worker(db_url, queues=["other"]):
        run_id = await lone_client.start_workflow(checkout, ONE, queue="tills")
        result = asyncio.create_task(lone_client.get_workflow_result(run_id))
        await eventually(lambda: any(w.category is NoWorkerWarning for w in recwarn))
    notice = "no live worker serves the workflow 'checkout' on the queue 'tills'"
    assert notice in str(recwarn.pop(NoWorkerWarning).message)
    assert notice in (await lone_client.get_workflow_status(run_id)).waiting_for
    async with Worker(db_url, queues=["tills"]):
        assert await result == 1


async def test_workers_and_their_definitions_are_listed(client, checkout):
    await client.run_workflow(checkout, ONE)

    async def described():
        return [d for d in await client.list_definitions() if d.name == "checkout"]

    (definition,) = await eventually(described)
    assert definition.input_schema["required"] == ["line"]
    (worker,) = await client.list_workers()
    assert worker.pid == os.getpid() and "checkout" in worker.workflows


@pytest.mark.parametrize("has_code", [True, False])
async def test_bad_input_names_its_field_and_stores_nothing(db_url, checkout, has_code):
    charge = registry.find("activity", "charge")
    worker = Worker(db_url).register(workflows=[checkout], activities=[charge])
    if not has_code:
        registry._by_name.clear()
    async with worker, Client(db_url) as client:
        for data, cause in [
            ({}, "needs the input 'line'"),
            (ONE | {"nots": ""}, "no input 'nots'. Did you mean 'note'"),
            ({"line": {"count": "1"}}, "input line.count: "),
            ({"line": {"count": 1.0}}, "input line.count: "),
            ({"line": {"count": 1, "price": "much"}}, "input line.price: "),
            ({"line": {}}, "input line: .*count"),
            (ONE | {"note": "x" * (16 << 20)}, "limit of 16 MiB"),
            ([1], "must be an object"),
        ]:
            with pytest.raises(InvalidInput, match=cause) as refused:
                await client.start_workflow("checkout", data)
            assert "\n" not in str(refused.value)
        with pytest.raises(UnknownWorkflow, match="Did you mean 'checkout'"):
            await client.start_workflow("chekout", ONE)
        assert await client.list_workflows() == []
        assert await client.run_workflow("checkout", {"line": {"count": 1, "price": 2.5}}) == 2.5


async def test_bad_options_are_refused_and_store_nothing(sqlite_client, checkout):
    for option, value, cause in [
        ("run_id", "", "a run id"),
        ("run_id", "a\nb", "a run id"),
        ("run_id", "x" * 201, "a run id"),
        ("queue", 3, "a queue"),
        ("priority", "high", "priority"),
        ("delay", -1, "delay"),
        ("timeout", "soon", "timeout"),
        ("metadata", "token", "metadata"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await sqlite_client.run_workflow(checkout, ONE, **{option: value})
    with pytest.raises(InvalidInput, match="not decorated"):
        await sqlite_client.start_workflow(print)
    with pytest.raises(InvalidInput, match="not a status"):
        await sqlite_client.list_workflows(status="done")
    assert await sqlite_client.list_workflows() == []


async def test_an_unknown_run_id_is_reported_by_every_call(client):
    for verb in "get_workflow_result", "get_workflow_status", "get_workflow_events":
        with pytest.raises(RunNotFound, match="'nope'"):
            await getattr(client, verb)("nope")
    for control in client.cancel_workflow, client.resume_workflow:
        with pytest.raises(RunNotFound, match="'nope'"):
            await control("nope")


async def test_a_run_can_be_started_ahead_of_its_deploy(client):
    good = await client.start_workflow("later", {"n": 1}, allow_unknown=True)
    bad = await client.start_workflow("later", {"n": "one"}, allow_unknown=True)

    @workflow
    async def later(n: int):
        return n

    assert await client.get_workflow_result(good) == 1
    assert "input n" in str(await failure_of(client.get_workflow_result(bad)))


@pytest.mark.parametrize(
    "url",
    [
        "",
        "perdure.db",
        "me:hunter2@host/db",
        "oracle://me:hunter2@host/db",
        "postgresql://me:hunter2@host:port/db",
        "postgresql://me:hunter2/db",
        "sqlite://me:hunter2@host/db",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    for opener in Client, SyncClient, Worker:
        with pytest.raises(InvalidInput, match="URL") as refused:
            opener(url)
        assert "hunter2" not in str(refused.value)


async def test_a_file_that_cannot_be_used_is_refused_and_left_alone(tmp_path):
    newer, text = tmp_path / "newer.db", tmp_path / "notes.txt"
    text.write_text("not a database\n" * 100)
    async with Client(f"sqlite:///{newer}"):
        pass
    with closing(sqlite3.connect(newer)) as database, database:
        database.execute("UPDATE perdure_schema SET version = 999")
    for path, cause in (newer, "from a newer Perdure"), (text, "not a database"):
        before = path.read_bytes()
        with pytest.raises(StoreError, match=cause):
            async with Client(f"sqlite:///{path}", auto_start_worker=True):
                pass
        assert path.read_bytes() == before


async def test_a_database_in_memory_keeps_nothing(tmp_path, monkeypatch, checkout):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        async with Client("sqlite:///:memory:", auto_start_worker=True) as client:
            assert await client.list_workflows() == []
            assert await client.run_workflow(checkout, ONE, delay=0.001) == 1
    assert list(tmp_path.iterdir()) == []


async def test_the_database_comes_from_the_environment_or_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Client():
        monkeypatch.setenv("PERDURE_DATABASE_URL", "sqlite+aiosqlite:///other.db")
    async with Client():
        assert sorted(path.name for path in tmp_path.glob("*.db")) == ["other.db", "perdure.db"]


def test_a_sync_client_serves_many_threads(db_url, checkout):
    with SyncClient(db_url, auto_start_worker=True) as client, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: client.run_workflow(checkout, {"line": Line(n)}), [1, 2, 4])
        assert list(results) == [1, 0.5, 0.25]
        with pytest.raises(WorkflowFailed) as failed:
            client.run_workflow(checkout, {"line": Line(0)}, run_id="r")
        assert isinstance(failed.value.__cause__, ZeroDivisionError)
        watched = [event for batch in client.watch_workflow("r") for event in batch]
        assert watched == client.get_workflow_events("r")
        with pytest.raises(TimeoutError, match="PENDING"):
            client.run_workflow(checkout, ONE, delay=DAY, timeout=0.01)


def test_a_sync_client_has_every_call_of_the_client():
    def public(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    assert public(SyncClient) == public(Client)
