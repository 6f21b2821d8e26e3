"""The work, and a worker process for it: `python app.py URL EFFECTS_FILE PLACE`.

Each process leaves out one of three queues, so a third of the middle steps go to another worker.
"""

import asyncio
import logging
import os
import sys
import time

from perdure import RetryPolicy, Worker, activity, current_activity, workflow

WORKERS = 3
# With retries to spare, a retry that a fault uses up shows as a higher attempt.
POLICY = RetryPolicy(max_retries=3, initial_delay=0.05)


async def effect(label: str, value: int) -> tuple[int, str]:
    """Writes a line outside the engine, and returns what tells this execution from all others."""
    began, me, pid = time.time(), current_activity(), os.getpid()
    mark = os.urandom(6).hex()
    line = f"{me.run_id} {label} {me.attempt} {me.idempotency_key} {pid} {began} {mark}\n"
    os.write(effects, line.encode())
    await asyncio.sleep(0.02)
    if label.startswith("flaky") and me.attempt == 1:
        raise ConnectionError("the first attempt always fails")
    return 3 * value + 1, mark


step = activity(name="step", retry_policy=POLICY)(effect)


def labels_of(n: int) -> list[str]:
    """Of every six runs, one retries its first step and one its middle step."""
    return ["flaky-first" if n % 6 == 0 else "first", "flaky-far" if n % 6 == 3 else "far", "last"]


def result_of(n: int) -> int:
    return 27 * n + 13


@workflow(retry_policy=POLICY)
async def order(n: int) -> tuple[int, list[str]]:
    first, far, last = labels_of(n)
    value, a = await step(first, n)
    value, b = await step.options(queue=f"far-{n % WORKERS}")(far, value)
    if n % 2:
        await asyncio.sleep(0.1)
    value, c = await step(last, value)
    return value, [a, b, c]


if __name__ == "__main__":
    url, path, place = sys.argv[1:]
    logging.basicConfig(format="%(created).3f %(process)d %(message)s")
    effects = os.open(path, os.O_WRONLY | os.O_APPEND)
    # Every queue has two workers, so that one is left to take over.
    queues = [f"far-{n}" for n in range(WORKERS) if n != int(place)]
    Worker(url, queues=["default", *queues]).run()
