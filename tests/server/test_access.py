import asyncio
import re
from urllib.parse import quote

import httpx
import pytest
from pydantic import SecretStr

from perdure import Client, InvalidInput, Worker, activity, query, update, workflow
from perdure.model.errors import AccessDenied, KeyNotFound, StoreError
from perdure.model.limits import MAX_PAYLOAD_BYTES
from perdure.server import create_app
from tests.server.conftest import ROLES, as_key, http, refusal, serving
from tests.support.api import local_server
from tests.support.waiting import eventually, reaches

TOKEN = "s3cr3t-token-123"
FOREIGN = [
    {"Host": "example.com"},
    {"Host": "localhost.example.com"},
    {"Host": "127.0.0.1.example.com:8080"},
    {"Host": "[::1"},
    {"Host": "example.com", "Origin": "http://example.com", "Sec-Fetch-Site": "same-origin"},
    {"Origin": "https://example.com"},
    {"Origin": "http://127.0.0.1:1"},
    {"Origin": "null"},
    {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
    {"Sec-Fetch-Site": "same-site"},
    {"Forwarded": "for=127.0.0.1"},
    {"Via": "1.1 proxy"},
    {"X-Forwarded-For": "127.0.0.1"},
    {"X-Forwarded-Port": "443"},
    {"X-Real-IP": "127.0.0.1"},
    {"CF-Connecting-IP": "127.0.0.1"},
]


@pytest.fixture
def job():
    @workflow
    async def job(ctx):
        return "done"


async def test_another_site_or_a_proxy_starts_nothing_without_a_key(job, api):
    key = await api.client.create_key("app")
    for headers in FOREIGN:
        assert "API key" in refusal(await api.post("/workflows/job/run", headers=headers), 403)
    assert await api.client.list_workflows() == []
    for headers in FOREIGN:
        response = await api.post("/workflows/job/run", headers=headers | as_key(key))
        assert response.status_code == 202, headers


async def test_the_servers_own_pages_and_names_need_no_key(job, api):
    for host in "localhost:8080", "LOCALHOST", "127.0.0.1:9", "[::1]:8080":
        own = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
        assert (await api.post("/workflows/job/run", headers=own)).status_code == 202
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert (await api.get("/docs", headers=link)).status_code == 200
    refusal(await api.get("/runs", headers=link | {"Sec-Fetch-Mode": "no-cors"}), 403)


async def test_a_caller_on_another_machine_is_never_local(sqlite_url):
    app = create_app(sqlite_url, trust_local=True)
    in_memory = httpx.ASGITransport(app, client=("192.0.2.1", 4000))
    async with app.router.lifespan_context(app), httpx.AsyncClient(transport=in_memory) as api:
        refusal(await api.get("http://localhost/runs"), 401)


async def test_the_first_admin_key_locks_the_door_for_good(api):
    await api.post("/keys", json={"name": "app"})
    assert (await api.get("/runs")).status_code == 200
    await api.client.create_key("root", "admin")
    response = await api.get("/runs")
    assert "Bearer" in refusal(response, 401) and response.headers["WWW-Authenticate"] == "Bearer"
    await api.client.revoke_key("root")
    async with local_server(f"sqlite:///{api.client._url}") as restarted:
        refusal(await api.get(f"{restarted}/runs"), 401)


async def test_a_key_works_on_every_server_of_a_database_until_it_is_revoked(job, db_url):
    names = ["App/1", "app/1", "app/1 ", "é" * 200]
    async with serving(db_url) as api, local_server(db_url) as second, http(second) as other:
        made = [(await api.post("/keys", json={"name": name})).json()["key"] for name in names]
        assert "already" in refusal(await other.post("/keys", json={"name": names[0]}), 422)
        for name, key in zip(names, made, strict=True):
            run = (await other.post("/workflows/job/run", headers=as_key(key))).json()
            result = await api.get(f"/runs/{run['run_id']}/result", headers=as_key(key))
            assert result.json() == {"result": "done"}
            assert (await api.delete(f"/keys/{quote(name, safe='')}")).status_code == 204
            assert "revoked" in refusal(await api.get("/runs", headers=as_key(key)), 401)

        async def refused():
            return (await other.get("/runs", headers=as_key(made[-1]))).status_code == 401

        await eventually(refused)
        assert (await api.post("/keys", json={"name": names[0]})).json()["key"] not in made
        listed = (await other.get("/keys")).json()
        assert [key["revoked_at"] is None for key in listed].count(True) == 1 and len(listed) == 5


async def test_a_key_is_shown_once_and_not_stored(api, tmp_path, caplog):
    key = (await api.post("/keys", json={"name": "root", "role": "admin"})).json()["key"]
    (listed,) = (await api.get("/keys", headers=as_key(key))).json()
    assert listed.keys() == {"name", "role", "queues", "created_at", "revoked_at"}
    assert key not in refusal(await api.get("/runs", headers=as_key(key + "x")), 401)
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("perdure.db*") if file.is_file())
    assert b"root" in stored and key.encode() not in stored and key not in caplog.text


