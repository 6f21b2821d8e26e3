"""The REST API for runs. Each route is one call of the client."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from operator import attrgetter
from typing import Annotated, Any

from fastapi import Header, Query, Response
from fastapi.responses import StreamingResponse
from msgspec import Struct
from msgspec.structs import asdict
from pydantic import AwareDatetime

from perdure.model import codec
from perdure.model.errors import (
    PerdureError,
    RunConflict,
    RunNotFound,
    StoreError,
    UnknownWorkflow,
    did_you_mean,
)
from perdure.model.exceptions import error_message
from perdure.model.inputs import search_terms
from perdure.model.keys import Role
from perdure.model.limits import MAX_PAGE
from perdure.model.masking import Metadata
from perdure.model.redacting import redact_value
from perdure.model.status import Status
from perdure.model.views import Approval, Event, RunInfo, RunStatus, StreamItem
from perdure.server.access import LOCAL_USER, Need, credential
from perdure.server.paging import Before, Limit, LimitOrAll, page
from perdure.server.rest_registry import list_pipelines
from perdure.server.routing import Call, Routes, admit, log, refusal_for

routes = Routes("runs")
_KEEP_ALIVE_SECONDS = 15
_MOST_READY = 64
Patience = Annotated[float, Query(gt=0, le=300)]


class StartRequest(Struct, forbid_unknown_fields=True):
    input_data: dict[str, Any] | None = None
    run_id: str | None = None
    metadata: dict[str, Any] | None = None
    queue: str | None = None
    priority: int = 0
    key: str | None = None
    delay: float = 0
    version: str | None = None


class SignalOrStartRequest(Struct, forbid_unknown_fields=True):
    run_id: str
    value: Any = None
    dedup_id: str | None = None
    input_data: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    queue: str | None = None


class Accepted(Struct):
    run_id: str
    status: Status


class ResumeRequest(Struct, forbid_unknown_fields=True):
    from_step: int | str | None = None


class ForkRequest(ResumeRequest):
    input_data: dict[str, Any] | None = None
    new_run_id: str | None = None


class DecisionRequest(Struct, forbid_unknown_fields=True):
    approved: bool
    name: str | None = None
    step_id: int | None = None
    by: str | None = None
    comment: str | None = None
    data: Any = None


class Answer(Struct):
    result: Any


class Explanation(Struct):
    why: str


class Logs(Struct):
    content: str


async def _withheld(call: Call, run_id: str) -> Metadata:
    """A viewer is not given a run's secrets even where the run returns or emits them."""
    return await call.client._masking(run_id) if call.key.role is Role.VIEWER else Metadata()


def _without(secrets: Metadata, value: Any) -> Any:
    return codec.stored_to_json(redact_value(codec.dump(value), secrets)) if secrets else value


async def accepted(call: Call, run_id: str) -> Accepted:
    return Accepted(run_id, (await call.client._record(run_id)).status)


@routes.add("POST /workflows/{name}/run", Need.ACT, 202)
async def start_workflow(call: Call, name: str, body: StartRequest) -> Accepted:
    """Answers once the start is on disk. A known `run_id` joins that run."""
    run_id = await call.client.start_workflow(name, **asdict(body))
    return Accepted(run_id, Status.PENDING) if body.run_id is None else await accepted(call, run_id)


@routes.add("POST /pipelines/{name}/run", Need.ACT, 202)
async def start_pipeline(call: Call, name: str, body: StartRequest) -> Accepted:
    """No body is needed."""
    if name not in (known := [info.name for info in await list_pipelines(call)]):
        raise UnknownWorkflow(
            f"no pipeline is named {name!r:.200}.{did_you_mean(name[:200], known)}"
        )
    return await start_workflow(call, name, body)


@routes.add("GET /runs", Need.READ)
async def list_runs(
    call: Call,
    status: str | None = None,
    name: str | None = None,
    schedule_id: str | None = None,
    parent_run_id: str | None = None,
    where: Annotated[
        list[str] | None, Query(description="KEY=VALUE, of a searchable value")
    ] = None,
    limit: Limit = 100,
    before: Before = None,
) -> list[RunInfo]:
    """Newest first."""
    search = search_terms("where", where or ())
    return await call.client.list_workflows(
        status,
        name,
        schedule_id=schedule_id,
        parent_run_id=parent_run_id,
        search=search,
        limit=limit,
        before=before,
    )


