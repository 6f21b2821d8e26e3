"""The protocol for activity workers in any language, spoken as plain HTTP."""

import asyncio
import os
import signal
import subprocess
from datetime import date
from pathlib import Path

import pytest
from aiohttp import ClientSession

from perdure import (
    BusinessError,
    Limits,
    RetryPolicy,
    Worker,
    WorkflowCancelled,
    WorkflowFailed,
    remote_activity,
    workflow,
)
from tests.engine.helpers import failure_of
from tests.remote.hosting import Server
from tests.support.waiting import reaches

EXAMPLE = Path(__file__).parents[2] / "examples" / "activity_worker.sh"


@pytest.fixture
def lease():
    return 15


@pytest.fixture
def database():
    return "sqlite"


@pytest.fixture
def server(new_database, database, tmp_path, lease):
    env = {"PERDURE_LEASE_SECONDS": str(lease)}
    with Server(new_database(database), tmp_path, env=env) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


class Stranger:
    """A worker that serves `shout`."""

    def __init__(self, session, url, key):
        self._session, self._url, self.key = session, url, key

    async def post(self, path, key=None, **body):
        headers = {"Authorization": f"Bearer {key or self.key}"}
        async with self._session.post(f"{self._url}/tasks/{path}", json=body, headers=headers) as r:
            return r.status, await r.json() if r.status != 204 else None

    async def poll(self, **options):
        status, task = await self.post("poll", **{"activities": ["shout"], **options})
        assert status in (200, 204), task
        return task

    async def report(self, task, verb, **body):
        return (await self.post(f"{task['task_id']}/{verb}", **body))[0]


@pytest.fixture
async def stranger(server):
    async with ClientSession() as session:
        yield Stranger(session, server.url, server.keys["worker"])


@pytest.fixture
async def call(server, admin):
    """`await call(*args, **options)` starts a run that calls `shout`, and gives its id."""
    calls = []

    @workflow
    async def calls_out(number: int):
        args, kwargs, options = calls[number]
        return await remote_activity("shout", **options)(*args, **kwargs)

    async def call(*args, kwargs=None, metadata=None, **options):
        calls.append((args, kwargs or {}, options))
        return await admin.start_workflow(calls_out, {"number": len(calls) - 1}, metadata=metadata)

    async with Worker(server.database_url):
        yield call


@pytest.mark.parametrize("database", ["sqlite", "postgresql", "mysql"])
async def test_a_task_is_polled_for_renewed_and_completed_once(admin, call, stranger):
    assert await stranger.poll(wait=0) is None
    polling = asyncio.create_task(stranger.poll())
    run_id = await call(2**70, date(2030, 1, 2), kwargs={"loud": True}, metadata={"user": "é"})
    task = await polling
    assert task["args"] == [2**70, "2030-01-02"] and task["kwargs"] == {"loud": True}
    assert (task["activity"], task["run_id"], task["attempt"]) == ("shout", run_id, 1)
    assert (task["metadata"], task["lease_seconds"]) == ({"user": "é"}, 15)
    assert await stranger.poll(wait=0) is None
    assert await stranger.report(task, "heartbeat") == 200
    assert await stranger.report(task, "complete", result={"n": 2**70 + 1}) == 204
    assert await stranger.report(task, "complete", result="again") == 409
    assert await stranger.report(task, "heartbeat") == 409
    assert await admin.get_workflow_result(run_id) == {"n": 2**70 + 1}


async def test_an_activity_can_be_started_alone(admin, stranger):
    await stranger.poll(wait=0)
    run_id = await admin.start_workflow("shout", {"text": "hi"})
    task = await stranger.poll()
    assert (task["args"], task["kwargs"], task["run_id"]) == ([], {"text": "hi"}, run_id)
    await stranger.report(task, "complete", result="HI")
    assert await admin.get_workflow_result(run_id) == "HI"


async def test_a_failure_is_retried_as_the_callers_policy_says(admin, call, stranger):
    run_id, tasks = await call(retry_policy=RetryPolicy(2, initial_delay=0.01)), []
    for number in range(3):
        tasks.append(await stranger.poll())
        assert await stranger.report(tasks[-1], "fail", message=f"fault {number}") == 204
    assert [task["attempt"] for task in tasks] == [1, 2, 3]
    assert len({task["idempotency_key"] for task in tasks}) == 1
    assert "fault 2" in str(await failure_of(admin.get_workflow_result(run_id)))
    assert await stranger.poll(wait=0) is None


