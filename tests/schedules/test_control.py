"""Making, changing, pausing and deleting schedules, by the client and in code."""

import asyncio
from datetime import timedelta

import pytest

from perdure import InvalidInput, ScheduleNotFound, Window, Worker, schedule, workflow
from perdure.model import timing
from perdure.store.sql.dialect import Database
from perdure.store.sql.sqlite import Sqlite
from tests.support.waiting import eventually, reaches


async def test_without_an_id_only_a_different_definition_is_a_second_schedule(sqlite_client, quick):
    definitions = [
        {"cron": "@daily"},
        {"cron": "@daily", "timezone": "Asia/Tokyo"},
        {"cron": "@daily", "input_data": {"n": 1}},
        {"interval": 1_234_567},
        {"interval": 1_234_568},
        {"window": Window(start="09:00:15")},
        {"window": Window(start="09:00:30")},
    ]
    ids = [await sqlite_client.schedule_workflow(quick, **given) for given in definitions * 2]
    assert ids[: len(definitions)] == ids[len(definitions) :]
    assert len(await sqlite_client.list_schedules()) == len(definitions)


async def test_an_update_keeps_an_intervals_phase(ticks, quick):
    await ticks.client.schedule_workflow(quick, interval=3600, schedule_id="s")
    first = (await ticks.info()).next_run_at
    ticks.clock.skip(100)
    await ticks.client.schedule_workflow(quick, None, {"n": 2}, interval=3600, schedule_id="s")
    assert ((await ticks.info()).next_run_at, (await ticks.info()).input_data) == (first, {"n": 2})
    await ticks.client.schedule_workflow(quick, interval=7200, schedule_id="s")
    assert (await ticks.info()).next_run_at == first + timedelta(hours=1)


async def test_many_that_store_one_new_schedule_agree_on_its_phase(ticks, quick):
    async def store():
        await ticks.client.schedule_workflow(quick, interval=3600, schedule_id="s")
        return (await ticks.info()).next_run_at

    assert len(set(await asyncio.gather(*(store() for _ in range(8))))) == 1


async def test_a_pause_skips_ticks_but_not_a_trigger(ticks, quick):
    client = ticks.client
    await ticks.add(quick, catchup="all")
    await client.pause_schedule("s", "audit")
    async with ticks.worker():
        ticks.clock.skip(120)
        await reaches(client, await client.trigger_schedule("s"), "SUCCESS")
        info = await ticks.info()
        assert (info.paused, info.pause_reason, info.next_run_at) == (True, "audit", None)
        await client.resume_schedule("s")
        history = await ticks.next_minute("SKIPPED", "SKIPPED", "SUCCESS", "SUCCESS")
        assert "paused: audit" in history[0].reason


async def test_a_delete_cancels_queued_runs_and_lets_the_active_one_end(ticks, gated):
    client = ticks.client
    await ticks.add(gated)
    active, queued = [await client.trigger_schedule("s") for _ in range(2)]
    await client.delete_schedule("s")
    async with ticks.worker():
        ticks.clock.skip(60)
        await client.signal_workflow(active, "go")
        await reaches(client, active, "SUCCESS")
    runs = {run.run_id: run.status for run in await client.list_workflows()}
    assert runs == {active: "SUCCESS", queued: "CANCELLED"}
    assert await client.list_schedules() == []


