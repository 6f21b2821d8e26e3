"""Schedules as they are stored."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, TypeAlias, TypedDict

from msgspec import Struct

from perdure.model import codec
from perdure.model.errors import InvalidInput, did_you_mean
from perdure.model.inputs import as_object
from perdure.model.lanes import KEYED, Lane
from perdure.model.limits import check_name, check_priority
from perdure.model.times import SECOND, Duration, to_datetime, to_micros, to_seconds
from perdure.model.timing import Timing, Window, make_timing

Overlap: TypeAlias = Literal["skip", "queue", "cancel"]
Catchup: TypeAlias = Literal["none", "latest", "all"]
_LONGEST_ID = 160  # leaves room for the time in the ids of its runs


class ScheduleOptions(TypedDict, total=False):
    """What `@schedule` and `schedule_workflow` both take."""

    interval: Duration | None
    window: Window | None
    timezone: str
    schedule_id: str | None
    # An interval's first tick; by default, one interval from now.
    start_at: datetime | None
    max_instances: int
    overlap: Overlap
    catchup: Catchup | None
    pause_after_failures: int | None
    cooldown: Duration | None
    queue: str | None
    priority: int
    key: str | None
    metadata: Mapping[str, Any] | None


class ScheduleSpec(Struct, kw_only=True):
    id: str
    lane: Lane
    origin: str
    input: str
    metadata: str
    key: str | None
    timing: Timing
    start_at: int | None
    max_instances: int
    overlap: Overlap
    catchup: Catchup
    pause_after_failures: int | None
    cooldown: int | None
    # From `@schedule`: it fires only while some live worker's code has it.
    declared: bool = False
    masked: tuple[str, ...] = ()
    searchable: dict[str, str] | None = None


class ScheduleState(Struct, omit_defaults=True):
    next_at: int | None = None
    last_at: int | None = None
    active: list[str] = []
    has_queue: bool = False
    failures: int = 0
    skipped: int = 0
    paused: str | None = None  # the reason
    tripped: bool = False
    retry_at: int | None = None
    undeclared: bool = False


class StoredSchedule(Struct):
    spec: ScheduleSpec
    state: ScheduleState
    suspended: list[str] = []


class Skip(Struct):
    """Ticks that made no run. One row stands for all but the latest of a long gap."""

    at: int
    until: int
    reason: str


class Backfilled(Struct):
    scheduled_for: datetime
    run_id: str
    action: Literal["start", "resume"]


def tick_run_id(schedule_id: str, at: int) -> str:
    """From the schedule and the instant alone, so that one tick can make only one run."""
    return f"{schedule_id}@{to_datetime(at).isoformat()[:-6]}Z"


def tick_of(schedule_id: str, run_id: str) -> int | None:
    """The instant in a run's id. A run that was triggered by hand has none."""
    try:
        return to_micros(datetime.fromisoformat(run_id.removeprefix(f"{schedule_id}@")))
    except ValueError:
        return None


def make_spec(
    lane: Lane, origin: str, data: Any, cron: str | None, options: ScheduleOptions
) -> ScheduleSpec:
    """`data` is checked already. Without a `schedule_id`, the id follows from all the rest."""
    for name in options.keys() - ScheduleOptions.__annotations__.keys():
        advice = did_you_mean(name, ScheduleOptions.__annotations__)
        raise InvalidInput(f"a schedule has no option {name!r}.{advice}")
    get: Any = options.get
    start_at, cooldown, key = get("start_at"), get("cooldown"), get("key")
    first = None if start_at is None else to_micros(start_at)
    if cooldown is not None and get("pause_after_failures") is None:
        raise InvalidInput("cooldown needs pause_after_failures")
    queue, priority = (
        check_name("a queue", get("queue") or lane.queue),
        check_priority(get("priority", 0)),
    )
    spec = ScheduleSpec(
        id="",
        lane=Lane(lane.kind, lane.name, lane.version, queue, priority, 0 if key is None else KEYED),
        origin=origin,
        input=codec.dump(data).decode(),
        metadata=codec.dump(as_object("metadata", get("metadata"))).decode(),
        key=None if key is None else check_name("a key", key),
        timing=make_timing(
            cron, get("interval"), get("window"), get("timezone", "UTC"), first or 0
        ),
        start_at=first,
        max_instances=_count("max_instances", get("max_instances", 1)) or 1,
        overlap=_choice("overlap", get("overlap", "skip"), ("skip", "queue", "cancel")),
        catchup=_choice("catchup", get("catchup", "latest"), ("none", "latest", "all")),
        pause_after_failures=_count("pause_after_failures", get("pause_after_failures")),
        cooldown=None if cooldown is None else round(to_seconds("cooldown", cooldown) * SECOND),
    )
    given = get("schedule_id")
    spec.id = _derived_id(spec, data) if given is None else check_name("a schedule's id", given)
    if len(spec.id) > _LONGEST_ID:
        raise InvalidInput(f"a schedule's id can have {_LONGEST_ID} characters at most")
    return spec


def _derived_id(spec: ScheduleSpec, data: Any) -> str:
    """Not from the version or the metadata, which change while the schedule stays the same."""
    timing, lane = spec.timing, spec.lane
    definition = [
        *(codec.to_json(data, reveal=True), timing.cron, timing.timezone),
        *(timing.interval, list(timing.days), timing.start, timing.end),
        *(lane.queue, lane.priority, spec.key, spec.start_at, spec.max_instances, spec.overlap),
        *(spec.catchup, spec.pause_after_failures, spec.cooldown),
    ]
    return f"{lane.name:.140}-{codec.digest(codec.canonical(definition, untagged=True)):.10}"


def _count(what: str, value: int | None) -> int | None:
    if value is None and what != "max_instances":
        return None
    if type(value) is not int or not 1 <= value <= 10_000:
        raise InvalidInput(f"{what} must be from 1 to 10,000, not {value!r:.60}")
    return value


def _choice(what: str, value: object, choices: tuple[str, ...]) -> Any:
    if (chosen := str(value).strip().lower()) not in choices:
        raise InvalidInput(f"{what} must be one of {', '.join(choices)}, not {value!r:.60}")
    return chosen
