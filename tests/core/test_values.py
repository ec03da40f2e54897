"""A value comes back exactly, or is refused with the place at fault."""

import collections
import dataclasses
import enum
import itertools
import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import Invalid
from perdure.core.checks import MAX_VALUE_BYTES
from perdure.core.values import Shape, encode_for_receiver, encode_set_fields, shape_of


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Line(msgspec.Struct):
    price: Decimal
    colour: Colour = Colour.RED


@attrs.frozen
class Parcel:
    id: UUID
    lines: tuple[Line, ...]


class Customer(pydantic.BaseModel):
    name: str = pydantic.Field(alias="fullName")
    credit: Decimal = Decimal("1.10")
    tags: set[str] = set()


@dataclasses.dataclass
class Order:
    customer: Customer
    parcels: dict[int, Parcel]
    note: Any = None


@dataclasses.dataclass
class Cat:
    name: str


@dataclasses.dataclass
class Dog:
    name: str


@dataclasses.dataclass
class Kitten(Cat):
    weeks: int


class Point(NamedTuple):
    x: int
    y: float


class Row(TypedDict):
    at: date


class Tree(msgspec.Struct):
    children: "list[Tree]"


class Hidden(pydantic.BaseModel):
    count: int = pydantic.Field(0, exclude=True)
    ratio: float = pydantic.Field(0.0, exclude=True)
    items: list[int] = pydantic.Field([], exclude=True)
    table: dict[str, int] = pydantic.Field({"a": 1}, exclude=True)


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Measure(pydantic.BaseModel):
    value: float


@dataclasses.dataclass
class Taxed:
    cents: int

    def __post_init__(self):
        self.cents += 20


@attrs.define
class Private:
    _secret: int = 0


ORDER = Order(
    Customer(fullName="Zoë \0 雪 🧊", tags={"a", "b"}),
    {2**70: Parcel(UUID(int=7), (Line(Decimal("1.10")), Line(Decimal("1E+3"))))},
)


def copy_of(value, annotation=Any):
    shape = shape_of(annotation)
    return shape.decode(shape.encode(value, "the value"), "the value")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Decimal, Decimal("1.10")),
        (Decimal, Decimal("NaN")),
        (int, -(10**40)),
        (Any, 10**40),
        (Any, -0.0),
        (Any, 1e300),
        (bytes, b"\0\xff"),
        (Path, Path("a/é")),
        (dict[Path, int], {Path("a"): 1}),
        (Colour, Colour.RED),
        (dict[Level, UUID], {Level.LOW: UUID(int=1)}),
        (datetime, datetime(2030, 1, 2, 3, 4, 5, 678901, UTC)),
        (datetime, datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=5, minutes=45)))),
        (datetime, datetime(2030, 1, 2)),
        (time, time(1, 2, 3)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (tuple[int, str], (1, "a")),
        (set[int], {1, 2}),
        (frozenset[tuple[int, int]], frozenset({(1, 2)})),
        (Point, Point(1, 2.5)),
        (Row, {"at": date(2030, 1, 1)}),
        (Tree, Tree([Tree([])])),
        (Cat | Dog, Dog("rex")),
        (Cat | Dog | None, Cat("tom")),
        (Cat | Kitten, Kitten("tom", 3)),
        (Customer | None, Customer(fullName="a")),
        (Customer | Measure, Measure(value=1)),
        (list[Customer | None], [None, Customer(fullName="a")]),
        (Path | None, Path("a")),
        (Path | None, None),
        (str | Path, "a"),
        (int | float, 1),
        (Literal["a", 1], 1),
        (Annotated[int, "a note"], 1),
        (object, {"a": [1, None]}),
    ],
    ids=lambda each: repr(each)[:30],
)
def test_a_value_comes_back_exactly(annotation, value):
    assert repr(copy_of(value, annotation)) == repr(value)


def test_models_structs_attrs_classes_and_dataclasses_nest():
    copy = copy_of(ORDER, Order)
    assert copy == ORDER
    assert repr(copy.parcels) == repr(ORDER.parcels)
    assert str(copy.customer.credit) == "1.10"


