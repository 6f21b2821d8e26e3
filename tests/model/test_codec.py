import json
import math
import subprocess
import sys
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime
from enum import Enum, Flag
from ipaddress import ip_address
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perdure import BusinessError, UnreadableValue, UnstorableValue
from perdure.authoring.digests import ListDigests
from perdure.model import codec
from perdure.model.failure import Failure

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
T = TypeVar("T")


class Colour(Enum):
    RED = "red"
    PAIR = (1, 2)


class Access(Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True)
class Box:
    content: object


class Point(NamedTuple):
    x: object
    y: int = 0


class Packet(msgspec.Struct, rename="camel"):
    the_load: object


class Model(pydantic.BaseModel):
    item: object = pydantic.Field(alias="Item")


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Names(pydantic.RootModel[list[str]]):
    pass


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**80), 2**80),
    st.floats(allow_nan=False),
    st.text('a$"{}:\\\0é😀', max_size=6),
    st.sampled_from(["$", "v", '{"$":', *Colour, Access.READ | Access.WRITE]),
    st.binary(max_size=6),
    st.decimals(allow_nan=False),
    st.dates(),
    st.timedeltas(),
    st.uuids(),
    st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda when: when.replace(fold=0)),
)
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.sets(scalars, max_size=3),
        st.frozensets(scalars, max_size=3),
        st.dictionaries(scalars, inner, max_size=3),
        st.dictionaries(st.sampled_from(["$", "v", "class", "a"]), inner),
        *(inner.map(make) for make in (Box, Point, Packet, lambda item: Model(Item=item))),
    ),
    max_leaves=8,
)


