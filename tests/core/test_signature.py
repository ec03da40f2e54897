"""The annotations of whatever can be called."""

from decimal import Decimal
from typing import Never, NoReturn

import pytest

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
