import asyncio
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import quote

import httpx
import pytest
from fastapi import FastAPI

from perdure import Worker, activity, query, signal, update, workflow
from perdure.model.limits import MAX_NESTING
from perdure.server import create_app
from tests.server.conftest import as_key, http, refusal, serving
from tests.support.api import local_server
from tests.support.waiting import eventually, reaches

ODD_IDS = [
    "a/b",
    "/",
    "a%2Fb",
    "100%",
    "a b+c?d#e&f",
    "日本語 🎉",
    "<b>'\"\\",
    "x/events",
    "é" * 200,
]


@pytest.fixture(autouse=True)
def _workflows(_isolated):
    @activity
    async def double(n: int) -> int:
        return 2 * n

    @workflow(searchable=["n"])
    async def twice(n: int) -> int:
        return await double(n)

    @workflow
    async def echo(ctx):
        return ctx.input_data

    @workflow
    async def listener(ctx):
        while (value := await ctx.wait_for_signal("a/b")) is not None:
            ctx.emit(value)

    @workflow
    async def gates(ctx, count: int = 1):
        return await asyncio.gather(*(ctx.wait_for_approval(f"g{i}") for i in range(count)))


async def start(api, name, run_id=None, **input_data):
    body = {"input_data": input_data, "run_id": run_id}
    response = await api.post(f"/workflows/{name}/run", json=body)
    assert response.status_code == 202 and response.json().keys() == {"run_id", "status"}
    return response.json()["run_id"]


async def get(api, path, **parameters):
    return (await api.get(path, params=parameters)).raise_for_status().json()


async def result(api, run_id):
    return (await get(api, f"/runs/{quote(run_id, safe='')}/result"))["result"]


async def pages(api, path, cursor, limit=2, **parameters):
    found = []
    while page := await get(api, path, limit=limit, **parameters):
        found.append(page)
        parameters["before"] = page[-1][cursor]
    return found


async def events(response):
    event = {}
    async for line in response.aiter_lines():
        if line:
            event.update([line.split(": ", 1)])
        else:
            yield event | {"data": json.loads(event["data"])}
            event = {}


async def test_a_run_is_started_joined_and_read(api):
    assert await result(api, await start(api, "twice", "r", n=21)) == 42
    again = await api.post("/workflows/twice/run", json={"run_id": "r", "input_data": {"n": 21}})
    assert again.json() == {"run_id": "r", "status": "SUCCESS"}
    other = await api.post("/workflows/twice/run", json={"run_id": "r", "input_data": {"n": 1}})
    assert "different input" in refusal(other, 409)
    run = await get(api, "/runs/r")
    assert (run["input_data"], run["result"], run["steps"][0]["name"]) == ({"n": 21}, 42, "double")
    assert datetime.fromisoformat(run["created_at"]).tzinfo
    assert len(await get(api, "/runs/r/events")) == len(await api.client.get_workflow_events("r"))
    assert len(await get(api, "/runs", where="n=21", status="success")) == 1
    assert await get(api, "/runs", where="n=2") == []
    (described,) = [info for info in await get(api, "/workflows") if info["name"] == "twice"]
    assert described["input_schema"]["required"] == ["n"]


async def test_a_pipeline_starts_without_a_body(api, sqlite_url, tmp_path):
    (tmp_path / "hi.yaml").write_text("name: hi\nsteps:\n  - {name: say, run: echo hello}\n")
    async with Worker(sqlite_url, pipelines=tmp_path / "hi.yaml"):
        assert [info["name"] for info in await get(api, "/pipelines")] == ["hi"]
        run_id = (await api.post("/pipelines/hi/run")).json()["run_id"]
        await result(api, run_id)
        assert "hello" in (await get(api, f"/runs/{run_id}/steps/say/logs"))["content"]
        assert "Known: hi" in refusal(await api.post("/pipelines/twice/run"), 404)
        # What runs a pipeline's commands cannot be started with a command of the caller's.
        refusal(await api.post("/workflows/shell/run"), 404)