def exactly(value):
    """Equal only for the same types and contents throughout."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    if isinstance(value, dict):
        return type(value), [exactly(pair) for pair in value.items()]
    for cls, name in (Box, "content"), (Packet, "the_load"), (Model, "item"):
        if isinstance(value, cls):
            return cls, exactly(getattr(value, name))
    return repr(value)


def copied(value, *hint):
    return codec.load(codec.dump(value), *hint)


@seeded
@given(values)
def test_a_value_comes_back_with_its_exact_types_and_its_digest(value):
    again = copied(value)
    assert exactly(again) == exactly(value)
    assert codec.canonical(again) == codec.canonical(value)


@seeded
@given(values | st.sampled_from([math.inf, {"$": "set", "v": []}, {1: 2}, {"a": [Colour.RED]}]))
def test_a_value_in_a_long_plain_list_keeps_its_exact_types(value):
    rows = [{"id": 1, "tags": ["a", 1.5, None]}] * 40 + [{"id": 2, "tags": [value]}]
    assert exactly(copied(rows)) == exactly(rows)
    assert codec.to_json(rows)[-1] == codec.to_json(rows[-1])


@seeded
@given(values)
def test_every_value_can_be_shown_as_strict_json(value):
    shown = codec.to_json(value)
    assert json.loads(json.dumps(shown, allow_nan=False)) == shown


@seeded
@given(st.lists(values, min_size=2, max_size=5))
def test_unequal_values_have_different_digests(some):
    by_digest = {}
    for value in some:
        assert by_digest.setdefault(codec.digest(codec.canonical(value)), value) == value


@seeded
@given(st.dictionaries(scalars, scalars, max_size=6))
def test_a_digest_ignores_the_order_of_dicts_and_sets(mapping):
    backwards = dict(reversed(mapping.items()))
    assert codec.canonical([mapping, set(mapping)]) == codec.canonical([backwards, set(backwards)])


def test_lookalike_values_have_different_digests():
    alike = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 1}, {"1": 1}, Box(1), Point(1)]
    assert len({codec.canonical(value) for value in alike}) == len(alike)


def test_a_new_field_with_a_default_keeps_the_digest():
    before = make_dataclass("Order", ["id"])
    after = make_dataclass("Order", ["id", ("note", str, "")])
    assert codec.canonical(before(1)) == codec.canonical(after(1)) != codec.canonical(after(1, "x"))


@pytest.mark.parametrize(
    "value",
    [
        -0.0,
        math.nan,
        -math.inf,
        1 + 2j,
        range(1, 9, 2),
        bytearray(b"\0"),
        Path("a/b"),
        ip_address("::1"),
        Counter("aab"),
        OrderedDict(b=1, a=2),
        deque([1]),
        deque([1, 2], maxlen=2),
        datetime(2027, 11, 7, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York")),
        Page[int](items=[1]),
        Names(["a"]),
        pydantic.AnyUrl("https://example.com/a"),
    ],
    ids=repr,
)
def test_less_common_types_come_back_the_same(value):
    assert repr(copied(value)) == repr(value)


def test_what_a_record_derives_when_it_is_made_is_not_derived_twice():
    @dataclass
    class InDataclass:
        cents: int

        def __post_init__(self):
            self.cents *= 100

    class InStruct(msgspec.Struct):
        cents: int

        def __post_init__(self):
            self.cents *= 100

    class InModel(pydantic.BaseModel):
        cents: int

        def model_post_init(self, _):
            self.cents *= 100

    class InTuple(NamedTuple("InTuple", [("cents", int)])):
        def __new__(cls, cents):
            return super().__new__(cls, cents * 100)

    kinds = InDataclass, InStruct, InModel, InTuple
    assert [copied(cls(cents=3)).cents for cls in kinds] == [300] * 4


@pytest.mark.parametrize("extra", ["ignore", "allow"])
@pytest.mark.parametrize("given", [{}, {"a": 1}, {"b": [2], "a": 1}, {"a": 1, "b": [], "c": 3}])
def test_a_model_comes_back_with_the_state_that_pickle_keeps(extra, given):
    class Pair(pydantic.BaseModel, extra=extra):
        a: int = 0
        b: list[int] = []

    assert copied(Pair(**given)).__getstate__() == Pair(**given).__getstate__()


def test_a_long_list_has_one_digest_whatever_was_passed_before():
    @dataclass
    class Note:
        number: int
        later: int = field(init=False)

    notes, digests = [Note(number) for number in range(9)], ListDigests()
    lists = [notes[:1], notes[:3], notes[:5], notes[:5], notes, notes[:4], notes[1:], notes[1:]]
    assert [digests.of("a", each) for each in lists] == [ListDigests().of("a", x) for x in lists]
    assert len({digests.of("a", each) for each in lists}) == 6


def test_a_field_that_was_never_set_stays_unset():
    @dataclass
    class Lazy:
        later: int = field(init=False)

    assert vars(copied(Lazy())) == {}


def test_a_subclass_named_like_its_annotated_base_keeps_its_class_and_fields():
    fuller = make_dataclass("Box", ["label"], bases=(Box,), frozen=True)
    fuller.__module__ = "elsewhere"
    assert copied(fuller(1, "fragile"), Box) == fuller(1, "fragile")


def test_a_class_that_moved_or_was_renamed_is_found_by_the_annotation():
    stored = codec.dump([Box(1)])
    for old in b"gone:Box", b"gone:Crate":
        data = stored.replace(f"{__name__}:Box".encode(), old)
        assert codec.load(data, list[Box]) == [Box(1)]
        assert codec.load(data, strict=False) == [{"content": 1}]
    with pytest.raises(UnreadableValue, match="gone:Crate"):
        codec.load(data)


def test_stored_data_imports_nothing_and_calls_only_record_classes():
    for name in "this:s", "builtins:list":
        with pytest.raises(UnreadableValue):
            codec.load(json.dumps({"$": "text", "class": name, "v": "x"}, separators=",:").encode())
    assert "this" not in sys.modules


def test_children_that_point_back_to_their_parent_are_stored_promptly():
    @dataclass
    class Node:
        children: list

        def __post_init__(self):
            for child in self.children:
                child.parent = self

    tree = Node([Node([]) for _ in range(5)])
    assert copied(tree) == tree


def nested(depth, width=1):
    value = 0
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (object, "builtins.object cannot be stored"),
        (lambda: "\ud800", "cannot be stored"),
        (lambda: {"\ud800", "a"}, "cannot be stored"),
        (lambda: 10**5000, "cannot be stored"),
        (lambda: [nested(100)] * 40, "nested deeper than the limit of 100"),
        (lambda: nested(101), "nested deeper than the limit of 100"),
        (lambda: "x" * (16 << 20), "limit of 16 MiB"),
        (lambda: ["x" * 1_000_000] * 100_000, "limit of 16 MiB"),
        (lambda: [Box("x" * 1_000_000)] * 100_000, "limit of 16 MiB"),
        (lambda: [["x" * 10_000] * 10_000] * 10_000, "limit of 16 MiB"),
    ],
)
def test_what_cannot_be_kept_is_refused_with_the_cause(make, cause):
    with pytest.raises(UnstorableValue, match=cause):
        codec.dump(make())


def test_nesting_up_to_the_limit_is_kept():
    for value in nested(100), [nested(99)] * 40:
        assert copied(value) == value


class Declined(Exception):
    def __init__(self, code, *, retry):
        super().__init__(f"declined with {code}")
        self.code, self.retry = code, retry


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize(
    "error",
    [
        Declined(51, retry=False),
        Frozen(7),
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        json.JSONDecodeError("Expecting value", "x", 0),
        subprocess.CalledProcessError(3, ["ls"], output=b"out"),
        BusinessError("declined", "no funds", {"short": 5}),
        ExceptionGroup("two", [ValueError("a"), KeyError("b")]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_comes_back_with_its_class_text_and_attributes(error):
    again = Failure.of(error).rebuild()
    assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))


def test_an_error_keeps_its_cause_and_drops_only_what_cannot_be_stored():
    error = Declined(51, retry=object())
    error.__cause__, error.first, error.last = KeyError("card"), error, error
    again = Failure.of(error).rebuild()
    assert (vars(again), repr(again.__cause__)) == ({"code": 51}, "KeyError('card')")


def test_an_error_whose_class_is_gone_is_caught_by_its_base():
    class Expired(LookupError):
        pass

    again = codec.load(codec.dump(Expired("old")).replace(__name__.encode(), b"gone"))
    assert isinstance(again, LookupError)
    assert (type(again).__name__, str(again)) == ("Expired", "old")


@pytest.mark.parametrize("hidden", [False, True])
def test_a_pydantic_error_comes_back_as_one_with_the_same_problems(hidden):
    class Answer(pydantic.BaseModel, hide_input_in_errors=hidden):
        scores: list[pydantic.PositiveInt]
        address: pydantic.IPvAnyAddress
        word: str

        @pydantic.field_validator("word")
        def refuse(cls, word):
            raise ValueError("never right")

    with pytest.raises(pydantic.ValidationError) as raised:
        Answer(scores=[-1, "x"], address="nowhere", word="w")
    again = Failure.of(raised.value).rebuild()
    assert (type(again), str(again)) == (pydantic.ValidationError, str(raised.value))
