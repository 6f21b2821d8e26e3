"""Every change to a run: rows are locked, changed in memory, and written back in bulk."""

from collections.abc import Container, Iterable, Sequence
from operator import attrgetter

from msgspec.structs import astuple

from perdure.model.journal import Ended, Entry, ResumeRequested, encode_entries
from perdure.model.records import (
    SUSPECT_STRIKES,
    Cancel,
    Lane,
    NewRun,
    Outcome,
    Resume,
    Turn,
    Verdict,
    Write,
    lane_id,
)
from perdure.model.status import FINISHED, STOPPED, Status
from perdure.store.sql.dialect import Session
from perdure.store.sql.parts import split
from perdure.store.sql.schema import INBOX, JOURNAL, LANES, RUNS, SEEN, RunRow

# A step that follows a step changes no indexed column, which makes it the cheapest write.
_PROGRESS = ("id", "seq", "tail", "size", "strikes")
_STATE = ("id", *RunRow.__struct_fields__[RunRow.__struct_fields__.index("status") :])
_progress_of, _state_of = attrgetter(*_PROGRESS), attrgetter(*_STATE)


class Ledger:
    """The changes of one transaction."""

    def __init__(self, session: Session, now: int, stored_lanes: Container[int] = ()) -> None:
        self.session = session
        self.now = now
        self.runs: dict[str, RunRow] = {}
        self.new_lanes: dict[int, Lane] = {}
        self._stored_lanes = stored_lanes
        self._created: dict[str, RunRow] = {}
        self._progressed: dict[str, RunRow] = {}
        self._changed: dict[str, RunRow] = {}
        self._journal: list[tuple[str, int, bytes]] = []
        self._inbox: list[tuple[str, int, bytes]] = []
        self._read_mail: dict[str, RunRow] = {}
        self._seen: dict[tuple[str, str], None] = {}

    async def lock(self, run_ids: Iterable[str]) -> None:
        # Sorted, so that two transactions locking the same runs cannot deadlock.
        if wanted := sorted(set(run_ids) - self.runs.keys()):
            await self.lock_where("id {in} ORDER BY id {lock}", wanted)

    async def lock_where(self, where: str, *values: object) -> list[RunRow]:
        rows = await self.session.select(RUNS, f"WHERE {where}", *values)
        return [self.runs.setdefault(row.id, row) for row in rows]

    async def apply(self, writes: Sequence[Write]) -> list[Verdict]:
        await self.lock([write.run_id for write in writes])
        verdicts = []
        for write in writes:
            run = self.runs.get(write.run_id)
            if type(write) is Turn:
                verdicts.append(self._turn(run, write))
            elif run is None:
                verdicts.append(Verdict(Outcome.NOT_FOUND))
            else:
                done = await self._request(run, write)
                outcome = Outcome.DONE if done else Outcome.REFUSED
                verdicts.append(Verdict(outcome, run.seq, Status(run.status)))
        await self.save()
        return verdicts

    async def save(self) -> None:
        session, created, changed = self.session, self._created, self._changed
        if self.new_lanes:
            lanes = sorted((key, *astuple(lane)) for key, lane in self.new_lanes.items())
            await session.insert(LANES, lanes, if_absent=True)
        if created:
            await session.insert(RUNS, [astuple(created[key]) for key in sorted(created)])
        if rows := [_state_of(run) for key, run in changed.items() if key not in created]:
            await session.update(RUNS, _STATE, rows)
        progressed = (run for key, run in self._progressed.items() if key not in changed)
        if rows := [_progress_of(run) for run in progressed]:
            await session.update(RUNS, _PROGRESS, rows)
        for table, added in (JOURNAL, self._journal), (INBOX, self._inbox), (SEEN, [*self._seen]):
            if added:
                await session.insert(table, added)
        if self._read_mail:
            await session.execute(
                "DELETE FROM perdure_inbox WHERE run_id {in} AND seq < "
                "(SELECT mail_taken FROM perdure_runs WHERE id = perdure_inbox.run_id)",
                list(self._read_mail),
            )

    # Changes of state

    def hold(self, run: RunRow, owner: str, token: int) -> None:
        run.owner, run.token, run.ready, run.due_at = owner, token, None, None
        run.status, run.detail = Status.RUNNING, None
        run.started_at = run.started_at or self.now
        self._changed[run.id] = run

    def release(self, run: RunRow, status: Status, due_at: int | None) -> None:
        # What was sent while its worker was deciding to let go must not be slept through.
        if run.mail_sent > run.mail_taken and status not in STOPPED:
            due_at = self.now if due_at is None else min(due_at, self.now)
        run.owner, run.token, run.status, run.due_at = None, 0, status, due_at
        lane = -run.lane if run.strikes >= SUSPECT_STRIKES else run.lane
        run.ready = None if due_at is None else lane
        run.finished_at = self.now if status in FINISHED else None
        self._changed[run.id] = run

    def _append(self, run: RunRow, body: bytes) -> None:
        if body:
            run.tail = run.seq
            run.size += len(body)
            for part in split(body):
                self._journal.append((run.id, run.seq, part))
                run.seq += 1

    def _record(self, run: RunRow, entry: Entry) -> None:
        self._append(run, encode_entries([entry]))

    def _alert(self, run: RunRow) -> None:
        """Make whoever has the run, or gets it next, look at its mail."""
        run.mail_sent += 1
        self._changed[run.id] = run
        if run.owner is None and run.status == Status.WAITING:
            self.release(run, Status.WAITING, run.due_at)

    # Turns

    def _turn(self, run: RunRow | None, turn: Turn) -> Verdict:
        if turn.new is not None:
            if run is not None:
                repeated = run.nonce == turn.new.nonce
                return Verdict(Outcome.DONE if repeated else Outcome.EXISTS, len(split(turn.body)))
            run = self._create(turn.run_id, turn.new)
        elif run is None or run.token != turn.token:
            return Verdict(Outcome.LOST)
        elif run.seq != turn.seq:
            # Only the holder writes, so this turn was committed before and its reply was lost.
            return Verdict(Outcome.DONE, run.seq)
        elif run.cancel_at is not None and turn.status in (Status.SUCCESS, Status.FAILED):
            return Verdict(Outcome.CANCEL_FIRST)
        self._append(run, turn.body)
        if turn.progress:
            run.strikes = 0
        if turn.mail_taken > run.mail_taken:
            run.mail_taken = turn.mail_taken
            self._changed[run.id] = self._read_mail[run.id] = run
        if turn.release:
            run.detail = turn.detail
            self.release(run, turn.status, turn.due_at)
        elif run.status != turn.status or run.detail != turn.detail:
            run.status, run.detail = turn.status, turn.detail
            self._changed[run.id] = run
        else:
            self._progressed[run.id] = run
        return Verdict(Outcome.DONE, run.seq)

    def _create(self, run_id: str, new: NewRun) -> RunRow:
        lane = lane_id(new.lane)
        if lane not in self._stored_lanes:
            self.new_lanes[lane] = new.lane
        run = RunRow(run_id, lane, new.lane.name, new.created_at, new.nonce, Status.PENDING)
        self.runs[run_id] = self._created[run_id] = run
        if new.owner is not None:
            self.hold(run, new.owner, new.nonce)
        return run

    # Requests from outside

    async def _request(self, run: RunRow, request: Write) -> bool:
        if type(request) is Cancel:
            return self._cancel(run)
        assert type(request) is Resume
        return await self._resume(run, request)

    async def _has_seen(self, run: RunRow, request_id: str) -> bool:
        sql = "SELECT 1 FROM perdure_seen WHERE run_id = ? AND id = ?"
        key = run.id, request_id
        return key in self._seen or bool(await self.session.fetch(sql, *key))

    def _cancel(self, run: RunRow) -> bool:
        if run.status in FINISHED:
            return run.status == Status.CANCELLED
        # With no code that has run or can run, there is no clean-up to wait for.
        if run.started_at is None or run.status == Status.SUSPENDED:
            self._record(run, Ended(self.now, Status.CANCELLED))
            run.cancel_at, run.detail = self.now, None
            self.release(run, Status.CANCELLED, None)
        elif run.cancel_at is None:
            run.cancel_at = self.now
            self._alert(run)
        return True

    async def _resume(self, run: RunRow, request: Resume) -> bool:
        request_id = f"resume {request.nonce}"
        if await self._has_seen(run, request_id):
            return True
        if run.status not in STOPPED or (run.status == Status.SUCCESS and not request.from_step):
            return False
        self._seen[run.id, request_id] = None
        self._record(run, ResumeRequested(self.now, request.from_step))
        if run.status in FINISHED:
            run.cancel_at = None
        elif run.cancel_at is not None:
            run.mail_sent += 1  # a cancel that was waiting for the repair
        run.strikes, run.detail = 0, None
        self.release(run, Status.PENDING, self.now)
        return True
