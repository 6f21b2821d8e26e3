"""Timing and checks that all engines share."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
STEPS = 3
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
    def __enter__(self) -> "Stopwatch":
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._began


def command(engine: str, function: str, *arguments: object) -> list[str]:
    """Calls one of an engine's functions in a new process. Run it in `ROOT`."""
    return [sys.executable, "-m", "benchmarks.call", engine, function, *map(str, arguments)]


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
