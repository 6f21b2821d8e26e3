"""The rows that one transaction changes: locked, changed in memory, and written back in bulk."""

from collections.abc import Container, Iterable, Mapping
from hashlib import sha256
from operator import attrgetter
from typing import Any, TypeAlias

from msgspec.structs import astuple

from perdure.model.journal import Entry, encode_entries
from perdure.model.lanes import Lane, lane_id
from perdure.model.records import SUSPECT_STRIKES, Mail, new_token
from perdure.model.status import FINISHED, PENDING, RUNNING, STOPPED, WAITING, Status
from perdure.model.times import SECOND
from perdure.model.writes import PART_BYTES, NewRun, split
from perdure.store.sql.dialect import Change, Session
from perdure.store.sql.schema import (
    ENDINGS,
    INBOX,
    JOURNAL,
    LANES,
    RUNS,
    SEARCH,
    Row,
    RunRow,
    Table,
    search_term,
)

Key: TypeAlias = tuple[Any, ...]

# A step that follows a step changes no indexed column, which makes it the cheapest write.
_PROGRESS = ("seq", "tail", "size", "strikes")
_STATE = RunRow.__struct_fields__[RunRow.__struct_fields__.index("status") :]
_MOVED, _PROGRESSED = [
    (("id", "rev", "rev", *names), attrgetter(*names)) for names in (_STATE, _PROGRESS)
]


def ready_key(lane: int, suspects: bool, admitted: bool) -> int:
    """Runs that are claimed by different rules wait apart. The ids of lanes are odd."""
    return -lane if suspects else lane - admitted


def side_lane(lane: int, name: str) -> int:
    """A place to wait that no worker polls, until a schedule or a key's turn lets the run out."""
    return int.from_bytes(sha256(f"{lane} {name}".encode()).digest()[:8]) >> 2


class NeedsLocks(Exception):
    """The work cannot be done on remembered rows alone."""


