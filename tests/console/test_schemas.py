"""A start without the code is refused at once if its arguments are wrong, and never if they are right."""

import collections
import contextlib
import dataclasses
import enum
import functools
import json
import sqlite3
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar
from uuid import UUID

import attrs
import httpx
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from perdure import BlockingRuntime, Invalid, Machine, Runtime, State, workflow
from perdure.client.engine import engine_of
from perdure.console.starting import check
from perdure.console.web import create_app
from perdure.core.values import shape_of, without_notes
from perdure.definitions.registry import stored_outlines
from perdure.definitions.schemas import schema_of
from perdure.storage import MemoryStore
from tests.console import shop
from tests.console.commands import complaint
from tests.console.serving import BEARER, TOKEN
from tests.core import test_value_property as generated
from tests.core.test_values import Cat, Dog
from tests.promises.record import STORED

T = TypeVar("T")
Size = enum.Enum("Size", {"SMALL": "small", "LARGE": "large"})
Level = enum.IntEnum("Level", ["LOW", "HIGH"])
Rights = enum.Flag("Rights", ["READ", "WRITE"])


class Lenient(enum.StrEnum):
    OTHER = "other"

    @classmethod
    def _missing_(cls, value):
        return cls.OTHER


@dataclasses.dataclass
class Tree:
    x: int
    children: "list[Tree]" = dataclasses.field(default_factory=list)


class Line(BaseModel):
    model_config = ConfigDict(extra="forbid")
    sku: str = Field(min_length=1)
    count: pydantic.PositiveInt = 1
    size: Size | None = None
    parts: "list[Line]" = []


class Camel(BaseModel):
    unit_price: Decimal = Field(alias="unitPrice")


def to_int(value):
    return value if type(value) is int else 0


UUID_TEXT = "12345678-1234-5678-1234-567812345678"
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    3,
    -1,
    5.0,
    0.5,
    10**30,
    1e300,
    "",
    "a",
    "abcd",
    " a ",
    "1",
    " 1 ",
    "1_0",
    "1.0",
]
SCALARS += [
    "1e3",
    "\u0663",
    "inf",
    "-Infinity",
    "NaN",
    "yes",
    "small",
    "other",
    "YQ==",
    "P1D",
    "-p1d",
    "09:30:00",
]
SCALARS += [
    "09:30",
    "2030-01-31",
    "2030-01-31T09:30:00Z",
    "2030-01-31 09:30:00",
    "2030-01-31t00:00:00z",
    "86400",
]
SCALARS += [
    UUID_TEXT,
    UUID_TEXT.replace("-", ""),
    f"urn:uuid:{UUID_TEXT}",
    f"{{{UUID_TEXT}}}",
    "\x851",
    "https://shop.example",
]
VALUES = [*SCALARS, [], [1], [1, 1], ["1"], [1, "a"], [1, "a", 2], [[1]], [None], {}, {"1": 1}, {"a": "1"}]
VALUES += [
    {"x": 1},
    {"x": "1"},
    {"x": 1, "y": 2},
    {"$type": "int", "$value": 1},
    {"$type": "Cat", "name": "a"},
]
VALUES += [
    {"name": "a"},
    {"sku": "a", "count": "2"},
    {"sku": "a", "$type": "Line"},
    {"unit_price": 1},
    {"unitPrice": 1},
]

PARTS = [
    *(type(None), bool, int, float, str, bytes, Decimal, UUID, datetime, date, time, timedelta, Path, Any),
    *(
        Size,
        Level,
        Rights,
        Lenient,
        Literal["a", 1],
        Literal["a"],
        Literal[True],
        Literal[1],
        Tree,
        Line,
        Camel,
    ),
    *(
        list[int],
        set[int],
        tuple[int, str],
        tuple[int, ...],
        collections.deque[int],
        dict[int, int],
        dict[str, int],
    ),
    *(
        int | None,
        int | str,
        Cat | Dog,
        Line | Tree,
        int | Decimal | date,
        Size | None,
        collections.Counter[str],
    ),
    *(
        pydantic.PositiveInt,
        pydantic.StrictInt,
        pydantic.Json[int],
        pydantic.HttpUrl,
        pydantic.SkipValidation[int],
    ),
    *(
        Annotated[int, msgspec.Meta(ge=1)],
        Annotated[str, msgspec.Meta(max_length=1)],
        pydantic.conlist(int, max_length=1),
    ),
    Annotated[int, pydantic.BeforeValidator(to_int)],
    Annotated[int, pydantic.AfterValidator(abs), Field(gt=0)],
    Annotated[int, pydantic.WrapValidator(lambda value, _: 1)],
    Annotated[str, pydantic.StringConstraints(strip_whitespace=True, max_length=1)],
    Annotated[list[pydantic.OnErrorOmit[int]], Field(max_length=1)],
]


