"""What clients and workers exchange with a store."""

from enum import IntEnum
from functools import lru_cache
from hashlib import sha256
from os import urandom
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from perdure.model import codec
from perdure.model.flow import Limits
from perdure.model.limits import MAX_NAME_LENGTH
from perdure.model.status import Status

PART_BYTES = 1024 * 1024
DEFAULT_QUEUE = "default"
# The queue of a step that is called by name: whichever one its activity declares.
DECLARED_QUEUE = ""
# Between the things that a run waits for, in its `detail`.
AND_FOR = "; and for "
DefinitionKind: TypeAlias = Literal["workflow", "activity"]
# A hint that there is work to claim or mail to read, or that some run has stopped.
News: TypeAlias = Literal["work", "stop"]

# A run that was held by this many workers in a row when they died is tried without its peers,
SUSPECT_STRIKES = 2
# and after this many it is suspended.
MAX_STRIKES = 5
LAST_CHANCE = MAX_STRIKES - 1


def new_token() -> int:
    """Random and not counted, since a counter can repeat after a database fails over."""
    return int.from_bytes(urandom(8)) >> 2 | 1


# The bits of a lane's `flow`.
KEYED = 1  # its runs have keys, which take turns
BORROWS_QUEUE = 2  # children on their parent's queue, whose limits the parent already counts for
UNLIMITED = 4


class Lane(Struct, frozen=True, array_like=True):
    """Runs that the same workers can serve. They are claimed lane by lane, oldest first."""

    kind: DefinitionKind
    name: str
    version: str
    queue: str
    priority: int = 0
    flow: int = 0

    @property
    def scopes(self) -> tuple[str, ...]:
        """The names of the limits that would apply to it."""
        own = () if self.flow & UNLIMITED else (f"{self.kind} {self.name}",)
        shared = self.queue and not self.flow & (UNLIMITED | BORROWS_QUEUE)
        return (*own, queue_scope(self.queue)) if shared else own


def queue_scope(queue: str) -> str:
    return f"queue {queue}"


@lru_cache(maxsize=4096)
def lane_id(lane: Lane) -> int:
    key = "\n".join(
        [lane.kind, lane.name, lane.version, lane.queue, f"{lane.priority} {lane.flow}"]
    )
    return int.from_bytes(sha256(key.encode()).digest()[:8]) >> 2 | 1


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


class Mail(Struct):
    """What was sent to a run and is not yet in its journal, as numbered parts."""

    run_id: str
    parts: list[tuple[int, bytes]]
    sent: int
    cancel_at: int | None


class Claim(Struct):
    run_id: str
    lane: Lane
    token: int
    seq: int
    journal: bytes
    strikes: int = 0
    # Whether its last holder died or stopped in mid-run.
    interrupted: bool = False
    mail_taken: int = 0
    mail: Mail | None = None


class Backlog(Struct):
    """When the next run of a lane can be claimed."""

    lane: Lane
    due_at: int
    suspects: bool
    # Runs that are past their limits already, and wake or are taken over.
    admitted: bool = False


class Wanted(Struct):
    """A request to claim runs."""

    lane: Lane
    limit: int
    suspects: bool = False
    only: str | None = None
    # How many workers serve the lane. Each takes its share, so that work spreads.
    sharers: int = 1
    admitted: bool = False


class Admission(Struct):
    claims: list[Claim]
    # The limits that have no room left.
    full: list[str]
    # Whether asking again at once may give more.
    again: bool = False


class FullLimit(Struct):
    """A limit that has no room for some run."""

    scope: str
    limits: Limits
    bound: Literal["concurrency", "per_key", "rate"]
    # How many runs have a slot, and the first few of them.
    taken: int = 0
    holders: list[str] = []
    open_at: int = 0


