from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
import pydantic
import pytest

from perdure import InvalidInput
from perdure.model.typed import fit


@dataclass(frozen=True)
class Card:
    number: str


@dataclass(frozen=True)
class CompanyCard(Card):
    company: str


@dataclass(frozen=True)
class Transfer:
    iban: str


@dataclass
class Order:
    payment: Card | Transfer
    due: date | None = None


class Refund(msgspec.Struct, rename="camel"):
    paid_by: Card | Transfer


class Basket(TypedDict):
    payment: Card | Transfer
    spare: NotRequired[Card | Transfer]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


IBAN, TRANSFER, COMPANY = {"iban": "DE1"}, Transfer("DE1"), CompanyCard("4", "Acme")


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (float, 1, 1.0),
        (Path | None, "a/b", Path("a/b")),
        (dict[int, date], {"1": "2027-01-02"}, {1: date(2027, 1, 2)}),
        (Card | Transfer, IBAN, TRANSFER),
        (Card | CompanyCard, {"number": "4", "company": "Acme"}, COMPANY),
        (CompanyCard | Card, {"number": "4"}, Card("4")),
        (list[Card | Transfer], [IBAN], [TRANSFER]),
        (tuple[Card | Transfer, ...], [IBAN], (TRANSFER,)),
        (tuple[int, Card | Transfer], [1, IBAN], (1, TRANSFER)),
        (set[Card], {COMPANY}, {COMPANY}),
        (Order, {"payment": IBAN, "due": "2027-01-02"}, Order(TRANSFER, date(2027, 1, 2))),
        (Order | None, {"payment": IBAN}, Order(TRANSFER)),
        (Refund, {"paidBy": IBAN}, Refund(TRANSFER)),
        (Basket, {"payment": IBAN, "spare": IBAN}, {"payment": TRANSFER, "spare": TRANSFER}),
        (
            Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
            {"kind": "dog"},
            Dog(kind="dog"),
        ),
    ],
)
def test_json_becomes_the_annotated_type_and_then_stays_so(hint, given, expected):
    fitted = fit(given, hint, "x")
    assert repr(fitted) == repr(fit(fitted, hint, "x")) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "given", "problem"),
    [
        (int, True, "x: Expected `int`"),
        (int, "1", "x: Expected `int`"),
        (Annotated[list[int], msgspec.Meta(max_length=1)], [1, 2], "x: .*length <= 1"),
        (list[Card], [{"number": 4}], r"x\[0\].number: Expected `str`"),
        (list[Card | Transfer], "abc", "x: Expected"),
        (Order, {"payment": {"iban": 1}}, "x.payment.iban: Expected `str`"),
        (Order, {}, "x: .*payment"),
        (Order, 3, "x: Expected `object`"),
        (Basket, {}, "x: .*payment"),
        (Cat, {"kind": "dog"}, "x: kind: "),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_its_field(hint, given, problem):
    with pytest.raises(InvalidInput, match=problem):
        fit(given, hint, "x")
