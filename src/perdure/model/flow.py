"""Limits that hold across the fleet."""

from dataclasses import dataclass

from perdure.model.errors import InvalidInput
from perdure.model.times import Duration, to_seconds


@dataclass(frozen=True, kw_only=True)
class Limits:
    """At most `concurrency` at once, `per_key` with one key, and `rate` starts in any `per`.

    A workflow counts from its start to its end, waits included; an activity, for each attempt.
    """

    concurrency: int | None = None
    per_key: int | None = None
    rate: int | None = None
    per: Duration = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "per", to_seconds("per", self.per, allow_zero=False))
        given = {name: getattr(self, name) for name in ("concurrency", "per_key", "rate")}
        if all(value is None for value in given.values()):
            raise InvalidInput("Limits needs one of concurrency, per_key and rate")
        for name, value in given.items():
            if value is not None and (type(value) is not int or not 1 <= value < 2**31):
                raise InvalidInput(f"{name} must be a whole number, 1 or more, not {value!r:.60}")


def check_limits(limits: Limits | None) -> Limits | None:
    if limits is None or isinstance(limits, Limits):
        return limits
    raise InvalidInput(
        f"limits must be a Limits, such as Limits(concurrency=5), not {limits!r:.60}"
    )
