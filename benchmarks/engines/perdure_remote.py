"""Perdure as three processes: a server, and a client and a worker that have only its URL."""

import asyncio
import os
import sys

from benchmarks.engines.perdure import check_durability, for_each, in_sequence
from benchmarks.measuring import (
    READY,
    WARM_UP_RUNS,
    Stopwatch,
    background,
    expect_chains,
    free_ports,
    until_listening,
    worker_process,
)
from perdure import Client, Worker


async def queued(url, size):
    await check_durability(url)
    async with Client(url) as admin:
        keys = {role: await admin.create_key(role, role) for role in ("client", "worker")}
    (port,) = free_ports(1)
    server_url, os.environ["PERDURE_API_KEY"] = f"http://127.0.0.1:{port}", keys["worker"]
    with background(
        sys.executable, "-m", "perdure", "--db", url, "server", "--no-worker", "--port", port
    ):
        until_listening(port)
        with worker_process("perdure_remote", server_url):
            async with Client(server_url=server_url, api_key=keys["client"]) as client:
                for x in range(WARM_UP_RUNS):
                    await client.run_workflow(in_sequence, {"x": x})
                with Stopwatch() as watch:
                    run_ids = await for_each(client.start_workflow, size)
                    results = await asyncio.gather(*map(client.get_workflow_result, run_ids))
    expect_chains(results, size)
    return size / watch.seconds


async def serve(server_url):
    async with Worker(server_url=server_url):
        print(READY, flush=True)
        await asyncio.Event().wait()
