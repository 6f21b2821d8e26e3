"""Packed values back to Python ones."""

from collections import deque
from enum import Enum
from typing import Any

from perdure.model.classes import find_class, find_exception, record_builder
from perdure.model.exceptions import rebuild_error
from perdure.model.packing import COLLECTIONS, MAPPINGS
from perdure.model.scalars import READERS, Secret, is_secret, is_textual

NESTED = frozenset({list, dict})
_COLLECTIONS = {tag: cls for cls, tag in COLLECTIONS.items()}
_MAPPINGS = {tag: cls for cls, tag in reversed(MAPPINGS.items())}


class Unpacker:
    """Unpacks one value, in place. An instance that cannot be rebuilt is noted, and stays plain."""

    __slots__ = ("_classes", "_hint", "problem")

    def __init__(self, hint: Any) -> None:
        self._hint = hint
        self._classes: dict[str, type | None] = {}
        self.problem = ""

    def unpack(self, packed: Any) -> Any:
        cls = type(packed)
        if cls is list:
            return [self.unpack(item) if type(item) in NESTED else item for item in packed]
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
            if "class" in packed:
                return self._instance(packed, inner)
            if tag == "deque":
                return deque(inner, packed.get("maxlen"))
            if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](inner)
            return _MAPPINGS[tag](dict(inner))
        except Exception as error:
            self.problem = self.problem or f"{packed.get('class', tag)}: {error}"
            return Secret(inner) if tag == "secret" else inner

    def _values(self, packed: dict[str, Any]) -> dict[str, Any]:
        for key, item in packed.items():
            if type(item) in NESTED:
                packed[key] = self.unpack(item)
        return packed

    def _instance(self, packed: dict[str, Any], inner: Any) -> Any:
        tag, name = packed["$"], packed["class"]
        if name not in self._classes:
            self._classes[name] = find_class(name, self._hint)
        cls = self._classes[name]
        if cls is None:
            raise LookupError("this process has not imported such a class")
        # Stored data may only name the kinds of class that packing writes.
        if tag == "record" and (build := record_builder(cls)):
            return build(inner, self._values(packed["extra"]) if "extra" in packed else {})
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
