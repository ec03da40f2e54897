"""Races that exploration found in the runtime. Each failed before its mend."""

import asyncio

from perdure import Rate, step, workflow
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
