"""A payload races its timeout. The event that commits first wins, live and on replay."""

import asyncio
from typing import Any

from perdure import Hook, Run, WaitTimeout, receive, workflow
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.props import in_order, note, replayed, story, times

TIMEOUT = 60
INSTANT = 0.001


@workflow
async def decision(further: list[str]) -> list[str]:
    """The payload's branch is longer than the timeout's by the `further` steps."""
    async with Hook(str, token="decision") as hook:
        try:
            branch = [await hook.receive(timeout=TIMEOUT), *further]
        except WaitTimeout:
            branch = ["timed out"]
        done = [await note(what) for what in branch]
        await receive("finish")
        return done


async def land_just_after(world: World, run: Run[Any]) -> None:
    timeout = world.hold(after="wait_completed")
    await timeout
    await world.deliver("decision", "approved")
    timeout.release()
    await world.settle()
    assert in_order(world, run, "wait_completed", "hook_received", "step_completed note")


async def land_just_before(world: World, run: Run[Any]) -> None:
    """The deadline passes before the owner hears that the payload's event has committed."""
    await asyncio.sleep(TIMEOUT - INSTANT)
    payload = world.hold(after="hook_received")
    await world.deliver("decision", "approved")
    await payload
    await asyncio.sleep(2 * INSTANT)
    payload.release()
    await world.settle()
    [armed], [landed] = times(world, run, "wait_created"), times(world, run, "hook_received")
    assert 0 < armed + TIMEOUT - landed < 2 * INSTANT


async def land_across_the_deadline(
    world: World, *, before: str | None = None, after: str | None = None
) -> None:
    """The payload is sent in good time, and commits only once the owner is held at this event."""
    await world.settle()
    post, owner = world.hold(before="delivery"), world.hold(before=before, after=after)
    sending = asyncio.create_task(world.deliver("decision", "approved"))
    await post
    assert world.elapsed < TIMEOUT
    await owner
    post.release()
    await sending
    owner.release()


@race(22, decision)
async def payload_just_after_timeout_equal_branches(world: World) -> None:
    """A payload lands just after the timeout's event, and the branches are of one length."""
    run = await world.start(decision, [])
    await land_just_after(world, run)
    assert await replayed(world, run) == ["timed out"]


@race(23, decision)
async def payload_just_before_timeout_equal_branches(world: World) -> None:
    """A payload lands just before the timeout, and the branches are of one length."""
    run = await world.start(decision, [])
    await land_just_before(world, run)
    assert await replayed(world, run) == ["approved"]


@race(24, decision)
async def payload_just_after_timeout_unequal_branches(world: World) -> None:
    """A payload lands just after the timeout's event, and its branch would have been the longer."""
    run = await world.start(decision, ["shipped"])
    await land_just_after(world, run)
    assert await replayed(world, run) == ["timed out"]


@race(25, decision)
async def payload_just_before_timeout_unequal_branches(world: World) -> None:
    """A payload lands just before the timeout, and its branch is the longer."""
    run = await world.start(decision, ["shipped"])
    await land_just_before(world, run)
    assert await replayed(world, run) == ["approved", "shipped"]


@race(31, decision, fence=False)
async def payload_in_flight_before_branch_unfenced(world: World) -> None:
    """A payload is in flight across the timeout, and commits before the branch is written."""
    run = await world.start(decision, ["shipped"])
    await land_across_the_deadline(world, after="wait_completed")
    assert await replayed(world, run) == ["timed out"]
    assert in_order(world, run, "wait_completed", "hook_received", "step_created note")


@race(32, decision, fence=True)
async def payload_in_flight_before_branch_fenced(world: World) -> None:
    """A payload in flight commits between the decision and its write, which is refused and made again."""
    run = await world.start(decision, ["shipped"])
    await land_across_the_deadline(world, before="wait_completed")
    assert await replayed(world, run) == ["timed out"]
    assert [reason for _, reason in world.refusals] == ["mail"]
    assert in_order(world, run, "wait_completed", "hook_received", "step_created note")


@race(33, decision)
async def payload_in_flight_until_branch_has_run(world: World) -> None:
    """A payload is in flight across the timeout, and commits after the timeout's branch has run."""
    run = await world.start(decision, ["shipped"])
    await land_across_the_deadline(world, after="step_completed")
    assert await replayed(world, run) == ["timed out"]
    assert in_order(world, run, "wait_completed", "step_completed note", "hook_received")


@race(35, decision)
async def payload_well_before_timeout(world: World) -> None:
    """A payload comes with time to spare; its branch runs, and the timer never fires."""
    run = await world.start(decision, ["shipped"])
    await asyncio.sleep(TIMEOUT / 2)
    await world.deliver("decision", "approved")
    await asyncio.sleep(TIMEOUT)
    assert await replayed(world, run) == ["approved", "shipped"]
    assert "wait_cancelled" in story(world, run)
    assert "wait_completed" not in story(world, run)


@race(36, decision)
async def timeout_without_payload(world: World) -> None:
    """No payload comes, and the timeout's branch runs at the deadline."""
    run = await world.start(decision, ["shipped"])
    assert await replayed(world, run) == ["timed out"]
    [armed], [branched] = times(world, run, "wait_created"), times(world, run, "step_created")
    assert TIMEOUT <= branched - armed < TIMEOUT + 1
