"""The annotations that ordinary programs write are stored exactly, and hopeless ones are refused at once."""

import collections
import dataclasses
import enum
import ipaddress
import numbers
import re
import socket
import subprocess
import sys
import textwrap
import types
import typing
from collections import abc
from datetime import UTC, date, datetime
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, NotRequired, Self, TypeVar

import attrs
import msgspec
import numpy
import pydantic
import pytest
from pydantic import BaseModel, Field, PositiveInt
from pydantic_core import core_schema
from typing_extensions import TypeAliasType, TypedDict

from perdure import Invalid
from perdure.core.values import encode_for_receiver, shape_of, without_notes
from tests.core.test_values import Cat, Colour, Dog, Level, copy_of

if TYPE_CHECKING:
    import elsewhere
    from elsewhere import Settings

T = TypeVar("T")
Pet = Cat | Dog


class Said(typing.TypedDict):
    words: str


class Shouted(typing.TypedDict):
    words: str
    volume: int


class Text(BaseModel):
    kind: Literal["text"] = "text"
    words: str


class Picture(BaseModel):
    kind: Literal["picture"] = "picture"
    size: int


Part = Annotated[Text | Picture, Field(discriminator="kind")]


@dataclasses.dataclass(frozen=True)
class Home:
    pets: tuple[Pet, ...]
    rooms: int = 1
    first: str = dataclasses.field(init=False, default="")

    def __post_init__(self):
        object.__setattr__(self, "first", type(self.pets[0]).__name__)


@attrs.frozen
class Kennel:
    _guest: Pet


class Shelter(msgspec.Struct, rename="camel", tag=True):
    all_pets: list[Pet] = []


class Leash(NamedTuple):
    pet: Pet
    metres: int = 2


class Visit(TypedDict):
    pet: Pet
    vet: NotRequired[Pet]


class Owner(BaseModel):
    pets: list[Pet]


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


@dataclasses.dataclass
class PetBox(Box[Pet]):
    inner: Self | None = None


@dataclasses.dataclass
class Add:
    left: "Add | Multiply | int"


@dataclasses.dataclass
class Multiply:
    left: "Add | Multiply | int"


@pydantic.dataclasses.dataclass
class Stock:
    count: int = Field(gt=0, alias="howMany")
    label: Annotated[str, pydantic.StringConstraints(strip_whitespace=True)] = ""
    photo: bytes = b"\xff"


@pydantic.dataclasses.dataclass
class Doubled:
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def double(cls, n):
        return 2 * n


@pydantic.dataclasses.dataclass(config={"strict": True})
class Strict:
    pet: Pet


@dataclasses.dataclass(init=False)
class Price:
    cents: PositiveInt
    tags: list[str] = dataclasses.field(default_factory=list)

    def __init__(self, euros):
        self.cents, self.tags = 100 * euros, []


@attrs.frozen
class Gross:
    cents: PositiveInt = attrs.field(converter=lambda net: net + 20, validator=attrs.validators.lt(500))
    tags: list[str] = attrs.Factory(list)


@dataclasses.dataclass
class Seeded:
    size: int
    verbose: dataclasses.InitVar[bool] = False

    def __post_init__(self, verbose): ...


class Outgoing(BaseModel):
    user_id: int = Field(0, serialization_alias="userId")


class Incoming(BaseModel):
    user_id: int = Field(validation_alias="userId")


class Sloppy(BaseModel):
    count: int = None


class Ratio(enum.Enum):
    HALF = 0.5
    PAIR = (1, 2)


@dataclasses.dataclass
class Job:
    settings: "Settings"
    more: "list[elsewhere.Extra[int]]"
    day: "date"


class Wired(BaseModel, arbitrary_types_allowed=True):
    link: socket.socket


@dataclasses.dataclass
class Connected:
    links: dict[str, list[socket.socket]]


@dataclasses.dataclass
class Hooked:
    on_done: abc.Callable | None = None
    on_error: list[abc.Callable] = dataclasses.field(default_factory=list)


