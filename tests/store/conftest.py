import pytest

from tests.store.helpers import SERVERS, opened


@pytest.fixture(params=["sqlite", *SERVERS, "pgbouncer"])
def any_url(request, new_database):
    return new_database(request.param)


@pytest.fixture
async def store(any_url):
    async with opened(any_url) as store:
        yield store


@pytest.fixture(params=SERVERS)
def kind(request):
    return request.param


@pytest.fixture
def server(kind, servers):
    return servers(kind)


@pytest.fixture
def server_url(kind, new_database):
    return new_database(kind)
