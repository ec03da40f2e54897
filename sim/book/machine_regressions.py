"""Races of machines that once went wrong."""

from perdure import Auto, Machine, On, State, Subflow
from perdure.sim import World
from perdure.sim.book import race

signature = Machine(
    "signature", [State("unsigned", On("sign", to="signed")), State("signed", final=True)]
).options(id="signature")

dossier = Machine(
    "dossier",
    [
        State("signing", Auto(to="complete"), subflow=Subflow(signature)),
        State("complete", On("file", to="filed")),
        State("filed", final=True),
    ],
)


@race(None, dossier, fence=True)
async def send_before_the_news_of_a_subflow(world: World) -> None:
    """A subflow has ended on another node, unknown to its parent's owner; the parent takes the next send."""
    a, b = world.nodes
    child = await b.start(signature)
    parent = await a.start(dossier)
    await world.settle()
    a.deafen()
    await b.call(lambda rt: rt.get(child.id).send("sign"))
    assert (await parent.info()).state == "signing"
    info = await a.call(lambda rt: rt.get(parent.id).send("file"))
    assert info.state == "filed"
