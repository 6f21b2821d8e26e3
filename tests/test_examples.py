import hashlib
import json
from pathlib import Path

import pytest

from perdure import Client, Status
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[1] / "examples" / "index_folder.py"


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
