"""Typed values on their way into a machine's document."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import TypedDict
from uuid import UUID

import pydantic
import pytest

from perdure import Invalid, Machine, On, RunError, State, step
from perdure.testing import run_inline
from tests.runtime.machines.props import DONE, data


class Bill(TypedDict):
    due: date
    amount: Decimal


BILL = Bill(due=date(2030, 1, 7), amount=Decimal("1.50"))
STORED = {"due": "2030-01-07", "amount": "1.50"}


def doing(task):
    return Machine("m", [State("done", on_entry=[task], final=True)])


async def test_a_task_s_output_is_converted_by_its_annotation():
    @step
    async def invoice() -> Bill:
        return BILL

    assert await run_inline(doing(invoice)) == STORED


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


async def test_an_output_that_would_come_back_changed_is_refused():
    @step
    async def log_in() -> Login:
        return Login(password="open sesame")

    with pytest.raises(RunError, match=r"\$\.password would come back"):
        await run_inline(doing(log_in))


async def test_the_first_document_is_converted_by_the_schema():
    assert await run_inline(Machine("m", [DONE], schema=Bill), BILL) == STORED
    with pytest.raises(Invalid, match="would come back as a str"):
        await run_inline(Machine("m", [DONE], schema=dict), BILL)


class Person(pydantic.BaseModel, populate_by_name=True):
    full_name: str = pydantic.Field("", alias="fullName")
    mail: str = pydantic.Field("", validation_alias=pydantic.AliasChoices("mail", "email"))


class Team(pydantic.BaseModel):
    lead: Person
    size: int = 1


ID = "0f8fad5b-d9cb-469f-a165-70867728950e"


@pytest.mark.parametrize(
    ("kind", "sent", "merged"),
    [
        (Person, {"full_name": "x"}, {"fullName": "x"}),
        (Team, {"lead": {"email": "x"}}, {"lead": {"mail": "x"}}),
        (dict[UUID, int], {ID.upper(): 1}, {ID: 1}),
    ],
)
async def test_a_payload_s_field_is_merged_under_any_spelling_that_its_type_takes(site, kind, sent, merged):
    run = await site.start(Machine("m", [State("a", On("set", payload=kind))]))
    await run.send("set", sent)
    assert await data(run) == merged


@dataclass
class Order:
    note: str | None


async def test_a_delta_whose_none_removes_a_required_field_is_told_why(local):
    run = await local.start(Machine("m", [State("a")], schema=Order), Order("fragile"))
    with pytest.raises(Invalid, match=r"missing required field `note`.*None in a delta removes"):
        await run.update(Order(None))
    with pytest.raises(Invalid, match=r"at `\$\.note`$"):
        await run.update({"note": 1})


async def test_a_task_may_have_keyword_parameters_with_defaults():
    @step
    async def price(data: dict, *, vat: int = 20) -> dict:
        return {"gross": data["net"] + vat}

    assert await run_inline(doing(price), {"net": 100}) == {"net": 100, "gross": 120}
