"""`perdure server` and `perdure keys`, and the other verbs through a server."""

import asyncio
import re
import signal
import socket

import pytest

from perdure import Client
from perdure.server import create_app, running
from tests.cli.conftest import Cli
from tests.server.conftest import as_key, http, refusal
from tests.support.api import start_server
from tests.support.waiting import eventually


@pytest.fixture
def cli(processes):
    return Cli(processes)


async def test_verbs_work_through_a_server_as_on_the_database(cli, sqlite_url):
    server = await start_server(cli.processes, sqlite_url, "--no-worker")
    key = cli("--server", server.url, "keys", "create", "root", "--role", "ADMIN").stdout.strip()
    remote = "--server", server.url, "--api-key", key
    worker = cli.start("worker", *remote, "--group", "blue", "--import-workflows", "flows.py")
    await eventually(lambda: "is serving" in worker.log.read_text())
    started = cli(*remote, "start", "total", "--input", '{"a": 2}', "--run-id", "a/b", "--wait")
    assert started.stdout.split() == ["a/b", '{"total":', "3}"]
    env = {"PERDURE_SERVER_URL": server.url, "PERDURE_API_KEY": key}
    status = "status", "a/b", "--json"
    assert cli.json(*status, env=env) == cli.json(*status, "--db", sqlite_url)
    async with Client(sqlite_url) as client:
        assert [(w.group_id, w.remote) for w in await client.list_workers()] == [("blue", True)]
    failed = cli(*remote, "run", "flows.py:brittle", code=1).stderr
    assert f"--server {server.url} --api-key KEY resume" in failed
    assert cli("keys", "list", env=env).stdout.splitlines()[1].split()[:2] == ["root", "admin"]
    cli("keys", "revoke", "root", env=env)
    assert "revoked" in cli.refusal("list", env=env, code=1)
    assert key not in failed + worker.log.read_text() + server.log.read_text()


@pytest.mark.parametrize("is_patient", [True, False])
async def test_a_signal_drains_the_worker_and_a_second_cuts_that_short(cli, sqlite_url, is_patient):
    options = "--import-workflows", "flows.py", "--drain-timeout", "10m"
    server = await start_server(cli.processes, sqlite_url, *options)
    async with http(server.url) as api, Client(sqlite_url) as client:
        await api.post("/workflows/gated/run", json={"run_id": "r"})
        await eventually((cli.folder / "reached").exists)
        server.terminate()
        await eventually(lambda: "waiting for 1 running step" in server.log.read_text())
        if is_patient:
            (cli.folder / "open").touch()
        else:
            server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0 and "Traceback" not in server.log.read_text()
        run = await client.get_workflow_status("r")
        assert (run.steps[1].status == "SUCCESS") == is_patient and run.status != "CANCELLED"
        assert await client.list_workers() == []


async def test_the_first_start_on_a_public_address_shows_an_admin_key(sqlite_url, monkeypatch):
    # It is told that the address is public, and listens on loopback.
    listen, shown = running._listen, []
    monkeypatch.setattr(running, "_listen", lambda _, port: listen("127.0.0.1", port))
    for _ in range(2):
        urls = []
        monkeypatch.setattr(running.log, "info", lambda _, url, urls=urls: urls.append(url))
        task = asyncio.create_task(
            running.serve(create_app(sqlite_url), "0.0.0.0", 0, shown.append)
        )
        async with http((await eventually(urls.copy))[0].replace("0.0.0.0", "127.0.0.1")) as api:
            (key,) = shown
            refusal(await api.get("/runs"), 401)
            assert (await api.get("/keys", headers=as_key(key))).json()[0]["role"] == "admin"
        task.cancel()
        await task


async def test_reload_serves_the_changed_code(cli, sqlite_url):
    source = "from perdure import workflow\n@workflow\nasync def word(): return {!r}\n"
    cli.processes.write("app.py", source.format("old"))
    server = await start_server(cli.processes, sqlite_url, "--reload", "--import-workflows", "app")
    try:
        cli.processes.write("app.py", source.format("newer"))
        (url,) = await eventually(lambda: re.findall(r"on (http\S+)\n", server.log.read_text())[1:])
        async with Client(server_url=url) as client:
            assert await client.run_workflow("word") == "newer"
    finally:
        server.terminate()
        assert server.wait(30) == 0


def test_a_server_that_cannot_start_says_why_in_one_line(cli, sqlite_url):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = str(taken.getsockname()[1])
        closed = f"postgresql://app:hunter2@127.0.0.1:{port}/orders"
        said = cli.refusal("--db", closed, "server", "--port", "0", code=1)
        assert "orders" in said and "hunter2" not in said
        taken.listen()
        assert "in use" in cli.refusal("--db", sqlite_url, "server", "--port", port, code=1)


def test_only_the_server_verb_needs_the_extra(cli):
    without = "import sys; sys.modules['fastapi'] = None; from perdure.cli import main; main()"
    assert cli.processes.run("-c", without, "keys", "create", "app").stdout.startswith("pdk_")
    done = cli.processes.run("-c", without, "server")
    assert done.returncode == 1 and "perdure[server]" in done.stderr
    assert len(done.stderr.splitlines()) == 1
