"""Who is let in to the API and the dashboard."""

import re

import httpx
import pytest

from perdure import Invalid, Runtime
from perdure.console.web import create_app
from tests.console import shop
from tests.console.serving import BEARER, TOKEN
from tests.waiting import reaches


@pytest.fixture
async def rt():
    async with Runtime(shop.definitions, store="memory://") as runtime:
        await reaches(await runtime.start(shop.nap.options(id="x")), "waiting")
        yield runtime


@pytest.fixture
def app(rt):
    return create_app(rt, token=TOKEN)


@pytest.fixture
async def client(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        yield client


@pytest.mark.parametrize(
    "headers",
    [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer "}, {"Authorization": b"Bearer \xe9"},
     {"Authorization": f"Basic {TOKEN}"}, {"Authorization": f"Bearer {TOKEN}x"}],
)  # fmt: skip
async def test_every_route_but_the_webhooks_refuses_a_missing_or_wrong_token(app, client, headers):
    answers = {
        (method, route.path): await client.request(method, re.sub(r"{\w+}", "x", route.path), headers=headers)
        for route in app.routes
        for method in route.methods
    }
    assert len(answers) > 30
    assert {path for (_, path), answer in answers.items() if answer.status_code != 401} == {
        "/webhooks/{token}"
    }


@pytest.mark.parametrize(
    "path", ["/webhooks/..%2Fapi%2Fruns", "/webhooks%2F../api/runs", "/webhooks/x/runs/x"]
)
async def test_a_path_that_only_begins_as_a_webhooks_opens_nothing(client, path):
    assert (await client.get(path)).status_code in (401, 404)


async def test_the_link_signs_in_and_takes_the_token_out_of_the_address(client):
    assert (await client.get("/?token=wrong")).status_code == 401
    answer = await client.get(f"/runs/x?upto=2&token={TOKEN}")
    cookie = answer.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
    assert answer.next_request.url == "http://test/runs/x?upto=2"
    assert (await client.send(answer.next_request)).status_code == 200


async def test_neither_the_cookie_nor_the_link_opens_the_api(client):
    await client.get(f"/?token={TOKEN}")
    assert (await client.get("/")).status_code == 200
    assert (await client.get(f"/api/runs?token={TOKEN}")).status_code == 401


async def test_signing_in_leads_to_no_other_site(client):
    answer = await client.get(f"http://test//elsewhere.invalid?token={TOKEN}")
    assert answer.next_request.url.host == "test"


@pytest.mark.parametrize(
    ("headers", "obeyed"),
    [
        ({"Sec-Fetch-Site": "same-origin"}, True),
        ({"Origin": "http://test"}, True),
        ({"Sec-Fetch-Site": "cross-site"}, False),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://test"}, False),
        ({"Origin": "http://test:81"}, False),
        ({"Origin": "null"}, False),
        ({}, False),
    ],
)
async def test_a_signed_in_browser_is_obeyed_only_on_the_dashboards_own_pages(client, rt, headers, obeyed):
    await client.get(f"/?token={TOKEN}")
    answer = await client.post("/runs/x", data={"do": "cancel", "force": "on"}, headers=headers)
    expected = (303, "cancelled") if obeyed else (403, "waiting")
    assert (answer.status_code, (await rt.get("x").info()).status) == expected


async def test_pages_may_not_be_framed_or_load_from_elsewhere(client):
    for headers in BEARER, {}:
        policy = (await client.get("/", headers=headers)).headers["content-security-policy"]
        assert (
            "frame-ancestors 'none'" in policy and "default-src 'none'" in policy and "unsafe" not in policy
        )


@pytest.mark.parametrize("token", ["", None, "two words", "clé", "line\n"])
def test_there_is_no_application_without_a_usable_token(token):
    with pytest.raises(Invalid, match="token must be"):
        create_app(Runtime(), token=token)
