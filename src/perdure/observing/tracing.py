"""OpenTelemetry spans. They hold names, ids and the types of errors, and never a value or message.

A run stores the context of the span that started it, and all its other spans hang from that one.
They are made where something happens or is committed, which a replay does not repeat.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure.authoring.attempt import ActivityContext
from perdure.model.journal import Created
from perdure.model.status import Status

_W3C = TraceContextTextMapPropagator()
_NANOSECONDS = 1000


class Spans:
    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("perdure", tracer_provider=provider)

    def start(self, run_id: str, name: str, within: str | None = None) -> str | None:
        """Marks a start, in a parent's trace or else the caller's. Returns what the run stores."""
        span = self._tracer.start_span(
            f"start {name}",
            None if within is None else _context(within),
            SpanKind.PRODUCER,
            {"perdure.run_id": run_id, "perdure.workflow": name},
        )
        span.end()
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(span))
        return carrier.get("traceparent")

    @staticmethod
    def parent_of(run_id: str, created: Created) -> str:
        """A run that no span started, as by a schedule, gets a trace that all workers agree on."""
        if created.trace is not None:
            return created.trace
        digest = sha256(f"{created.at} {run_id}".encode()).hexdigest()
        return f"00-{digest[:32]}-{digest[32:48]}-01"

    @contextmanager
    def step(self, attempt: ActivityContext, parent: str) -> Iterator[Span]:
        """Current while the activity runs, so that the spans of what it calls nest under it."""
        with self._tracer.start_as_current_span(
            f"step {attempt.name}",
            _context(parent),
            attributes={
                "perdure.run_id": attempt.run_id or "",
                "perdure.activity": attempt.name,
                "perdure.attempt": attempt.attempt,
            },
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            yield span

    @staticmethod
    def note_outcome(span: Span, outcome: str, error_type: str | None) -> None:
        span.set_attribute("perdure.outcome", outcome)
        if error_type is not None:
            span.set_attribute("error.type", error_type)
            span.set_status(StatusCode.ERROR)

    def run(
        self,
        run_id: str,
        name: str,
        parent: str,
        times: tuple[int, int],
        status: Status,
        error_type: str | None,
    ) -> None:
        """Made at its end, since no one process sees a run from its start."""
        span = self._tracer.start_span(
            f"run {name}",
            _context(parent),
            SpanKind.CONSUMER,
            {"perdure.run_id": run_id, "perdure.workflow": name},
            start_time=times[0] * _NANOSECONDS,
        )
        self.note_outcome(span, str(status), error_type)
        span.end(times[1] * _NANOSECONDS)


def _context(traceparent: str) -> Context:
    return _W3C.extract({"traceparent": traceparent}, Context())
