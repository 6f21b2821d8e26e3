"""A worker's tasks and results, through Kafka.

They are the same fenced calls as over HTTP, so the database stays the truth: a message that is
repeated or late changes nothing, and one that is lost is made up for by HTTP.
"""

import asyncio
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure.model.keys import hash_of
from perdure.model.records import Admission, Claim, new_token
from perdure.model.writes import Turn
from perdure.store.remote import kafka
from perdure.store.remote.kafka import CARRIED, Reply, Request, Seal, Wire
from perdure.store.remote.protocol import Welcome, encode, method

if TYPE_CHECKING:
    from perdure.store.remote.http import HttpStore

log = logging.getLogger("perdure")

_REPLY_SECONDS = 2.0
_REST_SECONDS = 5.0
_LONGEST_REST_SECONDS = 120.0


class Carrier:
    def __init__(self, welcome: Welcome, api_key: str, group_id: str, http: "HttpStore") -> None:
        assert welcome.kafka is not None
        access = self._access = welcome.kafka
        self._tag = welcome.tag
        self._group_id = group_id
        self._http = http
        self._seal = Seal(hash_of(api_key))
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._rest, self._rest_until = _REST_SECONDS, 0.0
        topic = kafka.tasks_topic(access, group_id)
        self._wire = Wire(kafka.settings(access, self._token), topic, topic, self._receive)
        self.start = self._wire.start

    def _token(self) -> tuple[str, float]:
        if not self._access.lends_tokens:
            return kafka.msk_token(self._access.region)
        return asyncio.run_coroutine_threadsafe(self._http.kafka_token(), self._loop).result(30)

    async def close(self) -> None:
        await asyncio.to_thread(self._wire.close)

    def _receive(self, messages: list[Any]) -> None:
        """A task is claimed in the database before it is sent, so it is safe as it arrives."""
        for message in messages:
            if reply := self._seal.open(message.value() or b"", Reply):
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._deliver, reply)

    def _deliver(self, reply: Reply) -> None:
        if (waiter := self._waiting.get(reply.id)) and not waiter.done():
            waiter.set_result(reply)

    async def call(self, name: str, arguments: tuple[Any, ...]) -> tuple[Any] | None:
        """The result, or None if the call must go by HTTP."""
        partitions = self._wire.partitions
        if name not in CARRIED or not partitions or time.monotonic() < self._rest_until:
            return None
        if name == "commit" and not all(type(w) is Turn and not w.new for w in arguments[0]):
            return None  # only the turn of a run that is held has a fence against arriving late
        request = Request(
            new_token(), self._http.now(), name, encode(arguments), self._group_id, partitions[0]
        )
        waiter = self._waiting[request.id] = self._loop.create_future()
        try:
            key = f"{self._tag} {partitions[0]}"
            if not self._wire.send(
                kafka.results_topic(self._access), key, self._seal.close(request)
            ):
                return None
            await asyncio.wait([waiter], timeout=_REPLY_SECONDS)
        finally:
            del self._waiting[request.id]
        if not waiter.done():
            log.warning("no answer through Kafka, so HTTP has to do for %g s", self._rest)
            self._rest_until = time.monotonic() + self._rest
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS)
            return None
        self._rest = _REST_SECONDS
        if waiter.result().refusal:
            return None
        result = method(name).result.decode(waiter.result().result)
        if name != "commit":
            await self._fetch_large(result.claims if isinstance(result, Admission) else result)
        return (result,)

    async def _fetch_large(self, claims: list[Claim]) -> None:
        for claim in [claim for claim in claims if not claim.journal]:
            if whole := await self._http.reload(claim.run_id, claim.token):
                claim.journal, claim.mail = whole.journal, whole.mail
            else:
                claims.remove(claim)
