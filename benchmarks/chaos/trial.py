"""Keeps a fleet busy, and deals it one fault after another."""

import asyncio
import random
import signal
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

from benchmarks.chaos import app
from benchmarks.chaos.audit import Audit, Fault, read_effects
from perdure import Client, NoWorkerWarning, RunNotFound, WorkflowError
from tests.support.processes import Processes
from tests.support.servers import running_server
from tests.support.waiting import eventually

FAULTS = ("kill", "freeze", "restart")


class Trial:
    def __init__(self, server, processes, url, client, lease):
        self.server, self.processes, self.url, self.client = server, processes, url, client
        self.lease = lease
        self.effects = processes.folder / "effects"
        self.effects.touch()
        self.workers = [self._start_worker(place) for place in range(app.WORKERS)]
        self.faults = []
        self.started = 0

    def _start_worker(self, place):
        env = {"PERDURE_LEASE_SECONDS": str(self.lease)}
        return self.processes.start(app.__file__, self.url, self.effects, place, env=env)

    async def _live_pids(self):
        return {worker.pid for worker in await self.client.list_workers()}

    async def all_serving(self):
        if self.server.process.poll() is not None:
            log = (self.server.folder / "log").read_text()[-4000:]
            raise RuntimeError(f"the database exited with {self.server.process.returncode}: {log}")
        return await self._live_pids() >= {worker.pid for worker in self.workers}

    async def feed(self, runs):
        """One run after another, until there are enough and each kind of fault has struck."""
        while self.started < runs or len(self.faults) < len(FAULTS):
            n, self.started = self.started, self.started + 1
            await self.client.start_workflow(app.order, {"n": n}, run_id=f"order-{n}")
            with suppress(WorkflowError):
                await self.client.get_workflow_result(f"order-{n}")

    async def strike(self, runs, chance):
        while True:
            for kind in chance.sample(FAULTS, len(FAULTS)):
                if self.started >= runs and len(self.faults) >= len(FAULTS):
                    return
                await asyncio.sleep(chance.uniform(0.3, 1))
                await self._strike(kind, chance.randrange(app.WORKERS))
                await eventually(self.all_serving, 60)

    async def _strike(self, kind, place):
        worker = self.workers[place]
        if kind == "restart":
            began = time.time()
            await asyncio.to_thread(self.server.restart)
            self.faults.append(Fault(kind, None, began, time.time()))
            # Leases that lapsed in the outage are not held against anyone for a moment.
            await asyncio.sleep(1)
            return
        await self._is_busy(worker)
        worker.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        began = time.time()
        if kind == "kill":
            self.workers[place] = self._start_worker(place)
        # Long enough for the others to finish its runs, so that the next fault meets none of them.
        await asyncio.sleep(self.lease + 1.5)
        self.faults.append(Fault(kind, worker.pid, began, time.time()))
        worker.send_signal(signal.SIGCONT)

    async def _is_busy(self, worker):
        """Returns as the worker begins a step, so that the fault has something to interrupt."""
        with self.effects.open() as lines, suppress(TimeoutError):
            lines.seek(0, 2)
            async with asyncio.timeout(2):
                while f" {worker.pid} " not in lines.read():
                    await asyncio.sleep(0.002)

    async def audit(self):
        audit = Audit(read_effects(self.effects), self.faults)
        for n in range(self.started):
            try:
                audit.check_run(n, await self.client.get_workflow_status(f"order-{n}"))
            except RunNotFound:
                audit.check_run(n, None)
        return audit


async def run_trial(kind, *, runs, seed, lease, slack, at_once, deadline):
    """The findings. Runs that have not finished after `deadline` seconds count as lost."""
    with (
        running_server(kind) as server,
        tempfile.TemporaryDirectory(prefix="perdure-chaos-") as folder,
        Processes(Path(folder)) as processes,
        warnings.catch_warnings(action="ignore", category=NoWorkerWarning),
    ):
        url = server.new_database()
        async with Client(url) as client:
            trial = Trial(server, processes, url, client, lease)
            await eventually(trial.all_serving, 60)
            began = time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline), asyncio.TaskGroup() as tasks:
                    tasks.create_task(trial.strike(runs, random.Random(seed)))
                    for _ in range(at_once):
                        tasks.create_task(trial.feed(runs))
            seconds = time.monotonic() - began
            trial.started = max(trial.started, runs)
            findings = (await trial.audit()).finish(lease + slack)
    findings.seconds = seconds
    return findings