async def test_bad_input_is_refused_with_the_name_of_the_field(api):
    run = "POST /workflows/twice/run"
    for route, body, status, named in [
        (run, '{"input_data": {"n": "x"}}', 422, "n"),
        (run, '{"input_data": {"m": 1}}', 422, "'m'"),
        (run, '{"n": 1}', 422, "`n`"),
        (run, '{"input_data": []}', 422, "input_data"),
        (run, '{"input_data": {"n": 1}, "priority": 5000}', 422, "priority"),
        (run, '{"input_data": {"n": 1}, "delay": -1}', 422, "delay"),
        (run, '{"input_data": {"n": 1}, "run_id": "\\u0000"}', 422, "run id"),
        (run, '{"input_data": {"n": NaN}}', 422, "JSON"),
        (run, b'{"run_id": "\xff"}', 422, "JSON"),
        (run, "[" * 100_000, 422, "nested"),
        ("POST /workflows/twise/run", "", 404, "'twice'"),
        ("GET /runs?status=gone", "", 422, "status"),
        ("GET /runs?where=n", "", 422, "where"),
        ("GET /runs?where=n=1&where=n=2", "", 422, "where"),
        ("GET /runs?limit=0", "", 422, "limit"),
        ("GET /runs/nope", "", 404, "nope"),
        ("GET /runs/%00/result", "", 422, "run id"),
        ("POST /runs/%00/queries/q", "", 422, "run id"),
        ("POST /runs/r/approve", "", 422, "approved"),
        ("POST /schedules", '{"workflow_name": "echo", "cron": "61 * * * *"}', 422, "cron"),
        ("POST /keys", '{"name": "k", "role": "root"}', 422, "role"),
        ("GET /nowhere", "", 404, "/nowhere"),
        ("DELETE /runs", "", 405, "Method"),
    ]:
        assert named in refusal(await api.request(*route.split(), content=body), status), route
    assert await get(api, "/runs") == []


async def test_a_body_as_editors_save_it_and_curl_sends_it_is_read(api):
    body = '\ufeff{\r\n\t"input_data": {"name": "Zoë"}\r\n}\r\n\r\n'.encode()
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    started = await api.post("/workflows/echo/run", content=body, headers=form)
    assert await result(api, started.json()["run_id"]) == {"name": "Zoë"}


async def test_values_come_back_exactly(api):
    deep = 1
    for _ in range(MAX_NESTING - 1):
        deep = [deep]
    data = {"big": [2**53 + 1, 2**70, -(10**40)], "odd": "\0\n\u2028🎉", "deep": deep}
    data["tag"] = {"$": "decimal", "v": "1"}
    assert await result(api, await start(api, "echo", "r", **data)) == data
    run = await get(api, "/runs/r")
    assert run["input_data"] == run["result"] == data


async def test_typed_values_become_plain_json(api):
    @dataclass
    class Receipt:
        total: Decimal
        at: datetime
        odd: tuple

    @workflow
    async def typed(total: Decimal) -> Receipt:
        return Receipt(total, datetime(2030, 1, 2, tzinfo=UTC), (float("nan"), {3}))

    receipt = await result(api, await start(api, "typed", total="0.10"))
    assert receipt["total"] == "0.10" and receipt["odd"] == ["nan", [3]]
    assert datetime.fromisoformat(receipt["at"]) == datetime(2030, 1, 2, tzinfo=UTC)


async def test_an_id_may_hold_any_printable_text(api):
    for run_id in ODD_IDS:
        path = f"/runs/{quote(await start(api, 'listener', run_id), safe='')}"
        assert (await api.post(f"{path}/signals/a%2Fb")).json()["run_id"] == run_id
        assert await result(api, run_id) is None
        assert (await get(api, path))["run_id"] == run_id
    paged = await pages(api, "/runs", "run_id")
    assert [run["run_id"] for page in paged for run in page] == ODD_IDS[::-1]


async def test_pages_hold_every_item_once(api):
    for name in "cab":
        await api.post("/keys", json={"name": name})
        body = {"workflow_name": "echo", "cron": "0 0 1 1 *", "schedule_id": name}
        await api.post("/schedules", json=body)
        await reaches(api.client, await start(api, "gates", name, count=3), "WAITING")
    await api.delete("/keys/b")
    await api.post("/keys", json={"name": "b"})
    lists = {"/runs": "run_id", "/schedules": "schedule_id", "/approvals": "requested_at"}
    for path, cursor in (lists | {"/workflows": "name", "/keys": "name"}).items():
        paged, whole = await pages(api, path, cursor), await get(api, path)
        assert len(paged) > 1 and [item for page in paged for item in page] == whole, path


