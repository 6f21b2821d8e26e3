"""Checks input against a registered JSON Schema, for a client that lacks the workflow's code."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import msgspec
from jsonschema import Draft202012Validator, FormatChecker, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from perdure.authoring.signature import check_keys
from perdure.model import codec
from perdure.model.errors import InvalidInput
from perdure.model.masking import MASK

_FORMATS = {
    "date-time": datetime,
    "date": date,
    "time": time,
    "duration": timedelta,
    "uuid": UUID,
    "decimal": Decimal,
}


def _parses_as(cls: type, value: object) -> bool:
    return not isinstance(value, str) or msgspec.convert(value, cls) is not None


_formats = FormatChecker(())
for _name, _cls in _FORMATS.items():
    _formats.checks(_name, msgspec.ValidationError)(partial(_parses_as, _cls))


def _check_type(validator: Any, types: Any, value: Any, schema: dict[str, Any]) -> Any:
    """As the worker will judge it: 12.5 is a decimal, and 2.0 is no integer."""
    if schema.get("format") == "decimal":
        types = ["string", "number"]
    return Draft202012Validator.VALIDATORS["type"](validator, types, value, schema)


_types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
_extend: Any = validators.extend
_Validator = _extend(Draft202012Validator, {"type": _check_type}, type_checker=_types)


def check_against_schema(
    name: str, data: dict[str, Any], schema: dict[str, Any], masked: tuple[str, ...]
) -> None:
    known = None if schema["additionalProperties"] else schema["properties"]
    check_keys(name, data, known, schema["required"])
    check_value(f"{name}: input", data, schema, masked)


def check_form(what: str, data: Any, schema: dict[str, Any]) -> None:
    """No data is None where the form allows that, and else a form with no field filled in."""
    try:
        check_value(what, data, schema)
    except InvalidInput:
        if data is not None:
            raise
        check_value(what, {}, schema)


def check_value(what: str, data: Any, schema: dict[str, Any], masked: tuple[str, ...] = ()) -> None:
    # An empty registry, so that a stored schema cannot make us fetch anything.
    validator = _Validator(schema, registry=Registry(), format_checker=_formats)
    try:
        first = next(validator.iter_errors(codec.to_json(data, reveal=True)), None)
    except Unresolvable:
        return  # the worker still checks it against the code
    if first is not None:
        error = best_match([first]) or first
        is_secret = next(iter(error.absolute_path), None) in masked
        message = error.message.replace(repr(error.instance), MASK) if is_secret else error.message
        message = message if len(message) < 200 else f"...{message[-150:]}"
        place = error.json_path.removeprefix("$").removeprefix(".")
        raise InvalidInput(f"{what} {place}".rstrip() + f": {message}")
