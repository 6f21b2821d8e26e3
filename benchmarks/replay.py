"""The time that a new worker takes to resume a long run, and the size of that run's journal."""

from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import partial
from uuid import uuid4

from benchmarks.bench import Bench, measure
from benchmarks.engines.perdure import add_one
from benchmarks.measuring import Stopwatch, expect
from benchmarks.table import Row, Series, alone, compared
from perdure import Client, Worker, WorkflowContext, activity, workflow
from perdure.store.link import Link
from perdure.store.url import parse_url

MESSAGE_LENGTH = 400
RUN = "long"
# Ten times the steps may take a quarter more than ten times as long.
LINEAR = 0.8


async def echo_state(ctx: WorkflowContext, state: int) -> None:
    """Emits once the steps are done, and again for each signal."""
    asked = None
    while True:
        ctx.emit([asked, state])
        asked = await ctx.wait_for_signal("again")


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


async def prepare(url: str, steps: int, is_agent: int) -> float:
    """Takes the run through its steps, and returns its journal's megabytes."""
    async with Client(url) as client, Worker(url):
        await client.start_workflow(agent if is_agent else long_run, {"steps": steps}, run_id=RUN)
        await anext(client.stream_workflow(RUN))
    link = await Link.open(parse_url(url))
    try:
        return len((await link.store.read_journal(RUN))[1]) / 1e6
    finally:
        await link.close()


async def resume(url: str, steps: int) -> dict[str, float]:
    """Timed from the worker's start until the run has answered a signal that was waiting for it."""
    async with Client(url) as client, AsyncExitStack() as stack:
        await client.signal_workflow(RUN, "again", asked := uuid4().hex)
        with Stopwatch() as watch:
            await stack.enter_async_context(Worker(url))
            answers = (item.value async for item in client.stream_workflow(RUN))
            state = await anext(state async for to, state in answers if to == asked)
    expect("the run's state", state, steps)
    return {"whole": watch.seconds, "step": watch.seconds / steps * 1e6}


def growth(bench: Bench, kind: str, few: int, many: int, is_agent: bool) -> Iterator[Row]:
    urls = {steps: bench.new_database(kind) for steps in (few, many)}
    journals = [measure(__name__, "prepare", urls[steps], steps, int(is_agent)) for steps in urls]
    short, long = bench.in_turns(*(partial(measure, __name__, "resume", urls[n], n) for n in urls))
    yield alone(f"{few:,} steps", "s", short["whole"], None if is_agent else 0.5)
    yield alone(f"{many:,} steps", "s", long["whole"])
    work, baseline = (f"each of {steps:,} steps" for steps in (many, few))
    yield compared(work, "µs", long["step"], baseline, short["step"], None if is_agent else LINEAR)
    for steps, megabytes in zip(urls, journals, strict=True):
        yield alone(f"the journal of {steps:,} steps", "MB", Series([megabytes]))


def long_runs(bench: Bench, kind: str) -> Iterator[Row]:
    steps = bench.size or 10_000
    return growth(bench, kind, steps, 10 * steps, is_agent=False)


def agents(bench: Bench, kind: str) -> Iterator[Row]:
    steps = bench.size or 500
    return growth(bench, kind, steps, 4 * steps, is_agent=True)
