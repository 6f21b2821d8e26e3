import json
import os
import textwrap
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from perdure import Client, Worker, WorkflowError
from tests.cli.conftest import Cli


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "PERDURE_PIPELINES_DIR", "PERDURE_LOGS_DIR":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(processes):
    return Cli(processes)


def write(source, path="pipelines/p.yaml"):
    """`source` is YAML, or a list of steps for a pipeline named p, or a whole one as a dict."""
    if isinstance(source, list):
        source = {"steps": source}
    if isinstance(source, dict):
        source = json.dumps({"name": "p"} | source)
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(".draft")
    draft.write_text(textwrap.dedent(source).lstrip("\n"))
    return str(draft.replace(path))


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def statuses(run):
    return {step.name: str(step.status) for step in run.steps}


def is_alive(pid):
    """A dead process that nothing has collected yet does not count."""
    try:
        os.kill(int(pid), 0)
        return not Path("/proc").exists() or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


class Pipelines:
    """A client beside a worker that starts with the first run."""

    def __init__(self, url, client, stack):
        self.client, self._stack = client, stack
        self.worker = Worker(url, drain_timeout=0)

    async def start(self, source, data=None):
        write(source)
        await self._stack.enter_async_context(self.worker)
        return await self.client.start_workflow("p", data)

    async def end(self, run_id):
        with suppress(WorkflowError):
            await self.client.get_workflow_result(run_id)
        return await self.client.get_workflow_status(run_id)

    async def run(self, source, data=None):
        return await self.end(await self.start(source, data))


@pytest.fixture
async def pipes(sqlite_url):
    async with Client(sqlite_url) as client, AsyncExitStack() as stack:
        yield Pipelines(sqlite_url, client, stack)


@pytest.fixture
async def pipes_on_each(db_url):
    async with Client(db_url) as client, AsyncExitStack() as stack:
        yield Pipelines(db_url, client, stack)
