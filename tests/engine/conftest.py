import pytest

from perdure import Client
from tests.engine.helpers import restartable


@pytest.fixture
async def engine(db_url):
    async with restartable(db_url) as engine:
        yield engine


@pytest.fixture
async def lone_client(db_url):
    """A client with no worker."""
    async with Client(db_url) as client:
        yield client
