"""The store learns from each turn which steps have ended, and holds even the run's owner to that."""

from perdure import receive, sim, step, workflow
from perdure.core.ledger import requests as q


@step
async def pay() -> None:
    pass


@workflow
async def paying() -> None:
    await pay()
    await receive("never")


def test_the_store_refuses_a_second_ending_of_a_step():
    async def scenario(world):
        [a] = world.nodes
        run = await a.start(paying)
        await world.settle()
        row = world._life(run).row
        again = q.Append(
            row.id, row.seq, row.owner, row.epoch, row.head, row.turn, row.generation,
            [], [-1], row.status, None, row.settled, row.inbox_read,
        )  # fmt: skip
        assert await a.call(lambda rt: rt._node.storage.write(again)) == q.Refused("finished")

    sim.run(scenario, [paying], nodes=1)
