"""Cron expressions and day names as people write them, in the form that cronsim reads."""

import re
from collections.abc import Iterable
from datetime import datetime

from perdure.model.errors import InvalidInput, did_you_mean

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
    "@minutely": "* * * * *",
}
DAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_FIELDS = ("second", "minute", "hour", "day of month", "month", "day of week")
_RANGES = ("0-59", "0-59", "0-23", "1-31", "1-12 or JAN-DEC", "0-7 or SUN-SAT")
_DAY_GROUPS = {
    **dict.fromkeys(["*", "all", "all days", "alldays", "daily", "every day", "everyday"], "0-6"),
    **dict.fromkeys(["weekdays", "weekday"], "1-5"),
    **dict.fromkeys(["weekends", "weekend"], "6,0"),
}
_LONGEST = 1000


def _number(word: str, names: tuple[str, ...]) -> int | None:
    """`tue`, `Tues` and `TUESDAY` are all Tuesday."""
    found = [n for n, name in enumerate(names) if len(word) >= 2 and name.startswith(word.lower())]
    return found[0] if len(found) == 1 else None


def _with_numbers(field: str, names: tuple[str, ...], first: int) -> str:
    def replace(word: re.Match[str]) -> str:
        number = _number(word[0], names)
        return word[0] if number is None else str(number + first)

    return re.sub(r"[A-Za-z]{2,}", replace, field)


def _unwrapped(field: str, low: int, count: int) -> str:
    """A range may run over the end of the week or year: FRI-MON, NOV-FEB."""

    def replace(span: re.Match[str]) -> str:
        start, end, step = int(span[1]), int(span[2]), int(span[3] or 1)
        if not (low <= end < start <= count and step):
            return span[0]
        return ",".join(str((n - low) % count + low) for n in range(start, end + count + 1, step))

    return re.sub(r"(\d{1,2})-(\d{1,2})(?:/(\d{1,2}))?(?![\d/])", replace, field)


def normalise_cron(expression: str) -> str:
    """Six fields, the first of them seconds."""
    from cronsim import CronSim, CronSimError

    if not isinstance(expression, str) or len(expression) > _LONGEST:
        raise InvalidInput(
            f"a cron expression is text such as '0 9 * * MON-FRI', not {expression!r:.60}"
        )
    text = expression.strip()
    if text.startswith("@") and text.lower() not in _MACROS:
        raise InvalidInput(f"cron has no {text!r}.{did_you_mean(text.lower(), _MACROS)}")
    given = re.sub(r"\s*,\s*", ",", _MACROS.get(text.lower(), text)).split()
    if len(given) not in (5, 6):
        raise InvalidInput(
            f"the cron expression {text!r} has {len(given)} fields; it needs five "
            "(minute, hour, day, month, weekday), or six with seconds first"
        )
    given = ["0"] * (6 - len(given)) + given
    fields = ["*" if field == "?" else field for field in given]
    fields[4] = _unwrapped(_with_numbers(fields[4], _MONTHS, 1), 1, 12)
    fields[5] = _unwrapped(_with_numbers(fields[5], DAYS, 0), 0, 7)
    for position, field in enumerate(fields):
        try:
            CronSim(" ".join(["*"] * position + [field] + ["*"] * (5 - position)), datetime.min)
        except (CronSimError, AssertionError, TypeError, ValueError):
            raise InvalidInput(
                f"the cron expression {text!r} has a wrong {_FIELDS[position]}, "
                f"{given[position]!r}; it takes {_RANGES[position]}"
            ) from None
    try:
        next(CronSim(" ".join(fields), datetime(2000, 1, 1)))
    except (CronSimError, StopIteration):
        raise InvalidInput(
            f"the cron expression {text!r} never fires: the month {given[4]} has no such day"
        ) from None
    return " ".join(fields)


def parse_days(days: str | Iterable[str]) -> tuple[int, ...]:
    """Days of the week, with Sunday as 0, from names in a list, a range or both."""
    if not isinstance(days, Iterable):
        raise InvalidInput(f"days must be names, such as Mon-Fri, not {days!r:.40}")
    text = days if isinstance(days, str) else ",".join(map(str, days))
    text = _DAY_GROUPS.get(" ".join(text.lower().split())) or text
    is_group = text in _DAY_GROUPS.values()
    chosen: set[int] = set()
    for part in filter(None, re.split(r"[\s,;]+", re.sub(r"\s*[-\u2013]\s*", "-", text))):
        ends = [int(word) if is_group else _day(word) for word in part.split("-", 1)]
        chosen.update(n % 7 for n in range(ends[0], ends[0] + (ends[-1] - ends[0]) % 7 + 1))
    if not chosen:
        raise InvalidInput("days is empty; name some, such as Mon-Fri, or leave it out")
    return tuple(sorted(chosen))


def _day(word: str) -> int:
    number = _number(word.rstrip("."), DAYS)
    if number is None:
        advice = did_you_mean(word.lower(), DAYS)
        raise InvalidInput(f"{word!r:.40} is not the name of a day.{advice}")
    return number
