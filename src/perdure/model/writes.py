"""What clients and workers ask a store to commit, and its verdicts."""

from enum import IntEnum
from typing import Any, TypeAlias

from msgspec import Struct

from perdure.model.lanes import Lane
from perdure.model.status import Status

PART_BYTES = 1024 * 1024


class Tie(IntEnum):
    """How a run stands to its parent."""

    NONE = 0  # it has none, or the parent no longer waits for it
    DETACHED = 1
    ATTACHED = 2
    RERUN = 3  # cancelled by its parent, and wanted again before it had ended


class NewRun(Struct, gc=False):
    lane: Lane
    created_at: int
    # Tells a repeat of this very request from another start with the same id.
    nonce: int
    # The worker that holds it from the start, with `nonce` as its token.
    owner: str | None = None
    # Whether its id was made up for it, so that no other run can have it.
    fresh: bool = False
    root: str | None = None
    parent: str | None = None
    parent_step: int = 0
    tie: Tie = Tie.NONE
    listed: bool = True
    key: str | None = None
    schedule: str | None = None
    searchable: dict[str, str] | None = None


class Chunk(Struct, array_like=True):
    """One emitted value or, without one, notice that a step's earlier chunks are void."""

    at: int
    step: int  # 0 for the workflow's own
    value: bytes | None


class Gate(Struct):
    """An approval that waits for its decision."""

    run_id: str
    step: int
    workflow: str
    name: str
    message: str | None
    assignee: str | None
    form: dict[str, Any] | None
    opened_at: int
    due_at: int | None


class Effects(Struct):
    """What a turn changes besides its run's row and journal, in the same transaction."""

    children: list["Turn"] = []
    cancels: list[str] = []
    parent: str | None = None
    parent_step: int = 0
    # Journal lines for the parent's inbox.
    reports: list[bytes] = []
    # Journal lines for other runs' inboxes, by run id.
    signals: list[tuple[str, bytes]] = []
    # For its own stream or, if it is a step of another run, for its parent's.
    chunks: list["Chunk"] = []
    streams_to_parent: bool = False
    searchable: dict[str, str | None] = {}
    opened: list["Gate"] = []
    closed: list[int] = []
    # Those of the closed gates that timed out, which they may not if they have been decided.
    expired: list[int] = []
    # The id of a message that came straight to the run, and is in this turn.
    received: str | None = None
    # The journal of the next generation.
    restart: bytes = b""
    # The worker's row goes too, since it was made to hold this run alone.
    retires: bool = False


class Turn(Struct, tag="turn", gc=False):
    """New journal entries of one run, and the state that they leave it in."""

    run_id: str
    token: int
    seq: int
    body: bytes
    status: Status
    release: bool = False
    due_at: int | None = None
    detail: str | None = None
    mail_taken: int = 0
    progress: bool = False
    new: NewRun | None = None
    effects: Effects | None = None
    # It is refused while mail is unread, which it would overtake or leave behind.
    yields: bool = False


class Cancel(Struct, tag="cancel"):
    run_id: str


class Resume(Struct, tag="resume"):
    run_id: str
    nonce: int
    from_step: int | None = None


class Send(Struct, tag="send"):
    """A journal line for a run's inbox. Repeats with the same id have no effect."""

    run_id: str
    id: str
    fresh: bool
    body: bytes
    # With these, it decides that open gate, or first starts the run if there is none.
    gate: int | None = None
    start: Turn | None = None


class Forget(Struct, tag="forget"):
    """Deletes a run that only answered a query."""

    run_id: str


Write: TypeAlias = Turn | Cancel | Resume | Send | Forget


class Outcome(IntEnum):
    DONE = 0
    LOST = 1  # the writer no longer holds the run
    EXISTS = 2  # another start took the id
    MAIL_FIRST = 3  # the turn would overrule mail that was acknowledged
    NOT_FOUND = 4
    REFUSED = 5  # not in the run's present status
    REPEATED = 6


DONE = Outcome.DONE


class Verdict(Struct, array_like=True, gc=False):
    outcome: Outcome
    seq: int = 0
    status: Status | None = None


def first_turn(run_id: str, new: NewRun, body: bytes, due_at: int) -> Turn:
    """The write that stores a new run: held by its owner, or else for any worker to claim."""
    if new.owner is not None:
        return Turn(run_id, new.nonce, 0, body, Status.RUNNING, new=new)
    return Turn(run_id, 0, 0, body, Status.PENDING, release=True, due_at=due_at, new=new)


def split(body: bytes) -> list[bytes]:
    """Journals and inboxes are stored in numbered parts that fit any database's packets."""
    if len(body) <= PART_BYTES:
        return [body] if body else []
    return [body[start : start + PART_BYTES] for start in range(0, len(body), PART_BYTES)]