@pytest.mark.parametrize("fold", [0, 1])
def test_a_datetime_keeps_its_instant_and_its_zone(fold):
    moment = datetime(2030, 11, 3, 1, 30, tzinfo=ZoneInfo("America/New_York"), fold=fold)
    copy = copy_of(moment, datetime)
    assert (copy.timestamp(), copy.utcoffset()) == (moment.timestamp(), moment.utcoffset())
    assert (copy.tzinfo, copy.fold) == (moment.tzinfo, fold)


def test_plain_json_becomes_what_the_annotation_says():
    assert copy_of({"name": "tom"}, Cat) == Cat("tom")
    assert copy_of((1, 2), list[int]) == [1, 2]
    assert repr(copy_of(1, float)) == "1.0"


@pytest.mark.parametrize(
    ("annotation", "value", "complaint"),
    [
        (Any, math.nan, "nan"),
        (float, math.inf, "inf"),
        (float | None, math.nan, "nan"),
        (Measure, Measure(value=math.nan), r"\$\.value is nan"),
        (set[float | None], {math.nan}, "nan"),
        (Any, {"a": [0, (1, 2)]}, r"\$\.a\[1\] is a tuple"),
        (Any, {"a": {1: 2}}, r"\$\.a would lose its key 1"),
        (Any, {1, 2}, "is a set"),
        (Any, b"a", "is a bytes"),
        (Any, Decimal(1), "is a Decimal"),
        (Any, Level.LOW, "is a Level"),
        (Any, Cat("tom"), "is a Cat"),
        (Any, collections.defaultdict(list), "is a defaultdict"),
        (dict, {"at": date(2030, 1, 1)}, r"\$\.at is a date"),
        (Order, dataclasses.replace(ORDER, note=(1,)), r"\$\.note is a tuple"),
        (Cat, Kitten("tom", 3), "is a Kitten"),
        (tuple[Cat, ...], [Kitten("tom", 3)], r"\$\[0\] is a Kitten"),
        (collections.deque[float], [2**53 + 1], r"\$\[0\] is 9007199254740993"),
        (collections.OrderedDict[str, Cat], {"a": Dog("rex")}, r"\$\.a is a Dog"),
        (Point, [1, 2**53 + 1], r"\$\[1\] is 9007199254740993"),
        (Cat, Cat(3), r"\$\.name"),
        (Cat, Dog("rex"), "is a Dog"),
        (Row, {"at": date(2030, 1, 1), "extra": 1}, "'extra'"),
        (int, "1", "Expected `int`"),
        (int, True, "Expected `int`"),
        (None, 1, "Expected `null`"),
        (float, 2**53 + 1, "exactly"),
        (str, "\ud800", "cannot be stored"),
        (int, 10**5000, "cannot be stored"),
        (Any, object(), "no JSON form"),
        (Login, Login(password="hunter2"), r"\$\.password"),
        (Hidden, Hidden(count=3), r"\$\.count"),
        (Hidden, Hidden(ratio=0.5), r"\$\.ratio"),
        (Hidden, Hidden(items=[1]), r"\$\.items"),
        (Hidden, Hidden(table={}), r"\$\.table"),
        (Private, Private(1), r"\$\._secret"),
        (Taxed, Taxed(100), r"\$\.cents"),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isascii() else "",
)
def test_a_value_that_would_come_back_changed_is_refused(annotation, value, complaint):
    with pytest.raises(Invalid, match=f"^the value.*{complaint}"):
        shape_of(annotation).encode(value, "the value")


def test_a_union_of_classes_may_be_annotated():
    assert copy_of(Dog("Rex"), Annotated[Cat | Dog, "a pet"]) == Dog("Rex")


def test_a_union_of_classes_may_be_inside_another_type():
    class Paid(msgspec.Struct, tag=True): ...

    class Lost(msgspec.Struct, tag=True): ...

    assert copy_of([Lost(), Paid()], list[Paid | Lost]) == [Lost(), Paid()]
    assert copy_of([Dog("Rex"), Cat("Tom")], list[Cat | Dog]) == [Dog("Rex"), Cat("Tom")]


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_the_limit_on_depth_is_exact():
    assert copy_of(nested(100)) == nested(100)
    cycle = []
    cycle.append(cycle)
    for value in (nested(101), nested(5000), cycle):
        with pytest.raises(Invalid, match="100 deep"):
            copy_of(value)


@dataclasses.dataclass
class Link:
    next: "Link | None"


def test_the_limit_on_depth_is_exact_for_objects_too():
    chain = None
    for _ in range(100):
        chain = Link(chain)
    assert copy_of(chain, Link) == chain
    with pytest.raises(Invalid, match="100 deep"):
        copy_of(Link(chain), Link)


def test_the_limit_on_size_is_exact():
    largest = "x" * (MAX_VALUE_BYTES - 2)
    assert copy_of(largest, str) == largest
    with pytest.raises(Invalid, match="16,777,217 bytes"):
        copy_of(largest + "x", str)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=2)
