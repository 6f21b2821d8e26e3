"""Settings that come from the environment."""

import os

from perdure.model.errors import InvalidInput
from perdure.model.times import parse_duration, to_seconds

LEASE_SECONDS = 15.0


def lease_seconds() -> float:
    name = "PERDURE_LEASE_SECONDS"
    if not (text := os.environ.get(name)):
        return LEASE_SECONDS
    try:
        return to_seconds(name, parse_duration(text), allow_zero=False)
    except InvalidInput:
        raise InvalidInput(f"{name} must be a number of seconds above 0, not {text!r}") from None
