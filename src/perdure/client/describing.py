"""Stored runs as users see them."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import Raw

from perdure.authoring.definition import Definition
from perdure.client.waiting import unserved
from perdure.model import codec
from perdure.model.history import History, load_metadata
from perdure.model.journal import (
    TIMERS,
    Abandoned,
    Assigned,
    Called,
    Completed,
    Delegated,
    Entry,
    Failed,
    Kind,
    Queued,
    Resumed,
    Retrying,
    Shown,
    Started,
    decode_entries,
)
from perdure.model.masking import MASK, Metadata
from perdure.model.records import Peer, RunRecord
from perdure.model.redacting import redact_value
from perdure.model.status import FINISHED, STOPPED, Status
from perdure.model.times import describe_time, to_datetime
from perdure.model.views import RunInfo, RunStatus, StepInfo, WorkerInfo

_OF_A_STEP = (Completed, Failed, Retrying, Abandoned, Delegated)
_UNDER_WAY = (Status.PENDING, Status.RUNNING, Status.WAITING)


def _time(micros: int | None) -> datetime | None:
    return None if micros is None else to_datetime(micros)


def waiting_for(run: RunRecord, peers: Sequence[Peer], now: int) -> str | None:
    if run.status in STOPPED:
        return None
    if run.status is Status.PENDING and run.schedule and run.detail:
        return run.detail
    if run.due_at is not None and run.due_at <= now:
        return unserved(run, peers) or "a free worker, or room under a limit"
    if run.status is Status.PENDING and run.due_at is not None:
        return f"its start time, {describe_time(run.due_at)}"
    return run.detail


def _summary(run: RunRecord, peers: Sequence[Peer], now: int) -> dict[str, Any]:
    return {
        "run_id": run.run_id,
        "workflow_name": run.lane.name,
        "version": run.lane.version or None,
        "status": run.status,
        "queue": run.lane.queue,
        "priority": run.lane.priority,
        "key": run.key,
        "parent_run_id": run.parent,
        "schedule_id": run.schedule,
        "created_at": to_datetime(run.created_at),
        "started_at": _time(run.started_at),
        "finished_at": _time(run.finished_at),
        "cancel_requested": run.cancel_at is not None,
        "error": run.detail if run.status in STOPPED else None,
        "waiting_for": waiting_for(run, peers, now),
    }


def run_info(run: RunRecord, peers: Sequence[Peer], now: int) -> RunInfo:
    return RunInfo(**_summary(run, peers, now))


def read_history(journal: bytes) -> History | None:
    """None for a damaged journal, whose run can still be listed and shown."""
    try:
        history = History(decode_entries(journal))
        return history if history.created else None
    except (ValueError, IndexError):
        return None


def _shown(stored: Raw, metadata: Metadata, hint: Any = Any) -> Any:
    return codec.load(redact_value(stored, metadata), hint, strict=False)


def run_status(
    run: RunRecord, journal: bytes, definition: Definition | None, peers: Sequence[Peer], now: int
) -> RunStatus:
    summary, history = _summary(run, peers, now), read_history(journal)
    status = RunStatus(**summary)
    if history is None:
        return status
    metadata, ended = load_metadata(history.created), history.ended
    signature = definition.signature if definition else None
    hint = signature.argument_hint if signature else Any
    hide = dict.fromkeys(history.created.masked, MASK)
    data = _shown(history.created.input, metadata, hint)
    status.input_data = (
        {k: hide.get(k, v) for k, v in data.items()} if type(data) is dict else {"arguments": data}
    )
    for entry in history.entries:
        if type(entry) is Assigned:
            status.variables |= _shown(entry.values, metadata) | hide
    status.metadata = metadata.masked()
    status.searchable = {
        k: metadata.scrub(v) for k, v in history.searchable.items() if v is not None
    }
    status.scheduled_for = _time(history.created.tick.at if history.created.tick else None)
    status.forked_from = history.created.forked_from
    status.retry_count = history.retries
    status.steps = steps_of(history, metadata, run.status)
    started = next((entry for entry in history.entries if type(entry) is Started), None)
    policy = definition.run_policy.max_retries if definition else 0
    status.max_retries = started.max_retries if started else policy
    if ended is not None and run.status is Status.SUCCESS:
        hint = signature.hints["return"] if signature else Any
        status.result = _shown(ended.value, metadata, hint)
    elif ended is not None and ended.failure and history.resume is None:
        status.error = status.error or metadata.scrub(ended.failure.summary)
        status.traceback = metadata.scrub(ended.failure.traceback)
    return status


def steps_of(history: History, metadata: Metadata, run_status: Status) -> list[StepInfo]:
    steps: dict[int, StepInfo] = {}
    latest: dict[str, StepInfo] = {}
    queued: set[int] = set()
    for entry in history.entries:
        if type(entry) is Shown:
            at = to_datetime(entry.at)
            if (shown := latest.pop(entry.name, None)) is None:  # it made no call, so it has no id
                shown = steps[-len(steps) - 1] = StepInfo(
                    step_id=0,
                    kind="step",
                    name=entry.name,
                    status=entry.status,
                    attempts=0,
                    arguments="",
                    started_at=at,
                )
            shown.status, shown.error = entry.status, shown.error or entry.error
            shown.finished_at = shown.finished_at or at
        elif type(entry) is Called and entry.kind not in TIMERS:
            steps[entry.step] = latest[entry.name] = StepInfo(
                step_id=entry.step,
                kind=str(entry.kind),
                name=entry.name,
                status=Status.WAITING if entry.kind is Kind.APPROVAL else Status.RUNNING,
                due_at=_time(entry.due),
                attempts=0,
                arguments=entry.preview,
                started_at=to_datetime(entry.at),
            )
        elif type(entry) is Resumed:
            for step in steps.values():
                if step.status is Status.WAITING and step.kind != Kind.APPROVAL:
                    step.status, step.due_at = Status.RUNNING, None
        elif isinstance(entry, _OF_A_STEP) and (found := steps.get(entry.step)) is not None:
            _update(found, entry, metadata)
        elif type(entry) is Queued and (found := steps.get(entry.step)) is not None:
            found.status, found.due_at = Status.PENDING if entry.waits else Status.RUNNING, None
            (queued.add if entry.waits else queued.discard)(entry.step)
            if found.error is None:
                found.started_at = to_datetime(entry.at)
    for step in steps.values():
        is_live = run_status is Status.RUNNING or (step.child_run_id and run_status not in FINISHED)
        if step.status is Status.WAITING and is_live and step.kind != Kind.APPROVAL:
            is_due = step.due_at is not None and step.due_at <= datetime.now(step.due_at.tzinfo)
            step.status = Status.RUNNING if is_due else Status.WAITING
        elif step.status in _UNDER_WAY and run_status in FINISHED:
            step.status = Status.CANCELLED
        elif step.status is Status.RUNNING and run_status in (Status.PENDING, Status.SUSPENDED):
            step.status = Status.PENDING
        failed = history.failed_attempts.get(step.step_id, 0)
        between = failed and step.status in (Status.FAILED, Status.FAILED_IGNORED, Status.WAITING)
        step.attempts = failed + (not between and step.step_id > 0 and step.step_id not in queued)
    return list(steps.values())


def _update(step: StepInfo, entry: Entry, metadata: Metadata) -> None:
    if type(entry) is Delegated:
        step.child_run_id = entry.child
        return
    step.due_at, step.finished_at = None, to_datetime(entry.at)
    if type(entry) is Completed:
        step.status, step.error = Status.SUCCESS, None
    elif type(entry) is Abandoned:
        step.status = Status.CANCELLED
    elif type(entry) is Failed:
        step.status, step.error = Status.FAILED, metadata.scrub(entry.failure.summary)
    elif type(entry) is Retrying:
        step.status, step.error = Status.WAITING, metadata.scrub(entry.failure.summary)
        step.due_at, step.finished_at = to_datetime(entry.due), None


def worker_info(peer: Peer) -> WorkerInfo:
    return WorkerInfo(
        worker_id=peer.worker_id,
        group_id=peer.offer.group_id,
        remote=peer.remote,
        host=peer.host,
        pid=peer.pid,
        started_at=to_datetime(peer.started_at),
        last_seen_at=to_datetime(peer.seen_at),
        queues=peer.offer.queues,
        workflows=sorted({name for name, _ in peer.offer.workflows}),
        activities=sorted(peer.offer.activities),
    )
