"""An error as the journal keeps it."""

import traceback
from typing import Any, Self

from msgspec import Raw, Struct

from perdure.model import codec
from perdure.model.errors import ActivityAborted, UnstorableValue
from perdure.model.exceptions import error_message, readable

_NONE = Raw(b"null")


class Failure(Struct, array_like=True, frozen=True):
    """Its text stays readable when its class no longer exists."""

    type: str
    message: str
    traceback: str
    data: Raw
    # `data` without the secrets of the run that it ended, if it held any.
    masked: Raw = _NONE

    @classmethod
    def of(cls, error: BaseException) -> Self:
        name, message = type(error).__name__, error_message(error)
        trace = readable("".join(traceback.format_exception(error)))
        try:
            data = codec.dump(error)
        except UnstorableValue:
            data = codec.dump(ActivityAborted(f"{name}: {message}"))
        return cls(name, message, trace, Raw(data))

    @property
    def summary(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @property
    def shown(self) -> Raw:
        return self.data if self.masked == _NONE else self.masked

    def rebuild(self, *, masked: bool = False) -> Exception:
        error: Any = codec.load(self.shown if masked else self.data, strict=False)
        # A future cannot carry StopIteration, and the others would stop the caller's own task.
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            return error
        return ActivityAborted(f"{self.type}: {error}" if masked else self.summary)
