"""Reads that explain and check runs."""

from perdure.model.lanes import KEYED
from perdure.model.records import FullLimit, RunRecord
from perdure.model.status import UNFINISHED
from perdure.store.sql.admission import limits_of, slots_of
from perdure.store.sql.dialect import Session
from perdure.store.sql.parts import read_journals
from perdure.store.sql.schema import LIMITS, RUNS
from perdure.store.sql.transactions import Transactions

_MOST_HOLDERS = 5
_PAGE_RUNS = 500
_PAGE_BYTES = 8_000_000
# One statement, so that a run whose status changes meanwhile is still found once.
_NEXT_UNFINISHED = (
    " UNION ALL ".join(
        "SELECT * FROM (SELECT created_at, id FROM perdure_runs {by[status]} "
        f"WHERE status = '{status}' AND created_at >= ? AND (created_at > ? OR id > ?) "
        f"ORDER BY created_at, id LIMIT {_PAGE_RUNS}) AS {status}_runs"
        for status in UNFINISHED
    )
    + f" ORDER BY created_at, id LIMIT {_PAGE_RUNS}"
)


async def _holders(session: Session, slots: list[int], *key: str) -> tuple[int, list[str]]:
    source = "FROM perdure_runs {by[slot]} WHERE slot {in}" + " AND run_key = ?" * len(key)
    ((count,),) = await session.fetch(f"SELECT COUNT(*) {source}", slots, *key)
    oldest = f"SELECT id {source} ORDER BY started_at, id LIMIT ?"
    return count, [row[0] for row in await session.fetch(oldest, slots, *key, _MOST_HOLDERS)]


class Inspecting(Transactions):
    async def full_limits(self, run_id: str) -> list[FullLimit]:
        async def read(session: Session) -> list[FullLimit]:
            runs = await session.select(RUNS, "WHERE id = ? AND slot IS NULL", run_id)
            if not runs:
                return []
            lane, key = (await self._lanes.of(session, runs))[runs[0].lane], runs[0].run_key
            full = []
            for row in await session.select(LIMITS, "WHERE scope {in}", list(lane.scopes) or [""]):
                limits = limits_of(row)
                slots = await slots_of(session, row.scope)
                if limits.concurrency:
                    taken, holders = await _holders(session, slots)
                    if taken >= limits.concurrency:
                        full.append(FullLimit(row.scope, limits, "concurrency", taken, holders))
                if limits.per_key and lane.flow & KEYED:
                    taken, holders = await _holders(session, slots, key or "")
                    if taken >= limits.per_key:
                        full.append(FullLimit(row.scope, limits, "per_key", taken, holders))
                if limits.rate and row.open_at > self.now():
                    full.append(FullLimit(row.scope, limits, "rate", open_at=row.open_at))
            return full

        return await self._read(read)

    async def unfinished(self, created_at: int, run_id: str) -> list[tuple[RunRecord, bytes]]:
        async def read(session: Session) -> list[tuple[RunRecord, bytes]]:
            after = [created_at, created_at, run_id] * len(UNFINISHED)
            ids = [row[1] for row in await session.fetch(_NEXT_UNFINISHED, *after)]
            rows = {run.id: run for run in await session.select(RUNS, "WHERE id {in}", ids or [""])}
            runs, size = [], 0
            for run in filter(None, map(rows.get, ids)):
                if size < _PAGE_BYTES:
                    runs.append(run)
                    size += run.size
            journals = await read_journals(session, runs)
            return [(run, journals[run.run_id]) for run in await self._lanes.records(session, runs)]

        return await self._read(read)
