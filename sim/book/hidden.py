"""A node decides a race from a read that lacks the event that has won it."""

from perdure import Hook, WaitTimeout, step, workflow
from perdure.sim import World
from perdure.sim.book import race


@step
async def note(what: str) -> str:
    return what


@workflow
async def unequal_branches() -> list[str]:
    async with Hook(str, token="decision") as hook:
        try:
            return [await note(await hook.receive(timeout=60)), await note("shipped")]
        except WaitTimeout:
            return [await note("timed out")]


@race(26, unequal_branches)
async def hidden_payload_unequal_branches(world: World) -> None:
    """The payload is ahead of the timer but hidden from the deciding read; the hook's branch is taken."""
    a, _ = world.nodes
    run = await a.start(unequal_branches)
    await world.until(run, "wait_created")
    a.hide("delivery")
    timeout = a.hold(before="wait_completed")
    await world.deliver("decision", "approved")
    await timeout  # a has seen no payload, and is about to record the timeout
    timeout.release()
    assert await run.result() == ["approved", "shipped"]
    assert ("a", "mail") in world.refusals
