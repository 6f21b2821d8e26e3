"""Activity workers in any language: long-poll for a task, heartbeat, then complete or fail it.

These calls depend on nothing in a server's memory, so any server can take each of them. A task
is held like any run, by a worker row of its own whose lease the heartbeats renew.
"""

import asyncio
import os
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any
from weakref import WeakKeyDictionary
from zlib import crc32

import msgspec
from fastapi import Response
from msgspec import Meta, Struct

from perdure.model import codec
from perdure.model.environment import lease_seconds
from perdure.model.errors import AccessDenied, BusinessError, InvalidInput, RemoteError, RunConflict
from perdure.model.lanes import DEFAULT_QUEUE
from perdure.model.limits import check_name
from perdure.model.records import Claim, DefinitionInfo, Offer, Peer, Wanted
from perdure.model.times import SECOND
from perdure.model.writes import DONE
from perdure.server.access import Need
from perdure.server.gateway import Gateway
from perdure.server.remote import Newsroom, newsroom
from perdure.server.routing import Call, Routes
from perdure.server.vetting import Vetting
from perdure.store.remote.protocol import encode
from perdure.worker.proxy import Result, Task, advance

routes = Routes("activity workers")
_POLL_SECONDS = 0.25
_MOST_DESKS = 1000


class PollRequest(Struct, forbid_unknown_fields=True):
    activities: Annotated[list[str], Meta(min_length=1, max_length=1000)]
    worker: str = "worker"
    queues: list[str] | None = None
    wait: Annotated[float, Meta(ge=0, le=60)] = 20


class Heartbeat(Struct):
    lease_seconds: float


class CompleteRequest(Struct, forbid_unknown_fields=True):
    result: Any = None


class FailRequest(Struct, forbid_unknown_fields=True):
    message: str = ""
    # With a name it is a business error, which is not retried.
    name: str | None = None
    details: Any = None


class _Hold(Struct, array_like=True):
    run_id: str
    token: int
    worker_id: str
    deadline: int | None

    def pack(self) -> str:
        return urlsafe_b64encode(encode(self)).decode().rstrip("=")

    @classmethod
    def unpack(cls, task_id: str) -> "_Hold":
        with suppress(ValueError):
            hold = msgspec.msgpack.decode(urlsafe_b64decode(f"{task_id}=="), type=cls)
            if hold.token < 2**63 and hold.run_id.isprintable():
                return hold
        raise InvalidInput("task_id is not one that a poll gave")


class _Desk:
    """What the polls of one worker share on this server."""

    def __init__(self) -> None:
        self.renew_at = 0.0
        self.line = asyncio.Lock()


_desks: WeakKeyDictionary[Newsroom, Callable[[str], _Desk]] = WeakKeyDictionary()


def _desk(room: Newsroom, worker_id: str) -> _Desk:
    if room not in _desks:
        _desks[room] = lru_cache(_MOST_DESKS)(lambda _: _Desk())
    return _desks[room](worker_id)


def _peer(call: Call, name: str, offer: Offer) -> Peer:
    host, lease = (
        call.request.client.host if call.request.client else "",
        round(lease_seconds() * SECOND),
    )
    return Peer(f"{name:.100}-{call.key.tag}", host, 0, call.link.store.now(), lease, offer)


@routes.add("POST /tasks/poll", Need.WORK, or_empty=True)
async def poll_task(call: Call, body: PollRequest) -> Task:
    """Waits up to `wait` seconds for a call of one of the activities."""
    names = [check_name("an activity's name", name) for name in body.activities]
    queues = [check_name("a queue", queue) for queue in body.queues or ()] or None
    if (allowed := call.key.queues) is not None and not set(queues or ()) <= set(allowed):
        raise AccessDenied(f"the API key is limited to the queues {', '.join(allowed)}")
    offer = Offer([], dict.fromkeys(names, ""), queues)
    # Those who poll under one name for different activities are different workers.
    name = f"{check_name('worker', body.worker):.80}-{crc32(encode(offer)):08x}"
    presence = _peer(call, name, offer)
    room, until = newsroom(call), time.monotonic() + body.wait
    desk = _desk(room, presence.worker_id)
    task = None if await call.request.is_disconnected() else await _look(call, desk, presence)
    if task is None:
        # One at a time, or every poll that waits would try to claim each task that comes.
        with suppress(TimeoutError):
            async with asyncio.timeout(until - time.monotonic()) as patience, desk.line:
                patience.reschedule(None)  # which must not cut a claim in two
                task = await _watch(call, room, desk, presence, until)
    return task or Response(status_code=204)  # type: ignore[return-value]