Commas = Annotated[
    list[str],
    pydantic.BeforeValidator(lambda text: text.split(",")),
    pydantic.PlainSerializer(",".join),
]
Vector = Annotated[
    numpy.ndarray, pydantic.PlainValidator(numpy.array), pydantic.PlainSerializer(numpy.ndarray.tolist)
]
Named = Annotated[
    Annotated[Cat, pydantic.Tag("cat")] | Annotated[Dog, pydantic.Tag("dog")],
    pydantic.Discriminator(
        lambda pet: {"rex": "dog", "tom": "cat"}.get(msgspec.to_builtins(pet)["name"], "fish")
    ),
]
Pets = TypeAliasType("Pets", list[Pet])
Nested = TypeAliasType("Nested", "list[Nested] | date")
Thicket = TypeAliasType("Thicket", "list[Thicket] | tuple[Thicket, ...] | abc.Sequence[Thicket] | Pet")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))
TOM, REX = Cat("tom"), Dog("rex")


def reordered():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    return ordered


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (dict[str, list[Pet | None]], {"a": [REX, None, TOM]}),
        (tuple[Pet, int], (REX, 1)),
        (list[Cat] | list[Dog], [REX]),
        (list[date] | list[str], ["2030-01-01"]),
        (dict[str, list[float] | list[int]], {"a": [1]}),
        (dict[str, int] | Said, {"words": "a"}),
        (list[str | date], ["2030-01-01", date(2030, 1, 1)]),
        (str | list[Said | Shouted], [{"words": "a"}, {"words": "b", "volume": 11}]),
        (list[Part], [Text(words="a"), Picture(size=3)]),
        (Home, Home((REX, TOM))),
        (Kennel, Kennel(REX)),
        (Shelter, Shelter([REX])),
        (Leash, Leash(REX)),
        (Visit, {"pet": REX}),
        (Owner, Owner(pets=[REX, TOM])),
        (Box[Pet], Box(REX)),
        (PetBox, PetBox(REX, PetBox(TOM))),
        (Add, Add(Multiply(Add(1)))),
        (list[PositiveInt], [1]),
        (dict[PositiveInt, pydantic.NegativeFloat], {1: -1.5}),
        (Annotated[str, pydantic.StringConstraints(to_lower=True)], "As Given"),
        (Annotated[int, Field(alias="n", gt=0)], 1),
        (Commas, ["a", "b"]),
        (Vector, numpy.array([1.5, 2])),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
        (pydantic.JsonValue, {"a": [1]}),
        (pydantic.Json[list[int]], [1]),
        (pydantic.Base64Bytes, b"\xff"),
        (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
        (list[Stock], [Stock(howMany=2)]),
        (Doubled, Doubled(1)),
        (Strict, Strict(REX)),
        (list[Named], [REX, TOM]),
        (Price, Price(euros=2)),
        (Gross, Gross(100)),
        (Seeded, Seeded(1)),
        (Outgoing, Outgoing(user_id=7)),
        (list[Incoming], [Incoming(userId=7)]),
        (Sloppy, Sloppy()),
        (pydantic.RootModel[Any], pydantic.RootModel[Any]({"size": (3, 4), "tags": {"a"}})),
        (collections.deque[int] | list[int], collections.deque([1])),
        (list[ipaddress.IPv4Address], [ipaddress.IPv4Address("192.0.2.1")]),
        (Fraction, Fraction(1, 3)),
        (complex, 1 + 2j),
        (re.Pattern[str], re.compile("a+")),
        (list[Ratio], [Ratio.HALF, Ratio.PAIR]),
        (Literal[Colour.RED, b"a"], Colour.RED),
        (Pets, [REX]),
        (Nested, [[date(2030, 1, 1)], []]),
        (Pair[Pet], (REX, TOM)),
        (typing.LiteralString, "a"),
        (collections.deque[Pet], collections.deque([REX], maxlen=3)),
        (collections.OrderedDict[str, int], reordered()),
        (collections.Counter[tuple[str, int]], collections.Counter([("a", 1)])),
        (collections.Counter, collections.Counter("aab")),
        (collections.defaultdict[str, list[int]], collections.defaultdict(list, a=[1])),
        (collections.defaultdict[str, Any], collections.defaultdict(set)),
        (collections.defaultdict[str, int], collections.defaultdict(None)),
        (collections.defaultdict[str, Fraction], collections.defaultdict(Fraction)),
        (collections.ChainMap[str, int], collections.ChainMap({"a": 1})),
        (collections.UserList[int], collections.UserList([1])),
        (collections.UserDict[str, int], collections.UserDict(a=1)),
        (collections.UserString, collections.UserString("a")),
        (types.MappingProxyType[str, int], types.MappingProxyType({"a": 1})),
        (dict[bool | None, int], {True: 1, None: 2}),
        (dict[PositiveInt, Pet], {1: REX}),
        (dict[Ratio, Pet], {Ratio.HALF: TOM, Ratio.PAIR: REX}),
        (dict[numpy.int8, str], {numpy.int8(1): "a"}),
        (dict[int, Pet], {1: REX}),
        (abc.Iterable[Pet], [REX]),
        (abc.Iterable[int], {1, 2}),
        (abc.Sequence[int], collections.deque([1])),
        (abc.Sequence[dict[str, Any]], ({"a": 1},)),
        (abc.Mapping[str, Pet], {"a": REX}),
        (abc.Hashable, "a"),
        (numbers.Real, 1.5),
        (numpy.float32, numpy.float32(0.1)),
        (list[numpy.integer], [numpy.int64(2**62)]),
        (numpy.bool_, numpy.True_),
        (numpy.datetime64, numpy.datetime64("2030-01-01")),
        (Job, Job({"a": 1}, [[1]], date(2030, 1, 1))),
        (Hooked, Hooked()),
        (abc.Callable | None, None),
    ],
    ids=lambda each: re.sub(r" at 0x\w+|tests\.core\.\w+\.", "", repr(each))[:40],
)
def test_a_value_comes_back_exactly(annotation, value):
    copy = copy_of(value, annotation)
    assert (type(copy), repr(copy)) == (type(value), repr(value))


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (float, numpy.array([2, 4]).mean(), 3.0),
        (int, numpy.array([2, 4]).sum(), 6),
        (bool, numpy.True_, True),
        (Any, {"a": [numpy.float32(0.5), numpy.str_("b")]}, {"a": [0.5, "b"]}),
        (dict[int, float], {numpy.int8(1): numpy.int8(2)}, {1: 2.0}),
        (Box[int], Box(numpy.uint64(2**63)), Box(2**63)),
        (pydantic.RootModel[Any], pydantic.RootModel[Any](numpy.int8(1)), pydantic.RootModel[Any](1)),
        (abc.Iterable[int], range(2), [0, 1]),
        (numpy.float32 | float, 0.5, 0.5),
        (abc.Iterable[str], {"a": 1}.keys(), ["a"]),
        (list[Part], [{"kind": "picture", "size": 1}], [Picture(size=1)]),
        (list[Pet], [{"name": "rex", "$type": "Dog"}], [REX]),
        (list[Cat] | list[Dog], (REX,), [REX]),
        (collections.deque[Cat] | collections.deque[Dog], (REX,), collections.deque([REX])),
        (tuple[Cat, int] | tuple[Dog, int], (REX, Level.LOW), (REX, 1)),
        (dict[PositiveInt, Pet], {"1": {"name": "tom"}}, {1: TOM}),
        (Stock, {"howMany": 2}, Stock(howMany=2)),
        (Stock, {"count": 2, "label": " a "}, Stock(howMany=2, label="a")),
        (Commas, "a,b", ["a", "b"]),
        (list[Named], [{"name": "rex"}, {"name": "tom"}], [REX, TOM]),
        (Price, {"cents": 200}, Price(euros=2)),
        (Gross, {"cents": 120}, Gross(100)),
        (pydantic.AwareDatetime, "2030-01-01T00:00:00Z", datetime(2030, 1, 1, tzinfo=UTC)),
    ],
)
def test_a_value_becomes_the_equal_one_that_its_annotation_names(annotation, value, expected):
    copy = copy_of(value, annotation)
    assert (type(copy), copy) == (type(expected), expected)


