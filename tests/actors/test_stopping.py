"""A node that is stopping waits for the steps that are running, and for nothing else."""

import asyncio

from perdure import sim, step, workflow


@step
async def work(seconds: float) -> None:
    await asyncio.sleep(seconds)


@workflow
async def two_steps(seconds: float) -> None:
    await work(seconds)
    await work(0)


def test_runs_whose_next_step_may_not_start_do_not_keep_the_node_from_stopping():
    async def scenario(world):
        [a] = world.nodes
        runs = [await a.start(two_steps, seconds) for seconds in (1, 2, 3)]
        await world.settle()
        began = world.elapsed
        await a.stop()
        assert world.elapsed - began < 4
        assert len(world.executions) == 3
        await a.restart()
        for run in runs:
            await run.result()

    sim.run(scenario, [two_steps], nodes=1, settings={"shutdown_grace": 30}, budget=20_000)


@step(executor="remote")
async def remote_work() -> None:
    await asyncio.sleep(5)


@workflow
async def one_remote_step() -> None:
    await remote_work()


def test_a_node_that_is_stopping_finishes_its_remote_step_and_claims_no_other():
    async def scenario(world):
        worker = await world.boot("worker", [remote_work], shutdown_grace=30)
        first = await world.start(one_remote_step)
        await asyncio.sleep(2)
        stopping = asyncio.create_task(worker.stop())
        await asyncio.sleep(1)
        second = await world.start(one_remote_step)
        await stopping
        await first.result()
        assert len(world.executions) == 1
        await worker.restart()
        await second.result()

    sim.run(scenario, [one_remote_step], nodes=1)
