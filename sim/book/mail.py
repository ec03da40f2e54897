"""Mail arrives at the worst moment. It is read, or else refused to its sender."""

import asyncio

from perdure import WrongState, receive, workflow
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.props import fast, in_order, raises, replayed, story, times
from perdure.sim.book.timeouts import TIMEOUT, decision


@workflow
async def works_then_waits() -> str:
    await fast()
    word: str = await receive("word", str)
    return word


@workflow
async def works_then_ends() -> str:
    return await fast()


@race(60, works_then_waits)
async def mail_as_run_parks(world: World) -> None:
    """A signal is stored, with no notice, just before the commit that parks the run; it is read at once."""
    a, _ = world.nodes
    parking = a.hold(before="step_completed")
    run = await a.start(works_then_waits)
    await parking
    a.deafen()
    await run.signal("word", "hello")
    parking.release()
    assert await run.result() == "hello"
    assert times(world, run, "hook_received")[0] - times(world, run, "step_completed")[0] < 0.1


@race(60, works_then_waits)
async def mail_as_run_unloads(world: World) -> None:
    """A signal is stored after the owner has dropped the run, and before the store knows; it is read."""
    a, b = world.nodes
    run = await a.start(works_then_waits)
    await world.stalled()
    leaving = a.hold(before="release")
    await a.unload(run)
    await leaving
    await run.signal("word", "hello")
    await world.settle()
    assert world.owner(run) is a
    assert "hook_received" not in story(world, run)
    leaving.release()
    assert await run.result() == "hello"
    assert a.loads + b.loads == [run.id]


@race(60, works_then_ends)
async def mail_just_before_run_ends(world: World) -> None:
    """A signal is stored while the run's ending is in flight; the ending is refused until it is logged."""
    a, _ = world.nodes
    ending = a.hold(before="run_completed")
    run = await a.start(works_then_ends)
    await ending
    await run.signal("word", "hello")
    ending.release()
    assert await run.result() == "fast"
    assert world.refusals == [("a", "mail")]
    assert in_order(world, run, "hook_received", "run_completed")


@race(60, works_then_ends)
async def mail_just_after_run_ends(world: World) -> None:
    """A signal is in flight while the run's ending commits, and is refused to its sender."""
    run = await world.start(works_then_ends)
    post = world.hold(before="signal")
    sending = asyncio.create_task(run.signal("word", "hello"))
    await post
    assert "run_completed" not in story(world, run)
    await world.until(run, "run_completed")
    post.release()
    assert await raises(WrongState, sending)
    assert "hook_received" not in story(world, run)


@race(60, decision, nodes=1)
async def mail_read_after_deadline(world: World) -> None:
    """A payload is stored before its deadline, while no node is up, and read after it; the payload wins."""
    [a] = world.nodes
    run = await a.start(decision, [])
    await world.settle()
    a.crash()
    await world.deliver("decision", "approved")
    await asyncio.sleep(2 * TIMEOUT)
    await a.restart()
    assert await replayed(world, run) == ["approved"]
    assert times(world, run, "hook_received")[0] > times(world, run, "wait_created")[0] + TIMEOUT


@race(60, decision)
async def mail_unseen_at_deadline(world: World) -> None:
    """A payload is stored in time, and its owner times out without seeing it; the store refuses that."""
    a, _ = world.nodes
    run = await a.start(decision, [])
    await asyncio.sleep(TIMEOUT - 1)
    a.hide("delivery")
    timeout = a.hold(before="wait_completed")
    await world.deliver("decision", "approved")
    await timeout
    timeout.release()
    assert await replayed(world, run) == ["approved"]
    assert world.refusals == [("a", "mail")]
