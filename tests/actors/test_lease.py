"""What a node says of a stall that has cost it its lease, and whom it does not blame for one."""

import asyncio

import pytest

from perdure import sim, step, workflow
from perdure.actors.services.lease import _Stall


@pytest.mark.parametrize(
    ("steps", "named"), [("", "none"), ("abcdefghijkl", "'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i', 'j'")]
)
def test_a_stall_names_at_most_ten_of_the_steps_that_were_running(steps, named):
    assert f"The steps that were running: {named}. " in str(_Stall(3.0, True, list(steps)))


@pytest.mark.parametrize("blocked", [False, True])
def test_a_stall_suggests_a_freeze_only_if_the_process_did_not_run(blocked):
    assert ("frozen" in str(_Stall(3.0, blocked, []))) is not blocked


@step
async def slow() -> None:
    await asyncio.sleep(6)


@workflow
async def one_slow_step() -> None:
    await slow()


def test_a_node_that_is_late_itself_evicts_no_other_however_short_the_lease():
    async def scenario(world):
        a, b = world.nodes
        run = await b.start(one_slow_step)
        await world.settle()
        b.freeze()
        a.freeze()
        await asyncio.sleep(3)
        a.thaw()
        await asyncio.sleep(0.2)
        assert world.owner(run) is b
        b.thaw()
        await run.result()
        assert len(world.executions) == 1

    sim.run(scenario, [one_slow_step], settings={"lease": 0.9})
