"""The entries of a run's journal, which is both its replay log and its audit trail.

An entry is stored as one line of JSON: its tag, then its fields in order. Tags and field order are
the storage format, so a new field goes last and has a default.
"""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any, TypeAlias

import msgspec
from msgspec import Raw, Struct

from perdure.model.failure import Failure
from perdure.model.status import Status

NULL = Raw(b"null")
EMPTY = Raw(b"{}")


class Kind(StrEnum):
    """What a workflow can ask for."""

    ACTIVITY = "activity"
    CHILD = "child"
    SLEEP = "sleep"
    TIMEOUT = "timeout"
    APPROVAL = "approval"
    SAGA = "saga"  # its entry, which is an outcome so that a rewind can go back to it
    REPAIR = "repair"  # suspends the run, and ends when that is resumed


# Not steps: they do nothing, and end when they are due.
TIMERS = frozenset({Kind.SLEEP, Kind.TIMEOUT, Kind.SAGA, Kind.REPAIR})


class Entry(Struct, array_like=True, tag_field="entry", gc=False):
    at: int


class Parent(Struct, array_like=True):
    run_id: str
    step: int
    root: str


class RemoteCall(Struct, array_like=True):
    """Marks a run that is one step of its parent. Its input is `[args, kwargs]`."""

    key: str
    # What the caller chose for this call, in place of the activity's own options.
    timeout: float | None
    policy: dict[str, Any] | None
    # The caller had no signature to go by, so the arguments need checking.
    by_name: bool
    # Attempts that failed before the step came here: all, and those that its policy still counts.
    failed_attempts: int = 0
    failures: int = 0


class Question(Struct, array_like=True):
    """Marks a run that only answers a query about another. Its input is the query's arguments."""

    run_id: str
    name: str


class Tick(Struct, array_like=True):
    schedule_id: str
    at: int


class Created(Entry, tag="created"):
    input: Raw
    metadata: Raw
    seed: int
    # Where the starter's definition lives, in case two share its name.
    origin: str = ""
    parent: Parent | None = None
    call: RemoteCall | None = None
    # The declared searchable inputs, if the starter knew of them.
    searchable: dict[str, str] | None = None
    # After `continue_as_new`, step ids go on from here.
    last_step: int = 0
    forked_from: str | None = None
    question: Question | None = None
    tick: Tick | None = None
    key: str | None = None
    # The names of its masked inputs, and the values of its ancestors'.
    masked: tuple[str, ...] = ()
    hidden: tuple[Any, ...] = ()
    # The W3C `traceparent` of the span that started it.
    trace: str | None = None


class Trigger(Entry):
    """Something that happens to the workflow. Its code runs only in answer to one of these."""


class Started(Trigger, tag="started"):
    timeout: float | None
    max_retries: int


class Completed(Trigger, tag="completed"):
    step: int
    value: Raw = NULL


class Failed(Trigger, tag="failed"):
    step: int
    failure: Failure


class CancelRequested(Trigger, tag="cancel"):
    pass


class Message(Trigger):
    name: str
    value: Raw


class Signalled(Message, tag="signal"):
    pass


class UpdateRequested(Message, tag="update"):
    id: str


class Called(Entry, tag="called"):
    """A call that the workflow made in answer to the trigger before it."""

    step: int
    kind: Kind
    name: str
    digest: str
    preview: str
    due: int | None = None


class Retrying(Entry, tag="retrying"):
    """An attempt failed and another is due. Workflow code does not see it."""

    step: int
    failure: Failure
    due: int


class Delegated(Entry, tag="delegated"):
    """Another run carries the step out: a child workflow, or an activity on another worker."""

    step: int
    child: str
    detached: bool = False


class Abandoned(Entry, tag="abandoned"):
    """The workflow stopped waiting for a step."""

    step: int


class Begun(Entry, tag="begun"):
    """An attempt that must not be repeated is about to start."""

    step: int


class Streaming(Entry, tag="streaming"):
    """A step has emitted output, which readers must drop if it runs again."""

    step: int


class Answered(Entry, tag="answered"):
    id: str
    value: Raw = NULL
    failure: Failure | None = None


class Rejected(Entry, tag="rejected"):
    """A signal or decision that the workflow could not take."""

    name: str
    reason: str


class Patched(Entry, tag="patched"):
    change: str


class Indexed(Entry, tag="indexed"):
    values: dict[str, str | None]


class Queued(Entry, tag="queued"):
    """A step waits for a place among its run's parallel steps, or has got one."""

    step: int
    waits: bool


class Shown(Entry, tag="shown"):
    """The status of a step as its workflow sees it, also of one that made no call."""

    name: str
    status: Status
    error: str | None = None


class Assigned(Entry, tag="assigned"):
    values: Raw


class Undoing(Entry, tag="undoing"):
    """The saga that began with this step is being undone."""

    step: int


class Ended(Entry, tag="ended"):
    """The end of the run or, with `retry_at`, of one attempt at it.

    With the status PENDING it is the end of a generation, and `value` is the next one's input.
    """

    status: Status
    value: Raw = NULL
    failure: Failure | None = None
    # Where a retry or resume goes on from, and the steps whose outcomes it does not keep.
    cut: int | None = None
    redo: tuple[int, ...] = ()
    retry_at: int | None = None
    # The failure in one line, with the run's metadata masked.
    summary: str = ""


class Suspended(Entry, tag="suspended"):
    reason: str


class Recovered(Entry, tag="recovered"):
    """A worker took the run over from one that died or stopped."""

    worker: str


class ResumeRequested(Entry, tag="resume"):
    from_step: int | None = None
    # A fork with other input: no recorded call has to be made again.
    new_input: bool = False


class Rewound(Entry, tag="rewound"):
    """Supersedes all but the first `to` entries. What still holds is copied after it."""

    to: int


class Resumed(Entry, tag="resumed"):
    """The end of what a rewind copied. Timeouts and retry budgets start afresh here."""


AnyEntry: TypeAlias = (
    Created
    | Started
    | Completed
    | Failed
    | CancelRequested
    | Signalled
    | UpdateRequested
    | Begun
    | Streaming
    | Answered
    | Rejected
    | Patched
    | Indexed
    | Queued
    | Shown
    | Assigned
    | Undoing
    | Called
    | Retrying
    | Delegated
    | Abandoned
    | Ended
    | Suspended
    | Recovered
    | ResumeRequested
    | Rewound
    | Resumed
)

_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(AnyEntry)


encode_entries: Callable[[Iterable[Entry]], bytes] = _encoder.encode_lines
decode_entries: Callable[[bytes], list[Entry]] = _decoder.decode_lines


def last_entry(data: bytes) -> Entry:
    return decode_entries(data[data.rfind(b"\n", 0, -1) + 1 :])[0]
