"""Metadata may hold access tokens, so its values stay out of whatever is shown or logged."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from uuid import UUID

import msgspec

from perdure.model.classes import record_fields
from perdure.model.scalars import READERS, is_secret

MASK = "***"
# Hiding shorter values inside other text would garble it: "eu", "prod", "1".
_SHORTEST_SECRET = 8
_SHORTEST_HIDDEN = 3


class Metadata(dict[str, Any]):
    """A run's metadata. It reads like any dict, but prints masked."""

    # The values of masked inputs, which are hidden in the same places.
    hidden: Sequence[Any] = ()

    def masked(self) -> dict[str, str]:
        return dict.fromkeys(self, MASK)

    def __repr__(self) -> str:
        return repr(self.masked())

    def scrub(self, text: str) -> str:
        """`text` without the values, also where they were passed on or quoted in an error."""
        for secret in self._secrets if self else ():
            text = text.replace(secret, MASK)
        return text

    @cached_property
    def _secrets(self) -> list[str]:
        spellings = {
            *_spellings(self, _SHORTEST_SECRET),
            *_spellings(self.hidden, _SHORTEST_HIDDEN),
        }
        return sorted(spellings, key=len, reverse=True)

    def without_hidden(self, value: Any) -> Any:
        """A value in its stored or plain JSON form, as it may be shown."""
        if not self:
            return value
        if isinstance(value, list):
            return [self.without_hidden(item) for item in value]
        if isinstance(value, dict):
            if "$" in value and "v" in value:
                return self._tagged(value)
            return {self.scrub(key): self.without_hidden(item) for key, item in value.items()}
        if any(type(value) is type(secret) and value == secret for secret in self.hidden):
            return MASK
        if isinstance(value, str):
            return self.scrub(value)
        return MASK if type(value) in (int, float) and str(value) in self._secrets else value

    def _tagged(self, packed: dict[str, Any]) -> Any:
        """The names of classes and fields stay, so that the value can still be loaded."""
        tag, inner = str(packed["$"]), packed["v"]
        if tag == "secret" and self.hidden:
            return packed | {"v": MASK}
        if tag in READERS:  # with a part masked, it would no longer parse
            if tag in ("bytes", "bytearray"):
                with suppress(ValueError):  # a plain object that only looks tagged
                    inner = READERS[tag](inner).decode(errors="ignore")
            return packed if self.without_hidden(inner) == inner else MASK
        shown = {}
        for name, part in packed.items():
            if name in ("$", "class", "bases"):
                shown[name] = part
            elif tag in ("record", "error") and isinstance(part, dict) and "$" not in part:
                shown[name] = {field: self.without_hidden(item) for field, item in part.items()}
            else:
                shown[name] = self.without_hidden(part)
        return shown


class WithHidden(Metadata):
    """True also when it is empty, since there is still something to scrub."""

    def __init__(self, values: Mapping[str, Any], hidden: Sequence[Any]) -> None:
        super().__init__(values)
        self.hidden = hidden

    def __bool__(self) -> bool:
        return True


def _spellings(value: Any, shortest: int) -> Iterator[str]:

    from urllib.parse import quote, quote_plus

    cls: Any = type(value)
    if isinstance(value, str):
        # The token of "Bearer <token>" is often passed on alone.
        # A key of several lines is often printed one line at a time.
        for secret in {value, value.rpartition(" ")[2], *map(str.strip, value.splitlines())}:
            if len(secret) >= shortest:
                yield from (secret, repr(secret)[1:-1], msgspec.json.encode(secret).decode()[1:-1])
                yield from (quote(secret), quote_plus(secret))
    elif isinstance(value, bytes | bytearray):
        yield from _spellings([value.decode(errors="ignore"), repr(bytes(value))[2:-1]], shortest)
    elif isinstance(value, int | float | UUID) and not isinstance(value, bool):
        yield from _spellings(str(value), shortest)
    elif isinstance(value, Mapping):
        yield from _spellings(list(value.values()), shortest)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _spellings(item, shortest)
    elif is_secret(cls):
        yield from _spellings(value.get_secret_value(), shortest)
    elif fields := record_fields(cls):
        yield from _spellings([getattr(value, name, None) for name in fields], shortest)
