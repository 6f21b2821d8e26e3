"""URLs as hosted databases hand them out, and the pool."""

import asyncio
import socket
import sys
from urllib.parse import quote

import pytest

from perdure import Client, InvalidInput, StoreError
from perdure.store.url import parse_url
from tests.store.helpers import SERVERS, name_of, opened
from tests.support.servers import ENCODED_PASSWORD, PASSWORD, free_port, running_server
from tests.support.waiting import eventually


async def works(url):
    async with Client(url) as client:
        return await client.list_workflows() == []


async def refusal(url, error=StoreError):
    with pytest.raises(error) as raised:
        await works(url)
    message = str(raised.value)
    assert not any(text in message for text in ("\n", PASSWORD, ENCODED_PASSWORD, "hunter2"))
    return message


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("postgres://u:p%40%2F@h:1/d", ("u", "p@/", "h", 1, "d")),
        ("postgresql+asyncpg://u:p@s/s#?@h/d", ("u", "p@s/s#?", "h", None, "d")),
        ("mysql+asyncmy://u@server:p@h/d?charset=utf8", ("u@server", "p", "h", None, "d")),
        ("postgresql://u:p@h/d?application_name=a@b", ("u", "p", "h", None, "d")),
        ("postgresql://h:1/d?user=a@b", ("", "", "h", 1, "d")),
        ("mariadb://u@[::1]:2/d", ("u", "", "::1", 2, "d")),
    ],
)
def test_a_url_is_read_as_it_was_meant(url, parts):
    found = parse_url(url)
    assert (found.user, found.password, found.host, found.port, found.database) == parts


async def test_the_options_of_hosted_databases_are_accepted(kind, server_url):
    options = {
        "postgresql": [
            "sslmode=prefer&channel_binding=prefer",
            "ssl=false&pgbouncer=true",
            "options=-c%20search_path%3Dpublic&application_name=shop",
        ],
        "mysql": ["charset=utf8mb4", "charset=latin1&ssl-mode=PREFERRED", "sslmode=prefer"],
    }
    for query in options[kind]:
        assert await works(f"{server_url}?{query}&pool_recycle=60&connect_timeout=20")


async def test_a_socket_path_is_a_host_or_an_option(kind, server, server_url):
    option, path = ("unix_socket", server.socket) if kind == "mysql" else ("host", server.folder)
    assert await works(server_url.replace("127.0.0.1", quote(str(path), safe="")))
    assert await works(f"{server_url.replace('127.0.0.1', '')}?{option}={path}")


async def test_postgresql_takes_several_hosts_and_its_database_as_options(servers, new_database):
    name, server = name_of(new_database("postgresql")), servers("postgresql")
    hosts = f"host=127.0.0.1,127.0.0.1&port={free_port()},{server.port}"
    assert await works(f"postgresql://perdure:{ENCODED_PASSWORD}@?{hosts}&dbname={name}")
    assert server.sql("SELECT count(*) FROM perdure_schema", name) == [(1,)]


@pytest.mark.parametrize("kind", SERVERS)
async def test_a_closed_port_gives_one_line(kind):
    for host in "127.0.0.1", "[::1]":
        address = f"{host}:{free_port()}/shop"
        message = await refusal(f"{kind}://me:hunter2@{address}")
        assert message.startswith(f"cannot connect to the database {kind}://me@{address}: ")


async def test_a_silent_server_is_given_up_after_connect_timeout(kind):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{kind}://me:hunter2@127.0.0.1:{silent.getsockname()[1]}/shop?connect_timeout=1"
        assert "did not answer in time" in await refusal(url)


async def test_a_wrong_password_or_database_gives_one_line(server_url):
    assert "password" in await refusal(server_url.replace(ENCODED_PASSWORD, "hunter2"))
    assert "_missing" in (await refusal(f"{server_url}_missing")).rpartition(": ")[2]


