"""Runs the manual's examples, with stand-ins for the names that a page leaves to the reader.

The code of docs/testing.md is run by tests/testing/test_manual.py.
"""

import ast
import asyncio
import inspect
import logging
import shlex
import sys
import textwrap
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from fastapi import FastAPI
from httpx import ASGITransport, AsyncClient

import perdure
from perdure import Client, Status, WorkflowFailed, activity, current_activity
from perdure.testing import Environment
from tests.support.manual import block, blocks
from tests.support.waiting import eventually, reaches

IMPORTS = {name: getattr(perdure, name) for name in perdure.__all__} | {
    "__name__": __name__,
    "asyncio": asyncio,
    "asynccontextmanager": asynccontextmanager,
    "FastAPI": FastAPI,
    "logging": logging,
    "perdure": perdure,
    "timedelta": timedelta,
}


@dataclass
class Item:
    cents: int


def define(source, **names):
    """Runs an example, and returns its variables."""
    exec(source, names := IMPORTS | names)
    return names


async def play(source, **names):
    """The same for one that awaits."""
    code = compile(source, "<manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.isawaitable(started := eval(code, names := IMPORTS | names)):
        await started
    return names


def in_a_workflow(source, then="", **names):
    """A workflow whose body is an example."""
    body = textwrap.indent(source + then, "    ")
    return define(f"@workflow\nasync def example(ctx):\n{body}", **names)["example"]


def commands(page, marker):
    """The arguments of each `perdure` line of a shell example."""
    lines = block(page, marker, "sh").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines]


def succeed(processes, *arguments):
    done = processes.run(*arguments)
    assert done.returncode == 0, done.stderr
    return done


class Steps:
    """Makes activities that note their calls, and raise or return what they are given."""

    def __init__(self):
        self.calls = []

    def __call__(self, **outcomes):
        return {name: self._activity(name, outcome) for name, outcome in outcomes.items()}

    def _activity(self, name, outcome):
        @activity(name=name)
        async def step(*args, **kwargs):
            self.calls.append((name, *args, *kwargs.values()))
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        return step


@pytest.fixture
def steps():
    return Steps()


@pytest.fixture
def env():
    with Environment(now=datetime(2030, 1, 1, tzinfo=UTC)) as env:
        yield env


def test_the_readme(processes):
    processes.write("shop.py", block("README.md", "# shop.py"))
    script = processes.write("call.py", block("README.md", "SyncClient") + "print(receipt)")
    caller = processes.start(script)  # beside the command, since each sleeps for two seconds
    run, status = commands("README.md", "perdure run")
    receipt = succeed(processes, "-m", "perdure", *run).stdout.strip()
    assert receipt.startswith('"receipt-')
    assert receipt in succeed(processes, "-m", "perdure", *status).stdout
    assert caller.wait(60) == 0
    assert caller.log.read_text().splitlines()[-1].startswith("receipt-")


async def test_the_five_minute_start(processes):
    processes.write("orders.py", block("start.md", "@workflow"))
    first = processes.start("-um", "perdure", *commands("start.md", "--input")[0])
    await eventually(lambda: "To decide" in first.log.read_text())
    first.kill()
    first.wait()
    assert "reserved A1" in first.log.read_text()

    why, _, run, status = (
        succeed(processes, "-m", "perdure", *line) for line in commands("start.md", "approve")
    )
    assert "finance" in why.stdout
    assert run.stdout == '"receipt-A1"\n'
    assert "reserved" not in run.stderr
    assert ["charge", "SUCCESS", "2"] in [line.split()[1:4] for line in status.stdout.splitlines()]

    processes.start("-m", "perdure", *commands("start.md", "perdure worker")[0])
    script = processes.write("call.py", block("start.md", "SyncClient"))
    assert succeed(processes, script).stdout == "receipt-A2\n"


def test_a_fan_out(env):
    crawl = define(block("workflows.md", "def crawl"), Page=str)["crawl"]
    env.replace("fetch", lambda url: f"the page {url}")
    env.replace("count_words", lambda page: len(page.split()))
    assert env.run_workflow(crawl, {"urls": ["a", "b"]}) == 6


def test_a_timeout_around_a_step(env, steps):
    @activity
    async def ask_supplier(part):
        await asyncio.sleep(7200)

    names = steps(list_price=5) | {"ask_supplier": ask_supplier, "part": "bolt"}
    example = in_a_workflow(block("workflows.md", "asyncio.timeout"), "return quote", **names)
    assert env.run_workflow(example) == 5


