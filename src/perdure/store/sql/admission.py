"""Flow control: runs of a limited or keyed lane are let in under their limits' row locks.

A run that has been let in has its lane in `slot` until it ends, so slots are counted and not kept:
none can leak. Keyed runs wait in a side lane per key, and keys take turns.
"""

from bisect import insort
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain, starmap
from operator import attrgetter, sub

import msgspec
from msgspec.structs import astuple, replace

from perdure.model.flow import Limits
from perdure.model.lanes import BORROWS_QUEUE, DECLARED_QUEUE, KEYED, Lane, lane_id, queue_scope
from perdure.model.records import Admission, DefinitionInfo, Peer, Wanted
from perdure.model.status import PENDING
from perdure.model.times import SECOND, to_seconds
from perdure.model.writes import Turn
from perdure.store.sql.claims import Claims, only_run, worker_row
from perdure.store.sql.dialect import Session
from perdure.store.sql.ledger import Ledger, side_lane
from perdure.store.sql.schema import (
    BOUNCES,
    DEFINITIONS,
    LIMITS,
    RUNS,
    SEEN,
    TURNS,
    WORKERS,
    KeyRow,
    LimitRow,
    RunRow,
)
from perdure.store.sql.transitions import Transitions

_MOST_SORTED_AT_ONCE = 2000
_MOST_KEYS_AT_ONCE = 256  # SQLite takes 500 parts to a UNION
_RATE_BUCKETS = 100
# However often it is started again, a debounced run waits this many quiet periods at most.
_MOST_DEBOUNCES = 10


def _slot(lane: Lane) -> int:
    """An activity gives its slot back between attempts, and a workflow only at its end."""
    return lane_id(lane) if lane.kind == "workflow" else -lane_id(lane)


async def slots_of(session: Session, scope: str) -> list[int]:
    """What the `slot` of a run that counts against this limit can be."""
    kind, _, name = scope.partition(" ")
    where = "queue = ?" if kind == "queue" else f"name = ? AND kind = '{kind}'"
    lanes = await session.fetch(
        f"SELECT kind, name, version, queue, priority, flow FROM perdure_lanes WHERE {where}", name
    )
    return [_slot(lane) for lane in starmap(Lane, lanes) if scope in lane.scopes]


def limits_of(row: LimitRow) -> Limits:
    return Limits(**msgspec.json.decode(row.limits))


class _Scope:
    """One limit, locked."""

    def __init__(self, row: LimitRow, now: int) -> None:
        self.row = row
        self.limits = limits_of(row)
        self.lanes: list[int] = []
        self._now = now
        self._per = round(to_seconds("per", self.limits.per) * SECOND)
        # Recent starts, as [time, count], oldest first.
        self._starts = [s for s in msgspec.json.decode(row.starts) if s[0] + self._per > now]

    async def room(self, ledger: Ledger) -> float:
        self.lanes = await slots_of(ledger.session, self.row.scope)
        room, limits = float("inf"), self.limits
        if limits.concurrency:
            sql = "SELECT COUNT(*) FROM perdure_runs {by[slot]} WHERE slot {in}"
            room = limits.concurrency - (await ledger.session.fetch(sql, self.lanes))[0][0]
        if limits.rate:
            room = min(room, limits.rate - sum(count for _, count in self._starts))
        return room

    def count_starts(self, ledger: Ledger, count: int) -> None:
        if self.limits.rate and count:
            starts, bucket = self._starts, self._per // _RATE_BUCKETS or 1
            # Merged starts all count from the later time, which errs on the safe side.
            if starts and starts[-1][0] // bucket == self._now // bucket:
                count += starts.pop()[1]
            starts.append([self._now, count])
            is_used_up = sum(count for _, count in starts) >= self.limits.rate
            open_at = starts[0][0] + self._per if is_used_up else 0
            row, text = self.row, msgspec.json.encode(starts).decode()
            ledger.put(LIMITS, row.scope, open_at, row.limits, text)


