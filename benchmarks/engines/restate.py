"""Restate as three processes: its server, a service on its Python SDK, and a caller.

The server syncs its log on every append. Telemetry is off, but no setting keeps it from asking
GitHub for its latest release, so all three run in a network of their own. That needs Linux.
"""

import asyncio
import ctypes
import fcntl
import os
import socket
import struct
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import aiohttp
import restate

from benchmarks.engines.served import workloads
from benchmarks.measuring import IN_FLIGHT, STEPS, background, free_ports, until_listening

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
bifrost.local.rocksdb-disable-wal-fsync = false
log-server.rocksdb-disable-wal-fsync = false
"""

in_sequence, at_once, signalled = map(restate.Workflow, ("in_sequence", "at_once", "signalled"))


async def add_one(x: int) -> int:
    return x + 1


@in_sequence.main(name="run")
async def run_in_sequence(ctx: restate.WorkflowContext, given: list[int]) -> int:
    x, steps = given
    for _ in range(steps):
        x = await ctx.run_typed("add_one", add_one, x=x)
    return x


@at_once.main(name="run")
async def run_at_once(ctx: restate.WorkflowContext, steps: int) -> list[int]:
    begun = [ctx.run_typed("add_one", add_one, x=x) for x in range(steps)]
    return [await step for step in begun]


@signalled.main(name="run")
async def run_signalled(ctx: restate.WorkflowContext, added: int) -> int:
    return await ctx.promise("go").value() + added


@signalled.handler()
async def go(ctx: restate.WorkflowSharedContext, value: int) -> None:
    await ctx.promise("go").resolve(value)


app = restate.app([in_sequence, at_once, signalled])


class Engine:
    at_once = IN_FLIGHT

    def __init__(self, http, admin, ingress, is_held_back):
        self.http = http
        self.admin, self.ingress = (partial(self.request, port) for port in (admin, ingress))
        # Restate pushes work to a service, so "no worker" is a start that is not yet due.
        self.delay = "?delay=1h" * is_held_back

    async def request(self, port, path, body=None, tries=1):
        method, url = "GET" if body is None else "POST", f"http://127.0.0.1:{port}/{path}"
        while True:
            async with self.http.request(method, url, json=body) as answer:
                if answer.ok or not (tries := tries - 1):
                    answer.raise_for_status()
                    return await answer.json()
            await asyncio.sleep(0.1)

    async def run(self, name, given, tries=1):
        return await self.ingress(f"{name}/{uuid4().hex}/run", given, tries)

    async def start(self, name, given):
        await self.ingress(f"{name}/{(key := uuid4().hex)}/run/send{self.delay}", given)
        return key

    async def signal_and_wait(self, key, value):
        await self.ingress(f"signalled/{key}/go/send", value)
        return await self.ingress(f"restate/workflow/signalled/{key}/attach")

    async def count_waiting(self, _):
        query = "SELECT count(*) AS n FROM sys_invocation WHERE status = 'scheduled'"
        return (await self.admin("query", {"query": query}))["rows"][0]["n"]


def keep_to_loopback():
    """Moves this process and its future children to a network that has no other interface."""
    new_user, new_network, set_flags, up = 0x1000_0000, 0x4000_0000, 0x8914, 1
    if ctypes.CDLL(None, use_errno=True).unshare(new_user | new_network):
        reason = os.strerror(ctypes.get_errno())
        raise SystemExit(f"Restate is not started, since it cannot be kept to loopback: {reason}")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


@asynccontextmanager
async def session(folder, workload):
    keep_to_loopback()
    node, admin, ingress, service = free_ports(4)
    hypercorn = "-m", "hypercorn", f"{__name__}:app", "--worker-class=uvloop", "--workers=0"
    settings = Path(folder, "settings.toml")
    settings.write_text(SETTINGS.format(folder=folder, node=node, admin=admin, ingress=ingress))
    with (
        background("restate-server", "--config-file", settings),
        background(sys.executable, *hypercorn, f"--bind=127.0.0.1:{service}"),
    ):
        for port in admin, ingress, service:
            until_listening(port)
        connector, headers = aiohttp.TCPConnector(limit=0), {"Accept": "application/json"}
        async with aiohttp.ClientSession(connector=connector, headers=headers) as http:
            engine = Engine(http, admin, ingress, is_held_back=workload == "enqueue")
            await engine.admin("deployments", {"uri": f"http://127.0.0.1:{service}"}, tries=200)
            for x in range(WARM_UP_RUNS):
                await engine.run("in_sequence", [x, STEPS], tries=200)
            yield engine


throughput, latency, chain, fanout, signal, enqueue, queued = workloads(session)