@routes.add("GET /runs/{run_id}", Need.READ)
async def get_run(call: Call, run_id: str) -> RunStatus:
    return await call.client.get_workflow_status(run_id)


@routes.add("GET /runs/{run_id}/why", Need.READ)
async def explain_run(call: Call, run_id: str) -> Explanation:
    """What the run is doing or waiting for, in a sentence."""
    return Explanation(await call.client.why(run_id))


@routes.add("GET /runs/{run_id}/events", Need.READ)
async def get_events(
    call: Call,
    run_id: str,
    limit: LimitOrAll = None,
    offset: Annotated[int, Query(ge=0, description="How many events to leave out")] = 0,
) -> list[Event]:
    """The audit trail, oldest first."""
    return (await call.client.get_workflow_events(run_id))[offset:][:limit]


@routes.add("GET /runs/{run_id}/result", Need.ACT)
async def get_result(call: Call, run_id: str, timeout: Patience = 30) -> Answer:
    """Waits for the run: 408 if it has not stopped in time, 409 if it stopped without a result."""
    return Answer(await call.unless_stopping(call.client.get_workflow_result(run_id, timeout)))


@routes.add("GET /runs/{run_id}/steps/{step}/logs", Need.READ)
async def get_step_logs(call: Call, run_id: str, step: str, attempt: int | None = None) -> Logs:
    return Logs(await call.client.get_step_logs(run_id, step, attempt))


@routes.add("POST /runs/{run_id}/cancel", Need.ACT, 202)
async def cancel_run(call: Call, run_id: str) -> Accepted:
    if not await call.client.cancel_workflow(run_id):
        raise RunConflict(
            f"run {run_id} has already ended as {(await accepted(call, run_id)).status}"
        )
    return await accepted(call, run_id)


@routes.add("POST /runs/{run_id}/resume", Need.ACT, 202)
async def resume_run(call: Call, run_id: str, body: ResumeRequest) -> Accepted:
    await call.client.resume_workflow(run_id, body.from_step)
    return await accepted(call, run_id)


@routes.add("POST /runs/{run_id}/fork", Need.ACT, 202)
async def fork_run(call: Call, run_id: str, body: ForkRequest) -> Accepted:
    fork = call.client.fork_workflow(
        run_id, body.from_step, body.input_data, new_run_id=body.new_run_id
    )
    return await accepted(call, await fork)


@routes.add("POST /runs/{run_id}/signals/{name}", Need.ACT, 202)
async def signal_run(
    call: Call, run_id: str, name: str, body: Any, dedup_id: str | None = None
) -> Accepted:
    """The body is the signal's value."""
    await call.client.signal_workflow(run_id, name, body, dedup_id=dedup_id)
    return await accepted(call, run_id)


@routes.add("POST /workflows/{workflow}/signals/{name}", Need.ACT, 202)
async def signal_or_start(
    call: Call, workflow: str, name: str, body: SignalOrStartRequest
) -> Accepted:
    """Signals the run, and starts it in the same transaction if none has the `run_id`."""
    await call.client.signal_or_start_workflow(workflow, name=name, **asdict(body))
    return await accepted(call, body.run_id)


@routes.add("POST /runs/{run_id}/queries/{name}", Need.ACT)
async def query_run(
    call: Call, run_id: str, name: str, body: Any, timeout: Patience = 30
) -> Answer:
    return await _answer(
        call, run_id, call.client.query_workflow(run_id, name, body, timeout=timeout)
    )


@routes.add("POST /runs/{run_id}/updates/{name}", Need.ACT)
async def update_run(
    call: Call,
    run_id: str,
    name: str,
    body: Any,
    dedup_id: str | None = None,
    timeout: Patience = 30,
) -> Answer:
    asking = call.client.update_workflow(run_id, name, body, dedup_id=dedup_id, timeout=timeout)
    return await _answer(call, run_id, asking)


