import copy

import pytest

from perdure import Client
from perdure.authoring.registry import registry
from tests.support.processes import Processes


@pytest.fixture(params=["sqlite"])
def db_url(request, tmp_path):
    """The URL of an empty database, once for each kind of database."""
    return f"sqlite:///{tmp_path}/perdure.db"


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
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """What a test defines is forgotten after it, and the developer's settings stay out."""
    monkeypatch.setattr(registry, "_by_name", copy.copy(registry._by_name))
    for name in ("DATABASE_URL", "SERVER_URL", "API_KEY", "LEASE_SECONDS", "LOG_LEVEL"):
        monkeypatch.delenv(f"PERDURE_{name}", raising=False)
