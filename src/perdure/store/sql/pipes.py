"""Hints between the processes that share an SQLite file: each listener has a named pipe."""

import asyncio
import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from perdure.model.records import News
from perdure.store.sql.dialect import Hints

_SUFFIX = ".pipe"
_BYTES: dict[News, bytes] = {"work": b"w", "stop": b"s"}
# A listener that has just come polls often anyway.
_LIST_SECONDS = 0.05


class Pipes(Hints):
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._loop = asyncio.get_running_loop()
        self._own = os.path.join(folder, os.urandom(8).hex() + _SUFFIX)
        self._ends: list[int] = []
        self._others: list[str] = []
        self._list_at = self._send_at = 0.0
        self._unsent = b""
        self._timer: asyncio.TimerHandle | None = None

    def listen(self, tell: Callable[[News], None]) -> None:
        if self._ends:
            return
        with suppress(OSError):  # a file system without pipes
            # Named only once it is open, since senders remove a pipe that nobody reads.
            os.mkfifo(unnamed := f"{self._own}.new", 0o666)
            # With a writer of its own, it never reads as ended.
            for mode in os.O_RDONLY, os.O_WRONLY:
                self._ends.append(os.open(unnamed, mode | os.O_NONBLOCK))
            os.rename(unnamed, self._own)
            self._loop.add_reader(self._ends[0], self._hear, tell)

    def _hear(self, tell: Callable[[News], None]) -> None:
        with suppress(BlockingIOError):
            heard = os.read(self._ends[0], 65_536)
            for news, byte in _BYTES.items():
                if byte in heard:
                    tell(news)

    def send(self, news: News) -> None:
        if (now := time.monotonic()) >= self._list_at:
            self._list_at = now + _LIST_SECONDS
            with suppress(OSError):
                paths = (os.path.join(self._folder, name) for name in os.listdir(self._folder))
                self._others = [p for p in paths if p.endswith(_SUFFIX) and p != self._own]
        if not self._others or _BYTES[news] in self._unsent:
            return
        self._unsent += _BYTES[news]
        if self._timer is None:
            self._timer = self._loop.call_later(self._send_at - now, self._flush, context=Context())

    def _flush(self) -> None:
        unsent, self._unsent, self._timer = self._unsent, b"", None
        self._send_at = time.monotonic() + self.GAP_SECONDS
        for path in self._others:
            with suppress(OSError):  # it is gone, or full
                _write(path, unsent)

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._flush()
        ends, self._ends = self._ends, []
        for end in ends:
            self._loop.remove_reader(end)
            os.close(end)
        with suppress(OSError):
            os.remove(self._own)


def _write(path: str, data: bytes) -> None:
    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno == errno.ENXIO:  # its listener has died
            os.remove(path)
        raise
    try:
        os.write(pipe, data)
    finally:
        os.close(pipe)
