import os
from contextlib import ExitStack
from functools import cache

import pytest

from perdure import Client
from perdure.authoring.registry import registry
from tests.support.processes import Processes
from tests.support.servers import MissingServer, running_server

DATABASES = ["sqlite", "postgresql", "mysql"]


@pytest.fixture(scope="session")
def servers():
    """`servers(kind)` is a server that all tests share, started on first use."""
    with ExitStack() as stack:

        @cache
        def server(kind):
            behind = server("postgresql") if kind == "pgbouncer" else None
            return stack.enter_context(running_server(kind, durable=False, behind=behind))

        def or_skip(kind):
            try:
                return server(kind)
            except MissingServer as missing:
                return (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))

        yield or_skip


@pytest.fixture
def new_database(servers, tmp_path):
    """`new_database(kind)` is the URL of an empty database that lasts as long as the test."""
    with ExitStack() as stack:

        def new(kind):
            if kind == "sqlite":
                return f"sqlite:///{tmp_path}/perdure.db"
            url = servers(kind).new_database()
            stack.callback(servers(kind).drop_database, url)
            return url

        yield new


@pytest.fixture(params=DATABASES)
def db_url(request, new_database):
    """The URL of an empty database, once for each kind of database."""
    return new_database(request.param)


@pytest.fixture
def sqlite_url(tmp_path):
    """For tests that the kind of database has no bearing on."""
    return f"sqlite:///{tmp_path}/perdure.db"


@pytest.fixture
async def client(db_url):
    async with Client(db_url, auto_start_worker=True) as client:
        yield client


@pytest.fixture
async def sqlite_client(sqlite_url):
    async with Client(sqlite_url, auto_start_worker=True) as client:
        yield client


@pytest.fixture
def processes(tmp_path, new_database):
    """It comes after `new_database`, so that they end before their databases are dropped."""
    with Processes(tmp_path) as processes:
        yield processes


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, request):
    """A test sees what it and its module define, and none of the developer's settings."""
    module = f"{request.module.__name__}:"
    own = {k: [d for d in v if d.origin.startswith(module)] for k, v in registry._by_name.items()}
    monkeypatch.setattr(registry, "_by_name", {key: found for key, found in own.items() if found})
    for name in ("DATABASE_URL", "SERVER_URL", "API_KEY", "LEASE_SECONDS", "LOG_LEVEL"):
        monkeypatch.delenv(f"PERDURE_{name}", raising=False)
