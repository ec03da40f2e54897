"""Remote steps whose node dies or freezes, and whose run is elsewhere meanwhile."""

import asyncio

from perdure import Cancelled, Limit, Rate, RunError, current, emit, heartbeat, step, workflow
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.props import HOUR, executed, in_order, note, raises, story


@step(executor="remote", concurrency=Limit(2))
async def render(frames: int) -> int:
    try:
        for frame in range(current().progress or 0, frames):
            await asyncio.sleep(1)
            await emit(frame)
            heartbeat(frame + 1)
    except asyncio.CancelledError:
        await asyncio.sleep(2)
        raise
    return frames


@workflow
async def film(scenes: list[int]) -> list[int]:
    try:
        return await asyncio.gather(*map(render, scenes))
    finally:
        await note("done")


@race(None, film)
async def remote_step_whose_node_dies(world: World) -> None:
    """It spends no attempt, and the next node resumes from its progress."""
    gpu = await world.boot("gpu", [render])
    run = await world.start(film, [10])
    await asyncio.sleep(4.75)
    gpu.crash()
    await world.boot("spare", [render])
    assert await run.result() == [10]
    assert [(each.node, each.attempt) for each in world.executions[:2]] == [("gpu", 1), ("spare", 1)]
    assert [chunk.value async for chunk in run.stream()] == list(range(10))


@race(None, film)
async def remote_step_whose_node_freezes(world: World) -> None:
    """It thaws after another node has taken the step. Nothing that it then reports is heard."""
    gpu = await world.boot("gpu", [render])
    run = await world.start(film, [40])
    await asyncio.sleep(1.75)
    gpu.freeze()
    await world.boot("spare", [render])
    await world.until(run, "step_started", count=2)
    await asyncio.sleep(2)
    gpu.thaw()
    assert await run.result() == [40]
    assert story(world, run).count("step_completed render") == 1
    assert [chunk.value async for chunk in run.stream()] == list(range(40))


@race(None, film)
async def run_whose_node_dies_under_a_remote_step(world: World) -> None:
    """The step goes on, keeps its permit, and is not run again."""
    await world.boot("gpu", [render])
    run = await world.start(film, [5, 5, 5])
    await asyncio.sleep(1)
    (await world.taken_over(run)).crash()
    await asyncio.sleep(3)
    assert executed(world) == ["render"] * 2
    assert await run.result() == [5, 5, 5] and executed(world) == ["render"] * 3 + ["note"]


@race(None, film, render, faults=True)
async def cancel_under_remote_steps(world: World) -> None:
    """Two steps run and one waits in line. The clean-up starts only after the first has stopped."""
    run = await world.start(film, [HOUR] * 3)
    await world.until(run, "step_started")
    await asyncio.sleep(1.5)
    await run.cancel()
    assert await raises(Cancelled, run.result())
    assert in_order(world, run, "step_cancelled render", "step_started note")


@race(None, film, render, faults=True)
async def remote_steps_under_faults(world: World) -> None:
    """Every node lists the step, and any may fail."""
    runs = [await world.start(film, [1, 2, 3]) for _ in range(2)]
    assert [await run.result() for run in runs] == [[1, 2, 3]] * 2


async def _lose_and_get_back(world: World, lose: str, restore: str) -> None:
    gpu = await world.boot("gpu", [render])
    run = await world.start(film, [20])
    for loss in range(1, 8):
        await world.until(run, "step_started", count=loss)
        await asyncio.sleep(1.75)
        getattr(gpu, lose)()
        await world.until(run, "step_retrying", count=loss)
        getattr(gpu, restore)()
    assert await run.result() == [20]


@race(None, film)
async def remote_step_whose_node_freezes_again_and_again(world: World) -> None:
    """The node comes back each time, so the step is not to blame."""
    await _lose_and_get_back(world, "freeze", "thaw")


@race(None, film)
async def remote_step_whose_node_is_cut_off_again_and_again(world: World) -> None:
    """The node looks dead each time, and comes back. The step is not to blame."""
    await _lose_and_get_back(world, "cut", "reconnect")


@race(None, film)
async def remote_step_whose_last_node_may_come_back(world: World) -> None:
    """Four nodes die under it, and the fifth only freezes. The verdict waits, and that node returns."""
    gpu = await world.boot("gpu", [render])
    run = await world.start(film, [20])
    for _ in range(4):
        await asyncio.sleep(2.75)
        await gpu.restart()
    await asyncio.sleep(2.75)
    gpu.freeze()
    await world.boot("spare", [render])
    await world.until(run, "step_retrying", count=5)
    await asyncio.sleep(4)
    assert executed(world) == ["render"] * 5
    gpu.thaw()
    assert await run.result() == [20]


@race(None, film)
async def remote_step_that_kills_whole_machines(world: World) -> None:
    """None of five nodes is heard of again, so the step is abandoned, and runs no sixth time."""
    run = await world.start(film, [HOUR])
    for loss in range(1, 6):
        gpu = await world.boot(f"gpu{loss}", [render])
        await asyncio.sleep(2.75)
        gpu.crash(silently=True)
        await world.until(run, "step_retrying", count=loss)
    await world.boot("spare", [render])
    assert await raises(RunError, run.result()) and "Abandoned" in ((await run.info()).error or "")
    assert executed(world) == ["render"] * 5 + ["note"]


@step(executor="remote", rate=Rate(2, per=10))
async def upload() -> None:
    pass


@workflow
async def uploads(count: int) -> None:
    await asyncio.gather(*(upload() for _ in range(count)))


@race(None, uploads)
async def remote_steps_that_pile_up_behind_a_rate(world: World) -> None:
    """All have passed their rate while no node listed them. The node that then comes keeps to it too."""
    run = await world.start(uploads, 6)
    await asyncio.sleep(100)
    await world.boot("gpu", [upload])
    for started in (2, 4, 6):
        await asyncio.sleep(5)
        assert len(world.executions) == started
        await asyncio.sleep(5)
    await run.result()


@race(None, film)
async def remote_step_paused_before_its_run_hears(world: World) -> None:
    """A claim hands it back, and the run's node, which has missed the notice, does not offer it in a spin."""
    run = await world.start(film, [1])
    await world.until(run, "step_started")
    (owner := await world.taken_over(run)).deafen()
    pausing = asyncio.ensure_future(world.pause(workflow=film))
    await world.settle()
    owner.deafen(False)
    await world.boot("gpu", [render])
    await pausing
    await asyncio.sleep(HOUR)
    assert not world.executions and story(world, run).count("step_retrying render") < 10
    await world.resume(workflow=film)
    await run.result()


@step(executor="remote")
async def thumbnail() -> None:
    await asyncio.sleep(1)


@workflow
async def previews() -> str:
    await thumbnail()
    return await note("done")


@race(None, previews, fence=False)
async def remote_step_started_by_a_late_writer(world: World) -> None:
    """The late start is the log's first, so the step is offered and runs. The owner's is a copy."""
    a, b = world.nodes
    late, owners = a.hold(before="step_started"), b.hold(before="step_started")
    run = await a.start(previews)
    await late
    a.freeze()
    await owners
    await world.boot("gpu", [thumbnail])
    late.release()
    a.thaw()
    await asyncio.sleep(0.5)
    assert executed(world) == ["thumbnail"]
    owners.release()
    assert await run.result() == "done"
    assert executed(world) == ["thumbnail", "note"]
