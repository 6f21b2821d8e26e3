"""Runs a verb's async work against the chosen database or server."""

import asyncio
import os
import shlex
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from perdure import Client, PerdureError
from perdure.cli.logs import configure_logging
from perdure.cli.options import location
from perdure.cli.output import note, printable
from perdure.store.url import MEMORY, DatabaseUrl, ServerUrl, locate, parse_url

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def with_client(work: Callable[[Client], Awaitable[T]], *, create: bool = False) -> T:
    """SIGINT and SIGTERM cancel the work. A missing SQLite file reads as empty unless `create`."""
    configure_logging()
    where = location()
    missing = None if create else _missing_file(locate(**where))
    absence = f"(There is no database at {missing} yet.)"
    if missing:
        where = {"database_url": f"sqlite:///{MEMORY}"}

    async def session() -> T:
        _cancel_on_signals()
        async with Client(**where) as client:
            return await work(client)

    previous = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        result = asyncio.run(session())
    except PerdureError as error:
        if missing:
            error.add_note(absence)
        raise
    except asyncio.CancelledError:
        raise click.Abort from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if missing:
        note(printable(absence))
    return result


def _missing_file(url: DatabaseUrl | ServerUrl) -> str | None:
    if isinstance(url, ServerUrl) or url.dialect != "sqlite":
        return None
    # Where the folder is missing too, opening it gives the better error.
    could_be_made = os.path.isdir(os.path.dirname(url.database))
    return url.database if could_be_made and not os.path.exists(url.database) else None


def _cancel_on_signals() -> None:
    loop, task, received = asyncio.get_running_loop(), asyncio.current_task(), 0
    assert task is not None

    def on_signal(number: int, _: object) -> None:
        nonlocal received
        received += 1
        if received > 1:  # a third one ends even a process whose loop is blocked
            signal.signal(number, signal.SIG_DFL)
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)

    for number in _SIGNALS:
        signal.signal(number, on_signal)


def command(*words: str) -> str:
    """A command to suggest, on the same database or server, without a password or a key."""
    url, server, key = location().values()
    if key is not None:
        words = "--api-key", "KEY", *words
    if server is not None:
        words = "--server", server, *words
    if url is not None:
        words = "--db", url if parse_url(url).dialect == "sqlite" else "URL", *words
    return f"`{shlex.join(['perdure', *words])}`"


def how_to_decide(run_id: str) -> str:
    return f"To decide: {command('approve', run_id, '--approve')}, or --reject."