@pytest.mark.parametrize(
    ("annotation", "value", "complaint"),
    [
        (PositiveInt, -1, "greater than 0"),
        (dict[str, list[PositiveInt | None]], {"a": [1, 0]}, "greater than 0"),
        (Box[PositiveInt], Box(0), r"greater than 0.*\$\.content"),
        (Annotated[list[Pet], Field(min_length=1)], [], "at least 1"),
        (Annotated[list[Pet], msgspec.Meta(max_length=1)], [REX, TOM], "length <= 1"),
        (Annotated[PositiveInt, msgspec.Meta(le=5)], 6, "<= 5"),
        (Stock, {"howMany": 0}, "greater than 0"),
        (Stock, {"count": 0}, "greater than 0"),
        (Named, {"name": "wanda"}, "the tag 'fish'"),
        (Gross, {"cents": 500}, "must be < 500"),
        (abc.Hashable, (1, 2), "is a tuple"),
        (list[Part], [{"kind": "song"}], "song"),
        (pydantic.HttpUrl, "nowhere", "valid URL"),
        (pydantic.AwareDatetime, datetime(2030, 1, 1), "timezone"),
        (pydantic.SecretStr, pydantic.SecretStr("hunter2"), "would come back"),
        (float, numpy.float64("nan"), "nan"),
        (int, numpy.float64(1.5), "Expected `int`"),
        (numpy.uint8, 256, "out of bounds"),
        (numpy.float32, 0.1, "would come back"),
        (Any, numpy.datetime64(1, "ns"), "no JSON form"),
        (list[int], numpy.array([1]), "tolist"),
        (abc.Iterable[int], iter([1]), "no JSON form"),
        (collections.defaultdict[str, int], collections.defaultdict(lambda: 5), "factory"),
        (Job, Job(Path("a"), [], date(2030, 1, 1)), r"\$\.settings is a"),
        (abc.Callable | None, print, "no JSON form"),
    ],
)
def test_a_value_that_breaks_its_annotation_s_rules_is_refused(annotation, value, complaint):
    with pytest.raises(Invalid, match=complaint) as caught:
        shape_of(annotation).encode(value, "the value")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "annotation",
    [
        socket.socket,
        abc.Callable[[int], int],
        abc.Iterator[int],
        type[Cat],
        numpy.ndarray,
        tuple[int, socket.socket],
        socket.socket | abc.Callable,
        Annotated[socket.socket, Field(description="a link")],
        Box[socket.socket],
        Wired,
        pydantic.ImportString,
        3,
    ],
    ids=repr,
)
def test_an_annotation_that_can_never_be_stored_is_refused_at_once(annotation):
    with pytest.raises(Invalid, match=r"cannot be stored.*no JSON form"):
        shape_of(annotation)


