"""A worker process: `python app.py URL CAP NAME...` serves the named definitions."""

import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

from perdure import RetryPolicy, Worker, activity, current_activity, remote_activity, workflow
from perdure.store.sql.ledger import Ledger

PID = os.getpid()


@activity(retry_policy=RetryPolicy(3, initial_delay=0))
async def held(label: str) -> int:
    """Leaves a line in the file `effects`, and ends once its process is released."""
    me = current_activity()
    line = label, me.idempotency_key, me.run_id, me.metadata.get("tenant"), me.attempt, PID
    with open("effects", "a") as effects:
        effects.write(" ".join(map(str, line)) + "\n")
    while not Path(f"released-{PID}").exists():
        await asyncio.sleep(0.01)
    if label == "retry" and Path(f"stale-{PID}").exists():
        raise ConnectionError("a retry that must not be recorded")
    return PID


@workflow
async def fan(labels: list[str]) -> list[int]:
    return await asyncio.gather(*map(held, labels))


@workflow
async def then(action: str) -> int:
    """After its step, it writes one of the things that a run can write."""
    pid = await held(action)
    if action == "timer":
        await asyncio.sleep(0.01)
    elif action == "child":
        await remote_activity("echo")(pid)
    return pid


def freeze_in_transaction():
    """Once the file `freeze` exists, stop with the next run's row written and not committed."""
    save = Ledger.save

    async def save_and_freeze(ledger):
        await save(ledger)
        if ledger.runs and Path("freeze").exists():
            Path("freeze").rename("frozen")
            os.kill(PID, signal.SIGSTOP)

    Ledger.save = save_and_freeze


if __name__ == "__main__":
    logging.basicConfig()
    url, cap, *names = sys.argv[1:]
    if "freeze_in_transaction" in names:
        freeze_in_transaction()
    Worker(url, max_concurrent_activities=int(cap)).register(
        workflows=[w for w in (fan, then) if w.name in names],
        activities=[held] if "held" in names else [],
    ).run()
