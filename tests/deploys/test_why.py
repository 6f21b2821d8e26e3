import asyncio
import re
from datetime import timedelta

import httpx
import pytest

from perdure import (
    Client,
    Limits,
    RetryPolicy,
    RunNotFound,
    SyncClient,
    Worker,
    activity,
    workflow,
)
from tests.support.api import local_server
from tests.support.waiting import eventually, reaches


async def says(client, run_id, pattern):
    """Wait until the answer has the pattern, and return the answer."""
    answers = [""]

    async def matches():
        answers[0] = await client.why(run_id)
        return re.search(pattern, answers[0])

    try:
        await eventually(matches, 15)
    except AssertionError:
        pytest.fail(f"{pattern!r} is not in {answers[0]!r}")
    return answers[0]


def waiter(**options):
    @workflow(**options)
    async def job(ctx):
        return await ctx.wait_for_signal("go")

    return job


async def test_a_timer(sqlite_client):
    @workflow
    async def nap():
        await asyncio.sleep(3600)

    run_id = await sqlite_client.start_workflow(nap)
    await says(sqlite_client, run_id, rf"^Run {run_id} waits for sleep\(.*\), due at \d{{4}}-.*\.$")


async def test_a_start_time(sqlite_client):
    run_id = await sqlite_client.start_workflow(waiter(), delay=3600)
    await says(sqlite_client, run_id, r"waits for its start time, \d{4}-")


async def test_a_signal(sqlite_client):
    await says(
        sqlite_client, await sqlite_client.start_workflow(waiter()), "waits for .*signal.*go"
    )


async def test_a_person(sqlite_client):
    @workflow
    async def refund(ctx):
        await ctx.wait_for_approval("finance", timedelta(days=1), assignee="accounts")

    run_id = await sqlite_client.start_workflow(refund)
    await says(sqlite_client, run_id, "for 'accounts' to decide the approval 'finance' before 2")


async def test_a_retry_with_its_error_masked(sqlite_client):
    @activity(retry_policy=RetryPolicy(max_retries=3, initial_delay=3600, max_delay=3600))
    async def charge():
        raise ConnectionError("refused\nkey-0123456789")

    @workflow
    async def order():
        await charge()

    run_id = await sqlite_client.start_workflow(order, metadata={"key": "key-0123456789"})
    pattern = "a retry of charge at 2.*, after attempt 1 failed with ConnectionError: refused"
    assert "key-0123456789" not in await says(sqlite_client, run_id, pattern)


async def test_a_retry_of_the_whole_workflow(sqlite_client):
    @workflow(retry_policy=RetryPolicy(max_retries=1, initial_delay=3600, max_delay=3600))
    async def order():
        raise ConnectionError

    run_id = await sqlite_client.start_workflow(order)
    await says(sqlite_client, run_id, "waits for a retry of the workflow at 2")


async def test_a_running_step_and_then_the_want_of_a_free_worker(sqlite_url):
    @activity
    async def upload():
        await asyncio.Event().wait()

    async with (
        Client(sqlite_url) as client,
        Worker(
            sqlite_url, max_concurrent_activities=1, max_concurrent_workflows=1, drain_timeout=0
        ),
    ):
        first = await client.start_workflow(upload)
        (worker,) = await client.list_workers()
        await says(client, first, f"is running upload on the worker {worker.worker_id}")
        second = await client.start_workflow(upload)
        await says(client, second, "is ready, and waits for a worker to have room")


async def test_a_child_and_what_that_waits_for(sqlite_client):
    job = waiter()

    @workflow
    async def parent(ctx):
        ctx.start_child(job, detached=True)
        await job()

    run_id = await sqlite_client.start_workflow(parent)
    await says(sqlite_client, run_id, r"waits for the child 'job' in run \S+, which waits .*go")


async def test_a_signal_that_is_awaited_beside_a_child(sqlite_client):
    job = waiter()

    @workflow
    async def parent(ctx):
        await asyncio.gather(job(), ctx.wait_for_signal("stop"))

    run_id = await sqlite_client.start_workflow(parent)
    await says(sqlite_client, run_id, r"waits for the signal 'stop'; and for the child 'job' in")


async def test_a_remote_step_that_no_worker_serves(sqlite_client):
    @workflow
    async def report(ctx):
        await ctx.execute_activity("render")

    run_id = await sqlite_client.start_workflow(report)
    pattern = r"the activity 'render' in run \S+, which cannot go on: no live worker serves"
    await says(sqlite_client, run_id, pattern)


async def test_a_limit_and_who_has_its_slots(client):
    job = waiter(limits=Limits(concurrency=2))
    for run_id in "ab":
        await reaches(client, await client.start_workflow(job, run_id=run_id), "WAITING")
    await client.start_workflow(job, run_id="c")
    await says(client, "c", "limit of the workflow 'job', 2 at once, whose slots are with a, b.$")
    assert "limit" not in await client.why("a")


