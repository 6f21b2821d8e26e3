import json

import pytest

from perdure import Client
from tests.support.waiting import eventually

DESK = """
from dataclasses import dataclass
from perdure import activity, query, signal, update, workflow

@dataclass
class Limit:
    cents: int

@workflow
class Till:
    def __init__(self):
        self.total, self.open = 0, True
    @signal
    def add(self, amount: int):
        self.total += amount
    @query
    def now(self) -> int:
        return self.total
    @update
    def close(self, expected: int) -> int:
        if expected != self.total:
            raise ValueError("the total differs")
        self.open = False
        return self.total
    async def run(self, ctx):
        await ctx.wait_until(lambda: not self.open)
        ctx.emit({"total": self.total})
        ctx.emit("bye\\x1b")

@activity
async def double(n: int) -> int:
    return 2 * n

@workflow
async def helper(n: int) -> int:
    return await double(n)

@workflow(searchable=["order"], version=1)
async def order(ctx, order: str):
    ctx.set_searchable(step_id="any name")
    n = await helper(1)
    decision = await ctx.wait_for_approval("boss", message="Pay\\x1b[2J?", form=Limit)
    return [n, decision.approved, decision.by, decision.comment, decision.data]

@workflow(name="priced", version=1)
async def old(n: int, extra: int = 0):
    return await double(n) + extra

@workflow(name="priced", version=2)
async def new(n: int):
    raise ValueError("too new")
"""


@pytest.fixture
def desk(cli):
    cli.processes.write("desk.py", DESK)
    return "--import-workflows", "desk"


def test_a_run_is_signalled_queried_updated_and_streamed(cli, desk):
    cli("start", "Till", "--run-id", "t", *desk)
    cli.start("worker", *desk)
    for _ in range(2):
        cli("signal", "t", "add", str(2**70), "--dedup-id", "big")
    cli("signal", "t", "add", "-5")
    assert "not valid JSON" in cli.refusal("signal", "t", "add", "five")
    assert "Expected `int`" in cli.refusal("signal", "t", "add", '"five"', *desk)
    assert "ValueError: the total differs" in cli.refusal("update", "t", "close", "1", code=1)
    assert cli.json("query", "t", "now") == 2**70 - 5
    assert cli.json("update", "t", "close", "-", stdin=str(2**70 - 5)) == 2**70 - 5
    assert cli("stream", "t").stdout == f'{{"total": {2**70 - 5}}}\n"bye\\u001b"\n'
    assert cli.json("stream", "t", "--after", "1", "--json")["cursor"] == 2
    assert "finished" in cli.refusal("signal", "t", "add", "1", code=1)


async def test_a_person_finds_and_decides_the_approval_that_run_waits_for(cli, desk, sqlite_url):
    async with Client(sqlite_url) as client:
        running = cli.start("run", "desk:order", "--input", '{"order": "a=1"}', "--run-id", "o")
        await eventually(client.list_approvals)
    listed = cli("approvals").stdout
    assert "boss" in listed
    assert "Pay\\x1b[2J?" in listed
    (child,) = cli.json("list", "--parent", "o", "--json")
    status = cli("status", "o").stdout
    for part in "version 1", '"order": "a=1"', child["run_id"], "approval boss", "approve o":
        assert part in status
    assert "--approve or --reject" in cli.refusal("approve", "o")
    assert "cents" in cli.refusal("approve", "o", "--approve", "--data", "{}")
    answer = "--reject", "--comment", "no funds", "--data", '{"cents": 5}'
    cli("approve", "o", *answer, env={"LOGNAME": "clerk"})
    assert "no open approval" in cli.refusal("approve", "o", "--approve", "--by", "x", code=1)

    assert running.wait(60) == 0
    log = running.log.read_text()
    assert json.dumps([2, False, "clerk", "no funds", {"cents": 5}]) in log
    assert "perdure approve o --approve" in log
    assert "(rejected by clerk)" in cli("status", "o").stdout
    assert "approved=False by=clerk comment=no funds" in cli("events", "o").stdout
    assert [run["run_id"] for run in cli.json("list", "--where", "order=a=1", "--json")] == ["o"]
    assert "KEY=VALUE" in cli.refusal("list", "--where", "order")


def test_a_chosen_version_is_started_and_forked_with_other_input(cli, desk):
    start = "start", "priced", "--input", '{"n": 2}', *desk
    cli(*start, "--run-id", "old", "--version", "1")
    cli(*start, "--run-id", "new")
    cli.start("worker", *desk)
    assert "too new" in cli("stream", "new", code=1).stderr
    cli("stream", "old")
    fork = cli("fork", "old", "--from", "double", "--input", '{"extra": 1}').stdout.strip()
    cli("stream", fork)
    status = cli.json("status", fork, "--json")
    assert (status["result"], status["version"], status["forked_from"]) == (5, "1", "old")
    assert "Did you mean 'double'" in cli.refusal("fork", "old", "--from", "doble")
