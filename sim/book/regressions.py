"""Races that exploration found in the runtime, or in the checks. Each failed before its mend."""

import asyncio

from perdure import Rate, set_attributes, spawn, step, workflow
from perdure.sim import World
from perdure.sim.book import race


@step(rate=Rate(1, 60))
async def rationed() -> None:
    pass


@workflow
async def two_rationed() -> None:
    await asyncio.gather(rationed(), rationed())


@race(None, two_rationed, budget=5_000)
async def rate_under_a_fast_clock(world: World) -> None:
    """A node whose clock is ahead of the store's sleeps until a rate has room, and does not keep asking."""
    a, _ = world.nodes
    a.skew(30)
    await (await a.start(two_rationed)).result()
    assert 60 <= world.elapsed < 61


@workflow
async def napper() -> None:
    await asyncio.sleep(60)


@race(None, napper, budget=5_000, nodes=1, settings={"max_resident": 0})
async def unloading_under_a_slow_clock(world: World) -> None:
    """A full node whose clock is behind the store's holds a run that is due, and claims it only once."""
    [a] = world.nodes
    a.skew(-30)
    await (await a.start(napper)).result()
    assert 60 <= world.elapsed < 61


@workflow
async def one_rationed() -> None:
    await rationed()


@race(None, one_rationed, nodes=1)
async def rated_start_loses_its_reply(world: World) -> None:
    """A start that used up its rate is stored but never runs, so the step waits for the next room."""
    [a] = world.nodes
    a.lose_reply("step_started")
    await (await world.start(one_rationed)).result()
    assert len(world.executions) == 1
    assert 60 <= world.elapsed < 61


@workflow(timeout=20)
async def sleeps_past_its_timeout() -> str:
    await asyncio.sleep(30)
    return "woke"


@race(None, sleeps_past_its_timeout, fence=False)
async def stale_write_across_a_retry(world: World) -> None:
    """A thawed node's ending, made before the run was retried, is refused and does not undo the retry."""
    a, _ = world.nodes
    hold = a.hold(before="run_failed")
    run = await a.start(sleeps_past_its_timeout)
    await hold
    a.freeze()
    await world.until(run, "run_failed")
    await run.retry()
    hold.release()
    a.thaw()
    assert await run.result() == "woke"
    assert ("a", "lost") in world.refusals


@workflow
async def labels_and_spawns() -> None:
    set_attributes({"stage": "late"})
    await spawn(napper)


@race(None, labels_and_spawns, napper, fence=False, nodes=1)
async def stale_write_after_a_forced_cancel(world: World) -> None:
    """Copies that land behind a run's ending set no attribute and start no child."""
    hold = world.hold(before="attr_set")
    run = await world.start(labels_and_spawns)
    await hold
    await run.cancel(force=True)
    hold.release()
    await world.until(run, "attr_set")
    assert (await run.info()).attributes == {}
    assert [info.id async for info in world.runs()] == [run.id]
