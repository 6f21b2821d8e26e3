"""The interfaces that users call, each behind the same few calls."""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from subprocess import PIPE

import aiohttp

from benchmarks.doors.graphs import PIPELINES
from benchmarks.measuring import expect
from perdure import Client, SyncClient, Worker

_PAUSE_SECONDS = 0.01


class Door:
    at_once = 200
    # Where the worker is: with the "caller", in the "server", "apart" on the database, or "remote".
    worker = "caller"
    has_server = False
    carrier = "http"

    def __init__(self, place):
        self.place = place
        self.release_workers = place.released.set

    @classmethod
    def takes(cls, case):
        return case.helper != "poller" or cls is Rest

    @classmethod
    def size_for(cls, case):
        return case.size

    async def each(self, size, one, at_once=None):
        results, left = [None] * size, iter(range(size))

        async def caller():
            for x in left:
                results[x] = await one(x)

        await self.together([caller() for _ in range(min(size, at_once or self.at_once))])
        return results

    async def together(self, callers):
        await asyncio.gather(*callers)

    async def pause(self):
        await asyncio.sleep(_PAUSE_SECONDS)

    async def run(self, name, x, **options):
        return await self.result(await self.start(name, x, **options))

    async def prepare(self, case, size):
        """Gives the work to time, and how many units it has."""
        return lambda: case.drive(self, case.workflow, size), size


class Async(Door):
    prefix = ""

    @asynccontextmanager
    async def opened(self, with_worker):
        async with Client(**self.place.client, auto_start_worker=with_worker) as self.client:
            yield

    def call(self, method, *arguments, **options):
        return getattr(self.client, method)(*arguments, **options)

    def start(self, name, x, **options):
        return self.call("start_workflow", self.prefix + name, {"x": x}, **options)

    def result(self, run_id):
        return self.call("get_workflow_result", run_id)

    def run(self, name, x, **options):
        return self.call("run_workflow", self.prefix + name, {"x": x}, **options)

    def signal(self, run_id, name, value):
        return self.call("signal_workflow", run_id, name, value)

    def update(self, run_id, name, value):
        return self.call("update_workflow", run_id, name, value)

    def query(self, run_id, name, value):
        return self.call("query_workflow", run_id, name, value)

    def approve(self, run_id):
        return self.call("approve_workflow", run_id)

    async def count_approvals(self, most):
        return len(await self.call("list_approvals", limit=most))

    async def stream(self, run_id):
        return [item.value async for item in self.client.stream_workflow(run_id)]


class Sync(Async):
    """Each caller is a thread. Its coroutine blocks, and so ends in one step."""

    at_once = 32

    @asynccontextmanager
    async def opened(self, with_worker):
        with SyncClient(**self.place.client, auto_start_worker=with_worker) as self.client:
            yield

    async def call(self, method, *arguments, **options):
        return super().call(method, *arguments, **options)

    async def together(self, callers):
        with ThreadPoolExecutor(len(callers)) as threads:
            list(threads.map(lambda caller: list(caller.__await__()), callers))

    async def pause(self):
        time.sleep(_PAUSE_SECONDS)

    async def stream(self, run_id):
        return [item.value for item in self.client.stream_workflow(run_id)]


class Remote(Async):
    worker, has_server = "remote", True


class Kafka(Remote):
    carrier = "kafka"


class Spec(Async):
    prefix = "spec-"

    @classmethod
    def takes(cls, case):
        return super().takes(case) and case.workflow in PIPELINES


class Yaml(Spec):
    prefix = "yaml-"

    @asynccontextmanager
    async def opened(self, with_worker):
        worker = Worker(**self.place.worker)
        async with super().opened(False):
            if with_worker:
                await worker.start()
            yield
            await worker.stop()


