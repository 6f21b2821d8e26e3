"""Digests of long lists that grow from call to call, such as an agent's conversation."""

from copy import deepcopy
from hashlib import sha256
from typing import Any

from perdure.model import codec

LONG = 32
_MOST_REMEMBERED = 8


class _Prefix:
    def __init__(self) -> None:
        # Copies, so that a change to an earlier item is noticed.
        self.items: list[Any] = []
        self.state = sha256()

    def starts(self, value: list[Any]) -> bool:
        count = len(self.items)
        return count <= len(value) and value[:count] == self.items

    def extend(self, value: list[Any]) -> None:
        added = value[len(self.items) :]
        if added:
            data = codec.canonical(added)[1:-1]
            self.items += added if codec.SIMPLE.issuperset(map(type, added)) else deepcopy(added)
            self.state.update(data + b",")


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
            prefix = _Prefix()
        prefix.extend(value)
        self._prefixes[place] = prefix
        if len(self._prefixes) > _MOST_REMEMBERED:
            del self._prefixes[next(iter(self._prefixes))]
        return prefix.state.hexdigest()[:24]
