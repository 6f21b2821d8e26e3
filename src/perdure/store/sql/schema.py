"""The tables. A row class gives a table's columns, in order; dialects give their types."""

import typing
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from perdure.model.status import Status

VERSION = 1

# Plain `str` is a name: short, and compared exactly.
Text = Annotated[str, "text"]
Row = TypeVar("Row", bound=Struct)


class RunRow(Struct, array_like=True, gc=False):
    """Small and of fixed size: input, results and errors are in the journal."""

    id: str
    lane: int
    name: str | None  # None keeps it out of lists
    created_at: int
    nonce: int
    # Random, and new with every write.
    rev: int
    root: str | None
    parent: str | None
    schedule: str | None
    run_key: str | None
    status: Status = Status.PENDING
    parent_step: int = 0
    tie: int = 0
    # Journal parts: the next one's number, the first of the latest write, and their total bytes.
    seq: int = 0
    tail: int = 0
    size: int = 0
    # Deaths of its worker since it last made progress.
    strikes: int = 0
    owner: str | None = None
    token: int = 0
    # Where it waits to be claimed, from `due_at` on: its lane, or a variant of that.
    ready: int | None = None
    due_at: int | None = None
    # Its lane while it counts against limits; negated where that lasts only while it is held.
    slot: int | None = None
    started_at: int | None = None
    finished_at: int | None = None
    # Inbox parts sent, and those that are in the journal.
    mail_sent: int = 0
    mail_taken: int = 0
    cancel_at: int | None = None
    # The first journal part of its present generation, and how many chunks it has emitted.
    base: int = 0
    emitted: int = 0
    detail: Text | None = None


class PartRow(Struct, array_like=True):
    """A piece of a run's stream of JSON lines, small enough for any database's packets."""

    run_id: str
    seq: int
    body: bytes


class SeenRow(Struct, array_like=True):
    """A request that has had its effect on a run."""

    run_id: str
    id: str


class ChunkRow(Struct, array_like=True):
    run_id: str
    seq: int
    at: int
    step: int
    body: bytes  # empty where the step's earlier chunks are void


class SearchRow(Struct, array_like=True):
    run_id: str
    name: str
    # A digest of the name and the value.
    term: str
    created_at: int


class GateRow(Struct, array_like=True):
    run_id: str
    step: int
    opened_at: int
    due_at: int | None
    assignee: str | None
    gate: Text


class LaneRow(Struct, array_like=True):
    id: int
    kind: str
    name: str
    version: str
    queue: str
    priority: int
    flow: int


class LimitRow(Struct, array_like=True):
    scope: str
    open_at: int
    limits: Text
    starts: Text


class KeyRow(Struct, array_like=True):
    """A key that has runs waiting in the side lane `id`."""

    id: int
    lane: int
    name: str
    served_at: int


class BounceRow(Struct, array_like=True):
    """The latest debounced run of one workflow and key."""

    id: str
    run_id: str


class ScheduleRow(Struct, array_like=True):
    id: str
    name: str
    wake_at: int | None
    spec: Text
    state: Text


class SkipRow(Struct, array_like=True):
    schedule: str
    at: int
    until_at: int
    reason: Text


class PrunedRow(Struct, array_like=True):
    """The span of a schedule's ticks whose runs may have been pruned. It outlasts the schedule."""

    schedule: str
    first_at: int
    last_at: int


class EndingRow(Struct, array_like=True):
    """A scheduled run has ended. A note, so that ending it need not lock the schedule."""

    id: str
    schedule: str


class WorkerRow(Struct, array_like=True):
    id: str
    host: str
    pid: int
    started_at: int
    lease: int
    seen_at: int
    remote: int  # it works through a server
    offer: Text


class DefinitionRow(Struct, array_like=True):
    name: str
    kind: str
    version: str
    registered_at: int
    info: Text


class SpecRow(Struct, array_like=True):
    name: str
    version: str
    from_file: int
    trusted: int
    # Its name, if it is that name's latest version and was deployed.
    deployed: str | None
    stored_at: int
    body: Text


class KeyringRow(Struct, array_like=True):
    id: str
    record: Text


class VersionRow(Struct, array_like=True):
    version: int


class Column(NamedTuple):
    name: str
    type: str  # "name", "text", "integer" or "bytes"
    nullable: bool


@dataclass(frozen=True, eq=False)
class Table(Generic[Row]):
    name: str
    row: type[Row]
    key: tuple[str, ...]
    # Where the database allows it, an index leaves out rows whose first column is NULL.
    indexes: tuple[tuple[str, ...], ...] = ()

    @cached_property
    def columns(self) -> dict[str, Column]:
        hints = typing.get_type_hints(self.row, include_extras=True)
        return {name: _column(name, hints[name]) for name in self.row.__struct_fields__}

    @cached_property
    def column_list(self) -> str:
        return ", ".join(self.columns)


def search_term(name: str, value: str) -> str:
    return sha256(f"{name}\n{value}".encode()).hexdigest()[:32]


def _column(name: str, hint: Any) -> Column:
    nullable = type(None) in typing.get_args(hint)
    plain = typing.get_args(hint)[0] if nullable else hint
    return Column(name, {Text: "text", int: "integer", bytes: "bytes"}.get(plain, "name"), nullable)


RUNS = Table(
    "perdure_runs",
    RunRow,
    ("id",),
    (
        ("ready", "due_at"),
        ("owner",),
        ("parent",),
        ("slot", "run_key"),
        ("schedule", "created_at"),
        ("created_at",),
        ("status", "created_at"),
        ("name", "created_at"),
    ),
)
JOURNAL = Table("perdure_journal", PartRow, ("run_id", "seq"))
INBOX = Table("perdure_inbox", PartRow, ("run_id", "seq"))
SEEN = Table("perdure_seen", SeenRow, ("run_id", "id"))
STREAM = Table("perdure_stream", ChunkRow, ("run_id", "seq"))
SEARCH = Table("perdure_search", SearchRow, ("run_id", "name"), (("term", "created_at"),))
GATES = Table("perdure_gates", GateRow, ("run_id", "step"), (("opened_at",),))
LANES = Table("perdure_lanes", LaneRow, ("id",), (("name",),))
LIMITS = Table("perdure_limits", LimitRow, ("scope",))
TURNS = Table("perdure_turns", KeyRow, ("id",), (("lane", "served_at"),))
BOUNCES = Table("perdure_bounces", BounceRow, ("id",))
SCHEDULES = Table("perdure_schedules", ScheduleRow, ("id",), (("wake_at",), ("name",)))
SKIPS = Table("perdure_skips", SkipRow, ("schedule", "at"))
PRUNED = Table("perdure_pruned", PrunedRow, ("schedule",))
ENDINGS = Table("perdure_endings", EndingRow, ("id",))
WORKERS = Table("perdure_workers", WorkerRow, ("id",))
DEFINITIONS = Table("perdure_definitions", DefinitionRow, ("name", "kind", "version"))
SPECS = Table("perdure_specs", SpecRow, ("name", "version"), (("deployed",),))
KEYS = Table("perdure_keys", KeyringRow, ("id",))
SCHEMA = Table("perdure_schema", VersionRow, ("version",))

TABLES: tuple[Table[Any], ...] = (
    *(RUNS, JOURNAL, INBOX, SEEN, STREAM, SEARCH, GATES, LANES, LIMITS, TURNS, BOUNCES),
    *(SCHEDULES, SKIPS, PRUNED, ENDINGS, WORKERS, DEFINITIONS, SPECS, KEYS, SCHEMA),
)
