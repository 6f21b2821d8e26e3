"""A call on the store as it travels: MessagePack, typed by the interface's own annotations."""

import inspect
import typing
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from perdure.model import errors
from perdure.model.keys import Role
from perdure.store.interface import Store

VERSION = 1
MEDIA_TYPE = "application/vnd.msgpack"
# These only mean something in the process that makes them.
_LOCAL = {"now", "listen", "close", "for_heartbeat", "start_within", "admit_apart"}
METHODS = frozenset(name for name in dir(Store) if not name.startswith("_")) - _LOCAL

encode = msgspec.msgpack.Encoder().encode


class KafkaAccess(Struct):
    """How to reach the brokers. `sasl` is "", PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or MSK."""

    brokers: str
    prefix: str = "perdure"
    tls: bool = False
    ca_pem: str = ""
    sasl: str = ""
    username: str = ""
    password: str = ""
    region: str = ""
    # With MSK: whether the server signs short-lived tokens for workers that have no AWS identity.
    lends_tokens: bool = False

    def __repr__(self) -> str:
        return f"<Kafka at {self.brokers}>"


class Welcome(Struct):
    version: int
    role: Role
    queues: list[str] | None
    tag: str
    kafka: KafkaAccess | None = None


class Refusal(Struct):
    """The one shape of every error, in REST too."""

    error: str
    detail: str

    def as_exception(self) -> errors.PerdureError:
        cls = getattr(errors, self.error, None)
        if not (isinstance(cls, type) and issubclass(cls, errors.PerdureError)):
            cls = errors.StoreError
        error: errors.PerdureError = cls.__new__(cls)
        Exception.__init__(
            error, *(["", self.detail] if issubclass(cls, errors.WorkflowError) else [self.detail])
        )
        return error


class Method(NamedTuple):
    defaults: tuple[Any, ...]
    arguments: msgspec.msgpack.Decoder[Any]
    result: msgspec.msgpack.Decoder[Any]


@cache
def method(name: str) -> Method:
    function = getattr(Store, name)
    hints = typing.get_type_hints(function)
    parameters = list(inspect.signature(function).parameters.values())[1:]
    arguments = tuple.__class_getitem__(tuple(hints[p.name] for p in parameters))
    decoders = map(msgspec.msgpack.Decoder, (arguments, hints["return"]))
    return Method(tuple(p.default for p in parameters), *decoders)
