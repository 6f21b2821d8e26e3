"""What the pages say and refuse, read over HTTP."""

import asyncio
import html
import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Literal
from urllib.parse import quote

import pytest

from perdure import (
    BusinessError,
    Client,
    Limits,
    RetryPolicy,
    SpecBuilder,
    Window,
    activity,
    current_activity,
    workflow,
)
from perdure.server.ui import overview
from perdure.store.sql import survey
from tests.server.conftest import as_key, http, refusal, serving
from tests.support.api import local_server
from tests.support.waiting import eventually, reaches
from tests.ui.conftest import HTML

SECTIONS = "", "/runs", "/start", "/approvals", "/schedules", "/schedule-form", "/registry"
PAGES = [f"/ui{path}" for path in (*SECTIONS, "/workers", "/keys")]


async def read(api, path, **options):
    response = await api.get(path, **options)
    assert response.status_code == 200, response.text
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    return response.text


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def as_submitted(page):
    """What a browser would send of the page's form, if nobody touched it."""
    inputs = re.findall(r'<input (?:type="\w+" )?name="([^"]*)"[^>]* value="([^"]*)"([^>]*)', page)
    radios = {name for name, _, rest in inputs if "checked" in rest}
    pairs = [
        (name, value) for name, value, rest in inputs if name not in radios or "checked" in rest
    ]
    pairs += re.findall(r'<textarea name="([^"]*)"[^>]*>\n([^<]*)', page)
    pairs += re.findall(
        r'<select name="([^"]*)">(?:(?!</select>).)*?"([^"]*)" selected', page, re.S
    )
    return {name: html.unescape(value) for name, value in pairs}


async def test_empty_pages_say_what_to_do_next(db_url):
    async with local_server(db_url) as url, http(url) as api:
        for path in PAGES:
            assert 'class="empty"' in await read(api, path), path


async def test_the_overview_counts_runs_and_finds_what_needs_attention(db_url, monkeypatch):
    @workflow
    async def job(ctx, fails=False):
        if fails:
            raise ValueError("no")

    async with serving(db_url) as api:
        client = api.client
        for fails, status in (False, "SUCCESS"), (False, "SUCCESS"), (True, "FAILED"):
            await reaches(client, await client.start_workflow(job, {"fails": fails}), status)
        await client.start_workflow("orphan", allow_unknown=True)
        await client.start_workflow("keyed", allow_unknown=True, key="tenant")
        await client.start_workflow("later", allow_unknown=True, delay=3600)
        said = words(await read(api, "/ui"))
        assert "Pending 3 now" in said and "Succeeded 2 in the last 24h Failed 1 " in said
        assert re.findall(r"(\w+) No worker", said) == ["keyed", "orphan"]
        monkeypatch.setattr(overview, "MOST_RUNS", 4)
        assert "Succeeded 0 of the latest 4 Failed 1 " in words(await read(api, "/ui"))
        await client.set_queue_limits("default", Limits(rate=5))
        assert "queue default" in await read(api, "/ui/workers")


async def test_paging_finds_each_matching_run_once(db_url, monkeypatch):
    monkeypatch.setattr("perdure.server.ui.runs._PAGE", 2)
    monkeypatch.setattr(survey, "_SCAN_FOR_SEVERAL", 3)

    @workflow(searchable=["by3"])
    async def even(ctx, by3): ...

    @workflow(searchable=["by3"])
    async def odd(ctx, by3): ...

    async with local_server(db_url) as url, http(url) as api, Client(db_url) as client:
        for n in range(14):
            await client.start_workflow([even, odd][n % 2], {"by3": n % 3}, run_id=f"{n:02}")
            if n < 5:
                await client.cancel_workflow(f"{n:02}")
        times = [run.created_at for run in reversed(await client.list_workflows())]
        since, until = (quote(times[n].isoformat()) for n in (3, 9))
        for query, expected in {
            "": range(14),
            "name=odd": range(1, 14, 2),
            "name=even&status=cancelled": [0, 2, 4],
            "q=by3%3D0&name=even&status=PENDING": [6, 12],
            f"since={since}&until={until}": range(3, 9),
            "q=07": [7],
            "q=" + "by3=0," * 5 + "other=1": [],
            "q=nothing&within=1h": [],
        }.items():
            found, links = [], [f"ui/runs?{query}"]
            while links:
                page = await read(api, f"/{html.unescape(links[0])}")
                found += map(int, re.findall(r'name="run" value="(\d+)"', page))
                links = re.findall(r'href="\.\./([^"]*)">Older', page)
            assert found == sorted(expected, reverse=True), query


