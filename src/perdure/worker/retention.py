"""Deletes old runs and their logs in small batches: once when asked, or as a worker's policy."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress

from perdure.model.errors import PerdureError
from perdure.model.operating import Bookmark, Pruned
from perdure.model.times import SECOND, describe_duration
from perdure.specs.logs import logs_folder, run_folder
from perdure.store.interface import Store

log = logging.getLogger("perdure")

# After a batch it rests this many times as long, so runs keep most of the database's time.
_REST = 2.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 600.0
_STEP_LOG = re.compile(r".+\.\d+\.log")


async def prune(store: Store, older_than: float, dry_run: bool = False) -> Pruned:
    before = store.now() - round(older_than * SECOND)
    pruned, bookmark = Pruned(), Bookmark()
    while True:
        began = time.monotonic()
        swept = await store.prune(before, bookmark, dry_run)
        pruned.runs += len(swept.run_ids)
        pruned.skipped_ticks += swept.skips
        if not dry_run and (swept.run_ids or swept.skips):
            took = time.monotonic() - began
            await remove_logs(swept.run_ids)
            await asyncio.sleep(_REST * took)
        if swept.next is None:
            return pruned
        bookmark = swept.next


async def keep_pruning(store: Store, retention: float) -> None:
    task = asyncio.current_task()
    assert task is not None
    # Before Python 3.12, `wait_for` in a driver can swallow a cancel.
    while not task.cancelling():
        try:
            if runs := (await prune(store, retention)).runs:
                log.info(
                    "pruned %d runs that ended over %s ago", runs, describe_duration(retention)
                )
        except Exception as error:
            log.error("cannot prune: %s", error, exc_info=not isinstance(error, PerdureError))
        if not task.cancelling():
            await asyncio.sleep(min(max(retention / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))


async def remove_logs(run_ids: Sequence[str]) -> None:
    if run_ids and os.path.isdir(logs_folder()):
        await asyncio.to_thread(_remove_logs, run_ids)


def _remove_logs(run_ids: Sequence[str]) -> None:
    """Only what a step wrote: the logs folder may hold other programs' files too."""
    for folder in filter(os.path.isdir, map(run_folder, run_ids)):
        try:
            names = os.listdir(folder)
            logs = list(filter(_STEP_LOG.fullmatch, names))
            with suppress(FileNotFoundError):
                for name in logs:
                    os.remove(os.path.join(folder, name))
                if logs == names:
                    os.rmdir(folder)
        except OSError as error:
            log.warning("the logs in %s cannot be removed: %s", folder, error.strerror)
