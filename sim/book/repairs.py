"""Pauses and rewinds meet late nodes, permits and mail."""

import asyncio
import contextlib

from perdure import (
    Cancelled,
    Hook,
    Limit,
    NotFound,
    Permanent,
    RunError,
    WaitTimeout,
    WrongState,
    new_uuid,
    receive,
    step,
    workflow,
)
from perdure.sim import World
from perdure.sim.book import race
from perdure.sim.book.props import HOUR, SLOW_OBSERVER, executed, fast, note, raises, story


@workflow
async def two_steps() -> list[str]:
    return [await fast(), await note("second")]


@race(None, two_steps, nodes=1)
async def pause_outlasts_a_lease(world: World) -> None:
    """A node whose lease ended while a pause waited for it starts nothing, though nobody took its run."""
    [a] = world.nodes
    hold = a.hold(before="step_completed")
    run = await a.start(two_steps)
    await hold
    await world.pause(step=note)
    hold.release()
    await asyncio.sleep(HOUR)
    assert "note" not in executed(world)
    await world.resume(step=note)
    assert await run.result() == ["fast", "second"]


@workflow
async def one_step() -> str:
    return await note("only")


@race(None, one_step)
async def pause_while_a_node_is_evicted(world: World) -> None:
    """A node that comes back from an eviction takes on no run until it has heard of the pauses."""
    a, _ = world.nodes
    a.freeze()
    await asyncio.sleep(10)
    await world.pause(step=note)
    hold = a.hold(before="run_created")
    a.thaw()
    starting = asyncio.create_task(a.start(one_step))
    await hold
    hold.release()
    run = await starting
    await asyncio.sleep(HOUR)
    assert executed(world) == []
    await world.resume(step=note)
    assert await run.result() == "only"


@step
async def fails_at_first() -> None:
    await asyncio.sleep(10)
    raise Permanent("planned")


@workflow(concurrency=Limit(1))
async def alone() -> None:
    await fails_at_first()


@race(None, alone)
async def pause_of_a_retried_run_with_a_permit(world: World) -> None:
    """A retried run that is loaded again in a pause keeps its workflow's permit, as its step still runs."""
    run = await world.start(alone)
    assert await raises(RunError, run.result())
    await run.retry()
    await world.until(run, "step_started", count=2)
    await world.settle()
    await run.pause()
    await (await world.taken_over(run)).restart()
    other = await world.start(alone)
    await asyncio.sleep(HOUR)
    assert story(world, other) == ["run_created"]
    await run.resume()
    assert await raises(RunError, other.result())


@race(None, alone)
async def wake_of_a_delayed_run_around_a_pause(world: World) -> None:
    """A delayed run that is woken, before a pause or in it, takes no permit then and is not left asleep."""
    first = await world.start(alone)
    await world.until(first, "run_started")
    early, late = [await world.start(alone.options(delay=HOUR)) for _ in range(2)]
    await early.wake()
    await world.settle()
    await early.pause()
    await late.pause()
    assert await raises(RunError, first.result())
    await late.wake()
    await world.settle()
    for run in (early, late):
        await run.resume()
    assert await world.stalled() == []


@workflow
async def listens_meanwhile() -> str:
    calling = asyncio.create_task(note("held"))
    word = "timed out"
    with contextlib.suppress(WaitTimeout):
        word = await receive("word", str, timeout=10)
    await calling
    return word


@race(None, listens_meanwhile, nodes=1)
async def mail_at_a_paused_step_with_no_node_up(world: World) -> None:
    """Mail that came while a run was held at a step goes before the timeout that fell due meanwhile."""
    [a] = world.nodes
    await world.pause(step=note)
    run = await a.start(listens_meanwhile)
    await world.settle()
    await a.stop()
    await asyncio.sleep(HOUR)
    await run.signal("word", "in time")
    await asyncio.sleep(1)
    await world.resume(step=note)
    await a.restart()
    assert await run.result() == "in time"


@workflow(timeout=60)
async def saga() -> None:
    try:
        await note("held")
    except asyncio.CancelledError:
        await fast()
        raise


@race(None, saga)
async def cancel_at_a_paused_step_past_the_timeout(world: World) -> None:
    """A timeout that a pause has put off does not cut short the clean-up of a cancel in that pause."""
    await world.pause(step=note)
    run = await world.start(saga)
    await asyncio.sleep(HOUR)
    await run.cancel()
    assert await raises(Cancelled, run.result())
    assert "step_completed fast" in story(world, run)


