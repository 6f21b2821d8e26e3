"""Perdure's pytest plugin. It is outside the package so that pytest starts without loading that."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from perdure.testing import Environment


@pytest.fixture
def perdure_env() -> Iterator["Environment"]:
    """A Perdure client, worker and empty in-memory database, on virtual time."""
    from perdure.testing import Environment

    with Environment() as environment:
        yield environment
