"""Prometheus metrics: what this process has done, and at each scrape what the store holds."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
    start_http_server,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from perdure.model.errors import PerdureError
from perdure.model.lanes import DEFAULT_QUEUE
from perdure.model.operating import Census
from perdure.model.status import Status
from perdure.model.times import SECOND
from perdure.store.link import Link

log = logging.getLogger("perdure")

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Callers choose names and queues, so a label has this many values and then one for all others.
MOST_LABEL_VALUES = 200
_OTHERS = "(other)"
_DECLARED = "(declared)"
_CENSUS_SECONDS = 5.0
_SHORT = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10)
_LONG = (*_SHORT[1:], 60, 600, 3600, 86_400, 7 * 86_400)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self._runs = Counter(
            "perdure_runs", "Runs that stopped here.", ["workflow", "status"], registry=registry
        )
        self._steps = Counter(
            "perdure_attempts", "Attempts at steps.", ["activity", "outcome"], registry=registry
        )

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"perdure_{name}", text, labels, registry=registry, buckets=buckets)

        self._run_seconds = histogram(
            "run_duration_seconds", "From a run's creation to its end.", _LONG, "workflow"
        )
        self._step_seconds = histogram(
            "attempt_duration_seconds", "How long attempts at steps took.", _LONG, "activity"
        )
        self._batch_sizes = histogram("batch_size", "Writes in a commit.", (1, 2, 4, 16, 64, 256))
        self._batch_seconds = histogram("batch_duration_seconds", "How long commits took.", _SHORT)
        self._workflows: set[str] = set()
        self._activities: set[str] = set()
        self._gauges = _Gauges()
        registry.register(self._gauges)

    def run_stopped(self, workflow: str, status: Status, seconds: float | None) -> None:
        workflow = _bounded(self._workflows, workflow)
        self._runs.labels(workflow, status).inc()
        if seconds is not None:
            self._run_seconds.labels(workflow).observe(seconds)

    def attempt_ended(self, activity: str, outcome: str, seconds: float) -> None:
        activity = _bounded(self._activities, activity)
        self._steps.labels(activity, outcome).inc()
        self._step_seconds.labels(activity).observe(seconds)

    def _batch_committed(self, writes: int, seconds: float) -> None:
        self._batch_sizes.observe(writes)
        self._batch_seconds.observe(seconds)

    @asynccontextmanager
    async def watching(self, link: Link) -> AsyncIterator[None]:
        """A server and its worker watch the same link, and count its batches once."""
        if self._gauges.link is link:
            yield
            return
        self._gauges.link = link
        link.batcher.watchers.append(self._batch_committed)
        try:
            yield
        finally:
            link.batcher.watchers.remove(self._batch_committed)
            self._gauges.link = None

    async def render(self) -> bytes:
        return await asyncio.to_thread(generate_latest, self._registry)

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[str]:
        """From a thread, for as long as the block lasts. Gives the URL."""
        try:
            server, _ = start_http_server(port, host, self._registry)
        except (OSError, UnicodeError) as error:
            raise PerdureError(f"cannot serve metrics on {host}:{port}: {error}") from None
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
        finally:
            try:
                await asyncio.to_thread(server.shutdown)
            finally:
                server.server_close()


def _bounded(known: set[str], value: str) -> str:
    if len(known) < MOST_LABEL_VALUES:
        known.add(value)
    return value if value in known else _OTHERS


class _Gauges(Collector):
    """Collected in a thread, which asks the link's event loop."""

    link: Link | None = None

    def collect(self) -> Iterator[GaugeMetricFamily]:
        census = self._census()
        yield GaugeMetricFamily("perdure_store_up", "1 if the store answered.", census is not None)
        if census is None:
            return
        yield GaugeMetricFamily("perdure_workers", "Live workers.", census.workers)
        runs = GaugeMetricFamily("perdure_unfinished_runs", "Runs by status.", labels=["status"])
        for status, count in census.unfinished.items():
            runs.add_metric([status], count)
        yield runs
        depths = GaugeMetricFamily(
            "perdure_queue_depth", "Runs that are due and that no worker has.", labels=["queue"]
        )
        ages = GaugeMetricFamily(
            "perdure_queue_age_seconds", "How long the oldest has been due.", labels=["queue"]
        )
        for queue, (depth, due_at) in _by_queue(census).items():
            depths.add_metric([queue], depth)
            ages.add_metric([queue], (census.at - due_at) / SECOND)
        yield from (depths, ages)

    def _census(self) -> Census | None:
        if (link := self.link) is None:
            return None

        async def ask() -> Census:
            return await link.store.census()

        asked = asyncio.run_coroutine_threadsafe(ask(), link.loop)
        try:
            return asked.result(_CENSUS_SECONDS)
        except (TimeoutError, PerdureError) as error:
            asked.cancel()
            log.warning("the metrics lack the store's figures: %s", str(error) or "no answer")
            return None


def _by_queue(census: Census) -> dict[str, tuple[int, int]]:
    found, known = {DEFAULT_QUEUE: (0, census.at)}, {DEFAULT_QUEUE}
    for load in sorted(census.queues, key=lambda load: -load.depth):
        label = _bounded(known, load.queue or _DECLARED)
        depth, due_at = found.get(label, (0, census.at))
        found[label] = depth + load.depth, min(due_at, load.oldest_due_at)
    return found
