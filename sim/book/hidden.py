"""A node decides a race from a read that lacks the event that has won it."""

import asyncio
from typing import Any

from perdure import Run, receive, workflow
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.props import executed, fast, in_order, note, replayed, slow, story
from perdure.sim.book.timeouts import TIMEOUT, decision


@workflow
async def step_or_step() -> str:
    rivals = [asyncio.create_task(slow()), asyncio.create_task(fast())]
    [winner], _ = await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
    branch = await note(winner.result())
    await receive("finish")
    return branch


async def hide_the_payload(world: World, further: list[str]) -> Run[Any]:
    """Node a logs a payload and dies. Node b takes over after the deadline, and records a timeout."""
    a, b = world.nodes
    run = await a.start(decision, further)
    await asyncio.sleep(TIMEOUT - 1)
    logged, timeout = a.hold(after="hook_received"), b.hold(before="wait_completed")
    await world.deliver("decision", "approved")
    await logged
    b.hide("hook_received")
    a.crash(silently=True)
    await timeout
    timeout.release()
    return run


async def hide_a_result(world: World, step: str) -> Run[Any]:
    """Node a logs both results and dies. Node b takes over, and does not see this step's."""
    a, b = world.nodes
    earlier, later = a.hold(after="step_completed", name="fast"), a.hold(after="step_completed", name="slow")
    run = await a.start(step_or_step)
    await earlier
    await asyncio.sleep(1)  # the slow step ends meanwhile
    earlier.release()
    await later
    assert in_order(world, run, "step_completed fast", "step_completed slow")
    b.hide("step_completed", name=step)
    a.crash()
    return run


def shown_up(world: World) -> bool:
    """Whether the store found b's write to be from a stale prefix, as it does with the fence or without."""
    return world.refusals in ([("b", "stale")], [("b", "behind")])


@race(26, decision)
async def hidden_payload_unequal_branches(world: World) -> None:
    """The payload is ahead of the timer but hidden from the deciding read; its longer branch is taken."""
    run = await hide_the_payload(world, ["shipped"])
    assert await replayed(world, run) == ["approved", "shipped"]
    assert shown_up(world)


@race(27, decision)
async def hidden_payload_equal_branches(world: World) -> None:
    """The payload is ahead of the timer but hidden, and the branches differ only in a step's argument."""
    run = await hide_the_payload(world, [])
    assert await replayed(world, run) == ["approved"]
    assert shown_up(world)


@race(28, step_or_step, fence=False)
async def hidden_earlier_result_unfenced(world: World) -> None:
    """Two steps race and the earlier result is hidden; it wins, and what the reader wrote is inert."""
    run = await hide_a_result(world, "fast")
    assert await replayed(world, run) == "fast"
    assert world.refusals == [("b", "behind")]
    assert {copy.node for copy in world.duplicates} == {"b"}


@race(29, step_or_step, fence=True)
async def hidden_earlier_result_fenced(world: World) -> None:
    """Two steps race and the earlier result is hidden; it wins, and the reader's write is refused."""
    run = await hide_a_result(world, "fast")
    assert await replayed(world, run) == "fast"
    assert world.refusals == [("b", "stale")]
    assert not world.duplicates


@race(30, step_or_step)
async def hidden_later_result(world: World) -> None:
    """Two steps race and the later result is hidden; the earlier wins, and neither runs again."""
    run = await hide_a_result(world, "slow")
    assert await replayed(world, run) == "fast"
    assert shown_up(world)
    assert (executed(world).count("fast"), executed(world).count("slow")) == (1, 1)


@race(34, decision, fence=True)
async def hidden_payload_fenced(world: World) -> None:
    """The payload is hidden from the deciding read, and the fence keeps the timeout out of the log."""
    run = await hide_the_payload(world, ["shipped"])
    assert await replayed(world, run) == ["approved", "shipped"]
    assert world.refusals == [("b", "stale")]
    assert "wait_completed" not in story(world, run)
