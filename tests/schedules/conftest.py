from datetime import UTC, datetime, timedelta

import pytest

from perdure import Client, Worker, activity, workflow
from perdure.model.times import to_micros
from perdure.store.sql import dialect, server, sqlite
from tests.support.waiting import eventually


class Clock:
    """Moves the time that the stores of this process see. It goes on running from there."""

    def __init__(self):
        self._set_to = datetime(2027, 6, 1, 12, 0, 1, tzinfo=UTC)
        self.skip(0)

    def skip(self, seconds):
        """From where it was last set, so that a slow machine's delays do not add up."""
        self._set_to += timedelta(seconds=seconds)
        self._ahead = self._set_to - datetime.now(UTC)

    def now(self):
        return datetime.now(UTC) + self._ahead


@pytest.fixture
def clock(monkeypatch):
    """Ask for it before a client. The minute has just begun, so no tick comes by itself."""
    clock = Clock()
    for database in dialect.Database, server.Server:
        monkeypatch.setattr(database, "now", lambda _: to_micros(clock.now()))
    # Heartbeats are on the real clock, and must not look old.
    monkeypatch.setenv("PERDURE_LEASE_SECONDS", "86400")
    for database in dialect.Database, sqlite.Sqlite:
        monkeypatch.setattr(database, "last_seen", lambda *_: to_micros(clock.now()))
    return clock


class Ticks:
    """A client without a worker, and one schedule's history in brief."""

    def __init__(self, url, client, clock):
        self.url, self.client, self.clock = url, client, clock

    def worker(self):
        return Worker(self.url, poll_interval=0.01, drain_timeout=0)

    def add(self, target, input_data=None, **options):
        """The schedule "s", which ticks every minute."""
        return self.client.schedule_workflow(
            target, "* * * * *", input_data, schedule_id="s", **options
        )

    def info(self):
        return self.client.get_schedule("s")

    async def release(self, *ticks):
        for tick in ticks:
            await self.client.signal_workflow(tick.run_id, "go")

    async def history(self, schedule_id="s"):
        return (await self.client.get_schedule_history(schedule_id, 1000))[::-1]

    async def are(self, *statuses, schedule_id="s"):
        async def arrived():
            history = await self.history(schedule_id)
            return [tick.status for tick in history] == list(statuses) and history

        try:
            return await eventually(arrived, 20)
        except AssertionError:
            raise AssertionError(await self.history(schedule_id)) from None

    async def next_minute(self, *statuses):
        self.clock.skip(60)
        return await self.are(*statuses)


@pytest.fixture
async def ticks(db_url, clock):
    """The database comes first, since its server may take many seconds to start."""
    async with Client(db_url) as client:
        yield Ticks(db_url, client, clock)


@pytest.fixture
def gated():
    @workflow
    async def gated(ctx):
        await ctx.wait_for_signal("go")

    return gated


@pytest.fixture
def quick():
    @workflow
    async def quick(ctx):
        return ctx.scheduled_for

    return quick


@pytest.fixture
def brittle():
    """Its step fails while `brittle.broken` is true."""

    @activity
    async def step():
        if brittle.broken:
            raise ConnectionError("the bank is closed")

    @workflow
    async def brittle():
        await step()

    brittle.broken = True
    return brittle
