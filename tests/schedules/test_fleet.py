"""Three worker processes, one killed and started again, counted by what their steps wrote."""

from collections import Counter, defaultdict
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from perdure import Client
from tests.support.waiting import eventually

APP = Path(__file__).with_name("app.py")


async def test_a_killed_worker_doubles_no_tick_loses_none_and_breaks_no_limit(db_url, processes):
    effects, hold = processes.folder / "effects", processes.folder / "hold"
    effects.touch()
    hold.touch()

    def start():
        return processes.start(APP, db_url, env={"PERDURE_LEASE_SECONDS": "3"})

    def lines(*kinds):
        written = [line.split() for line in effects.read_text().split("\n")[:-1]]
        return [line for line in written if line[1] in kinds]

    async with Client(db_url) as client:

        async def all_are_up():
            return len(await client.list_workers()) == 3

        workers = [start() for _ in range(3)]
        await eventually(all_are_up)
        runs = [await client.start_workflow("job", {"key": k}, key=k) for k in "aaabbc" * 8]
        await eventually(lambda: len(lines("begin")) == 4 and len(lines("tick")) >= 5)
        victim = next(worker for worker in workers if str(worker.pid) == lines("begin")[0][0])
        # Written first, since on SQLite the others take over at once.
        with effects.open("a") as file:
            file.write(f"{victim.pid} killed -\n")
        victim.kill()
        start()
        # The dead worker's slots come back while the living still hold theirs.
        await eventually(lambda: len(lines("begin")) > 4)
        hold.unlink()
        for run_id in runs:
            await client.get_workflow_result(run_id, timeout=30)
        await client.pause_schedule("tick")
        stored = await client.list_workflows(schedule_id="tick", limit=10_000)
        for run in stored:
            await client.get_workflow_result(run.run_id, timeout=30)

    running, most, most_of_a_key = [], 0, 0
    for pid, what, key in lines("begin", "end", "killed"):
        if what == "begin":
            running.append((pid, key))
        elif what == "end":
            running.remove((pid, key))
        else:
            running = [step for step in running if step[0] != pid]
        most = max(most, len(running))
        most_of_a_key = max([most_of_a_key, *Counter(key for _, key in running).values()])
    assert (most, most_of_a_key) == (4, 2)

    attempts = defaultdict(list)
    for pid, _, tick, idempotency_key in lines("tick"):
        attempts[datetime.fromisoformat(tick)].append((int(pid), idempotency_key))
    assert len(attempts) == len(stored)
    assert {b - a for a, b in pairwise(sorted(attempts))} == {timedelta(seconds=0.05)}
    for *cut_short, (_, key) in attempts.values():
        assert cut_short in ([], [(victim.pid, key)])
