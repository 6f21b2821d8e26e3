"""Checks values from outside against annotations, and describes annotations as JSON Schema."""

import typing
from collections import abc
from pathlib import PurePath
from types import UnionType
from typing import Any

import msgspec

from perdure.model.classes import is_pydantic
from perdure.model.errors import InvalidInput
from perdure.model.scalars import is_secret, is_textual

_UNIONS = (typing.Union, UnionType)
_SEQUENCES = (list, abc.Sequence, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping)


def fit(value: Any, hint: Any, path: str) -> Any:
    """`value` as the annotated type: a dict becomes its dataclass, text its datetime."""
    if hint is Any or type(value) is hint or _is_instance(value, hint):
        return value
    try:
        return msgspec.convert(value, hint, str_keys=True, dec_hook=_convert_custom)
    except (msgspec.ValidationError, TypeError, NameError) as error:
        if (fitted := _fit_parts(value, hint, path)) is not NotImplemented:
            return fitted
        if not isinstance(error, msgspec.ValidationError):
            return value  # an annotation that nothing can check
        problem, _, place = str(error).partition(" - at `$")
        raise InvalidInput(f"{path}{place.rstrip('`')}: {problem}") from None


def _is_instance(value: Any, hint: Any) -> bool:
    """Instances of users' classes and their subclasses stay as they are."""
    return isinstance(hint, type) and hint is not int and hint in type(value).__mro__


def _fit_parts(value: Any, hint: Any, path: str) -> Any:
    """What msgspec does not take whole: unions of records, and containers of subclasses."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in _UNIONS:
        if any(_is_instance(value, part) for part in parts):
            return value
        problems = []
        for part in sorted(parts, key=lambda part: part is type(None)):
            try:
                return fit(value, part, path)
            except InvalidInput as problem:
                problems.append(problem)
        raise problems[0]
    if origin in _SEQUENCES and parts and isinstance(value, list | tuple):
        return [fit(item, parts[0], f"{path}[{i}]") for i, item in enumerate(value)]
    if origin in _MAPPINGS and parts and isinstance(value, dict):
        return {
            fit(key, parts[0], f"{path} (key)"): fit(item, parts[1], f"{path}[{key!r:.60}]")
            for key, item in value.items()
        }
    return NotImplemented


def _convert_custom(cls: Any, value: Any) -> Any:
    if not isinstance(cls, type) or isinstance(value, cls):
        return value
    if is_pydantic(cls):
        try:
            return typing.cast(Any, cls).model_validate(value, strict=False)
        except ValueError as error:
            first = typing.cast(Any, error).errors()[0]
            raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if isinstance(value, str) and _is_written_as_text(cls):
        return typing.cast(Any, cls)(value)
    raise ValueError(f"Expected `{cls.__name__}`, got `{type(value).__name__}`")


def _is_written_as_text(cls: type) -> bool:
    return issubclass(cls, PurePath) or is_textual(cls) or is_secret(cls)


def json_schema(hint: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    """The schema of one annotation; what it refers to is added to `definitions`."""

    def custom(cls: Any) -> dict[str, Any]:
        if is_pydantic(cls):
            schema: dict[str, Any] = cls.model_json_schema()
            definitions.update(schema.pop("$defs", {}))
            return schema
        return {"type": "string"} if _is_written_as_text(cls) else {"title": cls.__name__}

    try:
        (schema,), named = msgspec.json.schema_components([hint], schema_hook=custom)
    except Exception:
        # An annotation with no schema accepts anything here; the worker still checks it.
        if typing.get_origin(hint) in _UNIONS:
            return {"anyOf": [json_schema(part, definitions) for part in typing.get_args(hint)]}
        return {}
    definitions.update(named)
    return dict(schema)
