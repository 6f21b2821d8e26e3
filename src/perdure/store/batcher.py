"""Group commit: all writes of a process share one transaction and one sync."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import TypeAlias

from msgspec.structs import replace

from perdure.model.errors import StoreError, StoreUnavailable
from perdure.model.writes import Send, Verdict, Write
from perdure.store.interface import BaseStore

log = logging.getLogger("perdure")

MAX_WRITES = 256
_FEWEST_TO_SPLIT = 32
MAX_BYTES = 4 * 1024 * 1024

Done: TypeAlias = Callable[[Verdict | Exception], None]


class Batcher:
    """Flushes as soon as the last flush is over, so batches grow with the load and need no timer.

    Each run and each caller has at most one write waiting, which is the backpressure.
    """

    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[Write, Done]] = deque()
        self._flusher: asyncio.Task[None] | None = None
        # Told how many writes each commit had, and its seconds.
        self.watchers: list[Callable[[int, float], None]] = []

    @property
    def is_idle(self) -> bool:
        return self._flusher is None

    def submit(self, write: Write, done: Done) -> None:
        self._waiting.append((write, done))
        if self._flusher is None:
            self._flusher = self._loop.create_task(self._flush_all(), context=Context())

    async def write(self, write: Write) -> Verdict:
        future: asyncio.Future[Verdict] = self._loop.create_future()
        self.submit(write, lambda result: settle(future, result))
        return await future

    async def close(self, patience: float) -> None:
        """Let waiting writes finish, unless the database keeps them past `patience`."""
        if flusher := self._flusher:
            await asyncio.wait([flusher], timeout=patience)
            flusher.cancel()
            await asyncio.wait([flusher])

    async def _flush_all(self) -> None:
        batch: list[tuple[Write, Done]] = []
        # A crowd goes in two halves, so that one half's code runs while the other is written.
        most = min(max(len(self._waiting) // 2, _FEWEST_TO_SPLIT), MAX_WRITES)
        try:
            while self._waiting:
                batch, most = self._take(most), MAX_WRITES
                await self._flush(batch)
        except asyncio.CancelledError:
            self._waiting.extendleft(reversed(batch))
            while self._waiting:  # an answer may submit another write
                _, done = self._waiting.popleft()
                done(StoreError("the connection was closed before the database answered"))
            raise
        finally:
            self._flusher = None

    def _take(self, most: int) -> list[tuple[Write, Done]]:
        waiting, size = self._waiting, 0
        if len(waiting) == 1:
            return [waiting.pop()]
        batch = [waiting.popleft() for _ in range(min(most, len(waiting)))]
        for count, (write, _) in enumerate(batch, 1):
            size += len(getattr(write, "body", b""))
            if size >= MAX_BYTES:
                waiting.extendleft(reversed(batch[count:]))
                return batch[:count]
        return batch

    async def _flush(self, batch: list[tuple[Write, Done]]) -> None:
        results: list[Verdict] | list[Exception]
        began = time.monotonic() if self.watchers else None
        try:
            results = await self._store.commit([write for write, _ in batch])
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, StoreUnavailable):
                # One bad write must not fail its neighbours.
                batch = [(_as_repeat(write), done) for write, done in batch]
                await self._flush(batch[: len(batch) // 2])
                await self._flush(batch[len(batch) // 2 :])
                return
            results = [error] * len(batch)
        else:
            if began is not None:
                for watcher in self.watchers:
                    watcher(len(batch), time.monotonic() - began)
        for (write, done), result in zip(batch, results, strict=True):
            try:
                done(result)  # type: ignore[arg-type]
            except Exception:
                log.exception("run %s: its commit could not be acted on", write.run_id)


def _as_repeat(write: Write) -> Write:
    """Its first try may have been stored. A decision needs no mark, since its gate is then gone."""
    return replace(write, fresh=False) if type(write) is Send and write.gate is None else write


def settle(future: asyncio.Future[Verdict], result: Verdict | Exception) -> None:
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)
