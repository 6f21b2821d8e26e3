"""The workflows that the cases run. Most take a number and give that number plus three."""

import asyncio

from pydantic import BaseModel

from perdure import Limits, activity, query, remote_activity, update, workflow

# Only a worker of its own has this one.
ELSEWHERE = "add_elsewhere"


class Order(BaseModel):
    number: int
    lines: list[str] = ["tea", "milk"]


@activity
async def add(x: int) -> int:
    return x + 1


@activity
def add_in_thread(x: int) -> int:
    return x + 1


@activity
async def renumber(order: Order) -> Order:
    return Order(number=order.number + 1, lines=order.lines)


@activity
async def echo(value):
    return value


async def thrice(step, x):
    return await step(await step(await step(x)))


@workflow
async def plain(x: int) -> int:
    return await thrice(add, x)


@workflow
async def threaded(x: int) -> int:
    return await thrice(add_in_thread, x)


@workflow
async def distant(x: int) -> int:
    return await thrice(remote_activity(ELSEWHERE, returns=int), x)


@workflow(limits=Limits(per_key=2))
async def limited(x: int) -> int:
    return await thrice(add, x)


@workflow
async def modelled(x: int) -> int:
    return (await thrice(renumber, Order(number=x))).number


@workflow
async def carrying(x):
    return await echo(x)


@workflow
async def parent(x: int) -> int:
    return await plain(x)


@workflow
async def family(x: list[int]) -> list[int]:
    return await asyncio.gather(*map(plain, x))


@workflow
async def signalled(ctx, x: int) -> int:
    return x + await ctx.wait_for_signal("go", int)


@workflow
async def gated(ctx, x: int) -> int | None:
    return x + 3 if await ctx.wait_for_approval("finance") else None


@workflow
async def streaming(ctx, x: int) -> None:
    for number in range(x):
        ctx.emit(number)
        if number % 100 == 99:
            await add(number)


@workflow(name="tally")
class Tally:
    def __init__(self) -> None:
        self.sum = 0

    @update
    def increase(self, by: int) -> int:
        self.sum += by
        return self.sum

    @query
    def total(self, plus: int) -> int:
        return self.sum + plus

    async def run(self, ctx, x: int) -> int:
        await ctx.wait_for_signal("go")
        return self.sum
