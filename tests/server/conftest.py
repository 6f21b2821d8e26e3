import logging
from contextlib import asynccontextmanager
from functools import cache

import httpx
import pytest

from perdure import Client, Worker
from tests.support.api import local_server

ROLES = ("admin", "client", "worker", "viewer")
# Making one takes longer than most of these tests.
_tls = cache(httpx.create_ssl_context)


def http(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.AsyncClient(
        base_url=url, headers=headers, timeout=30, trust_env=False, verify=_tls()
    )


def as_key(key):
    return {"Authorization": f"Bearer {key}"}


def refusal(response, status):
    """The text of an error, which has the one shape."""
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error", "detail"}
    return response.json()["detail"]


@asynccontextmanager
async def serving(db_url, **options):
    """HTTP to a server with a worker. It has the server's `url`, and a `client` on its database."""
    async with (
        local_server(db_url, worker=Worker(db_url), **options) as url,
        Client(db_url) as client,
        http(url) as api,
    ):
        api.url, api.client = url, client
        yield api


@pytest.fixture
async def api(sqlite_url):
    async with serving(sqlite_url) as api:
        yield api


@pytest.fixture
async def keys(api):
    return {role: await api.client.create_key(role, role) for role in ROLES}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_request_crashes(caplog):
    caplog.set_level(logging.INFO, "perdure")
    yield
    records = caplog.get_records("call") + caplog.get_records("teardown")
    assert not [r for r in records if r.name.startswith("uvicorn") and r.levelno >= logging.ERROR]
