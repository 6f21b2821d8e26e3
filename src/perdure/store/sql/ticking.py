"""What happens to a schedule: its ticks, overlaps, missed ticks and circuit breaker."""

from collections.abc import Iterable
from itertools import islice
from zoneinfo import ZoneInfoNotFoundError

import msgspec
from msgspec import Raw

from perdure.model.journal import Created, Tick, encode_entries
from perdure.model.lanes import Lane
from perdure.model.records import new_token
from perdure.model.schedules import ScheduleSpec, ScheduleState, tick_run_id
from perdure.model.status import FINISHED, PENDING, SUCCESS, Status
from perdure.model.times import describe_time
from perdure.model.writes import Cancel, NewRun, Resume, first_turn
from perdure.store.sql.ledger import Ledger, side_lane
from perdure.store.sql.schema import RUNS, SCHEDULES, SKIPS, RunRow, ScheduleRow
from perdure.store.sql.transitions import Transitions

_MOST_TICKS_AT_ONCE = 100
_MOST_SKIPS_LISTED = 100
_ALL = 2**31
_decode_spec = msgspec.json.Decoder(ScheduleSpec).decode
_decode_state = msgspec.json.Decoder(ScheduleState).decode
_encode = msgspec.json.Encoder().encode


class Ticker:
    """One schedule, locked. Its runs wait in a side lane until there is room for them."""

    def __init__(self, ledger: Ledger, spec: ScheduleSpec, state: ScheduleState) -> None:
        self.ledger = ledger
        self.spec = spec
        self.state = state
        # Runs that can be claimed now, with their journals.
        self.started: list[tuple[RunRow, Lane, bytes]] = []
        self.was_due = False
        self._suspended: str | None = None
        self._due: list[tuple[int, bool]] = []

    @classmethod
    def of(cls, ledger: Ledger, row: ScheduleRow) -> "Ticker":
        ticker = cls(ledger, _decode_spec(row.spec), _decode_state(row.state))
        ticker.was_due = row.wake_at is not None and row.wake_at <= ledger.now
        return ticker

    def save(self, *, is_new: bool = False) -> None:
        spec, state = self.spec, self.state
        wake_at = None if state.undeclared else state.retry_at if state.paused else state.next_at
        texts = _encode(spec).decode(), _encode(state).decode()
        # Of two that store a new schedule, the second fails and tries again as an update.
        write = self.ledger.add if is_new else self.ledger.put
        write(SCHEDULES, spec.id, spec.lane.name, wake_at, *texts)

    # Outcomes

    def settle(self, runs: dict[str, RunRow]) -> None:
        """Take in how its active runs have ended."""
        state, limit = self.state, self.spec.pause_after_failures
        known = [runs[run_id] for run_id in state.active if run_id in runs]
        state.active = [run.id for run in known if run.status not in FINISHED]
        self._suspended = next((run.id for run in known if run.status == Status.SUSPENDED), None)
        for run in sorted(known, key=lambda run: run.finished_at or 0):
            if run.status == SUCCESS:
                state.failures = 0
            elif run.status == Status.FAILED:
                state.failures += 1
                if limit and state.failures >= limit and not state.paused:
                    self._trip(run)

    def _trip(self, run: RunRow) -> None:
        state, cooldown = self.state, self.spec.cooldown
        state.paused = f"{state.failures} runs in a row failed, the last one with {run.detail}"
        state.tripped = True
        state.retry_at = None if cooldown is None else self.ledger.now + cooldown

    def pause(self, reason: str) -> None:
        self.state.paused, self.state.retry_at = reason, None

    def resume(self, *, on_trial: bool = False) -> None:
        """Ticks that fell in the pause are not made up for."""
        state, now = self.state, self.ledger.now
        if state.paused:
            if state.next_at is not None and state.next_at <= now:
                self._skip_span(state.next_at, now, f"the schedule was paused: {state.paused:.300}")
                state.next_at = self.spec.timing.next_after(now)
            state.paused, state.tripped, state.retry_at = None, False, None
            # After a cool-down, one more failure pauses it again.
            state.failures = (self.spec.pause_after_failures or 1) - 1 if on_trial else 0

    # Ticks

    def find_due(self, missed_before: int) -> list[str]:
        """Move past the ticks that are due, and return the ids of the runs that they would make."""
        try:
            return self._find_due(missed_before)
        except ZoneInfoNotFoundError:
            # Or it would fail every firing, and hold up all other schedules.
            self.pause(f"a worker lacks the time zone {self.spec.timing.timezone}; update tzdata")
            return []

    def _find_due(self, missed_before: int) -> list[str]:
        spec, state, now = self.spec, self.state, self.ledger.now
        if state.retry_at is not None and state.retry_at <= now:
            self.resume(on_trial=True)
        if state.paused or state.undeclared or state.next_at is None or state.next_at > now:
            return []
        first = state.next_at
        if first < missed_before and spec.catchup != "all":
            latest = (
                spec.timing.latest(first, missed_before - 1, 1) if spec.catchup == "latest" else []
            )
            until = latest[0] if latest else missed_before
            self._skip_span(
                first, until - 1, f"no worker fired it in time (catchup={spec.catchup})"
            )
            first = until
        ticks = list(islice(spec.timing.between(first, now), _MOST_TICKS_AT_ONCE))
        state.next_at = spec.timing.next_after(ticks[-1] if ticks else now)
        self._due = [(tick, tick < missed_before and spec.catchup == "all") for tick in ticks]
        return [tick_run_id(spec.id, tick) for tick in ticks]

    async def fire(self, run_ids: Iterable[str]) -> None:
        """Those runs are locked, or known not to exist."""
        spec, state = self.spec, self.state
        if state.has_queue:
            await self.admit()
        for run_id, (tick, is_made_up_for) in zip(run_ids, self._due, strict=True):
            state.last_at = tick
            if run_id in self.ledger.runs:
                continue
            if self._is_full() and spec.overlap == "skip" and not is_made_up_for:
                blocker = (
                    f"run {state.active[0]} had not ended" if state.active else "runs were queued"
                )
                if self._suspended:
                    blocker = f"run {self._suspended} is suspended"
                self._skip(tick, tick, f"{blocker} (overlap=skip)")
            else:
                await self.start(run_id, tick, may_cancel=not is_made_up_for)

    def _is_full(self) -> bool:
        return self.state.has_queue or len(self.state.active) >= self.spec.max_instances

    async def start(self, run_id: str, tick: int, *, may_cancel: bool) -> None:
        spec, ledger, seed = self.spec, self.ledger, new_token()
        if may_cancel and spec.overlap == "cancel" and self._is_full():
            await self._make_room()
        created = Created(ledger.now, Raw(spec.input), Raw(spec.metadata), seed, spec.origin)
        created.tick, created.key = Tick(spec.id, tick), spec.key
        created.masked = spec.masked
        new = NewRun(spec.lane, ledger.now, seed, key=spec.key, schedule=spec.id)
        new.searchable = created.searchable = spec.searchable
        journal = encode_entries([created])
        await Transitions(ledger).apply([first_turn(run_id, new, journal, ledger.now)])
        if self._let_in(ledger.runs[run_id], tick, forced=may_cancel):
            self.started.append((ledger.runs[run_id], spec.lane, journal))

    async def restart(self, run: RunRow, tick: int) -> None:
        await Transitions(self.ledger).apply([Resume(run.id, new_token())])
        if run.id in self.state.active:  # it failed just now, and must not queue behind itself
            self.state.active.remove(run.id)
        self._let_in(run, tick, forced=False)

    def _let_in(self, run: RunRow, tick: int, forced: bool) -> bool:
        state = self.state
        has_room = len(state.active) < self.spec.max_instances
        # Behind a tripped breaker the queue stands still, and only a trigger gets past it.
        if has_room and (forced if state.tripped else not state.has_queue):
            state.active.append(run.id)
            return True
        run.ready, run.due_at = side_lane(0, self.spec.id), min(tick, self.ledger.now)
        run.detail = f"its turn in the schedule {self.spec.id!r}"
        state.has_queue = True
        return False

    async def _queued(self, most: int) -> list[RunRow]:
        ready = side_lane(0, self.spec.id)
        stored = await self.ledger.lock_where(
            "ready", "= ? ORDER BY due_at LIMIT ? {lock}", ready, most
        )
        # This transaction may have queued or let in others.
        runs = self.ledger.runs.values() if len(stored) < most else stored
        return sorted((r for r in runs if r.ready == ready), key=lambda r: r.due_at or 0)[:most]

    async def admit(self) -> None:
        state = self.state
        room = self.spec.max_instances - len(state.active)
        if room > 0 and not state.tripped:
            queued = await self._queued(room + 1)
            state.has_queue = len(queued) > room
            for run in queued[:room]:
                run.detail = None
                self.ledger.release(run, PENDING, self.ledger.now)
                state.active.append(run.id)

    async def cancel_queue(self) -> None:
        if self.state.has_queue:
            queued = await self._queued(_ALL)
            await Transitions(self.ledger).apply([Cancel(run.id) for run in queued])
            self.state.has_queue = False
            for run in queued:
                if run.status not in FINISHED:  # it has run before, so a worker delivers the cancel
                    run.detail = None
                    self.ledger.release(run, PENDING, self.ledger.now)

    async def _make_room(self) -> None:
        """The new run starts when the oldest has finished its clean-up."""
        state, ledger = self.state, self.ledger
        await self.cancel_queue()
        oldest = state.active[: max(len(state.active) - self.spec.max_instances + 1, 0)]
        await ledger.lock(oldest)
        await Transitions(ledger).apply([Cancel(run_id) for run_id in oldest])
        gone = {
            key for key in oldest if key not in ledger.runs or ledger.runs[key].status in FINISHED
        }
        state.active = [run_id for run_id in state.active if run_id not in gone]

    def _skip(self, at: int, until: int, reason: str) -> None:
        self.state.skipped += 1
        self.ledger.put(SKIPS, self.spec.id, at, until, reason)

    def _skip_span(self, first: int, last: int, reason: str) -> None:
        ticks = (
            self.spec.timing.latest(first, last, _MOST_SKIPS_LISTED + 1) if first <= last else []
        )
        if ticks and ticks[0] > first:
            span = f"all ticks up to {describe_time(ticks[0])}: {reason}"
            self._skip(first, ticks.pop(0), span)
        for tick in ticks:
            self._skip(tick, tick, reason)


async def read_active(ledger: Ledger, tickers: Iterable[Ticker]) -> dict[str, RunRow]:
    """Without locks: a run that ends a moment later leaves a note that brings the schedule back."""
    run_ids = [run_id for ticker in tickers for run_id in ticker.state.active]
    runs = await ledger.session.select(RUNS, "WHERE id {in}", run_ids) if run_ids else []
    return {run.id: run for run in runs}