async def test_a_run_is_cancelled_resumed_approved_and_forked(api, keys):
    api.headers.update(as_key(keys["client"]))
    await reaches(api.client, await start(api, "gates", "r"), "WAITING")
    assert "WAITING" in refusal(await api.get("/runs/r/result?timeout=0.01"), 408)
    refusal(await api.post("/runs/r/resume"), 409)
    assert (await api.post("/runs/r/cancel")).status_code == 202
    assert "cancelled" in refusal(await api.get("/runs/r/result"), 409)
    assert (await api.post("/runs/r/resume")).status_code == 202
    await eventually(lambda: get(api, "/approvals"))
    assert (await api.post("/runs/r/approve", json={"approved": False})).status_code == 202
    (decision,) = await result(api, "r")
    assert (decision["approved"], decision["by"]) == (False, "client")
    assert "SUCCESS" in refusal(await api.post("/runs/r/cancel"), 409)
    await api.post("/runs/r/fork", json={"new_run_id": "f", "input_data": {"count": 0}})
    assert await result(api, "f") == []


async def test_handlers_take_the_body_as_their_value(api):
    @workflow(name="tally")
    class Tally:
        total = 0

        async def run(self, ctx):
            await ctx.wait_until(lambda: False)

        @signal
        def add(self, n: int):
            self.total += n

        @update
        def scale(self, n: int) -> int:
            self.total *= n
            return self.total

        @query
        def read(self) -> int:
            return self.total

    await start(api, "tally", "r")
    for _ in range(2):
        await api.post("/runs/r/signals/add?dedup_id=1", json=2**70)
        scaled = await api.post("/runs/r/updates/scale?dedup_id=1", json=3)
        assert scaled.json() == {"result": 3 * 2**70}
    refusal(await api.post("/runs/r/signals/add", json="x"), 422)
    assert "'read'" in refusal(await api.post("/runs/r/queries/raed"), 422)
    assert (await api.post("/runs/r/queries/read")).json() == {"result": 3 * 2**70}


async def test_schedules_and_limits_are_managed(api):
    window = {"days": ["Mon"], "start": "09:00", "end": "09:00"}
    body = {"workflow_name": "twice", "input_data": {"n": 2}, "schedule_id": "a/b"}
    await api.post("/schedules", json=body | {"window": window})
    path = "/schedules/a%2Fb"
    assert (await api.post(f"{path}/pause")).json()["paused"]
    run_id = (await api.post(f"{path}/trigger")).json()["run_id"]
    assert await result(api, run_id) == 4
    assert [tick["run_id"] for tick in await get(api, f"{path}/history")] == [run_id]
    assert not (await api.post(f"{path}/resume")).json()["paused"]
    january = {"start": "2024-01-01T00:00:00Z", "end": "2024-01-31T00:00:00Z", "dry_run": True}
    assert len((await api.post(f"{path}/backfill", json=january)).json()) == 5
    assert (await api.delete(path)).status_code == 204
    refusal(await api.get(path), 404)
    await api.put("/queues/q/limits", json={"concurrency": 2})
    assert (await get(api, "/limits"))["queue q"]["concurrency"] == 2
    await api.delete("/queues/q/limits")
    assert await get(api, "/limits") == {}


async def test_a_stream_is_live_and_goes_on_from_the_last_event_on_another_server(sqlite_url):
    async with serving(sqlite_url) as api:
        await start(api, "listener", "r")
        async with local_server(sqlite_url) as stopping:
            request = api.build_request("GET", f"{stopping}/runs/r/stream")
            response = await api.send(request, stream=True)
            assert response.headers["Content-Type"].startswith("text/event-stream")
            waiting = asyncio.create_task(api.get(f"{stopping}/runs/r/result"))
            await api.post("/runs/r/signals/a%2Fb", json="one\n\nevent: end")
            first = await anext(stream := events(response))
            assert first["data"]["value"] == "one\n\nevent: end"
        assert [event async for event in stream] == []
        assert "stopping" in refusal(await waiting, 503)
        for value in "2", "null":
            await api.post("/runs/r/signals/a%2Fb", content=value)
        for where in (
            {"headers": {"Last-Event-ID": first["id"]}},
            {"params": {"after": first["id"]}},
        ):
            second, end = [e async for e in events(await api.get("/runs/r/stream", **where))]
            assert second["data"]["value"] == 2
            assert end == {"event": "end", "data": {"run_id": "r", "status": "SUCCESS"}}


