"""How each standard type that JSON lacks is spelled in it."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID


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


def _write_bytes(value: bytes) -> str:
    return b64encode(value).decode()


SCALARS: dict[type, Scalar] = {
    float: Scalar("float", repr, float),  # only nan and the infinities need it
    complex: Scalar("complex", repr, complex),
    Decimal: Scalar("decimal", str, Decimal),
    bytes: Scalar("bytes", _write_bytes, b64decode),
    bytearray: Scalar("bytearray", _write_bytes, lambda text: bytearray(b64decode(text))),
    datetime: Scalar("datetime", _write_datetime, _read_datetime),
    date: Scalar("date", date.isoformat, date.fromisoformat),
    time: Scalar("time", time.isoformat, time.fromisoformat),
    timedelta: Scalar(
        "timedelta", lambda v: [v.days, v.seconds, v.microseconds], lambda v: timedelta(*v)
    ),
    range: Scalar("range", lambda v: [v.start, v.stop, v.step], lambda v: range(*v)),
    UUID: Scalar("uuid", str, UUID),
    type(Path()): Scalar("path", str, Path),
    PurePosixPath: Scalar("posixpath", str, PurePosixPath),
    PureWindowsPath: Scalar("windowspath", str, PureWindowsPath),
}
READERS = {scalar.tag: scalar.read for scalar in SCALARS.values()}

_TEXTUAL_MODULES = ("ipaddress", "fractions", "pydantic.networks", "pydantic_core._pydantic_core")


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