async def test_a_signal(sqlite_client):
    run = await sqlite_client.start_workflow("delivery", allow_unknown=True)
    source = block("messages.md", "def delivery")
    await play(source, client=sqlite_client, run_id=run, webhook_id="w1")
    assert await sqlite_client.get_workflow_result(run) == "depot 4"


async def test_handlers(sqlite_client, steps):
    run = await sqlite_client.start_workflow("Cart", allow_unknown=True)
    await sqlite_client.signal_workflow(run, "add", {"cents": 7})
    names = steps(charge="r1") | {"Item": Item, "Receipt": str, "run_id": run}
    played = await play(block("messages.md", "class Cart"), client=sqlite_client, **names)
    assert (played["receipt"], steps.calls) == ("r1", [("charge", "card-1", 7)])


def test_an_approval_with_a_form(env, steps):
    source = block("messages.md", "wait_for_approval")
    run = env.start_workflow(in_a_workflow(source, order_id="A1", Refund=Item, **steps(refund=0)))
    env.approve_workflow(run, data={"cents": 4200})
    assert steps.calls == [("refund", "A1", 4200)]


def test_children(env):
    @perdure.workflow
    async def post(topic: str) -> str:
        return topic.upper()

    @perdure.workflow
    async def audit(topics: list[str]) -> None:
        await asyncio.sleep(60)

    names = define(block("children-and-sagas.md", "def campaign"), Post=str, post=post, audit=audit)
    assert env.run_workflow(names["campaign"], {"topics": ["a", "b"]}) == ["A", "B"]
    assert [run.workflow_name for run in env.list_workflows(Status.WAITING)] == ["audit"]


def test_a_saga(env, steps):
    names = steps(reserve=0, release=0, charge=0, refund=0, ship=ValueError("no van"))
    source = block("children-and-sagas.md", "ctx.saga")
    with pytest.raises(WorkflowFailed, match="no van"):
        env.run_workflow(in_a_workflow(source, order_id="A1", cents=1, **names))
    assert [call[0] for call in steps.calls] == ["reserve", "charge", "ship", "refund", "release"]


def test_an_at_most_once_step(env, steps):
    definition, call = block("children-and-sagas.md", "at_most_once").split("\n\n\n")
    names = define(definition, reference="r", cents=1, **steps(bank_has=True))

    async def hang(reference, cents):
        await asyncio.sleep(60)

    env.replace("wire", hang)
    env.run_workflow(in_a_workflow(call, **names))
    assert steps.calls == [("bank_has", "r")]


def test_a_patch(env, steps):
    names = steps(check_fraud=0, charge=0) | {"order_id": "A1", "cents": 1}
    env.run_workflow(in_a_workflow(block("changing-code.md", "ctx.patched"), **names))
    assert steps.calls == [("check_fraud", "A1"), ("charge", "A1", 1)]


def test_versions(env):
    define(block("changing-code.md", "checkout_v1"))
    run = env.start_workflow("checkout", {"order_id": "A1", "coupon": "c"})
    assert env.get_workflow_status(run).version == "2"


def test_continuing_as_new(env):
    run = env.start_workflow(
        define(block("changing-code.md", "def meter"), range=lambda _: range(2))["meter"]
    )
    for usage in 3, 4:
        env.signal_workflow(run, "usage", usage)
    assert env.get_workflow_status(run).input_data == {"total": 7}


