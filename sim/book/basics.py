"""Runs in which nothing races, or only a payload with its deadline."""

import asyncio

from perdure import Hook, WaitTimeout, step, workflow
from perdure.sim import World
from perdure.sim.book import race

HOUR = 3600


@step
async def double(number: int) -> int:
    return 2 * number


@workflow
async def empty() -> str:
    return "nothing"


@workflow
async def one_step(number: int) -> int:
    return await double(number)


@workflow
async def approval() -> str:
    async with Hook(str, token="approval") as hook:
        try:
            return await hook.receive(timeout=HOUR)
        except WaitTimeout:
            return "timed out"


@race(1, empty, faults=True)
async def empty_body(world: World) -> None:
    """A body that does nothing gives its result."""
    run = await world.start(empty)
    assert await run.result() == "nothing"


@race(2, one_step, faults=True)
async def single_step(world: World) -> None:
    """A body with one step gives that step's result."""
    run = await world.start(one_step, 21)
    assert await run.result() == 42


@race(6, approval, faults=True)
async def payload_before_deadline(world: World) -> None:
    """A hook with a one-hour deadline gets its payload, and is approved."""
    run = await world.start(approval)
    await asyncio.sleep(HOUR / 2)
    await world.deliver("approval", "approved")
    assert await run.result() == "approved"


@race(7, approval, faults=True)
async def payload_never_comes(world: World) -> None:
    """A hook with a one-hour deadline gets nothing, and times out."""
    run = await world.start(approval)
    assert await run.result() == "timed out"
    times = {event.type: event.at for event in world.log(run)}
    assert (times["wait_completed"] - times["hook_created"]).total_seconds() >= HOUR
