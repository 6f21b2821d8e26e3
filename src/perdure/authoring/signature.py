"""A function's parameters: binding calls to them, and checking input against them."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from perdure.model import codec
from perdure.model.classes import is_default
from perdure.model.errors import InvalidInput, did_you_mean
from perdure.model.hints import resolve
from perdure.model.spelling import refuse_unknown_keys
from perdure.model.typed import fit, json_schema, pydantic_bounds, signature_of

_P = inspect.Parameter
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Signature:
    """The parameters that callers fill: all but the first `skip`, such as `self` and `ctx`."""

    def __init__(self, function: Callable[..., Any], name: str, skip: int = 0) -> None:
        whole = signature_of(function)
        self.name = name
        self._function = inspect.unwrap(function)
        self._signature = whole.replace(parameters=list(whole.parameters.values())[skip:])
        every = self._signature.parameters.values()
        self.parameters = {
            p.name: p for p in every if p.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)
        }
        self._open = any(p.kind is _P.VAR_KEYWORD for p in every)
        self.takes_more_args = any(p.kind is _P.VAR_POSITIONAL for p in every)
        self._positional = [p.name for p in every if p.kind <= _P.POSITIONAL_OR_KEYWORD]
        self._required = {p.name for p in self.parameters.values() if p.default is _P.empty}
        self._by_keyword = {n for n, p in self.parameters.items() if p.kind > _P.POSITIONAL_ONLY}
        self.defaults = {p.name: p.default for p in every if p.default is not _P.empty}
        # A call with this many positional arguments, and no others, needs no further look.
        plain = not self.defaults and len(self._positional) == len(self.parameters)
        self._plain_count = len(self._positional) if plain else -1
        self._locals = _defining_locals(self._function)

    @cached_property
    def hints(self) -> dict[str, Any]:
        """Resolved on first use, when the classes further down the file exist."""
        written = {p.name: p.annotation for p in self._signature.parameters.values()}
        written["return"] = self._signature.return_annotation
        return resolve(written, getattr(self._function, "__globals__", {}), self._locals)

    @cached_property
    def argument_hint(self) -> Any:
        """An annotation that mentions the class of every parameter."""
        return tuple.__class_getitem__(tuple(self.hints.values()))

    @cached_property
    def _bounds(self) -> list[tuple[str, Callable[[Any, str], None]]]:
        return [(n, check) for n in self.parameters if (check := pydantic_bounds(self.hints[n]))]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, without those that equal their defaults."""
        bound = dict(zip(self._positional, args))  # noqa: B905  (a keyword doubles its cost)
        if len(args) == self._plain_count and not kwargs:
            return bound
        bound.update(kwargs)
        if not (
            len(bound) == len(args) + len(kwargs)
            and bound.keys() >= self._required
            and (not kwargs or self._by_keyword.issuperset(kwargs))
        ):
            try:
                bound = dict(self._signature.bind(*args, **kwargs).arguments)
            except TypeError as error:
                raise TypeError(f"{self.name}(): {error}") from None
        for name, default in self.defaults.items():
            if name in bound and is_default(bound[name], default):
                del bound[name]
        return bound

    def as_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, as a run's input."""
        self.bind(args, kwargs)
        if len(args) > len(self._positional):
            raise TypeError(f"{self.name}(): a run's input has no place for *args")
        return dict(zip(self._positional, args, strict=False)) | kwargs

    def check_input(self, data: Mapping[str, Any], is_new: bool = True) -> dict[str, Any]:
        """A run's input with each value as its annotated type."""
        if data.keys() != self.parameters.keys():
            required = [name for name in self.parameters if name in self._required]
            check_keys(self.name, data, None if self._open else self.parameters, required)
        hints, named = self.hints, self.parameters
        try:
            fitted = dict(data)
            for key, value in data.items():
                if key in named and type(value) is not hints[key]:
                    fitted[key] = fit(value, hints[key], key)
                    if is_new:
                        refuse_unknown_keys(value, hints[key], key)
            for name, check in self._bounds:
                if name in fitted:
                    check(fitted[name], name)
            return fitted
        except InvalidInput as error:
            raise InvalidInput(f"{self.name}: input {error}") from None

    def arguments_for(self, data: dict[str, Any]) -> Arguments:
        """A call that passes a checked input."""
        if len(self._by_keyword) == len(self.parameters):
            return (), data
        rest = dict(data)
        only = [p for p in self.parameters.values() if p.kind is _P.POSITIONAL_ONLY]
        return tuple(rest.pop(p.name, p.default) for p in only), rest

    def input_schema(self, *, closed: bool) -> dict[str, Any]:
        definitions: dict[str, Any] = {}
        properties = {n: json_schema(self.hints[n], definitions) for n in self.parameters}
        for name, default in self.defaults.items():
            with suppress(InvalidInput):
                properties[name]["default"] = codec.to_json(default)
        schema = {
            "type": "object",
            "properties": properties,
            "required": [name for name in self.parameters if name in self._required],
            "additionalProperties": self._open or not closed,
        }
        return schema | {"$defs": definitions} if definitions else schema


def check_keys(
    name: str, given: Collection[str], known: Collection[str] | None, required: Collection[str]
) -> None:
    for key in given:
        if known is not None and key not in known:
            raise InvalidInput(f"{name} has no input {key!r:.60}.{did_you_mean(key, known)}")
    if missing := [repr(key) for key in required if key not in given]:
        raise InvalidInput(f"{name} needs the input {', '.join(missing)}")


def _defining_locals(function: Any) -> dict[str, Any]:
    """The classes in scope where a nested function is defined, for annotations that are text."""
    if "<locals>" not in getattr(function, "__qualname__", ""):
        return {}
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("perdure."):
        frame = frame.f_back
    return {name: value for name, value in frame.f_locals.items() if isinstance(value, type)}
