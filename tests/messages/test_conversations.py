"""A growing list is passed to every step, as an agent passes its conversation."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal

import pytest

from perdure import Client, Status, Worker, WorkflowSuspended, activity, workflow
from tests.support.waiting import reaches


def agent(first=lambda: "hello", edit=lambda messages: None):
    @activity
    async def reply(messages: list) -> dict:
        return {"role": "assistant", "content": f"{len(messages):0200}"}

    @workflow
    async def chat(ctx, turns: int) -> int:
        messages = [first()]
        for turn in range(turns):
            if turn == 40:
                edit(messages)
            messages.append(await reply(messages))
        await ctx.wait_for_signal("end")
        return len(messages)

    return chat


async def test_the_journal_grows_linearly(sqlite_client, tmp_path):
    chat, sizes = agent(), []
    for turns in 100, 400:
        run = await sqlite_client.start_workflow(chat, {"turns": turns})
        await sqlite_client.signal_workflow(run, "end")
        assert await sqlite_client.get_workflow_result(run) == turns + 1
        with closing(sqlite3.connect(tmp_path / "perdure.db")) as database:
            sql = "SELECT SUM(LENGTH(body)) FROM perdure_journal WHERE run_id = ?"
            sizes += database.execute(sql, [run]).fetchone()
    assert 3 < sizes[1] / sizes[0] < 4.2


@dataclass
class Note:
    text: str
    extra: str = field(compare=False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("yes", "no"),
        (["a"], ["a", "b"]),
        (1, True),
        (1, 1.0),
        (0.0, -0.0),
        (Decimal("1.0"), Decimal("1.00")),
        (Note("a", "b"), Note("a", "c")),
    ],
    ids=repr,
)
async def test_a_changed_early_message_is_a_mismatch(sqlite_url, before, after):
    def first():
        return {"content": before}

    async with Client(sqlite_url) as client:
        chat = agent(first)
        async with Worker(sqlite_url):
            run = await client.start_workflow(chat, {"turns": 45})
            await reaches(client, run, Status.WAITING)
        await client.signal_workflow(run, "end")
        agent(first, lambda messages: messages[0].update(content=after))
        async with Worker(sqlite_url):
            with pytest.raises(WorkflowSuspended, match="reply"):
                await client.get_workflow_result(run)
        agent(first)
        await client.resume_workflow(run)
        async with Worker(sqlite_url):
            assert await client.get_workflow_result(run) == 46
