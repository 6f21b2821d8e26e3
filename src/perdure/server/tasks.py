"""Activity workers in any language: long-poll for a task, heartbeat, then complete or fail it.

These calls depend on nothing in a server's memory, so any server can take each of them. A task
is held like any run, by a worker row of its own whose lease the heartbeats renew.
"""

import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import Response
from msgspec import Meta, Struct
from msgspec.structs import replace

from perdure.model import codec
from perdure.model.environment import lease_seconds
from perdure.model.errors import AccessDenied, BusinessError, InvalidInput, RemoteError, RunConflict
from perdure.model.limits import check_name
from perdure.model.records import Claim, Offer
from perdure.model.times import SECOND
from perdure.model.writes import DONE, Effects
from perdure.server.access import Need
from perdure.server.dealing import wait_for_task
from perdure.server.gateway import Gateway
from perdure.server.routing import Call, Routes
from perdure.server.vetting import Vetting
from perdure.store.remote.protocol import encode
from perdure.worker.proxy import Result, Task, advance

routes = Routes("activity workers")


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


@routes.add("POST /tasks/poll", Need.WORK, or_empty=True)
async def poll_task(call: Call, body: PollRequest) -> Task:
    """Waits up to `wait` seconds for a call of one of the activities."""
    names = [check_name("an activity's name", name) for name in body.activities]
    queues = [check_name("a queue", queue) for queue in body.queues or ()] or None
    if (allowed := call.key.queues) is not None and not set(queues or ()) <= set(allowed):
        raise AccessDenied(f"the API key is limited to the queues {', '.join(allowed)}")
    offer = Offer([], dict.fromkeys(names, ""), queues)
    worker, until = check_name("worker", body.worker), time.monotonic() + body.wait
    while dealt := await wait_for_task(call, worker, offer, until):
        claim, holder_id = dealt
        if task := await _step(call, claim, holder_id, None):
            now = call.link.store.now()
            deadline = None if task.timeout is None else now + round(task.timeout * SECOND)
            task.task_id = _Hold(claim.run_id, claim.token, holder_id, deadline).pack()
            task.lease_seconds = lease_seconds()
            return task
    return Response(status_code=204)  # type: ignore[return-value]


async def _step(call: Call, claim: Claim, holder_id: str, result: Result | None) -> Task | None:
    """The holder lasts only if an attempt is to start."""
    turn, task = await advance(claim, result, call.link.store.now())
    if turn.release:
        turn.effects = replace(turn.effects or Effects(), retires=True)
    is_stored = (await call.link.batcher.write(turn)).outcome is DONE
    if not (is_stored and (task or turn.release)):
        await Gateway(call.link, call.key).retire(holder_id)
    if not is_stored and result is not None:
        raise RunConflict("the task was cancelled, or has passed to another worker")
    return task if is_stored else None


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
    if is_late:
        result = TimeoutError(f"activity {claim.lane.name!r} timed out")
    if result is not None or is_cancelled:
        await _step(call, claim, hold.worker_id, result)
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
