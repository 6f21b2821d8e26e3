"""The processes of a measurement, and what they use. The figures come from Linux's /proc."""

import asyncio
import gc
import inspect
import multiprocessing
import os
import re
from contextlib import contextmanager
from pathlib import Path

# Forked from a process that has done the imports, each starts in milliseconds.
FORKS = multiprocessing.get_context("forkserver")


def _main(function, *arguments):
    gc.collect()  # the first after a fork copies most pages, and must not fall in a measurement
    if inspect.iscoroutine(work := function(*arguments)):
        asyncio.run(work)


@contextmanager
def started(function, *arguments):
    """Yields the process once `function` has set the event that is its first argument."""
    ready = FORKS.Event()
    process = FORKS.Process(target=_main, args=(function, ready, *arguments), daemon=True)
    process.start()
    try:
        while not ready.wait(0.05):
            if not (process.is_alive() or ready.is_set()):
                raise SystemExit(f"{function.__name__} has failed")
        yield process
    finally:
        process.kill()
        process.join()


def megabytes(pid, *, peak=False):
    """Of resident memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[1]) / 1024


def cpu_seconds(pid):
    """With that of its children that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
