"""Makes `formats/VERSION/` for the present schema: `python -m tests.deploys.store_format`."""

import asyncio
import shutil
import sqlite3
import tempfile
import traceback
from contextlib import closing
from pathlib import Path
from unittest import mock

from perdure import Client, SpecBuilder
from perdure.store.sql.schema import VERSION
from tests.deploys import stored_app as app
from tests.support.waiting import eventually, reaches


async def make_runs(client):
    """Returns the id of each run, by the name of its file."""
    spec = SpecBuilder("onboarding")
    with spec.for_each([1, spec.input("seats", int)], name="each") as seat:
        spec.task("note", seat)
    spec.output(spec.wait_for("signed"))
    await client.deploy_spec(spec)
    await client.schedule_workflow(app.purchase, "0 9 29 2 *", schedule_id="leap-day")
    runs = {"scheduled": await client.trigger_schedule("leap-day")}
    await reaches(client, runs["scheduled"], "SUCCESS")
    for run_id, target, data, status in [
        ("finished", app.purchase, {}, "SUCCESS"),
        ("waiting", app.purchase, {"wait": True}, "WAITING"),
        ("cancelled", app.refund, {}, "WAITING"),
        ("failed", app.declined, {}, "FAILED"),
        ("resumed", app.declined, {}, "FAILED"),
        ("approval", app.refund, {}, "WAITING"),
        ("parent", app.family, {}, "WAITING"),
        ("spec", "onboarding", {"seats": 2}, "WAITING"),
        ("continued", app.Meter, {}, "WAITING"),
    ]:
        metadata = {"token": "not-a-real-token"} if target is app.refund else None
        runs[run_id] = await client.start_workflow(target, data, run_id=run_id, metadata=metadata)
        await reaches(client, run_id, status)
    await client.cancel_workflow("cancelled")
    await reaches(client, "cancelled", "CANCELLED")
    app.declines["card"] = False
    await client.resume_workflow("resumed")
    await reaches(client, "resumed", "SUCCESS")
    await client.signal_workflow("continued", "add", 12)
    await client.signal_workflow("continued", "add", 3)
    (child,) = await client.list_workflows(parent_run_id="parent")
    runs["child"] = child.run_id

    async def at_rest():
        waits = [await client.why(run_id) for run_id in ("waiting", child.run_id, "spec")]
        total = await client.query_workflow("continued", "read")
        return total == 15 and all("the signal" in wait for wait in waits)

    await eventually(at_rest)
    return runs


async def make(folder, scratch):
    url = f"sqlite:///{scratch}"
    async with Client(url, auto_start_worker=True) as client:
        runs = await make_runs(client)
    async with Client(url) as client:
        await client.start_workflow(app.purchase, run_id="pending")
        await client.signal_workflow("continued", "add", 1)  # it stays in the inbox
        for name, run_id in runs.items():
            (folder / f"{name}.json").write_text(await client.export_workflow(run_id), "utf-8")
    with closing(sqlite3.connect(scratch)) as database:
        database.executescript("PRAGMA journal_mode=DELETE; PRAGMA page_size=512; VACUUM")
    shutil.copy(scratch, folder / "perdure.sqlite")


if __name__ == "__main__":
    folder = Path(__file__).parent / "formats" / str(VERSION)
    folder.mkdir(exist_ok=True)
    # Whole tracebacks would name the folders of whoever runs this.
    short = mock.patch("traceback.format_exception", traceback.format_exception_only)
    with tempfile.TemporaryDirectory() as scratch, short:
        asyncio.run(make(folder, Path(scratch, "perdure.db")))
