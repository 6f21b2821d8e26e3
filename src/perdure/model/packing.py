"""Python values to JSON-ready ones. What JSON lacks becomes `{"$": tag, "v": ...}`."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import chain, compress, repeat
from math import isfinite
from operator import is_
from typing import Any

import msgspec

from perdure.model.classes import UNSET, class_name, is_default, is_pydantic, record_fields
from perdure.model.errors import UnstorableValue
from perdure.model.exceptions import error_message, error_parts
from perdure.model.limits import MAX_NESTING, MAX_PAYLOAD_BYTES
from perdure.model.masking import Metadata, WithHidden
from perdure.model.scalars import is_secret, is_textual, scalar_of

COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset", deque: "deque"}
MAPPINGS: dict[type, str] = {
    dict: "map",
    defaultdict: "map",
    Metadata: "map",
    WithHidden: "map",
    OrderedDict: "ordered",
    Counter: "counter",
}
_AS_THEY_ARE = frozenset({int, bool, type(None)})
_PLAIN = _AS_THEY_ARE | {str, float, list, dict}
_MANY = 32
are_text = frozenset({str}).issuperset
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


def _of_type(cls: type, values: list[Any], classes: set[type]) -> list[Any]:
    if cls not in classes:
        return []
    if len(classes) == 1:
        return values
    return list(compress(values, map(is_, map(type, values), repeat(cls))))


def _plain_size(values: list[Any], depth: int, room: float) -> int | None:
    """None unless the values are JSON as they are, and within the limits.

    It goes level by level, so that the built-ins do the work of each item.
    """
    size = 2 * len(values)
    for _ in range(depth, MAX_NESTING):
        if not (classes := set(map(type, values))) <= _PLAIN:
            return None
        texts, floats, lists, dicts = (
            _of_type(c, values, classes) for c in (str, float, list, dict)
        )
        size += sum(map(len, texts)) + 2 * sum(map(len, lists)) + 4 * sum(map(len, dicts))
        if size > room or not all(map(isfinite, floats)):
            return None
        keys = list(chain.from_iterable(dicts))
        if not are_text(map(type, keys)) or "$" in set(keys):
            return None
        size += sum(map(len, keys))
        values = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, dicts))]
        if not values:
            return size
    return None


class Packer:
    """Packs one value. As an `identity`, it leaves out what a harmless refactoring changes.

    What it returns may share lists and dicts with the value.
    """

    __slots__ = ("_identity", "_may_be_plain", "_open", "_room")

    def __init__(self, identity: bool = False, room: float = MAX_PAYLOAD_BYTES) -> None:
        self._identity = identity
        # Counted on the way, so that a value which repeats its parts is refused before it unfolds.
        self._room = room
        self._may_be_plain = True
        self._open: tuple[int, ...] = ()  # the ids of the instances around the one being packed

    def pack(self, value: Any, depth: int = 0) -> Any:
        cls: Any = type(value)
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
        if cls is dict:
            return self._mapping(value, depth)
        if cls is list:
            return self._items(value, depth)
        return _packing_of(cls)(self, value, depth)

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise too_large()

    def _items(self, values: Any, depth: int) -> list[Any]:
        if len(values) >= _MANY and self._may_be_plain:
            if (size := _plain_size(items := list(values), depth, self._room)) is not None:
                self._spend(size)
                return items
            self._may_be_plain = False  # or each list within would be looked through again
        self._spend(2 * len(values))
        items = [item if type(item) in _AS_THEY_ARE else self.pack(item, depth) for item in values]
        self._spend(0)
        return items

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        if "$" in value or not are_text(map(type, value)):
            return self._pairs(value, depth)
        return self._object({**value}, depth)

    def _object(self, values: dict[str, Any], depth: int) -> dict[str, Any]:
        """Packs in place. Most of a large value passes through this loop."""
        size = 0
        for key, item in values.items():
            cls = type(item)
            size += len(key) + (len(item) + 4 if cls is str else 4)
            if cls is not str and cls not in _AS_THEY_ARE:
                values[key] = self.pack(item, depth)
        self._spend(size)
        return values

    def _pairs(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        tag, pairs = MAPPINGS[type(value)], [self._items(pair, depth) for pair in value.items()]
        if self._identity and tag != "ordered":
            pairs.sort(key=_order)
        return {"$": tag, "v": pairs}

    def _collection(self, value: Any, depth: int) -> dict[str, Any]:
        cls, items = type(value), self._items(value, depth)
        if cls is set or cls is frozenset:
            items.sort(key=_order)
        elif cls is deque and value.maxlen is not None:
            return {"$": "deque", "v": items, "maxlen": value.maxlen}
        return {"$": COLLECTIONS[cls], "v": items}

    def _of_class(self, tag: str, value: Any, inner: Any) -> dict[str, Any]:
        cls = type(value)
        return {"$": tag, "class": cls.__name__ if self._identity else class_name(cls), "v": inner}

    def _record(self, value: Any, depth: int, fields: dict[str, Any], is_model: bool) -> Any:
        values = {}
        for name, default in fields.items():
            item = getattr(value, name, UNSET)
            if item is not UNSET and not (self._identity and is_default(item, default)):
                values[name] = item
        around = self._enter(value)
        try:
            if self._identity and is_model:
                values |= value.__pydantic_extra__ or {}
            inner = self._pairs(values, depth) if "$" in values else self._object(values, depth)
            packed = self._of_class("record", value, inner)
            if not self._identity and (extra := self._beyond(value, depth, fields, is_model)):
                packed["extra"] = extra
            return packed
        finally:
            self._open = around

    def _beyond(self, record: Any, depth: int, fields: dict[str, Any], is_model: bool) -> Any:
        """What a record holds besides its fields."""
        if not is_model:
            held = getattr(record, "__dict__", fields)
            if held.keys() <= fields.keys():
                return None
            return self._storable(((n, v) for n, v in held.items() if n not in fields), depth)
        extra: dict[str, Any] = {}
        if record.__pydantic_fields_set__ != fields.keys():
            extra["set"] = sorted(record.__pydantic_fields_set__)
        if record.__pydantic_extra__:
            extra["extra"] = self.pack(record.__pydantic_extra__, depth)
        if record.__pydantic_private__:
            extra["private"] = self._storable(record.__pydantic_private__.items(), depth)
        return extra

    def _enter(self, value: Any) -> tuple[int, ...]:
        around = self._open
        if id(value) in around:
            raise UnstorableValue(f"a value of type {type(value).__qualname__} contains itself")
        self._open = (*around, id(value))
        return around

    def _error(self, error: BaseException, depth: int) -> dict[str, Any]:
        arguments, attributes = error_parts(error)
        packed = self._of_class("error", error, error_message(error))
        if self._identity:
            return packed
        bases = [class_name(c) for c in type(error).__mro__[1:] if issubclass(c, BaseException)]
        parts = [("args", list(arguments)), ("cause", error.__cause__)]
        around = self._enter(error)
        try:
            kept = self._storable(attributes.items(), depth)
            return packed | {"bases": bases, "attributes": kept} | self._storable(parts, depth)
        finally:
            self._open = around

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


@lru_cache(maxsize=1024)
def _packing_of(cls: Any) -> Callable[[Packer, Any, int], Any]:
    if cls in MAPPINGS:
        return Packer._mapping if MAPPINGS[cls] == "map" else Packer._pairs
    if cls in COLLECTIONS:
        return Packer._collection
    if scalar := scalar_of(cls):
        return lambda packer, value, _: {"$": scalar.tag, "v": packer.pack(scalar.write(value))}
    if issubclass(cls, BaseException):
        return Packer._error
    if issubclass(cls, Enum):
        return lambda p, value, depth: p._of_class("enum", value, p.pack(value.value, depth))
    if (fields := record_fields(cls)) is not None:
        is_model = is_pydantic(cls)
        return lambda packer, value, depth: packer._record(value, depth, fields, is_model)
    if is_secret(cls):
        return lambda p, v, depth: p._of_class("secret", v, p.pack(v.get_secret_value(), depth))
    if is_textual(cls):
        return lambda packer, value, _: packer._of_class("text", value, str(value))
    raise UnstorableValue(
        f"a value of type {cls.__module__}.{cls.__qualname__} cannot be stored; "
        "use plain values, a dataclass, a msgspec Struct or a pydantic model"
    )
