"""Finds misspelt keys in new input, which turning it into records would drop without a word.

Stored values are not checked: they may hold fields that the code has lost since.
"""

import typing
from collections.abc import Iterable
from contextlib import suppress
from itertools import repeat
from types import NoneType
from typing import Any

from perdure.model.errors import InvalidInput, did_you_mean
from perdure.model.hints import accepted_keys, bare, hints_by_key, is_reshaped
from perdure.model.typed import UNIONS, fit_union

_NESTED = (dict, list, tuple)


def refuse_unknown_keys(value: Any, hint: Any, path: str) -> None:
    """`value` is as it was given, and is known to fit `hint`."""
    if hint is Any or not isinstance(value, _NESTED) or is_reshaped(hint):
        return
    hint = bare(hint)
    cls, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    places: Iterable[tuple[Any, Any]]
    hints: Iterable[Any]
    if cls in UNIONS or getattr(cls, "__pydantic_root_model__", False):
        whole = _chosen(value, parts) if parts else (hints_by_key(cls) or {}).get("root", Any)
        refuse_unknown_keys(value, whole, path)
        return
    if isinstance(cls, type) and (keys := hints_by_key(cls)) is not None:
        if isinstance(value, dict):
            if accepted_keys(cls) is not None:
                for key in sorted(value.keys() - keys.keys(), key=str):
                    advice = did_you_mean(str(key), keys)
                    raise InvalidInput(f"{path} has no field {key!r:.60}.{advice}")
            places, hints = value.items(), map(keys.get, value, repeat(Any))
        else:
            places, hints = enumerate(value), keys.values()
        if parts:
            given = dict(zip(getattr(cls, "__parameters__", ()), parts, strict=False))
            hints = [_filled(each, given) for each in hints]
    elif not parts:
        return
    elif isinstance(value, dict):
        places, hints = value.items(), repeat(parts[-1])
    else:
        is_fixed = cls is tuple and parts[-1] is not ...
        places, hints = enumerate(value), parts if is_fixed else repeat(parts[0])
    for (place, item), inner in zip(places, hints, strict=False):
        if isinstance(item, _NESTED):
            step = f".{place:.60}" if isinstance(place, str) else f"[{place!r}]"
            refuse_unknown_keys(item, inner, path + step)


def _chosen(value: Any, parts: tuple[Any, ...]) -> Any:
    if len(parts) == 2 and NoneType in parts:
        return parts[parts[0] is NoneType]
    with suppress(InvalidInput):  # only its model's own settings let it fit
        return fit_union(value, parts, "")[0]
    return Any


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    """A generic record's annotation, with the types that stand for its variables."""
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, Any)
    variables = () if isinstance(hint, type) else getattr(hint, "__parameters__", ())
    return hint[tuple(given.get(each, Any) for each in variables)] if variables else hint