def test_a_replay_as_a_regression_test(env, tmp_path, monkeypatch):
    orders = type(sys)("orders")
    orders.Receipt = lambda *fields: list(fields)

    @perdure.workflow
    async def checkout():
        return ["A1", 4200]

    env.run_workflow(checkout, run_id="A1")
    (tmp_path / "tests/runs").mkdir(parents=True)
    (tmp_path / "tests/runs/a1.json").write_text(env.export_workflow("A1"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "orders", orders)
    define(block("deploying.md", "replay("))["test_order_a1_still_replays"]()


async def test_a_stream(sqlite_client):
    async def model(prompt):
        yield "token"

    definition, reader = block("streams-and-search.md", "stream_workflow").split("\n\n\n")
    run = await sqlite_client.start_workflow(
        define(definition, model=model)["answer"], {"prompt": ""}
    )
    shown = []
    await play(reader, client=sqlite_client, run_id=run, show=lambda _, value: shown.append(value))
    assert shown == ["token"]


def test_searchable_values(env):
    order = define(block("streams-and-search.md", "set_searchable"))["order"]
    run = env.start_workflow(order, {"customer": "acme"})
    (found,) = env.list_workflows(search={"customer": "acme", "stage": "picking"})
    assert found.run_id == run


def test_activities_on_other_workers(env):
    publish = define(block("fleet.md", "def publish"))["publish"]
    env.replace("scan", lambda path: True)
    env.replace("upscale", lambda path: f"large {path}")
    assert env.run_workflow(publish, {"path": "a.png"}) == "large a.png"


async def test_limits(sqlite_client):
    await play(block("flow-control.md", "set_queue_limits"), client=sqlite_client)
    (run,) = await sqlite_client.list_workflows(name="export")
    await reaches(sqlite_client, run.run_id, Status.SUCCESS)
    assert len(await sqlite_client.list_limits()) == 3


def test_debounce(env):
    reindex = define(block("flow-control.md", "debounce"))["reindex"]
    (run,) = {env.start_workflow(reindex, {"document": text}, key="k") for text in "ab"}
    assert env.get_workflow_status(run).input_data == {"document": "b"}


def test_a_schedule(env, steps):
    report = define(block("schedules.md", "@schedule"), **steps(send_report=None))["report"]
    env.enable_schedules(report)
    env.advance(timedelta(days=1))
    assert steps.calls == [("send_report", "eu", datetime(2030, 1, 1, 8, tzinfo=UTC))]


async def test_a_worker_in_a_web_app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lifespan = define(block("schedules.md", "lifespan"))["lifespan"]
    async with lifespan(FastAPI()), Client("sqlite:///app.db") as client:
        assert len(await client.list_workers()) == 1


async def test_the_api_in_a_web_app(sqlite_url):
    app = define(block("server.md", "create_app"), DATABASE_URL=sqlite_url)["app"]
    http = AsyncClient(transport=ASGITransport(app), base_url="http://localhost")
    async with app.router.lifespan_context(app), http:
        assert (await http.get("/perdure/health")).status_code == 200
        assert (await http.get("/perdure/runs")).status_code == 401


def test_run_ids_on_log_records(env, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    define(block("operating.md", "RunIdFilter"))

    @activity
    def speak():
        logging.getLogger("shop").warning("attempt %d", current_activity().attempt)

    env.run_workflow(speak, run_id="A1")
    assert "WARNING A1 attempt 1" in capsys.readouterr().err


def test_a_built_spec(env, steps):
    steps(charge="r1", send_invoice=None)
    env.deploy_spec(define(block("specs.md", "SpecBuilder"))["spec"])
    assert env.run_workflow("order", {"order_id": "A1", "cents": 4200}) == "r1"


def script(processes, name, text):
    processes.write(name, f"#!/bin/sh\n{text}\n").chmod(0o755)


def test_a_pipeline(processes, monkeypatch):
    processes.write("nightly.yaml", *blocks("pipelines.md", "yaml"))
    script(processes, "pull.sh", 'echo "pulled $1"')
    script(processes, "python", 'echo "$2" > reported')
    monkeypatch.setenv("PATH", str(processes.folder), prepend=":")
    *_, logs = (
        succeed(processes, "-m", "perdure", *line) for line in commands("pipelines.md", "validate")
    )
    assert logs.stdout == "pulled us\n"
    assert (processes.folder / "reported").read_text() == "42\n"


def test_a_spec_in_yaml(processes, monkeypatch):
    file = processes.write("thumbnails.yaml", *blocks("specs.md", "yaml"))
    script(processes, "upload.sh", "touch uploaded")
    monkeypatch.chdir(processes.folder)

    @activity
    def resize(path: str, width: int) -> str:
        return f"{path}@{width}"

    with Environment(pipelines=file) as env:
        assert env.run_workflow("thumbnails", {"files": ["a", "b"]}) == ["a@200", "b@200"]
    assert (processes.folder / "uploaded").exists()


def test_tracing(processes):
    source = block("operating.md", "enable_tracing") + "assert perdure.observing.spans"
    succeed(processes, processes.write("traced.py", source))


def test_a_call_to_a_worker_in_another_language(env):
    env.replace("shout", str.upper)
    source = "return " + block("remote-workers.md", "shout")
    assert env.run_workflow(in_a_workflow(source)) == "HELLO"
