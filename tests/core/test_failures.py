"""An exception is stored as a record, and comes back as its own type with its own fields."""

import collections
import contextlib
import dataclasses
import functools
import json
import sqlite3
import ssl
import subprocess
import sys
import threading
import types
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import asyncpg
import attrs
import msgspec
import pydantic
import pydantic_core
import pytest

import perdure
from perdure import RetryAfter, RunError, StepError, StepTimeout, Unsupported
from perdure.core.failures import Failure, capture, rebuild


class Declined(Exception):
    def __init__(self, *, code: int, amount: Decimal, connection=None):
        super().__init__(f"declined with {code}")
        self.code, self.amount, self.connection = code, amount, connection


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    sku: str
    sizes: tuple[int, ...]


@attrs.define
class Slotted(Exception):
    sku: str


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Described(Exception):
    def __init__(self, status: "the server's status"):  # noqa: F722
        self.status = status


def query_a_missing_table():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("select * from nowhere")


def raised(call):
    try:
        call()
    except Exception as error:
        return error


def stored(error):
    return msgspec.json.decode(msgspec.json.encode(capture(error)), type=Failure)


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (Declined(code=51, amount=Decimal("1.10")), "code amount args"),
        (Frozen("a", (1, 2)), "sku sizes"),
        (Slotted("a"), "sku"),
        (KeyError("sku"), "args"),
        (KeyError(("a", 1)), "args"),
        (ValueError(), "args"),
        (ValueError("a\0b", 2), "args"),
        (raised(lambda: open("/no/such/file")), "errno strerror filename"),  # noqa: SIM115
        (raised(lambda: b"\xff".decode()), "object start reason"),
        (raised(lambda: json.loads("{")), "pos lineno msg"),
        (raised(lambda: compile("(", "f", "exec")), "lineno filename"),
        (subprocess.CalledProcessError(2, ["ls"], b"out"), "returncode cmd output"),
        (subprocess.CalledProcessError(2, ["ls", Path("a")], b"\xff", b"no"), "cmd stdout stderr"),
        (subprocess.TimeoutExpired(("ls",), 1.5), "cmd timeout"),
        (BlockingIOError(11, "full", 3), "errno characters_written"),
        (raised(lambda: "é".encode("ascii")), "object encoding end"),
        (raised(lambda: msgspec.json.decode(b"1", type=str)), "args"),
        (raised(query_a_missing_table), "sqlite_errorcode sqlite_errorname"),
        (raised(lambda: ssl.create_default_context(cadata="no")), "errno reason library"),
        (asyncpg.PostgresError.new({"C": "23505", "M": "taken", "n": "pk"}), "sqlstate constraint_name"),
        (Described({"on": date(2030, 1, 2), 3: [(Decimal(1), {b"a"})]}), "status"),
        (Described(collections.OrderedDict(error=collections.OrderedDict(code=1))), "status"),
        (Described(ConnectionRefusedError(111, "refused")), "status args"),
        (StepTimeout("late"), "code"),
        (Unsupported("machine", "fence"), "field missing"),
        (RetryAfter(3), "delay"),
        (RunError("boom", "r", "w", "s", 2), "run_id workflow step attempt"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_exception_keeps_its_type_message_and_fields(error, fields):
    copy = rebuild(stored(error))
    assert isinstance(copy, type(error))
    assert not isinstance(copy, StepError)
    assert (type(copy).__name__, str(copy)) == (type(error).__name__, str(error))
    for name in fields.split():
        assert repr(getattr(copy, name)) == repr(getattr(error, name))


def test_a_field_that_cannot_be_stored_says_why_when_it_is_read():
    copy = rebuild(stored(Declined(code=51, amount=Decimal(1), connection=threading.Lock())))
    assert isinstance(copy, Declined)
    assert copy.code == 51
    with pytest.raises(AttributeError, match=r"Declined\.connection was not stored.*lock"):
        _ = copy.connection


def test_slots_are_kept_beside_one_with_a_special_name():
    class Traced(Exception):
        __slots__ = ("__span__", "sku")

    error = Traced()
    error.__span__, error.sku = "span-7", "a"
    failure = stored(error)
    assert rebuild(failure).sku == "a"
    assert b"span-7" not in msgspec.json.encode(failure)


def test_causes_notes_and_the_members_of_groups_are_kept():
    error = ExceptionGroup("both", [KeyError("a"), ExceptionGroup("inner", [Slotted("b")])])
    error.__cause__ = OSError(5, "disk")
    error.add_note("while packing")
    copy = rebuild(stored(error))
    assert repr(copy) == repr(error)
    assert (copy.__cause__.errno, copy.__notes__) == (5, ["while packing"])


def test_a_class_that_is_gone_becomes_a_step_error_with_name_message_and_traceback(monkeypatch):
    def decline():
        raise Declined(code=51, amount=Decimal(1))

    failure = stored(raised(decline))
    monkeypatch.delattr(sys.modules[__name__], "Declined")
    copy = rebuild(failure)
    assert (type(copy), copy.type, copy.message) == (StepError, "Declined", "declined with 51")
    assert "in decline" in copy.traceback


@pytest.mark.parametrize(
    "name", ["this:Error", "builtins:SystemExit", "builtins:dict", "os:getcwd", "", "a:b:c"]
)
def test_a_stored_name_imports_nothing_and_makes_only_exceptions(name):
    assert type(rebuild(Failure(name, "text"))) is StepError
    assert "this" not in sys.modules


def test_awkward_exceptions_can_be_stored():
    circular = ValueError("round")
    circular.__cause__ = circular
    assert str(rebuild(stored(circular))) == "round"
    assert "could not be printed" in str(rebuild(stored(Unprintable())))
    assert str(rebuild(stored(ValueError("\ud800")))) == "\\ud800"
    assert len(msgspec.json.encode(capture(ValueError("x" * 10**6)))) < 10**5


def test_every_error_has_its_own_code():
    errors = [
        each for each in vars(perdure).values() if isinstance(each, type) and issubclass(each, perdure.Error)
    ]
    assert len({error.code for error in errors}) == len(errors) == 27


@pytest.mark.parametrize(
    ("base", "names"),
    [
        (ValueError, "Invalid KeyRequired"),
        (LookupError, "NotFound"),
        (TimeoutError, "Timeout StepTimeout HeartbeatTimeout WaitTimeout RunTimeout"),
        (perdure.Invalid, "Invalid KeyRequired"),
        (perdure.Duplicate, "Duplicate HookConflict"),
        (perdure.WrongState, "WrongState Busy"),
        (perdure.Cancelled, "Cancelled Discarded"),
        (perdure.RunError, "RunError"),
    ],
)
def test_an_except_clause_catches_exactly_these(base, names):
    caught = {
        name for name, each in vars(perdure).items() if isinstance(each, type) and issubclass(each, base)
    }
    assert caught == set(names.split())


class Outdated(Exception):
    status: "json.Gone"

    def __init__(self, status):
        self.status = status


@pytest.mark.parametrize("kind", [Described, Outdated])
def test_an_exception_whose_annotations_cannot_be_read_keeps_its_fields(kind):
    error = rebuild(capture(kind(503)))
    assert (type(error), error.status) == (kind, 503)


def test_a_field_that_raises_when_it_is_read_is_left_out():
    class Closed(collections.UserDict):
        def keys(self):
            raise RuntimeError("the session is closed")

    error = rebuild(capture(Outdated(Closed())))
    assert isinstance(error, Outdated)
    with pytest.raises(AttributeError, match="the session is closed"):
        _ = error.status


class Signup(pydantic.BaseModel):
    age: int = pydantic.Field(gt=17)
    name: str
    tags: list[int] = []
    plan: str = "free"

    @pydantic.field_validator("plan")
    @classmethod
    def known(cls, plan):
        if plan == "gold":
            raise pydantic_core.PydanticCustomError("sold_out", "{plan} is sold out", {"plan": plan})
        raise ValueError("no such plan")


@pytest.mark.parametrize(
    "validate",
    [
        lambda: Signup(age=3, tags=[1, date(2030, 1, 2)], plan="gold"),
        lambda: Signup(age=20, name="a", plan="tin"),
        lambda: Signup.model_validate_json('{"age": 20, "name": "a", "tags": 1}'),
        lambda: Signup.model_validate_json("{"),
    ],
)
def test_a_validation_error_keeps_its_lines_and_is_a_step_error_too(validate):
    error = raised(validate)
    copy = rebuild(stored(error))
    assert isinstance(copy, pydantic.ValidationError)
    assert (copy.json(), copy.title, str(copy)) == (error.json(), error.title, str(error))
    assert repr(copy.errors()) == repr(error.errors())
    assert isinstance(copy, StepError)
    assert (copy.type, copy.message) == ("ValidationError", str(error))
    assert "Traceback" in copy.traceback


def test_the_inputs_of_a_validation_error_are_bounded_and_hidden_ones_stay_hidden():
    for awkward in (threading.Lock(), "x" * 10**6):
        failure = stored(raised(functools.partial(Signup, age=awkward, name="a")))
        assert [line["loc"] for line in rebuild(failure).errors()] == [("age",)]
        assert len(msgspec.json.encode(failure)) < 10**4

    private = pydantic.TypeAdapter(int, config={"hide_input_in_errors": True})
    failure = stored(raised(lambda: private.validate_python("hunter" + "2")))
    assert rebuild(failure).errors()[0]["type"] == "int_parsing"
    assert b"hunter2" not in msgspec.json.encode(failure)


def test_a_record_of_the_first_release_gives_what_it_gave_then():
    made = type("MadeAtRunTime", (KeyError,), {})
    for kind in (pydantic.ValidationError, made):
        assert type(rebuild(Failure(f"{kind.__module__}:{kind.__qualname__}", "text"))) is StepError


def test_every_class_that_was_made_at_run_time_under_its_name_catches_it():
    first, second = (type("NoSuchKey", (Described,), {"__module__": "json"}) for _ in range(2))
    unrelated = type("NoSuchKey", (OSError,), {"__module__": "json"})
    copy = rebuild(stored(first(404)))
    assert [isinstance(copy, kind) for kind in (first, second, StepError, unrelated)] == [True] * 3 + [False]
    assert (copy.status, copy.type) == (404, "NoSuchKey")


def test_a_class_whose_name_leads_to_another_is_caught_as_itself():
    impostor = type("Declined", (KeyError,), {"__module__": __name__})
    copy = rebuild(stored(impostor("a")))
    assert type(copy) is impostor


def test_the_first_of_two_local_classes_of_one_name_catches_its_own():
    def define():
        class Refused(Exception): ...

        return Refused

    first, _second = define(), define()
    assert isinstance(rebuild(stored(first("no"))), first)


def test_a_class_that_this_process_lacks_is_caught_by_its_bases(monkeypatch):
    module = types.ModuleType("carrier")
    module.Late = type("Late", (Described, TimeoutError), {"__module__": "carrier"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "carrier", module)
        failure = stored(module.Late(504))
    copy = rebuild(failure)
    assert all(isinstance(copy, kind) for kind in (Described, TimeoutError, StepError))
    assert (copy.status, copy.type) == (504, "Late")


def test_a_script_s_class_is_found_whether_the_script_is_run_or_imported(monkeypatch):
    def load(patch, name):
        module = types.ModuleType(name)
        module.__file__, module.Refused = "shop_app.py", type("Refused", (Exception,), {"__module__": name})
        patch.setitem(sys.modules, name, module)
        return module.Refused

    for writer, reader in (("__main__", "shop_app"), ("shop_app", "__main__")):
        with monkeypatch.context() as patch:
            failure = stored(load(patch, writer)("no"))
        with monkeypatch.context() as patch:
            kind = load(patch, reader)
            assert isinstance(rebuild(failure), kind)


def test_a_class_that_allows_no_subclass_is_caught_without_the_field_that_cannot_be_stored():
    class Sealed(Described):
        def __init_subclass__(cls):
            raise TypeError("it is final")

    error = Sealed(503)
    error.lock = threading.Lock()
    copy = rebuild(stored(error))
    assert (type(copy), copy.status) == (Sealed, 503)


def test_a_botocore_client_makes_its_classes_before_the_exception_is_rebuilt(monkeypatch):
    class BaseClient:
        @functools.cached_property
        def exceptions(self):
            made = type("NoSuchBucket", (Described,), {"__module__": "botocore.errorfactory"})
            return types.SimpleNamespace(NoSuchBucket=made)

    module = types.ModuleType("botocore.client")
    module.BaseClient = BaseClient
    monkeypatch.setitem(sys.modules, "botocore.client", module)
    failure = stored(type("S3", (BaseClient,), {})().exceptions.NoSuchBucket(404))
    client = type("S3", (BaseClient,), {})()
    assert isinstance(rebuild(failure), client.exceptions.NoSuchBucket)


def test_the_members_of_a_group_are_split_by_their_native_classes():
    caught = []
    try:
        raise rebuild(stored(ExceptionGroup("both", [raised(Signup), KeyError("a")])))
    except* pydantic.ValidationError as group:
        caught.append(group.exceptions[0].error_count())
    except* KeyError:
        caught.append("key")
    assert caught == [2, "key"]


def test_the_limit_on_held_exceptions_is_exact():
    def copy_holding(count):
        error = Exception("some failed")
        error.errors = [KeyError(index) for index in range(count)]
        return rebuild(stored(error))

    assert [each.args for each in copy_holding(64).errors] == [(index,) for index in range(64)]
    with pytest.raises(AttributeError, match="too many other exceptions"):
        _ = copy_holding(65).errors


def test_exceptions_that_hold_each_other_make_a_bounded_record():
    errors = [Described(None) for _ in range(30)]
    for error in errors:
        error.status, error.first = errors, errors[0]
    failure = stored(errors[0])
    assert isinstance(rebuild(failure), Described)
    assert len(msgspec.json.encode(failure)) < 10**5


class Worded(Exception):
    wording = "m"

    def __str__(self):
        return self.wording


@pytest.mark.parametrize("later", ["a", "z"])
def test_a_message_stays_as_it_was_though_its_class_would_now_word_it_otherwise(later, monkeypatch):
    failure = stored(Worded())
    monkeypatch.setattr(Worded, "wording", later)
    copy = rebuild(failure)
    assert isinstance(copy, Worded)
    assert str(copy) == "m"


def test_a_validation_error_keeps_as_text_a_context_that_cannot_be_stored():
    lock = threading.Lock()

    def refuse(value):
        raise pydantic_core.PydanticCustomError("held", "it is held", {"by": lock})

    adapter = pydantic.TypeAdapter(Annotated[int, pydantic.AfterValidator(refuse)])
    copy = rebuild(stored(raised(lambda: adapter.validate_python(1))))
    assert isinstance(copy, pydantic.ValidationError)
    assert [(line["type"], line["ctx"]) for line in copy.errors()] == [("held", {"by": str(lock)})]