async def _answer(call: Call, run_id: str, asking: Awaitable[Any]) -> Answer:
    try:
        return Answer(await call.unless_stopping(asking))
    except Exception as error:  # which may be the handler's own, and quote a secret
        said = error_message(error)
        if isinstance(error, StoreError | RunNotFound):
            raise
        scrubbed = (await call.client._masking(run_id)).scrub(said)
        if isinstance(error, PerdureError | TimeoutError) and scrubbed == said:
            raise
        raise RunConflict(f"{type(error).__name__}: {scrubbed}") from None


@routes.add("GET /approvals", Need.READ)
async def list_approvals(
    call: Call,
    run_id: str | None = None,
    assignee: str | None = None,
    limit: Limit = 1000,
    before: Annotated[
        AwareDatetime | None, Query(description="The last requested_at of the previous page")
    ] = None,
) -> list[Approval]:
    """Oldest first."""
    most = limit + 1
    while True:
        read = await call.client.list_approvals(run_id=run_id, assignee=assignee, limit=most)
        found = page(read, attrgetter("requested_at"), limit, before)
        is_whole = bool(found) and found[-1].requested_at < read[-1].requested_at
        if is_whole or len(read) < most or most == MAX_PAGE:
            return found
        most = min(4 * most, MAX_PAGE)


@routes.add("POST /runs/{run_id}/approve", Need.ACT, 202)
async def decide_approval(call: Call, run_id: str, body: DecisionRequest) -> Accepted:
    """`by` defaults to the name of the key."""
    body.by = body.by or call.key.name
    await call.client.approve_workflow(run_id, **asdict(body))
    return await accepted(call, run_id)


@routes.add("GET /runs/{run_id}/stream", Need.READ, response_class=StreamingResponse)
async def stream_run(
    call: Call,
    run_id: str,
    after: Annotated[int | None, Query(ge=0, lt=2**53)] = None,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**53)] = None,
) -> Response:
    """Server-sent events: one message per item, `abandoned` when a step starts over, then `end`."""
    await call.client._record(run_id)
    items = call.client.stream_workflow(run_id, last_event_id or after)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        _events(call, run_id, items), media_type="text/event-stream", headers=headers
    )


async def _events(
    call: Call, run_id: str, items: AsyncIterator[StreamItem]
) -> AsyncIterator[bytes]:
    """Items that are ready together share one look at the key and one write."""
    # None follows the last event.
    ready: asyncio.Queue[bytes | None] = asyncio.Queue(_MOST_READY)

    async def read() -> None:
        try:
            secrets = await _withheld(call, run_id)
            async for item in items:
                item.value = _without(secrets, item.value)
                kind = b"event: abandoned\n" if item.abandoned else b""
                await ready.put(b"id: %d\n%s" % (item.cursor, kind) + _data(item))
            await ready.put(b"event: end\n" + _data(await accepted(call, run_id)))
        except Exception as error:
            if not isinstance(error, PerdureError):
                log.exception("the stream of run %s failed", run_id)
            await ready.put(_error_event(error))
        await ready.put(None)

    stop = asyncio.create_task(call.request.app.state.stopping.wait())
    reading, coming = asyncio.create_task(read()), asyncio.create_task(ready.get())
    try:
        while True:
            await asyncio.wait(
                [coming, stop], timeout=_KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if stop.done():  # without `end`, so that the reader connects again
                return
            if call.key is not LOCAL_USER:  # its key may have been revoked meanwhile
                await admit(call.request, Need.READ, credential(call.request))
            if not coming.done():
                yield b":\n\n"
                continue
            events = [coming.result(), *(ready.get_nowait() for _ in range(ready.qsize()))]
            yield b"".join(filter(None, events))
            if events[-1] is None:
                return
            coming = asyncio.create_task(ready.get())
    except PerdureError as error:
        yield _error_event(error)
    finally:
        for task in reading, coming, stop:
            task.cancel()


def _data(value: Any) -> bytes:
    return b"data: %s\n\n" % codec.dump_plain(value)


def _error_event(error: Exception) -> bytes:
    return b"event: error\n" + _data(refusal_for(error)[1])
