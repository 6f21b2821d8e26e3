"""A run's input and metadata are objects with text keys."""

from collections.abc import Iterable, Mapping
from typing import Any

from perdure.model.classes import record_fields
from perdure.model.errors import InvalidInput
from perdure.model.packing import are_text


def as_object(what: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    cls: Any = type(value)
    if cls is dict and are_text(map(type, value)):
        return dict(value)
    if (fields := record_fields(cls)) is not None:
        return {name: getattr(value, name) for name in fields}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InvalidInput(
            f'{what} must be an object with text keys, such as {{"name": "value"}}, '
            f"not {'one with other keys' if isinstance(value, Mapping) else type(value).__name__}"
        )
    return dict(value)


def search_terms(what: str, terms: Iterable[str]) -> dict[str, str]:
    search: dict[str, str] = {}
    for term in terms:
        key, equals, value = term.partition("=")
        if not (key and equals):
            raise InvalidInput(f"{what} takes KEY=VALUE, not {term!r:.60}")
        if search.setdefault(key, value) != value:
            raise InvalidInput(f"{what} gives {key!r:.60} two values, and a run has only one")
    return search
