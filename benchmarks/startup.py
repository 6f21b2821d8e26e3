"""How long an import and a short command take."""

import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench, Failed, measure
from benchmarks.commands import PERDURE, timed_command
from benchmarks.table import Row, compared

OURS = "from perdure import Client, workflow"
THEIRS = "from dbos import DBOS"
FLOOR = "import asyncio, sqlite3"
RUNS = 100


def startup(bench: Bench, kind: str) -> Iterator[Row]:
    url, folder = bench.new_database(kind), bench.new_folder()
    measure("perdure", "throughput", url, RUNS)

    def seconds(words: list[str], shows: str = "") -> float:
        timed_command(words, folder, folder)
        took, said = timed_command(words, folder, folder)
        if shows not in said:
            raise Failed(f"`{' '.join(words)}` did not show {shows}")
        return took

    def importing(engine: str, code: str) -> float:
        bench.require(engine)
        return seconds([sys.executable, "-c", code])

    imported, listed, floor, *dbos = bench.in_turns(
        partial(importing, "perdure", OURS),
        partial(seconds, [*PERDURE, "--db", url, "list"], "in_sequence"),
        partial(importing, "python", FLOOR),
        *(partial(importing, peer, THEIRS) for peer in bench.chosen("dbos")),
    )
    for work, ours, target in (f"`{OURS}`", imported, 4), ("`perdure list`", listed, 2):
        for theirs in dbos:
            yield compared(work, "s", ours, f"`{THEIRS}`", theirs, target)
        yield compared(work, "s", ours, f"`{FLOOR}`", floor)