class Outlook(Struct):
    """What one poll tells a worker."""

    at: int
    backlogs: list[Backlog]
    mail: list[Mail]
    # Every limit, with the time before which its rate lets nothing start.
    limits: dict[str, int] = {}
    # When a schedule next needs attention.
    fire_at: int | None = None


class Stop(Struct):
    """A run that has finished or is suspended, with the last lines of its journal."""

    run_id: str
    lane: Lane
    tail: bytes


class Progress(Struct):
    """How the runs that a client waits for stand. Those under way are left out."""

    stopped: list[Stop]
    missing: list[str]


class StreamPage(Struct):
    chunks: list[Chunk]
    # The number of the run's latest chunk, and whether the run had stopped by then.
    end: int
    stopped: bool


class DefinitionInfo(Struct):
    """A workflow or activity as a worker registered it."""

    kind: DefinitionKind
    name: str
    version: str
    queue: str
    description: str
    input_schema: dict[str, Any]
    searchable: list[str] = []
    debounce: float | None = None
    masked: tuple[str, ...] = ()
    source: Literal["code", "pipeline", "spec"] = "code"
    takes_more_args: bool = False


class SpecRecord(Struct):
    name: str
    version: str
    # From a worker's pipeline file, and not deployed. Only such a spec may run commands.
    from_file: bool
    is_latest: bool = False
    body: str = ""
    # False if it came with an API key, which is no licence to have other workers run commands.
    trusted: bool = True


class Offer(Struct):
    """What a worker serves. With `only`, that is one run and its descendants."""

    workflows: list[tuple[str, str]]
    # By name, with the queue that each declares.
    activities: dict[str, str]
    queues: list[str] | None = None
    only: str | None = None
    # The ids of the schedules that its code declares.
    schedules: set[str] = set()
    group_id: str | None = None

    def covers(self, lane: Lane) -> bool:
        queue = lane.queue or self.activities.get(lane.name)
        if queue and self.queues is not None and queue not in self.queues:
            return False
        if lane.kind == "activity":
            return lane.name in self.activities
        return (lane.name, lane.version) in self.workflows


class Firing(Struct):
    """A request to fire due schedules, and to take those of their runs that fit."""

    offer: Offer
    # A tick before this was missed, as opposed to being a moment late.
    missed_before: int
    room: dict[DefinitionKind, int]
    limited: list[str]


class Peer(Struct):
    """A worker as the store knows it."""

    worker_id: str
    host: str
    pid: int
    started_at: int
    lease: int
    offer: Offer
    seen_at: int = 0
    alive: bool = True
    remote: bool = False

    @property
    def holds_one_task(self) -> bool:
        """It is no worker, but the lease of a task that a worker in another language has."""
        return self.remote and self.worker_id.startswith("task-") and not self.pid

    def serves(self, root: str, lane: Lane) -> bool:
        return self.alive and self.offer.only in (None, root) and self.offer.covers(lane)


class RunRecord(Struct):
    run_id: str
    lane: Lane
    status: Status
    created_at: int
    started_at: int | None
    finished_at: int | None
    due_at: int | None
    owner: str | None
    cancel_at: int | None
    detail: str | None
    parent: str | None
    # The run at the top of its family, which may be itself.
    root: str
    mail_sent: int
    mail_taken: int
    key: str | None
    schedule: str | None


class RunFilter(Struct, kw_only=True):
    status: Status | None = None
    name: str | None = None
    search: dict[str, str] = {}
    parent: str | None = None
    schedule: str | None = None
    limit: int = 100
    before: str | None = None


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


def search_text(value: object) -> str:
    """A searchable value as it is indexed, so that `7` in code finds `7` on a command line."""
    plain = codec.to_json(value)
    text = plain if isinstance(plain, str) else codec.canonical(plain, untagged=True).decode()
    if len(text) <= MAX_NAME_LENGTH and text.isprintable():
        return text
    start = "".join(filter(str.isprintable, text[:100]))
    return f"{start}... {codec.digest(codec.dump(text))}"
