"""Timing and checks that all engines share."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
STEPS = 3
IN_FLIGHT = 200
WARM_UP_RUNS = 5
# How long a run has been waiting when its signal comes.
SETTLE_SECONDS = 0.02
READY = "ready"

# What each database must answer on an engine's own connection: every commit is synced to disk.
DURABLE = {
    "sqlite": {"PRAGMA journal_mode": "wal", "PRAGMA synchronous": "2"},
    "postgresql": {"SHOW synchronous_commit": "on", "SHOW fsync": "on"},
    "mysql": {"SELECT @@innodb_flush_log_at_trx_commit": "1"},
}


def kind_of(url: str) -> str:
    return next(kind for kind in DURABLE if url.startswith(kind))


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise SystemExit(f"{what} is {found!r:.200}, and should be {wanted!r:.200}")


def expect_chains(results: list[int], runs: int) -> None:
    expect("the list of results", results, [start + STEPS for start in range(runs)])


class Stopwatch:
    """Each `with` block is a lap, and `seconds` is the latest."""

    def __init__(self) -> None:
        self._laps: list[float] = []

    def __enter__(self) -> "Stopwatch":
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._began
        self._laps.append(self.seconds)

    def median_ms(self) -> float:
        return median(self._laps) * 1000


async def in_flight(call: Callable[[int], Awaitable], size: int, at_once: int = IN_FLIGHT) -> list:
    """The results of `call(0)` to `call(size - 1)`."""
    results, left = [None] * size, iter(range(size))

    async def caller() -> None:
        for x in left:
            results[x] = await call(x)

    await asyncio.gather(*(caller() for _ in range(at_once)))
    return results


def resident_megabytes(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_seconds(pid: int) -> float:
    """Of the threads that are alive, to the nanosecond; clock ticks are too coarse for this."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


async def idle_costs(pid: int, megabytes_before: float, windows: int, seconds: int) -> list[dict]:
    """A process's growth in memory and its share of a core, in each window of time. Linux only."""
    await asyncio.sleep(2)  # a worker polls faster for a moment after work
    costs = []
    for _ in range(windows):
        spent = cpu_seconds(pid)
        with Stopwatch() as watch:
            await asyncio.sleep(seconds)
        cpu = 100 * (cpu_seconds(pid) - spent) / watch.seconds
        costs.append({"cpu": cpu, "megabytes": resident_megabytes(pid) - megabytes_before})
    return costs


def command(module: str, function: str, *arguments: object) -> list[str]:
    """Calls a function of an engine, or of a module named in full, in a new process in `ROOT`."""
    return [sys.executable, "-m", "benchmarks.call", module, function, *map(str, arguments)]


@contextmanager
def worker_process(engine: str, url: str) -> Iterator[int]:
    """Yields its process id."""
    with subprocess.Popen(
        command(engine, "serve", url), cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as worker:
        try:
            expect("the worker's greeting", worker.stdout.readline().strip(), READY)
            yield worker.pid
        finally:
            worker.kill()


@contextmanager
def background(*arguments: object) -> Iterator[None]:
    """A program that runs, unheard, for as long as the block lasts."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, arguments)), cwd=ROOT, stdout=quiet, stderr=quiet) as child:
        try:
            yield
        finally:
            child.kill()


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def until_listening(port: int) -> None:
    for _ in range(600):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise SystemExit(f"the program that should listen on port {port} has not started")
