"""Tasks in order, tasks in parallel and concurrent updates all write to one document, and nothing is lost.

Run it with `python examples/data_integrity.py [store]`.
"""

import asyncio
import sys
from typing import Any

from perdure import Auto, Machine, MachineRun, On, Runtime, State, Step, step

Data = dict[str, Any]


@step
async def add_counter() -> Data:
    return {"counter": 0}


@step
async def price(data: Data) -> Data:
    return {"net": data["quantity"] * 25}


@step
async def add_tax(data: Data) -> Data:
    return {"gross": data["net"] * 120 // 100}


@step
async def reserve() -> Data:
    return {"reserved": True}


@step
async def repeat_price(data: Data) -> Data:
    """Its output is stored already, so it makes no version."""
    return {"net": data["net"]}


def check(name: str) -> Step[[], Data]:
    @step(name=f"check_{name}")
    async def task() -> Data:
        await asyncio.sleep(0.05)
        return {"checks": {name: "passed"}}

    return task


@step
async def count(data: Data, delta: Data) -> Data | None:
    return None if delta.get("noop") else {"counter": data["counter"] + 1}


checks = tuple(check(name) for name in ("address", "credit", "fraud", "stock"))

order = Machine(
    "order",
    states=[
        State(
            "new",
            On("price", to="priced", tasks=[price, add_tax, reserve, repeat_price]),
            on_entry=[add_counter],
        ),
        State("priced", On("check", to="counting", tasks=[checks])),
        State("counting", Auto(to="done", when=lambda data: data["counter"] >= 4)),
        State("done", final=True),
    ],
    on_update=[count],
)


async def drive(rt: Runtime) -> MachineRun[Data]:
    run = await rt.start(order, {"quantity": 4})  # with the counter, 2 versions
    await run.send("price", queue=True)  # 5
    updates = [run.update({"nonce": nonce}) for nonce in (1, 2, 3)]
    await asyncio.gather(run.send("check"), *updates)  # 4 for the checks and 2 for each update: 15
    await run.update({"noop": True})  # 16
    await run.update({"noop": True})  # still 16
    await run.update({"nonce": 4})  # 18, and the gate opens
    await run.result()
    return run


async def main(store: str = "memory://") -> None:
    async with Runtime([order], store=store) as rt:
        run = await drive(rt)
        history = await run.history()
        for each in history:
            print(f"{each.version}#{each.ordinal}", each.data)
        print(f"{(await run.info()).status}: {len(history)} versions, counter {history[-1].data['counter']}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
