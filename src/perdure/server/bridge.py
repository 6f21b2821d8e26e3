"""The server's end of Kafka: results come in on one topic, and tasks go out on one per group."""

import asyncio
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic  # type: ignore[attr-defined]
from msgspec.structs import replace

from perdure.model.errors import InvalidInput
from perdure.model.limits import check_name
from perdure.model.records import Admission
from perdure.model.times import SECOND
from perdure.server import gateway
from perdure.server.access import Doorkeeper
from perdure.server.routing import refusal_for
from perdure.store.link import Link
from perdure.store.remote import kafka
from perdure.store.remote.kafka import CARRIED, MAX_MESSAGE_BYTES, Reply, Request, Seal, Wire
from perdure.store.remote.protocol import KafkaAccess, encode

log = logging.getLogger("perdure")

_MECHANISMS = ("", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "MSK")
_PARTITIONS = 32
_ADMIN_SECONDS = 3
_RETENTION_MS = 3_600_000
# Its sender has long since asked again by HTTP.
_STALE = 5 * SECOND


def _setting(name: str) -> str:
    return os.environ.get(f"PERDURE_KAFKA_{name}", "").strip()


def _is_on(name: str) -> bool:
    return _setting(name).lower() in ("1", "true", "yes", "on")


class Bridge:
    def __init__(self, brokers: str) -> None:
        sasl, ca_file = _setting("SASL").upper(), _setting("CA_FILE")
        if sasl not in _MECHANISMS:
            raise InvalidInput(f"PERDURE_KAFKA_SASL must be one of {', '.join(_MECHANISMS[1:])}")
        needed = (
            ["REGION"]
            if sasl == "MSK"
            else ["USERNAME", "PASSWORD", "WORKER_USERNAME", "WORKER_PASSWORD"]
        )
        if sasl and (missing := [name for name in needed if not _setting(name)]):
            raise InvalidInput(f"PERDURE_KAFKA_SASL={sasl} needs PERDURE_KAFKA_{missing[0]}")
        if _setting("PASSWORD") and _setting("PASSWORD") == _setting("WORKER_PASSWORD"):
            raise InvalidInput(
                "PERDURE_KAFKA_WORKER_PASSWORD is handed to every worker, so it must not be the "
                "server's own; give the workers a Kafka account of theirs"
            )
        try:
            ca_pem = Path(ca_file).read_text() if ca_file else ""
        except (OSError, ValueError) as error:
            raise InvalidInput(f"PERDURE_KAFKA_CA_FILE cannot be read as PEM: {error}") from None
        if not re.fullmatch(r"[\w.-]{0,100}", _setting("PREFIX"), re.ASCII):
            raise InvalidInput("PERDURE_KAFKA_PREFIX can have up to 100 letters, digits and . _ -")
        self._own = KafkaAccess(
            brokers,
            _setting("PREFIX") or "perdure",
            tls=bool(sasl or ca_file) or _is_on("TLS"),
            ca_pem=ca_pem,
            sasl=sasl,
            username=_setting("USERNAME"),
            password=_setting("PASSWORD"),
            region=_setting("REGION"),
            lends_tokens=sasl == "MSK" and not _is_on("WORKERS_SIGN"),
        )
        # Workers have an account of their own, and never see the server's.
        self.for_workers = replace(
            self._own, username=_setting("WORKER_USERNAME"), password=_setting("WORKER_PASSWORD")
        )
        self._config = kafka.settings(self._own, lambda: kafka.msk_token(self._own.region))
        self._prepared: set[str] = set()
        topic = kafka.results_topic(self._own)
        self._wire = Wire(self._config, topic, f"{self._own.prefix}.servers", self._receive)

    async def start(self, link: Link, doorkeeper: Doorkeeper) -> None:
        self._link, self._doorkeeper = link, doorkeeper
        await self._prepare(kafka.results_topic(self._own))
        self._wire.start()

    async def close(self) -> None:
        await asyncio.to_thread(self._wire.close)

    async def prepare_group(self, group_id: str) -> None:
        await self._prepare(kafka.tasks_topic(self._own, check_name("group_id", group_id)))

    async def _prepare(self, topic: str) -> None:
        if topic not in self._prepared:
            self._prepared.add(topic)
            await asyncio.to_thread(self._create, topic)

    def _create(self, topic: str) -> None:
        """It may exist, or the brokers may make it on first use; if not, HTTP carries on."""
        try:
            admin = AdminClient(self._config)
            admin.poll(0)  # which fetches a first token
            cluster = admin.list_topics(timeout=_ADMIN_SECONDS)
            if topic not in cluster.topics and cluster.controller_id in cluster.brokers:
                new = NewTopic(topic, _PARTITIONS, config={"retention.ms": str(_RETENTION_MS)})
                with suppress(KafkaException):  # another server was first, or it is not allowed
                    admin.create_topics([new], request_timeout=_ADMIN_SECONDS)[topic].result()
            if error := admin.list_topics(topic, timeout=_ADMIN_SECONDS).topics[topic].error:
                raise KafkaException(error)
        except Exception as error:  # also whatever AWS's signer raises
            self._prepared.discard(topic)
            log.warning("the topic %s is not ready, so HTTP has to do for now: %s", topic, error)

    async def lend_token(self) -> tuple[str, float]:
        if not self._own.lends_tokens:
            raise InvalidInput(
                "this server lends no tokens; workers sign with their own AWS identity"
            )
        return await asyncio.to_thread(
            kafka.msk_token, self._own.region, _setting("WORKER_ROLE_ARN")
        )

    def _receive(self, messages: list[Any]) -> None:
        """Returns, and so lets their offsets be stored, only when all are in the database."""
        asyncio.run_coroutine_threadsafe(self._handle_all(messages), self._link.loop).result()

    async def _handle_all(self, messages: list[Any]) -> None:
        await asyncio.gather(*map(self._handle, messages))

    async def _handle(self, message: Any) -> None:
        tag = (message.key() or b"").decode(errors="replace").partition(" ")[0]
        if (key := await self._doorkeeper.by_tag(self._link.store, tag)) is None:
            return
        seal = Seal(key.hash)
        request: Request | None = seal.open(message.value() or b"", Request)
        if (
            request is None
            or request.method not in CARRIED
            or request.at < self._link.store.now() - _STALE
        ):
            return
        try:
            result = await gateway.serve(self._link, key, request.method, request.arguments)
            reply = Reply(request.id, encode(result))
            if len(reply.result) > MAX_MESSAGE_BYTES - 1000 and request.method != "commit":
                for claim in result.claims if isinstance(result, Admission) else result:
                    claim.journal, claim.mail = b"", None  # the worker fetches these by HTTP
                reply.result = encode(result)
        except Exception as error:
            reply = Reply(request.id, b"", refusal_for(error)[1])
        topic = kafka.tasks_topic(self._own, request.group_id)
        self._wire.send(topic, tag, seal.close(reply), request.partition)
