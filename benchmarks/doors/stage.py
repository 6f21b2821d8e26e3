"""Sets up one measurement, in new processes and on a new database, and takes it."""

import asyncio
import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from benchmarks.doors import distance, graphs
from benchmarks.doors.cases import CASES
from benchmarks.doors.doors import DOORS, Spec, Yaml
from benchmarks.doors.processes import FORKS, cpu_seconds, megabytes, started
from benchmarks.doors.work import ELSEWHERE
from benchmarks.measuring import Stopwatch, free_ports
from perdure import Client, Worker, activity
from perdure.server import create_app
from perdure.server.running import listening
from tests.remote.hosting import kafka_brokers

FORKS.set_forkserver_preload([__name__, "perdure.server.bridge", "asyncpg", "asyncmy"])
_POLLERS = 8


class Figures(NamedTuple):
    units: int
    seconds: float
    # These two are sums over the caller, the workers and the server, without the database.
    cpu_seconds: float
    peak_megabytes: float
    round_trips: int


@dataclass
class Place:
    """What the processes of a measurement know of each other."""

    url: str
    # The arguments of a `Client` and of a `Worker`.
    client: dict
    worker: dict
    server_url: str = ""
    brokers: str | None = None
    keys: dict = field(default_factory=dict)
    pids: list = field(default_factory=list)
    released: Any = field(default_factory=FORKS.Event)
    round_trips: Any = field(default_factory=lambda: FORKS.Value("q"))


async def forever():
    await asyncio.Event().wait()


async def serve(ready, place, with_worker):
    os.environ["PERDURE_KAFKA_PREFIX"] = f"doors-{os.getpid()}"
    worker = Worker(**place.worker) if with_worker else None
    app = create_app(place.url, worker=worker, kafka=place.brokers)
    async with listening(app, "127.0.0.1", urlsplit(place.server_url).port):
        ready.set()
        await forever()


async def work(ready, place, held=False, only=None):
    worker = Worker(**place.worker, group_id=f"group-{os.getpid()}")
    if only:
        worker.register(activities=[only])
    if held:
        ready.set()
        place.released.wait()
    # Until Kafka has given it a partition, a worker uses HTTP.
    joined, log = asyncio.Event(), logging.getLogger("perdure")
    loop = asyncio.get_running_loop()

    def notice(record):
        if "now come through Kafka" in record.msg:
            loop.call_soon_threadsafe(joined.set)
        return True

    log.setLevel("INFO")
    log.addFilter(notice)
    async with worker:
        if place.brokers:
            await asyncio.wait_for(joined.wait(), 60)
        ready.set()
        await forever()


async def work_elsewhere(ready, place):
    @activity(name=ELSEWHERE)
    async def add(x: int) -> int:
        return x + 1

    place.worker.pop("pipelines", None)
    await work(ready, place, only=add)


async def poll_elsewhere(ready, place):
    async def poll():
        while True:
            async with session.post("/tasks/poll", json={"activities": [ELSEWHERE]}) as response:
                task = await response.json(content_type=None)
            if task:
                answer = {"result": task["args"][0] + 1}
                (await session.post(f"/tasks/{task['task_id']}/complete", json=answer)).release()

    headers = {"Authorization": f"Bearer {place.keys['worker']}"}
    session = aiohttp.ClientSession(place.server_url, headers=headers, raise_for_status=True)
    ready.set()
    await asyncio.gather(*(poll() for _ in range(_POLLERS)))


async def call(done, place, case_name, door_name, size, answer):
    case, door = CASES[case_name], DOORS[door_name](place)
    pids = [os.getpid(), *place.pids]
    async with door.opened(door.worker == "caller" and not case.workers):
        if not case.held:
            await (await door.prepare(case, 1))[0]()
        case.ready(size)
        timed, units = await door.prepare(case, size)
        cpu, trips = sum(map(cpu_seconds, pids)), place.round_trips.value
        with Stopwatch() as watch:
            await timed()
        cpu, trips = sum(map(cpu_seconds, pids)) - cpu, place.round_trips.value - trips
        peak = sum(megabytes(pid, peak=True) for pid in pids)
        answer.send(Figures(units, watch.seconds, cpu, peak, trips))
        done.set()


async def _fill(place, door):
    """Keys, and the definitions, which a caller needs before any worker is up."""
    async with Client(place.url) as client, Worker(**place.worker):
        place.keys = {role: await client.create_key(role, role) for role in ("client", "worker")}
        for spec in graphs.built_specs() if door is Spec else ():
            await client.deploy_spec(spec, allow_unknown=True)


def _set_up(stack, case, door, url, is_far):
    proxy_port, server_port = free_ports(2)
    own_port = urlsplit(url).port
    if is_far:
        url = url.replace(f":{own_port}/", f":{proxy_port}/")
    place = Place(url, {"database_url": url}, {"database_url": url})
    if is_far:
        stack.enter_context(started(distance.serve, proxy_port, own_port, place.round_trips))
    if door is Yaml:
        place.worker["pipelines"] = folder = stack.enter_context(TemporaryDirectory())
        graphs.write_pipelines(Path(folder))
    asyncio.run(_fill(place, door))

    def start(function, *arguments):
        place.pids.append(stack.enter_context(started(function, place, *arguments)).pid)

    if door.has_server:
        place.server_url = f"http://127.0.0.1:{server_port}"
        place.brokers = kafka_brokers() if door.carrier == "kafka" else None
        start(serve, door.worker == "server" and not case.workers)
    if door.worker == "remote":
        place.client, place.worker = (
            {"server_url": place.server_url, "api_key": key} for key in place.keys.values()
        )
    for _ in range(case.workers or door.worker in ("apart", "remote")):
        start(work, case.held)
    if case.helper:
        start({"worker": work_elsewhere, "poller": poll_elsewhere}[case.helper])
    return place


def measure(case_name, door_name, url, is_far, size) -> Figures:
    with ExitStack() as stack:
        place = _set_up(stack, CASES[case_name], DOORS[door_name], url, is_far)
        figures, answer = map(stack.enter_context, FORKS.Pipe(duplex=False))
        with started(call, place, case_name, door_name, size, answer):
            return figures.recv()
