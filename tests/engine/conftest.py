import pytest

from perdure import Client
from tests.engine.helpers import restartable
from tests.remote.carriers import db_url, pytest_generate_tests, sqlite_url  # noqa: F401


@pytest.fixture
async def engine(db_url):  # noqa: F811
    async with restartable(db_url) as engine:
        yield engine


@pytest.fixture
async def lone_client(db_url):  # noqa: F811
    """A client with no worker."""
    async with Client(db_url) as client:
        yield client
