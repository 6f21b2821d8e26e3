"""Waits for runs to stop: told at once by a worker in this process, and otherwise by one poll."""

import asyncio
import logging
import warnings
from collections.abc import Iterable, Sequence
from contextvars import Context
from itertools import islice
from typing import TypeAlias

from perdure.model.errors import (
    NoWorkerWarning,
    PerdureError,
    RunNotFound,
    StoreUnavailable,
    did_you_mean,
)
from perdure.model.journal import Entry, last_entry
from perdure.model.lanes import Lane
from perdure.model.records import Peer, RunRecord, Stop
from perdure.model.status import Status
from perdure.store.interface import ClientStore
from perdure.store.link import Link, Pace

log = logging.getLogger("perdure")

_POLL_SECONDS = 0.1
_NOTICE_SECONDS = 2.0
_MOST_PER_POLL = 500

Waiter: TypeAlias = asyncio.Future[tuple[Lane, Entry]]


def unserved(run: RunRecord, peers: Iterable[Peer]) -> str | None:
    """Why no worker will take the run, if none will."""
    alive, lane = [peer for peer in peers if peer.alive], run.lane
    if any(peer.serves(run.root, lane) for peer in alive):
        return None
    what = f"the {lane.kind} {lane.name!r}"
    what += f" in version {lane.version!r}" if lane.version else ""
    declared = filter(None, (peer.offer.activities.get(lane.name) for peer in alive))
    queue = lane.queue or next(declared, None)
    what += f" on the queue {queue!r}" if queue else ""
    served = {name for peer in alive for name in peer.offer.activities if lane.kind == "activity"}
    typo = "" if lane.name in served else did_you_mean(lane.name, served)
    return (
        f"no live worker serves {what}{'' if alive else ' (no worker is running)'}; "
        f"start one with `perdure worker --import-workflows MODULE`{typo and f'.{typo}'}"
    )


async def hold_ups(store: ClientStore, run_ids: Sequence[str]) -> dict[str, str]:
    """Why each of these runs will not move on by itself, for those that will not."""
    found, reasons = await store.held_up(run_ids), {}
    peers = await store.peers() if found else []
    for run_id, run in found:
        if run.status is not Status.SUSPENDED:
            if reason := unserved(run, peers):
                reasons[run_id] = reason
        elif run.run_id != run_id:
            reasons[run_id] = f"{run.lane.name} is suspended in run {run.run_id}: {run.detail}"
    return reasons


def read_stop(stop: Stop) -> tuple[Lane, Entry]:
    try:
        return stop.lane, last_entry(stop.tail)
    except (ValueError, IndexError) as error:
        raise PerdureError(f"the journal of run {stop.run_id!r} cannot be read: {error}") from None


class Waiters:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[str, list[Waiter]] = {}
        self._unchecked: set[str] = set()
        self._noticed: set[str] = set()
        self._pace = Pace(_POLL_SECONDS)
        self._polling: asyncio.Task[None] | None = None
        link.listeners.append(self._let_go)
        link.stop_watchers.append(self._pace.wake)

    async def close(self) -> None:
        self._link.listeners.remove(self._let_go)
        self._link.stop_watchers.remove(self._pace.wake)
        self._fail(list(self._waiters), PerdureError("the client was closed"))
        if polling := self._polling:
            polling.cancel()
            await asyncio.wait([polling])

    async def wait(self, run_id: str) -> tuple[Lane, Entry]:
        """The run's last entry, once it has finished or is suspended."""
        waiter: Waiter = self._loop.create_future()
        waiters = self._waiters.setdefault(run_id, [])
        waiters.append(waiter)
        if not self._is_local(run_id):
            self._unchecked.add(run_id)
            self._pace.news()
            self._pace.wake()
        if self._polling is None:
            self._polling = self._loop.create_task(self._poll_all(), context=Context())
        try:
            return await waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[run_id]

    def _is_local(self, run_id: str) -> bool:
        for worker in self._link.workers:  # noqa: SIM110  (any() costs thrice as much)
            if worker.holds(run_id):
                return True
        return False

    def _let_go(self, run_id: str, lane: Lane, last: Entry | None) -> None:
        for waiter in self._waiters.get(run_id, ()):
            if last is None:
                self._pace.news()
            elif not waiter.done():
                waiter.set_result((lane, last))

    def _fail(self, run_ids: Iterable[str], error: Exception) -> None:
        for run_id in run_ids:
            for waiter in self._waiters.get(run_id, ()):
                if not waiter.done():
                    waiter.set_exception(error)

    async def _poll_all(self) -> None:
        self._link.listen()
        everything_at, notice_at = 0.0, self._loop.time() + _NOTICE_SECONDS
        try:
            while True:
                await self._pace.sleep()
                if not self._waiters:
                    return
                began = self._loop.time()
                everything = began >= everything_at
                wanted = list(self._waiters if everything else self._unchecked)
                self._unchecked = set()
                wanted = [key for key in wanted if not self._is_local(key)]
                for start in range(0, len(wanted), _MOST_PER_POLL):
                    await self._poll(wanted[start : start + _MOST_PER_POLL])
                if everything:
                    # However many are left waiting, polling takes a bounded share of the time.
                    left = sum(not w.done() for ws in self._waiters.values() for w in ws)
                    share = min(left / (len(wanted) or 1), 1)
                    everything_at = began + 4 * share * (self._loop.time() - began)
                if began >= notice_at:
                    await self._notice()
                    notice_at = began + _NOTICE_SECONDS / 2 + 20 * (self._loop.time() - began)
        except Exception as error:
            self._fail(list(self._waiters), error)
        finally:
            self._polling = None

    async def _poll(self, run_ids: list[str]) -> None:
        # Only those who were waiting before the read: a later one may have resumed the run since.
        waiting = {run_id: list(self._waiters.get(run_id, ())) for run_id in run_ids}
        try:
            progress = await self._link.store.progress(run_ids)
        except StoreUnavailable:
            return
        for run_id in progress.missing:
            for waiter in waiting[run_id]:
                if not waiter.done():
                    waiter.set_exception(RunNotFound(run_id))
        for stop in progress.stopped:
            self._pace.news()
            for waiter in waiting[stop.run_id]:
                if not waiter.done():
                    try:
                        waiter.set_result(read_stop(stop))
                    except PerdureError as error:
                        waiter.set_exception(error)

    async def _notice(self) -> None:
        """Each reason is given once, for one of the runs that have waited longest."""
        oldest = list(islice(self._waiters, _MOST_PER_POLL))
        try:
            reasons = await hold_ups(self._link.store, oldest) if oldest else {}
        except StoreUnavailable:
            return
        noticed, self._noticed = self._noticed, set(reasons.values())
        for run_id, reason in reasons.items():
            if reason not in noticed:
                noticed.add(reason)
                log.warning("run %s is waiting: %s", run_id, reason)
                warnings.warn(f"run {run_id} is waiting: {reason}", NoWorkerWarning, stacklevel=1)
