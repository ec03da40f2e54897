"""Several things are pending at once, and the body meets them in the order of the log."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from perdure import Cancelled, Hook, Run, now, receive, step, workflow
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.props import executed, fast, in_order, note, raises, replayed, slow, story, times


@workflow
async def three_branches(listening: bool) -> list[str]:
    resumed: list[str] = []

    async def branch(name: str, awaited: Awaitable[object]) -> None:
        await awaited
        resumed.append(await note(name))

    async with Hook(str, token="parcel") as hook:
        branches = [branch("step", fast()), branch("timer", asyncio.sleep(0.5))]
        await asyncio.gather(*branches, *([branch("payload", hook.receive())] if listening else []))
        await receive("finish")
        return resumed


@step
async def plod() -> int:
    """Works in three stages, and gives the seconds that they took."""
    clock = asyncio.get_running_loop().time
    began = clock()
    for _ in range(3):
        await asyncio.sleep(1)
    return round(clock() - began)


@workflow
async def siblings() -> tuple[str, int]:
    word, seconds = await asyncio.gather(slow(), plod())
    return word, seconds


@workflow
async def two_steps() -> None:
    await receive("go")
    await fast()
    await slow()


@workflow
async def photo_finish() -> float:
    await asyncio.wait(
        [asyncio.create_task(slow()), asyncio.create_task(fast())], return_when=asyncio.FIRST_COMPLETED
    )
    clock = now().timestamp()
    await note(str(clock))
    await receive("finish")
    return clock


async def pile_up(world: World, listening: bool) -> Run[Any]:
    """The owner stands still while a payload is stored, a timer comes due and a step's work ends."""
    a, _ = world.nodes
    run = await a.start(three_branches, listening)
    await world.settle()
    a.freeze()
    await world.deliver("parcel", "payload")
    await asyncio.sleep(1.2)
    assert story(world, run)[-1] == "step_started fast"
    a.thaw()
    await world.settle()
    assert in_order(world, run, "hook_received", "wait_completed", "step_completed fast")
    return run


@race(37, three_branches)
async def three_pending_payload_unread(world: World) -> None:
    """A payload that nobody awaits, a timer and a step's result are pending; it holds up neither."""
    run = await pile_up(world, listening=False)
    assert await replayed(world, run) == ["timer", "step"]


@race(38, three_branches)
async def three_pending_payload_awaited(world: World) -> None:
    """A payload, a timer and a step's result are pending, and their branches resume in that order."""
    run = await pile_up(world, listening=True)
    assert await replayed(world, run) == ["payload", "timer", "step"]


@race(39, siblings)
async def held_step_and_its_sibling(world: World) -> None:
    """One step's result is held before its commit, and its sibling's work goes on meanwhile."""
    a, _ = world.nodes
    result = a.hold(before="step_completed", name="slow")
    run = await a.start(siblings)
    await result
    await asyncio.sleep(1.2)  # across the end of the sibling's second stage
    assert "step_completed slow" not in story(world, run)
    result.release()
    assert await run.result() == ("slow", 3)
    assert executed(world) == ["slow", "plod"]


@race(41, two_steps)
async def cancel_as_step_starts(world: World) -> None:
    """A cancel is sent twice while a step's start is being written; the run is cancelled once."""
    run = await world.start(two_steps)
    start = world.hold(before="step_started")
    await run.signal("go")
    await start
    await run.cancel()
    await run.cancel()
    start.release()
    assert await raises(Cancelled, run.result())
    told = story(world, run)
    assert (told.count("stop_requested"), told.count("run_cancelled")) == (1, 1)
    assert not {"step_completed fast", "step_created slow"} & set(told)
    assert not world.duplicates


@race(55, photo_finish)
async def loser_ends_before_clock_is_read(world: World) -> None:
    """A race's loser ends before the owner acts on the winner; every pass reads the winner's time."""
    a, _ = world.nodes
    winner = a.hold(after="step_completed", name="fast")
    run = await a.start(photo_finish)
    await winner
    await asyncio.sleep(1)
    winner.release()
    clock = await replayed(world, run)
    won, lost, _ = times(world, run, "step_completed")
    assert in_order(world, run, "step_completed fast", "step_completed slow", "step_completed note")
    assert clock == won < lost
