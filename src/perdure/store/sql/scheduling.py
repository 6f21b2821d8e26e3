"""The store's side of schedules: keeping them, firing them and reading their history."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from perdure.model.errors import InvalidInput, ScheduleNotFound
from perdure.model.records import Claim, Firing
from perdure.model.schedules import (
    Backfilled,
    ScheduleSpec,
    ScheduleState,
    Skip,
    StoredSchedule,
    tick_run_id,
)
from perdure.model.status import Status
from perdure.model.times import describe_time, to_datetime
from perdure.model.writes import split
from perdure.store.sql.claims import Claims
from perdure.store.sql.dialect import Session, T
from perdure.store.sql.ledger import Ledger
from perdure.store.sql.schema import ENDINGS, PRUNED, SCHEDULES, SKIPS, WORKERS
from perdure.store.sql.ticking import Ticker, read_active

# A firing takes as many schedules as its worker has room for runs, within these bounds.
_LEAST_PER_FIRING, _MOST_PER_FIRING = 128, 1024
_MOST_ENDINGS = 256


class Scheduling(Claims):
    async def put_schedules(
        self, specs: Sequence[ScheduleSpec], replacing: Sequence[str] = ()
    ) -> None:
        """Also deletes the declared schedules of the names in `replacing` that no worker has."""

        async def put(ledger: Ledger) -> None:
            session, by_id = ledger.session, {spec.id: spec for spec in specs}
            lock = "WHERE id {in} ORDER BY id {lock}"
            rows = await session.select(SCHEDULES, lock, sorted(by_id)) if by_id else []
            stored = {row.id: Ticker.of(ledger, row) for row in rows}
            for spec in by_id.values():
                ticker = stored.get(spec.id) or Ticker(ledger, spec, ScheduleState())
                _update(ticker, spec, is_new=spec.id not in stored)
                await ticker.fire([])
                ticker.save(is_new=spec.id not in stored)
                ledger.has_work = True
            if replacing:
                rows = await session.select(SCHEDULES, "WHERE name {in} {skip}", list(replacing))
                others = [Ticker.of(ledger, row) for row in rows if row.id not in by_id]
                others = [ticker for ticker in others if ticker.spec.declared]
                declared = await self._declared(session) if others else set()
                for ticker in others:
                    if ticker.spec.id not in declared:
                        await _delete(ticker)

        await self._in_ledger(put)

    async def _declared(self, session: Session) -> set[str]:
        """A worker whose lease merely looks lapsed, as after an outage, will not declare again."""
        peers = map(self._peer, await session.select(WORKERS, ""))
        return {key for peer in peers if peer.seen_at for key in peer.offer.schedules}

    async def fire(self, worker_id: str, firing: Firing) -> list[Claim]:
        async def work(ledger: Ledger) -> list[Claim]:
            most = min(max(*firing.room.values(), _LEAST_PER_FIRING), _MOST_PER_FIRING)
            tickers = await self._lock_due(ledger, most)
            if strange := [
                t for t in tickers if t.spec.declared and t.spec.id not in firing.offer.schedules
            ]:
                declared = await self._declared(ledger.session)
                for ticker in strange:
                    ticker.state.undeclared |= ticker.spec.id not in declared
            await self._use_latest_versions(ledger.session, tickers)
            active = await read_active(ledger, tickers)
            for ticker in tickers:
                ticker.settle(active)
            due = [ticker.find_due(firing.missed_before) for ticker in tickers]
            await ledger.lock([run_id for run_ids in due for run_id in run_ids])
            for ticker, run_ids in zip(tickers, due, strict=True):
                had_queue = ticker.state.has_queue
                await ticker.fire(run_ids)
                # A run that merely ended can wait for the next tick, which looks at it again.
                if had_queue or ticker.state.tripped or ticker.was_due:
                    ticker.save()
            return _lease(ledger, tickers, worker_id, firing)

        return await self._claiming(work, list)

    async def _lock_due(self, ledger: Ledger, most: int) -> list[Ticker]:
        """Schedules with a tick due and, once those are few, those with a run that has ended."""
        session, due = ledger.session, "WHERE wake_at <= ? ORDER BY wake_at LIMIT ? {skip}"
        rows = await session.select(SCHEDULES, "{by[wake_at]} " + due, ledger.now, most)
        room = min(most - len(rows), _MOST_ENDINGS)
        endings = await session.select(ENDINGS, "ORDER BY id LIMIT ? {skip}", room) if room else []
        others, busy = {ending.schedule for ending in endings} - {row.id for row in rows}, set()
        if others:
            rows += await session.select(SCHEDULES, "WHERE id {in} {skip}", sorted(others))
        if others := others - {row.id for row in rows}:  # deleted, or locked by someone else
            sql = "SELECT id FROM perdure_schedules WHERE id {in}"
            busy = {row[0] for row in await session.fetch(sql, sorted(others))}
        for ending in endings:
            if ending.schedule not in busy:
                ledger.remove(ENDINGS, ending.id)
        return [Ticker.of(ledger, row) for row in rows]

    @staticmethod
    async def _use_latest_versions(session: Session, tickers: list[Ticker]) -> None:
        """A schedule that a client made starts what a client would start today."""
        specs = [t.spec for t in tickers if not t.spec.declared and t.spec.lane.kind == "workflow"]
        if specs:
            sql = "SELECT name, version FROM perdure_definitions WHERE name {in}"
            rows = await session.fetch(
                f"{sql} AND kind = 'workflow' ORDER BY registered_at",
                [*{s.lane.name for s in specs}],
            )
            latest = {row[0]: row[1] for row in rows}
            for spec in specs:
                if (version := latest.get(spec.lane.name, spec.lane.version)) != spec.lane.version:
                    spec.lane = replace(spec.lane, version=version)

    async def _change(self, schedule_id: str, change: Callable[[Ticker], Awaitable[T]]) -> T:
        async def work(ledger: Ledger) -> T:
            rows = await ledger.session.select(SCHEDULES, "WHERE id = ? {lock}", schedule_id)
            if not rows:
                known = await ledger.session.fetch("SELECT id FROM perdure_schedules LIMIT 1000")
                raise ScheduleNotFound(schedule_id, [row[0] for row in known])
            ticker = Ticker.of(ledger, rows[0])
            await self._use_latest_versions(ledger.session, [ticker])
            ticker.settle(await read_active(ledger, [ticker]))
            ledger.has_work = True
            return await change(ticker)

        return await self._in_ledger(work)

    async def pause_schedule(self, schedule_id: str, reason: str | None) -> None:
        async def change(ticker: Ticker) -> None:
            if reason is None:
                ticker.resume()
            else:
                ticker.pause(reason)
            await ticker.fire([])
            ticker.save()

        await self._change(schedule_id, change)

    async def delete_schedule(self, schedule_id: str) -> None:
        await self._change(schedule_id, _delete)

    async def trigger_schedule(self, schedule_id: str, run_id: str) -> None:
        async def change(ticker: Ticker) -> None:
            await ticker.ledger.lock([run_id])
            await ticker.fire([])
            if run_id not in ticker.ledger.runs:
                await ticker.start(run_id, ticker.ledger.now, may_cancel=True)
            ticker.save()

        await self._change(schedule_id, change)

    async def backfill(
        self, schedule_id: str, ticks: Sequence[int], dry_run: bool
    ) -> list[Backfilled]:
        async def change(ticker: Ticker) -> list[Backfilled]:
            ledger, done = ticker.ledger, []
            run_ids = {tick: tick_run_id(schedule_id, tick) for tick in ticks}
            await ledger.lock(run_ids.values())
            missing = [tick for tick, run_id in run_ids.items() if run_id not in ledger.runs]
            await _refuse_pruned(ledger, schedule_id, missing)
            await ticker.fire([])
            for tick, run_id in run_ids.items():
                run = ledger.runs.get(run_id)
                if run is not None and run.status != Status.FAILED:
                    continue
                done.append(Backfilled(to_datetime(tick), run_id, "resume" if run else "start"))
                if not dry_run:
                    await (
                        ticker.restart(run, tick)
                        if run
                        else ticker.start(run_id, tick, may_cancel=False)
                    )
            ticker.save()
            return done

        return await self._change(schedule_id, change)

    async def schedules(self, schedule_id: str | None = None) -> list[StoredSchedule]:
        async def read(session: Session) -> list[StoredSchedule]:
            where, values = ("", ()) if schedule_id is None else ("WHERE id = ?", (schedule_id,))
            ledger = Ledger(session, self.now())
            tickers = [
                Ticker.of(ledger, row) for row in await session.select(SCHEDULES, where, *values)
            ]
            active, found = await read_active(ledger, tickers), []
            for ticker in sorted(tickers, key=lambda ticker: ticker.spec.id):
                ticker.settle(active)
                stuck = [
                    key for key in ticker.state.active if active[key].status == Status.SUSPENDED
                ]
                found.append(StoredSchedule(ticker.spec, ticker.state, stuck))
            return found

        return await self._read(read)

    async def skips(self, schedule_id: str, limit: int) -> list[Skip]:
        where = "WHERE schedule = ? ORDER BY at DESC LIMIT ?"
        rows = await self._read(lambda session: session.select(SKIPS, where, schedule_id, limit))
        return [Skip(row.at, row.until_at, row.reason) for row in rows]


async def _refuse_pruned(ledger: Ledger, schedule_id: str, ticks: list[int]) -> None:
    span = await ledger.find(PRUNED, schedule_id)
    if span is not None and any(span.first_at <= tick <= span.last_at for tick in ticks):
        raise InvalidInput(
            f"the runs of {schedule_id} from {describe_time(span.first_at)} to "
            f"{describe_time(span.last_at)} were pruned, so a backfill could run those ticks "
            "twice; leave that time out"
        )


def _update(ticker: Ticker, spec: ScheduleSpec, is_new: bool) -> None:
    """What is the same keeps its place: an interval's phase, and ticks that were missed."""
    old, now = ticker.spec, ticker.ledger.now
    timing = spec.timing
    if timing.is_interval and spec.start_at is None:
        keeps_phase = not is_new and old.timing.is_interval
        timing = replace(timing, anchor=old.timing.anchor if keeps_phase else now)
    if (
        is_new
        or replace(timing, description="") != replace(old.timing, description="")
        or spec.start_at != old.start_at
    ):
        ticker.state.next_at = timing.next_after(max(now, (spec.start_at or 0) - 1))
    ticker.spec, ticker.state.undeclared = replace(spec, timing=timing), False


async def _delete(ticker: Ticker) -> None:
    """Its runs stay, and those under way go on."""
    await ticker.cancel_queue()
    ticker.ledger.remove(SCHEDULES, ticker.spec.id)
    await ticker.ledger.session.execute(
        "DELETE FROM perdure_skips WHERE schedule = ?", ticker.spec.id
    )


def _lease(ledger: Ledger, tickers: list[Ticker], worker_id: str, firing: Firing) -> list[Claim]:
    """The worker that fires takes what it has room for, which saves a claim."""
    claims, room, limited = [], dict(firing.room), set(firing.limited)
    for ticker in tickers:
        for run, lane, journal in ticker.started:
            is_free = run.ready == run.lane and limited.isdisjoint(lane.scopes)
            if is_free and room[lane.kind] > 0 and firing.offer.covers(lane):
                room[lane.kind] -= 1
                ledger.hold(run, worker_id, run.nonce)
                seq = len(split(journal))
                claims.append(Claim(run.id, lane, run.token, seq, journal))
    return claims
