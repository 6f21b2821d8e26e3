"""Metadata may hold access tokens, so its values stay out of whatever is shown or logged."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus
from uuid import UUID

import msgspec

from perdure.model.classes import record_fields
from perdure.model.scalars import is_secret

MASK = "***"
# Hiding shorter values inside other text would garble it: "eu", "prod", "1".
_SHORTEST_SECRET = 8


class Metadata(dict[str, Any]):
    """A run's metadata. It reads like any dict, but prints masked."""

    def masked(self) -> dict[str, str]:
        return dict.fromkeys(self, MASK)

    def __repr__(self) -> str:
        return repr(self.masked())

    def scrub(self, text: str) -> str:
        """`text` without the values, also where they were passed on or quoted in an error."""
        for secret in sorted(set(_spellings(self)), key=len, reverse=True) if self else ():
            text = text.replace(secret, MASK)
        return text


def _spellings(value: Any) -> Iterator[str]:
    cls: Any = type(value)
    if isinstance(value, str):
        # The token of "Bearer <token>" is often passed on alone.
        for secret in (value, value.rpartition(" ")[2]):
            if len(secret) >= _SHORTEST_SECRET:
                yield from (secret, repr(secret)[1:-1], msgspec.json.encode(secret).decode()[1:-1])
                yield from (quote(secret), quote_plus(secret))
    elif isinstance(value, bytes | bytearray):
        yield from _spellings([value.decode(errors="ignore"), repr(bytes(value))[2:-1]])
    elif isinstance(value, int | UUID):
        yield from _spellings(str(value))
    elif isinstance(value, Mapping):
        yield from _spellings(list(value.values()))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _spellings(item)
    elif is_secret(cls):
        yield from _spellings(value.get_secret_value())
    elif fields := record_fields(cls):
        yield from _spellings([getattr(value, name, None) for name in fields])
