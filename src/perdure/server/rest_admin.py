"""The REST API for schedules, limits, workers and keys."""

from datetime import datetime
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from perdure.model.flow import Limits
from perdure.model.keys import Role
from perdure.model.schedules import Backfilled, Catchup, Overlap
from perdure.model.timing import Window
from perdure.model.views import KeyInfo, ScheduleInfo, TickInfo, WorkerInfo
from perdure.server.access import Need
from perdure.server.paging import Before, Limit, LimitOrAll, page
from perdure.server.rest import Accepted, accepted
from perdure.server.routing import Call, Routes

routes = Routes("operating")


class Health(Struct):
    status: Literal["ok"]


class WindowRequest(Struct, forbid_unknown_fields=True):
    days: str | list[str] = "all"
    start: str = "00:00"
    end: str = "23:59"
    interval: float = 3600


class ScheduleRequest(Struct, forbid_unknown_fields=True):
    workflow_name: str
    cron: str | None = None
    interval: float | None = None
    window: WindowRequest | None = None
    input_data: dict[str, Any] | None = None
    timezone: str = "UTC"
    schedule_id: str | None = None
    start_at: datetime | None = None
    max_instances: int = 1
    overlap: Overlap = "skip"
    catchup: Catchup = "latest"
    pause_after_failures: int | None = None
    cooldown: float | None = None
    queue: str | None = None
    priority: int = 0
    key: str | None = None
    metadata: dict[str, Any] | None = None


class BackfillRequest(Struct, forbid_unknown_fields=True):
    start: datetime
    end: datetime
    dry_run: bool = False


class QueueLimits(Struct, forbid_unknown_fields=True):
    concurrency: int | None = None
    per_key: int | None = None
    rate: int | None = None
    per: float = 1.0


class KeyRequest(Struct, forbid_unknown_fields=True):
    name: str
    role: Role = Role.CLIENT
    queues: list[str] | None = None


class NewKey(Struct):
    name: str
    role: Role
    key: str


@routes.add("GET /health", Need.NOTHING)
async def health(call: Call) -> Health:
    return Health("ok")


@routes.add("GET /schedules", Need.READ)
async def list_schedules(
    call: Call, limit: LimitOrAll = None, before: Before = None
) -> list[ScheduleInfo]:
    return page(await call.client.list_schedules(), attrgetter("schedule_id"), limit, before)


@routes.add("POST /schedules", Need.ACT)
async def put_schedule(call: Call, body: ScheduleRequest) -> ScheduleInfo:
    """Makes a schedule, or updates the one with that `schedule_id`."""
    options = asdict(body)
    options["window"] = body.window and Window(**asdict(body.window))
    schedule_id = await call.client.schedule_workflow(options.pop("workflow_name"), **options)
    return await call.client.get_schedule(schedule_id)


@routes.add("GET /schedules/{schedule_id}", Need.READ)
async def get_schedule(call: Call, schedule_id: str) -> ScheduleInfo:
    return await call.client.get_schedule(schedule_id)


@routes.add("GET /schedules/{schedule_id}/history", Need.READ)
async def get_schedule_history(call: Call, schedule_id: str, limit: Limit = 100) -> list[TickInfo]:
    return await call.client.get_schedule_history(schedule_id, limit)


@routes.add("POST /schedules/{schedule_id}/pause", Need.ACT)
async def pause_schedule(call: Call, schedule_id: str) -> ScheduleInfo:
    await call.client.pause_schedule(schedule_id, f"paused by {call.key.name}")
    return await call.client.get_schedule(schedule_id)


@routes.add("POST /schedules/{schedule_id}/resume", Need.ACT)
async def resume_schedule(call: Call, schedule_id: str) -> ScheduleInfo:
    await call.client.resume_schedule(schedule_id)
    return await call.client.get_schedule(schedule_id)


@routes.add("POST /schedules/{schedule_id}/trigger", Need.ACT, 202)
async def trigger_schedule(call: Call, schedule_id: str) -> Accepted:
    return await accepted(call, await call.client.trigger_schedule(schedule_id))


@routes.add("POST /schedules/{schedule_id}/backfill", Need.ACT)
async def backfill_schedule(
    call: Call, schedule_id: str, body: BackfillRequest
) -> list[Backfilled]:
    return await call.client.backfill_schedule(
        schedule_id, body.start, body.end, dry_run=body.dry_run
    )


@routes.add("DELETE /schedules/{schedule_id}", Need.ACT)
async def delete_schedule(call: Call, schedule_id: str) -> None:
    await call.client.delete_schedule(schedule_id)


@routes.add("GET /limits", Need.READ)
async def list_limits(call: Call) -> dict[str, QueueLimits]:
    return {
        scope: QueueLimits(**vars(limits))
        for scope, limits in (await call.client.list_limits()).items()
    }


@routes.add("PUT /queues/{queue}/limits", Need.ADMINISTER)
async def set_queue_limits(call: Call, queue: str, body: QueueLimits) -> None:
    await call.client.set_queue_limits(queue, Limits(**asdict(body)))


@routes.add("DELETE /queues/{queue}/limits", Need.ADMINISTER)
async def lift_queue_limits(call: Call, queue: str) -> None:
    await call.client.set_queue_limits(queue, None)


@routes.add("GET /workers", Need.READ)
async def list_workers(
    call: Call, limit: LimitOrAll = None, before: Before = None
) -> list[WorkerInfo]:
    return page(await call.client.list_workers(), attrgetter("worker_id"), limit, before)


@routes.add("GET /keys", Need.ADMINISTER)
async def list_keys(call: Call, limit: LimitOrAll = None, before: Before = None) -> list[KeyInfo]:
    return page(await call.client.list_keys(), attrgetter("name"), limit, before)


@routes.add("POST /keys", Need.ADMINISTER, 201)
async def create_key(call: Call, body: KeyRequest) -> NewKey:
    """This answer is the only place where the key appears."""
    secret = await call.client.create_key(body.name, body.role, queues=body.queues)
    return NewKey(body.name, body.role, secret)


@routes.add("DELETE /keys/{name}", Need.ADMINISTER)
async def revoke_key(call: Call, name: str) -> None:
    await call.client.revoke_key(name)
    call.request.app.state.doorkeeper.forget()
