"""Workers that have only a URL and a key, as processes of their own."""

import signal
from collections import Counter

import pytest
from aiohttp import ClientSession, web

from perdure import AccessDenied, Client, Worker, activity, workflow
from tests.remote.hosting import EVERYTHING, Server
from tests.support.waiting import eventually

APP = """
import asyncio, os
from perdure import activity, current_activity, workflow

@activity
async def step(run: int, number: int) -> int:
    with open("effects", "a") as effects:
        effects.write(f"{run} {number} {os.getpid()} {current_activity().idempotency_key}\\n")
    while number == 1 and not os.path.exists("go"):
        await asyncio.sleep(0.01)
    return run * 10 + number

@workflow
async def three(run: int) -> list[int]:
    return [await step(run, number) for number in range(3)]
"""
CALLER = """
from perdure import remote_activity, workflow

@workflow
async def calls(run: int) -> int:
    return await remote_activity("step", returns=int)(run, number=2)
"""
RUNS = 10


class Fleet:
    def __init__(self, server, client, processes):
        self.server, self.client, self._processes = server, client, processes
        processes.write("app.py", APP)
        processes.write("caller.py", CALLER)

    def launch(self, *options, key="worker", app="app.py", lease=15):
        env = {"PERDURE_SERVER_URL": self.server.url, "PERDURE_LEASE_SECONDS": str(lease)}
        env["PERDURE_API_KEY"] = self.server.access(key)["api_key"]
        command = "-m", "perdure", "worker", "--import-workflows", app, *options
        return self._processes.start(*command, env=env)

    async def ready(self, worker):
        signs = ["is serving", *["come through Kafka"] * bool(self.server.brokers)]

        def has_joined():
            log = worker.log.read_text()
            assert worker.poll() is None, log
            return all(sign in log for sign in signs)

        await eventually(has_joined)
        return worker

    async def worker(self, *options, **settings):
        return await self.ready(self.launch(*options, **settings))

    async def start_runs(self):
        """Returns when each of them is in the middle of its second step."""
        for run in range(RUNS):
            await self.client.start_workflow("three", {"run": run}, run_id=f"run-{run}")
        await eventually(lambda: self.steps()[1] == RUNS)

    def go(self):
        (self._processes.folder / "go").touch()

    def effects(self):
        path = self._processes.folder / "effects"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(*map(int, line.split()[:3]), line.split()[3]) for line in lines]

    def steps(self):
        return Counter(number for _, number, _, _ in self.effects())

    async def check_results(self):
        for run in range(RUNS):
            result = await self.client.get_workflow_result(f"run-{run}", timeout=30)
            assert result == [run * 10, run * 10 + 1, run * 10 + 2]


@pytest.fixture
async def fleet(request, new_database, tmp_path, carrier, processes):
    with Server(new_database(getattr(request, "param", "sqlite")), tmp_path, carrier) as server:
        async with Client(**server.access("admin")) as client:
            yield Fleet(server, client, processes)


async def ended(process):
    await eventually(lambda: process.poll() is not None)
    return process.returncode


@pytest.mark.parametrize(
    ("fleet", "carrier"),
    [("sqlite", "http"), ("postgresql", "kafka")]
    + [("sqlite", "kafka"), ("mysql", "http")] * EVERYTHING,
    indirect=["fleet"],
)
async def test_a_killed_server_costs_no_step(fleet):
    worker = await fleet.worker()
    await fleet.start_runs()
    fleet.server.kill()
    fleet.go()
    await eventually(lambda: "waiting for the server" in worker.log.read_text())
    assert fleet.steps()[2] == 0, "a step began before the one before it was stored"
    fleet.server.start()
    await fleet.check_results()
    assert fleet.steps() == {0: RUNS, 1: RUNS, 2: RUNS}


@pytest.mark.parametrize("carrier", ["http", "kafka"])
async def test_a_killed_worker_costs_only_the_steps_that_it_was_in(fleet):
    doomed = await fleet.worker(lease=2)
    await fleet.start_runs()
    doomed.kill()
    await ended(doomed)
    fleet.go()
    await fleet.worker("--group", "heirs")
    await fleet.check_results()
    assert fleet.steps() == {0: RUNS, 1: 2 * RUNS, 2: RUNS}
    assert len({key for *_, key in fleet.effects()}) == 3 * RUNS


