"""The worker that the process tests start, as `python app.py URL [DRAIN_SECONDS]`.

It shares its folder with the test: steps note each of their runs in `effects`, and a held step
waits for a file of its name in `released`.
"""

import asyncio
import logging
import os
import sys
import time
from pathlib import Path

from perdure import Worker, activity, current_activity, workflow


def note(name):
    with open("effects", "a") as effects:
        effects.write(f"{name} {current_activity().idempotency_key} {os.getpid()}\n")


def is_released(name):
    return Path("released", name).exists()


@activity
async def quick(name: str) -> str:
    note(name)
    return name.upper()


@activity
async def held(name: str) -> str:
    note(name)
    while not is_released(name):
        await asyncio.sleep(0.01)
    return name.upper()


@activity
async def block_the_loop(name: str, seconds: float) -> str:
    note(name)
    time.sleep(seconds)
    return name.upper()


@activity
async def block_once() -> int:
    is_first = not Path("effects").read_text()
    note("freeze")
    # It blocks the loop, so that after a thaw its result comes before news of the lost lease.
    while is_first and not is_released("freeze"):
        time.sleep(0.01)
    return os.getpid()


@activity
async def fork_a_child() -> None:
    if os.fork() == 0:
        give_up_at = time.monotonic() + 60
        while not is_released("child") and time.monotonic() < give_up_at:
            time.sleep(0.02)
        os._exit(0)


@activity
async def end_the_process() -> None:
    note("poison")
    if not is_released("poison"):
        os._exit(1)


@workflow
async def three_steps(prefix: str = "") -> list[str]:
    return [await quick(f"{prefix}a"), await held(f"{prefix}b"), await quick(f"{prefix}c")]


@workflow
async def branches() -> list[list[str]]:
    async def branch(name):
        return [await held(f"{name}1"), await held(f"{name}2")]

    return await asyncio.gather(*map(branch, "abc"))


@workflow
async def race(way: str) -> str:
    slow, fast = held(f"{way}-slow"), held(f"{way}-fast")
    if way == "wait":
        done, _ = await asyncio.wait([slow, fast], return_when=asyncio.FIRST_COMPLETED)
        winner = done.pop().result()
    elif way == "as_completed":
        winner = await next(iter(asyncio.as_completed([slow, fast])))
    else:
        try:
            winner = await asyncio.wait_for(asyncio.shield(slow), 0.05)
        except TimeoutError:
            winner = await fast
    await quick(f"{way}-decided")
    await slow
    await asyncio.sleep(0.01)
    await held(f"{way}-last")
    return winner


@workflow
async def over_the_done_set() -> list[list[str]]:
    done, _ = await asyncio.wait([asyncio.create_task(quick(f"t{n}")) for n in range(20)])
    pairs = []
    for task in done:
        if len(pairs) == 10:
            await held("halfway")
        pairs.append([task.result(), await quick(f"after-{task.result()}")])
    return pairs


@workflow
async def over_a_set_of_text(at_once: bool) -> dict[str, str]:
    names = list({f"{at_once}-{n}" for n in range(20)})
    if at_once:
        results = await asyncio.gather(*map(quick, names))
    else:
        results = [await quick(name) for name in names]
    await held(f"{at_once}-last")
    return dict(zip(names, results, strict=True))


@workflow
async def sleeper(seconds: float) -> float:
    await quick("before")
    await asyncio.sleep(seconds)
    await quick("after")
    return seconds


@workflow
async def blocker(seconds: float) -> list[str]:
    return await asyncio.gather(held("neighbour"), block_the_loop("blocker", seconds))


@workflow
async def freezer() -> int:
    pid = await block_once()
    await quick(f"after-{pid}")
    return pid


@workflow
async def forker() -> str:
    await fork_a_child()
    return await held("forked")


@workflow
async def poison() -> None:
    await end_the_process()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    Worker(sys.argv[1], drain_timeout=float(sys.argv[2]) if sys.argv[2:] else 60).run()
