"""Kafka's plumbing, for both ends: settings, a consuming thread, and sealed messages."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from importlib import import_module
from typing import Any
from urllib.parse import quote

import msgspec
from confluent_kafka import Consumer, KafkaException, Producer
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from perdure.model.extras import needs_extra
from perdure.store.remote.protocol import KafkaAccess, Refusal, encode

log = logging.getLogger("perdure")

# Below the brokers' default limit. What is larger goes by HTTP.
MAX_MESSAGE_BYTES = 900_000
CARRIED = frozenset({"claim", "admit", "commit"})
TokenSource = Callable[[], tuple[str, float]]


class Request(Struct, array_like=True):
    id: int
    at: int
    method: str
    arguments: bytes
    group_id: str
    # Of the group's task topic: one that the group has given to the worker that asks.
    partition: int


class Reply(Struct, array_like=True):
    id: int
    result: bytes
    refusal: Refusal | None = None


def results_topic(access: KafkaAccess) -> str:
    return f"{access.prefix}.results"


def tasks_topic(access: KafkaAccess, group_id: str) -> str:
    name = quote(group_id, safe="").replace("%", "_").replace("~", "_")
    return f"{access.prefix}.tasks.{name:.100}"


class Seal:
    """Whoever can read a topic must not read, or forge, what belongs to another key."""

    def __init__(self, key_hash: str) -> None:
        self._cipher = AESGCM(sha256(f"kafka {key_hash}".encode()).digest())

    def close(self, message: Request | Reply) -> bytes:
        nonce = os.urandom(12)
        return nonce + self._cipher.encrypt(nonce, encode(message), type(message).__name__.encode())

    def open(self, data: bytes, kind: Any) -> Any:
        with suppress(InvalidTag, ValueError):
            plain = self._cipher.decrypt(data[:12], data[12:], kind.__name__.encode())
            return msgspec.msgpack.decode(plain, type=kind)
        return None


def msk_token(region: str, role_arn: str = "") -> tuple[str, float]:
    """From this process's AWS identity. The signer counts in milliseconds, and Kafka in seconds."""
    with needs_extra("msk"):
        signer = import_module("aws_msk_iam_sasl_signer.MSKAuthTokenProvider")
    if role_arn:
        token, expiry = signer.generate_auth_token_from_role_arn(region, role_arn)
    else:
        token, expiry = signer.generate_auth_token(region)
    return token, expiry / 1000


def _token(source: TokenSource) -> tuple[str, float]:
    try:
        return source()
    except Exception as error:  # which the client would only report as a timeout
        log.warning("there is no token for MSK: %s", error)
        raise


def settings(access: KafkaAccess, tokens: TokenSource) -> dict[str, Any]:
    protocol = ("SASL_" if access.sasl else "") + ("SSL" if access.tls else "PLAINTEXT")
    config: dict[str, Any] = {"bootstrap.servers": access.brokers, "security.protocol": protocol}
    config |= {"socket.nagle.disable": True, "logger": logging.getLogger("perdure.kafka")}
    if access.ca_pem:
        config["ssl.ca.pem"] = access.ca_pem
    if access.sasl == "MSK":
        # The client asks again before each token runs out.
        config |= {"sasl.mechanisms": "OAUTHBEARER", "oauth_cb": lambda _: _token(tokens)}
    elif access.sasl:
        config |= {"sasl.mechanisms": access.sasl, "sasl.username": access.username}
        config["sasl.password"] = access.password
    return config


class Wire:
    """Produces to any topic, and consumes one in a group. `handle` runs in its own thread, and a
    batch's offsets are stored only once it has returned."""

    def __init__(
        self, config: dict[str, Any], topic: str, group: str, handle: Callable[[list[Any]], None]
    ) -> None:
        self.partitions: list[int] = []
        self._config = config
        self._topic = topic
        self._group = group
        self._handle = handle
        self._producer: Producer | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="perdure-kafka", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Blocks."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def send(self, topic: str, key: str, value: bytes, partition: int = -1) -> bool:
        if self._producer is not None and len(value) <= MAX_MESSAGE_BYTES:
            with suppress(KafkaException, BufferError):
                self._producer.produce(topic, value, key, partition=partition)
                return True
        return False

    def _run(self) -> None:
        # Made in this thread, since asking for a first token blocks.
        while not self._closing.is_set():
            try:
                self._consume()
            except Exception as error:
                log.warning("Kafka cannot be used for now, so HTTP has to do: %s", error)
                self._closing.wait(5)
            finally:
                self.partitions, self._producer = [], None

    def _consume(self) -> None:
        sending = {"linger.ms": 0, "acks": 1, "message.timeout.ms": 5000}
        producer = self._producer = Producer(self._config | sending)
        consumer = Consumer(
            self._config
            | {"group.id": self._group, "auto.offset.reset": "earliest", "fetch.wait.max.ms": 5}
            | {"enable.auto.offset.store": False, "allow.auto.create.topics": True}
            | {"session.timeout.ms": 10_000, "topic.metadata.refresh.interval.ms": 5000}
        )

        def assigned(_: object, partitions: list[Any]) -> None:
            self.partitions = [each.partition for each in partitions]
            if partitions:
                log.info("messages now come through Kafka, on the topic %s", self._topic)

        try:
            consumer.subscribe(
                [self._topic], on_assign=assigned, on_revoke=lambda *_: assigned(None, [])
            )
            while not self._closing.is_set():
                producer.poll(0)
                first = consumer.poll(0.1)
                batch = [first, *consumer.consume(500, 0)] if first is not None else []
                if messages := [message for message in batch if message.error() is None]:
                    self._handle(messages)
                    for message in messages:
                        with suppress(KafkaException):  # its partition has gone to another
                            consumer.store_offsets(message)
        finally:
            consumer.close()
            producer.flush(1)
