"""The client's reads."""

from collections.abc import Sequence

import msgspec

from perdure.model.errors import RunNotFound
from perdure.model.records import DefinitionInfo, Lane, Progress, RunFilter, RunRecord, Stop
from perdure.model.status import STOPPED
from perdure.store.sql.dialect import Session
from perdure.store.sql.parts import read_journals
from perdure.store.sql.schema import DEFINITIONS, RUNS
from perdure.store.sql.transactions import Transactions


class Queries(Transactions):
    async def get_run(self, run_id: str) -> RunRecord | None:
        async def read(session: Session) -> list[RunRecord]:
            return await self._lanes.records(
                session, await session.select(RUNS, "WHERE id = ?", run_id)
            )

        return next(iter(await self._read(read)), None)

    async def read_journal(self, run_id: str, seq: int = 0) -> tuple[RunRecord, bytes, int] | None:
        async def read(session: Session) -> tuple[RunRecord, bytes, int] | None:
            runs = await session.select(RUNS, "WHERE id = ?", run_id)
            if not runs:
                return None
            parts = await session.fetch(
                "SELECT body FROM perdure_journal WHERE run_id = ? AND seq >= ? AND seq < ? "
                "ORDER BY seq",
                *(run_id, seq, runs[0].seq),
            )
            (record,) = await self._lanes.records(session, runs)
            return record, b"".join([part[0] for part in parts]), runs[0].seq

        return await self._read(read)

    async def first_entry(self, run_id: str) -> tuple[Lane, bytes] | None:
        async def read(session: Session) -> tuple[Lane, bytes] | None:
            runs = await session.select(RUNS, "WHERE id = ?", run_id)
            sql, line = "SELECT body FROM perdure_journal WHERE run_id = ? AND seq = ?", []
            for seq in range(runs[0].seq if runs else 0):
                piece, end, _ = (await session.fetch(sql, run_id, seq))[0][0].partition(b"\n")
                line.append(piece)
                if end:
                    return (await self._lanes.of(session, runs))[runs[0].lane], b"".join(line)
            return None

        return await self._read(read)

    async def list_runs(self, wanted: RunFilter) -> list[RunRecord]:
        async def read(session: Session) -> list[RunRecord]:
            tests: list[str] = []
            values: list[object] = []
            for column, value in ("status", wanted.status), ("name", wanted.name):
                if value is not None:
                    tests.append(f"{column} = ?")
                    values.append(str(value))
            if wanted.before is not None:
                last = await session.select(RUNS, "WHERE id = ?", wanted.before)
                if not last:
                    raise RunNotFound(wanted.before)
                tests.append("created_at <= ? AND (created_at < ? OR id < ?)")
                values += [last[0].created_at, last[0].created_at, wanted.before]
            where = f"WHERE {' AND '.join(tests)}" if tests else ""
            order = "ORDER BY created_at DESC, id DESC LIMIT ?"
            runs = await session.select(RUNS, f"{where} {order}", *values, wanted.limit)
            runs.sort(key=lambda run: (run.created_at, run.id), reverse=True)
            return await self._lanes.records(session, runs)

        return await self._read(read)

    async def progress(self, run_ids: Sequence[str]) -> Progress:
        async def read(session: Session) -> Progress:
            runs, now = await session.select(RUNS, "WHERE id {in}", list(run_ids)), self.now()
            stopped = [run for run in runs if run.status in STOPPED]
            lanes = await self._lanes.of(session, runs)
            tails = await read_journals(session, stopped, tails=True)
            return Progress(
                [Stop(r.id, lanes[r.lane], tails[r.id]) for r in stopped if r.id in tails],
                list(set(run_ids) - {run.id for run in runs}),
                {r.id: lanes[r.lane] for r in runs if r.due_at is not None and r.due_at <= now},
            )

        return await self._read(read)

    async def definitions(self, name: str | None = None) -> list[DefinitionInfo]:
        where, values = ("", ()) if name is None else ("WHERE name = ?", (name,))
        rows = await self._read(lambda session: session.select(DEFINITIONS, where, *values))
        rows.sort(key=lambda row: row.registered_at)
        return [msgspec.json.decode(row.info, type=DefinitionInfo) for row in rows]
