"""Who is let in to the API and the dashboard."""

import re
from urllib.parse import quote

import httpx
import pytest

from perdure import Invalid, Runtime, Webhook, emit, set_attributes, step, update_data, workflow
from perdure.console.web import create_app
from tests.console import shop
from tests.console.serving import BEARER, TOKEN
from tests.waiting import eventually, reaches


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
async def test_every_route_but_health_and_the_webhooks_refuses_a_missing_or_wrong_token(app, client, headers):
    answers = {
        (method, route.path): await client.request(method, re.sub(r"{\w+}", "x", route.path), headers=headers)
        for route in app.routes
        for method in route.methods
    }
    assert len(answers) > 30
    assert {path for (_, path), answer in answers.items() if answer.status_code != 401} == {
        "/healthz",
        "/webhooks/{token}",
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


@pytest.mark.parametrize("token", ["", "two words", TOKEN])
def test_the_read_only_token_must_be_usable_and_differ(token):
    with pytest.raises(Invalid, match="read-only token must"):
        create_app(Runtime(), token=TOKEN, read_only_token=token)


def client_of(app, **options):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test", **options)


@pytest.mark.parametrize(("token", "read_only"), [("reader", False), (TOKEN, True)])
async def test_a_reader_sees_and_is_refused_every_method_that_writes(rt, token, read_only):
    app = create_app(rt, token=TOKEN, read_only_token="reader", read_only=read_only)
    app.add_route("/api/later", lambda request: pytest.fail("it was let through"), methods=["PATCH"])
    client = client_of(app, headers={"Authorization": f"Bearer {token}", "Accept": "application/json"})
    answers = [
        await client.request(method, re.sub(r"{\w+}", "x", route.path))
        for route in app.routes
        for method in route.methods - {"GET", "HEAD"}
        if route.path != "/webhooks/{token}"
    ]
    assert len(answers) > 12
    assert {(each.status_code, each.json()["code"]) for each in answers} == {(403, "read_only")}
    assert (await client.get("/api/runs/x")).json()["status"] == "waiting"

    browser = client_of(app, headers={"Origin": "http://test"}, follow_redirects=True)
    assert (await browser.get(f"/runs/x?token={token}")).status_code == 200
    assert (await browser.post("/runs/x", data={"do": "cancel", "force": "on"})).status_code == 403
    assert (await browser.post("/?sign-out=1")).status_code == 401


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_only_a_read_only_server_refuses_webhooks(rt, method):
    run = await rt.start(shop.callback)
    path = (await reaches(run, "waiting")).attributes["path"]
    for read_only, status in (True, 403), (False, 202):
        app = create_app(rt, token=TOKEN, read_only_token="reader", read_only=read_only)
        assert (await client_of(app).request(method, path)).status_code == status


ODD = [10**30, 1.2345678901234567e300, "\x1b" + "a" * 30]
"""Their JSON has what looks like a token, and must stay valid."""


@step
async def register(*values):
    await emit(values[0])


@workflow
async def telling():
    """Puts its webhook's token wherever a run can, also where a page cuts it short."""
    async with Webhook() as hook:
        set_attributes({"path": hook.path})
        update_data({"token": hook.token, "long": "x" * 170 + hook.token, "odd": ODD})
        await register(hook.token, quote(hook.path, safe=""), "x" * 3870 + hook.token)
        await shop.echo(hook.token)
        await hook.receive()
        raise ValueError(hook.path)


@pytest.mark.parametrize(("token", "read_only"), [("reader", False), (TOKEN, True)])
async def test_a_reader_sees_no_webhooks_token_while_it_is_open_or_a_retry_could_open_it(token, read_only):
    async with Runtime([telling, shop.echo], store="memory://") as rt:
        app = create_app(rt, token=TOKEN, read_only_token="reader", read_only=read_only)
        reader = client_of(app, headers={"Authorization": f"Bearer {token}"})
        writer = client_of(create_app(rt, token=TOKEN), headers=BEARER)
        run = await rt.start(telling.options(id="shop/" + "ab" * 16))
        await eventually(lambda: rt.select(parent=run.id, status="completed").count())
        path, page = (await reaches(run, "waiting")).attributes["path"], f"/runs/{quote(run.id, safe='')}"
        secret, child = path.removeprefix("/webhooks/"), (await run.steps())[-1].child
        urls = ["/api/runs", page, f"{page}/events", f"/runs/{child}", f"/api/runs/{child}/result"]
        urls += [f"/api{page}{part}" for part in ("", "/events", "/steps", "/data", "/history")]

        async def check(*more):
            for url in (*urls, *more):
                assert secret in (await writer.get(url)).text, url
                answer = await reader.get(url)
                assert answer.status_code == 200 and secret[:20] not in answer.text, url

        await check("/")
        assert (await writer.post(path)).status_code == 202
        await reaches(run, "failed")
        await check(
            "/", "/overview", *(f"/api{page}/{part}" for part in ("result", "watch", "streams/default"))
        )

        assert (await reader.get(f"/api{page}/export")).status_code == 403
        for client, finds in (writer, True), (reader, False):
            found = await client.get(page, params={"search": secret[:8]})
            assert ("Nothing matches" not in found.text) is finds

        assert [each["id"] for each in (await reader.get("/api/runs")).json()["runs"]] == [child, run.id]
        assert (await reader.get(f"/api{page}/data")).json()["data"]["odd"][:2] == ODD[:2]
        shown = await reader.get(page)
        assert f'href="{page}/events"' in shown.text and f'href="/runs/{child}"' in shown.text
        assert shown.headers["etag"].strip('"') in shown.text
