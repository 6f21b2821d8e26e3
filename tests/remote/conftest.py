import pytest

from perdure import Client
from tests.remote.hosting import EVERYTHING, Server


@pytest.fixture(params=["http", "kafka"] if EVERYTHING else ["http"])
def carrier(request):
    return request.param


@pytest.fixture
def server(sqlite_url, tmp_path):
    with Server(sqlite_url, tmp_path) as server:
        yield server


@pytest.fixture
async def admin(server):
    async with Client(**server.access("admin")) as client:
        yield client
