import re
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Event, Thread

import httpx
import pytest

from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def site():
    """Answers once `site.may_answer` is set, and the first two times with an error."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests += 1
            site.may_answer.wait(30)
            self.send_response(503 if site.requests <= 2 else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.requests, site.may_answer = 0, Event()
        Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.may_answer.set()
        site.shutdown()


@pytest.mark.parametrize("database", ["app.db", ":memory:"])
async def test_the_app_keeps_answering_while_a_scheduled_step_blocks_and_retries(
    processes, site, database
):
    app = processes.start(
        *("-m", "uvicorn", "--app-dir", EXAMPLES, "--port", 0, "fastapi_app:app"),
        env={"PERDURE_DATABASE_URL": f"sqlite:///{database}", "no_proxy": "*"},
    )
    address = await eventually(lambda: re.search(r"http://127\S+", app.log.read_text()))
    with httpx.Client(base_url=address[0], trust_env=False, timeout=20) as http:

        def statuses():
            return [check["status"] for check in http.get("/sites/shop").json()]

        assert http.get("/sites/shop").status_code == 404
        watched = {"url": f"http://127.0.0.1:{site.server_port}", "every_seconds": 0.1}
        assert http.put("/sites/shop", json=watched | {"every_seconds": 0}).status_code == 422
        assert http.put("/sites/shop", json=watched).status_code == 204
        await eventually(lambda: site.requests and "SKIPPED" in statuses())
        site.may_answer.set()
        await eventually(lambda: "SUCCESS" in statuses())
        assert site.requests >= 3 and "FAILED" not in statuses()
    app.terminate()
    app.wait(20)
    assert "shutdown complete" in app.log.read_text()
    assert (processes.folder / database).exists() == (database == "app.db")
