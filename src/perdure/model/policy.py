"""When a failure is tried again."""

import random
from dataclasses import dataclass

from perdure.model.errors import (
    BusinessError,
    InvalidArguments,
    InvalidInput,
    JournalTooLong,
    OutcomeUnknown,
    UnstorableValue,
)
from perdure.model.times import Duration, to_seconds

_NEVER_RETRIED = (BusinessError, OutcomeUnknown, InvalidArguments, UnstorableValue, JournalTooLong)
_jitter = random.SystemRandom()


@dataclass(frozen=True)
class RetryPolicy:
    """Exponential backoff. `max_retries` excludes the first attempt."""

    max_retries: int = 3
    initial_delay: Duration = 1.0
    max_delay: Duration = 60.0
    backoff_multiplier: float = 2.0
    jitter: bool = True
    jitter_factor: float = 0.1
    no_retry: tuple[type[BaseException], ...] = ()

    def __post_init__(self) -> None:
        for field in ("initial_delay", "max_delay"):
            object.__setattr__(self, field, to_seconds(field, getattr(self, field)))
        given: object = self.no_retry
        classes = tuple(given) if isinstance(given, list | tuple | set) else (given,)
        object.__setattr__(self, "no_retry", classes)
        if not all(isinstance(c, type) and issubclass(c, BaseException) for c in classes):
            raise InvalidInput(f"no_retry must hold exception classes, not {given!r}")
        if not isinstance(self.max_retries, int) or self.max_retries < 0:
            raise InvalidInput(f"max_retries must be 0 or more, not {self.max_retries!r}")
        if not self.backoff_multiplier >= 1:
            raise InvalidInput(f"backoff_multiplier must be 1 or more: {self.backoff_multiplier}")
        if not 0 <= self.jitter_factor <= 1:
            raise InvalidInput(f"jitter_factor must be from 0 to 1, not {self.jitter_factor}")

    def delay_after(self, error: BaseException, failures: int) -> float | None:
        """Seconds to wait after the `failures`-th failure, or None if that was the last try."""
        if failures > self.max_retries or self._is_final(error):
            return None
        first, most = (to_seconds("delay", d) for d in (self.initial_delay, self.max_delay))
        try:
            delay = min(first * float(self.backoff_multiplier) ** (failures - 1), most)
        except OverflowError:
            delay = most if first else 0.0
        if self.jitter:
            spread = delay * self.jitter_factor
            return _jitter.uniform(delay - spread, min(delay + spread, most))
        return delay

    def _is_final(self, error: BaseException) -> bool:
        # A TaskGroup wraps its errors, and a retry would repeat every one of them.
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        is_listed = isinstance(error, _NEVER_RETRIED + self.no_retry)
        return is_listed or any(map(self._is_final, members))


NO_RETRIES = RetryPolicy(max_retries=0)