ANYTHING = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=2) | st.integers() | st.none(), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(ANYTHING)
def test_an_unannotated_value_is_never_changed_in_silence(value):
    try:
        copy = copy_of(value)
    except Invalid:
        return
    assert repr(copy) == repr(value)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("abcd", b"abcd"),
        ("https://example.com/", Path("a")),
        ("007", Decimal("7")),
        ("red", Colour.RED),
        ("2020-01-01", date(2020, 1, 1)),
        ([1, 1], {1}),
        (Cat("Tom"), Dog("Tom")),
    ],
)
def test_a_union_keeps_the_member_in_whichever_order_it_is_written_and_read(one, other):
    first, second = type(one), Path if isinstance(other, Path) else type(other)
    shapes = Shape(first | second), Shape(second | first)
    for value, writer, reader in itertools.product((one, other), shapes, shapes):
        copy = reader.decode(writer.encode(value, "it"), "it")
        assert (type(copy), copy) == (type(value), value)


def test_plain_json_that_fits_two_members_becomes_the_one_written_first():
    assert copy_of({"name": "Tom"}, Cat | Dog) == Cat("Tom")
    assert copy_of({"name": "Tom"}, Dog | Cat) == Dog("Tom")


@pytest.mark.parametrize("encode", [encode_for_receiver, encode_set_fields])
@pytest.mark.parametrize("wrap", [lambda login: login, lambda login: {"logins": [login]}])
def test_a_secret_is_refused_by_a_sender_that_has_no_annotation(encode, wrap):
    with pytest.raises(Invalid, match=r"\.password would come back as") as caught:
        encode(wrap(Login(password="hunter2")), "the payload")
    assert "hunter2" not in str(caught.value)


def test_a_set_that_would_gain_a_member_is_refused():
    class Account(pydantic.BaseModel):
        roles: Annotated[set[str], pydantic.AfterValidator(lambda roles: roles | {"reader"})]

    account = Account(roles={"writer"})
    account.roles.remove("reader")
    with pytest.raises(Invalid, match=r"roles would come back as .*reader"):
        shape_of(Account).encode(account, "it")


def test_a_record_may_come_back_as_an_equal_of_another_class_only_where_its_annotation_says_so():
    @dataclasses.dataclass
    class Stray(Cat):
        def __eq__(self, other):
            return other in (Cat(self.name), {"name": self.name})

    shape = shape_of(Cat)
    assert repr(shape.decode(shape.encode(Stray("tom"), "it"), "it")) == repr(Cat("tom"))
    with pytest.raises(Invalid, match="is a Stray and would come back as a dict"):
        shape_of(Any).encode(Stray("tom"), "it")


def test_a_set_whose_members_would_merge_is_refused():
    repeated = datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    moments = {repeated, repeated.replace(tzinfo=timezone(timedelta(hours=2)))}
    assert len(moments) == 2  # in the hour that a zone repeats, a datetime equals none of another zone
    with pytest.raises(Invalid, match="would come back as"):
        shape_of(set[datetime]).encode(moments, "it")
