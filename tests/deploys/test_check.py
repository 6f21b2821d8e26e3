import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from perdure import (
    AccessDenied,
    Client,
    PerdureError,
    RetryPolicy,
    SpecBuilder,
    StoreError,
    Worker,
    activity,
    workflow,
)
from perdure.client.checking import check
from perdure.store.sql import inspecting
from perdure.store.sql.schema import TABLES
from perdure.store.url import locate
from tests.support.api import local_server
from tests.support.waiting import eventually, reaches


def checked(url=None, server=None, key=None):
    return check(locate(url, server, key))


class Shop:
    def __init__(self):
        self.effects = []

        @activity
        async def charge(cents: int) -> None:
            self.effects.append(cents)

        @activity
        async def screen() -> None:
            self.effects.append("screen")

        self.charge, self.screen = charge, screen

    def deploy(self, change=None, **options):
        @workflow(**options)
        async def order(ctx, cents: int):
            if change == "new step" or (change == "patched" and ctx.patched("screen")):
                await self.screen()
            if change != "removed step":
                await self.charge(cents + (change == "large orders" and cents > 100))
            if change == "typo":
                raise NameError("name 'recipt' is not defined")
            await ctx.wait_for_signal("shipped")
            if change == "later step":
                await self.screen()

        return order

    async def fill(self, url, amounts=(1, 200, 300), **options):
        async with Client(url, auto_start_worker=True) as client:
            order = self.deploy(**options)
            for cents in amounts:
                await client.start_workflow(order, {"cents": cents}, run_id=f"r{cents}")
            for cents in amounts:
                await reaches(client, f"r{cents}", "WAITING")
        self.effects.clear()


@pytest.fixture
def shop():
    return Shop()


@pytest.mark.parametrize("change", [None, "patched", "later step"])
async def test_a_safe_change_is_fine(sqlite_url, shop, change):
    await shop.fill(sqlite_url)
    shop.deploy(change)
    report = await checked(sqlite_url)
    assert (report.fine, report.diverging, report.missing, shop.effects) == (3, [], [], [])


@pytest.mark.parametrize(
    ("change", "cause", "runs", "line"),
    [
        ("new step", "it calls screen in place of charge", 3, "self.screen()"),
        ("removed step", "it no longer calls charge", 3, "wait_for_signal"),
        ("large orders", "it calls charge with other arguments", 2, "self.charge("),
        ("typo", "it now raises NameError", 3, "recipt"),
    ],
)
async def test_runs_that_diverge_are_grouped_by_cause_and_line(
    sqlite_url, shop, change, cause, runs, line
):
    await shop.fill(sqlite_url)
    shop.deploy(change)
    report = await checked(sqlite_url)
    (group,) = report.diverging
    assert (group.cause, group.count, report.fine, shop.effects) == (cause, runs, 3 - runs, [])
    assert group.run_ids == ["r1", "r200", "r300"][-runs:]
    file, _, number = group.where.rpartition(":")
    with open(file) as source:
        assert line in source.readlines()[int(number) - 1]


async def test_a_waiting_start_whose_input_no_longer_fits_diverges(sqlite_url, shop):
    async with Client(sqlite_url) as client:
        await client.start_workflow(shop.deploy(), {"cents": 1})
    assert (await checked(sqlite_url)).fine == 1

    @workflow
    async def order(cents: int, currency: str): ...

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("perdure.client.checking.registry._by_name", {("workflow", "order"): [order]})
        (group,) = (await checked(sqlite_url)).diverging
    assert "currency" in group.example


async def test_runs_without_code_are_told_apart(sqlite_url, shop):
    shop.deploy(version=2)
    async with Client(sqlite_url) as client:
        await client.start_workflow("order", {"cents": 1}, version=1, allow_unknown=True)
        await client.start_workflow("elsewhere", allow_unknown=True)
    report = await checked(sqlite_url)
    assert [(group.workflow_name, group.version, group.cause) for group in report.missing] == [
        ("order", "1", "the code lacks this version"),
        ("elsewhere", None, "the code lacks this workflow"),
    ]


async def test_specs_children_remote_steps_and_retries_are_fine(sqlite_url, shop):
    order, spec = shop.deploy(), SpecBuilder("flow")
    spec.task("charge", 5)
    spec.sleep(3600)

    @workflow
    async def parent(ctx):
        await asyncio.gather(order(7), ctx.execute_activity("elsewhere"))

    @workflow(retry_policy=RetryPolicy(initial_delay=3600, max_delay=3600))
    async def flaky():
        await shop.charge(9)
        raise ConnectionError

    async with Client(sqlite_url, auto_start_worker=True) as client:
        await client.deploy_spec(spec)
        for target in "flow", parent, flaky:
            await reaches(client, await client.start_workflow(target), "WAITING")
        await eventually(lambda: client.list_workflows("WAITING", "order"))
        report = await checked(sqlite_url)
    assert (report.fine, report.diverging, report.missing) == (4, [], [])


