"""What a tick does: overlaps, missed ticks, backfill and the breaker."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Client, InvalidInput, RetryPolicy, Worker, activity, current_activity, workflow
from tests.support.waiting import eventually, reaches

OK, FAILED, SKIPPED, WAITING, PENDING = "SUCCESS", "FAILED", "SKIPPED", "WAITING", "PENDING"


def minute(number):
    return datetime(2027, 6, 1, 12, tzinfo=UTC) + timedelta(minutes=number)


async def test_a_run_and_its_steps_know_their_schedule_and_tick(ticks):
    @activity
    async def step():
        return current_activity().schedule_id, current_activity().scheduled_for

    @workflow(searchable=["region"])
    async def report(ctx, region: str):
        return region, ctx.schedule_id, ctx.scheduled_for, await step()

    await ticks.add(report, {"region": "eu"})
    async with ticks.worker():
        (tick,) = await ticks.next_minute(OK)
    result = await ticks.client.get_workflow_result(tick.run_id)
    assert result == ("eu", "s", minute(1), ("s", minute(1)))
    for filters in {"schedule_id": "s"}, {"search": {"region": "eu"}}:
        assert [run.run_id for run in await ticks.client.list_workflows(**filters)] == [tick.run_id]


@pytest.mark.parametrize(("catchup", "runs"), [("none", 0), ("latest", 1), ("all", 10)])
async def test_ten_missed_ticks_make_what_catchup_says_and_the_rest_show(
    ticks, quick, catchup, runs
):
    await ticks.add(quick, catchup=catchup)
    ticks.clock.skip(600)
    async with ticks.worker():
        history = await ticks.are(*[SKIPPED] * (10 - runs), *[OK] * runs)
        assert [tick.scheduled_for for tick in history] == [minute(n) for n in range(1, 11)]
        assert all(f"catchup={catchup}" in tick.reason for tick in history[: 10 - runs])
        await ticks.next_minute(*(tick.status for tick in history), OK)


async def test_a_year_of_missed_ticks_is_summed_up(ticks, quick):
    await ticks.add(quick)
    ticks.clock.skip(365 * 86_400)
    async with ticks.worker():
        history = await ticks.are(*[SKIPPED] * 101, OK)
    assert history[0].scheduled_for == minute(1)
    assert "all ticks up to 2028-05-31" in history[0].reason


async def test_a_tick_beyond_max_instances_is_skipped_and_names_the_run_in_its_way(ticks, gated):
    await ticks.add(gated, max_instances=2)
    async with ticks.worker():
        await ticks.next_minute(WAITING)
        await ticks.next_minute(WAITING, WAITING)
        first, _, skipped = await ticks.next_minute(WAITING, WAITING, SKIPPED)
        assert first.run_id in skipped.reason
        await ticks.release(first)
        await ticks.are(OK, WAITING, SKIPPED)
        await ticks.next_minute(OK, WAITING, SKIPPED, WAITING)


async def test_queued_ticks_start_in_order_as_soon_as_there_is_room(ticks, gated):
    await ticks.add(gated, overlap="queue")
    async with ticks.worker():
        await ticks.next_minute(WAITING)
        await ticks.next_minute(WAITING, PENDING)
        await ticks.next_minute(WAITING, PENDING, PENDING)
        first, second, third, _ = await ticks.next_minute(WAITING, PENDING, PENDING, PENDING)
        await ticks.client.cancel_workflow(third.run_id)
        await ticks.release(first)
        await ticks.are(OK, WAITING, "CANCELLED", PENDING)
        await ticks.release(second)
        await ticks.are(OK, OK, "CANCELLED", WAITING)


async def test_with_overlap_cancel_the_new_run_starts_after_the_old_ones_clean_up(ticks):
    seen = []

    @activity
    async def note(what: str):
        seen.append((what, current_activity().scheduled_for.minute))

    @workflow
    async def endless():
        await note("begin")
        try:
            await asyncio.sleep(86_400)
        finally:
            await note("clean up")

    await ticks.add(endless, overlap="cancel")
    async with ticks.worker():
        await ticks.next_minute(WAITING)
        await ticks.next_minute("CANCELLED", WAITING)
    assert seen == [("begin", 1), ("clean up", 1), ("begin", 2)]


async def test_a_suspended_run_that_blocks_a_schedule_is_flagged(ticks):
    pauses = [3600]

    @workflow
    async def changing(ctx):
        await asyncio.wait_for(ctx.wait_for_signal("go"), pauses[0])

    await ticks.add(changing)
    async with ticks.worker():
        (first,) = await ticks.next_minute(WAITING)
    pauses[0] = 7200
    async with ticks.worker():
        await ticks.release(first)
        await ticks.are("SUSPENDED")
        _, skipped = await ticks.next_minute("SUSPENDED", SKIPPED)
        assert f"{first.run_id} is suspended" in skipped.reason
        assert first.run_id in (await ticks.info()).problem
        await ticks.client.cancel_workflow(first.run_id)
        await ticks.next_minute("CANCELLED", SKIPPED, WAITING)
        assert (await ticks.info()).problem is None


async def test_a_backfill_runs_only_what_is_missing_or_failed(ticks, brittle):
    await ticks.add(brittle)
    async with ticks.worker():
        await ticks.next_minute(FAILED)
        brittle.broken = False
        await ticks.next_minute(FAILED, OK)
        span = "s", minute(-1), minute(500)
        planned = await ticks.client.backfill_schedule(*span, dry_run=True)
        assert [(tick.scheduled_for, tick.action) for tick in planned] == [
            *((minute(-1), "start"), (minute(0), "start"), (minute(1), "resume"))
        ]
        assert [tick.status for tick in await ticks.history()] == [FAILED, OK]
        assert await ticks.client.backfill_schedule(*span) == planned
        await ticks.are(OK, OK, OK, OK)
        assert await ticks.client.backfill_schedule(*span) == []


async def test_a_backfilled_tick_no_longer_shows_as_skipped(ticks, quick):
    await ticks.add(quick, catchup="none")
    ticks.clock.skip(120)
    async with ticks.worker():
        await ticks.are(SKIPPED, SKIPPED)
        await ticks.client.backfill_schedule("s", minute(2), minute(2))
        await ticks.are(SKIPPED, OK)


async def test_deleting_a_schedule_ends_a_failed_run_that_a_backfill_had_queued(ticks, brittle):
    await ticks.add(brittle)
    async with ticks.worker():
        (failed,) = await ticks.next_minute(FAILED)
    first, _ = await ticks.client.backfill_schedule("s", minute(0), minute(1))
    await ticks.client.delete_schedule("s")
    async with ticks.worker():
        await reaches(ticks.client, failed.run_id, "CANCELLED")
        await reaches(ticks.client, first.run_id, FAILED)


async def test_a_backfill_of_a_wrong_span_is_refused_whole(ticks, quick):
    await ticks.client.schedule_workflow(quick, interval=1, schedule_id="s")
    for start, named in [
        (minute(1), "after its end"),
        (minute(-(10**6)), "at most"),
        (datetime(2027, 1, 1), "time zone"),
    ]:
        with pytest.raises(InvalidInput, match=named):
            await ticks.client.backfill_schedule("s", start, minute(0))
    assert await ticks.history() == []


async def test_the_breaker_counts_failures_in_a_row_and_says_why(ticks, brittle):
    await ticks.add(brittle, pause_after_failures=2)
    async with ticks.worker():
        so_far = []
        for status in FAILED, OK, FAILED, FAILED:
            assert not (await ticks.info()).paused
            brittle.broken = status == FAILED
            so_far.append(status)
            await ticks.next_minute(*so_far)
        reason = (await ticks.info()).pause_reason
        assert "2 runs in a row" in reason and "the bank is closed" in reason
        ticks.clock.skip(60)
        await ticks.client.resume_schedule("s")
        await ticks.next_minute(*so_far, SKIPPED, FAILED)
        assert not (await ticks.info()).paused


async def test_after_a_cooldown_one_run_decides(ticks, brittle):
    async def cool_down():
        # Reading shows a trip at once, and a write makes sure that its time is stored.
        await ticks.client.backfill_schedule("s", minute(0), minute(0), dry_run=True)
        assert (await ticks.info()).resumes_at > ticks.clock.now()
        ticks.clock.skip(60)

        async def is_open():
            return not (await ticks.info()).paused

        await eventually(is_open)

    await ticks.add(brittle, pause_after_failures=2, cooldown=55)
    async with ticks.worker():
        await ticks.next_minute(FAILED)
        await ticks.next_minute(FAILED, FAILED)
        await cool_down()
        await ticks.next_minute(FAILED, FAILED, SKIPPED, FAILED)
        await cool_down()
        brittle.broken = False
        await ticks.next_minute(FAILED, FAILED, SKIPPED, FAILED, SKIPPED, OK)
        assert (await ticks.info()).consecutive_failures == 0


async def test_attempts_that_a_retry_makes_good_do_not_trip_the_breaker(ticks):
    @activity(retry_policy=RetryPolicy(2, initial_delay=0))
    def flaky():
        assert current_activity().attempt == 3

    await ticks.add(flaky, pause_after_failures=1)
    async with ticks.worker():
        await ticks.next_minute(OK)
        await ticks.next_minute(OK, OK)


async def test_a_queue_moves_on_while_other_schedules_are_always_due(db_url):
    @workflow
    async def tick():
        pass

    async with Client(db_url) as client:
        for number in range(40):
            await client.schedule_workflow(tick, interval=0.01, schedule_id=f"busy {number}")
        await client.schedule_workflow(tick, "@yearly", schedule_id="s")
        runs = [await client.trigger_schedule("s") for _ in range(3)]
        async with Worker(db_url):
            await reaches(client, runs[-1], OK)
