"""Several processes on one SQLite file."""

import json
import sqlite3
from contextlib import closing

from tests.support.waiting import eventually

PROCESS = """
    import asyncio, json, logging, os, sys, time
    from perdure import Client, activity, workflow

    @activity
    async def double(n: int) -> int:
        with open("effects", "a") as effects:
            effects.write(f"{n}\\n")
        return 2 * n

    @workflow
    async def doubling(n: int) -> int:
        return await double(n)

    async def run_and_read(client, n):
        result = await client.run_workflow(doubling, {"n": n}, run_id=f"run-{n}")
        await client.list_workflows(limit=5)
        return result

    async def main(url, first):
        async with Client(url, auto_start_worker=True) as client:
            runs = [run_and_read(client, n) for n in range(first, first + 50)]
            print(json.dumps(await asyncio.gather(*runs)))

    logging.basicConfig(level=logging.WARNING)
    open(f"ready-{os.getpid()}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.001)
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
"""


async def test_processes_that_open_a_new_file_together_meet_no_lock_error(processes, sqlite_url):
    folder, script = processes.folder, processes.write("process.py", PROCESS)
    started = [processes.start(script, sqlite_url, first) for first in range(0, 200, 50)]
    await eventually(lambda: len(list(folder.glob("ready-*"))) == len(started))
    (folder / "go").touch()
    await eventually(lambda: (folder / "effects").exists() or started[0].poll() is not None)
    listing = processes.run(
        "-c", "from perdure.cli import main; main()", "--db", sqlite_url, "list", "--json"
    )
    await eventually(lambda: all(process.poll() is not None for process in started), timeout=60)

    assert (listing.returncode, listing.stderr) == (0, "")
    assert json.loads(listing.stdout)
    # A log that is JSON alone has no warning in it.
    results = [n for process in started for n in json.loads(process.log.read_text())]
    assert results == [2 * n for n in range(200)]
    assert sorted(map(int, (folder / "effects").read_text().split())) == list(range(200))
    with closing(sqlite3.connect(folder / "perdure.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT count(*) FROM perdure_schema").fetchall() == [(1,)]
