"""The workloads that all engines run, and the ratios over DBOS that Perdure aims for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from benchmarks.bench import DATABASES, Bench, measure
from benchmarks.peers import PEERS
from benchmarks.table import Row, alone, compared

MYSQL_OVER_POSTGRESQL = 0.5


@dataclass(frozen=True)
class Workload:
    title: str
    unit: str
    # For Perdure, for most peers, and for Temporal: each has work for a few seconds at most.
    sizes: tuple[int, int, int]
    # On SQLite and on PostgreSQL.
    over_dbos: tuple[float, float]

    def size(self, engine: str) -> int:
        return self.sizes[{"perdure": 0, "temporal": 2}.get(engine, 1)]


WORKLOADS = {
    "throughput": Workload("runs of 3 steps, many at once", "runs/s", (3000, 500, 100), (30, 12)),
    "latency": Workload("one such run at a time, the median", "ms", (200, 200, 30), (3, 3)),
    "chain": Workload("one run, its steps in sequence", "steps/s", (1000, 1000, 150), (3, 2)),
    "fanout": Workload("one run, its steps at once", "steps/s", (1000, 1000, 400), (15, 10)),
    "signal": Workload("from a signal to the result, the median", "ms", (50, 50, 30), (4, 4)),
    "enqueue": Workload("durable starts, with no worker", "starts/s", (2000, 2000, 300), (8, 6)),
    "queued": Workload("one process starts, another runs", "runs/s", (1000, 500, 100), (10, 10)),
}


class Side(NamedTuple):
    engine: str
    # None for an engine with a store of its own.
    kind: str | None

    def title(self) -> str:
        name = PEERS[self.engine].title if self.engine in PEERS else "Perdure"
        return f"{name} on {DATABASES[self.kind]}" if self.kind else name


def baselines(bench: Bench, kinds: list[str]) -> dict[str, list[Side]]:
    """What Perdure is set against on each kind of database."""
    found = {
        "sqlite": [Side(peer, "sqlite") for peer in bench.chosen("dbos")],
        "postgresql": [Side(peer, "postgresql") for peer in bench.chosen("dbos", "absurd")],
        "mysql": [Side("perdure", "postgresql")],
    }
    # These are servers, so they stand beside PostgreSQL where that is measured.
    home = "postgresql" if "postgresql" in kinds else "sqlite"
    found[home] += [Side(peer, None) for peer in bench.chosen("temporal", "restate")]
    return {kind: found[kind] for kind in DATABASES if kind in kinds}


def workload_rows(bench: Bench, name: str, kinds: list[str]) -> Iterator[Row]:
    workload, beside = WORKLOADS[name], baselines(bench, kinds)

    def size(side: Side) -> int:
        return bench.size or workload.size(side.engine)

    @cache
    def filled(kind: str) -> str:
        measure("perdure", "throughput", url := bench.new_database(kind), bench.prefill)
        return url

    def take(side: Side) -> float:
        if bench.prefill and side.engine == "perdure" and name != "enqueue":
            return measure("perdure", name, filled(side.kind), size(side))
        return bench.on_new_database(side.engine, name, side.kind, size(side))

    sides = dict.fromkeys(s for kind in beside for s in (Side("perdure", kind), *beside[kind]))
    found = dict(zip(sides, bench.in_turns(*(partial(take, side) for side in sides)), strict=True))
    for kind, others in beside.items():
        ours = Side("perdure", kind)
        work = f"{DATABASES[kind]}, size {size(ours):,}"
        targets = {"dbos": workload.over_dbos[kind != "sqlite"], "perdure": MYSQL_OVER_POSTGRESQL}
        if not others:
            yield alone(work, workload.unit, found[ours])
        for other in others:
            title, target = f"{other.title()}, size {size(other):,}", targets.get(other.engine)
            yield compared(work, workload.unit, found[ours], title, found[other], target)
