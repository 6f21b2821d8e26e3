"""Real worker processes that are killed, frozen or told to stop."""

import signal

import pytest

from perdure import WorkflowSuspended
from tests.support.processes import freeze
from tests.support.waiting import eventually, reaches

pytestmark = pytest.mark.filterwarnings("ignore::perdure.NoWorkerWarning")


async def test_after_kill_9_only_the_step_in_flight_runs_again_and_with_the_same_key(fleet):
    first = fleet.doomed_worker()
    run_id = await fleet.start("three_steps")
    await fleet.began("b")
    fleet.kill(first)
    fleet.release("b")
    fleet.worker()

    assert await fleet.result(run_id) == ["A", "B", "C"]
    assert fleet.counts() == {"a": 1, "b": 2, "c": 1}
    assert len({effect.key for effect in fleet.effects()}) == 3


async def test_on_sqlite_a_running_peer_takes_over_without_waiting_for_the_lease(sqlite_fleet):
    fleet = sqlite_fleet
    first = fleet.worker(lease=600)
    run_id = await fleet.start("three_steps")
    await fleet.began("b")
    await fleet.serving(second := fleet.worker(lease=600))
    fleet.kill(first)
    fleet.release("b")

    assert await fleet.result(run_id) == ["A", "B", "C"]
    assert [worker.pid for worker in await fleet.client.list_workers()] == [second.pid]


async def test_a_forked_child_does_not_keep_a_dead_worker_alive(sqlite_fleet):
    fleet = sqlite_fleet
    first = fleet.worker(lease=600)
    run_id = await fleet.start("forker")
    try:
        await fleet.began("forked")
        fleet.kill(first)
        fleet.release("forked")
        fleet.worker()
        assert await fleet.client.get_workflow_result(run_id, timeout=30) == "FORKED"
    finally:
        fleet.release("child")


async def test_a_worker_frozen_past_its_lease_changes_nothing_and_then_serves_again(fleet):
    frozen = fleet.worker(lease=1)
    run_id = await fleet.start("freezer")
    await fleet.began("freeze")
    freeze(frozen, fleet.url)
    second = fleet.worker()
    assert await fleet.result(run_id) == second.pid
    events = await fleet.client.get_workflow_events(run_id)
    fleet.kill(second)

    fleet.release("freeze", "b")
    frozen.send_signal(signal.SIGCONT)
    await fleet.serving(frozen)
    assert await fleet.result(await fleet.start("three_steps")) == ["A", "B", "C"]
    assert await fleet.client.get_workflow_events(run_id) == events
    assert f"after-{frozen.pid}" not in fleet.counts()


async def test_a_timer_keeps_its_deadline_across_a_kill(fleet):
    first = fleet.doomed_worker()
    run_id = await fleet.start("sleeper", seconds=1)
    await fleet.recorded(run_id, "before")
    fleet.kill(first)
    fleet.worker()

    assert await fleet.result(run_id) == 1
    events = await fleet.client.get_workflow_events(run_id)
    started, fired = [event for event in events if event.event_type.startswith("timer")]
    assert (started.event_data["due_at"] - started.timestamp).total_seconds() == 1
    assert fired.timestamp >= started.event_data["due_at"]
    assert fleet.counts()["before"] == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
async def test_a_signal_lets_running_steps_end_and_hands_the_run_on(fleet, number):
    first = fleet.worker()
    run_id = await fleet.start("three_steps")
    await fleet.began("b")
    first.send_signal(number)
    await eventually(lambda: "is stopping" in first.log.read_text())
    fleet.release("b")
    await eventually(lambda: first.poll() is not None)

    assert first.returncode == 0
    assert "Traceback" not in first.log.read_text()
    assert fleet.counts() == {"a": 1, "b": 1}
    assert await fleet.client.list_workers() == []
    fleet.worker()
    assert await fleet.result(run_id) == ["A", "B", "C"]
    assert fleet.counts() == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize("ended_by", ["a second signal", "its timeout"])
async def test_a_drain_that_is_cut_short_is_no_failure_and_no_cancel(fleet, ended_by):
    first = fleet.worker(drain=0.05 if ended_by == "its timeout" else 600)
    run_id = await fleet.start("three_steps")
    await fleet.began("b")
    first.terminate()
    if ended_by == "a second signal":
        await eventually(lambda: "is stopping" in first.log.read_text())
        first.terminate()
    await eventually(lambda: first.poll() is not None)

    assert first.returncode == 0
    assert (await fleet.client.get_workflow_status(run_id)).status == "PENDING"
    fleet.release("b")
    fleet.worker()
    assert await fleet.result(run_id) == ["A", "B", "C"]
    assert fleet.counts() == {"a": 1, "b": 2, "c": 1}


async def test_a_step_that_kills_its_worker_is_suspended_and_its_neighbours_finish(fleet):
    prefixes = [f"{number}-" for number in range(20)]
    healthy = [await fleet.start("three_steps", prefix=prefix) for prefix in prefixes]
    worker = fleet.doomed_worker()
    await fleet.began(*(f"{prefix}b" for prefix in prefixes))
    poison = await fleet.start("poison")

    async def all_stopped():
        nonlocal worker
        if worker.poll() is not None:
            # The neighbours are in flight at the first two deaths, which makes them suspects too.
            if fleet.counts()["poison"] == 2:
                fleet.release(*(f"{prefix}b" for prefix in prefixes))
            worker = fleet.doomed_worker()
        return all(run.finished_at or run.error for run in await fleet.client.list_workflows())

    await eventually(all_stopped, timeout=90)
    for prefix, run_id in zip(prefixes, healthy, strict=True):
        assert await fleet.result(run_id) == [f"{prefix}{name}" for name in "ABC"]
    with pytest.raises(WorkflowSuspended, match=r"died 5 times in a row.*end_the_process"):
        await fleet.result(poison)
    assert fleet.counts()["poison"] == 5

    fleet.release("poison")
    await fleet.client.resume_workflow(poison)
    await reaches(fleet.client, poison, "SUCCESS")
