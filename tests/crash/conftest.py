from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from perdure import Client
from tests.support.waiting import eventually

APP = Path(__file__).with_name("app.py")


class Effect(NamedTuple):
    name: str
    key: str
    pid: str


class Fleet:
    """Worker processes that serve `app.py`, a client, and what their steps have done."""

    def __init__(self, processes, url, client):
        self.processes, self.url, self.client = processes, url, client
        self._effects, self._released = processes.folder / "effects", processes.folder / "released"
        self._effects.touch()
        self._released.mkdir()

    def worker(self, *, lease=600, drain=60, **env):
        env["PERDURE_LEASE_SECONDS"] = str(lease)
        return self.processes.start(APP, self.url, drain, env=env)

    def doomed_worker(self, **env):
        """One that will be killed. Only on SQLite is that noticed before its lease is over."""
        return self.worker(lease=600 if self.url.startswith("sqlite") else 0.5, **env)

    async def serving(self, *workers):
        async def all_registered():
            return {w.pid for w in workers} <= {w.pid for w in await self.client.list_workers()}

        await eventually(all_registered)

    def kill(self, worker):
        worker.kill()
        worker.wait()

    def start(self, name, **input_data):
        return self.client.start_workflow(name, input_data, allow_unknown=True)

    def result(self, run_id):
        return self.client.get_workflow_result(run_id, timeout=60)

    def release(self, *names):
        for name in names:
            (self._released / name).touch()

    def effects(self):
        lines = self._effects.read_text().split("\n")[:-1]
        return [Effect(*line.split()) for line in lines]

    def counts(self):
        return Counter(effect.name for effect in self.effects())

    async def began(self, *names, times=1):
        await eventually(lambda: all(self.counts()[name] >= times for name in names))

    async def recorded(self, run_id, name):
        async def succeeded():
            steps = (await self.client.get_workflow_status(run_id)).steps
            return any(f'"{name}"' in s.arguments and s.status == "SUCCESS" for s in steps)

        await eventually(succeeded)


@pytest.fixture
async def fleet(processes, db_url):
    async with Client(db_url) as client:
        yield Fleet(processes, db_url, client)


@pytest.fixture
async def sqlite_fleet(processes, sqlite_url):
    async with Client(sqlite_url) as client:
        yield Fleet(processes, sqlite_url, client)
