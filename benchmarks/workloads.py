"""What is measured, against whom, and the ratios that Perdure aims for."""

from dataclasses import dataclass

# For each kind of database: the engine and the database that Perdure is compared with.
BASELINES = {
    "sqlite": ("dbos", "sqlite"),
    "postgresql": ("dbos", "postgresql"),
    "mysql": ("perdure", "postgresql"),
}


@dataclass(frozen=True)
class Workload:
    unit: str
    size: int
    sqlite: float
    postgresql: float
    mysql: float = 0.5

    def advantage(self, ours: float, theirs: float) -> float:
        """How many times better our figure is."""
        return ours / theirs if self.unit.endswith("/s") else theirs / ours


WORKLOADS = {
    # Runs of three steps, many at a time.
    "throughput": Workload("runs/s", 3000, sqlite=30, postgresql=12),
    # The same runs, one at a time.
    "latency": Workload("ms, median", 200, sqlite=3, postgresql=3),
    # One run with its steps in sequence.
    "chain": Workload("steps/s", 1000, sqlite=3, postgresql=2),
    # One run with all its steps at once.
    "fanout": Workload("steps/s", 1000, sqlite=15, postgresql=10),
    # From sending a signal to a run that waits for it, to holding that run's result.
    "signal": Workload("ms, median", 100, sqlite=4, postgresql=4),
    # Durable starts with no worker.
    "enqueue": Workload("starts/s", 2000, sqlite=8, postgresql=6),
    # One process starts runs of three steps and collects their results; another runs them.
    "queued": Workload("runs/s", 1000, sqlite=10, postgresql=10),
}
