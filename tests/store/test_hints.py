"""Processes on one SQLite file tell each other when to poll."""

import os
from pathlib import Path

from perdure.model.status import Status
from tests.store.helpers import holding, name_of, opened, turn
from tests.support.waiting import eventually


async def test_a_listener_hears_of_work_and_stops_and_leaves_nothing_behind(sqlite_url):
    heard, folder = [], Path(f"{name_of(sqlite_url)}-locks")
    async with opened(sqlite_url) as listener, opened(sqlite_url) as sender:
        listener.listen(heard.append)
        os.mkfifo(dead := folder / "of-a-killed-process.pipe")
        (held,) = await holding(sender, "r")
        await eventually(lambda: heard == ["work"])
        await sender.commit([turn(held, status=Status.SUCCESS)])
        await eventually(lambda: heard == ["work", "stop"])
        assert not dead.exists()
    assert not list(folder.glob("*.pipe*"))


async def test_a_listener_that_reads_nothing_holds_up_no_commit(sqlite_url):
    async with opened(sqlite_url) as store:
        os.mkfifo(frozen := f"{name_of(sqlite_url)}-locks/frozen.pipe")
        with open(os.open(frozen, os.O_RDWR | os.O_NONBLOCK), "wb", buffering=0) as pipe:
            while pipe.write(b"w" * 4096):
                pass
            assert len(await holding(store, "a", "b")) == 2
