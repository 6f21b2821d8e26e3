"""What clients and workers need from a store. Every call is safe to repeat."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from perdure.model.flow import Limits
from perdure.model.keys import KeyRecord
from perdure.model.lanes import Lane
from perdure.model.operating import Bookmark, Census, Swept
from perdure.model.records import (
    Admission,
    Claim,
    DefinitionInfo,
    Firing,
    FullLimit,
    News,
    Offer,
    Outlook,
    Peer,
    Progress,
    RunFilter,
    RunRecord,
    SpecRecord,
    StreamPage,
    Wanted,
)
from perdure.model.schedules import Backfilled, ScheduleSpec, Skip, StoredSchedule
from perdure.model.writes import Gate, Turn, Verdict, Write


class Borrowed(NamedTuple):
    """A caller's connection, and the way to make a call in the thread that it belongs to."""

    connection: Any
    caller: Callable[[Callable[[], Any]], Awaitable[Any]]


class BaseStore(Protocol):
    def now(self) -> int:
        """The database's clock, which all who share it go by."""

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]:
        """One durable transaction, with a verdict for each write."""

    async def read_journal(
        self, run_id: str, seq: int | None = None
    ) -> tuple[RunRecord, bytes, int] | None:
        """The run, its journal from part `seq` or its latest generation on, and where that ends."""

    async def peers(self) -> list[Peer]:
        """The registered workers, dead ones included until they are reaped."""

    async def census(self) -> Census: ...

    async def put_schedules(
        self, specs: Sequence[ScheduleSpec], replacing: Sequence[str] = ()
    ) -> None: ...

    async def set_limits(self, limits: dict[str, Limits | None]) -> None: ...

    async def limits(self) -> dict[str, Limits]: ...

    async def put_spec(self, spec: SpecRecord, info: DefinitionInfo) -> None:
        """Store it as the latest version of its name."""

    async def get_spec(self, name: str, version: str | None) -> SpecRecord | None: ...

    def listen(self, tell: Callable[[News], None]) -> None:
        """Pass on hints that it is worth polling now. Any of them may be lost."""

    async def close(self) -> None: ...


class WorkerStore(BaseStore, Protocol):
    async def register(self, peer: Peer, definitions: Sequence[DefinitionInfo]) -> None: ...

    async def for_heartbeat(self) -> "WorkerStore":
        """A store on a connection of its own, for the calling thread's loop."""

    async def heartbeat(self, worker_id: str) -> bool:
        """False if the worker has been given up for dead."""

    async def poll(self, worker_id: str, offer: Offer) -> Outlook: ...

    async def claim(self, worker_id: str, wanted: Wanted) -> list[Claim]: ...

    async def admit(self, worker_id: str, wanted: Wanted) -> Admission:
        """Claim within the lane's limits, and fairly among its keys."""

    async def admit_apart(self, holders: Sequence[Peer], wanted: Wanted) -> Admission:
        """As `admit`, but each run goes to the next of these workers, and registers that."""

    async def fire(self, worker_id: str, firing: Firing) -> list[Claim]: ...

    async def specs_in_use(self) -> list[SpecRecord]:
        """Without bodies: the latest deployed ones, and other versions whose runs are waiting."""

    async def held(self, worker_id: str) -> dict[str, int]:
        """The token of each run that the store has down as this worker's."""

    async def reload(self, run_id: str, token: int) -> Claim | None: ...

    async def release(self, tokens: dict[str, int]) -> None:
        """Hand runs on as they are stored."""

    async def reap(self, dead: Sequence[str]) -> int:
        """Remove those of these workers that are still dead, and free runs that have no worker."""

    async def retire(self, worker_id: str) -> None: ...


class ClientStore(BaseStore, Protocol):
    async def get_run(self, run_id: str) -> RunRecord | None: ...

    async def first_entry(self, run_id: str) -> tuple[Lane, bytes] | None: ...

    async def list_runs(self, wanted: RunFilter) -> list[RunRecord]: ...

    async def progress(self, run_ids: Sequence[str]) -> Progress: ...

    async def held_up(self, run_ids: Sequence[str]) -> list[tuple[str, RunRecord]]:
        """For each run, some that wait for a worker or a repair: itself, or those it waits for."""

    async def full_limits(self, run_id: str) -> list[FullLimit]:
        """The limits that keep the run from being let in."""

    async def unfinished(self, created_at: int, run_id: str) -> list[tuple[RunRecord, bytes]]:
        """The next few unfinished runs after that one, oldest first, with their journals."""

    async def start_within(self, connection: Any, start: Turn) -> tuple[Lane, bytes] | None:
        """Store a run in the caller's transaction. If its id is taken, that run's first entry."""

    async def gates(self, run_id: str | None, assignee: str | None, limit: int) -> list[Gate]:
        """Open approvals, oldest first."""

    async def read_stream(self, run_id: str, after: int) -> StreamPage | None: ...

    async def voided(self, run_id: str, after: int) -> dict[int, int]:
        """For each step, the last chunk after `after` that voids its earlier ones."""

    async def start_debounced(self, start: Turn) -> str:
        """The id of the waiting run that took over its input, or else its own."""

    async def schedules(self, schedule_id: str | None = None) -> list[StoredSchedule]: ...

    async def skips(self, schedule_id: str, limit: int) -> list[Skip]: ...

    async def pause_schedule(self, schedule_id: str, reason: str | None) -> None:
        """With no reason, resume it."""

    async def trigger_schedule(self, schedule_id: str, run_id: str) -> None: ...

    async def delete_schedule(self, schedule_id: str) -> None: ...

    async def backfill(
        self, schedule_id: str, ticks: Sequence[int], dry_run: bool
    ) -> list[Backfilled]: ...

    async def definitions(self, name: str | None = None) -> list[DefinitionInfo]:
        """Oldest registration first."""


class AdminStore(Protocol):
    async def keys(self) -> list[KeyRecord]: ...

    async def add_key(self, key: KeyRecord) -> None: ...

    async def revoke_key(self, name: str) -> None: ...

    async def prune(self, before: int, after: Bookmark, dry_run: bool) -> Swept:
        """Delete the next batch of what ended before that time."""


class Store(WorkerStore, ClientStore, AdminStore, Protocol):
    pass
