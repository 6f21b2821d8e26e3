"""A durable start over REST, beside an empty FastAPI route on the same HTTP server."""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import aiohttp
from fastapi import FastAPI, Response

from benchmarks.measuring import ROOT, Stopwatch, expect
from perdure import Client, workflow
from perdure.cli.logs import configure_logging
from perdure.server import create_app
from perdure.server.running import serve

ROUNDS = 5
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


@contextmanager
def server_process(database: str) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.rest", "--serve", database]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"serving on (\S+)", server.stderr.readline())[1]
        finally:
            server.terminate()


async def timed(session: aiohttp.ClientSession, url: str, callers: int, requests: int) -> float:
    async def call() -> None:
        for _ in range(requests // callers):
            async with session.post(f"{url}/workflows/job/run", json=BODY) as response:
                await response.read()
                expect("the status", response.status, 202)

    with Stopwatch() as watch:
        await asyncio.gather(*(call() for _ in range(callers)))
    return watch.seconds


async def measure(database: str) -> None:
    async with Client(database) as client:
        key = await client.create_key("benchmark")
        with server_process("empty") as empty, server_process(database) as perdure:
            async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
                for callers, requests in LOADS:
                    rounds = [
                        [await timed(session, url, callers, requests) for url in (empty, perdure)]
                        for _ in range(1 + ROUNDS)
                    ]
                    base, ours = map(median, zip(*rounds[1:], strict=True))
                    print(
                        f"{callers} at once: empty route {requests / base:,.0f}/s, "
                        f"start {requests / ours:,.0f}/s, {ours / base:.1f}x the time"
                    )
        stored = len(await client.list_workflows(limit=100_000))
        expect("the number of runs", stored, (1 + ROUNDS) * sum(count for _, count in LOADS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="an empty database; default: a new SQLite file")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        configure_logging(serving=True)
        app = empty_app() if options.serve == "empty" else create_app(options.serve)
        asyncio.run(serve(app, "127.0.0.1", 0, print))
        return
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(options.db or f"sqlite:///{folder}/perdure.db"))


if __name__ == "__main__":
    main()
