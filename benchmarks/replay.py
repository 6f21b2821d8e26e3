"""The time that a new worker takes to resume a long run, and the size of that run's journal."""

import argparse
import asyncio
from contextlib import AsyncExitStack, ExitStack
from statistics import median

from benchmarks.__main__ import database_maker
from benchmarks.engines.perdure import add_one
from benchmarks.measuring import Stopwatch, expect
from benchmarks.workloads import BASELINES
from perdure import Client, Worker, WorkflowContext, activity, workflow
from perdure.store.link import Link
from perdure.store.url import parse_url

ROUNDS = 3
MESSAGE_LENGTH = 400


async def echo_state(ctx: WorkflowContext, state: int) -> None:
    """Emits once the steps are done, and again for each signal."""
    while True:
        ctx.emit(state)
        await ctx.wait_for_signal("again")


@workflow
async def long_run(ctx: WorkflowContext, steps: int) -> None:
    x = 0
    for _ in range(steps):
        x = await add_one(x)
    await echo_state(ctx, x)


@activity
async def reply(conversation: list[dict[str, str]]) -> dict[str, str]:
    return {"role": "assistant", "content": str(len(conversation)).ljust(MESSAGE_LENGTH, ".")}


@workflow
async def agent(ctx: WorkflowContext, steps: int) -> None:
    conversation: list[dict[str, str]] = []
    for _ in range(steps):
        conversation.append(await reply(conversation))
    await echo_state(ctx, len(conversation))


async def journal_bytes(url: str, run_id: str) -> int:
    link = await Link.open(parse_url(url))
    try:
        return len((await link.store.read_journal(run_id))[1])
    finally:
        await link.close()


async def measure(url: str, flow: object, steps: int) -> None:
    """Timed from the worker's start until the run has answered a signal that was waiting for it."""
    seconds = []
    async with Client(url) as client:
        async with Worker(url):
            run_id = await client.start_workflow(flow, {"steps": steps})
            item = await anext(client.stream_workflow(run_id))
        size = await journal_bytes(url, run_id)
        for _ in range(ROUNDS):
            await client.signal_workflow(run_id, "again")
            async with AsyncExitStack() as stack:
                with Stopwatch() as watch:
                    await stack.enter_async_context(Worker(url))
                    item = await anext(client.stream_workflow(run_id, item.cursor))
            expect("the run's state", item.value, steps)
            seconds.append(watch.seconds)
    each = median(seconds) / steps * 1e6
    print(f"| {flow.name} | {steps:,} | {size / 1e6:.2f} | {median(seconds):.3f} | {each:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--db", choices=BASELINES, default="sqlite")
    parser.add_argument("--steps", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--agent-steps", type=int, nargs="*", default=[500, 1000, 2000])
    options = parser.parse_args()
    print("| Run | Steps | Journal, MB | Resume, s | Per step, µs |\n|---|---|---|---|---|")
    with ExitStack() as stack:
        new_database = database_maker(options.db, stack)
        for flow, sizes in (long_run, options.steps), (agent, options.agent_steps):
            for steps in sizes:
                asyncio.run(measure(new_database(), flow, steps))
    print(f"\nMedians of {ROUNDS} resumes. An agent's messages have {MESSAGE_LENGTH} characters.")


if __name__ == "__main__":
    main()