async def test_a_damaged_journal_is_reported_and_the_rest_are_checked(sqlite_url, shop, tmp_path):
    await shop.fill(sqlite_url)
    with closing(sqlite3.connect(tmp_path / "perdure.db")) as database, database:
        database.execute("UPDATE perdure_journal SET body = x'7b' WHERE run_id = 'r1'")
    report = await checked(sqlite_url)
    assert (report.fine, [group.run_ids for group in report.diverging]) == (2, [["r1"]])


async def test_code_that_never_awaits_ends_the_check(sqlite_url, shop, monkeypatch):
    await shop.fill(sqlite_url)
    monkeypatch.setattr("perdure.worker.watchdog.PATIENCE_SECONDS", 1)

    def spin(cents):
        while True:
            pass

    shop.charge = spin
    with pytest.raises(PerdureError, match=r"without awaiting, at .*test_check.py"):
        await checked(sqlite_url)


async def rows(url):
    async def read(session):
        return [
            sorted(map(repr, await session.fetch(f"SELECT * FROM {table.name}")))
            for table in TABLES
        ]

    async with Client(url) as client:
        return await client._link.store._read(read)


async def test_each_run_is_checked_once_and_no_row_changes(db_url, shop, monkeypatch):
    assert not (await checked(db_url)).has_database
    assert not (await checked(db_url)).has_database  # so the first one made no tables
    await shop.fill(db_url, range(7))
    async with Client(db_url) as client:
        await client.start_workflow("order", {"cents": 1})
        async with Worker(db_url).serve_only("r0"):
            await client.signal_workflow("r0", "shipped")
            await client.get_workflow_result("r0")
    monkeypatch.setattr(inspecting, "_PAGE_BYTES", 500)
    shop.deploy("new step")
    before = await rows(db_url)
    report = await checked(db_url)
    assert (report.fine, report.diverging[0].run_ids) == (1, [f"r{n}" for n in range(1, 7)])
    assert await rows(db_url) == before


def files(folder):
    paths = (path for path in folder.rglob("*") if not path.name.endswith("-shm"))
    return {path.name: path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.parametrize("state", ["absent", "another application's", "closed", "crashed"])
async def test_no_file_is_made_or_changed(sqlite_url, shop, tmp_path, state):
    folder = tmp_path / "a copy #1%"
    folder.mkdir()
    if state == "another application's":
        with closing(sqlite3.connect(folder / "perdure.db")) as database:
            database.execute("CREATE TABLE users (name)")
    elif state == "closed":
        await shop.fill(sqlite_url)
        shutil.copy(tmp_path / "perdure.db", folder)
    elif state == "crashed":
        async with Client(sqlite_url):
            await shop.fill(sqlite_url)
            for name in "perdure.db", "perdure.db-wal":
                shutil.copy(tmp_path / name, folder)
    before = files(folder)
    report = await checked(f"sqlite:///{folder}/perdure.db")
    assert report.fine == (3 if state in ("closed", "crashed") else 0)
    assert files(folder) == before


async def test_a_file_that_is_no_database_is_an_error(sqlite_url, tmp_path):
    (tmp_path / "perdure.db").write_text("notes " * 100)
    with pytest.raises(StoreError, match="not a database"):
        await checked(sqlite_url)


async def test_through_a_server_it_takes_an_admin_key(sqlite_url, shop):
    await shop.fill(sqlite_url)
    async with Client(sqlite_url) as client, local_server(sqlite_url) as url:
        admin, other = [await client.create_key(role, role) for role in ("admin", "client")]
        assert (await checked(None, url, admin)).fine == 3
        with pytest.raises(AccessDenied):
            await checked(None, url, other)


ORDERS = """\
import asyncio, time
from perdure import activity, workflow

@activity
async def charge(cents: int, token: str): ...

@workflow
async def order(ctx):
    print("ordering", time.time())
    await charge({cents}, ctx.metadata["token"])
    await asyncio.sleep(3600)
"""


async def test_the_command_gates_a_deploy(sqlite_url, processes):
    def perdure(*arguments):
        code = "--import-workflows", "orders.py"
        return processes.run("-B", "-m", "perdure", "--db", sqlite_url, *arguments, *code)

    processes.write("orders.py", ORDERS.format(cents=1))
    worker = processes.start(
        "-B", "-m", "perdure", "--db", sqlite_url, "worker", "--import-workflows", "orders.py"
    )
    async with Client(sqlite_url) as client:
        start = {"metadata": {"token": "tok-0123456789"}, "allow_unknown": True}
        await reaches(client, await client.start_workflow("order", run_id="A1", **start), "WAITING")
        await client.start_workflow("elsewhere", **start)
    worker.kill()
    passed = perdure("check", "--allow-missing", "--json")
    report = json.loads(passed.stdout)
    assert (passed.returncode, report["fine"], len(report["missing"])) == (0, 1, 1)
    assert perdure("check").returncode == 1
    processes.write("orders.py", ORDERS.format(cents=2))
    failed = perdure("check", "--allow-missing")
    assert failed.returncode == 1
    assert failed.stdout.startswith("0 fine; 1 diverge at orders.py:10; 1 without code\n")
    assert 'Recorded: activity charge("cents":1,"token":"***") as step 1' in failed.stdout
    assert "warning: orders.py:9: in order, time.time() reads the clock" in failed.stdout
