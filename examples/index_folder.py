"""Hashes and indexes the files of a folder, in parallel and durably.

    python examples/index_folder.py FOLDER

Kill it at any point and run it again: it goes on, and hashes only what is missing or has changed.
"""

import asyncio
import hashlib
import json
import os
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from perdure import BusinessError, Client, PerdureError, Status, Worker, activity, workflow

MOST_PASSES = 10


@dataclass(frozen=True)
class File:
    """One state of a file: any write to it gives another."""

    name: str
    size: int
    changed: tuple[int, int]


@dataclass
class Index:
    bytes: int
    sha256: dict[str, str]
    duplicates: list[list[str]]


@activity
def list_files(folder: str) -> list[File]:
    """Every file but hidden ones and Perdure's own database."""

    def walk(parent: str, prefix: str) -> list[File]:
        files = []
        for entry in sorted(os.scandir(parent), key=lambda entry: entry.name):
            if entry.name.startswith((".", "perdure.db")):
                continue
            if entry.is_dir(follow_symlinks=False):
                files += walk(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_file():
                stat = entry.stat()
                changed = stat.st_mtime_ns, stat.st_ctime_ns
                files.append(File(prefix + entry.name, stat.st_size, changed))
        return files

    return walk(folder, "")


@activity
def hash_file(folder: str, name: str) -> str | None:
    try:
        with Path(folder, name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None  # deleted since it was listed, which the next listing shows


@workflow
async def index_folder(folder: str) -> Index:
    """The SHA-256 of every file in a folder, and which files are copies of each other."""
    digests: dict[File, str | None] = {}
    # A run can pause for days, so it ends only on a listing that holds nothing new.
    for _ in range(MOST_PASSES):
        files = await list_files(folder)
        new = [file for file in files if not digests.get(file)]
        if not new:
            return summarize(files, {file.name: str(digests[file]) for file in files})
        hashed = await asyncio.gather(*(hash_file(folder, file.name) for file in new))
        digests.update(zip(new, hashed, strict=True))
    raise BusinessError("unsettled", f"{new[0].name} keeps changing")


def summarize(files: list[File], sha256: dict[str, str]) -> Index:
    copies = defaultdict(list)
    for name, digest in sha256.items():
        copies[digest].append(name)
    duplicates = [names for names in copies.values() if len(names) > 1]
    return Index(sum(file.size for file in files), sha256, duplicates)


async def unfinished_run(client: Client, folder: str) -> tuple[str | None, int]:
    """The id of an interrupted run on this folder, and how many steps it has recorded."""
    for run in await client.list_workflows(name=index_folder.name):
        if run.status in (Status.PENDING, Status.RUNNING):
            status = await client.get_workflow_status(run.run_id)
            if status.input_data == {"folder": folder}:
                return run.run_id, sum(step.status is Status.SUCCESS for step in status.steps)
    return None, 0


async def main(folder: str) -> None:
    async with Client() as client:
        run_id, reused = await unfinished_run(client, folder)
        run_id = await client.start_workflow(index_folder, {"folder": folder}, run_id=run_id)
        async with Worker().serve_only(run_id):
            index = await client.get_workflow_result(run_id)
    print(json.dumps(asdict(index), indent=2))
    print(f"Indexed {len(index.sha256)} files; reused {reused} recorded steps.", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.path.isdir(sys.argv[1]):
        print(f"usage: {sys.argv[0]} FOLDER, where FOLDER exists", file=sys.stderr)
        sys.exit(2)
    try:
        asyncio.run(main(os.path.realpath(sys.argv[1])))
    except PerdureError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