class Ledger:
    """Without a session, it works on the rows that it is given and can read nothing."""

    def __init__(
        self, session: Session | None, now: int, stored_lanes: Container[int] = ()
    ) -> None:
        self._session = session
        self.now = now
        self.runs: dict[str, RunRow] = {}
        self.absent: set[str] = set()
        self.new_lanes: dict[int, Lane] = {}
        # Whether there is now something for a worker to do, or for a waiting client to read.
        self.has_work = self.has_stops = False
        # For held runs: the holder, and all that its next poll would read.
        self.mail: list[tuple[str, Mail]] = []
        self._stored_lanes = stored_lanes
        self._clear()

    def _clear(self) -> None:
        self.changed: dict[str, RunRow] = {}
        self.progressed: dict[str, RunRow] = {}
        self._created: dict[str, RunRow] = {}
        self._journal: list[tuple[Any, ...]] = []
        self._added: dict[Table[Any], list[tuple[Any, ...]]] = {JOURNAL: self._journal}
        self._keyed: dict[Table[Any], dict[Key, tuple[Any, ...] | None]] = {}
        self._found: dict[tuple[Table[Any], Key], Any] = {}

    @property
    def session(self) -> Session:
        if self._session is None:
            raise NeedsLocks
        return self._session

    @property
    def can_read(self) -> bool:
        return self._session is not None

    async def lock(self, run_ids: Iterable[str]) -> None:
        # Sorted, so that two transactions locking the same runs cannot deadlock.
        if wanted := sorted(set(run_ids) - self.runs.keys() - self.absent):
            await self.lock_where("id", "{in} ORDER BY id {lock}", wanted)
            self.absent.update(wanted)

    async def lock_where(self, column: str, test: str, *values: object) -> list[RunRow]:
        rows = await self.session.select(RUNS, f"{{by[{column}]}} WHERE {column} {test}", *values)
        return [self.runs.setdefault(row.id, row) for row in rows]

    async def save(self) -> None:
        await self.session.apply(self.changes())
        self._clear()

    def changes(self) -> list[Change]:
        """Each update names the revision that it builds on, and leaves a new one."""
        rev, created, changed = new_token(), self._created, self.changed
        changes = []
        progressed, moved = [*self.progressed.values()], []
        if changed:
            progressed = [run for run in progressed if run.id not in changed]
            moved = [run for key, run in changed.items() if key not in created]
        for runs, (columns, values_of) in (moved, _MOVED), (progressed, _PROGRESSED):
            if runs:
                rows = [(run.id, run.rev, rev, *values_of(run)) for run in runs]
                changes.append(Change("update", RUNS, rows, columns))
        for run in *moved, *progressed, *created.values():
            run.rev = rev
        if self.new_lanes:
            lanes = sorted((key, *astuple(lane)) for key, lane in self.new_lanes.items())
            changes.append(Change("insert if absent", LANES, lanes))
        if created:
            changes.append(Change("insert", RUNS, [astuple(created[k]) for k in sorted(created)]))
        for table, rows_by_key in self._keyed.items():
            if gone := [key for key, row in rows_by_key.items() if row is None]:
                changes.append(Change("delete", table, gone))
            if kept := [row for row in rows_by_key.values() if row is not None]:
                changes.append(Change("insert or replace", table, kept))
        return changes + [Change("insert", t, rows) for t, rows in self._added.items() if rows]

    def add(self, table: Table[Any], *row: Any) -> None:
        self._added.setdefault(table, []).append(row)

    def put(self, table: Table[Any], *row: Any) -> None:
        self._keyed.setdefault(table, {})[row[: len(table.key)]] = row

    def remove(self, table: Table[Any], *key: Any) -> None:
        self._keyed.setdefault(table, {})[key] = None

    async def find(self, table: Table[Row], *key: Any) -> Row | None:
        """A row of a run that is locked, as this transaction has left it."""
        if key in self._keyed.get(table, ()):
            row = self._keyed[table][key]
            return None if row is None else table.row(*row)
        if (table, key) not in self._found:
            await self.look_up(self.session, table, [key])
        found: Row | None = self._found[table, key]
        return found

    async def look_up(self, session: Session, table: Table[Any], keys: list[Key]) -> None:
        """Read at once what `find` will be asked for."""
        if keys:
            self._found |= {(table, key): None for key in keys}
            for row in await session.select_keys(table, keys):
                self._found[table, astuple(row)[: len(table.key)]] = row

    def index(self, run: RunRow, values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                self.remove(SEARCH, run.id, name)
            else:
                self.put(SEARCH, run.id, name, search_term(name, value), run.created_at)

    def create(self, run_id: str, new: NewRun) -> RunRow:
        lane = lane_id(new.lane)
        if lane not in self._stored_lanes:
            self.new_lanes[lane] = new.lane
        # A step that went to another worker is a run too, but not one to list.
        is_step = new.parent is not None and new.lane.kind == "activity"
        name = new.lane.name if new.listed and not is_step else None
        run = RunRow(
            run_id,
            lane,
            name,
            new.created_at,
            new.nonce,
            0,
            new.root,
            new.parent,
            new.schedule,
            new.key,
        )
        run.parent_step, run.tie = new.parent_step, new.tie
        self.runs[run_id] = self._created[run_id] = run
        if new.searchable:
            self.index(run, new.searchable)
        if new.owner is not None:
            self.hold(run, new.owner, new.nonce)
        return run

    def hold(self, run: RunRow, owner: str, token: int) -> None:
        run.owner, run.token, run.ready, run.due_at = owner, token, None, None
        run.status, run.detail = RUNNING, None
        run.started_at = run.started_at or self.now
        self.changed[run.id] = run

    def release(self, run: RunRow, status: Status, due_at: int | None) -> None:
        # What was sent while its worker was deciding to let go must not be slept through.
        if run.mail_sent > run.mail_taken and status == WAITING:
            due_at = self.now if due_at is None else min(due_at, self.now)
        run.owner, run.token, run.status, run.due_at = None, 0, status, due_at
        if run.slot is not None and (run.slot < 0 or status in FINISHED):
            run.slot, self.has_work = None, True
        if due_at is None:
            run.ready = None
            self.has_stops = self.has_stops or status in STOPPED
            if run.schedule is not None and status in FINISHED:
                self.put(ENDINGS, run.id, run.schedule)
                self.has_work = True
        else:
            run.ready = ready_key(run.lane, run.strikes >= SUSPECT_STRIKES, run.slot is not None)
            self.has_work = self.has_work or due_at < self.now + SECOND
        run.finished_at = self.now if status in FINISHED else None
        self.changed[run.id] = run

    async def move(self, runs: list[RunRow], lane: Lane) -> None:
        """Only runs that wait to be claimed."""
        key = lane_id(lane)
        self.new_lanes[key] = lane
        sql = "UPDATE perdure_runs SET lane = ? WHERE id {in}"
        await self.session.execute(sql, key, [run.id for run in runs])
        for run in runs:
            run.lane = key
            self.release(run, run.status, run.due_at)

    def delete(self, run: RunRow) -> None:
        """Only a run with nothing stored but its journal."""
        if not self.can_read:
            raise NeedsLocks
        for written in self.changed, self.progressed:
            written.pop(run.id, None)
        self._journal[:] = [part for part in self._journal if part[0] != run.id]
        del self.runs[run.id]
        self.remove(RUNS, run.id)
        for seq in range(run.seq):
            self.remove(JOURNAL, run.id, seq)

    def hand_on(self, run: RunRow) -> None:
        """Ahead of runs that were started after it."""
        self.release(run, PENDING, run.created_at)

    def append(self, run: RunRow, body: bytes) -> None:
        if body:
            run.tail = run.seq
            run.size += len(body)
            for part in split(body) if len(body) > PART_BYTES else (body,):
                self._journal.append((run.id, run.seq, part))
                run.seq += 1

    def appended(self, run: RunRow) -> bytes:
        return b"".join([part for run_id, _, part in self._journal if run_id == run.id])

    def record(self, run: RunRow, entry: Entry) -> None:
        """Only for a run that no worker holds."""
        self.append(run, encode_entries([entry]))

    def post(self, run: RunRow, message: bytes) -> None:
        """Put a journal line in the run's inbox. An empty one only makes its worker look."""
        parts = list(enumerate(split(message), run.mail_sent))
        is_only = run.mail_sent == run.mail_taken
        for seq, part in parts:
            self.add(INBOX, run.id, seq, part)
        run.mail_sent += len(parts) + (not message)
        self.changed[run.id] = run
        if run.owner is not None and is_only and message and run.cancel_at is None:
            self.mail.append((run.owner, Mail(run.id, parts, run.mail_sent, None)))
        else:
            self.has_work = True
        if run.owner is None and run.status == WAITING:
            self.release(run, WAITING, run.due_at)

    def take_mail(self, run: RunRow, taken: int) -> None:
        for seq in range(run.mail_taken, taken):
            self.remove(INBOX, run.id, seq)
        run.mail_taken = taken
        self.changed[run.id] = run
