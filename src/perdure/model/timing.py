"""When a schedule's ticks are.

Across a clock change, a fixed time of day fires once: at its first occurrence, or at the end of the
gap if the clock skips it. A cron with `*` in its minute or hour follows real time, and an interval
ignores zones.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import count

from msgspec import Struct

from perdure.model.cron import DAYS, normalise_cron, parse_days
from perdure.model.errors import InvalidInput, did_you_mean
from perdure.model.times import SECOND, Duration, describe_duration, to_datetime, to_seconds

_DAY = 86_400 * SECOND
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_SHORTEST_INTERVAL = 0.01
# Dates run from the year 1 to 9999, and a search must stay within them.
_START_OF_TIME = -62_135_000_000 * SECOND
_END_OF_TIME = 250_000_000_000 * SECOND


class Window(Struct, frozen=True):
    """Ticks on some days, every `interval` from `start` up to and including `end`.

    A window that ends before it starts runs across midnight, and belongs to the day that it starts.
    """

    days: str | Iterable[str] = "all"
    start: str | time = "00:00"
    end: str | time = "23:59"
    interval: Duration = 3600


class Timing(Struct, frozen=True, omit_defaults=True):
    """One of: a cron; an interval from `anchor`; a window, which is `days` with an interval."""

    description: str
    timezone: str = "UTC"
    cron: str | None = None
    interval: int = 0
    anchor: int = 0
    days: tuple[int, ...] = ()
    start: int = 0  # from midnight
    end: int = 0

    @property
    def is_interval(self) -> bool:
        return not (self.cron or self.days)

    def next_after(self, moment: int) -> int | None:
        if self.is_interval:
            tick = moment + self.interval - (moment - self.anchor) % self.interval
            return tick if tick < _END_OF_TIME else None
        if moment >= _END_OF_TIME:
            return None
        return _next_on_the_calendar(self, max(moment, _START_OF_TIME))

    def between(self, first: int, last: int) -> Iterator[int]:
        """Both ends are included."""
        tick = self.next_after(first - 1)
        while tick is not None and tick <= last:
            yield tick
            tick = self.next_after(tick)

    def latest(self, first: int, last: int, most: int) -> list[int]:
        """The last `most` ticks in the span, found without going through all of a long one."""
        reach = SECOND
        while True:
            ticks = list(self.between(max(first, last - reach), last))
            if len(ticks) >= most or last - reach <= first:
                return ticks[-most:]
            reach *= 2


def make_timing(
    cron: str | None,
    interval: Duration | None,
    window: Window | None,
    timezone: object,
    anchor: int,
) -> Timing:
    if [cron, interval, window].count(None) != 2:
        raise InvalidInput("a schedule needs exactly one of cron, interval and window")
    name = _zone_name(str(getattr(timezone, "key", timezone)).strip())
    if cron is not None:
        fields = normalise_cron(cron)
        return Timing(" ".join(cron.split()), name, fields)
    if window is not None and not isinstance(window, Window):
        raise InvalidInput(f"window must be a Window, not {window!r:.60}")
    given = interval if window is None else window.interval
    assert given is not None
    seconds = to_seconds("the interval", given, allow_zero=False)
    if seconds < _SHORTEST_INTERVAL:
        raise InvalidInput(f"the interval must be {_SHORTEST_INTERVAL}s or more, not {seconds:g}s")
    every, micros = f"every {describe_duration(seconds)}", round(seconds * SECOND)
    if window is None:
        return Timing(every, name, interval=micros, anchor=anchor)
    days, start, end = (
        parse_days(window.days),
        _clock("start", window.start),
        _clock("end", window.end),
    )
    on = "daily" if len(days) == 7 else ",".join(DAYS[day][:3].title() for day in days)
    span = "-".join(f"{_EPOCH + t * _MICROSECOND:%H:%M}" for t in (start, end))
    end += _DAY if end < start else 0
    return Timing(f"{on} {span} {every}", name, interval=micros, days=days, start=start, end=end)


def _clock(what: str, value: str | time) -> int:
    text = value.strftime("%H:%M:%S") if isinstance(value, time) else str(value).strip()
    parts = re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?", text)
    if not parts:
        raise InvalidInput(
            f"the window's {what} must be a time from 00:00 to 23:59, not {value!r:.40}"
        )
    return (int(parts[1]) * 3600 + int(parts[2]) * 60 + int(parts[3] or 0)) * SECOND


@lru_cache(maxsize=256)
def _zone_name(name: str) -> str:
    if name.upper() in ("UTC", "Z"):
        return "UTC"
    from zoneinfo import available_timezones

    # Not `localtime`, which differs between the machines that fire a schedule.
    known = {zone.lower(): zone for zone in available_timezones() - {"localtime"}}
    if (found := known.get(name.lower().replace(" ", "_"))) is None:
        cities = [zone for key, zone in known.items() if key.endswith(f"/{name.lower()}")]
        advice = f" Did you mean {cities[0]!r}?" if cities else did_you_mean(name, known.values())
        raise InvalidInput(f"{name!r:.60} is not a time zone, such as Europe/Berlin.{advice:.200}")
    return found


def zone_of(timing: Timing) -> tzinfo:
    from zoneinfo import ZoneInfo

    return ZoneInfo(timing.timezone)


# Below, a "wall" time is what the zone's clocks show, as microseconds as if that were UTC.


def _offset(zone: tzinfo, moment: int) -> int:
    return (to_datetime(moment).astimezone(zone).utcoffset() or timedelta()) // _MICROSECOND


def _next_change(zone: tzinfo, after: int, until: int) -> int | None:
    """The first moment in the span at which the zone's offset is another."""
    offset, low = _offset(zone, after), after
    while _offset(zone, high := min(low + _DAY, until)) == offset:
        if high == until:
            return None
        low = high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _offset(zone, middle) == offset else (low, middle)
    return high


def _next_wall(timing: Timing, wall: int) -> int | None:
    if timing.cron:
        from cronsim import CronSim

        found = next(CronSim(timing.cron, _EPOCH + wall * _MICROSECOND), None)
        return None if found is None else (found - _EPOCH) // _MICROSECOND
    for day in count(wall // _DAY - 1):
        opens = day * _DAY + timing.start
        tick = opens + max((wall - opens) // timing.interval + 1, 0) * timing.interval
        if (day + 4) % 7 in timing.days and tick <= day * _DAY + timing.end:
            return tick
    return None


@lru_cache(maxsize=1024)
def _next_on_the_calendar(timing: Timing, moment: int) -> int | None:
    zone = zone_of(timing)
    fields = (timing.cron or "0 0 0").split()
    is_fixed = not (fields[1].startswith("*") or fields[2].startswith("*"))
    wall = moment + _offset(zone, moment)
    if is_fixed and (change := _next_change(zone, moment - _DAY, moment)):
        wall = max(wall, change - 1 + _offset(zone, change - 1))  # those times have had their turn
    # From one change of offset to the next, wall time and real time move together.
    while (tick := _next_wall(timing, wall)) is not None:
        offset = _offset(zone, moment)
        change = _next_change(zone, moment, max(tick - offset, moment))
        if change is None:
            return tick - offset
        moment, shown = change, change + _offset(zone, change)
        if not is_fixed:
            wall = shown - 1
        elif tick < shown:
            return change
    return None
