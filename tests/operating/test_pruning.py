import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from perdure import (
    Client,
    InvalidInput,
    RunNotFound,
    Worker,
    WorkflowFailed,
    activity,
    workflow,
)
from perdure.model.errors import AccessDenied
from perdure.model.operating import Bookmark
from perdure.model.status import Status
from perdure.model.writes import Effects, Outcome, Resume, Tie
from perdure.specs.logs import log_path
from perdure.store.sql import pruning, schema
from tests.store.helpers import claim, holding, opened, outcome, start, turn
from tests.support.api import local_server
from tests.support.waiting import eventually, reaches

# What a deployment has however many runs it has had. Any other table must be emptied by pruning.
NOT_PER_RUN = {
    *(schema.LANES, schema.LIMITS, schema.TURNS, schema.SCHEDULES, schema.PRUNED),
    *(schema.WORKERS, schema.DEFINITIONS, schema.SPECS, schema.KEYS, schema.SCHEMA),
}
PER_RUN = [table for table in schema.TABLES if table not in NOT_PER_RUN]


@pytest.fixture(autouse=True)
def _logs_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_LOGS_DIR", str(tmp_path / "logs"))


@pytest.fixture
async def store(db_url):
    async with opened(db_url) as store:
        yield store


@pytest.fixture
async def admin(db_url):
    async with Client(db_url) as client:
        yield client


@pytest.fixture
def brief():
    @workflow
    async def brief(fails: bool = False):
        if fails:
            raise ValueError("as asked")

    return brief


async def count(store, table):
    sql = f"SELECT COUNT(*) FROM {table.name}"
    return (await store.database.read(lambda session: session.fetch(sql)))[0][0]


async def stored(client):
    return {run.run_id for run in await client.list_workflows()}


async def family(store, top, child, grandchild):
    """Three generations named after their statuses' places: `top`, `child` and `grandchild`."""
    await store.commit([start("top")])
    for status, below in (top, "child"), (child, "grandchild"), (grandchild, None):
        (held,) = await claim(store)
        children = [start(below, parent=held.run_id, root="top", tie=Tie.NONE)] if below else []
        await store.commit([turn(held, status=status, effects=Effects(children=children))])


async def test_every_table_that_grows_with_runs_is_emptied_of_the_old_run_alone(store, admin):
    old, live = await holding(store, "old", "unfinished")
    await store.commit([turn(old, status=Status.SUCCESS)])
    for table in set(PER_RUN) - {schema.RUNS, schema.JOURNAL}:
        for run_id, number in ("old", 1), (live.run_id, 2**60):
            values = {"name": run_id, "text": run_id, "integer": number, "bytes": b"x"}
            row = [values[column.type] for column in table.columns.values()]
            await store.database.write(lambda s, table=table, row=row: s.insert(table, [row]))
    before = [await count(store, table) for table in PER_RUN]

    preview = await admin.prune(0, dry_run=True)
    assert [await count(store, table) for table in PER_RUN] == before
    assert await admin.prune(0) == preview
    assert (preview.runs, preview.skipped_ticks) == (1, 1)
    assert {t.name: await count(store, t) for t in PER_RUN} == {t.name: 1 for t in PER_RUN}
    assert await stored(admin) == {"unfinished"}


async def test_only_runs_that_ended_long_enough_ago_go(store, admin, monkeypatch):
    monkeypatch.setattr(pruning, "_PAGE", 2)
    ends = {f"{s} {n}": s for s in ("SUCCESS", "FAILED", "CANCELLED") for n in range(3)}
    stays = {status: status for status in ("RUNNING", "WAITING", "SUSPENDED")}
    held = await holding(store, *ends, *stays)
    await store.commit([turn(run, status=Status((ends | stays)[run.run_id])) for run in held])
    await store.commit([start("PENDING")])

    assert (await admin.prune(timedelta(hours=1))).runs == 0  # though they began in 1970
    assert (await admin.prune(0, dry_run=True)).runs == (await admin.prune(0)).runs == 9
    assert await stored(admin) == {*stays, "PENDING"}
    with pytest.raises(RunNotFound):
        await admin.get_workflow_status("SUCCESS 0")


