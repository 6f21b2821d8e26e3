"""The client's calls for schedules and limits."""

from datetime import datetime
from itertools import islice
from typing import Any, Unpack

from perdure.client import starting
from perdure.client.base import ClientBase
from perdure.model import codec
from perdure.model.errors import InvalidInput, ScheduleNotFound
from perdure.model.exceptions import readable
from perdure.model.flow import Limits, check_limits
from perdure.model.lanes import Lane, queue_scope
from perdure.model.limits import MAX_PAGE, check_name, check_page
from perdure.model.masking import MASK, Metadata
from perdure.model.records import RunFilter, new_token
from perdure.model.redacting import redact_value
from perdure.model.schedules import Backfilled, ScheduleOptions, StoredSchedule, make_spec, tick_of
from perdure.model.status import Status
from perdure.model.times import SECOND, to_datetime, to_micros
from perdure.model.views import ScheduleInfo, TickInfo

_BACKFILL_BATCH = 500


class Scheduling(ClientBase):
    async def schedule_workflow(
        self,
        /,
        workflow: object,
        cron: str | None = None,
        input_data: Any = None,
        *,
        allow_unknown: bool = False,
        **options: Unpack[ScheduleOptions],
    ) -> str:
        """Start a workflow or a lone activity by a `cron`, an `interval` or a `window`.

        Returns the schedule's id. The same `schedule_id` again updates that schedule. Without one,
        the same definition again changes nothing, and a different one is a second schedule.
        """
        store = (await self._open()).store
        target = await starting.resolve(store, workflow, input_data, allow_unknown, None)
        lane = Lane(target.kind, target.name, target.version, target.queue)
        origin = target.definition.origin if target.definition else ""
        spec = make_spec(lane, origin, target.input, cron, options)
        spec.masked = target.masked
        spec.searchable = target.searchable
        await store.put_schedules([spec])
        return spec.id

    async def list_schedules(self) -> list[ScheduleInfo]:
        return [_info(stored) for stored in await (await self._open()).store.schedules()]

    async def get_schedule(self, schedule_id: str) -> ScheduleInfo:
        return _info(await self._schedule(schedule_id))

    async def get_schedule_history(self, schedule_id: str, limit: int = 100) -> list[TickInfo]:
        """Its latest runs, and the ticks that made none and why. Newest first."""
        store = (await self._open()).store
        await self._schedule(schedule_id)
        runs = await store.list_runs(RunFilter(schedule=schedule_id, limit=check_page(limit)))
        ticks = []
        for run in runs:
            at = to_datetime(tick_of(schedule_id, run.run_id) or run.created_at)
            ticks.append(TickInfo(at, run.status, run.run_id, run.detail))
        # A backfill may have made up for a skip.
        made = {to_micros(tick.scheduled_for) for tick in ticks}
        skips = [skip for skip in await store.skips(schedule_id, limit) if skip.at not in made]
        ticks += [TickInfo(to_datetime(s.at), Status.SKIPPED, None, s.reason) for s in skips]
        return sorted(ticks, key=lambda tick: tick.scheduled_for, reverse=True)[:limit]

    async def pause_schedule(self, schedule_id: str, reason: str = "paused by hand") -> None:
        """Runs under way go on. Ticks in the pause are not made up for."""
        said = readable(str(reason), 1000) or "paused by hand"
        await (await self._open()).store.pause_schedule(_id(schedule_id), said)

    async def resume_schedule(self, schedule_id: str) -> None:
        await (await self._open()).store.pause_schedule(_id(schedule_id), None)

    async def trigger_schedule(self, schedule_id: str) -> str:
        """One run now, also while paused, or as soon as `max_instances` allows. Returns its id."""
        run_id = f"{_id(schedule_id)}@trigger-{new_token():x}"
        await (await self._open()).store.trigger_schedule(schedule_id, run_id)
        return run_id

    async def delete_schedule(self, schedule_id: str) -> None:
        """Its runs stay, but those that are still queued behind others are cancelled."""
        await (await self._open()).store.delete_schedule(_id(schedule_id))

    async def backfill_schedule(
        self, schedule_id: str, start: datetime, end: datetime, *, dry_run: bool = False
    ) -> list[Backfilled]:
        """Run the past ticks from `start` to `end`, inclusive, that have no run or a failed one."""
        store, first, last = (await self._open()).store, to_micros(start), to_micros(end)
        if first > last:
            raise InvalidInput(f"the backfill starts at {start}, which is after its end, {end}")
        timing = (await self._schedule(schedule_id)).spec.timing
        ticks = list(islice(timing.between(first, min(last, store.now())), MAX_PAGE + 1))
        if len(ticks) > MAX_PAGE:
            raise InvalidInput(f"a backfill can have {MAX_PAGE:,} ticks at most; split the range")
        done = []
        for at in range(0, len(ticks), _BACKFILL_BATCH):
            done += await store.backfill(schedule_id, ticks[at : at + _BACKFILL_BATCH], dry_run)
        return done

    async def _schedule(self, schedule_id: str) -> StoredSchedule:
        store = (await self._open()).store
        for stored in await store.schedules(_id(schedule_id)):
            return stored
        raise ScheduleNotFound(schedule_id, [stored.spec.id for stored in await store.schedules()])

    async def set_queue_limits(self, queue: str, limits: Limits | None) -> None:
        """Limit a queue across the fleet, or with None lift its limits."""
        link, scope = await self._open(), queue_scope(check_name("a queue", queue))
        await link.store.set_limits({scope: check_limits(limits)})
        for worker in link.workers if limits else ():
            worker.note_limit(scope)

    async def list_limits(self) -> dict[str, Limits]:
        """By what they limit: "queue NAME", "workflow NAME" or "activity NAME"."""
        return dict(sorted((await (await self._open()).store.limits()).items()))


def _id(schedule_id: str) -> str:
    return check_name("a schedule's id", schedule_id)


def _info(stored: StoredSchedule) -> ScheduleInfo:
    spec, state, timing = stored.spec, stored.state, stored.spec.timing
    problem = None
    if stored.suspended and len(state.active) >= spec.max_instances:
        problem = f"it is blocked by the suspended run {stored.suspended[0]}"
    elif state.undeclared:
        problem = "no live worker's code declares it"
    fires = not (state.paused or state.undeclared) and state.next_at is not None
    metadata = Metadata(codec.load(spec.metadata.encode(), strict=False))
    shown = redact_value(spec.input.encode(), metadata)
    return ScheduleInfo(
        schedule_id=spec.id,
        workflow_name=spec.lane.name,
        description=timing.description,
        cron=timing.description if timing.cron else None,
        interval=timing.interval / SECOND or None,
        timezone=timing.timezone,
        input_data=codec.load(shown, strict=False) | dict.fromkeys(spec.masked, MASK),
        metadata=metadata.masked(),
        queue=spec.lane.queue,
        max_instances=spec.max_instances,
        overlap=spec.overlap,
        catchup=spec.catchup,
        pause_after_failures=spec.pause_after_failures,
        declared=spec.declared,
        paused=state.paused is not None,
        pause_reason=state.paused,
        resumes_at=None if state.retry_at is None else to_datetime(state.retry_at),
        problem=problem,
        next_run_at=to_datetime(state.next_at or 0) if fires else None,
        last_run_at=None if state.last_at is None else to_datetime(state.last_at),
        active_runs=state.active,
        consecutive_failures=state.failures,
        skipped_ticks=state.skipped,
    )
