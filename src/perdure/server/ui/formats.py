"""Values as the pages show them."""

import re
from collections.abc import Callable
from datetime import datetime
from itertools import takewhile
from typing import Any

import msgspec
from markupsafe import Markup

from perdure.model import codec
from perdure.model.classes import record_fields
from perdure.model.status import Status
from perdure.model.times import SECOND, to_datetime, to_micros

_LONGEST_TEXT = 100_000
_MOST_PARTS = 3000
_COMMAND_OR_TIME = re.compile(r"(`perdure [^`]*`|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00)")
_STATUS_NAMES = {Status.SUCCESS: "Succeeded", Status.FAILED_IGNORED: "Failed, ignored"}


def pretty(value: Any) -> str:
    """Made here and not in the browser, which would round large integers."""
    return msgspec.json.format(codec.dump_plain(value), indent=2).decode()


def excerpt(value: Any) -> str:
    """Like `pretty`, but without the end of a value that has more parts than anyone reads."""
    room = _MOST_PARTS

    def start_of(part: Any) -> Any:
        nonlocal room
        room -= 1
        cls: Any = type(part)
        if fields := record_fields(cls):
            part = {name: getattr(part, name, None) for name in fields}
        if not isinstance(part, dict | list | tuple):
            return part
        pairs = part.items() if isinstance(part, dict) else enumerate(part)
        kept = {key: start_of(item) for key, item in takewhile(lambda _: room > 0, pairs)}
        if len(kept) < len(part):
            kept["…"] = f"… {len(part) - len(kept):,} more"
        return kept if isinstance(part, dict) else list(kept.values())

    start = start_of(value)
    return pretty(value if room > 0 else start)


def cut(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def duration(micros: float) -> str:
    seconds = max(micros, 0) / SECOND
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 or not seconds else "<1 ms"
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 10 else 1}f}".rstrip("0").rstrip(".") + " s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    first = 0 if days else 1 if hours else 2
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def took(run: Any, now: int) -> str:
    if run.started_at is None:
        return ""
    end = to_micros(run.finished_at) if run.finished_at else now
    return duration(end - to_micros(run.started_at))


def iso(when: datetime | int) -> str:
    moment = to_datetime(when) if isinstance(when, int) else when
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def time(when: datetime | int, style: str = "full") -> Markup:
    """The script rewrites it in the reader's zone."""
    return Markup('<time datetime="{0}" data-style="{1}">{0}</time>').format(iso(when), style)


def status_name(status: Status) -> str:
    return _STATUS_NAMES.get(status, status.capitalize())


def tone(status: Status | None) -> str:
    """The CSS class that gives a status its colour."""
    return "idle" if status is None else status.name.lower()


def badge(status: Status) -> Markup:
    return Markup('<span class="badge {}">{}</span>').format(tone(status), status_name(status))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sentence(text: str) -> Markup:
    """One of Perdure's messages, with its commands as code and its times local."""

    def marked(part: str) -> Markup:
        if part.startswith("`"):
            return Markup("<code>{}</code>").format(part[1:-1])
        return Markup('<time datetime="{0}" data-style="full">{0}</time>').format(part)

    parts = _COMMAND_OR_TIME.split(text[:1].upper() + text[1:])
    return Markup().join(marked(part) if n % 2 else part for n, part in enumerate(parts))


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (
        pretty,
        excerpt,
        cut,
        duration,
        took,
        iso,
        time,
        status_name,
        tone,
        badge,
        counted,
        sentence,
    )
} | {"number": "{:,}".format}
