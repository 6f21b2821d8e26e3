"""Temporal's dev server on a SQLite file, and its Python SDK with eager starts and no sandbox.

Steps are ordinary activities: the results of local ones are not stored one by one.
"""

import asyncio
import os
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.engines.served import three_steps, workloads
from benchmarks.measuring import (
    READY,
    WARM_UP_RUNS,
    background,
    expect,
    free_ports,
    in_flight,
    worker_process,
)

QUEUE = "benchmark"
SETTINGS = (
    "--headless",
    "--ip=127.0.0.1",
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=synchronous=FULL",
    # The server's one call to its makers.
    "--dynamic-config-value=frontend.enableServerVersionCheck=false",
    "--dynamic-config-value=system.enableEagerWorkflowStart=true",
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
)


@activity.defn
async def add_one(x: int) -> int:
    return x + 1


def step(x):
    return workflow.execute_activity(add_one, x, start_to_close_timeout=timedelta(minutes=2))


@workflow.defn(name="in_sequence")
class InSequence:
    @workflow.run
    async def run(self, given: list[int]) -> int:
        x, steps = given
        for _ in range(steps):
            x = await step(x)
        return x


@workflow.defn(name="at_once")
class AtOnce:
    @workflow.run
    async def run(self, steps: int) -> list[int]:
        return await asyncio.gather(*map(step, range(steps)))


@workflow.defn(name="signalled")
class Signalled:
    def __init__(self) -> None:
        self.received = []

    @workflow.signal
    def go(self, value: int) -> None:
        self.received.append(value)

    @workflow.run
    async def run(self, added: int) -> int:
        await workflow.wait_condition(lambda: bool(self.received))
        return self.received[0] + added


def worker(client):
    return Worker(
        client,
        task_queue=QUEUE,
        workflows=[InSequence, AtOnce, Signalled],
        activities=[add_one],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_workflow_tasks=200,
        max_concurrent_activities=1000,
    )


class Engine:
    at_once = 50

    def __init__(self, client):
        self.client = client

    async def start(self, name, given):
        # Which only takes effect where this client has a worker.
        options = {"id": uuid4().hex, "task_queue": QUEUE, "request_eager_start": True}
        return await self.client.start_workflow(name, given, **options)

    async def run(self, name, given):
        return await (await self.start(name, given)).result()

    async def signal_and_wait(self, handle, value):
        await handle.signal("go", value)
        return await handle.result()

    async def count_waiting(self, handles):
        found = await in_flight(lambda x: handles[x].describe(), len(handles), 8)
        return sum(run.status == WorkflowExecutionStatus.RUNNING for run in found)


async def once_serving(address):
    """An open port is not enough: the server first opens it only to see that it is free."""
    async with asyncio.timeout(60):
        while True:
            with suppress(RuntimeError):
                return await Client.connect(address)
            await asyncio.sleep(0.05)


@asynccontextmanager
async def session(folder, workload):
    os.environ["TEMPORAL_VERSION_CHECK_DISABLED"] = "1"
    (port,), file = free_ports(1), Path(folder, "temporal.db")
    words = "server", "start-dev", f"--port={port}", f"--db-filename={file}", *SETTINGS
    async with AsyncExitStack() as stack:
        stack.enter_context(background("temporal", *words))
        engine = Engine(await once_serving(address := f"127.0.0.1:{port}"))
        # `synchronous` belongs to the server's connections, so it cannot be read from here.
        expect("whether the server uses WAL", Path(f"{file}-wal").exists(), True)
        if workload == "queued":
            stack.enter_context(worker_process("temporal", address))
        elif workload != "enqueue":
            await stack.enter_async_context(worker(engine.client))
        for x in range(WARM_UP_RUNS):
            await three_steps(engine.start if workload == "enqueue" else engine.run, x)
        yield engine


def serve(address):
    async def work():
        async with worker(await Client.connect(address)):
            print(READY, flush=True)
            await asyncio.Event().wait()

    uvloop.run(work())


throughput, latency, chain, fanout, signal, enqueue, queued = workloads(session)