async def test_a_retry_waits_for_its_delay_and_can_be_cancelled_meanwhile(admin, call, stranger):
    run_id = await call(retry_policy=RetryPolicy(1, initial_delay=3600, max_delay=3600))
    await stranger.report(await stranger.poll(), "fail")
    assert await stranger.poll(wait=0.1) is None
    await admin.cancel_workflow(run_id)
    with pytest.raises(WorkflowCancelled):
        await admin.get_workflow_result(run_id)
    assert await stranger.poll(wait=0.1) is None


async def test_a_named_failure_is_a_business_error_and_is_not_retried(admin, call, stranger):
    run_id = await call(retry_policy=RetryPolicy(5, initial_delay=0))
    await stranger.report(await stranger.poll(), "fail", name="Hoarse", details={"days": 2})
    error = await failure_of(admin.get_workflow_result(run_id))
    assert isinstance(error, BusinessError)
    assert (error.name, error.details) == ("Hoarse", {"days": 2})


async def test_a_result_of_the_wrong_type_fails_the_call(admin, call, stranger):
    run_id = await call(returns=int)
    await stranger.report(await stranger.poll(), "complete", result="seven")
    with pytest.raises(WorkflowFailed, match="shout"):
        await admin.get_workflow_result(run_id)


@pytest.mark.parametrize("verb", ["heartbeat", "complete"])
async def test_a_task_past_its_timeout_has_timed_out(admin, call, stranger, verb):
    run_id = await call(timeout=0.01)
    task = await stranger.poll()
    await asyncio.sleep(task["timeout"] + 0.05)
    assert await stranger.report(task, verb) == 409
    assert isinstance(await failure_of(admin.get_workflow_result(run_id)), TimeoutError)


async def test_a_heartbeat_learns_of_a_cancel(admin, call, stranger):
    run_id = await call()
    task = await stranger.poll()
    await admin.cancel_workflow(run_id)
    with pytest.raises(WorkflowCancelled):
        await admin.get_workflow_result(run_id)
    status, refusal = await stranger.post(f"{task['task_id']}/heartbeat")
    assert (status, refusal["detail"]) == (409, "the task was cancelled")
    assert await stranger.report(task, "complete") == 409
    assert await stranger.poll(wait=0) is None


@pytest.mark.parametrize("lease", [4])
async def test_heartbeats_keep_a_task_and_silence_passes_it_on(admin, call, stranger):
    run_id = await call()
    first = await stranger.poll()
    for _ in range(10):
        assert await stranger.report(first, "heartbeat") == 200
        assert await stranger.poll(wait=0.5) is None
    second = await stranger.poll()
    assert second["idempotency_key"] == first["idempotency_key"]
    assert await stranger.report(first, "complete", result="stale") == 409
    assert await stranger.report(second, "complete", result="fresh") == 204
    assert await admin.get_workflow_result(run_id) == "fresh"


async def test_a_task_outlives_the_server_that_gave_it_out(server, admin, call, stranger):
    run_id = await call()
    task = await stranger.poll()
    server.kill()
    await asyncio.to_thread(server.start)
    assert await stranger.report(task, "complete", result=1) == 204
    assert await admin.get_workflow_result(run_id) == 1


async def test_many_pollers_get_each_task_once(admin, call, stranger):
    run_ids = [await call(number) for number in range(12)]
    tasks = await asyncio.gather(*(stranger.poll() for _ in run_ids))
    for task in tasks:
        await stranger.report(task, "complete", result=task["args"][0])
    assert [await admin.get_workflow_result(run_id) for run_id in run_ids] == list(range(12))


async def test_polls_that_wait_together_keep_their_own_deadlines_and_each_get_a_task(
    call, stranger
):
    patient = [asyncio.create_task(stranger.poll(wait=60)) for _ in range(5)]
    for _ in range(2):
        assert await stranger.poll(wait=0.05) is None
    assert not any(poll.done() for poll in patient)
    for word in "abcde":
        await call(word)
    assert sorted(task["args"][0] for task in await asyncio.gather(*patient)) == list("abcde")


