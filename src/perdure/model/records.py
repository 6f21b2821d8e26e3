"""What clients and workers read from a store, and ask of it."""

from os import urandom
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from perdure.model import codec
from perdure.model.flow import Limits
from perdure.model.lanes import DefinitionKind, Lane
from perdure.model.limits import MAX_NAME_LENGTH
from perdure.model.status import Status
from perdure.model.writes import Chunk

# Between the things that a run waits for, in its `detail`.
AND_FOR = "; and for "
# A hint that there is work to claim or mail to read, or that some run has stopped.
News: TypeAlias = Literal["work", "stop"]

# A run that was held by this many workers in a row when they died is tried without its peers,
SUSPECT_STRIKES = 2
# and after this many it is suspended.
MAX_STRIKES = 5
LAST_CHANCE = MAX_STRIKES - 1
# How the id begins of a worker that stands for one task's lease.
TASK_HOLDER = "task-"


def new_token() -> int:
    """Random and not counted, since a counter can repeat after a database fails over."""
    return int.from_bytes(urandom(8)) >> 2 | 1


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
    # If not, `queue` is only where a run of it starts: as a step it is on no queue.
    declares_queue: bool = True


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
        return self.remote and self.worker_id.startswith(TASK_HOLDER) and not self.pid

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


def search_text(value: object) -> str:
    """A searchable value as it is indexed, so that `7` in code finds `7` on a command line."""
    plain = codec.to_json(value)
    text = plain if isinstance(plain, str) else codec.canonical(plain, untagged=True).decode()
    if len(text) <= MAX_NAME_LENGTH and text.isprintable():
        return text
    start = "".join(filter(str.isprintable, text[:100]))
    return f"{start}... {codec.digest(codec.dump(text))}"