@pytest.mark.parametrize("unfinished", range(3))
async def test_a_family_stays_whole_while_any_of_it_is_unfinished(store, admin, unfinished):
    await family(store, *(Status.SUSPENDED if n == unfinished else Status.FAILED for n in range(3)))
    assert (await admin.prune(0)).runs == 0
    assert await stored(admin) == {"top", "child", "grandchild"}


async def test_a_family_too_large_for_a_batch_goes_whole(store, admin, monkeypatch):
    monkeypatch.setattr(pruning, "_BATCH_WEIGHT", 7)
    await family(store, *[Status.SUCCESS] * 3)
    await store.commit([turn(run, status=Status.SUCCESS) for run in await holding(store, "z")])
    swept = await store.prune(store.now() + 1, Bookmark(stage=2), False)
    assert swept.run_ids == ["top", "child", "grandchild"]
    assert (await admin.prune(0)).runs == 1


@pytest.mark.parametrize("resumed", ["top", "grandchild"])
async def test_a_resume_between_finding_and_deleting_saves_the_family(
    store, admin, monkeypatch, resumed
):
    await family(store, *[Status.FAILED] * 3)
    own = (await admin._open()).store
    transact = own._in_ledger

    async def resume_first(work):
        assert await outcome(store, Resume(resumed, 1)) is Outcome.DONE
        return await transact(work)

    monkeypatch.setattr(own, "_in_ledger", resume_first)
    assert (await admin.prune(0)).runs == 0
    assert await stored(admin) == {"top", "child", "grandchild"}


async def test_a_run_resumed_at_the_same_moment_is_either_whole_or_not_found(
    store, admin, monkeypatch
):
    monkeypatch.setattr(pruning, "_PAGE", 4)
    ids = [f"run {n:02}" for n in range(24)]
    await store.commit([turn(run, status=Status.FAILED) for run in await holding(store, *ids)])

    async def resume_all():
        return [i for i in ids[::-1] if await outcome(store, Resume(i, 1)) is Outcome.DONE]

    *prunings, resumed = await asyncio.gather(admin.prune(0), admin.prune(0), resume_all())
    assert sum(pruned.runs for pruned in prunings) == len(ids) - len(resumed)
    assert await stored(admin) == set(resumed)
    assert await count(store, schema.JOURNAL) == 3 * len(resumed)


async def test_a_parent_finishes_with_its_childs_result_after_a_pruning(sqlite_client):
    calls = []

    @activity
    async def charge():
        calls.append("charge")
        return 7

    @workflow
    async def payment():
        return await charge()

    @workflow
    async def order(ctx):
        return await payment() + await ctx.wait_for_signal("go")

    client = sqlite_client
    run_id = await client.start_workflow(order)
    await eventually(lambda: client.list_workflows("SUCCESS"))
    assert (await client.prune(0)).runs == 0
    await client.signal_workflow(run_id, "go", 1)
    assert (await client.get_workflow_result(run_id), calls) == (8, ["charge"])
    assert (await client.prune(0)).runs == 2


async def test_a_backfill_never_runs_a_pruned_tick_again(client, brief):
    day, options = timedelta(days=1), {"schedule_id": "daily"}
    first = datetime(2020, 1, 10, tzinfo=UTC)
    await client.schedule_workflow(brief, "0 0 * * *", **options)
    for tick in await client.backfill_schedule("daily", first, first + day):
        await client.get_workflow_result(tick.run_id)
    assert (await client.prune(0)).runs >= 2
    await client.delete_schedule("daily")
    await client.schedule_workflow(brief, "0 0 * * *", **options)

    with pytest.raises(InvalidInput, match=r"2020-01-10.* were pruned"):
        await client.backfill_schedule("daily", first + day, first + 2 * day)
    assert len(await client.backfill_schedule("daily", first - 2 * day, first - day)) == 2


