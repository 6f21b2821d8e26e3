"""Packed values back to Python ones."""

from collections import deque
from enum import Enum
from typing import Any

from perdure.model.classes import build_record, find_class, find_exception, record_fields
from perdure.model.exceptions import rebuild_error
from perdure.model.packing import COLLECTIONS, MAPPINGS
from perdure.model.scalars import READERS, Secret, is_secret, is_textual

_COLLECTIONS = {tag: cls for cls, tag in COLLECTIONS.items()}
_MAPPINGS = {tag: cls for cls, tag in reversed(MAPPINGS.items())}


class Unpacker:
    """Unpacks one value. An instance that cannot be rebuilt comes as plain data, and is noted."""

    __slots__ = ("_hint", "problem")

    def __init__(self, hint: Any) -> None:
        self._hint = hint
        self.problem = ""

    def unpack(self, packed: Any) -> Any:
        cls = type(packed)
        if cls is list:
            return [self.unpack(item) for item in packed]
        if cls is not dict:
            return packed
        tag = packed.get("$")
        if tag is None:
            return self._values(packed)
        if tag in READERS:
            return READERS[tag](packed["v"])
        if tag == "error":
            return self._error(packed)
        inner = self.unpack(packed["v"])
        try:
            if tag == "deque":
                return deque(inner, packed.get("maxlen"))
            if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](inner)
            if tag in _MAPPINGS:
                return _MAPPINGS[tag](dict(inner))
            return self._instance(packed, inner)
        except Exception as error:
            self.problem = self.problem or f"{packed.get('class', tag)}: {error}"
            return Secret(inner) if tag == "secret" else inner

    def _values(self, packed: dict[str, Any]) -> dict[str, Any]:
        return {key: self.unpack(item) for key, item in packed.items()}

    def _instance(self, packed: dict[str, Any], inner: Any) -> Any:
        tag, cls = packed["$"], find_class(packed["class"], self._hint)
        if cls is None:
            raise LookupError("this process has not imported such a class")
        # Stored data may only name the kinds of class that packing writes.
        if tag == "record" and record_fields(cls) is not None:
            return build_record(cls, inner, self._values(packed.get("extra", {})))
        if (
            (tag == "enum" and issubclass(cls, Enum))
            or (tag == "secret" and is_secret(cls))
            or (tag == "text" and is_textual(cls))
        ):
            return cls(inner)
        raise TypeError(f"it is no longer a class of the kind {tag!r}")

    def _error(self, packed: dict[str, Any]) -> BaseException:
        # An error must always load: what it carried may fall back to plain data.
        parts = Unpacker(Any)
        error = rebuild_error(
            packed["class"].rpartition(":")[2].rpartition(".")[2],
            map(find_exception, [packed["class"], *packed["bases"]]),
            packed["v"],
            parts.unpack(packed.get("args", [packed["v"]])),
            parts._values(packed["attributes"]),
        )
        # Not by assignment, which a frozen dataclass refuses.
        object.__setattr__(error, "__cause__", parts.unpack(packed.get("cause")))
        return error
