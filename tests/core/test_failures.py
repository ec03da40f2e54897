"""An exception is stored as a record, and comes back as its own type with its own fields."""

import collections
import dataclasses
import json
import subprocess
import sys
import threading
from decimal import Decimal

import attrs
import httpx
import msgspec
import pydantic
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
        (KeyError(("a", 1)), ""),
        (ValueError(), "args"),
        (ValueError("a\0b", 2), "args"),
        (raised(lambda: open("/no/such/file")), "errno strerror filename"),  # noqa: SIM115
        (raised(lambda: b"\xff".decode()), "object start reason"),
        (raised(lambda: json.loads("{")), "pos lineno msg"),
        (raised(lambda: compile("(", "f", "exec")), "lineno filename"),
        (subprocess.CalledProcessError(2, ["ls"], b"out"), "returncode cmd output"),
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
    assert (type(copy).__name__, str(copy)) == (type(error).__name__, str(error))
    for name in fields.split():
        assert repr(getattr(copy, name)) == repr(getattr(error, name))


def test_a_field_that_cannot_be_stored_says_why_when_it_is_read():
    copy = rebuild(stored(Declined(code=51, amount=Decimal(1), connection=threading.Lock())))
    assert isinstance(copy, Declined)
    assert copy.code == 51
    with pytest.raises(AttributeError, match=r"Declined\.connection was not stored.*lock"):
        _ = copy.connection


def test_an_http_error_is_caught_by_its_type_without_its_live_response():
    response = httpx.Response(503, request=httpx.Request("GET", "http://shop.invalid"))
    error = raised(response.raise_for_status)
    copy = rebuild(stored(error))
    assert isinstance(copy, httpx.HTTPStatusError)
    assert str(copy) == str(error)
    with pytest.raises(AttributeError, match="response was not stored"):
        _ = copy.response


def test_an_exception_that_only_native_code_can_make_keeps_its_name_and_message():
    error = raised(lambda: pydantic.TypeAdapter(int).validate_python("x"))
    copy = rebuild(stored(error))
    assert (type(copy), copy.type, copy.message) == (StepError, "ValidationError", str(error))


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
    assert len({error.code for error in errors}) == len(errors) == 26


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


class Described(Exception):
    def __init__(self, status: "the server's status"):  # noqa: F722
        self.status = status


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
