import hashlib
import json
import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest

from perdure import Client, Status, WorkflowFailed
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[1] / "examples"
EXAMPLE = EXAMPLES / "index_folder.py"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "files"
    (folder / "sub").mkdir(parents=True)
    for name, text in {"a": "one", "b": "two", "sub/c é": "one"}.items():
        (folder / name).write_text(text)
    return folder


def index(processes, folder):
    """Runs the example, and checks its answer against the folder as it is now."""
    done = processes.run(EXAMPLE, folder)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["sha256"] == {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file()
    }
    return found, done.stderr


def test_the_example_follows_changes_to_the_folder(processes, folder):
    assert index(processes, folder)[0]["duplicates"] == [["a", "sub/c é"]]
    (folder / "a").write_text("two")
    assert index(processes, folder)[0]["duplicates"] == [["a", "b"]]


async def test_killed_with_9_the_example_reuses_steps_but_not_stale_ones(
    processes, folder, sqlite_url
):
    # Sparse, and so large that hashing it is still under way at the kill.
    with (folder / "huge").open("wb") as huge:
        huge.truncate(1 << 40)
    async with Client(sqlite_url) as client:
        process = processes.start(EXAMPLE, folder)
        (run,) = await eventually(client.list_workflows)

        async def small_files_are_recorded():
            steps = (await client.get_workflow_status(run.run_id)).steps
            return sum(step.status is Status.SUCCESS for step in steps) == 4

        await eventually(small_files_are_recorded)
        process.kill()
        process.wait()
        (folder / "huge").unlink()
        (folder / "b").write_text("changed")
        (folder / "new").write_text("added")

        assert "reused 4 recorded steps" in index(processes, folder)[1]
        steps = (await client.get_workflow_status(run.run_id)).steps
        # Four files before the kill; after it only the changed and the added one.
        assert sum(step.name == "hash_file" for step in steps) == 4 + 2


@pytest.mark.parametrize(
    ("approved", "address", "error", "booked"),
    [
        (True, "1 Quay Road", None, {"reserve", "charge", "ship"}),
        (False, "1 Quay Road", "over budget", {"reserve", "release"}),
        (True, "", "Undeliverable", {"reserve", "charge", "refund", "release"}),
    ],
)
async def test_the_order_is_shipped_or_undone(
    sqlite_url, tmp_path, monkeypatch, approved, address, error, booked
):
    monkeypatch.chdir(tmp_path)
    order = runpy.run_path(EXAMPLES / "order_saga.py")["order"]
    async with Client(sqlite_url, auto_start_worker=True) as client:
        data = {"order_id": "A1", "cents": 250_000, "address": address}
        run = await client.start_workflow(order, data)
        await eventually(client.list_approvals)
        await client.approve_workflow(run, approved, comment="over budget")
        with pytest.raises(WorkflowFailed, match=error) if error else nullcontext():
            await client.get_workflow_result(run)
    entries = [path.read_text().split()[0] for path in (tmp_path / "order-ledger").iterdir()]
    assert sorted(entries) == sorted(booked)


async def test_the_content_pipeline_holds_only_flagged_posts_for_a_person(processes, sqlite_url):
    async with Client(sqlite_url) as client:
        process = processes.start(EXAMPLES / "content_pipeline.py", "tides", "cures", "bees")
        (flagged,) = await eventually(client.list_approvals)
        assert "cures" in flagged.message

        async def the_others_are_done():
            return len(await client.list_workflows("SUCCESS", "post")) == 2

        await eventually(the_others_are_done)
        await client.approve_workflow(flagged.run_id, False, by="editor")
    assert process.wait(60) == 0
    posts = json.loads(process.log.read_text().partition("\n")[2])
    assert [(post["topic"], post["cleared"], post["reviewer"]) for post in posts] == [
        ("tides", True, None),
        ("cures", False, "editor"),
        ("bees", True, None),
    ]


def test_the_agent_calls_its_tool_and_remembers_across_processes(processes):
    def chat(lines):
        done = processes.run(EXAMPLES / "agent.py", "c1", stdin=lines)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    assert chat("add 2 and 40\n") == ["That makes 42."]
    assert chat("hello\nbye\n") == ["That makes 42.", "That was message 2."]


async def test_the_agent_survives_a_model_that_breaks_off_and_asks_for_no_real_tool(sqlite_url):
    example, calls = runpy.run_path(EXAMPLES / "agent.py"), []

    async def model(conversation):
        calls.append(conversation[-1].text)
        yield f"call {len(calls)}"
        if len(calls) == 1:
            raise ConnectionError
        if len(calls) == 2:
            yield example["ToolCall"]("divide", {})

    chat = example["agent_with"](model)
    async with Client(sqlite_url, auto_start_worker=True) as client:
        for said in "hi", "bye":
            await client.signal_or_start_workflow(chat, "c", "user", said)
        await client.get_workflow_result("c")
        shown = [item.value async for item in client.stream_workflow("c")]
    assert shown == ["call 2", "call 3", {"answered": "hi"}]
    assert calls[2].startswith("divide failed")
