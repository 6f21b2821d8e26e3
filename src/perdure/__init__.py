"""Perdure: durable workflows for Python."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure.authoring.activity import Activity, activity
from perdure.authoring.attempt import ActivityContext, current_activity
from perdure.authoring.calls import Step
from perdure.authoring.children import ChildHandle
from perdure.authoring.context import WorkflowContext, current_context
from perdure.authoring.messages import query, signal, update
from perdure.authoring.remote import RemoteActivity, remote_activity
from perdure.authoring.saga import Saga
from perdure.authoring.schedule import schedule
from perdure.authoring.workflow import Workflow, workflow
from perdure.client.client import Client
from perdure.model.errors import (
    AccessDenied,
    ActivityAborted,
    BusinessError,
    DeterminismWarning,
    Divergence,
    InvalidArguments,
    InvalidInput,
    JournalTooLong,
    KeyNotFound,
    MissingExtra,
    NoWorkerWarning,
    OutcomeUnknown,
    PerdureError,
    RemoteError,
    RunConflict,
    RunNotFound,
    ScheduleNotFound,
    StoreError,
    StoreUnavailable,
    UnknownWorkflow,
    UnreadableValue,
    UnstorableValue,
    WorkflowCancelled,
    WorkflowError,
    WorkflowFailed,
    WorkflowSuspended,
)
from perdure.model.flow import Limits
from perdure.model.keys import Role
from perdure.model.operating import Pruned
from perdure.model.policy import RetryPolicy
from perdure.model.records import DefinitionInfo
from perdure.model.schedules import Backfilled
from perdure.model.status import Status
from perdure.model.timing import Window
from perdure.model.views import (
    Approval,
    Decision,
    Event,
    KeyInfo,
    LogPiece,
    RunInfo,
    RunStatus,
    ScheduleInfo,
    StepInfo,
    StreamItem,
    TickInfo,
    WorkerInfo,
)
from perdure.observing import enable_tracing
from perdure.observing.logs import RunIdFilter

if TYPE_CHECKING:
    from perdure.client.replaying import Replayed, replay
    from perdure.client.sync import SyncClient
    from perdure.specs.builder import SpecBuilder
    from perdure.specs.checks import InvalidSpec
    from perdure.specs.model import Spec
    from perdure.worker.worker import Worker

__all__ = [
    "AccessDenied",
    "Activity",
    "ActivityAborted",
    "ActivityContext",
    "Approval",
    "Backfilled",
    "BusinessError",
    "ChildHandle",
    "Client",
    "Decision",
    "DefinitionInfo",
    "DeterminismWarning",
    "Divergence",
    "Event",
    "InvalidArguments",
    "InvalidInput",
    "InvalidSpec",
    "JournalTooLong",
    "KeyInfo",
    "KeyNotFound",
    "Limits",
    "LogPiece",
    "MissingExtra",
    "NoWorkerWarning",
    "OutcomeUnknown",
    "PerdureError",
    "Pruned",
    "RemoteActivity",
    "RemoteError",
    "Replayed",
    "RetryPolicy",
    "Role",
    "RunConflict",
    "RunIdFilter",
    "RunInfo",
    "RunNotFound",
    "RunStatus",
    "Saga",
    "ScheduleInfo",
    "ScheduleNotFound",
    "Spec",
    "SpecBuilder",
    "Status",
    "Step",
    "StepInfo",
    "StoreError",
    "StoreUnavailable",
    "StreamItem",
    "SyncClient",
    "TickInfo",
    "UnknownWorkflow",
    "UnreadableValue",
    "UnstorableValue",
    "Window",
    "Worker",
    "WorkerInfo",
    "Workflow",
    "WorkflowCancelled",
    "WorkflowContext",
    "WorkflowError",
    "WorkflowFailed",
    "WorkflowSuspended",
    "activity",
    "current_activity",
    "current_context",
    "enable_tracing",
    "query",
    "remote_activity",
    "replay",
    "schedule",
    "signal",
    "update",
    "workflow",
]

logging.getLogger("perdure").addHandler(logging.NullHandler())

_LOADED_ON_USE = {
    "InvalidSpec": "perdure.specs.checks",
    "Replayed": "perdure.client.replaying",
    "replay": "perdure.client.replaying",
    "Spec": "perdure.specs.model",
    "SpecBuilder": "perdure.specs.builder",
    "SyncClient": "perdure.client.sync",
    "Worker": "perdure.worker.worker",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        return getattr(import_module(_LOADED_ON_USE[name]), name)