@pytest.mark.parametrize(
    ("kind", "query", "named"),
    [
        ("postgresql", "sslmod=require", "Did you mean 'sslmode'"),
        ("postgresql", "sslmode=maybe", "sslmode"),
        ("postgresql", "port=five", "five"),
        ("postgresql", "sslrootcert=missing.pem", "sslrootcert names no file"),
        ("postgresql", "pool_size=0", "pool_size"),
        ("mysql", "ssl-mode=maybe", "ssl-mode"),
        ("mysql", "ssl_ca=missing.pem", "ssl_ca names no file"),
        ("mysql", "pool_recycle=nan", "pool_recycle"),
    ],
)
async def test_a_wrong_option_is_named(kind, query, named):
    url = f"{kind}://me:hunter2@127.0.0.1:{free_port()}/shop?{query}"
    assert named in await refusal(url, InvalidInput)


@pytest.mark.parametrize(("extra", "driver"), [("postgres", "asyncpg"), ("mysql", "asyncmy")])
async def test_a_missing_extra_is_named(extra, driver, monkeypatch):
    monkeypatch.delitem(sys.modules, f"perdure.store.sql.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, driver, None)
    assert f"perdure[{extra}]" in await refusal(f"{extra}://me@127.0.0.1:{free_port()}/shop")


async def test_required_tls_is_never_dropped(new_database):
    assert "rejected SSL" in await refusal(f"{new_database('postgresql')}?sslmode=require")
    # MySQL makes itself a certificate, so there it is the check that fails.
    assert "cannot connect" in await refusal(f"{new_database('mysql')}?ssl-mode=VERIFY_CA")


async def test_tls_is_used_and_checked_as_the_url_says(kind, server):
    with running_server(kind, durable=False, tls=True) as secured:
        url = secured.new_database()
        trust = f"{'ssl_ca' if kind == 'mysql' else 'sslrootcert'}={secured.certificate}"
        cipher = {
            "postgresql": "SELECT 1, cipher FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
            "mysql": "SHOW SESSION STATUS LIKE 'Ssl_cipher'",
        }[kind]
        for query, encrypted in [
            ("", True),
            ("sslmode=require", True),
            (f"sslmode=verify-full&{trust}", True),
            ("sslmode=disable", False),
        ]:
            async with opened(f"{url}?{query}") as store:
                rows = await store.database.read(lambda session: session.fetch(cipher))
                assert bool(rows[0][1]) is encrypted, query
        misnamed = url.replace("127.0.0.1", "localhost")
        assert await works(f"{misnamed}?sslmode=verify-ca&{trust}")
        assert "certificate" in await refusal(f"{misnamed}?sslmode=verify-full&{trust}")
        assert "certificate" in await refusal(
            f"{url}?sslmode=verify-full", (StoreError, InvalidInput)
        )


async def test_the_pool_keeps_to_its_size_and_closes(server, server_url):
    async with Client(f"{server_url}?pool_size=2") as client:
        await asyncio.gather(*(client.list_workflows() for _ in range(50)))
        assert len(server.sessions(name_of(server_url))) == 2
    await eventually(lambda: not server.sessions(name_of(server_url)))


async def test_the_pool_replaces_old_connections(server, server_url):
    async with Client(f"{server_url}?pool_recycle=1") as client:
        first = set(server.sessions(name_of(server_url)))

        async def replaced():
            await client.list_workflows()
            return set(server.sessions(name_of(server_url))) - first

        await eventually(replaced)


async def test_a_url_that_requires_channel_binding_authenticates_the_server(servers, monkeypatch):
    servers("postgresql")
    with running_server("postgresql", durable=False, tls=True) as secured:
        url = secured.new_database()
        strict = ["sslmode=require&channel_binding=require", "sslrootcert=system"]
        for query in strict:
            assert "certificate verify failed" in await refusal(f"{url}?{query}")
        assert await works(f"{url}?channel_binding=require&sslrootcert={secured.certificate}")
        monkeypatch.setenv("SSL_CERT_FILE", str(secured.certificate))
        for query in strict:
            assert await works(f"{url}?{query}")
