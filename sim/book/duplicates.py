"""Without the fence, a node that has lost its run writes from a stale prefix, and its copy is inert."""

from perdure import now, receive, step, workflow
from perdure.sim import World
from perdure.sim.book import race


@step
async def measure() -> int:
    return 7


@workflow
async def measured() -> tuple[int, float]:
    value = await measure()
    clock = now().timestamp()
    await receive("go")
    return value, clock


@race(42, measured, fence=False)
async def duplicate_step_terminal(world: World) -> None:
    """A thawed node writes a second `step_completed`; output and clock are unchanged."""
    a, _ = world.nodes
    stale = a.hold(before="step_completed")
    run = await a.start(measured)
    await stale
    a.freeze()
    await world.until(run, "step_completed")  # b has taken the run over
    stale.release()
    a.thaw()
    await world.until(run, "step_completed", count=2)
    await run.signal("go")
    first = next(event for event in world.log(run) if event.type == "step_completed")
    assert await run.result() == (7, first.at.timestamp())
    assert [(copy.type, copy.node) for copy in world.duplicates] == [("step_completed", "a")]