async def test_a_key_that_makes_no_sense_is_refused(sqlite_client):
    for role, queues, said in (
        ("root", None, "admin"),
        ("client", "a", "only"),
        ("worker", [], "one"),
    ):
        with pytest.raises(InvalidInput, match=said):
            await sqlite_client.create_key("k", role, queues=queues)
    with pytest.raises(KeyNotFound):
        await sqlite_client.revoke_key("k")


async def test_a_client_is_held_to_its_role(job, api, keys):
    with pytest.raises(AccessDenied, match="needs an API key"):
        await Client(server_url=api.url).list_workflows()
    async with Client(server_url=api.url, api_key=keys["viewer"]) as viewer:
        assert await viewer.list_workflows() == []
        for call in viewer.start_workflow("job"), viewer.create_key("mine", "admin"):
            with pytest.raises(AccessDenied, match="viewer"):
                await call
    assert await api.client.list_workflows() == []


async def test_the_docs_need_no_other_site_and_take_the_key_as_a_password(api, keys):
    assert (await api.get("/docs")).headers["WWW-Authenticate"].startswith("Basic")
    typed = ("anyone", keys["viewer"])
    page = (await api.get("/docs", auth=typed)).text
    needed = re.findall(r"""(?:src=|href=|url: )["'](.*?)["']""", page)
    assert len(needed) == 4 and "//" not in "".join(needed) and '"validatorUrl": null' in page
    for path in needed:
        assert (await api.get(f"/{path}", auth=typed)).status_code == 200
    refusal(await api.get("/docs/..%2F__init__.py", auth=typed), 404)
    refusal(await api.get("/docs", headers={"Authorization": "Basic /w=="}), 401)
    refusal(await api.get("/runs", auth=typed), 401)


async def send_raw(api, head, pieces=()):
    reader, writer = await asyncio.open_connection("127.0.0.1", api.base_url.port)
    writer.write(f"POST /workflows/job/run HTTP/1.1\r\nHost: localhost\r\n{head}\r\n\r\n".encode())
    writer.writelines(pieces)
    try:
        return await reader.readline()
    finally:
        writer.close()


async def test_a_body_past_the_limit_is_refused_before_it_is_sent(job, api):
    declared = f"Content-Length: {MAX_PAYLOAD_BYTES + 1}"
    assert b" 413 " in await send_raw(api, declared)
    assert b" 413 " in await send_raw(api, f"{declared}\r\nExpect: 100-continue")
    endless = [b"100000\r\n" + b" " * 0x100000 + b"\r\n"] * 17
    assert b" 413 " in await send_raw(api, "Transfer-Encoding: chunked", endless)
    response = await api.post("/workflows/job/run", content=b" " * MAX_PAYLOAD_BYTES)
    assert response.status_code == 202 and len(await api.client.list_workflows()) == 1


async def test_a_body_that_is_cut_off_starts_nothing(job, sqlite_url):
    async with serving(sqlite_url) as api:
        reader, writer = await asyncio.open_connection("127.0.0.1", api.base_url.port)
        writer.write(b"POST /workflows/job/run HTTP/1.1\r\nHost: localhost\r\n")
        writer.write(b"Content-Length: 9\r\nExpect: 100-continue\r\n\r\n")
        assert b" 100 " in await reader.readline()
        writer.write(b"{}")
        writer.close()
    async with Client(sqlite_url) as client:
        assert await client.list_workflows() == []


