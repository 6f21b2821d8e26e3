"""What each section of the benchmark works with: databases, peers, and measuring in turns."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from benchmarks.measuring import ROOT, command, kind_of
from benchmarks.peers import PEERS
from benchmarks.table import FAILED, NOT_INSTALLED, Series
from tests.support.servers import MissingServer, Server, running_server

DATABASES = {"sqlite": "SQLite", "postgresql": "PostgreSQL", "mysql": "MySQL"}
MOST_SECONDS = 900


class Failed(Exception):
    """A measurement crashed, hung or gave a wrong result."""


class NotInstalled(Exception):
    """Its text says how to install what is missing."""


def measure(module: str, function: str, *arguments: object) -> Any:
    """What the function returns in a new process."""
    words = command(module, function, *arguments)
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, process_group=0) as child:
        try:
            said, _ = child.communicate(timeout=MOST_SECONDS)
        except subprocess.TimeoutExpired:
            raise Failed(f"{module}'s {function} took over {MOST_SECONDS} s") from None
        finally:
            with suppress(ProcessLookupError):  # with any server or worker that it left behind
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        raise Failed(f"{module} failed at {function}")
    return json.loads(said.splitlines()[-1])


@dataclass
class Bench:
    stack: ExitStack
    rounds: int = 3
    # In place of each section's own.
    size: int | None = None
    seconds: int = 5
    prefill: int = 0
    peers: Collection[str] = tuple(PEERS)
    used_peers: set[str] = field(default_factory=set)
    servers: dict[str, Server] = field(default_factory=dict)
    # Why cells have no figure, each reason once.
    notes: dict[str, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # In the checkout: the system's temporary folder may be in memory, where syncs are free.
        self._folder = self.stack.enter_context(TemporaryDirectory(prefix=".databases-", dir=ROOT))

    def new_folder(self) -> str:
        return mkdtemp(dir=self._folder)

    def new_database(self, kind: str) -> str:
        if kind == "sqlite":
            return f"sqlite:///{self.new_folder()}/benchmark.db"
        if kind not in self.servers:
            try:
                self.servers[kind] = self.stack.enter_context(running_server(kind))
            except MissingServer as missing:
                raise NotInstalled(f"Install a {DATABASES[kind]} server: {missing}.") from None
        return self.servers[kind].new_database()

    def sql(self, url: str, statement: str) -> None:
        if kind_of(url) == "sqlite":
            path = url.removeprefix("sqlite:///")
            with closing(sqlite3.connect(path, isolation_level=None)) as connection:
                connection.execute(statement)
        else:
            self.servers[kind_of(url)].sql(statement, url.rpartition("/")[2])

    def chosen(self, *peers: str) -> list[str]:
        return [peer for peer in peers if peer in self.peers]

    def require(self, engine: str) -> None:
        if engine in PEERS:
            if advice := PEERS[engine].lacks():
                raise NotInstalled(advice)
            self.used_peers.add(engine)

    def on_new_database(self, engine: str, function: str, kind: str | None, *sizes: int) -> Any:
        """With no kind of database, the engine gets a folder for a store of its own."""
        self.require(engine)
        place = self.new_database(kind) if kind else self.new_folder()
        return measure(engine, function, place, *sizes)

    def take(self, side: Callable[[], Any], series: Series) -> None:
        """Adds a figure to the series, or the reason why there can be none."""
        if series.problem:
            return
        try:
            series.values.append(side())
        except (Failed, NotInstalled) as error:
            series.problem = FAILED if isinstance(error, Failed) else NOT_INSTALLED
            self.notes[str(error)] = None
        if sys.stderr.isatty():
            print(end=".", file=sys.stderr, flush=True)

    def once(self, side: Callable[[], Any]) -> Series:
        """For a side that is too long to repeat. If it gives a list, those are its rounds."""
        self.take(side, series := Series())
        if series.values and isinstance(series.values[0], list):
            (series.values,) = series.values
        return series

    def in_turns(self, *sides: Callable[[], Any]) -> list[Series]:
        turns = [(side, Series()) for side in sides]
        for number in range(self.rounds):
            # They take turns at going first, so that a drifting machine favours none.
            for side, series in reversed(turns) if number % 2 else turns:
                self.take(side, series)
        return [series for _, series in turns]


def database_maker(kind: str, stack: ExitStack) -> Callable[[], str]:
    """For a script that needs nothing but new databases."""
    bench = Bench(stack)
    return lambda: bench.new_database(kind)
