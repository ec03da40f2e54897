"""Concurrent updates open a gate into a subflow, which has a subflow of its own. Sends find the deepest.

Run it with `python examples/nested_subflows.py [store]`.
"""

import asyncio
import sys
from dataclasses import dataclass
from typing import Any

from perdure import Auto, Machine, MachineRun, On, Runtime, State, Subflow, step

Data = dict[str, Any]
QUORUM = 8


@dataclass
class Signature:
    signed_by: str


@step
async def count(data: Data) -> Data:
    return {"counter": data["counter"] + 1}


signing = Machine(
    "signing",
    states=[State("unsigned", On("sign", to="signed", payload=Signature)), State("signed", final=True)],
)

review = Machine(
    "review",
    states=[
        State("reading", On("accept", to="signing")),
        State(
            "signing", Auto(to="reviewed"), subflow=Subflow(signing, output=lambda data: {"signing": data})
        ),
        State("reviewed", final=True),
    ],
)

petition = Machine(
    "petition",
    states=[
        State("collecting", Auto(to="in review", when=lambda data: data["counter"] >= QUORUM)),
        State(
            "in review",
            Auto(to="granted"),
            subflow=Subflow(
                review,
                input=lambda data: {"supporters": data["counter"]},
                output=lambda data: {"review": data},
            ),
        ),
        State("granted", final=True),
    ],
    on_update=[count],
)


async def drive_one(rt: Runtime, number: int) -> MachineRun[Data]:
    run = await rt.start(petition, {"counter": 0})
    await asyncio.gather(*(run.update({"supporter": supporter}) for supporter in range(QUORUM)))
    await run.update({"late": True})  # the subflow is open, so this is stored and not counted
    await run.send("accept")  # taken by the child
    await run.send("sign", Signature(f"clerk {number}"))  # taken by the grandchild
    await run.result()
    return run


async def drive(rt: Runtime, petitions: int = 20) -> list[MachineRun[Data]]:
    return await asyncio.gather(*(drive_one(rt, number) for number in range(petitions)))


async def main(store: str = "memory://") -> None:
    async with Runtime([petition], store=store) as rt:
        runs = await drive(rt)
        print(await runs[0].result())
        counters = {(await run.result())["counter"] for run in runs}
        print(f"completed: {len(runs)} petitions, counters {counters}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
