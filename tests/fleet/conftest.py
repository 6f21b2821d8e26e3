from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from perdure import Client, Worker
from tests.support.waiting import eventually

APP = Path(__file__).with_name("app.py")


class Fleet:
    """A client, workers in this process that serve only what they are given, and processes."""

    def __init__(self, url, client, stack, processes):
        self.url, self.client, self.processes = url, client, processes
        self._stack = stack
        self._effects = processes.folder / "effects"
        self._effects.touch()

    async def worker(self, *definitions, **options):
        worker = Worker(self.url, drain_timeout=0, **options).register(
            workflows=[d for d in definitions if d.kind == "workflow"],
            activities=[d for d in definitions if d.kind == "activity"],
        )
        return await self._stack.enter_async_context(worker)

    async def process(self, *names, lease=600, cap=100):
        """A worker of these definitions in `app.py`, once it is serving."""
        env = {"PERDURE_LEASE_SECONDS": str(lease)}
        process = self.processes.start(APP, self.url, cap, *names, env=env)
        await eventually(lambda: self.ids_of(process))
        return process

    async def ids_of(self, process):
        return [w.worker_id for w in await self.client.list_workers() if w.pid == process.pid]

    def run(self, workflow, input_data=None, **options):
        return self.client.run_workflow(workflow, input_data, timeout=30, **options)

    def result(self, run_id):
        return self.client.get_workflow_result(run_id, timeout=30)

    async def steps(self, run_id):
        return (await self.client.get_workflow_status(run_id)).steps

    async def child_of(self, run_id):
        async def delegated():
            return next((step.child_run_id for step in await self.steps(run_id)), None)

        return await eventually(delegated)

    def effects(self, process=None):
        """What the steps of `app.py` have begun: label, key, run id, tenant, attempt and pid."""
        lines = [line.split() for line in self._effects.read_text().split("\n")[:-1]]
        return [line for line in lines if process is None or line[-1] == str(process.pid)]

    def release(self, process):
        (self.processes.folder / f"released-{process.pid}").touch()


@pytest.fixture
async def fleet_on(processes):
    async with AsyncExitStack() as stack:

        async def connect(url):
            return Fleet(url, await stack.enter_async_context(Client(url)), stack, processes)

        yield connect


@pytest.fixture
async def fleet(db_url, fleet_on):
    return await fleet_on(db_url)
