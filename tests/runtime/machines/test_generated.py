"""Generated machines in the simulator, under faults. It checks the store's invariants after each."""

import asyncio
import contextlib
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import NotFound, WrongState, sim
from tests.runtime.machines.generated import NAMES, Built, Model, sketches
from tests.runtime.machines.props import data, entered, logged

SEEDS = st.integers(0, 10_000)
SETTINGS = {}, {"max_resident": 0}, {"max_steps": 1}
CALLS = st.lists(st.sampled_from([*NAMES, "update"]), min_size=2, max_size=6)
STOPS = ["cancel", "complete", "retry"]
VOLLEYS = st.lists(
    st.tuples(
        st.sampled_from([0, 0, 0.1, 0.2, 0.5, 1]),
        st.sampled_from([*NAMES, *NAMES, "shared", *["update"] * 5, "publish", *STOPS]),
        st.booleans(),
        st.booleans(),
    ),
    min_size=3,
    max_size=12,
)
"""Each call's pause, name, `wait` and `queue`."""


async def taken(call):
    try:
        await call
    except (NotFound, WrongState):
        return False
    return True


async def rest(built, run):
    """Waits until the machine is not busy. A failure is mended and retried."""
    while (status := (await run.info()).status) in ("pending", "busy", "failed"):
        if status == "failed":
            built.broken = False
            await run.retry()
        await asyncio.sleep(0.25)


def one_at_a_time(sketch, calls, seed):
    built = Built(sketch)

    async def scenario(world):
        built.broken, model = True, Model(sketch)
        run = await world.start(built.machine, {})
        for name in calls:
            await rest(built, run)
            if name == "update":
                assert await taken(run.update({})) == model.update()
            else:
                assert await taken(run.send(name)) == model.send(name)
        await rest(built, run)
        assert await entered(run) == ["done" if each == len(sketch) else f"s{each}" for each in model.entered]
        assert await data(run) == model.data
        assert (await run.info()).status == ("completed" if model.finished else "waiting")

    return sim.explore(scenario, [built.machine], seeds=[seed], settings=SETTINGS[seed % 3])


async def check_counts(run, *, exact):
    """Each task that finished has counted once. A catch may drop one that finishes as it is cancelled."""
    document, events = await data(run), await run.events()
    names = {each.entity: each.data["name"] for each in events if each.type == "step_created"}
    entities = [each.entity for each in events if each.type == "step_completed"]
    assert len(set(entities)) == len(entities)
    finished = Counter(names[entity] for entity in entities)
    counted = Counter({key: value for key, value in document.items() if key in names.values()})
    assert counted == finished if exact else counted <= finished
    assert counted["updates"] <= len(await logged(run, "update_accepted"))
    if not await logged(run, "child_created"):
        assert counted["updates"] == len(await logged(run, "update_accepted"))


def all_at_once(sketch, volley, timeout, seed):
    built = Built(sketch)

    async def call(run, number, name, wait, queue):
        if name == "update":
            return await taken(run.update({f"update {number}": True}, wait=wait))
        if name == "publish":
            return await taken(run.publish(f"0.0.{number}", {}))
        if name == "retry":
            built.broken = False
        return await taken(getattr(run, name)() if name in STOPS else run.send(name, wait=wait, queue=queue))

    async def scenario(world):
        built.broken, calls = True, []
        run = await world.start(built.machine.options(timeout=timeout), {})
        for number, (pause, *request) in enumerate(volley):
            await asyncio.sleep(pause)
            calls.append(asyncio.ensure_future(call(run, number, *request)))
        answers = await asyncio.gather(*calls)
        await world.stalled()
        if timeout is None:
            built.broken = False
            with contextlib.suppress(WrongState):
                await run.retry()
            await world.stalled()
        assert not [info async for info in world.runs(status=["pending", "busy"])]

        if (await run.info()).status == "failed":
            return
        document = await data(run)
        for number, (_, name, *_) in enumerate(volley):
            assert f"update {number}" in document or name != "update" or not answers[number]
        if not await logged(run, "stop_requested"):
            await check_counts(run, exact=not any(state.catch == "onward" for state in sketch))

    return sim.explore(scenario, [built.machine], seeds=[seed], settings=SETTINGS[seed % 3])


@settings(max_examples=25)
@given(sketches(orderly=True), CALLS, SEEDS)
def test_called_one_at_a_time_a_machine_ends_as_its_model_does(sketch, calls, seed):
    assert one_at_a_time(sketch, calls, seed).seeds == 1


@settings(max_examples=25)
@given(sketches(orderly=False), VOLLEYS, st.sampled_from([None, None, 1.5]), SEEDS)
def test_called_all_at_once_a_machine_loses_nothing_and_comes_to_rest(sketch, volley, timeout, seed):
    assert all_at_once(sketch, volley, timeout, seed).seeds == 1
