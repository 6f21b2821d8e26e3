"""A durable start over REST, beside an empty FastAPI route on the same HTTP server."""

import asyncio
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import aiohttp
from fastapi import FastAPI, Response

from benchmarks.bench import Bench
from benchmarks.measuring import ROOT, Stopwatch, command, expect, in_flight
from benchmarks.table import Row, compared
from perdure import Client, workflow
from perdure.cli.logs import configure_logging
from perdure.server import create_app
from perdure.server.running import serve

# Requests in flight, and requests in a round.
LOADS = [(1, 500), (50, 2000)]
BODY = {"input_data": {"n": 1}}


@workflow
async def job(n: int) -> int:
    return n


def empty_app() -> FastAPI:
    app = FastAPI()
    app.state.newsroom, app.state.stopping = None, asyncio.Event()

    @app.post("/workflows/job/run")
    async def empty() -> Response:
        return Response(status_code=202)

    return app


async def run_server(url: str, is_empty: int) -> None:
    configure_logging(serving=True)
    await serve(empty_app() if is_empty else create_app(url), "127.0.0.1", 0, print)


@contextmanager
def server_process(url: str, is_empty: int) -> Iterator[str]:
    words = command("benchmarks.rest", "run_server", url, is_empty)
    with subprocess.Popen(words, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"serving on (\S+)", server.stderr.readline())[1]
        finally:
            server.kill()


async def rate(url: str, at_once: int, requests: int, is_empty: int) -> float:
    async def post(_: int) -> None:
        async with session.post(f"{address}/workflows/job/run", json=BODY) as response:
            await response.read()
            expect("the status", response.status, 202)

    async with Client(url) as client:
        headers = {"Authorization": f"Bearer {await client.create_key('benchmark')}"}
        with server_process(url, is_empty) as address:
            async with aiohttp.ClientSession(headers=headers) as session:
                await in_flight(post, requests, at_once)  # to warm up
                with Stopwatch() as watch:
                    await in_flight(post, requests, at_once)
        stored = len(await client.list_workflows(limit=2 * requests + 1))
    expect("the number of runs", stored, 0 if is_empty else 2 * requests)
    return requests / watch.seconds


def rest(bench: Bench, kind: str) -> Iterator[Row]:
    for at_once, size in LOADS:
        side = partial(bench.on_new_database, __name__, "rate", kind, at_once, bench.size or size)
        ours, empty = bench.in_turns(partial(side, 0), partial(side, 1))
        yield compared(f"{at_once} at once", "requests/s", ours, "an empty FastAPI route", empty)
