import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import ModuleType

import perdure
from perdure.model import errors

ROOT = Path(__file__).parents[1]
UV = sys.executable, "-m", "uv", "--quiet", "--no-python-downloads"


def run(*command, cwd):
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_install(requirement, tmp_path):
    home = tmp_path / "elsewhere"
    (home / "files").mkdir(parents=True)
    (home / "files/a").write_bytes(b"one")
    shutil.copy(ROOT / "examples/index_folder.py", home)
    run(*UV, "venv", "--python", sys.executable, "venv", cwd=home)
    python, command = home / "venv/bin/python", home / "venv/bin/perdure"
    run(*UV, "pip", "install", "--python", python, requirement, cwd=home)
    index = json.loads(run(python, "index_folder.py", "files", cwd=home))
    assert index["sha256"] == {"a": hashlib.sha256(b"one").hexdigest()}
    target = "index_folder.py:index_folder"
    printed = run(command, "run", target, "--input", '{"folder": "files"}', cwd=home)
    assert json.loads(printed) == index


def test_a_wheel_runs_the_example_outside_the_checkout(tmp_path):
    run(*UV, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "perdure/py.typed" in archive.namelist()
    check_install(wheel, tmp_path)


def test_an_install_from_git_runs_the_example_outside_the_checkout(tmp_path):
    # A repository of the working tree, so that uncommitted changes are tested too.
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = "git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "."], ["commit", "--message", "Snapshot"]:
        run(*git, *arguments, cwd=repository)
    check_install(f"git+{repository.as_uri()}", tmp_path)


def test_all_lists_exactly_what_is_exported():
    def ours(module):
        return {
            name
            for name, value in vars(module).items()
            if not isinstance(value, ModuleType)
            and getattr(value, "__module__", "").startswith("perdure.")
        }

    listed = set(perdure.__all__)
    assert all(hasattr(perdure, name) for name in listed)
    assert ours(perdure) | set(perdure._LOADED_ON_USE) <= listed
    assert {name for name in ours(errors) if isinstance(getattr(errors, name), type)} <= listed


def test_every_export_is_in_the_reference():
    words = set(re.findall(r"\w+", (ROOT / "docs/python.md").read_text()))
    assert set(perdure.__all__) - words == set()


# In strict mode an ignore that is not needed is an error, so each one proves a refusal.
TYPED = """
import asyncio
from typing import assert_type
from perdure import Client, SyncClient, WorkflowContext, activity, workflow

@activity
async def fetch(url: str) -> bytes: return b""

@activity(timeout=5)
def size(data: bytes) -> int: return 0

@workflow
async def flow(ctx: WorkflowContext, url: str) -> float:
    assert_type(await fetch(url), bytes)
    assert_type(await size.options(timeout=1)(b""), int)
    assert_type(await asyncio.gather(fetch(url), size(b"")), tuple[bytes, int])
    assert_type(await asyncio.create_task(size(b"")), int)
    assert_type(await ctx.execute_activity(size, b""), int)
    await fetch(1)  # type: ignore[arg-type]
    await size()  # type: ignore[call-arg]
    return 0.0

async def main(client: Client, blocking: SyncClient) -> None:
    assert_type(await client.run_workflow(flow, {"url": ""}), float)
    assert_type(await client.run_workflow(size, {"data": b""}), int)
    assert_type(blocking.run_workflow(flow, {"url": ""}), float)
"""


def test_mypy_sees_the_real_parameters_and_results(processes):
    processes.write("typed.py", TYPED)
    done = processes.run("-m", "mypy", "--strict", "typed.py", env={"MYPYPATH": str(ROOT / "src")})
    assert done.returncode == 0, done.stdout
