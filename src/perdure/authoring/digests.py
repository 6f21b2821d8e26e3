"""Digests of long lists that grow from call to call, such as an agent's conversation."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from operator import attrgetter
from typing import Any

from perdure.model import codec
from perdure.model.classes import record_fields

LONG = 32
_MOST_REMEMBERED = 8


class _Like:
    """Equal only to what is stored as the same value. To `==`, 1, 1.0 and True are all one."""

    __slots__ = ("_cls", "_seen", "_view")

    def __init__(self, cls: type, view: Callable[[Any], Any], seen: Any) -> None:
        self._cls, self._view, self._seen = cls, view, seen

    def __eq__(self, other: object) -> bool:
        return type(other) is self._cls and self._seen == self._view(other)

    __hash__ = None  # type: ignore[assignment]


def _likeness(value: Any) -> Any:
    """A copy to compare with later, which leaves text, lists and dicts to the fast built-ins.

    They take a subclass for its base, such as a `StrEnum` for its text. A call whose earlier item
    was swapped so counts as one with equal arguments, and its activity still gets the exact value.
    Comparing the types too makes replay seven times slower.
    """
    cls: Any = type(value)
    if cls is str or value is None:
        return value
    if cls is list:
        return [_likeness(item) for item in value]
    if cls is dict and all(type(key) is str for key in value):
        return {key: _likeness(item) for key, item in value.items()}
    if cls is tuple:
        return tuple(map(_likeness, value))
    if cls is int or cls is bool:
        return _Like(cls, int, value)
    if (fields := record_fields(cls)) and getattr(value, "__pydantic_extra__", None) is None:
        parts = attrgetter(*fields)
        with suppress(AttributeError):  # a field that was never set
            return _Like(cls, parts, _likeness(parts(value)))
    return _Like(cls, codec.canonical, codec.canonical(value))


class _Prefix:
    def __init__(self) -> None:
        # Copies, so that a change to an earlier item is noticed.
        self.items: list[Any] = []
        self.state = sha256()

    def starts(self, value: list[Any]) -> bool:
        count = len(self.items)
        try:
            return count <= len(value) and self.items == value[:count]
        except AttributeError:  # a field that is no longer set
            return False

    def extend(self, value: list[Any]) -> None:
        added = value[len(self.items) :]
        if added:
            self.state.update(_encoded(added))
            self.items += _likeness(added)


def _encoded(items: list[Any]) -> bytes:
    return codec.canonical(items)[1:-1] + b"," if items else b""


class ListDigests:
    """Encodes only what was added since an earlier call; the rest takes one comparison.

    Without that, replaying a run that passes its whole history to each step would be quadratic.
    """

    def __init__(self) -> None:
        self._prefixes: dict[str, _Prefix] = {}

    def of(self, place: str, value: list[Any]) -> str:
        """`place` is only a guess at which earlier list this one continues."""
        prefix = self._prefixes.pop(place, None)
        if prefix is None or not prefix.starts(value):
            # Most long lists are passed once, so one is copied only when its first item returns.
            prefix = _Prefix()
            prefix.extend(value[:1])
        else:
            prefix.extend(value)
        state = prefix.state.copy()
        state.update(_encoded(value[len(prefix.items) :]))
        self._prefixes[place] = prefix
        if len(self._prefixes) > _MOST_REMEMBERED:
            del self._prefixes[next(iter(self._prefixes))]
        return state.hexdigest()[:24]
