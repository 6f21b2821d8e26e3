import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.server.conftest import _no_request_crashes, api, keys  # noqa: F401

HTML = {"Accept": "text/html"}
expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    """A tab in Tokyo. The test fails on anything in `page.problems`, such as a console error."""
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = await browser.new_page(timezone_id="Asia/Tokyo", locale="en-US")
        page.problems = []
        page.on("console", lambda said: said.type == "error" and page.problems.append(said.text))
        page.on("pageerror", lambda error: page.problems.append(str(error)))
        yield page
        await browser.close()
    assert page.problems == []