async def test_a_searchable_value_links_to_its_runs_whatever_it_holds(api):
    @workflow(searchable=["note"])
    async def job(ctx, note): ...

    notes = ["a", " a", "a, b=c", "line\nbreak", "x" * 300, ""]
    for number, note in enumerate(notes):
        await api.client.start_workflow(job, {"note": note}, run_id=str(number))
    for number in map(str, range(len(notes))):
        (link,) = re.findall(r'"[./]*([^"]*where=[^"]*)"', await read(api, f"/ui/runs/{number}"))
        assert re.findall(r'name="run" value="(\d)"', await read(api, f"/{link}")) == [number]


async def test_no_page_shows_a_secret_or_a_users_markup(sqlite_url):
    token, pin, markup = "s3cr3t-token-123", "pin-4711", "<script>alert(1)</script>"

    @activity
    async def leak(text, fails=False):
        for half in text[:10], text[10:]:
            current_activity().emit(half)
        if fails:
            raise OSError(text)
        return text

    @workflow(searchable=["note"])
    async def leaky(ctx, note, pin=""):
        text = f"{ctx.metadata['auth']} {note} {pin}"
        ctx.emit({"said": await leak(text)})
        await ctx.wait_for_signal("go")
        if await ctx.wait_for_approval("ok", message=text):
            await leak(text, True)
        return text

    spec = SpecBuilder("outer")
    spec.child("leaky", {"note": markup, "pin": spec.input("pin", str, masked=True)})
    async with serving(sqlite_url) as api:
        client, secrets = api.client, {"auth": token}
        await client.deploy_spec(spec)
        await client.schedule_workflow(
            "outer", "0 0 1 1 *", {"pin": pin}, schedule_id="s", metadata=secrets
        )
        paths = [*PAGES, "/ui/schedules/s", "/ui/schedule-form?edit=s"]
        for approved, ending in (True, "FAILED"), (False, "SUCCESS"), (None, "WAITING"):
            outer = await client.start_workflow("outer", {"pin": pin}, metadata=secrets)
            inner = (await eventually(partial(client.list_workflows, parent_run_id=outer)))[
                0
            ].run_id
            await client.signal_workflow(inner, "go", token)
            await eventually(partial(client.list_approvals, run_id=inner))
            if approved is not None:
                await client.approve_workflow(inner, approved, comment=f"{token} {markup}")
            await reaches(client, outer, ending)
            tabs = "timeline", "output", "events"
            paths += [f"/ui/runs/{run}?tab={tab}" for run in (outer, inner) for tab in tabs]
        pages = {path: await read(api, path) for path in paths}
        for path, page in pages.items():
            assert not [text for text in (token, pin, markup) if text in page], path
        assert f"*** {markup} ***" in words(pages[paths[-2]])


@pytest.mark.parametrize(
    "when",
    [
        {"cron": "0 9 * * MON", "timezone": "Europe/Berlin"},
        {"interval": 1_234_567.5},
        {"window": Window("Sat,Sun", "22:00", "02:00:30", 1800)},
    ],
)
async def test_saving_a_schedule_changes_only_what_was_edited(api, when):
    spec = SpecBuilder("report")
    spec.input("pin", int, masked=True)
    spec.input("note", str, default="x")
    spec.input("tags", list, default=[])
    spec.sleep(1)
    await api.client.deploy_spec(spec)
    options = {"metadata": {"auth": "token"}, "priority": 3, "key": "k", "overlap": "queue"}
    options |= {"pause_after_failures": 2, "cooldown": 90, "schedule_id": "s", **when}
    data = {"pin": 4711, "note": "", "tags": [2**70]}
    await api.client.schedule_workflow("report", input_data=data, **options)
    before = await api.client._schedule("s")
    form = as_submitted(await read(api, "/ui/schedule-form?edit=s"))
    saved = await api.post("/ui/schedule-form", data=form | {"max_instances": "4"})
    assert saved.json()["go"] == "../ui/schedules/s"
    before.spec.max_instances = 4
    assert await api.client._schedule("s") == before
    twin = form | {"edit": "", "workflow": "report", "schedule_id": "s", "input.pin": "1"}
    assert "already" in refusal(await api.post("/ui/schedule-form", data=twin), 409)


