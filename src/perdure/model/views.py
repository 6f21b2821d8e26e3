"""Runs and workers as users see them."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from perdure.model.keys import Role
from perdure.model.status import Status


class RunInfo(Struct, kw_only=True):
    """One line of the run history."""

    run_id: str
    workflow_name: str
    version: str | None
    status: Status
    queue: str
    priority: int
    key: str | None
    parent_run_id: str | None
    schedule_id: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    cancel_requested: bool
    # Why it failed or is suspended.
    error: str | None
    # What a pending or waiting run waits for.
    waiting_for: str | None


class StepInfo(Struct, kw_only=True):
    step_id: int
    kind: str
    name: str
    status: Status
    attempts: int
    arguments: str
    started_at: datetime
    finished_at: datetime | None = None
    # When a timer fires, or the next attempt starts.
    due_at: datetime | None = None
    error: str | None = None
    # The run that carries it out: a child workflow, or an activity on another worker.
    child_run_id: str | None = None


class RunStatus(RunInfo, kw_only=True):
    """Everything about one run. The values of `metadata` are masked."""

    input_data: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    searchable: dict[str, str] = {}
    variables: dict[str, Any] = {}
    forked_from: str | None = None
    scheduled_for: datetime | None = None
    result: Any = None
    traceback: str | None = None
    retry_count: int = 0
    max_retries: int = 0
    steps: list[StepInfo] = []


class Event(Struct):
    timestamp: datetime
    event_type: str
    event_data: dict[str, Any]


class WorkerInfo(Struct, kw_only=True):
    worker_id: str
    group_id: str | None
    remote: bool
    host: str
    pid: int
    started_at: datetime
    last_seen_at: datetime
    # None stands for every queue.
    queues: list[str] | None
    workflows: list[str]
    activities: list[str]


class Decision(Struct, kw_only=True):
    """The answer to an approval. It is true only when approved."""

    approved: bool
    timed_out: bool = False
    by: str | None = None
    comment: str | None = None
    data: Any = None

    def __bool__(self) -> bool:
        return self.approved


class Approval(Struct, kw_only=True):
    """An approval that is open. `form` is the JSON Schema of the data that it asks for."""

    run_id: str
    step_id: int
    workflow_name: str
    name: str
    message: str | None
    assignee: str | None
    form: dict[str, Any] | None
    requested_at: datetime
    expires_at: datetime | None


class StreamItem(Struct):
    """An emitted value. `step_id` is None for the workflow's own."""

    cursor: int
    timestamp: datetime
    step_id: int | None
    value: Any
    # No value, but notice that the step's earlier items came from an attempt that was given up.
    abandoned: bool = False


class ScheduleInfo(Struct, kw_only=True):
    """A schedule. The values of `metadata` are masked."""

    schedule_id: str
    workflow_name: str
    # When it fires, for people: the cron expression, "every 5m", or the window.
    description: str
    cron: str | None
    interval: float | None
    timezone: str
    input_data: dict[str, Any]
    metadata: dict[str, str]
    queue: str
    max_instances: int
    overlap: str
    catchup: str
    pause_after_failures: int | None
    # Whether it comes from `@schedule`.
    declared: bool
    paused: bool
    pause_reason: str | None
    # The end of its cool-down.
    resumes_at: datetime | None
    # Why it makes no runs although it is not paused.
    problem: str | None
    next_run_at: datetime | None
    last_run_at: datetime | None
    active_runs: list[str]
    consecutive_failures: int
    # A long gap counts as its last hundred ticks and one more.
    skipped_ticks: int


class TickInfo(Struct):
    """What became of one tick: a run, or the status SKIPPED and why."""

    scheduled_for: datetime
    status: Status
    run_id: str | None
    reason: str | None


class LogPiece(Struct):
    step: str
    attempt: int
    text: str


class KeyInfo(Struct):
    name: str
    role: Role
    queues: list[str] | None
    created_at: datetime
    revoked_at: datetime | None
