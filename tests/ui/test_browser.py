"""What a person does in the dashboard, in a real browser."""

import asyncio
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from fastapi import FastAPI
from playwright.async_api import expect

from perdure import Client, Worker, activity, current_activity, workflow
from perdure.server import create_app
from perdure.server.running import listening
from tests.server.conftest import serving
from tests.support.api import local_server
from tests.support.waiting import reaches

MARKUP = '<img src=x onerror="alert(1)">'


@dataclass
class Review:
    limit: int
    speed: Literal["slow", "fast"] = "slow"


async def press(scope, name):
    await scope.get_by_role("button", name=name, exact=True).click()


async def follow(scope, name):
    await scope.get_by_role("link", name=name).first.click()


def forgive(page, status):
    """Browsers log each refused request, and this one was meant to be."""
    page.problems.remove(next(text for text in page.problems if str(status) in text))


async def test_a_run_is_started_watched_and_approved(sqlite_url, page):
    release = asyncio.Event()

    @activity
    async def charge(cents):
        current_activity().emit(MARKUP)
        await release.wait()

    @workflow
    async def order(ctx, cents: int, note: str, gift: bool = False):
        await charge(cents)
        decision = await ctx.wait_for_approval("finance", message=note, form=Review)
        return [cents, gift, decision.data.limit, decision.data.speed, decision.comment]

    async with serving(sqlite_url) as api:
        await page.goto(api.url)
        await follow(page, "Start a run")
        await page.get_by_label("cents").fill("lots")
        await page.get_by_label("note").fill(MARKUP)
        await press(page, "Start")
        await expect(page.get_by_role("alert")).to_contain_text("cents must be a whole number")
        forgive(page, 422)
        await page.get_by_label("cents").fill(str(2**70 + 1))
        await press(page, "Start")
        await expect(page.locator("#timeline")).to_contain_text("charge")
        await expect(page.locator("#status")).to_have_text("Running")
        await page.locator("#timeline summary").press("Enter")

        release.set()
        await expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
        await page.get_by_label("limit").fill(str(2**53 + 1))
        await page.get_by_label("Comment").fill("fine")
        await page.get_by_label("Comment").press("Enter")  # decides nothing
        await page.evaluate("refresh()")
        await expect(page.get_by_label("Comment")).to_be_focused()
        await expect(page.get_by_role("button", name="Fork from here").first).to_be_visible()
        await page.get_by_label("speed").select_option("fast")
        await press(page, "Approve")
        await expect(page.locator("#result")).to_contain_text(str(2**70 + 1))
        (run,) = await api.client.list_workflows()
        result = await api.client.get_workflow_result(run.run_id)
        assert result == [2**70 + 1, False, 2**53 + 1, "fast", "fine"]
        tokyo = f"{(run.created_at.hour + 9) % 24:02}:{run.created_at:%M:%S}"
        await expect(page.locator("#facts")).to_contain_text(tokyo)
        await follow(page, "Logs and stream")
        await expect(page.locator(".log pre")).to_have_text(MARKUP)
        await page.close()


async def test_runs_are_filtered_cancelled_resumed_signalled_and_forked(sqlite_url, page):
    @workflow(searchable=["team"])
    async def wait(ctx, team):
        return [team, await ctx.wait_for_signal("go")]

    async with serving(sqlite_url) as api:
        client, odd = api.client, ["..", f"a/b?c#d %2F {MARKUP}"]
        for run_id, team in (odd[0], "red"), (odd[1], "red"), ("other", "blue"):
            await client.start_workflow(wait, {"team": team}, run_id=run_id)
        await page.goto(f"{api.url}/ui/runs")
        await page.get_by_label("Search").fill("team=red")
        await page.keyboard.press("Enter")
        await page.wait_for_url("**/ui/runs?q=team%3Dred")
        await page.get_by_label("Select all").check()
        await press(page, "Cancel runs")
        await press(page, "Confirm")
        for run_id in odd:
            await reaches(client, run_id, "CANCELLED")
        await reaches(client, "other", "WAITING")

        await follow(page, "wait ..")
        await press(page, "Resume")
        await press(page.get_by_role("dialog"), "Resume")
        await expect(page.locator("#timeline")).to_contain_text("the signal 'go'")
        await press(page, "Signal")
        await page.get_by_role("textbox", name="Name", exact=True).fill("go")
        await page.get_by_label("Value").fill('{"n": 1}')
        await press(page, "Send")
        assert await client.get_workflow_result("..", 30) == ["red", {"n": 1}]

        await page.goto(f"{api.url}/ui/runs")
        await follow(page, odd[1])
        await press(page, "Fork")
        await page.get_by_label("Changes to the input").fill('{"team": "green"}')
        await press(page.get_by_role("dialog"), "Fork")
        await expect(page.locator("#input")).to_contain_text("green")
        await expect(page.locator("#facts")).to_contain_text(odd[1])
        await press(page, "Cancel")
        await press(page, "Confirm")
        await expect(page.locator("#status")).to_have_text("Cancelled")
        await page.close()