async def test_a_schedules_form_hides_and_keeps_input_that_is_also_metadata(sqlite_url):
    @workflow
    async def fetch(url: str): ...

    data, metadata = {"url": "/orders?key=token-12345"}, {"auth": "token-12345"}
    async with serving(sqlite_url) as api:
        await api.client.schedule_workflow(
            fetch, "0 0 1 1 *", data, schedule_id="s", metadata=metadata
        )
        before = await api.client._schedule("s")
        form = as_submitted(await read(api, "/ui/schedule-form?edit=s"))
        assert "token-12345" not in str(form)
        assert (await api.post("/ui/schedule-form", data=form)).is_success
        assert await api.client._schedule("s") == before


async def test_saving_a_schedule_keeps_input_that_its_form_cannot_show(sqlite_url):
    @workflow
    async def loose(ctx, region: str = "eu", **more): ...

    @workflow
    async def bare(ctx): ...

    data = {"region": "us", "since": date(2027, 1, 31), "ids": {1}}
    async with serving(sqlite_url) as api:
        for job in loose, bare:
            await api.client.schedule_workflow(job, "0 0 1 1 *", data, schedule_id="s")
            form = as_submitted(await read(api, "/ui/schedule-form?edit=s"))
            (await api.post("/ui/schedule-form", data=form)).raise_for_status()
            assert (await api.client.get_schedule("s")).input_data == data


@pytest.mark.parametrize(
    ("form", "typed", "value"),
    [(int, "7", 7), (Literal["a", "b"], "b", "b"), (list[int], "[1]", [1])],
)
async def test_an_approval_that_asks_for_a_bare_value_can_be_given(sqlite_url, form, typed, value):
    @workflow
    async def gate(ctx):
        return (await ctx.wait_for_approval("ok", form=form)).data

    async with serving(sqlite_url) as api:
        await api.client.start_workflow(gate, run_id="r")
        (approval,) = await eventually(api.client.list_approvals)
        assert 'name="input.data"' in await read(api, "/ui/approvals")
        answer = {"decision": "approve", "input.data": typed}
        decided = await api.post(f"/ui/runs/r/decide?step={approval.step_id}", data=answer)
        assert decided.status_code == 200, decided.text
        assert await api.client.get_workflow_result("r", 30) == value


async def test_a_cookie_is_no_key_and_serves_every_server_until_it_ends(
    api, keys, sqlite_url, monkeypatch
):
    async def sign_in(key):
        (value,) = (await api.post("/sign-in", data={"key": key})).cookies.values()
        return value

    async with local_server(sqlite_url) as url, http(url) as other:

        async def status(value):
            cookie = {"Cookie": f"perdure_session_{other.base_url.port}={value}"}
            return (await other.get("/ui", headers=cookie)).status_code

        viewer = await sign_in(keys["viewer"])
        assert await status(viewer) == 200
        assert keys["viewer"] not in viewer and keys["viewer"].encode().hex() not in viewer
        refusal(await other.get("/runs", headers=as_key(viewer)), 401)
        new = await sign_in(await api.client.create_key("new", "admin"))
        assert await status(new) == 200

        tag, end, sealed = viewer.split(".")
        altered = f"{tag}.{int(end) + 1}.{sealed}", f"{new.split('.')[0]}.{end}.{sealed}"
        for value in *altered, f"{tag}.{end}.", f"{tag}.x.y", tag, keys["viewer"]:
            assert await status(value) == 401, value
        await other.delete("/keys/new", headers=as_key(keys["admin"]))
        assert await status(new) == 401
        monkeypatch.setattr("perdure.server.sessions.SESSION_SECONDS", -1)
        assert await status(await sign_in(keys["viewer"])) == 401


async def test_a_sign_in_works_behind_a_proxy_that_rewrites_the_host(api, keys):
    def via(port):
        return {"Host": f"inner:{port}", "X-Forwarded-Host": "ops", "Origin": "http://ops"}

    signed = await api.post("/sign-in", data={"key": keys["admin"]}, headers=via(8001))
    cookie = {"Cookie": signed.headers["Set-Cookie"].partition(";")[0]}
    assert (await api.get("/keys", headers=via(8002) | cookie)).status_code == 200
    refusal(await api.get("/keys", headers=via(8002) | cookie | {"Origin": "http://else"}), 401)


async def test_a_slash_too_many_leads_to_the_page_under_any_prefix(api):
    for typed, to in ("/ui/", "../ui"), ("/ui/runs/a%2Fb/?tab=events", "../a%2Fb?tab=events"):
        assert (await api.get(typed)).headers["Location"] == to


