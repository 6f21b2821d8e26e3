"""YAML as a tree that remembers lines and keeps every scalar as text.

YAML's own typing would read `18:00` as 1080 and `no` as false, and would keep the last of two
equal keys without a word.
"""

from typing import Any, TypeAlias

import yaml
from msgspec import Struct

MAX_BYTES = 8 * 1024 * 1024
MAX_NODES = 2_000_000
MAX_DEPTH = 64
_HINTS = {
    b"```": "leave out the ``` lines",
    "\N{NO-BREAK SPACE}".encode(): "replace the no-break spaces with plain ones",
    b"\t": "indent with spaces, not tabs",
}
_TAGS = {None, *(f"tag:yaml.org,2002:{t}" for t in ("str", "int", "float", "bool", "map", "seq"))}


class Scalar(Struct):
    line: int
    text: str
    quoted: bool = False

    @property
    def is_empty(self) -> bool:
        return not self.quoted and self.text in ("", "~", "null", "Null", "NULL")


class Sequence(Struct):
    line: int
    items: list["Value"]


class Mapping(Struct):
    line: int
    items: dict[str, "Value"]
    lines: dict[str, int]  # of the keys


Value: TypeAlias = Scalar | Sequence | Mapping


class Unreadable(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


class Document:
    def __init__(self, data: bytes) -> None:
        """Raises `Unreadable` where nothing more can be found out."""
        self.problems: list[tuple[int, str]] = []
        # Each anchored value, with its size and depth once its own aliases are expanded.
        self._anchors: dict[str, tuple[Value, int, int]] = {}
        self._size = self._deepest = 0
        if len(data) > MAX_BYTES:
            raise Unreadable(1, f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
        try:
            self._events = yaml.parse(data, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
            starts = (e for e in self._events if type(e) is yaml.DocumentStartEvent)
            roots = [self._value(next(self._events), 0) for _ in starts]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            near = b"".join(data.splitlines()[max(line - 2, 0) : line])
            advice = next((f" ({hint})" for mark, hint in _HINTS.items() if mark in near), "")
            raise Unreadable(line, f"this is not valid YAML: {error.problem}{advice}") from None
        except yaml.reader.ReaderError as error:
            line = data.count(b"\n", 0, error.position) + 1
            raise Unreadable(line, f"{error.reason}; save the file as UTF-8 text") from None
        roots = [root for root in roots if not (type(root) is Scalar and root.is_empty)]
        if len(roots) != 1:
            raise Unreadable(
                *(
                    (roots[1].line, "a file holds one pipeline")
                    if roots
                    else (1, "the file is empty")
                )
            )
        self.root = roots[0]

    def _grow(self, line: int, size: int, depth: int) -> None:
        self._size, self._deepest = self._size + size, max(self._deepest, depth)
        if self._size > MAX_NODES:
            raise Unreadable(line, f"with its aliases expanded, it has over {MAX_NODES:,} values")
        if depth > MAX_DEPTH:
            raise Unreadable(line, f"it is nested deeper than the limit of {MAX_DEPTH}")

    def _value(self, event: Any, depth: int) -> Value:
        line, before, deepest = event.start_mark.line + 1, self._size, self._deepest
        if type(event) is yaml.AliasEvent:
            if event.anchor not in self._anchors:
                raise Unreadable(line, f"no anchor &{event.anchor} is complete before this alias")
            value, size, height = self._anchors[event.anchor]
            self._grow(line, size, depth + height)
            return value
        if event.tag not in _TAGS:  # dropping it would turn `! grep x` into `grep x`
            self.problems.append((line, "YAML reads a leading ! as a tag; put the value in quotes"))
        self._deepest = depth
        if type(event) is yaml.ScalarEvent:
            # Long text counts for more, since aliases repeat it too.
            self._grow(line, 1 + len(event.value) // 16, depth)
            value = Scalar(line, event.value, bool(event.style) or str(event.tag).endswith(":str"))
        elif type(event) is yaml.SequenceStartEvent:
            self._grow(line, 1, depth)
            value = Sequence(line, [])
            while type(inner := next(self._events)) is not yaml.SequenceEndEvent:
                value.items.append(self._value(inner, depth + 1))
        else:
            self._grow(line, 1, depth)
            value = self._mapping(line, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _mapping(self, line: int, depth: int) -> Mapping:
        mapping, merged = Mapping(line, {}, {}), list[Value]()
        while type(event := next(self._events)) is not yaml.MappingEndEvent:
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if type(key) is not Scalar:
                self.problems.append((key.line, "a key must be text; put the value in quotes"))
            elif key.text == "<<" and not key.quoted:
                merged += value.items if type(value) is Sequence else [value]
            elif key.text in mapping.items:
                first = mapping.lines[key.text]
                self.problems.append(
                    (key.line, f'the key "{key.text:.60}" is also on line {first}')
                )
            else:
                mapping.items[key.text], mapping.lines[key.text] = value, key.line
        for other in merged:
            if type(other) is not Mapping:
                self.problems.append((other.line, "<< takes a mapping, or a list of them"))
                continue
            for name, value in other.items.items():
                mapping.items.setdefault(name, value)
                mapping.lines.setdefault(name, other.lines[name])
        return mapping
