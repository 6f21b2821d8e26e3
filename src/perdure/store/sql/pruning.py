"""Deletes old runs, a whole family at a time, so that a run that is stored can always be resumed.

Families are found without locks. The transaction that deletes one locks its rows, and goes on only
if none has been written since: a resume or a new child changes a revision.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from perdure.model.operating import Bookmark, Swept
from perdure.model.schedules import tick_of
from perdure.model.status import FINISHED
from perdure.store.sql.dialect import Change, Session, Values
from perdure.store.sql.ledger import Ledger
from perdure.store.sql.schema import (
    ENDINGS,
    GATES,
    INBOX,
    JOURNAL,
    PRUNED,
    RUNS,
    SCHEDULES,
    SEARCH,
    SEEN,
    SKIPS,
    STREAM,
)
from perdure.store.sql.ticking import Ticker, read_active
from perdure.store.sql.transactions import Transactions

# Each table that holds a part of a run. Its key starts with the run's id.
_OF_A_RUN = (JOURNAL, INBOX, SEEN, STREAM, SEARCH, GATES, ENDINGS)
# A stage for each way to end, then one for skipped ticks and one for debounces.
_STATUSES = sorted(map(str, FINISHED))
_PAGE = 500
# About this many rows, or pages of journal, make a batch, unless one family has more.
_BATCH_WEIGHT = 10_000
_PAGE_BYTES = 4096
_SELECT = "SELECT id, rev, parent, schedule, created_at, finished_at, seq + emitted, size FROM "


class _Run(NamedTuple):
    id: str
    rev: int
    parent: str | None
    schedule: str | None
    created_at: int
    finished_at: int | None
    parts: int
    size: int

    @property
    def tick(self) -> int | None:
        return None if self.schedule is None else tick_of(self.schedule, self.id)


# Its top run comes first.
_Family = list[_Run]


class Pruning(Transactions):
    async def prune(self, before: int, after: Bookmark, dry_run: bool) -> Swept:
        if after.stage < len(_STATUSES):
            return await self._prune_runs(before, after, dry_run)
        if after.stage == len(_STATUSES):
            return await self._prune_skips(before, after, dry_run)
        return Swept(None) if dry_run else await self._prune_debounces(after)

    async def _prune_runs(self, before: int, after: Bookmark, dry_run: bool) -> Swept:
        async def find(session: Session) -> tuple[list[_Run], list[_Family]]:
            rows = await session.fetch(
                _SELECT + "perdure_runs {by[status]} WHERE status = ? AND created_at < ? "
                "AND created_at >= ? AND (created_at > ? OR id > ?) "
                "AND finished_at < ? AND parent IS NULL ORDER BY created_at, id LIMIT ?",
                *(_STATUSES[after.stage], before, after.at, after.at, after.id, before, _PAGE),
            )
            tops = [_Run(*row) for row in rows]
            while (families := await _old_families(session, tops, before)) is None:
                tops = tops[: len(tops) // 4 or 1]
            tickers = await _tickers(Ledger(session, self.now()), families, "")
            return tops, _past_their_ticks(families, tickers)

        tops, families = await self._read(find)
        if not tops:
            return Swept(Bookmark(after.stage + 1))
        if families and not dry_run:
            families = await self._in_ledger(lambda ledger: _delete(ledger, families))
        run_ids = [run.id for family in families for run in family]
        return Swept(Bookmark(after.stage, tops[-1].created_at, tops[-1].id), run_ids)

    async def _prune_skips(self, before: int, after: Bookmark, dry_run: bool) -> Swept:
        sql = (
            "SELECT schedule, at FROM perdure_skips WHERE schedule >= ? "
            "AND (schedule > ? OR at > ?) AND until_at < ? ORDER BY schedule, at LIMIT ?"
        )
        values = after.id, after.id, after.at, before, _PAGE
        keys = await self._read(lambda session: session.fetch(sql, *values))
        if not keys:
            return Swept(Bookmark(after.stage + 1))
        if not dry_run:
            await self._write(lambda session: session.apply([Change("delete", SKIPS, keys)]))
        return Swept(Bookmark(after.stage, keys[-1][1], keys[-1][0]), skips=len(keys))

    async def _prune_debounces(self, after: Bookmark) -> Swept:
        """No index leads from a run to these, so they go once their runs have."""
        sql = (
            "SELECT id, run_id FROM perdure_bounces b WHERE id > ? AND NOT EXISTS "
            "(SELECT 1 FROM perdure_runs r WHERE r.id = b.run_id) ORDER BY id LIMIT ?"
        )
        rows = await self._read(lambda session: session.fetch(sql, after.id, _PAGE))
        if not rows:
            return Swept(None)
        ids, run_ids = map(list, zip(*rows, strict=True))
        delete = "DELETE FROM perdure_bounces WHERE id {in} AND run_id {in}"
        await self._write(lambda session: session.execute(delete, ids, run_ids))
        return Swept(Bookmark(after.stage, id=ids[-1]))


def _pages(ids: Sequence[str]) -> Iterator[list[str]]:
    return (list(ids[first : first + _PAGE]) for first in range(0, len(ids), _PAGE))


async def _fetch_for(session: Session, sql: str, ids: Sequence[str], *values: Any) -> Values:
    return [row for page in _pages(ids) for row in await session.fetch(sql, page, *values)]


async def _old_families(session: Session, tops: list[_Run], before: int) -> list[_Family] | None:
    """Those in which every run ended before that time, or None if they are too much for a batch."""
    families = {top.id: [top] for top in tops}
    top_of = {top.id: top.id for top in tops}
    room, level = _BATCH_WEIGHT if len(tops) > 1 else 2**62, tops
    while level:
        room -= sum(1 + run.parts + run.size // _PAGE_BYTES for run in level)
        if room <= 0:
            return None
        sql = _SELECT + "perdure_runs {by[parent]} WHERE parent {in} LIMIT ?"
        parents = [run.id for run in level if top_of[run.id] in families]
        level = [_Run(*row) for row in await _fetch_for(session, sql, parents, room)]
        for run in level:
            top = top_of[run.id] = top_of[run.parent or ""]
            if run.finished_at is None or run.finished_at >= before:
                families.pop(top, None)
            elif top in families:
                families[top].append(run)
    return list(families.values())


async def _tickers(ledger: Ledger, families: list[_Family], lock: str) -> list[Ticker]:
    ids = sorted({top.schedule for top, *_ in families if top.schedule is not None})
    where = "WHERE id {in} ORDER BY id " + lock
    rows = await ledger.session.select(SCHEDULES, where, ids) if ids else []
    return [Ticker.of(ledger, row) for row in rows]


def _past_their_ticks(families: list[_Family], tickers: list[Ticker]) -> list[_Family]:
    """A backfill can run a tick that its schedule has yet to reach, and must not fire again."""
    next_ticks: dict[str | None, int | None] = {t.spec.id: t.state.next_at for t in tickers}
    return [
        family
        for family in families
        if (next_at := next_ticks.get(family[0].schedule)) is None
        or (family[0].tick or 0) < next_at
    ]


async def _delete(ledger: Ledger, families: list[_Family]) -> list[_Family]:
    session = ledger.session
    # Their schedules take in how they ended, for the breaker and the queue, while they still can.
    tickers = await _tickers(ledger, families, "{lock}")
    active = await read_active(ledger, tickers)
    for ticker in tickers:
        ticker.settle(active)
        await ticker.fire([])
        ticker.save()
    # A row that someone else has locked is about to change, so this never waits for one.
    lock = "SELECT id, rev FROM perdure_runs {by[id]} WHERE id {in} {skip}"
    rows = await _fetch_for(session, lock, [run.id for family in families for run in family])
    revisions = {row[0]: row[1] for row in rows}
    families = [f for f in families if all(revisions.get(run.id) == run.rev for run in f)]
    await _note_ticks(ledger, [family[0] for family in families])
    for ids in _pages([run.id for family in families for run in family]):
        for table in _OF_A_RUN:
            await session.execute(f"DELETE FROM {table.name} WHERE {table.key[0]} {{in}}", ids)
        await session.apply([Change("delete", RUNS, [(run_id,) for run_id in ids])])
    return families


async def _note_ticks(ledger: Ledger, runs: list[_Run]) -> None:
    """So that a backfill does not take these ticks for ones that never ran."""
    ticks: dict[str, list[int]] = {}
    for run in runs:
        if run.schedule is not None and (tick := run.tick) is not None:
            ticks.setdefault(run.schedule, []).append(tick)
    if ticks:
        session, ids = ledger.session, sorted(ticks)
        spans = [(key, min(ticks[key]), max(ticks[key])) for key in ids]
        await session.insert(PRUNED, spans, if_absent=True)
        for span in await session.select(PRUNED, "WHERE schedule {in} {lock}", ids):
            known = [span.first_at, span.last_at, *ticks[span.schedule]]
            ledger.put(PRUNED, span.schedule, min(known), max(known))