def holders(part):
    """Classes of every kind, with the part as their field `x`."""

    def model(field=..., **config):
        return pydantic.create_model("Model", __config__=ConfigDict(**config), x=(part, field))

    class Filled(model()):
        @pydantic.model_validator(mode="before")
        @classmethod
        def fill(cls, given):
            return given if isinstance(given, dict) else {"x": given}

    class OwnInit(model()):
        def __init__(self, y=None, **rest):
            super().__init__(**{"x": y} | rest)

    class Box(msgspec.Struct, Generic[T]):
        x: T

    plain = dataclasses.make_dataclass("Plain", [("x", part), ("y", int, dataclasses.field(init=False))])
    plain.__post_init__ = lambda self: setattr(self, "y", 0)
    yield from (model(), model(extra="forbid"), Filled, OwnInit, pydantic.RootModel[part], Box[part])
    yield model(coerce_numbers_to_str=True, str_strip_whitespace=True)
    yield from (
        model(Field(alias="y"), populate_by_name=True, extra="forbid"),
        model(Field(serialization_alias="y")),
    )
    yield model(Field(validation_alias=pydantic.AliasChoices("y", "x")))
    yield pydantic.dataclasses.dataclass(type("Checked", (), {"__annotations__": {"x": part}}))
    yield from (plain, pydantic.RootModel[plain], TypedDict("Keys", {"x": part, "y": NotRequired[int]}))
    yield attrs.define(type("Private", (), {"__annotations__": {"_x": part}}))
    yield from (NamedTuple("Pair", [("x", part)]), msgspec.defstruct("Row", [("x", part)], array_like=True))
    yield msgspec.defstruct("Tagged", [("x", part)], tag=True, forbid_unknown_fields=True, rename={"x": "y"})


def passes(annotation, value):
    try:
        check({"properties": {"it": schema_for(annotation)}}, {"it": value}, "it")
    except Invalid:
        return False
    return True


def is_read(annotation, value):
    try:
        shape_for(annotation).decode(json.dumps(value).encode(), "it")
    except Invalid:
        return False
    return True


def _by_identity(function):
    """Equal annotations may be read otherwise, and some have no hash."""
    last = [object(), None]

    def remembering(annotation):
        if last[0] is not annotation:
            last[:] = annotation, function(annotation)
        return last[1]

    return remembering


schema_for, shape_for = _by_identity(schema_of), _by_identity(shape_of)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", PARTS, ids=range(len(PARTS)))
def test_no_value_that_a_worker_reads_is_refused(part):
    held = [each for x in VALUES for each in (x, {"x": x}, {"y": x}, {"_x": x}, [x, 0], {"x": x, "y": "a"})]
    read = [(kind, each) for kind in (part, *holders(part)) for each in held if is_read(kind, each)]
    assert [case for case in read if not passes(*case)] == [] != read


def altered(plain):
    """The JSON with some part replaced, added or left out."""
    options = [st.just(plain), st.sampled_from(VALUES)]
    if isinstance(plain, list) and plain:
        options += [altered(plain[-1]).map(lambda last: [*plain[:-1], last]), st.just([*plain, plain[-1]])]
    if isinstance(plain, dict):
        options += [st.just({**plain, "more": 1}), st.just(dict(list(plain.items())[1:]))]
        options += [
            altered(item).map(lambda new, key=key: {**plain, key: new}) for key, item in plain.items()
        ]
    return st.one_of(options)


@generated.often(200)
@given(generated.with_values(generated.kinds(generated.SCALARS, hard=True)), st.data())
def test_nor_is_one_of_a_generated_type(case, data):
    annotation, value = case
    with contextlib.suppress(Invalid):
        plain = json.loads(bytes(without_notes(shape_of(annotation).encode(value, "it"))))
        for each in (plain, data.draw(altered(plain)), data.draw(altered(plain))):
            assert passes(annotation, each) or not is_read(annotation, each)


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (int, "17", 'does not fit its type: expected integer, got "17"'),
        (int | None, [], "expected integer, got []"),
        (datetime, "tomorrow", '"tomorrow" is not a valid date-time'),
        (Decimal, "cheap", '"cheap" is not a valid decimal'),
        (UUID, "17", "not a valid uuid"),
        (int, 5.0, "5.0 is not a valid integer"),
        (list[int | None], [None, 1, 2.0], "at $[2] does not fit its type: 2.0 is not a valid integer"),
        (date, "2030-02-31", '"2030-02-31" is not a valid date'),
        (datetime | None, "2030-01-31T25:00:00Z", "not a valid date-time"),
        (time, "09:30", "not a valid time"),
        (timedelta, "Pizza", "not a valid duration"),
        (UUID, "-" * 32, "not a valid uuid"),
        (shop.Order, {"id": 1, "total": "1,5"}, 'at $.total does not fit its type: "1,5" is not a valid'),
        (Size, "huge", '"huge" is not one of "small" or "large"'),
        (pydantic.PositiveInt, 0, "0 is less than or equal to the minimum of 0"),
        (Annotated[str, msgspec.Meta(max_length=1)], "x" * 9000, "longer than 1"),
        (tuple[int, str], [1], "less than 2 items"),
        (
            dict[str, list[int]],
            {"a": [1, None]},
            "at $.a[1] does not fit its type: expected integer, got null",
        ),
        (shop.Order, {"total": 1}, '"id" is a required property'),
        (Cat | Dog, {"name": 3}, "at $.name does not fit its type: expected string, got 3"),
        (Cat | Dog, "rex", "expected object"),
        (
            Line,
            {"sku": "a", "count": "two"},
            'at $.count does not fit its type: "two" is not a valid integer',
        ),
        (Line, {"sku": "a", "cuont": 2}, "'cuont' was unexpected"),
        (Line, {"sku": "a", "size": "huge"}, "at $.size"),
        (Camel, {"price": 1}, '"unitPrice" is a required property'),
        (Tree, {"x": 1, "children": {}}, "at $.children"),
    ],
)
def test_a_usual_mistake_is_refused_with_its_place(annotation, value, words):
    assert not is_read(annotation, value)
    with pytest.raises(Invalid, match=r"^argument 'it' of workflow 'w' ") as refusal:
        check({"properties": {"it": schema_of(annotation)}}, {"it": value}, "workflow 'w'")
    assert words in str(refusal.value) and len(str(refusal.value)) < 300


