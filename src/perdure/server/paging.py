"""Pages of the lists that are read whole."""

from collections.abc import Callable, Iterable
from itertools import groupby, islice
from typing import Annotated, Any, TypeVar

from fastapi import Query

T = TypeVar("T")

Limit = Annotated[int, Query(ge=1, le=10_000)]
LimitOrAll = Annotated[int | None, Query(ge=1, le=10_000, description="Default: all")]
Before = Annotated[str | None, Query(description="The last id or name of the previous page")]


def page(
    items: Iterable[T], cursor_of: Callable[[T], Any], limit: int | None, before: object
) -> list[T]:
    """Items with one cursor stay together and count as one, so that none falls between pages."""
    rest = (item for item in items if before is None or cursor_of(item) > before)
    groups = groupby(sorted(rest, key=cursor_of), cursor_of)
    return [item for _, group in islice(groups, limit) for item in group]
