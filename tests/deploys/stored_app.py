"""The code of the runs in `formats/`. Add to it, but leave what is here as it is."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum

from perdure import RetryPolicy, activity, current_activity, query, signal, workflow

effects = []
declines = {"card": True}


class Currency(Enum):
    EURO = "EUR"


@dataclass
class Receipt:
    amount: Decimal
    currency: Currency
    paid_at: datetime
    extras: tuple


class Declined(Exception):
    pass


RECEIPT = Receipt(
    Decimal("42.10"),
    Currency.EURO,
    datetime(2026, 3, 29, 1, 30, tzinfo=UTC),
    (2**70, b"\x00\xff", {"é", "b"}, {1: float("inf")}, timedelta(days=1)),
)


@activity
async def note(value):
    effects.append(value)
    return value


@activity(retry_policy=RetryPolicy(initial_delay=0))
async def pay() -> Receipt:
    if current_activity().attempt == 1:
        raise ConnectionError("try again")
    return RECEIPT


@activity
async def charge_card() -> str:
    if declines["card"]:
        raise Declined("no funds")
    return "charged"


@workflow
async def purchase(ctx, wait: bool = False) -> Receipt:
    """Makes each kind of call whose identity a journal must keep."""
    ctx.set_searchable(customer="acme")
    receipt, *_ = await asyncio.gather(pay(), note(ctx.uuid()), asyncio.sleep(0.001))
    await note([receipt, ctx.now(), ctx.random.random(), ctx.random.randrange(10**9)])
    await note(list(range(40)))
    if ctx.patched("audit"):
        ctx.emit("audited")
    if wait:
        await note(await ctx.wait_for_signal("shipped", timeout=timedelta(days=36_500)))
    return receipt


@workflow
async def family(ctx) -> Receipt:
    child = await ctx.start_child(purchase, {"wait": True})
    await note(child.run_id)
    return await child


@workflow
async def declined(ctx) -> str:
    await note("before")
    async with ctx.saga() as saga:
        saga.on_failure(note, "undone")
        return await charge_card()


@workflow
async def refund(ctx) -> bool:
    await note(f"Bearer {ctx.metadata['token']}")
    return bool(await ctx.wait_for_approval("finance", assignee="accounts"))


@workflow(version=2)
class Meter:
    def __init__(self):
        self.total = 0

    @signal
    def add(self, amount: int):
        self.total += amount

    @query
    def read(self) -> int:
        return self.total

    async def run(self, ctx, carried: int = 0):
        self.total += carried
        await ctx.wait_until(lambda: self.total >= carried + 10)
        ctx.continue_as_new({"carried": self.total})