async def test_a_sign_in_serves_only_its_role_and_this_site(api, keys):
    asked = await api.get("/ui/runs/a%2Fb?tab=events", headers=HTML)
    assert asked.headers["Location"] == "../../sign-in?next=ui%2Fruns%2Fa%252Fb%3Ftab%3Devents"
    for key, status in ("pdk_wrong", 401), (" ", 422), (keys["worker"], 403):
        refusal(await api.post("/sign-in", data={"key": key}), status)
    signed = await api.post("/sign-in", data={"key": keys["viewer"], "next": "//example.com"})
    assert signed.json()["go"] == "ui"
    assert "Start a run" not in await read(api, "/ui/runs")
    refusal(await api.post("/ui/cancel", data={"run": "x"}), 403)
    assert "Not allowed" in (await api.get("/ui/keys", headers=HTML)).text

    await api.post("/sign-in", data={"key": keys["admin"]})
    for foreign in {"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}:
        refusal(await api.post("/ui/keys", data={"name": "x"}, headers=foreign), 403)
        refusal(await api.post("/sign-out", headers=foreign), 403)
        refusal(await api.post("/keys", json={"name": "x"}, headers=foreign), 401)
    assert (await api.post("/ui/keys/admin/revoke")).status_code == 200
    assert (await api.get("/ui", headers=HTML)).status_code == 303
    assert len(await api.client.list_keys()) == len(keys)
    await read(api, "/ui", headers=as_key(keys["client"]))


async def test_a_cookie_from_another_database_does_not_lock_a_local_user_out(api):
    stale = {"Cookie": f"perdure_session_{api.base_url.port}=pdk_old"}
    response = await api.get("/sign-in?next=ui/runs", headers=stale)
    assert (
        response.headers["Location"] == "ui/runs" and "Max-Age=0" in response.headers["Set-Cookie"]
    )


async def test_a_bad_address_gets_a_page_that_says_why(api):
    for path, status, said in (
        ("/ui/runs/nope", 404, "nope"),
        ("/ui/runs?status=odd", 422, "is not a status"),
        ("/ui/runs?since=yesterday", 422, "is not a time"),
        ("/ui/runs?name=%00", 422, "printable"),
        ("/ui/runs?q=" + ",".join(f"k{n}=1" for n in range(21)), 422, "up to 20 values"),
        ("/ui/runs?q=a=1,a=2", 422, "two values"),
        ("/ui?within=1y", 422, "24h"),
        ("/ui/start?workflow=nope", 404, "No workflow is named"),
        ("/ui/schedules/nope", 404, "nope"),
    ):
        response = await api.get(path, headers=HTML)
        assert response.status_code == status and said in words(response.text), path


async def test_a_long_run_is_paged_and_can_be_searched(sqlite_url):
    @activity
    async def step(n): ...

    @workflow
    async def long(ctx):
        await asyncio.gather(*(step.options(label=f"part-{n}")(n) for n in range(250)))

    async with serving(sqlite_url) as api:
        await api.client.run_workflow(long, run_id="r")
        for query, parts in ("", range(100)), ("page=9", range(200, 250)), ("step=-249", [249]):
            page = await read(api, f"/ui/runs/r?{query}")
            assert re.findall(r"<b>part-(\d+)", page) == list(map(str, parts))


async def test_the_timeline_has_timers_signals_attempts_and_the_open_wait(sqlite_url):
    @activity(retry_policy=RetryPolicy(1, 0))
    async def flaky():
        if current_activity().attempt == 1:
            raise OSError("busy")
        return "fine"

    @workflow
    async def job(ctx):
        await asyncio.sleep(0.001)
        await flaky()
        await ctx.wait_for_signal("go", timeout=3600)
        await ctx.wait_for_signal("never")

    async def lanes():
        page = await read(api, "/ui/runs/r")
        return re.findall(r'class="dot (\w+)" title="\w+"><b>([^<]*)', page)

    async def ends_with(*expected):
        return (await lanes())[2:] == list(expected)

    async with serving(sqlite_url) as api:
        await api.client.start_workflow(job, run_id="r")
        await eventually(partial(ends_with, ("waiting", "timeout")))
        await api.client.signal_workflow("r", "go")
        rest = (
            ("cancelled", "timeout"),
            ("success", "go"),
            ("waiting", "the signal &#39;never&#39;"),
        )
        await eventually(partial(ends_with, *rest))
        assert (await lanes())[:2] == [("success", "sleep"), ("success", "flaky")]
        said = words(await read(api, "/ui/runs/r"))
        assert "Attempt 1 failed OSError: busy" in said and 'Result "fine"' in said


async def test_a_selection_is_acted_on_where_that_is_possible(sqlite_url):
    @workflow
    async def job(ctx, waits=False):
        if waits:
            await ctx.wait_for_signal("go")

    async with serving(sqlite_url) as api:
        await api.client.run_workflow(job, run_id="done")
        await api.client.start_workflow(job, {"waits": True}, run_id="open")
        both = {"run": ["done", "open"]}
        said = (await api.post("/ui/cancel", data=both)).json()["message"]
        assert said == "Cancelling 1 run; 1 had already ended"
        await reaches(api.client, "open", "CANCELLED")
        said = (await api.post("/ui/resume", data=both)).json()["message"]
        assert said.startswith("Resumed 1 run; left 1 alone")
        await reaches(api.client, "open", "WAITING")


async def test_a_form_gives_the_same_input_as_json(sqlite_url):
    @dataclass
    class Address:
        street: str
        floor: int | None

    @workflow
    async def send(
        ctx, day: date, to: Address, tags: list[str], price: Decimal, extra, rush: bool = True
    ):
        return [to.street, to.floor, tags, str(price), extra, rush]

    typed = {
        "day": "2027-01-31 ",
        "to.street": "007",
        "to.floor": "",
        "tags": '["a"]',
        "price": " 1.10",
        "extra": "hi",
    }
    raw = '{"day": "2027-01-31", "to": {"street": "007", "floor": null}, '
    raw += '"tags": ["a"], "price": "1.10", "extra": "hi"}'
    async with serving(sqlite_url) as api:
        assert {f"input.{name}" for name in typed} < as_submitted(
            await read(api, "/ui/start")
        ).keys()
        for run_id, form in (
            ("form", {f"input.{name}": text for name, text in typed.items()}),
            ("json", {"input_as": "json", "input": raw}),
        ):
            form |= {"workflow": "send", "run_id": run_id}
            assert (await api.post("/ui/start", data=form)).status_code == 200
            result = await api.client.get_workflow_result(run_id, 30)
            assert result == ["007", None, ["a"], "1.10", "hi", True]
            assert "already" in refusal(await api.post("/ui/start", data=form), 409)


async def test_a_graph_shows_how_far_branches_loops_and_handlers_have_got(sqlite_url):
    @activity
    async def work(n):
        if n < 0:
            raise BusinessError("declined", "no")

    spec = SpecBuilder("nested")
    with spec.if_(spec.input("x", int, default=5) > 3), spec.for_each([1, 2]) as item:
        spec.task("work", item, name="each")
    with spec.else_():
        spec.task("work", 1, name="small")
    with spec.on_error(spec.task("work", -1, name="charge"), "declined"):
        spec.task("work", 2, name="invoice")
    spec.wait_for("paid")
    spec.task("work", 3, name="ship")
    async with serving(sqlite_url) as api:
        await api.client.deploy_spec(spec)
        await api.client.start_workflow("nested", run_id="r")
        expected = dict.fromkeys(["if", "for_each", "each", "invoice"], "success")
        expected |= {"small": "skipped", "charge": "failed_ignored"}

        async def is_drawn():
            nodes = re.findall(r'"node (\w+)".*?<title>(\w+)', await read(api, "/ui/runs/r"))
            return {name: s for s, name in nodes} == expected | {"paid": "waiting", "ship": "idle"}

        await eventually(is_drawn)


async def test_long_output_is_paged_without_a_gap(sqlite_url):
    lines = [f"line-{n}-{'x' * 1000}" for n in range(700)]

    @workflow
    async def chatty(ctx):
        for line in lines:
            ctx.emit(line)

    async with serving(sqlite_url) as api:
        await api.client.run_workflow(chatty, run_id="r")
        latest = await read(api, "/ui/runs/r?tab=output")
        (link,) = re.findall(r'href="[./]*([^"]*)">Earlier', latest)
        earlier = await read(api, f"/{html.unescape(link)}")
        assert re.findall(r"line-\d+-x+", earlier + latest) == lines and "Earlier" not in earlier


async def test_a_huge_value_shows_its_start_and_says_how_much_is_left_out(sqlite_url):
    @dataclass
    class Report:
        rows: list[int]

    @workflow
    async def big(ctx, few: list[int]) -> Report:
        return Report(list(range(50_000)))

    async with serving(sqlite_url) as api:
        await api.client.run_workflow(big, {"few": [1, 2]}, run_id="r")
        said = words(await read(api, "/ui/runs/r"))
        assert '{ "rows": [ 0, 1, 2,' in said and '2997, "… 47,002 more" ] }' in said
        assert '{ "few": [ 1, 2 ] }' in said