async def _watch(
    call: Call, room: Newsroom, desk: _Desk, presence: Peer, until: float
) -> Task | None:
    while time.monotonic() < until and not (room.closing or await call.request.is_disconnected()):
        heard = room.counts["work"]
        if task := await _look(call, desk, presence):
            return task
        if heard == room.counts["work"]:
            await room.wait(min(until - time.monotonic(), _POLL_SECONDS))
    return None


async def _look(call: Call, desk: _Desk, presence: Peer) -> Task | None:
    gateway, now = Gateway(call.link, call.key), time.monotonic()
    if now >= desk.renew_at:
        await _renew(call, gateway, presence)
        desk.renew_at = now + min(lease_seconds() / 3, 2)
    return await _take(call, gateway, presence)


async def _renew(call: Call, gateway: Gateway, presence: Peer) -> None:
    store = call.link.store
    schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": True}
    known = {info.name for info in await store.definitions() if info.kind == "activity"}
    queue = (presence.offer.queues or call.key.queues or [DEFAULT_QUEUE])[0]
    new = [
        DefinitionInfo("activity", name, "", queue, "", schema, takes_more_args=True)
        for name in presence.offer.activities
        if name not in known
    ]
    if new or not await gateway.heartbeat(presence.worker_id):
        await gateway.register(presence, new)
    if dead := [peer.worker_id for peer in await store.peers() if peer.remote and not peer.alive]:
        await store.reap(dead)


async def _take(call: Call, gateway: Gateway, presence: Peer) -> Task | None:
    outlook = await gateway.poll(presence.worker_id, presence.offer)
    due = [backlog for backlog in outlook.backlogs if backlog.due_at <= outlook.at]
    for backlog in sorted(due, key=lambda backlog: (-backlog.lane.priority, backlog.due_at)):
        holder = _peer(call, f"task-{os.urandom(8).hex()}", Offer([], {}))
        await gateway.register(holder, [])
        admission = await gateway.admit(holder.worker_id, Wanted(backlog.lane, 1, backlog.suspects))
        for claim in admission.claims:
            if task := await _step(call, claim, None):
                deadline = (
                    None if task.timeout is None else outlook.at + round(task.timeout * SECOND)
                )
                task.task_id = _Hold(claim.run_id, claim.token, holder.worker_id, deadline).pack()
                task.lease_seconds = lease_seconds()
                return task
        await gateway.retire(holder.worker_id)
    return None


async def _step(call: Call, claim: Claim, result: Result | None) -> Task | None:
    turn, task = await advance(claim, result, call.link.store.now())
    verdict = await call.link.batcher.write(turn)
    if verdict.outcome is not DONE and result is not None:
        raise RunConflict("the task was cancelled, or has passed to another worker")
    return task if verdict.outcome is DONE else None


async def _report(call: Call, task_id: str, result: Result | None) -> None:
    hold, gateway = _Hold.unpack(task_id), Gateway(call.link, call.key)
    Vetting(call.link.store, call.key).worker(hold.worker_id)
    # An outcome needs no longer lease: the token fences it.
    alive = result is not None or await gateway.heartbeat(hold.worker_id)
    claim = await gateway.reload(hold.run_id, hold.token) if alive else None
    if claim is None:
        raise RunConflict("the task has ended, or has passed to another worker")
    is_cancelled = claim.mail is not None and claim.mail.cancel_at is not None
    is_late = hold.deadline is not None and hold.deadline < call.link.store.now()
    if result is None and not (is_cancelled or is_late):
        return
    try:
        await _step(
            call,
            claim,
            TimeoutError(f"activity {claim.lane.name!r} timed out") if is_late else result,
        )
    finally:
        await gateway.retire(hold.worker_id)
    if is_cancelled or is_late:
        raise RunConflict(f"the task {'was cancelled' if is_cancelled else 'has timed out'}")


@routes.add("POST /tasks/{task_id}/heartbeat", Need.WORK)
async def heartbeat_task(call: Call, task_id: str) -> Heartbeat:
    """Renews the lease. On 409, stop working on the task."""
    await _report(call, task_id, None)
    return Heartbeat(lease_seconds())


@routes.add("POST /tasks/{task_id}/complete", Need.WORK)
async def complete_task(call: Call, task_id: str, body: CompleteRequest) -> None:
    await _report(call, task_id, codec.dump(body.result))


@routes.add("POST /tasks/{task_id}/fail", Need.WORK)
async def fail_task(call: Call, task_id: str, body: FailRequest) -> None:
    """It is tried again if the caller's retry policy says so."""
    error = (
        RemoteError(body.message)
        if body.name is None
        else BusinessError(body.name, body.message, body.details)
    )
    await _report(call, task_id, error)
