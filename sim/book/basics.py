"""Runs in which nothing races, or only a payload with its deadline."""

import asyncio

from perdure import Hook, Retry, WaitTimeout, current, step, workflow
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.props import HOUR, fast, in_order, slow, times

MONTH = 30 * 24 * HOUR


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


@workflow
async def long_sleep() -> int:
    number = await double(1)
    await asyncio.sleep(MONTH)
    return await double(number)


@workflow
async def forgotten() -> str:
    async with Hook(str, token="forgotten-token") as hook:
        return await hook.receive()


@step(retry=Retry(attempts=3))
async def third_time_lucky() -> int:
    if current().attempt < 3:
        raise ConnectionError("not yet")
    return current().attempt


@workflow
async def persistent() -> int:
    return await third_time_lucky()


@workflow
async def side_by_side() -> list[str]:
    return list(await asyncio.gather(slow(), fast()))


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
    times = {event.type: event.at for event in reversed(world.log(run))}  # the first, not a copy
    assert (times["wait_completed"] - times["hook_created"]).total_seconds() >= HOUR


@race(8, long_sleep, faults=True)
async def month_between_steps(world: World) -> None:
    """A 30-day sleep between two steps lasts 30 days, and the run completes."""
    run = await world.start(long_sleep)
    assert await run.result() == 4
    assert times(world, run, "wait_completed")[0] - times(world, run, "step_completed")[0] >= MONTH


@race(9, forgotten)
async def hook_never_resumed(world: World) -> None:
    """A hook that nobody resumes is reported as stalled, with its token."""
    run = await world.start(forgotten)
    [report] = await world.stalled()
    assert "forgotten-token" in report
    assert (await run.info()).status == "waiting"


@race(10, persistent, faults=True)
async def step_fails_twice(world: World) -> None:
    """A step fails twice, and is done on attempt 3."""
    run = await world.start(persistent)
    assert await run.result() == 3
    assert {execution.attempt for execution in world.executions} == {1, 2, 3}


@race(11, side_by_side, faults=True)
async def parallel_steps(world: World) -> None:
    """Two steps run side by side, and give both results in the order of the calls."""
    run = await world.start(side_by_side)
    assert await run.result() == ["slow", "fast"]
    assert in_order(world, run, "step_created fast", "step_completed slow")
