"""The routes that remote clients and workers use. They are not for people, and not in the docs."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Response

from perdure.model import codec
from perdure.model.errors import InvalidInput, StoreError
from perdure.model.records import News, new_token
from perdure.server import gateway
from perdure.server.access import LOCAL_USER, Need, require
from perdure.server.routing import MAX_BODY_BYTES, Call, Routes
from perdure.store.link import Link
from perdure.store.remote.protocol import MEDIA_TYPE, VERSION, Welcome, encode

routes = Routes("store")
# A worker's turn holds every outcome that came in since its last one.
MAX_TURN_BYTES = 512 * 1024 * 1024
_NEWS_SECONDS = 20.0
_NEWS_GAP_SECONDS = 0.003


class Newsroom:
    """Counts hints, so that a caller learns of those since its last call."""

    def __init__(self, link: Link) -> None:
        self.counts: dict[News, int] = {"work": new_token(), "stop": new_token()}
        self.closing = False
        self._changed = asyncio.Event()
        link.news_watchers.append(self.hear)
        link.listen()

    def hear(self, news: News) -> None:
        self.counts[news] += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self.closing else seconds):
                await self._changed.wait()

    def close(self) -> None:
        self.closing = True
        self.hear("work")


def newsroom(call: Call) -> Newsroom:
    state = call.request.app.state
    if state.newsroom is None:
        state.newsroom = Newsroom(call.link)
    room: Newsroom = state.newsroom
    return room


def _packed(call: Call, value: Any) -> Response:
    return Response(
        encode(value), media_type=MEDIA_TYPE, headers={"Perdure-Time": str(call.link.store.now())}
    )


async def _unpacked(call: Call, shape: Any) -> Any:
    try:
        return msgspec.msgpack.decode(await call.read(), type=shape)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"the body: {error}") from None


@routes.add("POST /store/hello", Need.ANY_KEY, include_in_schema=False)
async def hello(call: Call) -> Response:
    key, bridge = call.key, call.request.app.state.bridge
    works = key.role in Need.WORK.value and key is not LOCAL_USER
    kafka = bridge.for_workers if bridge and works else None
    return _packed(call, Welcome(VERSION, key.role, key.queues, key.tag, kafka))


@routes.add("POST /store/news", Need.ANY_KEY, include_in_schema=False)
async def news(call: Call) -> Response:
    room, heard = newsroom(call), await _unpacked(call, dict[News, int])
    if heard == room.counts:
        await room.wait(_NEWS_SECONDS)
    else:
        await asyncio.sleep(_NEWS_GAP_SECONDS)  # on a busy server, hints go in bunches
    return _packed(call, room.counts)


@routes.add("POST /store/fork", Need.ACT, include_in_schema=False)
async def fork(call: Call) -> Response:
    run_id, from_step, data, new_id = await _unpacked(
        call, tuple[str, int | str | None, bytes, str]
    )
    changes = codec.parse_json(data, "the input")
    return _packed(
        call, await call.client.fork_workflow(run_id, from_step, changes, new_run_id=new_id)
    )


@routes.add("POST /store/export", Need.READ, include_in_schema=False)
async def export(call: Call) -> Response:
    return _packed(call, await call.client.export_workflow(await _unpacked(call, str)))


def _bridge(call: Call) -> Any:
    if call.request.app.state.bridge is None:
        raise InvalidInput("this server does not use Kafka")
    return call.request.app.state.bridge


@routes.add("POST /store/group", Need.WORK, include_in_schema=False)
async def group(call: Call) -> Response:
    await _bridge(call).prepare_group(await _unpacked(call, str))
    return _packed(call, None)


@routes.add("POST /store/kafka_token", Need.WORK, include_in_schema=False)
async def kafka_token(call: Call) -> Response:
    return _packed(call, await _bridge(call).lend_token())


@routes.add("POST /store/{method}", Need.ANY_KEY, include_in_schema=False)
async def store_call(call: Call, method: str) -> Response:
    if method not in gateway.RULES:
        raise InvalidInput(
            f"the store has no call {method!r:.60}; is the server older than the client?"
        )
    require(call.key, gateway.RULES[method])
    works = method == "commit" and call.key.role in Need.WORK.value
    data = await call.read(MAX_TURN_BYTES if works else 3 * MAX_BODY_BYTES)
    try:
        result = await gateway.serve(call.link, call.key, method, data)
    except (ValueError, OverflowError, StoreError) as error:
        if type(error).__module__.startswith("perdure.") and type(error) is not StoreError:
            raise
        # Such as a number or a text that the database does not take.
        raise InvalidInput(f"the store refused the call {method}") from error
    if method == "revoke_key":
        call.request.app.state.doorkeeper.forget()
    return _packed(call, result)