@pytest.mark.parametrize("annotation", [list[tuple[int, socket.socket]], Connected, list[Wired]], ids=repr)
def test_a_step_may_not_return_what_could_be_stored_only_if_empty(annotation):
    refusal = shape_of(annotation).refusal_as_result
    assert "cannot be stored" in refusal and "a socket has no JSON form" in refusal


@dataclasses.dataclass
class Report:
    rows: int
    errors: list[Exception]


class Pool(BaseModel, arbitrary_types_allowed=True):
    size: int
    links: list[socket.socket]


@dataclasses.dataclass
class Job:
    rows: int
    link: socket.socket = None


@pytest.mark.parametrize("value", [Report(1, []), Pool(size=1, links=[])], ids=repr)
def test_an_empty_container_beside_other_data_may_have_any_items(value):
    assert copy_of(value, type(value)) == value
    assert shape_of(type(value)).refusal_as_result is None


def test_a_value_that_holds_nothing_of_an_unstorable_type_is_taken():
    assert copy_of([], list[socket.socket]) == []
    assert copy_of({}, dict[str, abc.Callable]) == {}
    assert copy_of({"rows": 1}, Job) == Job(1)
    with pytest.raises(Invalid, match="no JSON form"):
        copy_of(Report(1, [KeyError()]), Report)


