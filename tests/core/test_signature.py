"""The annotations of whatever can be called."""

import dataclasses
import functools
from decimal import Decimal
from typing import Annotated, Never, NoReturn

import pytest
from msgspec import Raw

from perdure import Invalid
from perdure.core.signature import Signature


@pytest.mark.parametrize("annotation", [NoReturn, Never])
def test_a_function_may_say_that_it_never_returns(annotation):
    async def for_ever() -> annotation: ...

    with pytest.raises(Invalid, match="does not fit"):
        Signature(for_ever, "it").result.encode(1, "the result")


def test_a_callable_object_is_read_by_the_annotations_of_its_call():
    class Scale:
        factor: int

        def __call__(self, amount: Decimal) -> None: ...

    signature = Signature(Scale(), "it")
    assert signature.decode(signature.encode([Decimal("1.10")], {})) == ((Decimal("1.10"),), {})


def test_an_annotation_that_cannot_be_evaluated_is_invalid():
    def outdated(amount: "pytest.Gone") -> None: ...

    with pytest.raises(Invalid, match="annotations of it cannot be read"):
        Signature(outdated, "it").encode([1], {})


def test_a_name_that_only_a_type_checker_imports_counts_as_any_and_the_others_keep_their_types():
    def bill(
        amounts: "Sequence[int]",  # noqa: F821
        total: "Decimal",
        pair: "tuple[Decimal, billing.Line[int] | None]",  # noqa: F821
        nested: dict[Decimal, "Line"],  # noqa: F821
        quoted: tuple[Decimal, "billing.Line"] | None,  # noqa: F821
        noted: "Annotated[Decimal, Field(gt=0)]",  # noqa: F821
    ) -> "list[Line]": ...  # noqa: F821

    one = Decimal("1.10")
    signature, call = Signature(bill, "it"), ([1, 2], one, (one, {"a": 1}), {one: [3]}, (one, 2), one)
    assert signature.decode(signature.encode(call, {})) == (call, {})
    assert signature.result.decode(signature.encode_result([{"a": 1}]), "it") == [{"a": 1}]


def test_a_value_that_needs_its_missing_type_is_refused_with_the_remedy():
    def bill(total: "Money") -> "Money": ...  # noqa: F821

    signature = Signature(bill, "it")
    for store in (lambda value: signature.encode([value], {}), signature.encode_result):
        with pytest.raises(Invalid, match=r"names Money.*outside TYPE_CHECKING"):
            store(Decimal(1))


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs): ...

    return Signature(wrapper, "it")


def test_a_call_that_was_stored_without_a_note_is_made_by_position_and_with_defaults():
    signature = wrapped(lambda album, dry_run=False, size=1: None)
    old = Raw(b'{"album":4,"dry_run":true}')
    assert signature.decode(old) == ((4, True, 1), {})
    assert signature.same(old, signature.encode([4], {"dry_run": True}))
    assert not signature.same(old, signature.encode([4], {}))


def test_a_stored_call_follows_its_names_when_the_parameters_change():
    stored = wrapped(lambda a, b, c=0: None).encode([1, 2], {"c": 3})
    assert wrapped(lambda b, a, c=0: None).decode(stored) == ((2, 1), {"c": 3})
    assert wrapped(lambda a, new=0, b=0, c=0: None).decode(stored) == ((1,), {"b": 2, "c": 3})
    assert Signature(lambda a, b, c: None, "it").decode(stored) == ((1, 2, 3), {})
    with pytest.raises(Invalid, match="has no parameter 'c'"):
        wrapped(lambda a, b: None).decode(stored)
    with pytest.raises(Invalid, match="needs 'new'"):
        wrapped(lambda a, b, c, new: None).decode(stored)


def test_a_new_parameter_before_variadic_ones_takes_none_of_their_values():
    stored = wrapped(lambda a, *rest: None).encode([1, 2, 3], {})
    assert wrapped(lambda a, new=0, *rest: None).decode(stored) == ((1, 0, 2, 3), {})


def test_an_argument_may_be_for_the_last_parameter_where_a_decorator_supplies_the_first():
    def charge(account: int, amount: Decimal = Decimal(0)) -> None: ...

    signature = wrapped(charge)
    assert signature.decode(signature.encode([Decimal("1.10")], {})) == ((Decimal("1.10"),), {})


def test_calls_whose_arguments_refuse_to_be_compared_are_told_apart_by_what_is_stored():
    @dataclasses.dataclass
    class Reading:
        level: int

        def __eq__(self, other):
            raise ValueError("the truth value is ambiguous")

    def record(reading: Reading) -> None: ...

    signature = Signature(record, "it")
    recorded = signature.encode([Reading(1)], {})
    assert not signature.same(recorded, signature.encode([Reading(2)], {}))
    assert signature.same(recorded, Raw(b'{"reading": {"level": 1}}'))