async def test_a_queues_limit_for_one_key(db_url):
    job = waiter()
    async with Client(db_url) as client:
        await client.set_queue_limits("default", Limits(per_key=1))
        async with Worker(db_url):
            for run_id, key in ("a", "acme"), ("b", "other"):
                await client.start_workflow(job, run_id=run_id, key=key)
                await reaches(client, run_id, "WAITING")
            await client.start_workflow(job, run_id="c", key="acme")
            await says(client, "c", "queue 'default', 1 at once with the key 'acme', .* with a.$")


async def test_a_rate(sqlite_client):
    job = waiter(limits=Limits(rate=1, per=3600))
    await reaches(sqlite_client, await sqlite_client.start_workflow(job), "WAITING")
    await says(sqlite_client, await sqlite_client.start_workflow(job), "1 starts per 1h, until 2")


async def test_a_schedules_overlap(sqlite_client):
    client = sqlite_client
    await client.schedule_workflow(waiter(), interval=3600, overlap="queue", schedule_id="hourly")
    first, second = [await client.trigger_schedule("hourly") for _ in range(2)]
    pattern = f"its turn in the schedule 'hourly', which runs 1 at a time: {re.escape(first)}"
    await says(client, second, pattern)


async def test_no_worker_for_the_workflow_or_its_version(sqlite_url):
    old = waiter(version="1")
    async with Client(sqlite_url) as client:
        async with Worker(sqlite_url).register([old]):
            sleeper = await client.start_workflow(old)
            await reaches(client, sleeper, "WAITING")
        fresh = await client.start_workflow(old)
        await says(client, fresh, r"cannot go on: no live worker .*\(no worker is running\)")
        async with Worker(sqlite_url).register([waiter(version="2")]):
            await says(client, sleeper, "go.*, but no live worker serves .*'job' in version '1' on")
            await client.cancel_workflow(sleeper)
            await says(client, sleeper, "is being cancelled, and cannot go on")


async def test_a_suspension(sqlite_url):
    def version(seconds):
        @workflow
        async def job(ctx):
            await (asyncio.sleep(0.001) if seconds else ctx.wait_for_approval("first"))
            await ctx.wait_for_signal("go")

        return job

    async with Client(sqlite_url) as client:
        async with Worker(sqlite_url).register([old := version(1)]):
            run_id = await client.start_workflow(old)
            await says(client, run_id, "waits for .*signal.*go")
        async with Worker(sqlite_url).register([version(0)]):
            await client.signal_workflow(run_id, "go")
            answer = await says(client, run_id, "is suspended until someone resumes or cancels it")
    assert "approval first" in answer
    assert "\n" not in answer


async def test_each_ending(sqlite_client):
    @workflow
    async def job(ctx):
        raise_it = await ctx.wait_for_signal("go")
        if raise_it:
            raise ValueError("no stock")

    client = sqlite_client
    good, bad, cancelled = [await client.start_workflow(job) for _ in range(3)]
    await client.signal_workflow(good, "go", False)
    await client.signal_workflow(bad, "go", True)
    await client.cancel_workflow(cancelled)
    await says(client, good, "succeeded at 2")
    await says(client, bad, "failed at 2.*: ValueError: no stock.$")
    await says(client, cancelled, "was cancelled at 2")
    with pytest.raises(RunNotFound):
        await client.why("nothing")


async def test_the_answer_is_the_same_by_every_way_of_asking(sqlite_client, sqlite_url, processes):
    job = waiter(limits=Limits(concurrency=1))
    await reaches(sqlite_client, await sqlite_client.start_workflow(job), "WAITING")
    await sqlite_client.start_workflow(job, run_id="b")
    answer = await says(sqlite_client, "b", "is held by the limit")
    key = await sqlite_client.create_key("reader", "viewer")

    def blocking():
        with SyncClient(sqlite_url) as client:
            return client.why("b")

    assert await asyncio.to_thread(blocking) == answer
    async with local_server(sqlite_url) as url, httpx.AsyncClient() as http:
        async with Client(server_url=url, api_key=key) as remote:
            assert await remote.why("b") == answer
        response = await http.get(f"{url}/runs/b/why", headers={"Authorization": f"Bearer {key}"})
        assert response.json() == {"why": answer}
    process = processes.start("-m", "perdure", "--db", sqlite_url, "why", "b")
    await eventually(lambda: process.poll() is not None)
    assert process.log.read_text() == answer + "\n"


async def test_a_worker_that_died(sqlite_url, processes, tmp_path):
    code = tmp_path / "dying.py"
    code.write_text("import os, perdure\n@perdure.activity\ndef crash():\n    os._exit(1)\n")
    command = "-m", "perdure", "--db", sqlite_url, "worker", "--import-workflows", code
    async with Client(sqlite_url) as client:
        processes.start(*command, env={"PERDURE_LEASE_SECONDS": "1"})
        await eventually(client.list_workers)
        run_id = await client.start_workflow("crash")
        await says(client, run_id, "has stopped answering, and waits to be taken over, but no live")