def test_a_nested_defaultdict_keeps_making_its_values():
    value = collections.defaultdict(lambda: collections.defaultdict(int))
    copy = copy_of(value, collections.defaultdict[str, collections.defaultdict[str, int]])
    assert copy["a"]["b"] == 0


def test_a_member_is_named_only_where_its_json_would_mislead():
    assert shape_of(list[Pet]).encode([REX], "it") == msgspec.Raw(b'[{"name":"rex","$type":"Dog"}]')
    stored = shape_of(list[Part]).encode([Picture(size=1)], "it")
    assert bytes(without_notes(stored)) == b'[{"kind":"picture","size":1}]'
    assert bytes(without_notes(shape_of(list[float] | list[int]).encode([1], "it"))) == b"[1]"
    assert bytes(shape_of(float | PositiveInt).encode(1, "it")) == b"1"


def test_the_first_member_that_fits_is_not_named_though_its_class_does_not_tell():
    litter = list[Cat] | list[Dog]
    assert bytes(shape_of(litter).encode([TOM], "it")) == b'[{"name":"tom"}]'
    stored = shape_of(list[litter]).encode([[TOM], [REX]], "it")
    first, second = msgspec.json.decode(stored)
    assert (first, second["$value"]) == ([{"name": "tom"}], [{"name": "rex"}])


class Money:
    """It has no `__eq__`, and its JSON leaves out the currency."""

    def __init__(self, cents, currency="EUR"):
        self.cents, self.currency = cents, currency

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.no_info_plain_validator_function(
            cls, serialization=core_schema.plain_serializer_function_ser_schema(lambda money: money.cents)
        )


class SlottedMoney(Money):
    """Its `__dict__` is empty, and so shows nothing of its value."""

    __slots__ = ("cents", "currency")


def test_an_object_that_compares_by_identity_is_stored_if_its_attributes_come_back():
    copy = copy_of(Money(5), Money)
    assert (type(copy), vars(copy)) == (Money, {"cents": 5, "currency": "EUR"})


@pytest.mark.parametrize("kind", [Money, SlottedMoney])
def test_an_object_that_compares_by_identity_is_refused_if_it_would_lose_an_attribute(kind):
    with pytest.raises(Invalid, match="would come back as"):
        copy_of(kind(5, "USD"), kind)


def test_two_members_of_one_name_are_told_apart():
    other = dataclasses.make_dataclass("Cat", [("name", str)])
    assert copy_of([other("a"), TOM], list[Cat | other]) == [other("a"), TOM]


@pytest.mark.parametrize("leaf", [b"1", b"null"])
def test_a_recursive_union_reads_each_level_a_bounded_number_of_times(leaf):
    """Two readings at each of sixty levels would never end."""
    data = b'{"left":' * 60 + leaf + b"}" * 60
    if leaf == b"1":
        assert repr(shape_of(Add).decode(data, "it")).count("Add") == 60
    else:
        with pytest.raises(Invalid, match="does not fit"):
            shape_of(Add).decode(data, "it")


@pytest.mark.parametrize(
    "value",
    [
        Incoming(userId=7),
        Outgoing(user_id=7),
        Owner(pets=[REX]),
        ipaddress.IPv4Address("192.0.2.1"),
        Stock(howMany=1),
    ],
)
def test_a_sender_needs_no_annotation_for_what_pydantic_reads(value):
    assert shape_of(type(value)).decode(encode_for_receiver(value, "it"), "it") == value


