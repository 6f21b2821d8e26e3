"""The pages of schedules."""

from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from fastapi import Response
from msgspec import Struct
from msgspec.structs import replace

from perdure.model import codec
from perdure.model.cron import DAYS
from perdure.model.errors import InvalidInput, RunConflict, ScheduleNotFound
from perdure.model.masking import MASK, Metadata
from perdure.model.redacting import redact_value
from perdure.model.schedules import ScheduleSpec
from perdure.model.times import SECOND, parse_duration, to_datetime
from perdure.model.timing import Timing, Window, make_timing
from perdure.server.access import Need
from perdure.server.routing import Call
from perdure.server.ui.formats import counted, iso
from perdure.server.ui.forms import fields_of, parse_time, read_input
from perdure.server.ui.pages import Done, Form, Pages, go_to, paged, read_form, render
from perdure.server.ui.registry import choose_workflow, versions_of

routes = Pages()
_PAGE = 20


class Preview(Struct):
    times: list[str]
    problem: str = ""


def _next_times(timing: Timing, after: int) -> list[int]:
    return list(islice(timing.between(after, 2**62), 5))


@routes.add("GET /ui/schedules", Need.READ)
async def schedules_page(call: Call, page: int = 1) -> Response:
    every = sorted(await call.client.list_schedules(), key=lambda each: each.schedule_id)
    values = paged(every, _PAGE, page)
    shown = [
        (each, await call.client.get_schedule_history(each.schedule_id, 12))
        for each in values["rows"]
    ]
    return await render(call, "schedules", schedules=shown, **values)


@routes.add("GET /ui/schedules/{schedule_id}", Need.READ)
async def schedule_page(call: Call, schedule_id: str) -> Response:
    stored = await call.client._schedule(schedule_id)
    return await render(
        call,
        "schedule",
        schedule=await call.client.get_schedule(schedule_id),
        ticks=await call.client.get_schedule_history(schedule_id, 50),
        coming=_next_times(stored.spec.timing, stored.state.next_at or call.link.store.now()),
    )


def _duration_text(micros: int) -> str:
    """Exact, so that saving a form changes only what was edited."""
    for unit, seconds in ("d", 86_400), ("h", 3600), ("m", 60), ("s", 1):
        if micros % (seconds * SECOND) == 0:
            return f"{micros // (seconds * SECOND)}{unit}"
    return f"{micros / SECOND:f}".rstrip("0") + "s"


def _as_form(spec: ScheduleSpec) -> dict[str, Any]:
    timing = spec.timing
    return {
        "timing": "cron" if timing.cron else "window" if timing.days else "interval",
        "cron": timing.description if timing.cron else "",
        "interval": _duration_text(timing.interval) if timing.interval else "",
        "days": ",".join(DAYS[day][:3].title() for day in timing.days),
        "start": f"{to_datetime(timing.start):%H:%M:%S}".removesuffix(":00") if timing.days else "",
        "end": f"{to_datetime(timing.end):%H:%M:%S}".removesuffix(":00") if timing.days else "",
        "timezone": timing.timezone,
        "overlap": spec.overlap,
        "catchup": spec.catchup,
        "max_instances": spec.max_instances,
        "pause_after_failures": spec.pause_after_failures or "",
        "cooldown": _duration_text(spec.cooldown) if spec.cooldown else "",
    }


def _shown_input(spec: ScheduleSpec) -> dict[str, Any]:
    metadata = Metadata(codec.load(spec.metadata.encode(), strict=False))
    data = codec.stored_to_json(redact_value(spec.input.encode(), metadata))
    return {name: MASK if name in spec.masked else value for name, value in data.items()}


async def _editable(call: Call, schedule_id: str) -> ScheduleSpec:
    if (spec := (await call.client._schedule(schedule_id)).spec).declared:
        raise RunConflict(f"the schedule {schedule_id!r} is declared in code; change it there")
    return spec


@routes.add("GET /ui/schedule-form", Need.ACT)
async def schedule_form(call: Call, workflow: str = "", edit: str = "") -> Response:
    spec = await _editable(call, edit) if edit else None
    name, kind = (spec.lane.name, spec.lane.kind) if spec else (workflow, "workflow")
    return await render(
        call,
        "schedule_form",
        edit=edit,
        given=_as_form(spec) if spec else {},
        data=_shown_input(spec) if spec else {},
        **await choose_workflow(call, name, kind),
    )


