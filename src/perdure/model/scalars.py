"""How each standard type that JSON lacks is spelled in it."""

import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple
from uuid import UUID

from msgspec import convert, to_builtins


class Scalar(NamedTuple):
    tag: str
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def _write_datetime(value: datetime) -> str:
    zone = getattr(value.tzinfo, "key", None)
    return f"{value.isoformat()}[{zone}]" if zone else value.isoformat()


def _read_datetime(text: str) -> datetime:
    stamp, _, zone = text.rstrip("]").partition("[")
    value = datetime.fromisoformat(stamp)
    if not zone:
        return value
    from zoneinfo import ZoneInfo

    # The offset says which of a repeated hour is meant.
    local = value.replace(tzinfo=ZoneInfo(zone))
    return local if local.utcoffset() == value.utcoffset() else local.replace(fold=1)


def _read_path(class_name: str, text: str) -> Any:
    return getattr(import_module("pathlib"), class_name)(text)


_SCALARS: dict[type, Scalar] = {
    float: Scalar("float", repr, float),  # only nan and the infinities need it
    complex: Scalar("complex", repr, complex),
    Decimal: Scalar("decimal", str, Decimal),
    bytes: Scalar("bytes", to_builtins, partial(convert, type=bytes)),  # as base64
    bytearray: Scalar("bytearray", to_builtins, partial(convert, type=bytearray)),
    datetime: Scalar("datetime", _write_datetime, _read_datetime),
    date: Scalar("date", date.isoformat, date.fromisoformat),
    time: Scalar("time", time.isoformat, time.fromisoformat),
    timedelta: Scalar(
        "timedelta", lambda v: [v.days, v.seconds, v.microseconds], lambda v: timedelta(*v)
    ),
    range: Scalar("range", lambda v: [v.start, v.stop, v.step], lambda v: range(*v)),
    UUID: Scalar("uuid", str, UUID),
}
# By name, since pathlib is slow to import.
_PATHS = {
    **dict.fromkeys(["PosixPath", "WindowsPath"], Scalar("path", str, partial(_read_path, "Path"))),
    "PurePosixPath": Scalar("posixpath", str, partial(_read_path, "PurePosixPath")),
    "PureWindowsPath": Scalar("windowspath", str, partial(_read_path, "PureWindowsPath")),
}
READERS = {scalar.tag: scalar.read for scalar in [*_SCALARS.values(), *_PATHS.values()]}

_TEXTUAL_MODULES = ("ipaddress", "fractions", "pydantic.networks", "pydantic_core._pydantic_core")


def is_path(cls: type) -> bool:
    pathlib = sys.modules.get("pathlib")
    return pathlib is not None and issubclass(cls, pathlib.PurePath)


@lru_cache(maxsize=1024)
def scalar_of(cls: type) -> Scalar | None:
    return _PATHS.get(cls.__name__) if is_path(cls) else _SCALARS.get(cls)


def is_textual(cls: type) -> bool:
    """Whether `cls(str(value))` gives the value back: addresses, fractions and URLs."""
    return cls.__module__ in _TEXTUAL_MODULES and not issubclass(cls, BaseException)


class Secret:
    """Stands in for a value of pydantic's secret types in a process that has not imported them."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get_secret_value(self) -> Any:
        return self._value

    def __repr__(self) -> str:
        return "***"


def is_secret(cls: type) -> bool:
    return cls is Secret or (
        cls.__module__ == "pydantic.types" and hasattr(cls, "get_secret_value")
    )
