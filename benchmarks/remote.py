"""A remote worker's throughput, beside a worker on the database and beside Restate."""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.table import Row, compared


def remote(bench: Bench, kind: str) -> Iterator[Row]:
    size, restate_size = bench.size or 3000, bench.size or 1000

    def side(engine, kind, size):
        return partial(bench.on_new_database, engine, "queued", kind, size)

    ours, direct, *restate = bench.in_turns(
        side("perdure_remote", kind, size),
        side("perdure", kind, size),
        *(side(peer, None, restate_size) for peer in bench.chosen("restate")),
    )
    work = f"{size:,} runs"
    yield compared(work, "runs/s", ours, "client and worker on the database", direct, 1 / 3)
    for theirs in restate:
        yield compared(work, "runs/s", ours, f"Restate, {restate_size:,} runs", theirs, 2)
