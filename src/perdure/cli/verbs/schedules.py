"""Verbs for schedules."""

from datetime import UTC, datetime, tzinfo
from itertools import islice
from typing import Any
from zoneinfo import ZoneInfo

import click

from perdure import (
    Backfilled,
    Client,
    InvalidInput,
    ScheduleInfo,
    TickInfo,
    UnknownWorkflow,
    Window,
)
from perdure.cli.importing import import_sources
from perdure.cli.options import (
    duration_option,
    import_option,
    input_option,
    json_option,
    location_options,
    metadata_option,
    verb,
)
from perdure.cli.output import (
    as_json_text,
    printable,
    shorten,
    show,
    show_json,
    show_list,
    show_table,
)
from perdure.cli.session import with_client
from perdure.cli.verbs.start import IF_UNKNOWN
from perdure.model import codec
from perdure.model.limits import MAX_PAGE
from perdure.model.times import (
    FOREVER_SECONDS,
    SECOND,
    to_datetime,
    to_micros,
)
from perdure.model.timing import make_timing, zone_of

_id_argument = click.argument("schedule_id", metavar="ID")
_timezone_option = click.option(
    "--timezone", default="UTC", metavar="ZONE", help="Such as Europe/Berlin. Default: UTC."
)


@verb()
@click.argument("name")
@click.argument("cron", required=False)
@duration_option("--interval", help="Instead of CRON. In a window, 1h by default.")
@click.option("--days", metavar="DAYS", help="A window's days, as in Mon-Fri or sat,sun.")
@click.option("--start", metavar="HH:MM", help="A window's first tick of the day.")
@click.option("--end", metavar="HH:MM", help="A window's end, inclusive.")
@_timezone_option
@click.option("--id", "schedule_id", metavar="ID", help="The same id again updates the schedule.")
@input_option
@metadata_option
@click.option("--max-instances", type=int, metavar="N", help="Runs at once. Default: 1.")
@click.option(
    "--overlap",
    metavar="skip|queue|cancel",
    help="What a tick does when --max-instances runs are going. Default: skip.",
)
@click.option(
    "--catchup", metavar="none|latest|all", help="Which missed ticks to run. Default: latest."
)
@click.option(
    "--pause-after-failures", type=int, metavar="N", help="Pause after N failed runs in a row."
)
@duration_option("--cooldown", help="After such a pause, try again this much later.")
@click.option("--queue", metavar="NAME", help="Instead of the workflow's own queue.")
@click.option("--priority", type=int, help="From -1000 to 1000; higher goes first.")
@click.option("--key", metavar="KEY", help="The key of its runs, such as a tenant.")
@click.option("--allow-unknown", is_flag=True, help="Accept a name that no worker has registered.")
@import_option
def schedule(name: str, imports: tuple[str, ...], **options: Any) -> None:
    """Start NAME by a cron expression, an interval or a window, and print the schedule's id."""
    given = {option: value for option, value in options.items() if value is not None}
    if given.keys() & {"days", "start", "end"}:
        parts = given.keys() & {"days", "start", "end", "interval"}
        given["window"] = Window(**{part: given.pop(part) for part in parts})
    import_sources(imports)
    create = bool(imports or given["allow_unknown"])
    try:
        show(printable(with_client(lambda c: c.schedule_workflow(name, **given), create=create)))
    except UnknownWorkflow as error:
        raise InvalidInput(f"{error} {IF_UNKNOWN}") from None


@verb("list")
@json_option
def list_schedules(as_json: bool) -> None:
    """List the schedules."""
    found = [_plain(info) for info in with_client(Client.list_schedules)]
    show_list(found, as_json, _columns, "No schedules.")


@verb("show")
@_id_argument
@click.option("--limit", type=int, default=20, show_default=True, help="The most ticks to list.")
@json_option
def show_schedule(schedule_id: str, limit: int, as_json: bool) -> None:
    """Show a schedule and its latest ticks, skipped ones too."""

    async def work(client: Client) -> tuple[ScheduleInfo, list[TickInfo]]:
        info = _plain(await client.get_schedule(schedule_id))
        return info, await client.get_schedule_history(schedule_id, limit)

    info, history = with_client(work)
    if as_json:
        show_json(
            {name: getattr(info, name) for name in info.__struct_fields__} | {"history": history}
        )
        return
    facts = {title.title(): value for title, value in _columns(info).items()} | {
        "Detail": info.pause_reason or info.problem,
        "Resumes": info.resumes_at,
        "Input": shorten(as_json_text(info.input_data), 500),
        "Queue": info.queue,
        "Overlap": f"{info.overlap}, beyond {info.max_instances} at once",
        "Catch-up": info.catchup,
        "Failures in a row": info.consecutive_failures,
        "Skipped ticks": info.skipped_ticks,
    }
    show_table(None, [fact for fact in facts.items() if fact[1]])
    show("")
    show_list(history, False, _tick_columns, "No ticks yet.")


