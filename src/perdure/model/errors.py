"""Every error and warning that Perdure raises."""

from collections.abc import Iterable
from typing import Any


class PerdureError(Exception):
    """The base of Perdure's own errors."""


class InvalidInput(PerdureError, ValueError):
    """A request was refused as it stands, and nothing was stored."""


class UnknownWorkflow(InvalidInput):
    """Neither this process nor any worker has registered the name."""


class UnstorableValue(InvalidInput):
    """A value cannot be kept exactly, or is past a limit. Never retried."""


class InvalidArguments(InvalidInput):
    """A call by name does not fit the activity's signature. Never retried."""


class UnreadableValue(PerdureError):
    """A stored value does not fit the classes that this process has."""


class RunNotFound(PerdureError, LookupError):
    """No run has the id."""

    def __init__(self, run_id: str) -> None:
        super().__init__(f"no run has the id {run_id!r}")
        self.run_id = run_id


class ScheduleNotFound(PerdureError, LookupError):
    """No schedule has the id."""

    def __init__(self, schedule_id: str, known: Iterable[str] = ()) -> None:
        super().__init__(
            f"no schedule has the id {schedule_id!r}.{did_you_mean(schedule_id, known)}"
        )
        self.schedule_id = schedule_id


class Divergence(PerdureError):
    """The code does not repeat what an exported run recorded."""


class RunConflict(PerdureError):
    """The request does not fit the run as it is stored."""


class JournalTooLong(PerdureError):
    """A run made more calls than one journal may hold. Never retried."""


class StoreError(PerdureError):
    """The database cannot be opened or refused a request."""


class StoreUnavailable(StoreError):
    """The database stayed out of reach. A write may or may not have been stored."""


class MissingExtra(StoreError):
    """An optional part of Perdure is not installed."""


class AccessDenied(StoreError):
    """The server refused the key, or the key's role does not allow the call."""

    # True if the key itself is missing, wrong or revoked.
    is_final = False


class KeyNotFound(PerdureError, LookupError):
    """No API key has the name."""


class RemoteError(PerdureError):
    """A technical failure of an activity that is written in another language."""


class ActivityAborted(PerdureError):
    """An activity raised something that cannot travel as a failure, such as `SystemExit`."""


class OutcomeUnknown(PerdureError):
    """An `at_most_once` activity was cut off, and may or may not have had its effect.

    `idempotency_key` is the one that the attempt had, for asking the other side. Never retried.
    """

    def __init__(self, message: str, idempotency_key: str = "") -> None:
        super().__init__(message)
        self.idempotency_key = idempotency_key


class BusinessError(Exception):
    """An expected outcome, such as a declined card. Never retried."""

    details: Any = None  # also where what was given could not be stored

    def __init__(self, name: str, message: str = "", details: Any = None) -> None:
        super().__init__(name, message, details)
        self.name = name
        self.message = message
        self.details = details

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


class WorkflowError(PerdureError):
    """A run stopped without a result."""

    def __init__(self, run_id: str, message: str) -> None:
        super().__init__(run_id, message)
        self.run_id = run_id

    def __str__(self) -> str:
        return str(self.args[1])


class WorkflowFailed(WorkflowError):
    """The run failed; `__cause__` is the original error."""

    @property
    def cause(self) -> BaseException | None:
        return self.__cause__


class WorkflowCancelled(WorkflowError):
    """The run was cancelled."""


class WorkflowSuspended(WorkflowError):
    """The run needs repair; the message says what to do."""


class DeterminismWarning(UserWarning):
    """Workflow code makes a call that will not give the same answer on replay."""


class NoWorkerWarning(UserWarning):
    """A caller waits for a run that no live worker can serve."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about an unknown `name`."""
    from difflib import get_close_matches

    names = sorted(set(known))
    if near := get_close_matches(name, names):
        return f" Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return ""
    return f" Known: {', '.join(names[:10])}{', ...' if len(names) > 10 else ''}."
