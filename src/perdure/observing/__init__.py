"""Metrics, spans and run ids on log records. A library is imported only when its part is on."""

from typing import TYPE_CHECKING

from perdure.model.extras import needs_extra

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from perdure.observing.tracing import Spans

spans: "Spans | None" = None


def enable_tracing(tracer_provider: "TracerProvider | None" = None) -> None:
    """Make OpenTelemetry spans in this process. Call it before a worker starts."""
    global spans
    with needs_extra("otel"):
        from perdure.observing.tracing import Spans

    spans = Spans(tracer_provider)
