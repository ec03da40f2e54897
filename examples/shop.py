"""A FastAPI shop. A checkout that cannot finish undoes its work, and a large order waits for a person.

Run it with `uvicorn examples.shop:app`.
"""

import contextlib
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, PositiveInt

from perdure import (
    Duplicate,
    Error,
    Hook,
    Invalid,
    NotFound,
    Permanent,
    Runtime,
    WaitTimeout,
    resource,
    set_attributes,
    step,
    workflow,
)

NEEDS_APPROVAL = 50_000


class Order(BaseModel):
    item: str
    cents: PositiveInt
    card: str
    address: str


class Verdict(BaseModel):
    approved: bool


class Services:
    """Stands in for a warehouse, a bank and a mail server. Keyed by order, a repeated step counts once."""

    def __init__(self) -> None:
        self.reserved: dict[str, str] = {}
        self.charged: dict[str, int] = {}
        self.links: dict[str, str] = {}


@step
async def reserve(id: str, item: str) -> None:
    resource(Services).reserved[id] = item


@step
async def release(id: str) -> None:
    resource(Services).reserved.pop(id, None)


@step
async def charge(id: str, card: str, cents: int) -> None:
    if card == "expired":
        raise Permanent("the card has expired")
    resource(Services).charged[id] = cents


@step
async def refund(id: str) -> None:
    resource(Services).charged.pop(id, None)


@step
async def ask_manager(id: str, link: str) -> None:
    resource(Services).links[id] = link
    print(f"To the manager: approve order {id!r} at {link}", flush=True)


@step
async def ship(id: str, address: str) -> str:
    if address == "nowhere":
        raise Permanent("no carrier goes there")
    return f"parcel-{id}"


async def is_approved(id: str) -> bool:
    # Nobody can guess the token, so holding the link is the right to decide.
    async with Hook(Verdict) as hook:
        await ask_manager(id, f"/approvals/{hook.token}")
        set_attributes({"stage": "awaiting approval"})
        try:
            return (await hook.receive(timeout=timedelta(days=3))).approved
        except WaitTimeout:
            return False
        finally:
            set_attributes({"stage": None})


@workflow
async def checkout(id: str, order: Order) -> str:
    # Any way out of this block runs the callbacks, last first: an error, a cancel or the early return.
    # Each is pushed before its step, because a step that was cut off may still have had its effect.
    async with contextlib.AsyncExitStack() as undo:
        undo.push_async_callback(release, id)
        await reserve(id, order.item)
        if order.cents >= NEEDS_APPROVAL and not await is_approved(id):
            return "not approved"
        undo.push_async_callback(refund, id)
        await charge(id, order.card, order.cents)
        parcel = await ship(id, order.address)
        undo.pop_all()
    return f"shipped as {parcel}"


def make_app(rt: Runtime) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with rt:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(Error)
    async def explain(request: Request, error: Error) -> JSONResponse:
        status = {NotFound: 404, Duplicate: 409, Invalid: 422}.get(type(error), 503)
        return JSONResponse({"detail": str(error)}, status)

    @app.put("/orders/{id}", status_code=202)
    async def place(id: str, order: Order) -> dict[str, bool]:
        """The order's id is the run's, so a request that is sent twice buys once."""
        run = await rt.start(checkout.options(id=id), id, order)
        return {"created": run.created}

    @app.get("/orders/{id}")
    async def show(id: str) -> dict[str, Any]:
        run = rt.get(id, of=checkout)
        info = await run.info()
        if info.status == "completed":
            return {"status": info.status, "detail": await run.result()}
        return {"status": info.status, "detail": info.error or info.attributes.get("stage")}

    @app.delete("/orders/{id}", status_code=202)
    async def cancel(id: str) -> None:
        await rt.get(id).cancel("the customer withdrew the order")

    @app.post("/approvals/{token}", status_code=202)
    async def decide(token: str, verdict: Verdict) -> None:
        await rt.deliver(token, verdict)

    return app


app = make_app(Runtime([checkout], resources=[Services()]))
