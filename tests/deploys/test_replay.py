import asyncio
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass

import pytest
from pydantic import SecretStr

from perdure import (
    Client,
    Divergence,
    InvalidInput,
    RetryPolicy,
    SpecBuilder,
    UnknownWorkflow,
    WorkflowFailed,
    activity,
    replay,
    workflow,
)
from tests.support.api import local_server
from tests.support.waiting import reaches

TOKEN = "tok-0123456789"


@dataclass
class Receipt:
    cents: int
    tags: set[str]


@pytest.fixture
def effects():
    return []


@pytest.fixture
def echo(effects):
    @activity
    async def echo(value):
        effects.append(value)
        return value

    return echo


@pytest.fixture
def exported(sqlite_client, tmp_path):
    """`await exported(workflow, ...)` runs it to its end, and gives the file."""

    async def export(target, *input_data, until=None, **options):
        run_id = await sqlite_client.start_workflow(target, *input_data, **options)
        if until:
            await reaches(sqlite_client, run_id, until)
        else:
            with suppress(WorkflowFailed):
                await sqlite_client.get_workflow_result(run_id)
        path = tmp_path / f"{run_id}.json"
        path.write_text(await sqlite_client.export_workflow(run_id), "utf-8")
        return path

    return export


def order_with(echo, change=None):
    @workflow
    async def order(ctx, cents: int) -> Receipt:
        await asyncio.gather(echo(ctx.uuid()), echo(2**70), asyncio.sleep(0.001))
        paid = await echo(cents + (change == "argument"))
        if change == "last step" or (change == "patch" and ctx.patched("audit")):
            await echo("audit")
        if change == "error":
            raise KeyError("total")
        if change == "wait":
            await ctx.wait_for_signal("shipped")
        return Receipt(paid + (change == "result"), {"é", "b", "c"})

    return order


@pytest.mark.parametrize("change", [None, "patch"])
async def test_an_export_replays_to_its_result_and_runs_no_step(exported, echo, effects, change):
    path = await exported(order_with(echo), {"cents": 5})
    effects.clear()
    order_with(echo, change)
    for done in replay(path), await asyncio.to_thread(replay, path):
        assert (done.status, done.result) == ("SUCCESS", Receipt(5, {"é", "b", "c"}))
    assert (effects, done.masked) == ([], False)


@pytest.mark.parametrize(
    ("change", "now"),
    [
        ("argument", r'asks for activity echo\("value":6\)'),
        ("last step", "asks for activity echo.*audit"),
        ("error", "raises KeyError"),
        ("wait", "does not end there"),
        ("result", 'returns {"cents":6'),
    ],
)
async def test_code_that_does_something_else_diverges(exported, echo, change, now):
    path = await exported(order_with(echo), {"cents": 5})
    order_with(echo, change)
    with pytest.raises(Divergence, match=f"Now: it {now}"):
        replay(path)


async def test_a_failure_comes_back_until_the_code_is_mended(exported, echo):
    path = await exported(order_with(echo, "error"), {"cents": 5})
    assert (replay(path).status, type(replay(path).error)) == ("FAILED", KeyError)
    order_with(echo, "last step")
    done = replay(path)
    assert (done.status, done.recorded_status) == ("WAITING", "FAILED")
    assert done.open_calls == ['activity echo("value":"audit")']


async def test_waiting_cancelled_and_retried_runs_replay(exported, echo, sqlite_client):
    path = await exported(order_with(echo, "wait"), {"cents": 5}, run_id="a", until="WAITING")
    assert replay(path).status == "WAITING"
    await sqlite_client.cancel_workflow("a")
    path = await exported("order", {"cents": 5}, run_id="a", until="CANCELLED")
    assert replay(path).status == "CANCELLED"
    assert replay(await exported("order", {"cents": 1}, delay=99, until="PENDING")).result is None
    failures = [ConnectionError()]

    @activity
    async def fragile():
        if failures:
            raise failures.pop()

    @workflow(retry_policy=RetryPolicy(initial_delay=0))
    async def retried(ctx):
        await fragile()
        return await echo(ctx.random.random())

    done = replay(await exported(retried, run_id="b"))
    assert done.result == await sqlite_client.get_workflow_result("b")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_that_was_formatted_and_saved_again_replays(exported, echo, encoding):
    path = await exported(order_with(echo), {"cents": 5})
    text = json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=True)
    path.write_text(text, encoding, newline="\r\n")
    assert replay(path).result == Receipt(5, {"é", "b", "c"})


async def test_a_bad_file_gets_an_error_that_names_the_cause(exported, echo):
    path = await exported(order_with(echo), {"cents": 5})
    text = path.read_text("utf-8")
    for content, error, cause in [
        (text[:-40], InvalidInput, "not a whole file from `perdure export`"),
        ("{}", InvalidInput, "perdure_export"),
        (text.replace('"perdure_export":1', '"perdure_export":2'), InvalidInput, "newer Perdure"),
        (text.replace('"order"', '"gone"'), UnknownWorkflow, "import the workflow 'gone'"),
    ]:
        path.write_text(content, "utf-8")
        with pytest.raises(error, match=cause):
            replay(path)
    with pytest.raises(InvalidInput, match="cannot be read"):
        replay(path.with_name("absent.json"))