async def test_sigterm_lets_steps_end_and_hands_the_runs_on(fleet):
    leaving = await fleet.worker()
    await fleet.start_runs()
    leaving.send_signal(signal.SIGTERM)
    await eventually(lambda: "is stopping" in leaving.log.read_text())
    fleet.go()
    assert await ended(leaving) == 0
    assert await fleet.client.list_workers() == []
    assert fleet.steps() == {0: RUNS, 1: RUNS}
    await fleet.worker("--group", "heirs")
    await fleet.check_results()
    assert fleet.steps() == {0: RUNS, 1: RUNS, 2: RUNS}


async def test_a_revoked_key_ends_its_worker_and_another_finishes_the_runs(fleet):
    worker = await fleet.worker(lease=2)
    await fleet.start_runs()
    await fleet.client.revoke_key("worker")
    assert await ended(worker) == 1
    log = worker.log.read_text()
    assert "'worker' has been revoked" in log.splitlines()[-1]
    assert "Traceback" not in log and fleet.server.keys["worker"] not in log
    fleet.go()
    await fleet.worker("--group", "heirs", key="admin")
    await fleet.check_results()


async def test_a_lease_that_would_outlast_a_revoked_key_is_refused(fleet):
    worker = fleet.launch(lease=601)
    assert await ended(worker) == 2
    assert "at most 600" in worker.log.read_text()


async def test_workers_of_one_group_share_the_work(fleet):
    options = "--group", "tills", "--max-concurrent-workflows", RUNS // 2
    pair = [fleet.launch(*options), fleet.launch(*options)]
    for worker in pair:
        await fleet.ready(worker)
    await fleet.start_runs()
    fleet.go()
    await fleet.check_results()
    assert Counter(pid for _, _, pid, _ in fleet.effects()) == {w.pid: 3 * RUNS // 2 for w in pair}


async def test_an_activity_is_called_by_name_on_the_worker_that_has_it(fleet):
    caller, callee = fleet.launch("--group", "callers", app="caller.py"), fleet.launch()
    await fleet.ready(caller)
    await fleet.ready(callee)
    assert await fleet.client.run_workflow("calls", {"run": 2**70}) == 2**70 * 10 + 2
    assert [pid for _, _, pid, _ in fleet.effects()] == [callee.pid]


@pytest.mark.parametrize(
    ("key", "message"),
    [("pdk_wrong", "not one of this server's"), (None, "needs an API key"), ("client", "role")],
)
async def test_a_worker_with_a_bad_key_does_not_start(server, key, message):
    with pytest.raises(AccessDenied, match=message):
        await Worker(**server.access(key)).start()


@pytest.mark.parametrize("status", [404, 500])
async def test_a_proxy_that_answers_for_the_server_fails_no_run(server, admin, status):
    """Every second commit is stored, and then the proxy answers with an error page of its own."""
    ran, commits = [], []

    async def forward(request):
        headers = {"Authorization": request.headers["Authorization"]}
        body = await request.read()
        async with session.post(server.url + request.path, data=body, headers=headers) as answer:
            if request.path == "/store/commit":
                commits.append(body)
                if len(commits) % 2:
                    return web.Response(status=status, text="<h1>Sorry</h1>")
            return web.Response(body=await answer.read(), headers=answer.headers)

    @activity
    async def note(number: int) -> int:
        ran.append(number)
        return number

    @workflow
    async def notes() -> list[int]:
        return [await note(number) for number in range(3)]

    app = web.Application()
    app.router.add_post("/store/{call}", forward)
    runner = web.AppRunner(app, handler_cancellation=True)
    async with ClientSession() as session:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            proxy = f"http://127.0.0.1:{runner.addresses[0][1]}"
            async with Worker(server_url=proxy, api_key=server.keys["worker"]):
                assert await admin.run_workflow(notes) == ran == [0, 1, 2]
        finally:
            await runner.cleanup()
