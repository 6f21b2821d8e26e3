"""Restate as three processes: its server, a service on its Python SDK, and a caller.

In place of a URL it takes the path of `restate-server`, whose log is synced on every append by
default. It listens on loopback alone, with telemetry off.
"""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import restate
import uvloop

from benchmarks.measuring import (
    ROOT,
    STEPS,
    Stopwatch,
    background,
    expect_chains,
    free_ports,
    until_listening,
)

IN_FLIGHT = 200
# Enough to reach every partition.
WARM_UP_RUNS = 20
SETTINGS = """
base-dir = "{folder}"
disable-telemetry = true
default-num-partitions = 2
listen-mode = "tcp"
bind-ip = "127.0.0.1"
bind-address = "127.0.0.1:{node}"
advertised-host = "127.0.0.1"
advertised-address = "http://127.0.0.1:{node}"
admin.bind-address = "127.0.0.1:{admin}"
ingress.bind-address = "127.0.0.1:{ingress}"
"""

in_sequence = restate.Workflow("in_sequence")
app = restate.app([in_sequence])


async def add_one(x: int) -> int:
    return x + 1


@in_sequence.main()
async def run(ctx: restate.WorkflowContext, x: int) -> int:
    for _ in range(STEPS):
        x = await ctx.run_typed("add_one", add_one, x=x)
    return x


def queued(binary, size):
    node, admin, ingress, service = free_ports(4)
    hypercorn = "-m", "hypercorn", f"{__name__}:app", "--worker-class=uvloop", "--workers=0"
    with TemporaryDirectory(prefix=".databases-", dir=ROOT) as folder:
        settings = Path(folder, "settings.toml")
        settings.write_text(SETTINGS.format(folder=folder, node=node, admin=admin, ingress=ingress))
        with (
            background(binary, "--config-file", settings),
            background(sys.executable, *hypercorn, f"--bind=127.0.0.1:{service}"),
        ):
            for port in admin, ingress, service:
                until_listening(port)
            return uvloop.run(_measure(admin, ingress, service, size))


async def _measure(admin, ingress, service, size):
    results, left = [None] * size, iter(range(size))

    async def post(port, path, body, tries=1):
        while True:
            async with session.post(f"http://127.0.0.1:{port}/{path}", json=body) as answer:
                if answer.ok or not (tries := tries - 1):
                    answer.raise_for_status()
                    return await answer.json()
            await asyncio.sleep(0.2)

    async def caller():
        for x in left:
            results[x] = await post(ingress, f"in_sequence/{x}/run", x)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await post(admin, "deployments", {"uri": f"http://127.0.0.1:{service}"}, tries=100)
        for x in range(WARM_UP_RUNS):
            await post(ingress, f"in_sequence/warm-up-{x}/run", x, tries=100)
        with Stopwatch() as watch:
            await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))
    expect_chains(results, size)
    return size / watch.seconds
