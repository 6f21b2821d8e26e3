"""Checks values from outside against annotations, and describes annotations as JSON Schema."""

import inspect
import sys
import typing
from collections import abc
from collections.abc import Callable, Iterator
from functools import partial
from types import UnionType
from typing import Any

import msgspec

from perdure.model.classes import classes_in, is_pydantic, record_fields
from perdure.model.errors import InvalidInput
from perdure.model.hints import accepted_keys, bare, field_hints
from perdure.model.scalars import is_path, is_secret, is_textual

UNIONS = (typing.Union, UnionType)
_COLLECTIONS: dict[Any, Any] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **{cls: cls for cls in (tuple, set, frozenset)},
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)

# From 3.14 on, an annotation may name what is not defined yet, or only for type checkers.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature


def fit(value: Any, hint: Any, path: str) -> Any:
    """`value` as the annotated type: a dict becomes its dataclass, text its datetime."""
    if hint is Any or type(value) is hint or _is_instance(value, hint):
        return value
    try:
        return msgspec.convert(value, hint, str_keys=True, dec_hook=_convert_custom)
    except msgspec.ValidationError as error:
        if (fitted := _fit_parts(value, hint, path)) is not NotImplemented:
            return fitted
        problem, _, place = str(error).partition(" - at `$")
        raise InvalidInput(f"{path}{place.rstrip('`')}: {problem}") from None
    except (TypeError, NameError):
        return _fit_unsupported(value, hint, path)


def _is_instance(value: Any, hint: Any) -> bool:
    """Instances of users' classes and their subclasses stay as they are."""
    return isinstance(hint, type) and hint is not int and hint in type(value).__mro__


def _fit_parts(value: Any, hint: Any, path: str) -> Any:
    """What msgspec does not take whole: unions of records, and containers of subclasses."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in UNIONS:
        return fit_union(value, parts, path)[1]
    if origin in _COLLECTIONS and parts and isinstance(value, list | tuple | set | frozenset):
        if origin is not tuple or parts[-1] is ...:
            parts = parts[:1] * len(value)
        if len(parts) == len(value):
            items = (fit(item, parts[i], f"{path}[{i}]") for i, item in enumerate(value))
            return _COLLECTIONS[origin](items)
    if origin in _MAPPINGS and parts and isinstance(value, dict):
        return {
            fit(key, parts[0], f"{path} (key)"): fit(item, parts[1], f"{path}[{key!r:.60}]")
            for key, item in value.items()
        }
    return NotImplemented


def fit_union(value: Any, parts: tuple[Any, ...], path: str) -> tuple[Any, Any]:
    """The alternative that takes the value, and the value as that."""
    for part in parts:
        if _is_instance(value, part):
            return part, value

    # A record drops the keys that it lacks, so the one that keeps the most comes first.
    def distance(part: Any) -> tuple[bool, int]:
        names = _field_names(part) if isinstance(value, dict) else None
        return part is type(None), 0 if names is None else len(value.keys() - names)

    problems = []
    for part in sorted(parts, key=distance):
        try:
            return part, fit(value, part, path)
        except InvalidInput as problem:
            problems.append(problem)
    raise problems[0]


def _field_names(hint: Any) -> set[str] | None:
    cls: Any = hint
    if typing.is_typeddict(cls):
        return {*cls.__required_keys__, *cls.__optional_keys__}
    if not isinstance(hint, type) or (fields := record_fields(cls)) is None:
        return None
    aliases = (field.alias for field in cls.model_fields.values()) if is_pydantic(cls) else ()
    return {*fields, *aliases, *getattr(cls, "__struct_encode_fields__", ())}


def _fit_unsupported(value: Any, hint: Any, path: str) -> Any:
    """The annotation holds, at some depth, one that msgspec refuses. Go down to it."""
    if (inner := bare(hint)) is not hint:
        return fit(value, inner, path)
    origin = typing.get_origin(hint)
    if (fitted := _fit_parts(value, hint, path)) is not NotImplemented:
        return fitted
    if _field_names(hint) is not None:
        return _fit_record(value, hint, path)
    if origin in _COLLECTIONS or origin in _MAPPINGS:
        raise InvalidInput(f"{path}: Expected `{hint}`, got `{type(value).__name__}`")
    return value  # an annotation that nothing can check


def _fit_record(value: Any, cls: Any, path: str) -> Any:
    if not isinstance(value, dict):
        raise InvalidInput(f"{path}: Expected `object`, got `{type(value).__name__}`")
    hints = field_hints(cls)
    spelled = getattr(cls, "__struct_encode_fields__", ())
    renamed = dict(zip(spelled, getattr(cls, "__struct_fields__", ()), strict=True))
    known = _field_names(cls) or ()
    given: dict[Any, Any] = {
        renamed.get(key, key): item for key, item in value.items() if key in known
    }
    if missing := sorted(getattr(cls, "__required_keys__", set()) - given.keys()):
        raise InvalidInput(f"{path}: Object missing required field `{missing[0]}`")
    fields = {name: fit(item, hints[name], f"{path}.{name}") for name, item in given.items()}
    try:
        return cls(**fields)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{path}: {error}") from None


def pydantic_bounds(hint: Any) -> Callable[[Any, str], None] | None:
    """A check of bounds that msgspec ignores, such as `PositiveInt`, if the hint has any."""
    pydantic = sys.modules.get("pydantic")
    if pydantic is None or not _has_bounds(hint):
        return None
    boxed = pydantic.TypeAdapter(list[hint], config={"arbitrary_types_allowed": True})

    def check(value: Any, path: str) -> None:
        try:
            boxed.validate_python([value])  # in a list, since a model takes no outer config
        except pydantic.ValidationError as error:
            raise InvalidInput(f"{path}: {error.errors()[0]['msg']}") from None

    return check


def _has_bounds(hint: Any) -> bool:
    is_bound = type(hint).__module__ in ("annotated_types", "pydantic.fields", "pydantic.types")
    return is_bound or any(map(_has_bounds, typing.get_args(hint)))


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
    return is_path(cls) or is_textual(cls) or is_secret(cls)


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
        if typing.get_origin(hint) in UNIONS:
            return {"anyOf": [json_schema(part, definitions) for part in typing.get_args(hint)]}
        return {}
    definitions.update(named)
    for described in _objects([schema, definitions]):
        _close(described, hint)
    return dict(schema)


def _objects(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict) and schema.get("type") == "object" and "title" in schema:
        yield schema
    if isinstance(schema, dict | list):
        for part in list(schema.values()) if isinstance(schema, dict) else schema:
            yield from _objects(part)


def _close(described: dict[str, Any], hint: Any) -> None:
    """Lists the keys that a record takes. Its properties have only one spelling of each."""
    title = str(described["title"]).partition("[")[0]
    names: set[str] = set()
    for cls in classes_in(hint).values():
        own = getattr(cls, "model_config", {}).get("title") or cls.__name__
        if own.partition("[")[0] == title:
            if (keys := accepted_keys(cls)) is None:
                return
            names.update(keys)
    if names and names.issuperset(described.get("properties", ())):
        described["propertyNames"] = {"enum": sorted(names)}
