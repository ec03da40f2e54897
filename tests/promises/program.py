"""The program that wrote the stored fixtures. What they use of it must never change; add to it freely."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

from perdure import (
    After,
    Auto,
    Discard,
    Hook,
    Limit,
    Machine,
    On,
    Permanent,
    Rate,
    Retry,
    State,
    Subflow,
    Webhook,
    current,
    emit,
    new_uuid,
    now,
    patched,
    receive,
    resource,
    rng,
    set_attributes,
    spawn,
    step,
    update_data,
    workflow,
)

CENTURY = 100 * 365 * 86400
KEY = bytes(range(32))


class Era:
    """In the `past` the fixture is being written, and some steps hang or fail."""

    def __init__(self, past):
        self.past = past
        self.ran = []


@dataclass
class Order:
    number: int
    total: Decimal
    note: str


ORDER = Order(17, Decimal("1.10"), "naïve \0 ✓")


@step
async def echo(order: Order) -> Order:
    resource(Era).ran.append(("echo", current().run_id))
    return order


@step
async def hang() -> str:
    await emit("before")
    if resource(Era).past:
        await asyncio.Event().wait()
    return "resumed"


@step(retry=Retry(attempts=2, delay=3, jitter=0))
async def flaky() -> int:
    if resource(Era).past:
        raise ConnectionError("not yet")
    return current().attempt


@step
async def broken() -> str:
    if resource(Era).past:
        raise Permanent("out of stock")
    return "mended"


@step(concurrency=Limit(1), rate=Rate(1000, 1))
async def narrow() -> str:
    return await hang()


@workflow
async def quick(order: Order) -> Order:
    set_attributes({"stage": "done"})
    update_data({"progress": 1})
    await emit("one")
    return await echo(order)


@workflow
async def staged(wait: str, order: Order) -> Order:
    order = await echo(order)
    match wait:
        case "step":
            assert await hang() == "resumed"
        case "permit":
            assert await narrow() == "resumed"
        case "backoff":
            assert await flaky() == 2
        case "failure":
            assert await broken() == "mended"
        case "discard":
            raise Discard("not wanted")
        case "sleep":
            await asyncio.sleep(CENTURY)
        case "nap":
            await asyncio.sleep(3)
        case "signal":
            assert await receive("go", int, timeout=CENTURY) == 1
        case "hook":
            async with Hook(int, token="fixture-token") as hook:
                assert await hook.receive() == 1
        case "webhook":
            async with Webhook() as webhook:
                set_attributes({"token": webhook.token})
                assert (await webhook.receive()).body == b"\xff"
        case "child":
            order = await staged.options(id="the-child")("signal", order)
    return order


@step
async def same(value: list) -> list:
    return value


@workflow
async def scheduling() -> bool:
    """Its calls are checked against the log, so it fails if the order of tasks or a draw ever changes."""
    tasks = [asyncio.create_task(same([number])) for number in range(5)]
    for finished in asyncio.as_completed(tasks):
        await same(await finished)
    drawn = [str(new_uuid()), rng().random(), now().isoformat(), Hook(int).token, patched("fixture")]
    drawn.append(await spawn(quick, ORDER))
    kept = await same(drawn)
    await receive("go", int)
    return kept == drawn


@workflow
async def laps(total: int) -> int:
    total += await receive("add", int)
    if total < 6:
        laps.continue_as_new(total)
    return total


@workflow(concurrency=Limit(1))
async def exclusive() -> int:
    return await receive("go", int)


@step
async def count(data: dict) -> dict:
    resource(Era).ran.append(("count", current().run_id))
    return {"count": data.get("count", 0) + 1}


@step
async def slow(data: dict) -> dict:
    return {"slow": await hang()}


gate = Machine(
    "gate",
    states=[
        State("shut", On("open", to="open", tasks=[count, slow]), After(CENTURY, to="open")),
        State("open", Auto(to="done", when=lambda data: data.get("count", 0) >= 1)),
        State("done", final=True),
    ],
)

nest = Machine(
    "nest",
    states=[
        State(
            "inner",
            Auto(to="done"),
            subflow=Subflow(gate, input=lambda data: {}, output=lambda result: {"inner": result}),
        ),
        State("done", final=True),
    ],
)

lined = Machine(
    "lined",
    states=[State("open", Auto(to="done", when=lambda data: "u19" in data)), State("done", final=True)],
    on_update=[slow],
)


@workflow
async def unions(text: str | bytes, data: str | bytes) -> str:
    await receive("go", int)
    return repr((text, data))


DEFINITIONS = [quick, staged, scheduling, laps, exclusive, unions, gate, nest, lined]