@pytest.mark.parametrize("leaf", [REX, object()], ids=["good", "bad"])
def test_a_recursive_union_writes_each_level_a_bounded_number_of_times(leaf):
    value = leaf
    for _ in range(25):
        value = [value]
    if leaf is REX:
        assert copy_of(value, Thicket) == value
    else:
        with pytest.raises(Invalid, match="no JSON form"):
            copy_of(value, Thicket)


def test_a_model_may_name_a_class_that_only_a_type_checker_imports():
    class Task(BaseModel):
        settings: "Settings"
        day: date

    task = copy_of({"settings": {"a": 1}, "day": "2030-01-01"}, Task)
    assert (type(task), task.settings, task.day) == (Task, {"a": 1}, date(2030, 1, 1))
    assert copy_of(task, Task) == task


def module_from(source, monkeypatch):
    module = types.ModuleType("a_users_module")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(f"from dataclasses import dataclass\n{textwrap.dedent(source)}", vars(module))
    return module


def test_a_class_that_is_defined_later_is_found_then(monkeypatch):
    module = module_from("@dataclass\nclass Early:\n    later: 'Later'", monkeypatch)
    assert copy_of(module.Early({"name": "tom"}), module.Early) == module.Early({"name": "tom"})
    module.Later = Cat
    assert copy_of(module.Early(TOM), module.Early) == module.Early(TOM)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the `type` statement came in Python 3.12")
def test_a_type_statement_stands_for_its_value(monkeypatch):
    source = """
        from tests.core.test_values import Cat, Dog

        type Pet = Cat | Dog
        type Tree[T] = list[Tree[T]] | T
        type Json = dict[str, Json] | list[Json] | str | int | None
        type Checked = OnlyForTheChecker

        @dataclass
        class Cage[T]:
            inside: T
            ids: "Ids"

        type Ids = set[int]
    """
    module = module_from(source, monkeypatch)
    for annotation, value in [
        (module.Pet | None, REX),
        (module.Tree[module.Pet], [[REX], TOM]),
        (module.Json, {"a": [1, None, {"b": "c"}]}),
        (module.Checked, {"a": 1}),
        (module.Cage[module.Pet], module.Cage(REX, {1})),
    ]:
        assert copy_of(value, annotation) == value


def test_importing_perdure_and_storing_values_loads_neither_pydantic_nor_numpy():
    program = """
        import collections, dataclasses, socket, sys
        import perdure
        from perdure.core.values import shape_of

        Cat, Dog = (dataclasses.make_dataclass(name, [("name", str)]) for name in ("Cat", "Dog"))
        shape_of(collections.deque[Cat | Dog]).encode(collections.deque([Dog("rex")]), "it")
        for annotation, value in (socket.socket, None), (object, object()), (int, "1"):
            try:
                shape_of(annotation).encode(value, "it")
            except perdure.Invalid:
                pass
        print({"pydantic", "numpy"} & sys.modules.keys())
    """
    ran = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert ran.stdout == "set()\n", ran.stderr


def test_a_record_with_a_union_in_it_is_chosen_over_a_member_that_would_lose_keys():
    @dataclasses.dataclass
    class Owner:
        name: str
        pet: Cat | Dog

    sent = msgspec.Raw(b'{"name":"ann","pet":{"$type":"Dog","name":"rex"}}')
    assert shape_of(Cat | Owner).decode(sent, "it") == Owner("ann", REX)


def test_a_discriminator_is_passed_over_unless_every_member_has_a_tag():
    partly_tagged = Annotated[
        Annotated[Cat, pydantic.Tag("cat")] | Picture,
        pydantic.Discriminator(lambda each: "cat" if "name" in each else "picture"),
    ]
    assert shape_of(partly_tagged).decode(msgspec.Raw(b'{"size":3}'), "it") == Picture(size=3)