@pytest.mark.parametrize("verb", ["get", "pause", "resume", "trigger", "delete"])
async def test_an_unknown_id_is_an_error_that_suggests_a_known_one(sqlite_client, quick, verb):
    await sqlite_client.schedule_workflow(quick, "@daily", schedule_id="nightly")
    with pytest.raises(ScheduleNotFound, match="'nightly'"):
        await getattr(sqlite_client, f"{verb}_schedule")("nigthly")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"overlap": "wait"}, "skip, queue, cancel"),
        ({"catchup": "some"}, "none, latest, all"),
        ({"max_instances": 0}, "max_instances"),
        ({"pause_after_failures": 0}, "pause_after_failures"),
        ({"cooldown": 5}, "needs pause_after_failures"),
        ({"time_zone": "UTC"}, "'timezone'"),
        ({"schedule_id": "x" * 161}, "160"),
        ({"input_data": {"n": "one"}}, "int"),
    ],
)
async def test_a_wrong_option_is_refused_in_code_and_by_the_client(sqlite_client, options, named):
    @workflow
    async def job(n: int = 0):
        pass

    with pytest.raises(InvalidInput, match=named):
        schedule("@daily", **options)(job)
    with pytest.raises(InvalidInput, match=named):
        await sqlite_client.schedule_workflow(job, "@daily", **options)
    assert await sqlite_client.list_schedules() == []


def deploy(cron=None):
    @workflow
    async def s():
        pass

    return schedule(cron)(s) if cron else s


async def test_declaring_again_updates_a_schedule_and_keeps_it_paused(ticks):
    deploy("* * * * *")
    async with ticks.worker():
        await ticks.next_minute("SUCCESS")
    await ticks.client.pause_schedule("s")
    deploy("5 * * * *")
    async with ticks.worker():
        (info,) = await ticks.client.list_schedules()
        assert (info.schedule_id, info.cron, info.paused) == ("s", "5 * * * *", True)


async def test_a_restart_catches_up_on_a_declared_schedule(ticks):
    deploy("* * * * *")
    async with ticks.worker():
        ...
    ticks.clock.skip(120)
    async with ticks.worker():
        await ticks.are("SKIPPED", "SUCCESS")


async def test_a_schedule_taken_off_its_workflow_is_deleted_but_a_clients_is_kept(ticks):
    await ticks.client.schedule_workflow(deploy("* * * * *"), "@daily", schedule_id="kept")
    async with ticks.worker():
        assert len(await ticks.client.list_schedules()) == 2
    deploy()
    async with ticks.worker():
        assert [info.schedule_id for info in await ticks.client.list_schedules()] == ["kept"]


async def test_a_declared_schedule_fires_only_while_a_worker_has_its_code(ticks, quick):
    async def problem():
        return (await ticks.info()).problem

    deploy("* * * * *")
    async with ticks.worker():
        ...
    async with ticks.worker().register([quick]):
        ticks.clock.skip(60)
        assert "declares" in await eventually(problem)
        assert await ticks.history() == []
        async with ticks.worker():
            await ticks.are("SUCCESS")
            assert await problem() is None


async def test_a_lease_that_only_looks_lapsed_costs_no_schedule(ticks, monkeypatch):
    async with ticks.worker().register([deploy("* * * * *")]):
        await ticks.client.pause_schedule("s")
        for database in Database, Sqlite:
            monkeypatch.setattr(database, "last_seen", lambda *_: 1)
        async with ticks.worker().register([deploy()]):
            assert (await ticks.info()).paused


async def test_a_zone_that_a_worker_lacks_pauses_only_that_schedule(ticks, quick, monkeypatch):
    monkeypatch.setattr(timing, "_zone_name", str)
    with monkeypatch.context() as newer_machine:
        newer_machine.setattr(timing, "zone_of", lambda _: timing.to_datetime(0).tzinfo)
        await ticks.client.schedule_workflow(
            quick, "* * * * *", timezone="New/Zone", schedule_id="z"
        )
    await ticks.add(quick)
    async with ticks.worker():
        await ticks.next_minute("SUCCESS")
    assert "New/Zone" in (await ticks.client.get_schedule("z")).pause_reason


async def test_a_worker_for_one_run_fires_nothing(ticks, quick):
    await ticks.add(quick)
    ticks.clock.skip(60)
    run_id = await ticks.client.start_workflow(quick)
    async with Worker(ticks.url).serve_only(run_id):
        await reaches(ticks.client, run_id, "SUCCESS")
    assert await ticks.history() == []
