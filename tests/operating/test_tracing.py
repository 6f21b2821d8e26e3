import logging
from contextlib import suppress

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace import StatusCode

from perdure import (
    Client,
    RetryPolicy,
    RunIdFilter,
    Worker,
    WorkflowFailed,
    activity,
    enable_tracing,
    observing,
    workflow,
)
from tests.support.waiting import eventually

SECRET = "sk-live-0123456789"


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def trace_with(exporter, monkeypatch):
    """Turns tracing on until the test ends, and gives the application's own tracer."""
    monkeypatch.setattr(observing, "spans", None)

    def enable(**options):
        provider = TracerProvider(shutdown_on_exit=False, **options)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        enable_tracing(provider)
        return provider.get_tracer("shop")

    return enable


def tree(exporter):
    """Each span's name, with that of its parent."""
    spans = exporter.get_finished_spans()
    assert len({span.context.trace_id for span in spans}) == 1
    names = {span.context.span_id: span.name for span in spans}
    pairs = [(span.name, span.parent and names.get(span.parent.span_id)) for span in spans]
    return sorted(pairs, key=str)


@pytest.fixture
def order():
    @activity
    async def reserve():
        pass

    @activity(queue="payments")
    def charge():
        pass

    @workflow
    async def shipping():
        await reserve()

    @workflow
    async def order(ctx):
        await reserve()
        await shipping()
        await ctx.wait_for_signal("paid")
        await charge()

    return order


async def across_a_replay(client, url, run_id):
    """One worker takes the order up to its wait, and two others go on from there."""

    async def waits_for_its_signal():
        return "paid" in ((await client.get_workflow_status(run_id)).waiting_for or "")

    async with Worker(url):
        await eventually(waits_for_its_signal)
    async with Worker(url, queues=["default"]), Worker(url, queues=["payments"]):
        await client.signal_workflow(run_id, "paid")
        await client.get_workflow_result(run_id)


async def test_one_trace_links_start_steps_and_children_across_workers_without_repeats(
    sqlite_url, exporter, trace_with, order
):
    tracer = trace_with()
    async with Client(sqlite_url) as client:
        with tracer.start_as_current_span("request"):
            run_id = await client.start_workflow(order)
        await across_a_replay(client, sqlite_url, run_id)
    assert tree(exporter) == [
        ("request", None),
        ("run order", "start order"),
        ("run shipping", "start shipping"),
        ("start order", "request"),
        ("start shipping", "start order"),
        ("step charge", "start order"),
        ("step reserve", "start order"),
        ("step reserve", "start shipping"),
    ]
    (charge,) = (span for span in exporter.get_finished_spans() if span.name == "step charge")
    assert charge.attributes["perdure.run_id"] == run_id


async def test_a_run_that_no_span_started_still_has_one_trace(
    sqlite_url, exporter, trace_with, order
):
    async with Client(sqlite_url) as client:
        run_id = await client.start_workflow(order)
        trace_with()
        await across_a_replay(client, sqlite_url, run_id)
    assert len(tree(exporter)) == 6


async def test_a_start_that_is_not_sampled_has_no_spans_on_any_worker(
    sqlite_url, exporter, trace_with, order
):
    trace_with(sampler=ParentBased(ALWAYS_OFF))
    async with Client(sqlite_url) as client:
        await across_a_replay(client, sqlite_url, await client.start_workflow(order))
    assert not exporter.get_finished_spans()


async def test_each_attempt_is_a_span_with_its_errors_type_and_no_secret(
    sqlite_url, exporter, trace_with
):
    tracer = trace_with()

    @activity(retry_policy=RetryPolicy(max_retries=1, initial_delay=0.001))
    def charge(token: str):
        tracer.start_span("POST").end()
        raise ValueError(token)

    @workflow
    async def pay(token: str):
        await charge(token)

    async with Client(sqlite_url, auto_start_worker=True) as client:
        with suppress(WorkflowFailed):
            await client.run_workflow(pay, {"token": SECRET}, metadata={"token": SECRET})
    spans = exporter.get_finished_spans()
    assert tree(exporter).count(("POST", "step charge")) == 2
    assert [
        (span.name, span.attributes["perdure.outcome"], span.attributes["error.type"])
        for span in spans
        if span.status.status_code is StatusCode.ERROR
    ] == [
        ("step charge", "retrying", "ValueError"),
        ("step charge", "failed", "ValueError"),
        ("run pay", "FAILED", "ValueError"),
    ]
    assert not any(SECRET in span.to_json() for span in spans)


async def test_records_of_workflows_activities_and_the_engine_have_their_runs_id(
    sqlite_client, caplog
):
    log = logging.getLogger("shop")

    @activity
    def charge():
        log.warning("in a thread")
        raise ValueError

    @workflow
    async def pay(ctx):
        ctx.logger.warning("through ctx")
        log.warning("in the workflow")
        await charge()

    caplog.handler.addFilter(only_here := RunIdFilter())
    try:
        with suppress(WorkflowFailed):
            await sqlite_client.run_workflow(pay, run_id="A1")
        log.warning("outside")
    finally:
        caplog.handler.removeFilter(only_here)
    # Not asyncio's, which reports an earlier test's tasks whenever they are collected.
    run_ids = [record.run_id for record in caplog.records if record.name != "asyncio"]
    assert run_ids == ["A1", "A1", "A1", "A1", None]
