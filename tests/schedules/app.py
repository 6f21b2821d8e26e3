"""A worker process: `python app.py URL`. Its steps write to the file `effects`."""

import asyncio
import os
import sys

from perdure import Limits, Worker, activity, current_activity, schedule, workflow


def write(*words):
    with open("effects", "a") as effects:
        effects.write(" ".join(map(str, (os.getpid(), *words))) + "\n")


@schedule(interval=0.05, max_instances=1000, catchup="all")
@activity
async def tick():
    me = current_activity()
    write("tick", me.scheduled_for.isoformat(), me.idempotency_key)


@activity(limits=Limits(concurrency=4, per_key=2))
async def limited(key: str):
    write("begin", key)
    while os.path.exists("hold"):
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.02)
    write("end", key)


@workflow
async def job(key: str):
    await limited(key)


if __name__ == "__main__":
    Worker(sys.argv[1]).run()
