"""Schemathesis sends what the OpenAPI description allows, and what it does not."""

import asyncio

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from perdure import Runtime
from perdure.console.web import api, create_app
from tests.console import shop
from tests.console.serving import BEARER, TOKEN, served
from tests.waiting import reaches


def no_server_error(context, response, case):
    """A request may name so short a timeout that no answer comes within it. That is described as a 504."""
    has_timeout = isinstance(case.body, dict) and case.body.get("timeout") is not None
    if not (has_timeout and response.status_code == 504 and response.json()["code"] == "timeout"):
        not_a_server_error(context, response, case)


CHECKS = [no_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
EXAMPLES = 10


def exercise(operation, statuses):
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode)
    # An unfinished run would hold these open.
    waits = operation.path.endswith(("result", "watch", "{name}"))
    known = ["done", "failed"] + ["waiting", "machine"] * (not waits)

    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(cases, st.sampled_from([*known, None]))
    def attempt(case, id):
        # Made-up names would get no further than 404.
        if id and "{id}" in operation.path:
            case.path_parameters["id"] = id
        if id and isinstance(case.body, dict) and "workflow" in case.body:
            case.body["workflow"] = "echo"
        statuses.add(case.call_and_validate(headers=BEARER, checks=CHECKS).status_code)

    attempt()


def explore(url):
    schema = schemathesis.openapi.from_url(f"{url}/api/openapi.json", headers=BEARER)
    schema.validate()
    operations, statuses = [each.ok() for each in schema.get_all_operations()], set()
    for operation in operations:
        if operation.path.startswith("/api") or operation.method == "post":
            exercise(operation, statuses)
    return {(each.method.upper(), each.path) for each in operations}, statuses


async def test_no_request_gets_a_5xx_or_an_answer_that_is_not_described():
    async with Runtime(shop.definitions, store="memory://") as rt:
        await reaches(await rt.start(shop.echo.options(id="done")), "completed")
        await reaches(await rt.start(shop.doomed.options(id="failed"), "no"), "failed")
        await rt.start(shop.nap.options(id="waiting"))
        await rt.start(shop.poll.options(id="machine"), {"votes": 0})
        await rt.schedule("daily", shop.echo, every=86400)
        async with served(create_app(rt, token=TOKEN)) as url:
            described, statuses = await asyncio.to_thread(explore, url)
    assert described > {(each.method, each.path) for each in api.OPERATIONS}
    assert statuses >= {200, 202, 400, 404, 409}