async def test_no_response_or_log_holds_a_runs_secrets(api, keys, sqlite_url, tmp_path, caplog):
    @activity
    async def call(token):
        raise OSError(f"401 for {token}")

    @workflow(name="leaky")
    class Leaky:
        async def run(self, ctx, fail: bool):
            self.token = ctx.metadata["auth"]
            ctx.set_searchable(note=f"by {self.token}")
            await ctx.wait_for_approval("go", message=f"Use {self.token}?")
            await call(self.token)

        @query
        def peek(self):
            raise InvalidInput(f"not with {self.token}")

        @update
        def poke(self):
            raise ValueError(f"not with {self.token}")

    pipeline = tmp_path / "masked.yaml"
    pipeline.write_text(
        "name: masked\nparams:\n  password: {type: string, masked: true}\n"
        "steps:\n  - name: say\n    run: echo said $P; exit 3\n"
        "    env: {P: '${{ password }}'}\n"
    )
    api.headers.update(as_key(keys["admin"]))
    secret = {"input_data": {"fail": True}, "metadata": {"auth": TOKEN}}
    masked = {"input_data": {"password": TOKEN}}
    async with Worker(sqlite_url, pipelines=pipeline):
        seen = [
            await api.post("/workflows/leaky/run", json=secret | {"run_id": "r"}),
            await api.post("/pipelines/masked/run", json=masked | {"run_id": "p"}),
        ]
        assert [response.status_code for response in seen] == [202, 202], seen[1].text
        for name, body in ("leaky", secret), ("masked", masked):
            body = body | {"workflow_name": name, "cron": "0 0 1 1 *", "schedule_id": name}
            seen.append((await api.post("/schedules", json=body)).raise_for_status())
        await eventually(api.client.list_approvals)
        seen.append(await api.get("/approvals"))
        for path in "queries/peek", "updates/poke":
            seen.append(await api.post(f"/runs/r/{path}"))
            assert "not with ***" in refusal(seen[-1], 409)
        seen.append(await api.post("/runs/r/approve", json={"approved": True}))
        for run_id in "r", "p":
            await reaches(api.client, run_id, "FAILED")
        wrong = {"input_data": {"password": [TOKEN]}}
        seen.append(await api.post("/pipelines/masked/run", json=wrong))
        assert "password" in refusal(seen[-1], 422)
    paths = ["/runs", "/schedules", "/workflows", "/workers", "/runs/p/steps/say/logs"]
    paths += [f"/runs/{r}{p}" for r in "rp" for p in ("", "/events", "/why", "/result", "/stream")]
    seen += [await api.get(path, headers=as_key(keys[r])) for path in paths for r in ROLES]
    text = "".join(response.text for response in seen)
    assert "401 for ***" in text and "said ***" in text
    assert [r.url for r in seen if TOKEN in r.text] == [] and TOKEN not in caplog.text


async def test_what_a_run_returns_is_exact_for_a_client_and_masked_for_a_viewer(api, keys):
    @workflow
    async def telling(ctx):
        said = {"said": (f"use {ctx.metadata['auth']}",), ctx.metadata["auth"]: 1}
        ctx.emit(said)
        return said

    await api.client.run_workflow(telling, run_id="r", metadata={"auth": TOKEN})
    for path in "/runs/r/result", "/runs/r/stream":
        assert f"use {TOKEN}" in (await api.get(path, headers=as_key(keys["client"]))).text
    for path in "/runs/r", "/runs/r/stream":
        viewed = (await api.get(path, headers=as_key(keys["viewer"]))).text
        assert "use ***" in viewed and TOKEN not in viewed
    for role, said in ("client", TOKEN), ("viewer", "***"):
        async with Client(server_url=api.url, api_key=keys[role]) as client:
            emitted = [item.value async for item in client.stream_workflow("r")]
            shown = (await client.get_workflow_status("r")).result
            assert emitted == [{"said": (f"use {said}",), said: 1}]
            assert shown == {"said": ("use ***",), "***": 1}


async def test_a_viewer_cannot_open_a_secret_type(api, keys):
    @workflow
    async def login(ctx, password: SecretStr) -> SecretStr:
        ctx.emit(password)
        return password

    await api.client.run_workflow(login, {"password": TOKEN}, run_id="r")
    await api.client.schedule_workflow(login, "0 0 1 1 *", {"password": TOKEN}, schedule_id="s")
    for role, said in ("client", TOKEN), ("viewer", "***"):
        async with Client(server_url=api.url, api_key=keys[role]) as client:
            run, schedule = await client.get_workflow_status("r"), await client.get_schedule("s")
            held = [run.input_data["password"], schedule.input_data["password"], run.result]
            held += [item.value async for item in client.stream_workflow("r")]
            held.append(await client.get_workflow_result("r"))
            assert [secret.get_secret_value() for secret in held] == [said] * 5


async def test_a_fault_of_the_database_is_told_only_to_the_log(api, monkeypatch, caplog):
    async def refuse(*_):
        raise StoreError("postgresql://app@db.internal/orders refused")

    monkeypatch.setattr((await api.client._open()).store, "list_runs", refuse)
    assert "db.internal" not in refusal(await api.get("/runs"), 500)
    assert "db.internal" in caplog.text
