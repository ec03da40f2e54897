"""Mail that is in the store comes first, though the run's node has not heard of it yet."""

import asyncio

from perdure import receive, sim, step, workflow


@step
async def tidy() -> None:
    pass


@workflow
async def two_words() -> list[str]:
    return [await receive("word", str), await receive("word", str)]


@workflow(timeout=10)
async def one_word() -> str:
    try:
        return await receive("word", str)
    except asyncio.CancelledError:
        await tidy()
        raise


def test_a_signal_from_the_runs_own_node_does_not_overtake_one_that_was_stored_before():
    async def scenario(world):
        [a] = world.nodes
        run = await a.start(two_words)
        await world.settle()
        a.deafen()
        await run.signal("word", "first", id="through the inbox")
        await a.call(lambda rt: rt.get(run.id).signal("word", "second"))
        assert await run.result() == ["first", "second"]

    sim.run(scenario, [two_words], nodes=1)


def test_a_runs_timeout_does_not_overtake_a_signal_that_was_stored_in_time():
    async def scenario(world):
        [a] = world.nodes
        run = await a.start(one_word)
        await world.settle()
        a.deafen()
        await asyncio.sleep(9.999)
        await run.signal("word", "in time", id="through the inbox")
        await world.until(run, "hook_received")
        before = [event.type for event in world.log(run)]
        assert "stop_requested" not in before[: before.index("hook_received")]

    sim.run(scenario, [one_word], nodes=1)
