"""What earlier versions stored must stay usable. Once a format is released, its folder is fixed."""

import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest

from perdure import Client, replay
from perdure.client.checking import check
from perdure.store.sql.schema import VERSION
from perdure.store.url import parse_url

FORMATS = Path(__file__).parent / "formats"
APP = "tests.deploys.stored_app"


@pytest.fixture(autouse=True)
def app():
    yield import_module(APP)
    del sys.modules[APP]  # the registry forgets it after each test


@pytest.fixture(params=sorted(path.name for path in FORMATS.glob("[0-9]*")))
def folder(request):
    return FORMATS / request.param


@pytest.fixture
def stored_url(folder, tmp_path, sqlite_url):
    shutil.copy(folder / "perdure.sqlite", tmp_path / "perdure.db")
    return sqlite_url


def test_the_present_format_has_its_fixtures():
    assert (FORMATS / str(VERSION) / "perdure.sqlite").is_file()


def test_saved_journals_replay(folder, app):
    replays = {path.stem: replay(path) for path in folder.glob("*.json")}
    assert len(replays) >= 11
    for done in replays.values():
        assert done.status == done.recorded_status, done.run_id
    assert replays["finished"].result == app.RECEIPT
    assert type(replays["failed"].error) is app.Declined
    assert app.effects == []


async def test_a_stored_database_can_be_checked_before_any_migration(stored_url):
    report = await check(parse_url(stored_url))
    assert (report.fine, report.diverging, report.missing) == (7, [], [])


async def test_a_stored_database_can_be_read(stored_url, app):
    async with Client(stored_url) as client:
        for run in await client.list_workflows():
            assert (await client.get_workflow_status(run.run_id)).status == run.status
            assert await client.get_workflow_events(run.run_id)
        assert await client.get_workflow_result("finished") == app.RECEIPT
        assert (await client.get_workflow_status("failed")).error == "Declined: no funds"
        assert [item.value async for item in client.stream_workflow("finished")] == ["audited"]
        assert len(await client.list_workflows(search={"customer": "acme"})) == 4
        assert [gate.run_id for gate in await client.list_approvals()] == ["approval"]
        assert (await client.get_schedule("leap-day")).cron == "0 9 29 2 *"
        assert [r.status for r in await client.list_workflows(schedule_id="leap-day")] == [
            "SUCCESS"
        ]


async def test_stored_runs_go_on_without_repeating_a_step(stored_url, app):
    app.declines["card"] = False
    async with Client(stored_url) as client:
        await client.pause_schedule("leap-day")  # or it would catch up, depending on the date
    async with Client(stored_url, auto_start_worker=True) as client:
        assert await client.get_workflow_result("pending", 30) == app.RECEIPT
        app.effects.clear()
        (child,) = await client.list_workflows(parent_run_id="parent")
        await client.signal_workflow("waiting", "shipped", "by post")
        await client.signal_workflow(child.run_id, "shipped", "by sea")
        await client.signal_workflow("spec", "signed", "yes")
        await client.approve_workflow("approval")
        await client.resume_workflow("failed")
        runs = "waiting", "parent", "spec", "approval", "failed"
        results = [await client.get_workflow_result(run_id, 30) for run_id in runs]
        assert results == [app.RECEIPT, app.RECEIPT, "yes", True, "charged"]
        assert await client.query_workflow("continued", "read") == 16
    assert sorted(app.effects) == ["by post", "by sea"]
