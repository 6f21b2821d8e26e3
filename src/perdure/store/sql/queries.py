"""The client's side of the store, apart from what goes through the batcher."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

import msgspec
from msgspec.structs import astuple

from perdure.model.errors import RunNotFound
from perdure.model.lanes import Lane, lane_id
from perdure.model.records import DefinitionInfo, Progress, RunFilter, RunRecord, Stop, StreamPage
from perdure.model.status import RUN_STATUSES, STOPPED, Status
from perdure.model.writes import Chunk, Gate, Turn
from perdure.store.sql.dialect import Database, Session, Stale
from perdure.store.sql.foreign import ForeignSession
from perdure.store.sql.ledger import Ledger
from perdure.store.sql.schema import (
    DEFINITIONS,
    GATES,
    LANES,
    RUNS,
    Row,
    RunRow,
    Table,
    search_term,
)
from perdure.store.sql.sharing import SharedRead
from perdure.store.sql.transactions import Transactions
from perdure.store.sql.transitions import Transitions

_STREAM_PAGE = 256
# The last write of each run that has stopped. Nothing here can lead a planner to the status index.
_TAILS = (
    "SELECT r.id, r.lane, j.seq, j.body FROM perdure_runs r {by[id]} JOIN perdure_journal j "
    "ON j.run_id = r.id AND j.seq >= r.tail WHERE r.id {in} AND r.status NOT IN "
    f"({', '.join(repr(str(s)) for s in RUN_STATUSES if s not in STOPPED)})"
)


async def _first_entry(session: Session, run_id: str) -> tuple[Lane, bytes] | None:
    lanes = await session.fetch(
        "SELECT l.kind, l.name, l.version, l.queue, l.priority, l.flow FROM perdure_runs r "
        "JOIN perdure_lanes l ON l.id = r.lane WHERE r.id = ?",
        run_id,
    )
    sql, line, end = (
        "SELECT body FROM perdure_journal WHERE run_id = ? AND seq = ?",
        list[bytes](),
        b"",
    )
    while lanes and not end and (parts := await session.fetch(sql, run_id, len(line))):
        piece, end, _ = parts[0][0].partition(b"\n")
        line.append(piece)
    return (Lane(*lanes[0]), b"".join(line)) if end else None


async def _missing(session: Session, run_ids: set[str]) -> list[str]:
    """Counted first, since there are seldom any."""
    source, ids = "FROM perdure_runs {by[id]} WHERE id {in}", list(run_ids)
    if not ids or (await session.fetch(f"SELECT COUNT(*) {source}", ids))[0][0] == len(ids):
        return []
    return list(run_ids - {row[0] for row in await session.fetch(f"SELECT id {source}", ids)})


class Queries(Transactions):
    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._runs = SharedRead(self._read_runs)
        self._gates = SharedRead(partial(self._read_groups, GATES, "run_id"))
        self._definitions = SharedRead(partial(self._read_groups, DEFINITIONS, "name"))

    async def close(self) -> None:
        try:
            for shared in self._runs, self._gates, self._definitions:
                await shared.close()
        finally:
            await super().close()

    async def _read_runs(self, run_ids: list[str]) -> dict[str, tuple[RunRow, RunRecord]]:
        async def read(session: Session) -> dict[str, tuple[RunRow, RunRecord]]:
            rows = await session.select(RUNS, "WHERE id {in}", run_ids)
            records = await self._lanes.records(session, rows)
            return {row.id: (row, record) for row, record in zip(rows, records, strict=True)}

        return await self._read(read)

    async def _read_groups(
        self, table: Table[Row], column: str, keys: list[str]
    ) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        where = f"WHERE {column} {{in}}"
        for row in await self._read(lambda session: session.select(table, where, keys)):
            groups.setdefault(getattr(row, column), []).append(row)
        return groups

    async def get_run(self, run_id: str) -> RunRecord | None:
        found = await self._runs.get(run_id)
        return found[1] if found else None

    async def read_journal(
        self, run_id: str, seq: int | None = None
    ) -> tuple[RunRecord, bytes, int] | None:
        if (found := await self._runs.get(run_id)) is None:
            return None
        row, record = found
        if (first := row.base if seq is None else seq) >= row.seq:
            return record, b"", row.seq
        sql = "SELECT body FROM perdure_journal WHERE run_id = ? AND seq >= ? AND seq < ?"
        parts = await self._read(
            lambda session: session.fetch(f"{sql} ORDER BY seq", run_id, first, row.seq)
        )
        # With no parts, it was pruned between the two reads.
        return (record, b"".join([part[0] for part in parts]), row.seq) if parts else None

    async def first_entry(self, run_id: str) -> tuple[Lane, bytes] | None:
        return await self._read(lambda session: _first_entry(session, run_id))

    async def start_within(self, connection: Any, start: Turn) -> tuple[Lane, bytes] | None:
        session = ForeignSession(connection, self.database.url.dialect)
        await session.check_transaction()
        assert start.new is not None
        lane, key = start.new.lane, lane_id(start.new.lane)
        # Apart, or other starts in the lane would wait for the caller. On SQLite they do anyway.
        if self.database.url.dialect != "sqlite" and key not in self._lanes.known:
            await self._write(
                lambda own: own.insert(LANES, [(key, *astuple(lane))], if_absent=True)
            )
            self._lanes.known[key] = lane
        ledger = Ledger(session, self.now(), self._lanes.known)
        await Transitions(ledger).apply([start])
        try:
            await ledger.save()
        except Stale:
            # A transaction with an older snapshot does not see the run that it clashed with.
            return await _first_entry(session, start.run_id) or await self.first_entry(start.run_id)
        return None

    async def list_runs(self, wanted: RunFilter) -> list[RunRecord]:
        async def read(session: Session) -> list[RunRecord]:
            tests, values = ["r.name IS NOT NULL"], list[object]()
            for column in "status", "name", "parent", "schedule":
                if (value := getattr(wanted, column)) is not None:
                    tests.append(f"r.{column} = ?")
                    values.append(str(value))
            index = next(
                (c for c in ("parent", "schedule", "name", "status") if getattr(wanted, c)),
                "created_at",
            )
            source, created_at = f"perdure_runs r {{by[{index}]}}", "r.created_at"
            for nth, (name, value) in enumerate(wanted.search.items()):
                if nth == 0:  # its index gives the order
                    source, created_at = (
                        "perdure_search s CROSS JOIN perdure_runs r",
                        "s.created_at",
                    )
                    tests.append("s.term = ? AND r.id = s.run_id")
                else:
                    tests.append(
                        "(SELECT term FROM perdure_search WHERE run_id = r.id AND name = ?) = ?"
                    )
                    values.append(name)
                values.append(search_term(name, value))
            if wanted.before is not None:
                last = await session.select(RUNS, "WHERE id = ?", wanted.before)
                if not last:
                    raise RunNotFound(wanted.before)
                tests.append(f"{created_at} <= ? AND ({created_at} < ? OR r.id < ?)")
                values += [last[0].created_at, last[0].created_at, wanted.before]
            by_id = "s.run_id" if wanted.search else "r.id"
            order = f"ORDER BY {created_at} DESC, {by_id} DESC LIMIT ?"
            sql = f"SELECT r.id FROM {source} WHERE {' AND '.join(tests)} {order}"
            ids = [row[0] for row in await session.fetch(sql, *values, wanted.limit)]
            return await self._lanes.newest_first(session, ids)

        return await self._read(read)

    async def progress(self, run_ids: Sequence[str]) -> Progress:
        async def read(session: Session) -> Progress:
            ids, tails = list(run_ids), dict[tuple[str, int], list[bytes]]()
            for run_id, lane, _, body in sorted(map(tuple, await session.fetch(_TAILS, ids))):
                tails.setdefault((run_id, lane), []).append(body)
            lanes = await self._lanes.with_ids(session, {lane for _, lane in tails})
            stops = [Stop(run[0], lanes[run[1]], b"".join(parts)) for run, parts in tails.items()]
            return Progress(stops, await _missing(session, set(ids) - {s.run_id for s in stops}))

        return await self._read(read)

    async def held_up(self, run_ids: Sequence[str]) -> list[tuple[str, RunRecord]]:
        async def read(session: Session) -> list[tuple[str, RunRecord]]:
            runs = await session.select(RUNS, "WHERE id {in}", list(run_ids))
            tops, found, now = {run.id: run.id for run in runs}, [], self.now()
            while runs:
                found += [
                    r for r in runs if r.status == Status.SUSPENDED or (r.due_at or now) < now
                ]
                where = "WHERE parent {in} AND tie > 0 AND finished_at IS NULL LIMIT 200"
                runs = await session.select(RUNS, where, [run.id for run in runs])
                tops |= {run.id: tops[run.parent] for run in runs if run.parent}
            return [(tops[run.run_id], run) for run in await self._lanes.records(session, found)]

        return await self._read(read)

    async def gates(self, run_id: str | None, assignee: str | None, limit: int) -> list[Gate]:
        if run_id is None:
            where = "WHERE (due_at IS NULL OR due_at > ?)" + " AND assignee = ?" * bool(assignee)
            values = self.now(), *filter(None, [assignee]), limit
            order = "ORDER BY opened_at LIMIT ?"
            rows = await self._read(lambda s: s.select(GATES, f"{where} {order}", *values))
        else:
            rows, now = await self._gates.get(run_id) or [], self.now()
            rows = [r for r in rows if assignee in (None, r.assignee) and (r.due_at or inf) > now]
        rows = sorted(rows, key=lambda row: (row.opened_at, row.step))[:limit]
        return [msgspec.json.decode(row.gate, type=Gate) for row in rows]

    async def read_stream(self, run_id: str, after: int) -> StreamPage | None:
        if (found := await self._runs.get(run_id)) is None:
            return None
        page = StreamPage([], found[0].emitted, found[0].status in STOPPED)
        if page.end > after:
            sql = "SELECT at, step, body FROM perdure_stream WHERE run_id = ? AND seq > ?"
            values = run_id, after, min(page.end, after + _STREAM_PAGE)
            rows = await self._read(lambda s: s.fetch(f"{sql} AND seq <= ? ORDER BY seq", *values))
            page.chunks = [Chunk(at, step, body or None) for at, step, body in rows]
        return page

    async def voided(self, run_id: str, after: int) -> dict[int, int]:
        sql = (
            "SELECT step, MAX(seq) FROM perdure_stream "
            "WHERE run_id = ? AND seq > ? AND LENGTH(body) = 0 GROUP BY step"
        )
        rows = await self._read(lambda session: session.fetch(sql, run_id, after))
        return {row[0]: row[1] for row in rows}

    async def definitions(self, name: str | None = None) -> list[DefinitionInfo]:
        if name is None:
            rows = await self._read(lambda session: session.select(DEFINITIONS, ""))
        else:
            rows = await self._definitions.get(name) or []
        rows = sorted(rows, key=lambda row: row.registered_at)
        return [msgspec.json.decode(row.info, type=DefinitionInfo) for row in rows]