def test_the_faults_of_a_large_value_in_a_union_are_not_gathered():
    for annotation, ending in (list[int] | str, "its type"), (list[int] | None, 'got "a"'):
        with pytest.raises(Invalid, match=f"{ending}$"):
            check({"properties": {"it": schema_of(annotation)}}, {"it": ["a"] * 3000}, "workflow 'w'")


def test_classes_that_all_refer_to_each_other_give_a_schema_of_bounded_size():
    kinds = [dataclasses.make_dataclass(f"Kind{n}", [(f"f{m}", Any) for m in range(12)]) for n in range(12)]
    for kind in kinds:
        kind.__annotations__.update({f"f{m}": other for m, other in enumerate(kinds)})
    assert 10_000 < len(json.dumps(schema_of(kinds[0]))) < 200_000


def supplies_the_user(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function("ada", *args, **kwargs)

    return wrapper


@workflow
@supplies_the_user
async def greet(user: str, times: int) -> str:
    return user * times


@workflow
async def tally(first: int, /, *more: int, password: str = "hunter2", **named: Size) -> int:
    return first + sum(more) + len(named)


ballot = Machine("ballot", [State("open")], schema=Line)
DEFINITIONS = [shop.checkout, greet, tally, ballot]


def test_the_command_refuses_a_wrong_argument_and_makes_no_run(perdure, sqlite_url):
    with BlockingRuntime(DEFINITIONS, store=sqlite_url, shutdown_grace=0) as rt:
        for words, expected in {
            'checkout {"id":"x"}': "argument 'order' of workflow 'checkout' at $.id",
            'checkout {"id":1} --kwargs {"rush":"yes"}': "argument 'rush'",
            "tally 1 2 null": "argument 'more' of workflow 'tally' at $[1]",
            'tally 1 --kwargs {"a":"huge"}': "argument 'named' of workflow 'tally' at $.a",
            'greet --kwargs {"times":"x"}': "argument 'times'",
            'ballot {"count":1}': "argument 'data' of machine 'ballot'",
        }.items():
            assert expected in complaint(perdure("start", *words.split())), words
        assert not list(rt.runs())
        for words, result in {'tally 1 2 --kwargs {"a":"small"}': 4, "greet 2": "adaada"}.items():
            assert rt.get(perdure("start", *words.split()).out.strip()).result() == result
        assert perdure("start", "ballot").status == perdure("start", "ballot", '{"sku":"a"}').status == 0


def test_what_the_first_release_registered_has_no_schema_and_starts_unchecked(perdure, sqlite_url):
    with contextlib.closing(sqlite3.connect(sqlite_url)) as db:
        db.executescript((STORED / "1.sqlite.sql").read_text(encoding="utf-8"))
    assert perdure("start", "quick", '"no order"').status == 0


async def test_the_api_holds_starts_to_the_stored_schema_which_has_no_defaults():
    store = MemoryStore()
    async with Runtime(DEFINITIONS, store=store), Runtime(store=store.sibling()) as bare:
        transport = httpx.ASGITransport(create_app(bare, token=TOKEN))
        async with httpx.AsyncClient(
            transport=transport, base_url="http://test/api", headers=BEARER
        ) as client:
            refused = await client.post("/runs", json={"workflow": "checkout", "args": [{"id": "x"}]})
            assert (refused.status_code, refused.json()["code"]) == (400, "invalid")
            assert not [info async for info in bare.runs()]
            assert (await client.post("/runs", json={"workflow": "tally", "args": [1]})).status_code == 201
        stored = await stored_outlines(engine_of(bare).running())
    assert "hunter2" not in repr(stored)
    checkout = next(each.schema for each in stored if each.name == "checkout")
    order, rush = checkout["properties"].values()
    assert (checkout["required"], rush) == (["order"], {"type": "boolean"})
    assert (order["title"], order["required"]) == ("Order", ["id"])
    assert order["properties"]["total"]["format"] == "decimal"
