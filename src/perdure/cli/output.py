"""Writes to the terminal. Users' text passes through `printable` or JSON on its way."""

import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import datetime
from typing import Any, TextIO, TypeVar

import click
import msgspec

from perdure import Status

T = TypeVar("T")

# Control characters, and those that reorder or break a line.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    Status.SUCCESS: "green",
    Status.FAILED: "red",
    Status.SUSPENDED: "magenta",
    Status.RUNNING: "cyan",
    Status.WAITING: "yellow",
}


def printable(text: str, *, lines: bool = False) -> str:
    """`text` with what a terminal would act on spelled out. `lines` keeps its line breaks."""
    if lines:
        return "\n".join(map(printable, text.split("\n")))
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def _write(stream: TextIO, text: str) -> None:
    try:
        click.echo(text, stream, color=False if os.environ.get("NO_COLOR") else None)
    except OSError as error:
        # Otherwise the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def show(text: str) -> None:
    _write(sys.stdout, text)


def note(text: str) -> None:
    _write(sys.stderr, text)


def as_json_text(value: Any, indent: int | None = None) -> str:
    return json_for_terminal(
        json.dumps(msgspec.to_builtins(value), ensure_ascii=False, indent=indent)
    )


def json_for_terminal(text: str) -> str:
    return _UNSAFE.sub(lambda found: "\n" if found[0] == "\n" else json.dumps(found[0])[1:-1], text)


def show_json(value: Any) -> None:
    """Indented on a terminal, and otherwise one line. Users' values need `codec.to_json` first."""
    show(as_json_text(value, 2 if sys.stdout.isatty() else None))


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Sends what users' code and its subprocesses print to stderr, so stdout can be parsed."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def show_table(header: Sequence[str] | None, rows: Sequence[Sequence[object]]) -> None:
    """Plain columns, so that no id is ever cut or wrapped."""
    cells = [[_cell(value) for value in row] for row in rows]
    if header:
        cells.insert(0, [click.style(title, bold=True) for title in header])
    sizes = [[_width(cell) for cell in row] for row in cells]
    widths = [max(column) for column in zip(*sizes, strict=True)]
    lines = (
        "  ".join(c + " " * (w - s) for c, s, w in zip(row, size, widths, strict=True)).rstrip()
        for row, size in zip(cells, sizes, strict=True)
    )
    show("\n".join(lines))


def show_list(
    items: Sequence[T], as_json: bool, columns: Callable[[T], dict[str, object]], if_empty: str
) -> None:
    if as_json:
        show_json(items)
    elif items:
        show_table(list(columns(items[0])), [list(columns(item).values()) for item in items])
    else:
        note(if_empty)


def _cell(value: object) -> str:
    if isinstance(value, Status):
        return click.style(value.value, fg=_COLOURS.get(value))
    if isinstance(value, datetime):
        return local_time(value)
    return "" if value is None else printable(str(value))


def _width(cell: str) -> int:
    text = click.unstyle(cell)
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text
    )


def local_time(when: datetime) -> str:
    return when.astimezone().isoformat(" ", "seconds")


def took(start: datetime | None, end: datetime | None) -> str | None:
    if start is None or end is None:
        return None
    seconds = (end - start).total_seconds()
    return f"{seconds:.2f}s" if seconds < 60 else str(end - start).partition(".")[0]


def shorten(text: str | None, most: int = 100) -> str | None:
    return text if text is None or len(text) <= most else f"{text[: most - 3]}..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def versioned(name: str, version: str | None) -> str:
    return f"{name} (version {version})" if version else name
