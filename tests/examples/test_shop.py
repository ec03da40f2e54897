"""The shop ships an order or leaves nothing behind, whatever goes wrong."""

import asyncio
import contextlib
from datetime import timedelta

import httpx
import pytest

from examples import shop
from perdure import RunError, Runtime, sim
from perdure.testing import VirtualRuntime
from tests.waiting import eventually

SMALL = {"item": "kettle", "cents": 4000, "card": "good", "address": "1 Quay Street"}
LARGE = SMALL | {"cents": 90_000}


@pytest.fixture
def services():
    return shop.Services()


@contextlib.asynccontextmanager
async def serving(rt):
    app = shop.make_app(rt)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")
    async with app.router.lifespan_context(app), client:
        yield client


@pytest.fixture
def rt(services):
    return VirtualRuntime([shop.checkout], resources=[services])


@pytest.fixture
async def client(rt):
    async with serving(rt) as client:
        yield client


async def shown(rt, client):
    await rt.settle()
    return tuple((await client.get("/orders/17")).json().values())


async def test_an_order_that_is_sent_twice_ships_once(rt, client, services):
    for created in (True, False):
        assert (await client.put("/orders/17", json=SMALL)).json() == {"created": created}
    assert await shown(rt, client) == ("completed", "shipped as parcel-17")
    assert (services.reserved, services.charged, services.links) == ({"17": "kettle"}, {"17": 4000}, {})


@pytest.mark.parametrize(
    ("change", "reason"), [({"card": "expired"}, "has expired"), ({"address": "nowhere"}, "no carrier")]
)
async def test_a_failure_undoes_what_went_before(rt, client, services, change, reason):
    await client.put("/orders/17", json=SMALL | change)
    status, detail = await shown(rt, client)
    assert status == "failed" and reason in detail
    assert services.reserved == services.charged == {}


@pytest.mark.parametrize("how", ["refused", "ignored", "withdrawn"])
async def test_a_large_order_that_is_not_approved_is_released(rt, client, services, how):
    await client.put("/orders/17", json=LARGE)
    assert await shown(rt, client) == ("waiting", "awaiting approval")
    assert services.reserved == {"17": "kettle"}
    if how == "refused":
        await client.post(services.links["17"], json={"approved": False})
    elif how == "ignored":
        await rt.advance(timedelta(days=3))
    else:
        await client.delete("/orders/17")
    status, detail = await shown(rt, client)
    assert status == "cancelled" if how == "withdrawn" else (status, detail) == ("completed", "not approved")
    assert services.reserved == services.charged == {}
    assert (await client.post(services.links["17"], json={"approved": True})).status_code == 404


async def test_a_restart_undoes_nothing_and_the_link_still_works(durable_url, services):
    rt = Runtime([shop.checkout], store=durable_url, resources=[services])
    async with serving(rt) as client:
        await client.put("/orders/17", json=LARGE)
        await eventually(lambda: services.links)
    async with serving(rt) as client:
        assert (await client.post(services.links["17"], json={"approved": True})).status_code == 202
        assert await rt.get("17").result() == "shipped as parcel-17"
    assert (services.reserved, services.charged) == ({"17": "kettle"}, {"17": 90_000})


async def test_bad_requests_get_their_status(client):
    await client.put("/orders/17", json=SMALL)
    assert (await client.put("/orders/17", json=LARGE)).status_code == 409
    assert (await client.put("/orders/18", json=SMALL | {"cents": 0})).status_code == 422
    assert (await client.put("/orders/" + "x" * 600, json=SMALL)).status_code == 422
    assert (await client.get("/orders/18")).status_code == 404
    assert (await client.delete("/orders/18")).status_code == 404


def test_under_faults_only_the_shipped_order_keeps_its_stock_and_money(services):
    async def scenario(world):
        services.__init__()
        orders = {"good": LARGE, "lost": SMALL | {"address": "nowhere"}}
        good, lost = [
            await world.start(shop.checkout.options(id=id), id, shop.Order(**order))
            for id, order in orders.items()
        ]
        while not services.links:
            await asyncio.sleep(0.1)
        await world.deliver(services.links["good"].rpartition("/")[2], {"approved": True}, id="verdict")
        assert await good.result() == "shipped as parcel-good"
        with pytest.raises(RunError, match="no carrier"):
            await lost.result()
        assert list(services.reserved) == list(services.charged) == ["good"]

    faults = sim.Faults.only("crash")
    assert sim.explore(scenario, [shop.checkout], seeds=10, faults=faults, resources=[services]).crashes