class Admissions(Claims):
    async def admit(self, worker_id: str, wanted: Wanted) -> Admission:
        work = partial(self._admit, worker_id, wanted)
        return await self._claiming(work, attrgetter("claims"))

    async def admit_apart(self, holders: Sequence[Peer], wanted: Wanted) -> Admission:
        async def work(ledger: Ledger) -> Admission:
            admission = await self._admit(holders[0].worker_id, wanted, ledger)
            for claim, holder in zip(admission.claims, holders, strict=False):
                ledger.runs[claim.run_id].owner = holder.worker_id
                ledger.put(WORKERS, *astuple(worker_row(holder, ledger.now)))
            return admission

        return await self._claiming(work, attrgetter("claims"))

    async def _admit(self, worker_id: str, wanted: Wanted, ledger: Ledger) -> Admission:
        session, lane = ledger.session, wanted.lane
        if lane.flow & KEYED:
            # Whoever sorts or takes a lane's keyed runs holds the lane.
            await session.fetch("SELECT id FROM perdure_lanes WHERE id = ? {lock}", lane_id(lane))
        queue = await _limited_queue(session, lane) if lane.queue == DECLARED_QUEUE else None
        # Steps that only move need no room, and go in bulk however few are wanted.
        share = _MOST_SORTED_AT_ONCE if queue else -(-wanted.limit // wanted.sharers)
        lock = "WHERE scope {in} ORDER BY scope {lock}"
        rows = [] if queue else await session.select(LIMITS, lock, list(lane.scopes) or [""])
        ledger.now = self.now()
        scopes = [_Scope(row, ledger.now) for row in rows]
        rooms = [await scope.room(ledger) for scope in scopes]
        most = int(min([share, *rooms]))
        runs, again = list[RunRow](), False
        if lane.flow & KEYED and not wanted.suspects:
            if await _sort_by_key(ledger, lane):
                return Admission([], [], again=True)
            runs, again = await _take_turns(ledger, lane, scopes, most, wanted.only)
        elif most > 0:
            runs = await self._lock_ready(ledger, wanted, most)
            if lane.flow & KEYED:
                runs = await _within_keys(ledger, scopes, runs)
        if runs and queue:
            await self._move(ledger, runs, replace(lane, queue=queue))
            return Admission([], [], again=True)
        claims = await self._hold(ledger, worker_id, runs)
        for claim in claims:
            ledger.runs[claim.run_id].slot = _slot(lane)
        for scope in scopes:
            scope.count_starts(ledger, len(claims))
        full = [s.row.scope for s, room in zip(scopes, rooms, strict=True) if room <= len(claims)]
        return Admission(claims, full, again)

    async def _move(self, ledger: Ledger, steps: list[RunRow], lane: Lane) -> None:
        """To the lane of their queue. One whose caller is on it too uses the caller's slot."""
        session = ledger.session
        callers = await session.select(RUNS, "WHERE id {in}", [step.parent or "" for step in steps])
        lanes = await self._lanes.of(session, callers)
        lenders = {caller.id for caller in callers if lanes[caller.lane].queue == lane.queue}
        for flow in lane.flow, lane.flow | BORROWS_QUEUE:
            if moved := [step for step in steps if (step.parent in lenders) == (flow != lane.flow)]:
                await ledger.move(moved, replace(lane, flow=flow))

    async def set_limits(self, limits: dict[str, Limits | None]) -> None:
        async def work(ledger: Ledger) -> None:
            rows = await ledger.session.select(LIMITS, "WHERE scope {in}", list(limits))
            stored = {row.scope: row for row in rows}
            for scope, value in sorted(limits.items()):
                old, text = stored.get(scope), msgspec.json.encode(value).decode()
                if value is None and old:
                    ledger.remove(LIMITS, scope)
                    ledger.has_work = True
                elif value is not None and (old is None or old.limits != text):
                    ledger.put(LIMITS, scope, 0, text, old.starts if old else "[]")
                    ledger.has_work = True

        if limits:
            await self._in_ledger(work)

    async def limits(self) -> dict[str, Limits]:
        rows = await self._read(lambda session: session.select(LIMITS, ""))
        return {row.scope: limits_of(row) for row in rows}

    async def start_debounced(self, start: Turn) -> str:
        new = start.new
        assert new is not None and start.due_at is not None
        quiet = start.due_at - new.created_at
        bounce, request = f"{side_lane(0, f'{new.lane.name} {new.key}'):x}", f"start {new.nonce}"

        async def work(ledger: Ledger) -> str:
            # Of two first starts, one inserts the row and the other tries again.
            rows = await ledger.session.select(BOUNCES, "WHERE id = ? {lock}", bounce)
            await ledger.lock([start.run_id, *(row.run_id for row in rows)])
            run = ledger.runs.get(rows[0].run_id) if rows else None
            if start.run_id in ledger.runs:
                return start.run_id
            if run is not None and await ledger.find(SEEN, run.id, request):
                return run.id
            if (
                run is None
                or run.started_at is not None
                or run.status != PENDING
                or run.lane != lane_id(new.lane)
            ):
                await Transitions(ledger).apply([start])
                (ledger.put if rows else ledger.add)(BOUNCES, bounce, start.run_id)
                return start.run_id
            ledger.put(SEEN, run.id, request)
            run.base, run.size = run.seq, 0
            ledger.append(run, start.body)
            ledger.index(run, new.searchable or {})
            ledger.release(
                run, PENDING, min(ledger.now + quiet, run.created_at + _MOST_DEBOUNCES * quiet)
            )
            return run.id

        return await self._in_ledger(work)


async def _limited_queue(session: Session, lane: Lane) -> str | None:
    """The queue that an activity declares, if that has a limit."""
    latest = "WHERE name = ? AND kind = ? ORDER BY registered_at DESC LIMIT 1"
    for row in await session.select(DEFINITIONS, latest, lane.name, lane.kind):
        info = msgspec.json.decode(row.info, type=DefinitionInfo)
        scope = queue_scope(info.queue)
        if info.declares_queue and await session.select(LIMITS, "WHERE scope = ?", scope):
            return info.queue
    return None


async def _sort_by_key(ledger: Ledger, lane: Lane) -> bool:
    """Move due runs to the side lanes of their keys. True if there are more to move."""
    key = lane_id(lane)
    due = "= ? AND due_at <= ? ORDER BY due_at LIMIT ? {skip}"
    runs = await ledger.lock_where("ready", due, key, ledger.now, _MOST_SORTED_AT_ONCE)
    keys = {}
    for run in runs:
        run.ready = side_lane(key, run.run_key or "")
        keys[run.ready] = run.run_key or ""
        ledger.changed[run.id] = run
    rows = [(side, key, name, ledger.now - 1) for side, name in sorted(keys.items())]
    await ledger.session.insert(TURNS, rows, if_absent=True)
    await ledger.save()
    return len(runs) == _MOST_SORTED_AT_ONCE


async def _within_keys(
    ledger: Ledger, scopes: Sequence[_Scope], runs: list[RunRow]
) -> list[RunRow]:
    """Suspects take no turns, but the limits of their keys hold for them too."""
    for scope in scopes:
        if runs and (most := scope.limits.per_key):
            sql = "SELECT run_key FROM perdure_runs {by[slot]} WHERE slot {in} AND run_key {in}"
            rows = await ledger.session.fetch(sql, scope.lanes, [run.run_key for run in runs])
            taken, candidates, runs = Counter(row[0] for row in rows), runs, []
            for run in candidates:
                taken[run.run_key] += 1
                if taken[run.run_key] <= most:
                    runs.append(run)
    return runs


async def _take_turns(
    ledger: Ledger, lane: Lane, scopes: Sequence[_Scope], most: int, only: str | None
) -> tuple[list[RunRow], bool]:
    """One run from each key in turn, starting with the key that has gone longest without.

    Also whether some keys turned out to have none, and took the place of others.
    """
    if most <= 0:
        return [], False
    per_key = [scope for scope in scopes if scope.limits.per_key]
    taken = "(SELECT COUNT(*) FROM perdure_runs {by[slot]} WHERE slot {in} AND run_key = k.name)"
    tests = "".join(f" AND {taken} < ?" for _ in per_key)
    mine, ids = only_run(only)
    if only is not None:
        tests += f" AND EXISTS (SELECT 1 FROM perdure_runs WHERE ready = k.id{mine})"
    counts = "".join(f", {taken}" for _ in per_key)
    rows = await ledger.session.fetch(
        f"SELECT id, lane, name, served_at{counts} FROM perdure_turns k WHERE lane = ?{tests} "
        "ORDER BY served_at LIMIT ?",
        *(scope.lanes for scope in per_key),
        lane_id(lane),
        *(value for scope in per_key for value in (scope.lanes, scope.limits.per_key)),
        *ids,
        min(most, _MOST_KEYS_AT_ONCE),
    )
    share, keys = -(-most // (len(rows) or 1)), [KeyRow(*row[:4]) for row in rows]
    limits = [scope.limits.per_key or 0 for scope in per_key]
    rooms = [max(min([share, *map(sub, limits, row[4:])]), 0) for row in rows]
    heads = await _lock_heads(ledger, dict(zip((k.id for k in keys), rooms, strict=True)), only)
    emptied = [key for key in keys if key.id not in heads] if only is None else []
    for key in emptied:
        ledger.remove(TURNS, key.id)
    queues = [(key, heads.get(key.id, [])[:room]) for key, room in zip(keys, rooms, strict=True)]
    turns = [(key, runs[nth]) for nth in range(share) for key, runs in queues if nth < len(runs)][
        :most
    ]
    for order, (key, _) in enumerate(turns):
        ledger.put(TURNS, key.id, key.lane, key.name, ledger.now + order)
    return [run for _, run in turns], bool(emptied)


async def _lock_heads(
    ledger: Ledger, counts: dict[int, int], only: str | None
) -> dict[int, list[RunRow]]:
    """The first runs of each side lane that has any, oldest first, in two statements for all."""
    if not counts:
        return {}
    mine, ids = only_run(only)
    head = f"SELECT id, ready FROM perdure_runs {{by[ready]}} WHERE ready = ?{mine}"
    head = f"SELECT * FROM ({head} ORDER BY due_at LIMIT ?) h"
    wanted = [(side, *ids, max(count, 1)) for side, count in counts.items()]
    # Padded to a power of two, so that a few prepared statements serve.
    wanted += [(0, *ids, 0)] * ((1 << (len(wanted) - 1).bit_length()) - len(wanted))
    found = await ledger.session.fetch(" UNION ALL ".join([head] * len(wanted)), *chain(*wanted))
    await ledger.lock(run_id for run_id, _ in found)
    heads: dict[int, list[RunRow]] = {}
    for run_id, side in found:
        runs = heads.setdefault(side, [])
        if (run := ledger.runs.get(run_id)) and run.ready == side:  # else cancelled meanwhile
            insort(runs, run, key=lambda run: run.due_at or 0)
    return heads