@race(None, two_steps, nodes=1, settings={"max_resident": 0}, budget=2_000)
async def resume_is_missed_by_a_full_node(world: World) -> None:
    """The store tells a node that holds a run for an ended pause, so it does not load the run in a spin."""
    [a] = world.nodes
    await world.pause(step=fast)
    a.deafen()
    resuming = asyncio.ensure_future(world.resume(step=fast))
    await world.settle()
    a.deafen(False)
    run = await a.start(two_steps)
    assert await run.result() == ["fast", "second"]
    await resuming


@workflow
async def gives_up_waiting(lap: int) -> int:
    if lap:
        return lap
    noting = asyncio.ensure_future(note("held"))
    await receive("go")
    noting.cancel()
    gives_up_waiting.continue_as_new(1)


@race(None, gives_up_waiting)
async def held_step_is_cancelled_as_the_run_continues(world: World) -> None:
    """The turn that continues as new no longer counts the step among those that its pause holds."""
    await world.pause(step=note)
    run = await world.start(gives_up_waiting, 0)
    await world.until(run, "step_created")
    await run.signal("go")
    assert await run.result() == 1 and not world.executions


@workflow
async def pauses_between() -> str:
    await note("first")
    await asyncio.sleep(10)
    return await note("last")


@race(None, pauses_between)
async def rewind_meets_a_late_turn(world: World) -> None:
    """A turn that was decided before a rewind is refused after it, so the step that it starts never runs."""
    a, _ = world.nodes
    hold = a.hold(before="wait_completed")
    run = await a.start(pauses_between)
    await hold
    await run.rewind("step-1")
    hold.release()
    assert await run.result() == "last"
    assert executed(world) == ["note"] * 3 and world.elapsed >= 20


@workflow
async def draws_beside_a_dropped_timer() -> list[str]:
    async def draws() -> list[str]:
        async with Hook() as hook:
            return [hook.token, await note(str(new_uuid()))]

    async with asyncio.timeout(HOUR):
        first, drawn = asyncio.ensure_future(fast()), asyncio.ensure_future(draws())
        await asyncio.sleep(0)
    await first
    return await drawn


@race(None, draws_beside_a_dropped_timer)
async def rewind_keeps_a_token_drawn_beside_a_dropped_timer(world: World) -> None:
    """The timer leaves no trace in the log, and is not taken for one of the calls that the rewind keeps."""
    run = await world.start(draws_beside_a_dropped_timer)
    token, uuid = await run.result()
    await run.rewind("step-3")
    again = await run.result()
    assert again[0] == token and again[1] != uuid


@workflow(timeout=60)
async def claims_twice() -> None:
    async def listens() -> None:
        async with Hook(token="shared") as hook:
            await hook.receive()

    async def listens_later() -> None:
        await receive("go")
        await listens()

    try:
        await asyncio.gather(listens(), listens_later())
    finally:
        await asyncio.sleep(1)


@race(None, claims_twice, nodes=1)
async def retry_would_give_two_hooks_one_token(world: World) -> None:
    """The second claim is won only because the timeout, in the same turn, has closed the first hook."""
    [a] = world.nodes
    run = await world.start(claims_twice)
    await world.until(run, "hook_created")
    a.crash()
    await run.signal("go")
    await asyncio.sleep(HOUR)
    await world.boot("b", [claims_twice])
    assert await raises(RunError, run.result())
    assert story(world, run).count("hook_created") == 2
    assert await raises(WrongState, run.retry(force=True))


@race(None, two_steps, fence=False, nodes=1)
async def rewind_to_a_call_behind_the_ending(world: World) -> None:
    """A late writer's call behind a forced cancel was never made. It is neither listed nor rewound to."""
    hold = world.hold(before="step_created", name="note")
    run = await world.start(two_steps)
    await hold
    await run.cancel(force=True)
    hold.release()
    await world.until(run, "step_created", count=2)
    assert [each.id for each in await run.steps()] == ["step-1"]
    assert await raises(NotFound, run.rewind("step-2"))
    await run.rewind("step-1")
    assert await run.result() == ["fast", "second"]


@race(None, alone, nodes=3, plugins=[SLOW_OBSERVER])
async def retry_meets_a_claim_for_the_observers(world: World) -> None:
    """The failed run changes hands between a retry's read and its write. It has not been retried by that."""
    a, b, _ = world.nodes
    run = await a.start(alone)
    await world.until(run, "run_failed")
    hold = b.hold(before="run_retried")
    retrying = asyncio.ensure_future(b.call(lambda runtime: runtime.get(run.id).retry()))
    await hold
    a.crash()
    await world.taken_over(run)
    hold.release()
    await retrying
    assert story(world, run).count("run_retried") == 1