async def test_a_schedule_is_previewed_made_paused_and_backfilled(sqlite_url, page):
    @workflow
    async def report(ctx, region: str):
        return region

    async with serving(sqlite_url) as api:
        await page.goto(f"{api.url}/ui/schedules")
        await follow(page, "New schedule")
        await page.get_by_label("Name").fill("yearly")
        await page.get_by_label("region").fill("eu")
        await page.get_by_label("Cron expression").fill("61 * * * *")
        await expect(page.locator("#preview")).to_contain_text("minute")
        await page.get_by_label("Cron expression").fill("30 7 1 3 *")
        await expect(page.locator("#preview dd")).to_have_text([re.compile("Mar 1.*07:30")] * 5)
        await press(page, "Save schedule")
        await press(page, "Pause")
        await expect(page.locator("#status")).to_have_text("Paused")
        made = await api.client.get_schedule("yearly")
        assert (made.cron, made.timezone, made.paused) == ("30 7 1 3 *", "Asia/Tokyo", True)

        await press(page, "Backfill")
        await page.get_by_label("From").fill("2020-03-01T07:30")
        await page.get_by_label("To your time").fill("2021-03-01T07:29")
        await press(page, "Count first")
        await expect(page.get_by_role("alert")).to_have_text("This would start 1 run")
        assert await api.client.list_workflows() == []
        await press(page, "Start the runs")
        await expect(page.locator("#toast")).to_have_text("Started 1 run")
        (tick,) = await api.client.get_schedule_history("yearly")
        assert tick.scheduled_for == datetime(2020, 2, 29, 22, 30, tzinfo=UTC)
        await page.close()


async def test_mounted_in_an_app_an_admin_makes_a_key_that_a_worker_uses(sqlite_url, page):
    @workflow
    async def job(ctx):
        return "done"

    site, inner = FastAPI(), create_app(sqlite_url)
    site.mount("/ops/perdure", inner)
    site.state = inner.state  # which `listening` looks at when it stops
    async with (
        inner.router.lifespan_context(inner),
        listening(site, "127.0.0.1", 0) as host,
        Client(sqlite_url) as client,
    ):
        url, admin = f"{host}/ops/perdure", await client.create_key("root", "admin")
        await page.goto(f"{url}/ui/keys/")
        await page.get_by_label("API key").fill(f" {admin} ")
        await press(page, "Sign in")
        await press(page, "New key")
        (cookie,) = await page.context.cookies()
        assert (cookie["path"], cookie["httpOnly"], cookie["sameSite"]) == (
            *("/ops/perdure", True, "Lax"),
        )
        await page.get_by_label("Name").fill("pool")
        await page.get_by_label("Role").select_option("worker")
        await press(page, "Create key")
        await expect(page.locator("#secret pre")).to_contain_text("pdk_")
        key = await page.locator("#secret pre").inner_text()
        await press(page, "Done")
        await expect(page.get_by_role("cell", name="pool")).to_be_visible()
        assert key not in await page.content()

        async with Worker(server_url=url, api_key=key):
            assert await client.run_workflow(job, timeout=30) == "done"
            await follow(page, "Workers")
            await expect(page.get_by_role("table")).to_contain_text("remote")

        await follow(page, "API")
        await page.locator("#operations-operating-list_keys button").first.click()
        await press(page, "Try it out")
        await press(page, "Execute")
        await expect(page.locator(".live-responses-table")).to_contain_text("pool")
        await page.goto(f"{url}/ui/keys")
        await press(page, "Sign out")
        await expect(page.get_by_label("API key")).to_be_visible()
        assert await page.context.cookies() == []
        await page.close()


async def test_pages_and_the_api_docs_work_under_a_prefix_that_is_stripped(sqlite_url, page):
    async with serving(sqlite_url) as api:
        escaped = []

        async def strip(route):
            before, prefix, rest = route.request.url.partition("/ops/")
            escaped.extend([] if prefix else [before])
            await route.continue_(url=f"{before}/{rest}")

        await page.route("**", strip)
        await api.client.schedule_workflow("job", "0 0 1 1 *", schedule_id="s", allow_unknown=True)
        await page.goto(f"{api.url}/ops/ui/schedules/s")
        await api.client.delete_schedule("s")
        await expect(page.locator("h1")).to_have_text("Not found")
        await follow(page, "Go to the overview")
        await follow(page, "API")
        await page.locator("#operations-operating-health button").first.click()
        await press(page, "Try it out")
        await press(page, "Execute")
        await expect(page.locator(".live-responses-table")).to_contain_text('"ok"')
        assert escaped == []
        forgive(page, 404)  # the refresh
        forgive(page, 404)  # the page that says so
        await page.close()


async def test_a_pipeline_starts_with_one_click_and_every_page_fits_a_phone(
    sqlite_url, page, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    name = "n" * 120
    (tmp_path / "p.yaml").write_text(f"""
        name: {name}
        steps:
          - {{name: pull, run: echo pulled}}
          - {{name: load, run: exit 3, depends_on: pull}}
          - {{name: tell, run: echo, depends_on: load}}
    """)
    async with local_server(sqlite_url, worker=Worker(sqlite_url, pipelines="p.yaml")) as url:
        await page.set_viewport_size({"width": 360, "height": 700})
        await page.goto(f"{url}/ui/registry")
        await press(page, "Run now")
        shown = [re.compile(word) for word in ("succeeded", "failed", "skipped")]
        await expect(page.locator(".node")).to_have_text(shown)
        await follow(page, "Logs and stream")
        await expect(page.locator(".log pre").first).to_contain_text("pulled")
        pages = "", "/runs", "/start", "/schedule-form", "/workers", f"/registry/workflow/{name}"
        for address in page.url.partition("?")[0], *(f"{url}/ui{path}" for path in pages):
            await page.goto(address)
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, address
        await page.close()
