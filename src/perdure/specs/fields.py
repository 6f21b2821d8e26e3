"""Reads the values of a YAML mapping by the types that their keys call for."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from perdure.model.errors import InvalidInput, did_you_mean
from perdure.model.times import parse_duration
from perdure.specs.document import Mapping, Scalar, Sequence, Value

T = TypeVar("T")
Problems = list[tuple[int, str]]

_FLAGS = {
    **dict.fromkeys(["true", "yes", "on", "y", "1"], True),
    **dict.fromkeys(["false", "no", "off", "n", "0"], False),
}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,999})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)


def _described(value: Value) -> str:
    if isinstance(value, Scalar):
        return f'"{value.text:.60}"'
    return "a list" if isinstance(value, Sequence) else "a mapping"


def text(value: Value) -> str:
    if not isinstance(value, Scalar):
        raise InvalidInput("text")
    return value.text


def name(value: Value) -> str:
    return text(value).strip()


def names(value: Value) -> list[str]:
    items = value.items if isinstance(value, Sequence) else [value]
    if not all(isinstance(item, Scalar) for item in items):
        raise InvalidInput("a name or a list of names")
    return [
        *dict.fromkeys(
            name(i) for i in items if isinstance(i, Scalar) and i.text and not i.is_empty
        )
    ]


def count(value: Value) -> int:
    if not (
        isinstance(value, Scalar)
        and re.fullmatch(r"\+?\d{1,9}(\.0+)?", value.text.strip(), re.ASCII)
    ):
        raise InvalidInput("a whole number, 0 or more")
    return int(float(value.text))


def flag(value: Value) -> bool:
    if not (isinstance(value, Scalar) and name(value).lower() in _FLAGS):
        raise InvalidInput("true or false")
    return _FLAGS[name(value).lower()]


def duration(value: Value) -> float:
    try:
        if math.isfinite(seconds := parse_duration(text(value))):
            return seconds
    except InvalidInput:
        pass
    raise InvalidInput("seconds, or a duration such as 90s, 5m or 2h")


def data(value: Value) -> Any:
    """Where no key says what type is meant, what reads as JSON is JSON and all else is text."""
    if isinstance(value, Mapping):
        return {key: data(item) for key, item in value.items.items()}
    if isinstance(value, Sequence):
        return [data(item) for item in value.items]
    if value.is_empty:
        return None
    if not value.quoted and value.text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return value.text.lower() == "true"
    if not value.quoted and (number := _NUMBER.fullmatch(value.text)):
        return float(value.text) if number[2] or number[3] else int(value.text)
    return value.text


def mapping(value: Value) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidInput("a mapping")
    return dict(data(value))


def environment(value: Value) -> dict[str, Any]:
    if isinstance(value, Mapping) and all(isinstance(v, Scalar) for v in value.items.values()):
        return {key: "" if data(item) is None else text(item) for key, item in value.items.items()}
    raise InvalidInput("a mapping of names to text")


class Fields:
    """A key with an empty value counts as absent. Problems are collected, not raised."""

    def __init__(self, source: Mapping, where: str, problems: Problems) -> None:
        self.source = source
        self.where = where
        self._problems = problems

    def __contains__(self, key: str) -> bool:
        value = self.source.items.get(key)
        return value is not None and not (isinstance(value, Scalar) and value.is_empty)

    def line(self, key: str) -> int:
        return self.source.lines.get(key, self.source.line)

    def complain(self, key: str, message: str) -> None:
        self._problems.append((self.line(key), f"{self.where}{message}"))

    def get(self, key: str, read: Callable[[Value], T], default: Any = None) -> T:
        result: T = default
        if key in self:
            try:
                result = read(self.source.items[key])
            except InvalidInput as wanted:
                self.complain(
                    key, f"{key} must be {wanted}, not {_described(self.source.items[key])}"
                )
        return result

    def allow(self, known: Collection[str]) -> None:
        """Keys that start with `x-` or a dot are free, as places for anchors."""
        for key in self.source.items:
            if key not in known and not key.startswith(("x-", ".")):
                advice = (
                    did_you_mean(key, known).replace("'", '"') if len(self._problems) < 100 else ""
                )
                self.complain(key, f'there is no key "{key:.60}" here.{advice}')