async def test_a_stream_ends_when_its_key_is_revoked(api):
    key = as_key(await api.client.create_key("screen", "viewer"))
    await start(api, "listener", "r")
    async with api.stream("GET", "/runs/r/stream", headers=key) as response:
        await api.delete("/keys/screen")
        await api.post("/runs/r/signals/a%2Fb", json="private")
        (event,) = [event async for event in events(response)]
    assert event["event"] == "error" and "revoked" in event["data"]["detail"]


async def test_one_id_started_on_several_servers_at_once_is_one_run(db_url):
    async with serving(db_url) as one, local_server(db_url) as url, http(url) as other:
        await asyncio.gather(*(start(api, "twice", "r", n=4) for api in [one, other] * 5))
        assert await result(other, "r") == 8 and len(await get(one, "/runs")) == 1


async def test_it_can_be_mounted_in_another_application(sqlite_url, sqlite_client):
    perdure_api = create_app(sqlite_url)
    app = FastAPI(lifespan=lambda _: perdure_api.router.lifespan_context(perdure_api))
    app.mount("/perdure", perdure_api)
    in_memory = httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://localhost/perdure"
    )
    async with app.router.lifespan_context(app), in_memory as api:
        refusal(await api.get("/runs"), 401)
        api.headers.update(as_key(await sqlite_client.create_key("app")))
        assert await result(api, await start(api, "twice", "a/b", n=1)) == 2
        assert (await get(api, "/openapi.json"))["servers"] == [{"url": "."}]


async def test_a_spec_is_deployed_as_yaml_or_json_and_checked_first(api):
    text = (
        "name: quad\nsteps:\n  - {name: a, task: double, args: [2]}\noutput: ${{ steps.a.result }}"
    )
    deployed = (await api.post("/specs", content=text)).json()
    assert deployed == {"name": "quad", "version": (await api.client.get_spec("quad")).version}
    assert await result(api, await start(api, "quad")) == 4
    same = {"name": "quad", "output": "${{ steps.a.result }}"}
    same["steps"] = [{"name": "a", "task": "double", "args": [2]}]
    assert (await api.post("/specs", json=same)).json() == deployed

    unknown, shell = text.replace("double", "dubble"), "name: quad\nsteps: [{name: a, run: ls}]"
    said = refusal(await api.post("/specs", content=unknown), 422)
    assert said.startswith("the body:3: ") and "Did you mean 'double'" in said
    lenient = "/specs?allow_unknown=true"
    assert "cannot run commands" in refusal(await api.post(lenient, content=shell), 422)
    assert (await api.client.get_spec("quad")).version == deployed["version"]
    assert (await api.post(lenient, content=unknown)).json()["version"] != deployed["version"]


async def test_a_signal_starts_its_run_if_there_is_none(api):
    for value, dedup_id in (1, "a"), (1, "a"), (2, "b"), (None, None):
        body = {"run_id": "r", "value": value, "dedup_id": dedup_id}
        sent = await api.post("/workflows/listener/signals/a%2Fb", json=body)
        assert (sent.status_code, sent.json()["run_id"]) == (202, "r")
    assert [item.value async for item in api.client.stream_workflow("r")] == [1, 2]
    assert "run_id" in refusal(await api.post("/workflows/listener/signals/x"), 422)
    refusal(await api.post("/workflows/nope/signals/x", json={"run_id": "s"}), 404)


async def test_pages_of_events_add_up_to_the_audit_trail(api):
    await result(api, await start(api, "twice", "r", n=1))
    pages = [await get(api, "/runs/r/events", limit=2, offset=n) for n in (0, 2, 4, 6)]
    assert list(map(len, pages)) == [2, 2, 1, 0]
    assert [event for page in pages for event in page] == await get(api, "/runs/r/events")


async def test_a_long_stream_arrives_whole_and_in_order(api):
    @workflow
    async def chatty(ctx):
        for number in range(1000):
            ctx.emit(number)

    await api.client.run_workflow(chatty, run_id="r")
    *items, end = (await api.get("/runs/r/stream")).text.strip().split("\n\n")
    assert [json.loads(item.partition("data: ")[2])["value"] for item in items] == [*range(1000)]
    assert end.startswith("event: end")
