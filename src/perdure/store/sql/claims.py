"""The worker's side of the store: being alive, finding work, holding it and giving it back."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Self

import msgspec
from msgspec.structs import astuple

from perdure.model.lanes import Lane, lane_id
from perdure.model.records import (
    LAST_CHANCE,
    TASK_HOLDER,
    Backlog,
    Claim,
    DefinitionInfo,
    Offer,
    Outlook,
    Peer,
    Wanted,
    new_token,
)
from perdure.model.status import Status
from perdure.store.sql.dialect import Session, T
from perdure.store.sql.ledger import Ledger, ready_key
from perdure.store.sql.parts import read_journals, read_mail
from perdure.store.sql.schema import DEFINITIONS, RUNS, WORKERS, RunRow, WorkerRow
from perdure.store.sql.transactions import Transactions

# One claim takes runs until their journals add up to this, to bound a worker's memory.
_CLAIM_BYTES = 32 * 1024 * 1024
_UNREAD = "{by[owner]} WHERE owner = ? AND mail_sent > mail_taken"
# A row for each lane, with the due times of its parts, and then rows padded to that shape.
_FIRST_DUE = (
    "(SELECT due_at FROM perdure_runs {by[ready]} WHERE ready = %s%%(scope)s "
    "ORDER BY due_at LIMIT 1)"
)
_POLL = " UNION ALL ".join(
    [
        "SELECT kind, name, version, queue, priority, flow, "
        + "".join(f"{_FIRST_DUE % ready}, " for ready in ("l.lane", "-l.lane", "l.lane - 1"))
        + "(SELECT MIN(served_at) FROM perdure_turns WHERE lane = l.lane) "
        "FROM (SELECT id AS lane, kind, name, version, queue, priority, flow "
        "FROM perdure_lanes WHERE name {in}) l",
        *(
            f"SELECT '{what}', {name}, '', '', 0, 0, {at}, 0, 0, 0 FROM {source}"
            for what, name, at, source in [
                ("limit", "scope", "open_at", "perdure_limits"),
                ("fire", "''", "MIN(wake_at)", "perdure_schedules WHERE wake_at IS NOT NULL"),
                ("fire", "''", "1", "(SELECT id FROM perdure_endings ORDER BY id LIMIT 1) e"),
                ("mail", "''", "1", f"(SELECT id FROM perdure_runs {_UNREAD} LIMIT 1) m"),
            ]
        ),
    ]
)


def only_run(only: str | None) -> tuple[str, tuple[str, ...]]:
    return ("", ()) if only is None else (" AND (id = ? OR root = ?)", (only, only))


def _due(ledger: Ledger, wanted: Wanted) -> tuple[str, tuple[object, ...]]:
    """A test on `ready`, and all its values but the limit."""
    scope, scoped = only_run(wanted.only)
    ready = ready_key(lane_id(wanted.lane), wanted.suspects, wanted.admitted)
    return f"= ? AND due_at <= ?{scope} ORDER BY due_at LIMIT ?", (ready, ledger.now, *scoped)


def _backlogs(row: Sequence[Any], offer: Offer) -> Iterator[Backlog]:
    due, suspects, admitted, served_at = row[6:]
    # A key waits from its last turn, so that its backlog holds up no other lane.
    if served_at is not None:
        due = min(served_at, due or served_at)
    for part, due_at in enumerate([due, suspects, admitted]):
        if due_at is not None and offer.covers(lane := Lane(*row[:6])):
            yield Backlog(lane, due_at, part == 1, part == 2)


def worker_row(peer: Peer, now: int) -> WorkerRow:
    known = peer.worker_id, peer.host, peer.pid, peer.started_at, peer.lease
    return WorkerRow(*known, now, int(peer.remote), msgspec.json.encode(peer.offer).decode())


class Claims(Transactions):
    async def register(self, peer: Peer, definitions: Sequence[DefinitionInfo]) -> None:
        now = self.now()
        row = worker_row(peer, now)
        rows = sorted(
            (d.name, d.kind, d.version, now + order, msgspec.json.encode(d).decode())
            for order, d in enumerate(definitions)
        )

        async def store(session: Session) -> None:
            await session.insert(WORKERS, [astuple(row)], if_absent=True)
            await session.execute(
                "UPDATE perdure_workers SET offer = ? WHERE id = ?", row.offer, row.id
            )
            stored = await session.select(
                DEFINITIONS, "WHERE name {in}", [r[0] for r in rows] or [""]
            )
            infos = {(d.name, d.kind, d.version): d.info for d in stored}
            await session.insert(
                DEFINITIONS, [r for r in rows if r[:3] not in infos], if_absent=True
            )
            for name, kind, version, _, info in rows:
                if infos.get((name, kind, version), info) != info:
                    await session.execute(
                        "UPDATE perdure_definitions SET info = ? "
                        "WHERE name = ? AND kind = ? AND version = ?",
                        *(info, name, kind, version),
                    )

        if peer.remote:
            self.database.workers.add(peer.worker_id)
        else:
            await self.database.announce(peer.worker_id)
        await self._write(store)

    async def for_heartbeat(self) -> Self:
        return type(self)(await self.database.for_thread())

    async def heartbeat(self, worker_id: str) -> bool:
        alive = await self.database.heartbeat(worker_id)
        if alive and not worker_id.startswith(TASK_HOLDER):  # which any server may retire
            self.database.workers.add(worker_id)  # a server may not have seen it register
        return alive

    async def peers(self) -> list[Peer]:
        async def read(session: Session) -> list[Peer]:
            rows = await session.select(WORKERS, "ORDER BY started_at")
            return [self._peer(row) for row in rows]

        return await self._read(read)

    def _peer(self, row: WorkerRow) -> Peer:
        seen_at = self.database.last_seen(row)
        alive = seen_at is not None and seen_at + row.lease > self.now()
        offer = msgspec.json.decode(row.offer, type=Offer)
        return Peer(
            row.id,
            row.host,
            row.pid,
            row.started_at,
            row.lease,
            offer,
            seen_at or 0,
            alive,
            bool(row.remote),
        )

    async def poll(self, worker_id: str, offer: Offer) -> Outlook:
        scope, scoped = only_run(offer.only)
        sql = _POLL % {"scope": scope}
        names = [*{name for name, _ in offer.workflows}, *offer.activities] or [""]

        async def read(session: Session) -> Outlook:
            outlook = Outlook(self.now(), [], [])
            for row in await session.fetch(sql, *scoped * 3, names, worker_id):
                what, at = row[0], row[6]
                if what == "limit":
                    outlook.limits[row[1]] = at
                elif what == "fire":
                    outlook.fire_at = min(filter(None, [at, outlook.fire_at]), default=None)
                elif what == "mail":
                    runs = await session.select(RUNS, _UNREAD, worker_id)
                    outlook.mail += (await read_mail(session, runs)).values()
                else:
                    outlook.backlogs += _backlogs(row, offer)
            return outlook

        return await self._read(read)

    async def claim(self, worker_id: str, wanted: Wanted) -> list[Claim]:
        async def take(ledger: Ledger) -> list[Claim]:
            limit = wanted.limit
            if wanted.sharers > 1:
                due, values = _due(ledger, wanted)
                rows = f"SELECT 1 FROM perdure_runs {{by[ready]}} WHERE ready {due}"
                sql = f"SELECT COUNT(*) FROM ({rows}) d"
                waiting = (await ledger.session.fetch(sql, *values, limit * wanted.sharers))[0][0]
                limit = -(-waiting // wanted.sharers)
            return await self._hold(
                ledger, worker_id, await self._lock_ready(ledger, wanted, limit)
            )

        return await self._claiming(take, list)

    async def _claiming(
        self, work: Callable[[Ledger], Awaitable[T]], claims_of: Callable[[T], list[Claim]]
    ) -> T:
        """An earlier try may have been committed, and only its reply lost."""
        tries: list[T] = []

        async def once(ledger: Ledger) -> T:
            for claim in claims_of(tries[-1])[:1] if tries else ():
                held = "WHERE id = ? AND token = ?"
                if await ledger.session.select(RUNS, held, claim.run_id, claim.token):
                    return tries[-1]
            tries.append(await work(ledger))
            return tries[-1]

        return await self._in_ledger(once)

    @staticmethod
    async def _lock_ready(ledger: Ledger, wanted: Wanted, limit: int) -> list[RunRow]:
        due, values = _due(ledger, wanted)
        runs = await ledger.lock_where("ready", f"{due} {{skip}}", *values, limit)
        # A run on its last chance is tried alone, so that the blame is its own.
        return [run for run in runs if run.strikes != LAST_CHANCE] or runs[:1]

    async def _hold(self, ledger: Ledger, worker_id: str, runs: list[RunRow]) -> list[Claim]:
        taken, size, token = [], 0, new_token()
        for run in runs:
            if size < _CLAIM_BYTES:
                size += run.size
                taken.append((run, run.status == Status.PENDING and run.started_at is not None))
                ledger.hold(run, worker_id, token)
        return await self._load(ledger.session, taken)

    async def reload(self, run_id: str, token: int) -> Claim | None:
        async def read(session: Session) -> list[Claim]:
            runs = await session.select(RUNS, "WHERE id = ? AND token = ?", run_id, token)
            return await self._load(session, [(run, False) for run in runs])

        return next(iter(await self._read(read)), None)

    async def _load(self, session: Session, taken: list[tuple[RunRow, bool]]) -> list[Claim]:
        runs = [run for run, _ in taken]
        lanes = await self._lanes.of(session, runs)
        journals, mail = await read_journals(session, runs), await read_mail(session, runs)
        return [
            Claim(
                run.id,
                lanes[run.lane],
                run.token,
                run.seq,
                journals[run.id],
                run.strikes,
                interrupted,
                run.mail_taken,
                mail.get(run.id),
            )
            for run, interrupted in taken
        ]

    async def held(self, worker_id: str) -> dict[str, int]:
        runs = await self._read(lambda session: session.select(RUNS, "WHERE owner = ?", worker_id))
        return {run.id: run.token for run in runs}

    async def release(self, tokens: dict[str, int]) -> None:
        async def hand_on(ledger: Ledger) -> None:
            await ledger.lock(tokens)
            for run in ledger.runs.values():
                if run.token == tokens[run.id]:
                    ledger.hand_on(run)

        await self._in_ledger(hand_on)

    async def reap(self, dead: Sequence[str]) -> int:
        async def free(ledger: Ledger) -> tuple[list[str], int]:
            session = ledger.session
            rows = await session.select(WORKERS, "WHERE id {in} {skip}", list(dead) or [""])
            gone = [row.id for row in rows if not self._peer(row).alive]
            if gone:
                await session.execute("DELETE FROM perdure_workers WHERE id {in}", gone)
            # Also runs that a worker took after it had been removed.
            owners: Any = await session.fetch(
                "SELECT o.owner FROM (SELECT DISTINCT owner FROM perdure_runs "
                "WHERE owner IS NOT NULL) o WHERE o.owner NOT IN (SELECT id FROM perdure_workers)"
            )
            for (owner,) in owners:
                for run in await ledger.lock_where("owner", "= ? {skip}", owner):
                    run.strikes += 1
                    ledger.hand_on(run)
            return gone, len(ledger.runs)

        gone, freed = await self._in_ledger(free)
        for worker_id in gone:
            await self.database.forget(worker_id)
        return freed

    async def retire(self, worker_id: str) -> None:
        try:
            if tokens := await self.held(worker_id):
                await self.release(tokens)
            sql = "DELETE FROM perdure_workers WHERE id = ?"
            await self._write(lambda session: session.execute(sql, worker_id))
        finally:
            await self.database.forget(worker_id)
