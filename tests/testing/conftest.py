import pytest

from perdure.testing import Environment


@pytest.fixture
def env():
    with Environment() as env:
        yield env
