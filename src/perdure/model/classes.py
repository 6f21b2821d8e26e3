"""Names, fields and look-up of users' classes. Stored data never causes an import."""

import dataclasses
import os
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import msgspec

NO_DEFAULT: Any = object()
# Stands for a field that an instance lacks.
UNSET: Any = object()
_set = object.__setattr__

# Classes that no module attribute leads to, such as those defined in a function.
_named_here: WeakValueDictionary[str, type] = WeakValueDictionary()


def _script_name() -> str:
    """The name under which another process would import the running script."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return _stem(getattr(main, "__file__", "__main__"))


@lru_cache(maxsize=1)
def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def class_name(cls: type) -> str:
    module = _script_name() if cls.__module__ == "__main__" else cls.__module__
    name = f"{module}:{cls.__qualname__}"
    if _named_here.get(name) is not cls:
        _named_here[name] = cls
    return name


def find_class(name: str, hint: Any = Any) -> type | None:
    """The class of that name or, if it has moved, its namesake that `hint` mentions."""
    module, _, qualname = name.partition(":")
    mentioned = {} if hint is Any else classes_in(hint)
    if cls := mentioned.get(name):
        return cls
    found: Any = sys.modules.get("__main__" if module == _script_name() else module)
    for part in qualname.split("."):
        # Not getattr: a module's own __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else _named_here.get(name) or mentioned.get(qualname)


def find_exception(name: str) -> type[BaseException] | None:
    found = find_class(name)
    if found is None and "<locals>" in name:
        found = next((c for c in _descendants(BaseException) if class_name(c) == name), None)
    return found if found and issubclass(found, BaseException) else None


def _descendants(cls: type) -> Iterator[type]:
    child: type
    for child in reversed(type.__subclasses__(cls)):
        yield child
        yield from _descendants(child)


def classes_in(hint: Any) -> dict[str, type]:
    try:
        return _classes_in(hint)
    except TypeError:  # an annotation that cannot be hashed
        return _classes_in.__wrapped__(hint)


@lru_cache(maxsize=1024)
def _classes_in(hint: Any) -> dict[str, type]:
    found: dict[str, type] = {}
    todo = [hint]
    while todo:
        each = todo.pop()
        todo += [*typing.get_args(each), *filter(None, [typing.get_origin(each)])]
        if isinstance(each, type) and class_name(each) not in found:
            found[class_name(each)] = each
            found.setdefault(each.__qualname__, each)
            if is_pydantic(each):
                todo += [f.annotation for f in typing.cast(Any, each).model_fields.values()]
            else:
                with suppress(NameError, TypeError):
                    todo += typing.get_type_hints(each).values()
    return found


def is_pydantic(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


@lru_cache(maxsize=1024)
def record_fields(cls: Any) -> dict[str, Any] | None:
    """Each field of a record class with its fixed default, or None for any other class."""
    if dataclasses.is_dataclass(cls):
        return {f.name: _unless(dataclasses.MISSING, f.default) for f in dataclasses.fields(cls)}
    if issubclass(cls, msgspec.Struct):
        names, defaults = cls.__struct_fields__, cls.__struct_defaults__
        padded = [msgspec.NODEFAULT] * (len(names) - len(defaults)) + list(defaults)
        return {n: _unless(msgspec.NODEFAULT, d) for n, d in zip(names, padded, strict=True)}
    if is_pydantic(cls):
        return {
            n: NO_DEFAULT if f.is_required() else f.default for n, f in cls.model_fields.items()
        }
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        named: Any = cls
        return {name: named._field_defaults.get(name, NO_DEFAULT) for name in named._fields}
    return None


def _unless(missing: object, default: object) -> object:
    return NO_DEFAULT if default is missing else default


def is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


_Values = dict[str, Any]


@lru_cache(maxsize=1024)
def record_builder(cls: Any) -> Callable[[_Values, _Values], Any] | None:
    """Makes instances from their fields and extras, without validating or deriving them again."""
    if (fields := record_fields(cls)) is None:
        return None
    if is_pydantic(cls):
        return partial(_build_model, cls, fields)
    if issubclass(cls, msgspec.Struct):
        return partial(_build_struct, cls, fields)
    build: Any = _build_tuple if issubclass(cls, tuple) else _build_dataclass
    return partial(build, cls, fields)


def _known(fields: _Values, values: _Values) -> _Values:
    """The class may have lost fields since the values were stored."""
    return (
        values if values.keys() <= fields.keys() else {n: values[n] for n in values if n in fields}
    )


def _build_model(cls: Any, fields: _Values, values: _Values, extra: _Values) -> Any:
    is_plain = not (extra or cls.__pydantic_post_init__ or cls.__pydantic_root_model__)
    if is_plain and list(values) == list(fields):
        # As unpickling does it, in a third of the time that `model_construct` takes.
        model = cls.__new__(cls)
        _set(model, "__dict__", values)
        _set(model, "__pydantic_fields_set__", set(values))
        _set(model, "__pydantic_extra__", {} if cls.model_config.get("extra") == "allow" else None)
        _set(model, "__pydantic_private__", None)
        return model
    values = _known(fields, values)
    if missing := [n for n, d in fields.items() if d is NO_DEFAULT and n not in values]:
        raise TypeError(f"missing field {missing[0]!r}")
    model = cls.model_construct(_fields_set=set(extra.get("set", values)), **values)
    vars(model).update(values)  # as they were before `model_post_init` ran again
    if model.__pydantic_extra__ is not None:
        model.__pydantic_extra__.update(extra.get("extra", {}))
    if model.__pydantic_private__ is not None:
        model.__pydantic_private__.update(extra.get("private", {}))
    return model


def _build_struct(cls: Any, fields: _Values, values: _Values, _: _Values) -> Any:
    values = _known(fields, values)
    struct = cls(**values)
    for name, value in values.items():  # as they were before `__post_init__` ran again
        msgspec.structs.force_setattr(struct, name, value)
    return struct


def _build_tuple(cls: Any, fields: _Values, values: _Values, _: _Values) -> Any:
    named = next(base for base in cls.__mro__ if "_fields" in vars(base))
    return tuple.__new__(cls, named(**_known(fields, values)))


def _build_dataclass(cls: Any, fields: _Values, values: _Values, extra: _Values) -> Any:
    if values.keys() != fields.keys():
        values = dict(_known(fields, values))
        for field in dataclasses.fields(cls):
            if field.name not in values and (make := _default_of(field)):
                values[field.name] = make()
    instance = object.__new__(cls)
    for name, value in (extra | values if extra else values).items():
        _set(instance, name, value)
    return instance


def _default_of(field: dataclasses.Field[Any]) -> Callable[[], Any] | None:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory
    if field.default is not dataclasses.MISSING:
        return lambda: field.default
    if field.init:
        raise TypeError(f"missing field {field.name!r}")
    return None  # it may never have been set
