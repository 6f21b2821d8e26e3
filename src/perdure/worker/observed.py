"""A host that reports to metrics and spans. With both off, a worker uses none of this."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from perdure.authoring.registry import Registry
from perdure.model.journal import Completed, Ended, Entry, Failed, Retrying
from perdure.model.status import STOPPED, Status
from perdure.model.times import SECOND
from perdure.model.writes import DONE, Verdict
from perdure.store.link import Link
from perdure.worker.host import Host
from perdure.worker.run import HotRun
from perdure.worker.settings import Settings
from perdure.worker.steps import Attempt, Steps

if TYPE_CHECKING:
    from perdure.observing.metrics import Metrics
    from perdure.observing.tracing import Spans

log = logging.getLogger("perdure")

_OUTCOMES: dict[type, str] = {Completed: "completed", Failed: "failed", Retrying: "retrying"}


class _ObservedSteps(Steps):
    host: "ObservedHost"

    async def _run(self, attempt: Attempt) -> None:
        if attempt.stopped:
            return await super()._run(attempt)
        metrics, spans, run = self.host.metrics, self.host.spans, attempt.execution
        began = time.monotonic()
        with ExitStack() as stack:
            span = None
            if spans is not None:
                try:
                    parent = spans.parent_of(run.run_id, run.created)
                    span = stack.enter_context(spans.step(attempt, parent))
                except Exception:  # a span processor's fault must not strand the step
                    log.exception("run %s: a span could not be started", attempt.run_id)
            try:
                return await super()._run(attempt)
            finally:
                entry = self.host.outcomes.pop(attempt, None)
                outcome = _OUTCOMES.get(type(entry), "stopped")
                if metrics is not None:
                    metrics.attempt_ended(attempt.name, outcome, time.monotonic() - began)
                if spans is not None and span is not None:
                    spans.note_outcome(span, outcome, _error_type(entry))


class _ObservedRun(HotRun):
    _host: "ObservedHost"

    def attempt_ended(self, attempt: Attempt, outcome: Entry) -> None:
        self._host.outcomes[attempt] = outcome
        super().attempt_ended(attempt, outcome)

    def _committed(self, result: Verdict | Exception) -> None:
        turn, execution = self._turn, self._execution
        assert turn is not None
        stops = turn.status in STOPPED and type(result) is Verdict and result.outcome is DONE
        created = execution.created if execution else None
        is_step = created is not None and created.call is not None
        is_query = created is None and self._claim is None and turn.status is not Status.SUSPENDED
        last = self._entries[-1] if stops else None
        # First, so that no fault of an exporter can keep the run from going on.
        super()._committed(result)
        if last is None or is_step or is_query:
            return
        metrics, spans, name = self._host.metrics, self._host.spans, self.lane.name
        # A fork may have the creation time of its original.
        began = created.at if created and type(last) is Ended and not created.forked_from else None
        if metrics is not None:
            seconds = None if began is None else (last.at - began) / SECOND
            metrics.run_stopped(name, turn.status, seconds)
        if spans is not None and created is not None:
            parent, times = spans.parent_of(self.run_id, created), (began or last.at, last.at)
            spans.run(self.run_id, name, parent, times, turn.status, _error_type(last))


class ObservedHost(Host):
    run_class = _ObservedRun

    def __init__(
        self,
        link: Link,
        registry: Registry,
        settings: Settings,
        dying: Callable[[], bool],
        metrics: "Metrics | None",
        spans: "Spans | None",
    ) -> None:
        super().__init__(link, registry, settings, dying)
        self.metrics = metrics
        self.spans = spans
        # Of attempts whose tasks are just ending.
        self.outcomes: dict[Attempt, Entry] = {}
        self.steps = _ObservedSteps(
            settings.most_activities, settings.most_threads, self.now, dying
        )
        self.steps.host = self


def _error_type(entry: Entry | None) -> str | None:
    failure = entry.failure if isinstance(entry, Ended | Failed | Retrying) else None
    return None if failure is None else failure.type
