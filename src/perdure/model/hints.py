"""Reads annotations: of parameters, and of the keys that a record takes as input."""

import inspect
import sys
import typing
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import msgspec

from perdure.model.classes import is_pydantic, record_fields

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    _annotations = inspect.get_annotations

_RESHAPING = ("BeforeValidator", "WrapValidator", "PlainValidator")


def bare(hint: Any) -> Any:
    """The annotation without what only wraps or renames it."""
    if typing.get_origin(hint) in (typing.Annotated, typing.Required, typing.NotRequired):
        return bare(typing.get_args(hint)[0])
    if type(hint).__name__ == "TypeAliasType":
        return bare(hint.__value__)
    return bare(hint.__supertype__) if isinstance(hint, typing.NewType) else hint


def field_hints(cls: type) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        names = getattr(sys.modules.get(base.__module__), "__dict__", {})
        hints |= resolve(_annotations(base), names, {cls.__name__: cls})
    return hints


def resolve(
    written: dict[str, Any], module: dict[str, Any], local: dict[str, Any]
) -> dict[str, Any]:
    """Annotations as types, one by one: a name that only type checkers import is `Any`."""
    hints: dict[str, Any] = dict.fromkeys(written, Any)
    for name, annotation in written.items():
        if annotation is not inspect.Parameter.empty:
            with suppress(NameError, AttributeError, TypeError, SyntaxError):
                holder = SimpleNamespace(__annotations__={name: annotation})
                hints |= typing.get_type_hints(holder, module, local, include_extras=True)
    return hints


def accepted_keys(cls: Any) -> Iterable[str] | None:
    """None for a class that is no record, or that says itself what becomes of other keys."""
    if is_pydantic(cls) and (cls.model_config.get("extra") or _reads_input_itself(cls)):
        return None
    return hints_by_key(cls)


@lru_cache(maxsize=1024)
def hints_by_key(cls: Any) -> dict[str, Any] | None:
    if is_pydantic(cls):
        return _model_hints(cls)
    if hasattr(cls, "__required_keys__"):  # a TypedDict, of `typing` or of its backport
        return field_hints(cls)
    if (fields := record_fields(cls)) is None:
        return None
    hints = field_hints(cls)
    spelled = getattr(cls, "__struct_encode_fields__", fields)
    keys = {key: hints.get(name, Any) for key, name in zip(spelled, fields, strict=True)}
    tag = cls.__struct_config__.tag_field if issubclass(cls, msgspec.Struct) else None
    return keys if tag is None else {tag: Any} | keys


def _model_hints(cls: Any) -> dict[str, Any]:
    if _reads_input_itself(cls):
        return {}
    # A model's own dump has its computed fields.
    config, keys = cls.model_config, dict.fromkeys(cls.model_computed_fields, Any)
    by_name = config.get("validate_by_name") or config.get("populate_by_name")
    validators = [each.info for each in cls.__pydantic_decorators__.field_validators.values()]
    reshaped = {name for info in validators if info.mode != "after" for name in info.fields}
    for name, field in cls.model_fields.items():
        is_reshaped = reshaped & {name, "*"} or any(map(_reshapes, field.metadata))
        hint = Any if is_reshaped else field.annotation
        alias = field.validation_alias if config.get("validate_by_alias", True) else None
        if alias is None or by_name:
            keys[name] = hint
        for choice in getattr(alias, "choices", [alias] if alias else []):
            first, *deeper = getattr(choice, "path", [choice])
            keys[first] = Any if deeper else hint
    return keys


def _reads_input_itself(cls: Any) -> bool:
    validators = cls.__pydantic_decorators__
    return bool(cls.__pydantic_custom_init__ or validators.root_validators) or any(
        each.info.mode != "after" for each in validators.model_validators.values()
    )


def _reshapes(annotation: object) -> bool:
    return type(annotation).__name__ in _RESHAPING


def is_reshaped(hint: Any) -> bool:
    """A validator that sees the input first may give it any other shape."""
    return typing.get_origin(hint) is typing.Annotated and any(map(_reshapes, hint.__metadata__))
