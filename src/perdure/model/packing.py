"""Python values to JSON-ready ones. What JSON lacks becomes `{"$": tag, "v": ...}`."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from math import isfinite
from typing import Any

import msgspec

from perdure.model.classes import class_name, is_default, is_pydantic, record_fields
from perdure.model.errors import UnstorableValue
from perdure.model.exceptions import error_message, error_parts
from perdure.model.limits import MAX_NESTING, MAX_PAYLOAD_BYTES
from perdure.model.masking import Metadata
from perdure.model.scalars import SCALARS, is_secret, is_textual

COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset", deque: "deque"}
MAPPINGS: dict[type, str] = {
    dict: "map",
    defaultdict: "map",
    Metadata: "map",
    OrderedDict: "ordered",
    Counter: "counter",
}
_AS_THEY_ARE = frozenset({int, bool, type(None)})
ONLY_TEXT = frozenset({str})
encode_sorted = msgspec.json.Encoder(order="sorted").encode


def too_large() -> UnstorableValue:
    return UnstorableValue(
        f"the value is larger than the limit of {MAX_PAYLOAD_BYTES >> 20} MiB; "
        "keep it in a file or object store and pass its name"
    )


def encoded(encode: Callable[[Any], bytes], packed: Any) -> bytes:
    try:
        data = encode(packed)
    except ValueError as error:  # a lone surrogate, or an integer of thousands of digits
        raise UnstorableValue(f"the value cannot be stored: {error}") from None
    if len(data) > MAX_PAYLOAD_BYTES:
        raise too_large()
    return data


_order = partial(encoded, encode_sorted)


class Packer:
    """Packs one value. As an `identity`, it leaves out what a harmless refactoring changes."""

    __slots__ = ("_identity", "_open", "_room")

    def __init__(self, identity: bool = False, room: float = MAX_PAYLOAD_BYTES) -> None:
        self._identity = identity
        # Counted on the way, so that a value which repeats its parts is refused before it unfolds.
        self._room = room
        self._open: tuple[int, ...] = ()  # the ids of the instances around the one being packed

    def pack(self, value: Any, depth: int = 0) -> Any:
        cls = type(value)
        if cls is str:
            self._room -= len(value)
            return value
        if cls in _AS_THEY_ARE or (cls is float and isfinite(value)):
            return value
        if depth >= MAX_NESTING:
            raise UnstorableValue(
                f"the value is nested deeper than the limit of {MAX_NESTING}, or contains itself"
            )
        depth += 1
        if cls is list:
            return self._items(value, depth)
        if cls in MAPPINGS:
            return self._mapping(MAPPINGS[cls], value, depth)
        if cls in COLLECTIONS:
            items = self._items(value, depth)
            if cls is set or cls is frozenset:
                items.sort(key=_order)
            elif cls is deque and value.maxlen is not None:
                return {"$": "deque", "v": items, "maxlen": value.maxlen}
            return {"$": COLLECTIONS[cls], "v": items}
        if scalar := SCALARS.get(cls):
            return {"$": scalar.tag, "v": self.pack(scalar.write(value))}
        around = self._open
        if id(value) in around:
            raise UnstorableValue(f"a value of type {cls.__qualname__} contains itself")
        self._open = (*around, id(value))
        try:
            return self._instance(cls, value, depth)
        finally:
            self._open = around

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise too_large()

    def _items(self, values: Any, depth: int) -> list[Any]:
        self._spend(2 * len(values))
        items = [self.pack(item, depth) for item in values]
        self._spend(0)
        return items

    def _mapping(self, tag: str, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        if tag == "map" and "$" not in value and ONLY_TEXT.issuperset(map(type, value)):
            self._spend(sum(map(len, value)) + 4 * len(value))
            packed = {key: self.pack(item, depth) for key, item in value.items()}
            self._spend(0)
            return packed
        pairs = [self._items(pair, depth) for pair in value.items()]
        if self._identity and tag != "ordered":
            pairs.sort(key=_order)
        return {"$": tag, "v": pairs}

    def _name(self, cls: type) -> str:
        return cls.__name__ if self._identity else class_name(cls)

    def _instance(self, cls: type, value: Any, depth: int) -> dict[str, Any]:
        if isinstance(value, BaseException):
            return self._error(value, depth)
        if isinstance(value, Enum):
            return {"$": "enum", "class": self._name(cls), "v": self.pack(value.value, depth)}
        if (fields := record_fields(cls)) is not None:
            return self._record(cls, fields, value, depth)
        if is_secret(cls):
            secret = self.pack(value.get_secret_value(), depth)
            return {"$": "secret", "class": self._name(cls), "v": secret}
        if is_textual(cls):
            return {"$": "text", "class": self._name(cls), "v": str(value)}
        raise UnstorableValue(
            f"a value of type {cls.__module__}.{cls.__qualname__} cannot be stored; "
            "use plain values, a dataclass, a msgspec Struct or a pydantic model"
        )

    def _record(self, cls: type, fields: dict[str, Any], value: Any, depth: int) -> dict[str, Any]:
        values = {name: getattr(value, name) for name in fields if hasattr(value, name)}
        extra: dict[str, Any] = {}
        if self._identity:
            values = {n: v for n, v in values.items() if not is_default(v, fields[n])}
            values |= getattr(value, "__pydantic_extra__", None) or {}
        elif is_pydantic(cls):
            extra["set"] = sorted(value.model_fields_set)
            if value.__pydantic_extra__:
                extra["extra"] = self.pack(value.__pydantic_extra__, depth)
            if value.__pydantic_private__:
                extra["private"] = self._storable(value.__pydantic_private__.items(), depth)
        else:
            derived = getattr(value, "__dict__", {}).items()
            extra = self._storable(((n, v) for n, v in derived if n not in fields), depth)
        packed = {"$": "record", "class": self._name(cls), "v": self._mapping("map", values, depth)}
        return packed | {"extra": extra} if extra else packed

    def _error(self, error: BaseException, depth: int) -> dict[str, Any]:
        arguments, attributes = error_parts(error)
        packed = {"$": "error", "class": self._name(type(error)), "v": error_message(error)}
        if self._identity:
            return packed
        bases = [class_name(c) for c in type(error).__mro__[1:] if issubclass(c, BaseException)]
        parts = [("args", list(arguments)), ("cause", error.__cause__)]
        kept = self._storable(attributes.items(), depth)
        return packed | {"bases": bases, "attributes": kept} | self._storable(parts, depth)

    def _storable(self, attributes: Iterable[tuple[str, Any]], depth: int) -> dict[str, Any]:
        """Incidental attributes are kept where they can be: a socket on an error is left out."""
        kept = {}
        for name, value in attributes:
            room = self._room
            with suppress(UnstorableValue):
                packed = self.pack(value, depth)
                if len(encoded(encode_sorted, packed)) < room / 2:
                    kept[name] = packed
                    continue
            self._room = room
        return kept