def _plain(info: ScheduleInfo) -> ScheduleInfo:
    info.input_data = codec.to_json(info.input_data)
    return info


def _columns(info: ScheduleInfo) -> dict[str, object]:
    return {
        "SCHEDULE": info.schedule_id,
        "WORKFLOW": info.workflow_name,
        "WHEN": info.description,
        "ZONE": info.timezone,
        "STATE": "paused" if info.paused else "blocked" if info.problem else "active",
        "NEXT": info.next_run_at,
        "DETAIL": shorten(info.pause_reason or info.problem),
    }


def _tick_columns(tick: TickInfo) -> dict[str, object]:
    return {
        "TICK": tick.scheduled_for,
        "STATUS": tick.status,
        "RUN": tick.run_id,
        "DETAIL": shorten(tick.reason, 200),
    }


@verb()
@_id_argument
@click.option("--reason", default="", metavar="TEXT", help="Shown beside the schedule.")
def pause(schedule_id: str, reason: str) -> None:
    """Make no more runs until it is resumed."""
    with_client(lambda client: client.pause_schedule(schedule_id, reason))
    show(printable(f"Schedule {schedule_id} is paused."))


@verb()
@_id_argument
def resume(schedule_id: str) -> None:
    """Go on from the next tick."""
    with_client(lambda client: client.resume_schedule(schedule_id))
    show(printable(f"Schedule {schedule_id} is resumed."))


@verb()
@_id_argument
def trigger(schedule_id: str) -> None:
    """Start one run now, and print its id."""
    show(printable(with_client(lambda client: client.trigger_schedule(schedule_id))))


@verb()
@_id_argument
def delete(schedule_id: str) -> None:
    """Delete a schedule. Its runs stay."""
    with_client(lambda client: client.delete_schedule(schedule_id))
    show(printable(f"Schedule {schedule_id} is deleted."))


@verb()
@_id_argument
@click.argument("start")
@click.argument("end", required=False)
@click.option("--dry-run", is_flag=True, help="Only list what would be run.")
@json_option
def backfill(schedule_id: str, start: str, end: str | None, dry_run: bool, as_json: bool) -> None:
    """Run the past ticks that have no run or a failed one.

    START and END are ISO 8601 and inclusive, in the schedule's zone unless they have an offset.
    A date alone stands for that whole day, and END defaults to now.
    """

    async def work(client: Client) -> list[Backfilled]:
        zone = ZoneInfo((await client.get_schedule(schedule_id)).timezone)
        first, last = _time("START", start, zone), _time("END", end, zone, is_end=True)
        return await client.backfill_schedule(schedule_id, first, last, dry_run=dry_run)

    def columns(tick: Backfilled) -> dict[str, object]:
        action = f"would {tick.action}" if dry_run else tick.action
        return {"TICK": tick.scheduled_for, "RUN": tick.run_id, "ACTION": action}

    show_list(with_client(work), as_json, columns, "No tick in that span is missing or failed.")


def _time(what: str, text: str | None, zone: tzinfo, *, is_end: bool = False) -> datetime:
    if text is None:
        return datetime.now(UTC)
    text = text.strip()
    try:
        when = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(
            f"{what} must be a time such as 2027-03-14 or 2027-03-14T09:00Z, not {text!r:.60}"
        ) from None
    if is_end and len(text) <= len("2027-03-14"):
        when = datetime.combine(when, datetime.max.time()).replace(fold=1)
    return when if when.tzinfo else when.replace(tzinfo=zone)


@verb()
@click.argument("cron")
@_timezone_option
@click.option("--after", metavar="TIME", help="ISO 8601. Default: now.")
@click.option("--count", type=click.IntRange(1, MAX_PAGE), default=5, help="How many. Default: 5.")
@json_option
def preview(cron: str, timezone: str, after: str | None, count: int, as_json: bool) -> None:
    """Print the next times of a cron expression. Needs no database."""
    timing = make_timing(cron, None, None, timezone, 0)
    zone = zone_of(timing)
    first = to_micros(_time("--after", after, zone)) + 1
    ticks = islice(timing.between(first, first + 10 * FOREVER_SECONDS * SECOND), count)
    times = [to_datetime(tick).astimezone(zone).isoformat() for tick in ticks]
    if as_json:
        show_json(times)
    else:
        show("\n".join(times))


@click.group(
    commands=[list_schedules, show_schedule, pause, resume, trigger, delete, backfill, preview],
    invoke_without_command=True,
)
@location_options
@json_option
def schedules(as_json: bool) -> None:
    """List schedules, or act on one."""
    context = click.get_current_context()
    if context.invoked_subcommand is None:
        context.invoke(list_schedules, as_json=as_json)
    else:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json}}
