"""Five independent machines work together by mail: a login, its contract, and the contract's documents.

Run it with `python examples/contract_signing.py [store]`.
"""

import asyncio
import operator
import sys
from typing import Any

from perdure import PARENT, Auto, Machine, MachineRun, On, Runtime, Send, Spawn, State, Update, step

Data = dict[str, Any]
DOCUMENTS = ("terms", "privacy", "tariff")


@step
async def render(data: Data) -> Data:
    return {"file": f"{data['name']}.pdf"}


def report(news: str) -> Update:
    """Each document writes its own key, so reports merge in any order."""
    return Update(PARENT, lambda data: {news: {data["name"]: True}})


document = Machine(
    "document",
    states=[
        State("unread", On("approve", to="approved"), on_entry=[render, report("rendered")]),
        State("approved", On("finalise", to="final"), on_entry=[report("approved")]),
        State("final", final=True),
    ],
)


def next_document(data: Data) -> str | None:
    return next((name for name in DOCUMENTS if name not in data), None)


def ids(data: Data) -> list[str]:
    return [data[name] for name in DOCUMENTS]


def all_have_reported(data: Data, news: str) -> bool:
    return len(data.get(news, {})) == len(DOCUMENTS)


spawn_next = Spawn(
    document, input=lambda data: {"name": next_document(data)}, into=lambda data: str(next_document(data))
)
finalise_all = tuple(Send(operator.itemgetter(name), "finalise") for name in DOCUMENTS)

contract = Machine(
    "contract",
    states=[
        State("spawning", Auto(to="spawning", when=next_document, tasks=[spawn_next]), Auto(to="rendering")),
        State("rendering", Auto(to="approving", when=lambda data: all_have_reported(data, "rendered"))),
        State(
            "approving",
            Auto(to="approved", when=lambda data: all_have_reported(data, "approved")),
            on_entry=[Send(PARENT, "present", ids)],
        ),
        State(
            "approved", On("finalise", to="signed", tasks=[finalise_all]), on_entry=[Send(PARENT, "approved")]
        ),
        State("signed", final=True),
    ],
)

login = Machine(
    "login",
    states=[
        State(
            "preparing",
            On("present", to="presenting", payload=list[str], into="documents"),
            on_entry=[Spawn(contract, into="contract")],
        ),
        State("presenting", On("approved", to="confirming")),
        State("confirming", On("confirm", to="in", tasks=[Send(lambda data: data["contract"], "finalise")])),
        State("in", final=True),
    ],
)


async def reaches(run: MachineRun[Data], state: str) -> None:
    """As a page in a browser would poll."""
    while (await run.info()).state != state:
        await asyncio.sleep(0.02)


async def drive(rt: Runtime) -> list[MachineRun[Data]]:
    run = await rt.start(login, {"user": "u-17"})
    await reaches(run, "presenting")
    data = (await run.data()).data
    documents = [rt.get(id, of=document) for id in data["documents"]]
    await asyncio.gather(*(each.send("approve") for each in documents))
    await reaches(run, "confirming")
    await run.send("confirm")
    runs = [run, rt.get(data["contract"], of=contract), *documents]
    await asyncio.gather(*(each.result() for each in runs))
    return runs


async def main(store: str = "memory://") -> None:
    async with Runtime([login], store=store) as rt:
        infos = [await run.info() for run in await drive(rt)]
        for info in infos:
            print(info.workflow, info.id, info.state)
        print(f"completed: {sum(info.status == 'completed' for info in infos)} runs")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
