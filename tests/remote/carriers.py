"""Runs the tests of another folder again, with their clients and workers behind a server.

A folder's conftest.py imports the three public names below. A test still gets a database's URL, but
each `Client` and `Worker` that it makes with that URL goes to a server, with a key of its own role.
By default a fixed share of the tests does that; with PERDURE_TEST_REMOTE=all, every one.
"""

from contextlib import contextmanager
from zlib import crc32

import pytest

from perdure.store.url import locate
from tests.conftest import DATABASES
from tests.remote.hosting import EVERYTHING, Server
from tests.remote.traffic import Traffic

_ONE_IN = {"http": 12, "kafka": 24}


def pytest_generate_tests(metafunc):
    name = "db_url" if "db_url" in metafunc.fixturenames else "sqlite_url"
    if name in metafunc.fixturenames:
        test = metafunc.definition.name
        chosen = [
            c for c, n in _ONE_IN.items() if EVERYTHING or crc32(f"{c}{test}".encode()) % n == 0
        ]
        direct = DATABASES if name == "db_url" else ["sqlite"]
        metafunc.parametrize(name, direct + chosen, indirect=True)


@pytest.fixture
def db_url(request, new_database, tmp_path, monkeypatch):
    with _reached(request.param, new_database, tmp_path, monkeypatch) as url:
        yield url


@pytest.fixture
def sqlite_url(request, new_database, tmp_path, monkeypatch):
    with _reached(getattr(request, "param", "sqlite"), new_database, tmp_path, monkeypatch) as url:
        yield url


@contextmanager
def _reached(way, new_database, folder, monkeypatch):
    if way in DATABASES:
        yield new_database(way)
        return
    url, traffic = new_database("sqlite"), Traffic(monkeypatch, own_groups=True)
    with Server(url, folder, way) as server:
        for role, module in ("client", "client.base"), ("worker", "worker.worker"):

            def by_server(*given, role=role):
                found = locate(*given)
                is_ours = found == locate(url, None, None)
                return locate(None, server.url, server.keys[role]) if is_ours else found

            monkeypatch.setattr(f"perdure.{module}.locate", by_server)
        yield url
    assert "Traceback" not in server.log.read_text()
    if way == "kafka" and traffic.by_http["claim"]:
        assert traffic.by_kafka["claim"], "no task came through Kafka"