def caller_with(echo, cents=5):
    @workflow
    async def child(token: str):
        return await echo(token)

    @workflow
    async def call(ctx):
        token = ctx.metadata["token"]
        ctx.set_searchable(who=token)
        await echo({"auth": f"Bearer {token}", "cents": cents, "region": ctx.metadata["region"]})
        await echo({token: ["x" * 200, token]})
        return await child(token)

    return call


async def test_masked_values_are_left_out_and_the_run_still_replays(exported, echo):
    path = await exported(caller_with(echo), metadata={"token": TOKEN, "region": "eu"})
    assert TOKEN not in path.read_text()
    # Nor is there a digest to try guesses against.
    calls = [entry for entry in json.loads(path.read_text())["journal"] if entry[0] == "called"]
    assert [call[5] for call in calls] == ["masked 1", "masked 2", "masked 3"]
    assert (replay(path).result, replay(path).masked) == ("***", True)
    assert replay(path, metadata={"token": "any stand-in", "region": "eu"}).status == "SUCCESS"
    caller_with(echo, cents=6)
    with pytest.raises(Divergence, match='"cents":6'):
        replay(path)


async def test_a_run_that_depends_on_a_masked_value_says_so_and_takes_it_back(exported, echo):
    @workflow
    async def sign(ctx):
        await echo(hashlib.sha256(ctx.metadata["token"].encode()).hexdigest())

    path = await exported(sign, metadata={"token": TOKEN})
    with pytest.raises(Divergence, match="in place of the run's masked values"):
        replay(path)
    assert replay(path, metadata={"token": TOKEN}).status == "SUCCESS"


async def test_values_of_secret_types_are_left_out(exported, echo):
    @workflow
    async def login(password: SecretStr):
        await echo(password)
        await echo(password.get_secret_value())

    path = await exported(login, {"password": SecretStr("hunter2")})
    assert "hunter2" not in path.read_text()
    assert replay(path).status == "SUCCESS"


async def test_a_spec_travels_with_its_run_without_its_masked_inputs(exported, echo, sqlite_client):
    spec = SpecBuilder("flow")
    spec.task("echo", spec.input("word", str, masked=True))
    spec.output(spec.task("echo", 3))
    await sqlite_client.deploy_spec(spec)
    path = await exported("flow", {"word": "sesame"})
    assert "sesame" not in path.read_text()
    assert replay(path).result == 3


async def test_a_masked_number_needs_a_stand_in(exported, echo, sqlite_client):
    spec = SpecBuilder("flow")
    spec.task("echo", spec.input("pin", int, masked=True))
    await sqlite_client.deploy_spec(spec)
    path = await exported("flow", {"pin": 90210417})
    assert "90210417" not in path.read_text()
    with pytest.raises(Divergence, match=r"(?s)pin.*give the value, or a stand-in"):
        replay(path)
    assert replay(path, input_data={"pin": 1111}).status == "SUCCESS"


async def test_a_viewer_exports_through_a_server(exported, echo, sqlite_client, sqlite_url):
    path = await exported(caller_with(echo), run_id="a", metadata={"token": TOKEN, "region": "eu"})
    key = await sqlite_client.create_key("reader", "viewer")
    async with local_server(sqlite_url) as url, Client(server_url=url, api_key=key) as remote:
        assert await remote.export_workflow("a") == path.read_text()


FLOW = """\
import os
from perdure import activity, workflow

@activity
async def price() -> int:
    return 4200

@workflow
async def order():
    cents = await price()
    if os.environ.get("STOP"):
        breakpoint()
    return cents + int(os.environ.get("FEE", 0))
"""


def test_the_commands_take_a_run_to_a_breakpoint(processes):
    def perdure(*arguments, **options):
        return processes.run("-m", "perdure", *arguments, **options)

    processes.write("shop.py", FLOW)
    assert perdure("run", "shop.py:order", "--run-id", "A1").returncode == 0
    processes.write("a1.json", perdure("export", "A1").stdout)
    command = "replay", "a1.json", "--import-workflows", "shop.py"
    stopped = perdure(*command, env={"STOP": "1", "PYTHONBREAKPOINT": ""}, stdin="p -cents\nc\n")
    assert (stopped.returncode, "(Pdb) -4200" in stopped.stdout) == (0, True)
    assert stopped.stdout.endswith("what run A1 (SUCCESS) recorded, and returns 4200\n")
    changed = perdure(*command, "--json", env={"FEE": "1"})
    assert changed.returncode == 1
    assert "Recorded: the run returned 4200\n  Now: it returns 4201" in changed.stderr
