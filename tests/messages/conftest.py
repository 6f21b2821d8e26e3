import pytest

from tests.engine.conftest import engine, lone_client  # noqa: F401
from tests.remote.carriers import db_url, pytest_generate_tests, sqlite_url  # noqa: F401

APP = """
import asyncio, os, sys
from dataclasses import dataclass
from perdure import BusinessError, Worker, activity, current_activity
from perdure import query, signal, update, workflow

@workflow
class Tally:
    def __init__(self):
        self.total, self.open = 0, True
    @signal
    def add(self, amount: int):
        self.total += amount
    @query
    def times(self, factor: int = 1) -> int:
        return self.total * factor
    @update
    def close(self, expected: int) -> int:
        if expected != self.total:
            raise BusinessError("Mismatch", "the total differs", {"total": self.total})
        self.open = False
        return self.total
    async def run(self, ctx):
        await ctx.wait_until(lambda: not self.open)
        return self.total

@dataclass
class Limit:
    cents: int = 0

@workflow
async def limited(ctx) -> int:
    return (await ctx.wait_for_approval("limit", form=Limit)).data.cents

@activity
async def speak() -> None:
    current_activity().emit(f"{sys.argv[2]} begins")
    while sys.argv[2] == "first":
        await asyncio.sleep(1)
    current_activity().emit("ends")

Worker(sys.argv[1], poll_interval=0.02).run()
"""


@pytest.fixture
def elsewhere(processes):
    """`elsewhere(url)` starts a worker process whose code this process lacks."""
    processes.write("app.py", APP)
    return lambda url, label="": processes.start("app.py", url, label)