async def test_a_run_stays_while_its_schedule_has_yet_to_pass_its_tick(sqlite_url, brief):
    async with Client(sqlite_url) as client:
        await client.schedule_workflow(brief, interval=1, schedule_id="often", catchup="all")
        long_ago = datetime.now(UTC)
        tick, *_ = await eventually(
            lambda: client.backfill_schedule("often", long_ago, datetime.now(UTC))
        )
        await client.cancel_workflow(tick.run_id)
        assert (await client.prune(0)).runs == 0


async def test_a_pruned_failure_still_counts_for_the_breaker(client, brief):
    await client.schedule_workflow(
        brief, "0 0 1 1 *", {"fails": True}, schedule_id="yearly", pause_after_failures=2
    )
    for _ in range(2):
        await reaches(client, await client.trigger_schedule("yearly"), "FAILED")
        assert (await client.prune(0)).runs == 1
    assert (await client.get_schedule("yearly")).paused


async def test_step_logs_go_with_their_run_and_other_files_stay(sqlite_client, brief, tmp_path):
    def write_log(run_id):
        path = tmp_path / log_path(run_id, "pull", 1)
        path.parent.mkdir(parents=True)
        path.touch()
        return path

    for run_id in "../Old", "shared":
        await sqlite_client.run_workflow(brief, run_id=run_id)
    await sqlite_client.start_workflow(brief, run_id="later", delay=3600)
    old, shared, later = map(write_log, ["../Old", "shared", "later"])
    (notes := shared.with_name("notes.txt")).touch()

    await sqlite_client.prune(0, dry_run=True)
    assert old.exists()
    await sqlite_client.prune(0)
    assert [p.exists() for p in (old.parent, shared, notes, later)] == [False, False, True, True]


async def test_a_worker_prunes_only_with_a_policy(sqlite_url, brief):
    async with Client(sqlite_url) as client:
        async with Worker(sqlite_url):
            with pytest.raises(WorkflowFailed):
                await client.run_workflow(brief, {"fails": True}, run_id="done")
            await client.start_workflow(brief, run_id="later", delay=3600)
        assert await stored(client) == {"done", "later"}

        async def only_the_unfinished_run_is_left():
            return await stored(client) == {"later"}

        async with Worker(sqlite_url, retention=0.05):
            await eventually(only_the_unfinished_run_is_left)
            await client.start_workflow(brief)
            await eventually(only_the_unfinished_run_is_left)


async def test_through_a_server_only_an_admin_prunes(sqlite_url, sqlite_client, brief):
    await sqlite_client.run_workflow(brief)
    roles = "viewer", "client", "worker", "admin"
    keys = {role: await sqlite_client.create_key(role, role) for role in roles}
    async with local_server(sqlite_url) as url:
        for role in roles[:-1]:
            async with Client(server_url=url, api_key=keys[role]) as remote:
                with pytest.raises(AccessDenied):
                    await remote.prune(0)
        with pytest.raises(AccessDenied, match="retention"):
            await Worker(server_url=url, api_key=keys["worker"], retention=60).start()
        async with Client(server_url=url, api_key=keys["admin"]) as remote:
            assert (await remote.prune(0)).runs == 1


async def test_the_command_previews_deletes_and_wants_a_unit(
    processes, sqlite_url, sqlite_client, brief
):
    def prune(*words):
        return processes.run("-m", "perdure", "--db", sqlite_url, "prune", "--older-than", *words)

    await sqlite_client.run_workflow(brief)
    refused = prune("30")
    assert (refused.returncode, "needs a unit" in refused.stderr) == (2, True)
    assert prune("0s", "--dry-run").stdout == "Would delete 1 run and 0 skipped ticks.\n"
    assert prune("0s", "--json").stdout.replace(" ", "") == '{"runs":1,"skipped_ticks":0}\n'
    assert await stored(sqlite_client) == set()
