"""Generated bodies are rewound and forked again and again. Each call passes on what it drew."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import WrongState, new_uuid, run_id, set_attributes, sim, step, workflow

LEAVES = st.sampled_from(["draw", "draw", "plain", "child", "write", "sleep", "give up"])
SHAPES = st.sampled_from(["together", "together", "in turn", "under a timeout"])
PLANS = st.recursive(
    LEAVES, lambda parts: st.tuples(SHAPES, st.lists(parts, min_size=2, max_size=4)).map(list)
)
CUTS = st.lists(st.tuples(st.sampled_from(["rewind", "fork"]), st.integers(0, 9)), min_size=2, max_size=4)


@step
async def echo(place: str, uuid: str = "", id: str = "") -> None:
    pass


@workflow
async def child(place: str, uuid: str, id: str) -> None:
    pass


async def perform(plan, place):
    match plan:
        case "draw" | "child":
            await (echo if plan == "draw" else child)(place, str(new_uuid()), run_id())
        case "plain":
            await echo(place)
        case "write":
            set_attributes({"place": place})
        case "sleep":
            await asyncio.sleep(1)
        case "give up":
            task = asyncio.ensure_future(echo(place))
            await asyncio.sleep(0)
            task.cancel()
        case ["together", parts]:
            await asyncio.gather(*(perform(part, f"{place}.{n}") for n, part in enumerate(parts)))
        case ["in turn", parts]:
            for n, part in enumerate(parts):
                await perform(part, f"{place}.{n}")
        case ["under a timeout", parts]:
            async with asyncio.timeout(86400):
                await perform(["in turn", parts], place)


@workflow
async def planned(plan: list) -> None:
    await perform(plan, "0")


async def calls_of(run):
    await run.result()
    return await run.steps()


@settings(max_examples=60)
@given(st.lists(PLANS, min_size=2, max_size=3), CUTS, st.integers(0, 1000))
def test_earlier_calls_keep_their_draws_and_later_ones_get_new_ones(parts, cuts, seed):
    async def scenario(world):
        run = await world.start(planned, ["together", [*parts, "draw"]])
        calls, seen = await calls_of(run), set()
        for verb, place in cuts:
            seen |= {call.arguments.get("uuid") for call in calls}
            place %= len(calls)
            try:
                made = await getattr(run, verb)(calls[place].id)
            except WrongState:  # a fork beside an open call
                continue
            run, kept = made if verb == "fork" else run, calls[:place]
            calls = await calls_of(run)
            assert [call.arguments for call in calls[:place]] == [call.arguments for call in kept]
            drawn = [call.arguments for call in calls[place:] if call.arguments.get("uuid")]
            assert all(each["uuid"] not in seen and each["id"] == run.id for each in drawn)

    sim.run(scenario, [planned, child], seed=seed)
