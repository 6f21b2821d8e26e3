from contextlib import asynccontextmanager

import pytest

from perdure import Client, RetryPolicy, Worker, WorkflowFailed
from tests.support.waiting import eventually

DAY = 86_400


def at_once(max_retries=3, **options):
    return RetryPolicy(max_retries, initial_delay=0, **options)


async def failure_of(result):
    """The original error of a run that fails."""
    with pytest.raises(WorkflowFailed) as failed:
        await result
    return failed.value.__cause__


async def event_types(client, run_id):
    return [event.event_type for event in await client.get_workflow_events(run_id)]


async def recorded(client, run_id, event_type, count=1):
    """Wait until the run's audit trail has that many events of the type."""

    async def enough():
        return (await event_types(client, run_id)).count(event_type) >= count

    await eventually(enough)


class Restartable:
    """A client beside a worker that can be replaced without a drain."""

    def __init__(self, url, client):
        self.client = client
        self.worker = Worker(url, drain_timeout=0)

    async def restart(self):
        await self.worker.stop()
        await self.worker.start()


@asynccontextmanager
async def restartable(url):
    async with Client(url) as client:
        engine = Restartable(url, client)
        async with engine.worker:
            yield engine
