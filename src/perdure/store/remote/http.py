"""The store, by way of a server."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import aiohttp
import msgspec

from perdure.model.errors import AccessDenied, InvalidInput, StoreError, StoreUnavailable
from perdure.model.extras import needs_extra
from perdure.model.records import News
from perdure.store.clock import Clock
from perdure.store.remote.protocol import (
    MEDIA_TYPE,
    METHODS,
    VERSION,
    Refusal,
    Welcome,
    encode,
    method,
)
from perdure.store.url import ServerUrl

if TYPE_CHECKING:
    from perdure.store.remote.carrier import Carrier

log = logging.getLogger("perdure")

PATIENCE_SECONDS = 60.0
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_FAULTS = (aiohttp.ClientError, OSError, StoreUnavailable)


class HttpStore:
    """Has every method of `Store`. Each is safe to repeat, and is repeated in an outage."""

    welcome: Welcome

    def __init__(self, url: ServerUrl, clock: Clock | None = None) -> None:
        self._url = url
        self._clock = clock or Clock()
        self.now = self._clock.now
        headers = {"Authorization": f"Bearer {url.api_key}"} if url.api_key else {}
        limits = aiohttp.ClientTimeout(sock_connect=10, sock_read=90)
        # Idle connections are dropped before the server drops them.
        connector = aiohttp.TCPConnector(keepalive_timeout=30)
        self._session = aiohttp.ClientSession(headers=headers, timeout=limits, connector=connector)
        self._listening: asyncio.Task[None] | None = None
        self._carrier: Carrier | None = None

    @classmethod
    async def open(cls, url: ServerUrl) -> Self:
        """Fails at once: a wrong address is likelier now than an outage."""
        store = cls(url)
        try:
            store.welcome = msgspec.msgpack.decode(
                await store._post("store/hello", b""), type=Welcome
            )
            if store.welcome.version != VERSION:
                raise StoreError(f"the server {url} runs another version of Perdure")
        except BaseException as error:
            await store.close()
            if isinstance(error, (*_FAULTS, msgspec.DecodeError)):
                raise StoreError(f"cannot reach the server {url}: {_cause(error)}") from None
            raise
        return store

    async def for_heartbeat(self) -> Self:
        return type(self)(self._url, self._clock)

    async def join_group(self, group_id: str) -> None:
        """From now on, tasks and results go through Kafka if the server offers that."""
        if self.welcome.kafka is not None and self._carrier is None:
            with needs_extra("kafka"):
                from perdure.store.remote.carrier import Carrier

            self._carrier = Carrier(self.welcome, self._url.api_key or "", group_id, self)
            await self._persist("store/group", encode(group_id))
            self._carrier.start()

    async def close(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
            await asyncio.wait([self._listening])
        if self._carrier is not None:
            await self._carrier.close()
        await self._session.close()

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS:
            raise AttributeError(name)
        return partial(self._call, name)

    async def _call(self, name: str, *arguments: Any) -> Any:
        spec = method(name)
        arguments += spec.defaults[len(arguments) :]
        if self._carrier is not None and (carried := await self._carrier.call(name, arguments)):
            return carried[0]
        return spec.result.decode(await self._persist(f"store/{name}", encode(arguments)))

    async def start_within(self, *_: object) -> None:
        raise InvalidInput("connection= needs a client on that database, not on a server")

    async def fork(self, *arguments: Any) -> str:
        """On the server, since the copy holds secrets that no client is given."""
        return msgspec.msgpack.decode(
            await self._persist("store/fork", encode(arguments)), type=str
        )

    async def export(self, run_id: str) -> str:
        """On the server, which alone knows what to take out."""
        return msgspec.msgpack.decode(await self._persist("store/export", encode(run_id)), type=str)

    async def kafka_token(self) -> tuple[str, float]:
        data = await self._persist("store/kafka_token", b"")
        return msgspec.msgpack.decode(data, type=tuple[str, float])

    def listen(self, tell: Callable[[News], None]) -> None:
        if self._listening is None:
            self._listening = asyncio.create_task(self._listen(tell), context=Context())

    async def _listen(self, tell: Callable[[News], None]) -> None:
        heard: dict[News, int] = {}
        while True:
            try:
                data = await self._post("store/news", encode(heard))
                counts = msgspec.msgpack.decode(data, type=dict[News, int])
            except Exception as error:
                log.debug("no news from the server for now, so polling has to do: %r", error)
                await asyncio.sleep(0.5)
                continue
            for news, count in counts.items():
                if heard.get(news) != count:
                    tell(news)
            heard = counts

    async def _persist(self, path: str, body: bytes) -> bytes:
        pause, give_up_at = 0.0, time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return await self._post(path, body)
            except _FAULTS as error:
                if time.monotonic() > give_up_at:
                    raise StoreUnavailable(
                        f"no answer from the server {self._url}: {_cause(error)}"
                    ) from None
                if pause == 0.02:
                    log.warning("waiting for the server %s: %s", self._url, _cause(error))
            await asyncio.sleep(pause)
            pause = min(2 * pause or 0.01, 0.25)

    async def _post(self, path: str, body: bytes) -> bytes:
        asked_at, headers = time.monotonic(), {"Content-Type": MEDIA_TYPE}
        # A redirect would carry the key somewhere else.
        async with self._session.post(
            f"{self._url.base}/{path}", data=body, headers=headers, allow_redirects=False
        ) as response:
            data, status = await response.read(), response.status
        if status == 200 and (theirs := response.headers.get("Perdure-Time", "")).isdigit():
            self._clock.set(int(theirs), asked_at)
            return data
        if status in _PASSING_STATUSES:
            raise StoreUnavailable(f"status {status}")
        try:
            error = msgspec.json.decode(data, type=Refusal).as_exception()
        except msgspec.DecodeError:
            if status == 413:
                raise StoreError(f"a proxy before {self._url} finds the call too large") from None
            # From a proxy, or a server that is stopping. No run must fail because of that.
            raise StoreUnavailable(f"status {status}; is it a Perdure server?") from None
        if isinstance(error, AccessDenied):
            error.is_final = status == 401
        raise error


def _cause(error: BaseException) -> str:
    return str(error) or type(error).__name__
