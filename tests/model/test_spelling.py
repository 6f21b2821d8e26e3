"""A misspelt key in a run's input is refused at any depth, with the code or by its schema."""

from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple, TypedDict, TypeVar

import msgspec
import pydantic
import pytest

from perdure import Client, InvalidInput, Worker, signal, workflow
from perdure.client.schemas import check_value

T = TypeVar("T")


@dataclass(frozen=True)
class Order:
    amount: int = 0


@dataclass
class Gift:
    note: str


@dataclass
class Box(Generic[T]):
    items: list[T]


class Pair(NamedTuple):
    count: int
    order: Order


class Loose(TypedDict, total=False):
    amount: int


class Sale(msgspec.Struct, tag=True, rename="camel"):
    net_amount: int = 0


class Refund(msgspec.Struct, tag=True):
    amount: int = 0


class Line(pydantic.BaseModel):
    amount: int = 0

    @pydantic.computed_field
    def tax(self) -> int:
        return self.amount // 5


class Invoice(pydantic.BaseModel, populate_by_name=True):
    lines: list[Line] = pydantic.Field([], validation_alias=pydantic.AliasChoices("rows", "Rows"))


class Lines(pydantic.RootModel[list[Line]]):
    pass


class Webhook(pydantic.BaseModel, extra="ignore"):
    line: Line = Line()


class Legacy(pydantic.BaseModel):
    amount: int

    @pydantic.model_validator(mode="before")
    def from_euros(cls, data):
        return {"amount": data["euros"] * 100}


def taking(hint):
    async def pay(value):
        return value

    pay.__annotations__["value"] = hint
    return workflow(pay)


@pytest.mark.parametrize(
    ("hint", "around", "place"),
    [
        *((cls, lambda it: it, "value") for cls in (Order, Loose, Line | None)),
        (Annotated[Order, "doc"], lambda it: it, "value"),
        (Gift | Order, lambda it: it, "value"),
        (Sale | Refund, lambda it: {"type": "Refund"} | it, "value"),
        (list[Order], lambda it: [{}, it], "value[1]"),
        (frozenset[Order], lambda it: [it], "value[0]"),
        (tuple[int, Order], lambda it: [1, it], "value[1]"),
        (Pair, lambda it: [1, it], "value[1]"),
        (dict[str, Order | None], lambda it: {"a": it}, "value.a"),
        (Box[Order], lambda it: {"items": [it]}, "value.items[0]"),
        (Invoice, lambda it: {"rows": [it]}, "value.rows[0]"),
        (Lines, lambda it: [it], "value[0]"),
        (Webhook, lambda it: {"line": it, "other": 1}, "value.line"),
    ],
)
def test_a_misspelt_key_is_refused_with_its_place(hint, around, place):
    pay = taking(hint)
    right, wrong = {"value": around({"amount": 5})}, {"value": around({"ammount": 5})}
    assert "5" in repr(pay.check_input(right))
    check_value("input", right, pay.info.input_schema)
    with pytest.raises(InvalidInput) as refused:
        pay.check_input(wrong)
    assert f"{place} has no field 'ammount'. Did you mean 'amount'?" in str(refused.value)
    with pytest.raises(InvalidInput):
        check_value("input", wrong, pay.info.input_schema)


@pytest.mark.parametrize(
    ("hint", "given"),
    [
        (Invoice, {"lines": [Line(amount=5).model_dump()]}),
        (Invoice, {"Rows": [{"amount": 5}]}),
        (Legacy, {"euros": 5, "amount": 0}),
        (Sale, {"type": "Sale", "netAmount": 5}),
        (dict[str, int], {"ammount": 5}),
    ],
)
def test_every_key_that_a_class_takes_is_accepted(hint, given):
    pay = taking(hint)
    assert "5" in repr(pay.check_input({"value": given}))
    check_value("input", {"value": given}, pay.info.input_schema)


async def test_a_misspelt_key_in_a_signal_is_refused(sqlite_client):
    @workflow
    class Basket:
        async def run(self, ctx):
            await ctx.wait_for_signal("close")

        @signal
        def add(self, order: Order): ...

    run = await sqlite_client.start_workflow(Basket)
    with pytest.raises(InvalidInput, match="order has no field 'ammount'"):
        await sqlite_client.signal_workflow(run, "add", {"ammount": 5})


async def test_a_typo_starts_no_run_and_stored_input_outlives_a_field(sqlite_url):
    async with Client(sqlite_url) as client:
        with pytest.raises(InvalidInput, match="ammount"):
            await client.start_workflow(taking(Order), {"value": {"ammount": 5}})
        assert await client.list_workflows() == []

        run = await client.start_workflow(taking(dict), {"value": {"amount": 5, "coupon": "x"}})
        taking(Order)
        async with Worker(sqlite_url):
            assert await client.get_workflow_result(run) == Order(5)
