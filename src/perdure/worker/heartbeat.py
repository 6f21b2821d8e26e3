"""Renews a worker's lease from its own thread, so that a blocked event loop does not lose it."""

import asyncio
import logging
import threading
import time
from contextlib import suppress

from perdure.store.interface import WorkerStore

log = logging.getLogger("perdure")

_RETRY_SECONDS = 0.2


class Heartbeat:
    def __init__(self, store: WorkerStore, worker_id: str, lease: float, since: float) -> None:
        """`since` is a time, on the monotonic clock, from before the worker registered."""
        # Set when the store has given this worker up for dead.
        self.lost = False
        self._store = store
        self._worker_id = worker_id
        self._lease = lease
        self._renewed_at = time.monotonic()
        self._held_until = since + lease
        self._steady_from = 0.0
        self._loop = asyncio.SelectorEventLoop()
        self._task = self._loop.create_task(self._beat())
        self._thread = threading.Thread(target=self._run, name="perdure-heartbeat", daemon=True)
        self._thread.start()

    @property
    def steady(self) -> bool:
        """False just after an outage or a freeze, when other workers' leases look lapsed too."""
        return self._steady_from <= time.monotonic() < self._renewed_at + self._lease / 2

    def holds(self) -> bool:
        """Whether it is certain that no other worker has taken this one's runs."""
        return time.monotonic() < self._held_until

    def stop(self) -> None:
        with suppress(RuntimeError):  # it has ended by itself
            self._loop.call_soon_threadsafe(self._task.cancel)

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)
        self._loop.close()

    async def _beat(self) -> None:
        store, failing = None, False
        try:
            while not self.lost:
                await asyncio.sleep(min(self._lease / 5, _RETRY_SECONDS if failing else 3))
                asked_at = time.monotonic()
                try:
                    async with asyncio.timeout(max(self._lease / 3, 1)):
                        store = store or await self._store.for_heartbeat()
                        self.lost = not await store.heartbeat(self._worker_id)
                except Exception as error:
                    if not failing:
                        log.warning("worker %s cannot renew its lease: %r", self._worker_id, error)
                    failing = True
                else:
                    now = time.monotonic()
                    if now > self._renewed_at + self._lease / 2:
                        self._steady_from = now + 3 * _RETRY_SECONDS
                    self._renewed_at, failing = now, False
                    self._held_until = 0.0 if self.lost else asked_at + self._lease
        finally:
            if store is not None:
                await asyncio.shield(store.close())
