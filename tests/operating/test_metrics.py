import re
from contextlib import suppress

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from perdure import (
    Client,
    PerdureError,
    RetryPolicy,
    StoreError,
    Worker,
    WorkflowFailed,
    activity,
    query,
    workflow,
)
from perdure.observing import metrics
from tests.support.api import local_server
from tests.support.waiting import eventually, reaches

SECRET = "sk-live-0123456789"


async def get(url, key=None):
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        return await http.get(url, headers={"Authorization": f"Bearer {key}"} if key else {})


async def scrape(url, key=None):
    """Each sample's value, by its name and then its labels' values in the order of their names."""
    response = await get(url, key)
    assert (response.status_code, SECRET in response.text) == (200, False)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


async def test_the_server_shows_the_depth_and_age_of_each_queue(db_url):
    odd = 'a "quoted" \\ queue'
    async with Client(db_url) as client, local_server(db_url) as url:
        for options in {"queue": odd}, {"queue": odd, "key": "k"}, {"queue": odd, "delay": 3600}:
            await client.start_workflow("elsewhere", allow_unknown=True, **options)
        found = await scrape(f"{url}/metrics")
    assert found["perdure_queue_depth", odd] == 2
    assert 0 < found["perdure_queue_age_seconds", odd] < 60
    assert found["perdure_queue_depth", "default"] == found["perdure_workers",] == 0
    assert found["perdure_unfinished_runs", "PENDING"] == found["perdure_batch_size_sum",] == 3


async def test_outcomes_and_durations_are_counted_once_and_hold_no_secret(sqlite_url):
    @activity(retry_policy=RetryPolicy(max_retries=1, initial_delay=0.001))
    async def charge(token: str):
        if token:
            raise ValueError(token)

    @workflow
    class Order:
        @query
        def alive(self):
            return True

        async def run(self, token: str = ""):
            await charge(token)

    async with (
        Client(sqlite_url) as client,
        local_server(sqlite_url, worker=Worker(sqlite_url)) as url,
    ):
        await client.run_workflow(Order, run_id="good")
        with suppress(WorkflowFailed):
            await client.run_workflow(Order, {"token": SECRET}, metadata={"token": SECRET})
        assert await client.query_workflow("good", "alive")
        found = await scrape(f"{url}/metrics")
    for status in "SUCCESS", "FAILED":
        assert found["perdure_runs_total", status, "Order"] == 1
    for outcome in "completed", "retrying", "failed":
        assert found["perdure_attempts_total", "charge", outcome] == 1
    assert found["perdure_run_duration_seconds_count", "Order"] == 2
    assert 0 < found["perdure_run_duration_seconds_sum", "Order"] < 60
    assert found["perdure_attempt_duration_seconds_count", "charge"] == 3
    assert found["perdure_workers",] == 1


async def test_labels_are_bounded_and_nothing_goes_uncounted(sqlite_url, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_LABEL_VALUES", 2)

    async def nothing():
        pass

    flows = [workflow(name=f"flow {n}")(nothing) for n in range(5)]
    async with Client(sqlite_url) as client, Worker(sqlite_url, metrics_port=0) as worker:
        for n, flow in enumerate(flows):
            await client.run_workflow(flow)
            await client.start_workflow("elsewhere", allow_unknown=True, queue=f"queue {n}")
        found = await scrape(worker.metrics_url)
        assert worker.metrics_url.startswith("http://127.0.0.1:")
    for name in "perdure_runs_total", "perdure_queue_depth":
        values = [value for key, value in found.items() if key[0] == name]
        assert (len(values), sum(values)) == (3, 5)


async def test_metrics_need_a_key_and_a_remote_worker_sees_only_its_queues(sqlite_url):
    async with Client(sqlite_url) as client, local_server(sqlite_url, trust_local=False) as url:
        viewer = await client.create_key("prometheus", "viewer")
        key = await client.create_key("edge", "worker", queues=["edge"])
        for queue in "edge", "core":
            await client.start_workflow("elsewhere", allow_unknown=True, queue=queue)
        assert (await get(f"{url}/metrics")).status_code == 401
        assert (await scrape(f"{url}/metrics", viewer))["perdure_queue_depth", "core"] == 1
        async with Worker(server_url=url, api_key=key, metrics_port=0) as worker:
            found = await scrape(worker.metrics_url)
    assert found["perdure_queue_depth", "edge"] == 1
    assert ("perdure_queue_depth", "core") not in found


async def test_a_scrape_in_an_outage_says_so(sqlite_url, monkeypatch):
    async def refuse(_):
        raise StoreError("down")

    monkeypatch.setattr("perdure.store.sql.store.SqlStore.census", refuse)
    async with local_server(sqlite_url) as url:
        found = await scrape(f"{url}/metrics")
    assert found["perdure_store_up",] == 0
    assert ("perdure_queue_depth", "default") not in found


async def test_the_command_serves_metrics_and_a_taken_port_is_one_error(processes, sqlite_url):
    processes.write(
        "flows.py",
        """
        import logging
        from perdure import activity

        @activity
        def greet():
            logging.getLogger("shop").warning("hello")
        """,
    )
    words = "worker", "--import-workflows", "flows.py", "--metrics-port", 0
    log = processes.start("-m", "perdure", "--db", sqlite_url, *words).log
    said = await eventually(
        lambda: re.search(r"metrics are at (\S+:(\d+)/metrics)\n.*is serving", log.read_text())
    )
    async with Client(sqlite_url) as client:
        await reaches(client, await client.start_workflow("greet", run_id="A1"), "SUCCESS")
    assert (await scrape(said[1]))["perdure_attempts_total", "greet", "completed"] == 1
    assert "shop [A1]: hello" in log.read_text()
    with pytest.raises(PerdureError, match="cannot serve metrics on"):
        await Worker(sqlite_url, metrics_port=int(said[2])).start()


def test_with_all_of_it_off_neither_library_is_imported(processes):
    source = """
        import sys
        from perdure import SyncClient, activity

        @activity
        async def step():
            pass

        with SyncClient("sqlite:///:memory:", auto_start_worker=True) as client:
            client.run_workflow(step)
        print([name for name in sys.modules if name.startswith(("prometheus", "opentelemetry"))])
    """
    assert processes.run(processes.write("plain.py", source)).stdout == "[]\n"