@pytest.mark.parametrize("lease", [4])
@pytest.mark.parametrize("database", ["sqlite", "postgresql", "mysql"])
async def test_tasks_that_are_dealt_together_each_have_their_own_lease(
    server, admin, call, stranger
):
    await stranger.poll(wait=0)
    polls = asyncio.gather(*(stranger.poll() for _ in range(4)))
    await asyncio.gather(*(admin.start_workflow("shout", {"n": n}) for n in range(4)))
    silent, done, failed, kept = await polls
    assert await stranger.report(done, "complete") == await stranger.report(failed, "fail") == 204
    while not (again := await stranger.poll(wait=0.3)):
        assert await stranger.report(kept, "heartbeat") == 200
    assert again["run_id"] == silent["run_id"]
    for task in again, kept:
        assert await stranger.report(task, "complete") == 204
    assert not [peer for peer in await admin._link.store.peers() if peer.holds_one_task]


async def test_polls_that_wait_together_keep_to_their_queues_limit(admin, stranger):
    await admin.set_queue_limits("default", Limits(concurrency=2))
    await stranger.poll(wait=0)
    await asyncio.gather(*(admin.start_workflow("shout", {"n": n}) for n in range(5)))
    for expected in 2, 2, 1:
        tasks = [*filter(None, await asyncio.gather(*(stranger.poll(wait=0) for _ in range(5))))]
        assert len(tasks) == expected
        for task in tasks:
            await stranger.report(task, "complete")


@pytest.mark.parametrize("key", [None, "tenant"])
@pytest.mark.parametrize("database", ["sqlite", "postgresql", "mysql"])
async def test_one_poll_moves_a_whole_backlog_to_its_limited_queue(server, admin, stranger, key):
    """One at a time, the next poll would outstay its `wait` for as long as that takes."""

    @workflow
    async def chorus():
        await asyncio.gather(*map(remote_activity("shout"), range(50)))

    await admin.set_queue_limits("gpu", Limits(concurrency=1))
    async with Worker(server.database_url):
        await reaches(admin, await admin.start_workflow(chorus, key=key), "WAITING")
        assert await stranger.poll(wait=0, queues=["gpu"])
        queues = (await admin._link.store.census()).queues
        assert {queue.queue for queue in queues} - {"default"} == {"gpu"}
        assert await stranger.poll(wait=0, queues=["gpu"]) is None


async def test_a_key_reaches_only_its_own_queues_and_tasks(admin, call, stranger):
    limited = await admin.create_key("limited", "worker", queues=["gpu"])
    await call("on cpu", queue="cpu")
    await call("on gpu", queue="gpu")
    assert (await stranger.poll(key=limited))["args"] == ["on gpu"]
    theirs = await stranger.poll(queues=["cpu"])
    await call("on cpu", queue="cpu")
    assert await stranger.poll(key=limited, wait=0.2) is None
    assert (await stranger.post("poll", limited, activities=["shout"], queues=["cpu"]))[0] == 403
    for verb in "heartbeat", "complete", "fail":
        assert await stranger.report(theirs, verb, key=limited) == 403


async def test_bad_input_is_refused_and_loses_no_task(admin, call, stranger):
    run_id = await call()
    task = await stranger.poll()
    for path, body, named in [
        ("poll", {}, "activities"),
        ("poll", {"activities": ["shout"], "wait": 1e9}, "wait"),
        ("poll", {"activities": ["a\0b"]}, "name"),
        ("nonsense/complete", {}, "task_id"),
        (f"{task['task_id']}/complete", {"reslut": 1}, "reslut"),
        (f"{task['task_id']}/complete", {"result": "x" * 16_900_000}, "limit"),
    ]:
        status, refusal = await stranger.post(path, **body)
        assert status in (413, 422) and named in refusal["detail"], refusal
    await stranger.report(task, "fail", message="nul \0 and \u2028")
    assert "nul" in str(await failure_of(admin.get_workflow_result(run_id)))


async def test_the_shell_example_completes_and_fails_tasks(server, admin, call):
    env = {"PERDURE_SERVER_URL": server.url, "PERDURE_API_KEY": server.keys["worker"]}
    env |= {"PATH": os.environ["PATH"]}
    with subprocess.Popen(["sh", EXAMPLE], env=env, start_new_session=True) as shell:
        try:
            good, bad = await call('a "b" \\n $(c)\n'), await call(7)
            assert await admin.get_workflow_result(good, 30) == 'A "B" \\N $(C)\n'
            assert "string" in str(await failure_of(admin.get_workflow_result(bad, 30)))
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
