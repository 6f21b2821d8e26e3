"""What sleeping runs cost the worker that ran them up to their sleep. Linux only."""

import asyncio
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.engines.perdure import sleeper, warm_client
from benchmarks.measuring import expect, idle_costs, in_flight, resident_megabytes, worker_process
from benchmarks.table import Row, alone
from perdure import Client

TARGETS = {"megabytes": ("growth in memory", "MB", 30), "cpu": ("CPU", "% of a core", 0.3)}


async def put_to_sleep(client: Client, runs: int) -> None:
    await in_flight(lambda x: client.start_workflow(sleeper, {"x": x}), runs)
    while any([await client.list_workflows(status, limit=1) for status in ("PENDING", "RUNNING")]):
        await asyncio.sleep(0.5)
    asleep, before = 0, None
    while page := await client.list_workflows("WAITING", limit=10_000, before=before):
        asleep, before = asleep + len(page), page[-1].run_id
    expect("the number of sleeping runs", asleep, runs)


async def costs(url: str, runs: int, windows: int, seconds: int) -> list[dict]:
    with worker_process("perdure", url) as pid:
        async with warm_client(url, with_worker=False) as client:
            before = resident_megabytes(pid)
            await put_to_sleep(client, runs)
        return await idle_costs(pid, before, windows, seconds)


def sleepers(bench: Bench, kind: str) -> Iterator[Row]:
    """The runs are put to sleep once, and the rounds are windows of time after that."""

    def watched(module, function, runs):
        sizes = runs, bench.rounds, bench.seconds
        return bench.once(partial(bench.on_new_database, module, function, kind, *sizes))

    runs, dbos_runs = bench.size or 100_000, bench.size or 2000
    ours = watched(__name__, "costs", runs)
    peers = bench.chosen("dbos") if kind != "mysql" else []
    dbos = [watched(peer, "sleepers", dbos_runs) for peer in peers]
    for name, (work, unit, limit) in TARGETS.items():
        row = alone(f"{work}, {runs:,} runs", unit, ours[name], limit)
        for theirs in dbos:
            # A ratio would mislead, since DBOS has far fewer runs.
            beside, cell = f"DBOS, {dbos_runs:,} runs", theirs[name].cell(unit)
            row = row._replace(baseline=beside, its_figure=cell)
        yield row
