"""Deals tasks to the long polls of activity workers. Polls that wait together share one claim."""

import asyncio
import os
import time
from collections.abc import Callable
from contextvars import Context
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary
from zlib import crc32

from perdure.model.environment import lease_seconds
from perdure.model.lanes import DEFAULT_QUEUE
from perdure.model.records import TASK_HOLDER, Claim, DefinitionInfo, News, Offer, Peer, Wanted
from perdure.model.times import SECOND
from perdure.server.gateway import Gateway
from perdure.server.remote import Newsroom, newsroom
from perdure.server.routing import Call
from perdure.store.link import Pace
from perdure.store.remote.protocol import encode

_POLL_SECONDS = 0.25
_MOST_DESKS = 1000
_MOST_AT_ONCE = 64


class Dealt(NamedTuple):
    claim: Claim
    # A worker row of the task's own, so that it has its own lease.
    holder_id: str


class _Poll(NamedTuple):
    call: Call
    until: float
    answer: asyncio.Future[Dealt | None]

    def give(self, dealt: Dealt | None) -> None:
        if not self.answer.done():
            self.answer.set_result(dealt)


class _Desk:
    """The polls of one worker on this server."""

    def __init__(self) -> None:
        self._waiting: list[_Poll] = []
        self._dealer: asyncio.Task[None] | None = None
        self._pace = Pace(_POLL_SECONDS)
        self._renew_at = 0.0

    async def wait(self, call: Call, presence: Peer, until: float) -> Dealt | None:
        poll = _Poll(call, until, call.link.loop.create_future())
        self._waiting.append(poll)
        self._pace.wake()
        if self._dealer is None:
            self._dealer = asyncio.create_task(self._deal_all(call, presence), context=Context())
        return await poll.answer

    def _hear(self, news: News) -> None:
        if news == "work":
            self._pace.wake()

    async def _deal_all(self, call: Call, presence: Peer) -> None:
        room = newsroom(call)
        call.link.news_watchers.append(self._hear)
        try:
            while self._waiting:
                await self._pace.sleep(min(poll.until for poll in self._waiting) - time.monotonic())
                # A poll gives up only after a look that began once it had come.
                polls, now = [*self._waiting], time.monotonic()
                if not room.closing and await self._look(call, presence, polls[:_MOST_AT_ONCE]):
                    self._pace.wake()
                else:
                    for poll in polls:
                        if poll.until <= now or room.closing:
                            poll.give(None)
                self._waiting = [poll for poll in self._waiting if not poll.answer.done()]
        except Exception as error:
            for poll in self._waiting:
                if not poll.answer.done():
                    poll.answer.set_exception(error)
        finally:
            call.link.news_watchers.remove(self._hear)
            self._waiting, self._dealer = [], None

    async def _look(self, call: Call, presence: Peer, polls: list[_Poll]) -> bool:
        """True if more may be due."""
        gateway, now = Gateway(call.link, call.key), time.monotonic()
        if now >= self._renew_at:
            await _renew(call, gateway, presence)
            self._renew_at = now + min(lease_seconds() / 3, 2)
        outlook = await gateway.poll(presence.worker_id, presence.offer)
        for poll in polls:
            if await poll.call.request.is_disconnected():
                poll.give(None)
        if not (polls := [poll for poll in polls if not poll.answer.done()]):
            return True
        due = [backlog for backlog in outlook.backlogs if backlog.due_at <= outlook.at]
        for backlog in sorted(due, key=lambda backlog: (-backlog.lane.priority, backlog.due_at)):
            holders = [_peer(call, TASK_HOLDER + os.urandom(8).hex(), Offer([], {})) for _ in polls]
            wanted = Wanted(backlog.lane, len(polls), backlog.suspects)
            admission = await gateway.admit_apart(holders, wanted)
            for claim, poll, holder in zip(admission.claims, polls, holders, strict=False):
                poll.give(Dealt(claim, holder.worker_id))
            if admission.claims or admission.again:
                return True
        return False


_desks: WeakKeyDictionary[Newsroom, Callable[[str, bytes], _Desk]] = WeakKeyDictionary()


async def wait_for_task(call: Call, worker: str, offer: Offer, until: float) -> Dealt | None:
    room, offered = newsroom(call), encode(offer)
    # Those who poll under one name for different activities are different workers.
    presence = _peer(call, f"{worker:.80}-{crc32(offered):08x}", offer)
    if room not in _desks:
        _desks[room] = lru_cache(_MOST_DESKS)(lambda *_: _Desk())
    return await _desks[room](presence.worker_id, offered).wait(call, presence, until)


def _peer(call: Call, name: str, offer: Offer) -> Peer:
    host = call.request.client.host if call.request.client else ""
    lease = round(lease_seconds() * SECOND)
    return Peer(f"{name}-{call.key.tag}", host, 0, call.link.store.now(), lease, offer, remote=True)


async def _renew(call: Call, gateway: Gateway, presence: Peer) -> None:
    store = call.link.store
    schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": True}
    known = {info.name for info in await store.definitions() if info.kind == "activity"}
    queues = presence.offer.queues or call.key.queues
    queue = queues[0] if queues else DEFAULT_QUEUE
    new = [
        DefinitionInfo(
            "activity",
            name,
            "",
            queue,
            "",
            schema,
            takes_more_args=True,
            declares_queue=bool(queues),
        )
        for name in presence.offer.activities
        if name not in known
    ]
    if new or not await gateway.heartbeat(presence.worker_id):
        await gateway.register(presence, new)
    if dead := [peer.worker_id for peer in await store.peers() if peer.remote and not peer.alive]:
        await store.reap(dead)
