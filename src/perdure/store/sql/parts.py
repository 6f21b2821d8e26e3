"""Reads of what a run has stored besides its row: journal, inbox and lane."""

from collections.abc import Iterable, Sequence
from typing import Any

from perdure.model.lanes import Lane
from perdure.model.records import Mail, RunRecord
from perdure.model.status import Status
from perdure.store.sql.dialect import Session
from perdure.store.sql.schema import LANES, RUNS, RunRow


async def read_journals(session: Session, runs: Sequence[RunRow]) -> dict[str, bytes]:
    """Each journal as far as its row says, even if more has been written since."""
    if not runs:
        return {}
    sql = "SELECT j.run_id, j.seq, j.body FROM perdure_journal j"
    if any(run.base for run in runs):
        sql += " JOIN perdure_runs r ON r.id = j.run_id AND j.seq >= r.base WHERE r.id {in}"
    else:
        sql += " WHERE j.run_id {in}"
    found: dict[str, dict[int, bytes]] = {run.id: {} for run in runs}
    for run_id, seq, body in await session.fetch(sql, list(found)):
        found[run_id][seq] = body
    return {
        run.id: b"".join([found[run.id].get(seq, b"") for seq in range(run.base, run.seq)])
        for run in runs
    }


async def read_tail(session: Session, run: RunRow) -> bytes:
    """Its last write, which is empty if that is not saved yet."""
    sql = "SELECT body FROM perdure_journal WHERE run_id = ? AND seq >= ? ORDER BY seq"
    return b"".join([row[0] for row in await session.fetch(sql, run.id, run.tail)])


async def read_mail(session: Session, runs: Iterable[RunRow]) -> dict[str, Mail]:
    mail = {
        run.id: Mail(run.id, [], run.mail_sent, run.cancel_at)
        for run in runs
        if run.mail_sent > run.mail_taken
    }
    if mail:
        sql = "SELECT run_id, seq, body FROM perdure_inbox WHERE run_id {in} ORDER BY run_id, seq"
        for run_id, seq, body in await session.fetch(sql, list(mail)):
            if seq < mail[run_id].sent:
                mail[run_id].parts.append((seq, body))
    return mail


class Lanes:
    """The lanes that are known to be stored. A lane never changes."""

    def __init__(self) -> None:
        self.known: dict[int, Lane] = {}

    async def of(self, session: Session, runs: Iterable[RunRow]) -> dict[int, Lane]:
        return await self.with_ids(session, {run.lane for run in runs})

    async def with_ids(self, session: Session, ids: set[int]) -> dict[int, Lane]:
        if missing := ids - self.known.keys():
            for row in await session.select(LANES, "WHERE id {in}", list(missing)):
                kind: Any = row.kind
                self.known[row.id] = Lane(
                    kind, row.name, row.version, row.queue, row.priority, row.flow
                )
        return self.known

    async def newest_first(self, session: Session, run_ids: list[str]) -> list[RunRecord]:
        runs = await session.select(RUNS, "WHERE id {in}", run_ids) if run_ids else []
        runs.sort(key=lambda run: (run.created_at, run.id), reverse=True)
        return await self.records(session, runs)

    async def records(self, session: Session, runs: Sequence[RunRow]) -> list[RunRecord]:
        lanes = await self.of(session, runs)
        return [
            RunRecord(
                run.id,
                lanes[run.lane],
                Status(run.status),
                run.created_at,
                run.started_at,
                run.finished_at,
                run.due_at,
                run.owner,
                run.cancel_at,
                run.detail,
                run.parent,
                run.root or run.id,
                run.mail_sent,
                run.mail_taken,
                run.run_key,
                run.schedule,
            )
            for run in runs
        ]
