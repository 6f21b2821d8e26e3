"""A journal as the audit trail that people read."""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw

from perdure.authoring.calls import preview
from perdure.model import codec
from perdure.model.failure import Failure
from perdure.model.history import load_metadata
from perdure.model.journal import (
    NULL,
    TIMERS,
    Abandoned,
    Answered,
    Assigned,
    Called,
    CancelRequested,
    Completed,
    Created,
    Delegated,
    Ended,
    Entry,
    Failed,
    Indexed,
    Kind,
    Patched,
    Queued,
    Recovered,
    Rejected,
    Resumed,
    ResumeRequested,
    Retrying,
    Rewound,
    Shown,
    Signalled,
    Started,
    Suspended,
    Undoing,
    UpdateRequested,
)
from perdure.model.masking import Metadata
from perdure.model.status import Status
from perdure.model.times import to_datetime
from perdure.model.views import Event

_ENDINGS = {
    Status.SUCCESS: "workflow_completed",
    Status.FAILED: "workflow_failed",
    Status.CANCELLED: "workflow_cancelled",
}
_Described = tuple[str, dict[str, Any]]


class Trail:
    """Reads a journal from its start, in any number of pieces. Values appear as short previews."""

    def __init__(self) -> None:
        self._metadata = Metadata()
        self._calls: dict[int, Called] = {}
        self._failures: dict[int, int] = {}
        self._copying = self._continued = False

    def read(self, entries: Iterable[Entry]) -> list[Event]:
        events = []
        for entry in entries:
            if described := self._describe(entry):
                events.append(Event(to_datetime(entry.at), *described))
        return events

    def _describe(self, entry: Entry) -> _Described | None:
        # What a rewind copies has been told already.
        if type(entry) is Resumed:
            self._copying = False
        elif type(entry) is Called and entry.step not in self._calls:
            self._calls[entry.step] = entry
            return self._of_step(entry)
        elif not self._copying:
            if isinstance(entry, Called | Completed | Failed | Retrying | Abandoned | Delegated):
                return self._of_step(entry)
            return self._of_run(entry)
        return None

    def _of_run(self, entry: Entry) -> _Described | None:
        match entry:
            case Created():
                self._metadata = load_metadata(entry)
                shown = {"input": self._preview(entry.input), "metadata": self._metadata.masked()}
                if entry.last_step or self._continued:
                    return "workflow_continued", shown
                fork = {"forked_from": entry.forked_from} if entry.forked_from else {}
                return "workflow_created", shown | fork
            case Signalled():
                return "signal_received", {"name": entry.name, "value": self._preview(entry.value)}
            case UpdateRequested():
                return "update_received", {"name": entry.name, "value": self._preview(entry.value)}
            case Answered(failure=None):
                return "update_completed", {"result": self._preview(entry.value)}
            case Answered():
                return "update_failed", self._error(entry.failure)
            case Rejected():
                return "message_rejected", {"name": entry.name, "reason": entry.reason}
            case Patched():
                return "patch_applied", {"change_id": entry.change}
            case Indexed():
                values = {k: v and self._metadata.scrub(v) for k, v in entry.values.items()}
                return "searchable_set", {"values": values}
            case Queued() if call := self._calls.get(entry.step):
                which = "step_queued" if entry.waits else "step_dequeued"
                return which, {"step_id": entry.step, "name": call.name}
            case Shown():
                error = {"error": entry.error} if entry.error else {}
                return "step_shown", {"name": entry.name, "status": entry.status} | error
            case Assigned():
                return "variables_set", {"values": self._preview(entry.values)}
            case Undoing():
                return "saga_undoing", {}
            case Ended(status=Status.PENDING):
                self._continued = True
            case Started():
                return "workflow_started", {}
            case CancelRequested():
                return "cancel_requested", {}
            case Recovered():
                return "workflow_recovered", {"worker": entry.worker}
            case Suspended():
                return "workflow_suspended", {"reason": entry.reason}
            case ResumeRequested():
                return "resume_requested", {"from_step": entry.from_step}
            case Rewound():
                self._copying = True
                return "workflow_rewound", {}
            case Ended(status=Status.SUCCESS):
                return _ENDINGS[entry.status], {"result": self._preview(entry.value)}
            case Ended(retry_at=int(retry_at)):
                due = {"retry_at": to_datetime(retry_at)}
                return "workflow_retrying", self._error(entry.failure) | due
            case Ended():
                return _ENDINGS[entry.status], self._error(entry.failure)
        return None

    def _of_step(
        self, entry: Called | Completed | Failed | Retrying | Abandoned | Delegated
    ) -> _Described | None:
        if (call := self._calls.get(entry.step)) is None:
            return None  # from before `continue_as_new`, or in a damaged journal
        data: dict[str, Any] = {"step_id": call.step, "name": call.name}
        if isinstance(entry, Delegated):
            return "step_delegated", data | {"child_run_id": entry.child}
        if call.kind in (Kind.SAGA, Kind.REPAIR):
            return None
        if call.kind is Kind.APPROVAL and type(entry) is Called:
            due = {} if entry.due is None else {"expires_at": to_datetime(entry.due)}
            return "approval_requested", data | {"message": call.preview} | due
        if call.kind is Kind.APPROVAL and type(entry) is Completed:
            if entry.value == NULL:
                return "approval_timed_out", data
            decision = codec.stored_to_json(entry.value)
            decision["decided_at"] = to_datetime(decision.pop("at"))
            comment = decision["comment"] and self._metadata.scrub(decision["comment"])
            form = decision["data"]
            form = None if form is None else self._preview(Raw(codec.dump(form)))
            return "approval_decided", data | decision | {"comment": comment, "data": form}
        if call.kind in TIMERS:
            if type(entry) is Called:
                return "timer_started", data | {"due_at": to_datetime(entry.due or entry.at)}
            return "timer_fired" if type(entry) is Completed else "timer_cancelled", data
        attempt = self._failures.get(call.step, 0) + 1
        match entry:
            case Called():
                return f"{call.kind}_started", data | {"arguments": call.preview}
            case Abandoned():
                return f"{call.kind}_cancelled", data
            case Completed():
                result = self._preview(entry.value)
                return f"{call.kind}_completed", data | {"attempt": attempt, "result": result}
        self._failures[call.step] = attempt
        data |= {"attempt": attempt} | self._error(entry.failure)
        if isinstance(entry, Retrying):
            return f"{call.kind}_retrying", data | {"retry_at": to_datetime(entry.due)}
        return f"{call.kind}_failed", data

    def _preview(self, value: Raw) -> str:
        data = bytes(value)
        if codec.has_tags(data):
            data = codec.canonical(codec.stored_to_json(data), untagged=True)
        return preview(data, self._metadata)

    def _error(self, failure: Failure | None) -> dict[str, Any]:
        return {} if failure is None else {"error": self._metadata.scrub(failure.summary)}