def _when(form: Form) -> dict[str, Any]:
    when: dict[str, Any] = dict.fromkeys(("cron", "interval", "window"))
    if form.get("timing") == "interval":
        when["interval"] = parse_duration(form.get("interval", ""))
    elif form.get("timing") == "window":
        given = {name: text for name in ("days", "start", "end") if (text := form.get(name))}
        when["window"] = Window(**given, interval=parse_duration(form.get("interval", "")))
    else:
        when["cron"] = form.get("cron", "")
    return when | {"timezone": form.get("timezone") or "UTC"}


@routes.add("POST /ui/schedule-preview", Need.READ)
async def preview_schedule(call: Call) -> Preview:
    form, now = await read_form(call), call.link.store.now()
    try:
        timing = make_timing(**_when(form), anchor=now)
    except InvalidInput as error:
        return Preview([], str(error))
    if form.get("edit") and timing.is_interval:
        old = (await call.client._schedule(form["edit"])).spec.timing
        timing = replace(timing, anchor=old.anchor) if old.is_interval else timing
    return Preview([iso(at) for at in _next_times(timing, now + 1)])


def _count(form: Form, name: str) -> int | None:
    text = form.get(name, "").strip()
    if text and not (text.isdecimal() and len(text) < 10):
        raise InvalidInput(f"{name} must be a whole number, not {text!r:.60}")
    return int(text) if text else None


def _unmasked(given: Any, shown: Any, stored: Any) -> Any:
    """What was left as it was shown keeps its stored value, which may be a secret."""
    if all(isinstance(each, dict) for each in (given, shown, stored)):
        return {k: _unmasked(v, shown.get(k), stored.get(k)) for k, v in given.items()}
    return stored if codec.dump_plain(given) == codec.dump_plain(shown) else given


@routes.add("POST /ui/schedule-form", Need.ACT)
async def save_schedule(call: Call) -> Done:
    form = await read_form(call)
    old = await _editable(call, form["edit"]) if form.get("edit") else None
    name, kind = (old.lane.name, old.lane.kind) if old else (form.get("workflow", ""), "workflow")
    info = (await versions_of(call, name, kind))[0]
    shown = _shown_input(old) if old else {}
    data = read_input(fields_of(info.input_schema), form, shown)
    instances, cooldown = _count(form, "max_instances"), form.get("cooldown", "")
    options: dict[str, Any] = _when(form) | {
        "schedule_id": old.id if old else form.get("schedule_id", "").strip() or None,
        "overlap": form.get("overlap", "skip"),
        "catchup": form.get("catchup", "latest"),
        "max_instances": 1 if instances is None else instances,
        "pause_after_failures": _count(form, "pause_after_failures"),
        "cooldown": parse_duration(cooldown) if cooldown else None,
    }
    if old:
        stored = codec.load(old.input.encode(), strict=False)
        data = _unmasked(data, shown, stored)
        options |= {"queue": old.lane.queue, "priority": old.lane.priority, "key": old.key}
        options["metadata"] = codec.load(old.metadata.encode(), strict=False)
        options["start_at"] = None if old.start_at is None else to_datetime(old.start_at)
    elif options["schedule_id"]:
        with suppress(ScheduleNotFound):
            taken = await call.client.get_schedule(options["schedule_id"])
            raise RunConflict(f"a schedule is named {taken.schedule_id!r} already")
    saved = await call.client.schedule_workflow(name, input_data=data, **options)
    return go_to(call, "schedules", saved)


@routes.add("POST /ui/schedules/{schedule_id}/backfill", Need.ACT)
async def backfill_from_page(call: Call, schedule_id: str) -> Done:
    form = await read_form(call)
    span = parse_time(form.get("start", "")), parse_time(form.get("end", ""))
    dry_run = "dry_run" in form
    ticks = await call.client.backfill_schedule(schedule_id, *span, dry_run=dry_run)
    return Done(f"{'This would start' if dry_run else 'Started'} {counted(len(ticks), 'run')}")


@routes.add("POST /ui/schedules/{schedule_id}", Need.ACT)
async def control_schedule(
    call: Call, schedule_id: str, action: Literal["pause", "resume", "trigger", "delete"]
) -> Done:
    if action == "trigger":
        return go_to(call, "runs", await call.client.trigger_schedule(schedule_id))
    if action == "delete":
        await call.client.delete_schedule(schedule_id)
        return go_to(call, "schedules")
    if action == "pause":
        await call.client.pause_schedule(schedule_id, f"paused by {call.key.name}")
        return Done("Paused")
    await call.client.resume_schedule(schedule_id)
    return Done("Resumed")