class Cli(Door):
    """Each call is a new process, which has none of the workflows' code."""

    at_once, worker = 2, "apart"

    @classmethod
    def size_for(cls, case):
        return case.size if case.is_one_run else 1

    @asynccontextmanager
    async def opened(self, _):
        yield

    async def lines(self, *words, value=None, **options):
        flags = [f"--{name.replace('_', '-')}={option}" for name, option in options.items()]
        command = sys.executable, "-m", "perdure", "--db", self.place.url, *words, *flags
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        output, _ = await process.communicate(json.dumps(value).encode())
        expect(f"the exit code of {words[0]}", process.returncode, 0)
        return output.splitlines()

    async def start(self, name, x, **options):
        return (await self.lines("start", name, value={"x": x}, input="-", **options))[0].decode()

    async def run(self, name, x, **options):
        _, *result = await self.lines("start", name, "--wait", value={"x": x}, input="-", **options)
        return json.loads(b"".join(result))

    async def answer(self, *words, **options):
        return json.loads(b"".join(await self.lines(*words, **options)))

    async def result(self, run_id):
        while not (run := await self.answer("status", run_id, "--json"))["finished_at"]:
            await self.pause()
        return run["result"]

    def signal(self, run_id, name, value):
        return self.lines("signal", run_id, name, "-", value=value)

    def update(self, run_id, name, value):
        return self.answer("update", run_id, name, "-", value=value)

    def query(self, run_id, name, value):
        return self.answer("query", run_id, name, "-", value=value)

    def approve(self, run_id):
        return self.lines("approve", run_id, "--approve", by="benchmark")

    async def count_approvals(self, most):
        return len(await self.answer("approvals", "--json", limit=most + 1))

    async def stream(self, run_id):
        return list(map(json.loads, await self.lines("stream", run_id)))


class Rest(Door):
    worker, has_server = "server", True

    @asynccontextmanager
    async def opened(self, _):
        headers = {"Authorization": f"Bearer {self.place.keys['client']}"}
        connector = aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(self.place.server_url, headers=headers, connector=connector)
        async with session as self.session:
            yield

    async def fetch(self, path, *body):
        method, data = ("POST", json.dumps(*body)) if body else ("GET", None)
        headers = {"Content-Type": "application/json"}
        async with self.session.request(method, path, data=data, headers=headers) as response:
            content = await response.read()
        if not response.ok:
            raise SystemExit(f"{path} answers {response.status}: {content[:500]}")
        return content

    async def answer(self, field, path, *body):
        return json.loads(await self.fetch(path, *body))[field]

    def start(self, name, x, **options):
        return self.answer("run_id", f"/workflows/{name}/run", {"input_data": {"x": x}, **options})

    def result(self, run_id):
        return self.answer("result", f"/runs/{run_id}/result?timeout=300")

    def signal(self, run_id, name, value):
        return self.fetch(f"/runs/{run_id}/signals/{name}", value)

    def update(self, run_id, name, value):
        return self.answer("result", f"/runs/{run_id}/updates/{name}", value)

    def query(self, run_id, name, value):
        return self.answer("result", f"/runs/{run_id}/queries/{name}", value)

    def approve(self, run_id):
        return self.fetch(f"/runs/{run_id}/approve", {"approved": True})

    async def count_approvals(self, most):
        return len(json.loads(await self.fetch(f"/approvals?limit={most}")))

    async def stream(self, run_id):
        lines = (await self.fetch(f"/runs/{run_id}/stream")).splitlines()
        *items, _ = (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))
        return [item["value"] for item in items]


class Dashboard(Rest):
    """Times the pages that show what a case has left, and not the case."""

    @classmethod
    def takes(cls, case):
        return super().takes(case) and not case.workers

    async def prepare(self, case, size):
        await case.drive(self, case.workflow, size)
        run_id = json.loads(await self.fetch(f"/runs?name={case.workflow}&limit=1"))[0]["run_id"]
        tabs = [f"/ui/runs/{run_id}?tab={tab}" for tab in ("timeline", "events", "output")]
        paths = ["/ui", "/ui/runs", *tabs]

        async def look():
            for path in paths:
                page = await self.fetch(path)
                expect(f"whether {path} has the run", path not in tabs or run_id in str(page), True)

        return look, len(paths)


DOORS = {
    door.__name__.lower(): door
    for door in (Async, Sync, Cli, Rest, Remote, Kafka, Yaml, Spec, Dashboard)
}
