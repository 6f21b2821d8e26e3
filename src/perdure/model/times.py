"""Inside Perdure a time is whole microseconds since the Unix epoch, and so is a duration."""

import re
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from perdure.model.errors import InvalidInput

Duration: TypeAlias = float | timedelta

SECOND = 1_000_000
FOREVER_SECONDS = 1000 * 365 * 86_400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|[dhms])\s*"


def to_seconds(what: str, duration: Duration, *, allow_zero: bool = True) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, int | float) and (seconds > 0 or (allow_zero and seconds == 0)):
        return float(min(seconds, FOREVER_SECONDS))
    least = "zero or more" if allow_zero else "more than zero"
    raise InvalidInput(f"{what} must be seconds or a timedelta, {least}, not {duration!r:.60}")


def to_timeout(timeout: Duration | None) -> float | None:
    return None if timeout is None else to_seconds("timeout", timeout, allow_zero=False)


def parse_duration(text: str) -> float:
    """Seconds from what people type: `90`, `90s`, `5m`, `1h30m`, `3d`."""
    cleaned = text.strip().lower()
    for spelling in (cleaned, cleaned + "s"):
        if re.fullmatch(f"(?:{_PART})+", spelling):
            return sum(float(n) * _UNITS[unit] for n, unit in re.findall(_PART, spelling))
    raise InvalidInput(f"{text!r:.60} is not a duration; write one such as 90s, 5m, 2h or 3d")


def describe_duration(seconds: float) -> str:
    unit = next((u for u in "dhm" if seconds >= _UNITS[u] and seconds % _UNITS[u] == 0), "s")
    return f"{seconds / _UNITS[unit]:g}{unit}"


def to_datetime(micros: int) -> datetime:
    return _EPOCH + micros * _MICROSECOND


def describe_time(micros: int) -> str:
    return to_datetime(micros).isoformat(timespec="seconds")


def to_micros(when: datetime) -> int:
    if not isinstance(when, datetime) or when.utcoffset() is None:
        raise InvalidInput(f"a time must be a datetime with a time zone, not {when!r:.60}")
    return (when - _EPOCH) // _MICROSECOND
