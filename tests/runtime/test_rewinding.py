"""`steps`, `rewind` and `fork`, and a retry after the body has been mended."""

import asyncio
import contextlib
import itertools

import pytest

from perdure import (
    Duplicate,
    Hook,
    HookConflict,
    Limit,
    Machine,
    NotFound,
    On,
    Permanent,
    RunError,
    Runtime,
    State,
    WrongState,
    current,
    new_uuid,
    receive,
    resource,
    rng,
    run_id,
    spawn,
    step,
    update_data,
    workflow,
)
from perdure.storage import MemoryStore
from tests.stage import waits_on
from tests.waiting import eventually


class World:
    def __init__(self):
        self.calls, self.keys, self.answers, self.broken = [], [], {}, set()
        self._store = MemoryStore()

    def runtime(self, *bodies, store=None):
        """Each body is deployed as the workflow "w", or else keeps its own name."""
        definitions = [each if hasattr(each, "options") else workflow(name="w")(each) for each in bodies]
        return Runtime(definitions, store=store or self._store.sibling(), resources=[self], shutdown_grace=0)

    def keys_of(self, name):
        return [key for call, key in zip(self.calls, self.keys, strict=True) if call == name]


@step
async def do(name: str, argument: object = None) -> object:
    world = resource(World)
    world.calls.append(name)
    world.keys.append(current().idempotency_key)
    if name == "hang":
        await asyncio.Event().wait()
    if name in world.broken or argument == "wrong":
        raise Permanent(f"{name} is broken")
    return world.answers.get(name, argument)


debit = do.options(name="debit", concurrency=Limit(5))


@pytest.fixture
def world():
    return World()


async def failure(run):
    with pytest.raises(RunError) as caught:
        await run.result(timeout=30)
    return str(caught.value)


async def order():
    await do("reserve")
    route = await do("route")
    receipt = await debit("debit", 250)
    return [route, receipt, await do(f"ship {route}")]


async def test_steps_shows_each_call_with_its_values(world):
    world.broken.add("ship None")
    async with world.runtime(order) as rt:
        await failure(run := await rt.start("w"))
        steps = await run.steps()
        assert [(each.id, each.name, each.status, each.attempts) for each in steps] == [
            ("step-1", "do", "completed", 1),
            ("step-2", "do", "completed", 1),
            ("step-3", "debit", "completed", 1),
            ("step-4", "do", "failed", 1),
        ]
        assert (steps[2].arguments, steps[2].result) == ({"name": "debit", "argument": 250}, 250)
        assert steps[3].error == "Permanent: ship None is broken" and "raise Permanent" in steps[3].traceback
        assert steps[0].started_at <= steps[0].finished_at <= steps[1].started_at
        assert await run.steps(status="FAILED") == steps[3:]
        assert await run.steps(name="do", after="step-1", limit=1) == [steps[1]]


async def test_a_rewound_run_takes_the_other_branch_and_debits_once(world, store_url):
    async with world.runtime(order, store=store_url) as rt:
        world.answers["route"] = "air"
        await (run := await rt.start("w")).result(timeout=30)
        before, world.answers["route"] = await run.events(), "sea"
        preview = await run.rewind("step-2", keep=[debit], dry_run=True)
        assert [each.id for each in preview] == [
            "step-2",
            "step-3",
            "step-4",
        ] and await run.events() == before
        assert await run.rewind("step-2", keep=[debit]) == preview
        assert await run.result(timeout=30) == ["sea", 250, None]
        assert world.calls == ["reserve", "route", "debit", "ship air", "route", "ship sea"]
        assert len(set(world.keys)) == 6 and (await run.events())[: len(before)] == before
        shown = [(each.id, each.attempts) for each in await run.steps()]
        assert shown == [("step-1", 1), ("step-5", 1), ("step-6", 0), ("step-7", 1)]

        await run.rewind("step-5", keep="debit")
        await run.result(timeout=30)
        assert world.calls.count("debit") == 1
        await run.rewind("step-1")
        await run.result(timeout=30)
        assert len(set(world.keys_of("debit"))) == 2


async def test_a_kept_step_with_other_arguments_fails_the_run_until_they_are_mended(world):
    async def body():
        return await debit("debit", await do("price", 1))

    async with world.runtime(body) as rt:
        await (run := await rt.start("w")).result(timeout=30)
        world.answers["price"] = 2
        await run.rewind("step-1", keep=["debit"])
        assert "a rewind has kept" in await failure(run)
        await run.retry(force=True)
        assert "a rewind has kept" in await failure(run)
        del world.answers["price"]
        await run.rewind((await run.steps())[0].id, keep=["debit"])
        assert await run.result(timeout=30) == 1 and world.calls.count("debit") == 1


async def test_a_kept_call_without_a_result_runs_again_under_its_old_key(world):
    world.broken.add("debit")
    async with world.runtime(order) as rt:
        await failure(run := await rt.start("w"))
        world.broken.clear()
        await (await run.fork("step-2", keep=["debit"])).result(timeout=30)
        await run.rewind("step-2", keep=["debit"])
        await run.result(timeout=30)
    assert len(world.keys_of("debit")) == 3 and len(set(world.keys_of("debit"))) == 1


@workflow
async def child() -> str:
    return run_id()


async def draws():
    early = await do("early", [str(new_uuid()), run_id()])
    update_data({"early": True})
    async with asyncio.timeout(60):
        chosen = await do("chosen", str(new_uuid()))
    async with Hook() as hook:
        late = [chosen, str(new_uuid()), hook.token, await child(), await spawn(child)]
    return {"early": early, "late": late, "chance": rng().random(), "id": run_id(), "go": await receive("go")}


@pytest.mark.parametrize("verb", ["rewind", "fork"])
async def test_what_follows_is_new_but_for_the_seed_and_the_signals(world, verb):
    async with world.runtime(draws, child) as rt:
        run = await rt.start("w")
        await run.signal("go", 7)
        first, events = await run.result(timeout=30), await run.events()
        if verb == "rewind":
            assert [each.spawned for each in await run.rewind("step-4")] == [False, False, True]
        again = run if verb == "rewind" else await run.fork("step-4", id="copy")
        second = await again.result(timeout=30)
        assert not set(first["late"]) & set(second["late"]) and len(set(world.keys)) == 3
        assert second == first | {"late": second["late"], "id": again.id}
        assert (await again.data()).data == {"early": True}
        if verb == "fork":
            assert await run.events() == events and (await again.info()).forked_from == run.id
            assert (await (await again.fork("step-1")).result(timeout=30))["early"] != first["early"]
            with pytest.raises(Duplicate, match="another id"):
                await run.fork("step-4", id="copy")


@pytest.mark.parametrize("verb", ["rewind", "fork"])
async def test_calls_that_were_given_up_at_once_do_not_change_what_a_kept_call_drew(world, verb):
    async def pay():
        return await do("kept", [str(new_uuid()), run_id()])

    async def body():
        given_up = [asyncio.ensure_future(do("given up", number)) for number in range(3)]
        paying = asyncio.ensure_future(pay())
        await asyncio.sleep(0)
        for task in given_up:
            task.cancel()
        kept = await paying
        update_data({"paid": True})
        return [kept, await do("chosen", [str(new_uuid()), run_id()])]

    async with world.runtime(body) as rt:
        run = await rt.start("w")
        kept, chosen = await run.result(timeout=30)
        if verb == "rewind":
            await run.rewind("step-3")
        again = run if verb == "rewind" else await run.fork("step-3")
        kept_again, (uuid, id) = await again.result(timeout=30)
    assert kept_again == kept and len(world.keys_of("kept")) == 1
    assert uuid != chosen[0] and id == again.id


async def test_a_rewind_to_a_mended_call_keeps_what_its_sibling_drew(world):
    async def sibling():
        return [await do("first"), await do("second", str(new_uuid()))]

    async def fails():
        await receive("go")
        raise Permanent("no")

    async def before():
        await asyncio.gather(do("hang"), sibling(), fails())

    async def mended():
        return await asyncio.gather(do("new"), sibling())

    async with world.runtime(before) as rt:
        run = await rt.start("w")
        await eventually(lambda: world.keys_of("second"))
        await run.signal("go")
        await failure(run)
    async with world.runtime(mended) as rt:
        await (run := rt.get(run.id)).retry(force=True)
        first = await run.result(timeout=30)
        await run.rewind((await run.steps())[-1].id)
        assert await run.result(timeout=30) == first and len(world.keys_of("new")) == 2


async def do_with_a_draw(name):
    return await do(name, [str(new_uuid()), run_id()])


@pytest.mark.parametrize("verb", ["rewind", "fork"])
@pytest.mark.parametrize("drawing", ["abc", "c"])
async def test_a_second_cut_of_one_fan_out_draws_afresh_too(world, verb, drawing):
    async def plain(name):
        return await do(name)

    async def body():
        return await asyncio.gather(*((do_with_a_draw if name in drawing else plain)(name) for name in "abc"))

    async with world.runtime(body) as rt:
        run = await rt.start("w")
        results = [await run.result(timeout=30)]
        for place in (1, 2, 2):
            made = await getattr(run, verb)((await run.steps())[place].id)
            run = made if verb == "fork" else run
            results.append(await run.result(timeout=30))
            assert results[-1][:place] == results[-2][:place] and results[-1][2][1] == run.id
    assert len({result[2][0] for result in results}) == 4


@pytest.mark.parametrize("before, after", [(2, 0), (0, 2)])
async def test_new_code_may_read_the_id_of_a_fork_more_or_less_often(world, before, after):
    def reading(times):
        async def body():
            for _ in range(times):
                run_id()
            results = await asyncio.gather(do_with_a_draw("kept"), do_with_a_draw("chosen"))
            await receive("go")
            return [id for _, id in results]

        return body

    async with world.runtime(reading(before)) as rt:
        run = await rt.start("w")
        await run.signal("go")
        await run.result(timeout=30)
        fork = await run.fork("step-2")
        await fork.result(timeout=30)
    async with world.runtime(reading(after)) as rt:
        again = await rt.get(fork.id).fork((await rt.get(fork.id).steps())[-1].id)
        assert await again.result(timeout=30) == [run.id, again.id]


async def test_forks_onto_code_that_draws_less_get_their_own_uuids(world):
    async def before():
        new_uuid()
        return [await do("kept"), await do("chosen")]

    async def after():
        return [await do("kept"), await do_with_a_draw("chosen")]

    async with world.runtime(before) as rt:
        run = await rt.start("w")
        await run.result(timeout=30)
    async with world.runtime(after) as rt:
        forks = [await rt.get(run.id).fork("step-2") for _ in range(2)]
        assert len({(await fork.result(timeout=30))[1][0] for fork in forks}) == 2


@pytest.mark.parametrize("kept", [1, 3])
async def test_the_calls_before_a_bodys_first_draw_count_towards_a_boundary(world, kept):
    async def before():
        return [[await do("kept", "original") for _ in range(kept)], await do_with_a_draw("chosen")]

    async def after():
        return [[await do("kept", run_id()) for _ in range(kept)], await do_with_a_draw("chosen")]

    async with world.runtime(before) as rt:
        await (await rt.start(workflow(name="w")(before).options(id="original"))).result(timeout=30)
    async with world.runtime(after) as rt:
        fork = await rt.get("original").fork(f"step-{kept + 1}")
        ids, (_, id) = await fork.result(timeout=30)
    assert (ids, id) == (["original"] * kept, fork.id)


@pytest.mark.parametrize("at", ["added", "chosen"])
async def test_a_fork_keeps_what_was_drawn_behind_a_call_that_new_code_has_added(world, at):
    async def sibling():
        return [await do("first"), await do_with_a_draw("second")]

    async def before():
        await sibling()
        raise Permanent("no")

    async def mended():
        _, kept = await asyncio.gather(asyncio.ensure_future(do("added")), sibling())
        return [kept, await do_with_a_draw("chosen")]

    async with world.runtime(before) as rt:
        await failure(run := await rt.start("w"))
    async with world.runtime(mended) as rt:
        await (run := rt.get(run.id)).retry(force=True)
        kept, chosen = await run.result(timeout=30)
        fork = await run.fork(next(each.id for each in await run.steps() if each.arguments["name"] == at))
        kept_again, (uuid, id) = await fork.result(timeout=30)
    assert kept_again == kept and uuid != chosen[0] and id == fork.id


@pytest.mark.parametrize("place", [0, 1])
async def test_calls_that_a_mend_has_dropped_do_not_move_the_boundary(world, place):
    async def before():
        await asyncio.gather(*[do(name, str(new_uuid())) for name in ("broken", "hang")])

    async def mended():
        return await asyncio.gather(do_with_a_draw("a"), do_with_a_draw("b"))

    world.broken.add("broken")
    async with world.runtime(before) as rt:
        await failure(run := await rt.start("w"))
    async with world.runtime(mended) as rt:
        await (run := rt.get(run.id)).retry(force=True)
        first = await run.result(timeout=30)
        await run.rewind((await run.steps(status="completed"))[place].id)
        again = await run.result(timeout=30)
    assert again[:place] == first[:place] and again[place] != first[place]


async def test_two_rewinds_beside_a_hook_conflict_keep_what_an_earlier_call_drew(world):
    async def conflicts():
        with contextlib.suppress(HookConflict):
            async with Hook(token="taken"):
                pass

    async def drawing(name):
        return await do(name, str(new_uuid()))

    async def body():
        async with Hook(token="taken"):
            return (await asyncio.gather(conflicts(), *map(drawing, "abc")))[1:]

    async with world.runtime(body) as rt:
        run = await rt.start("w")
        first = await run.result(timeout=30)
        for place in (2, 1):
            await run.rewind((await run.steps())[place].id)
            again = await run.result(timeout=30)
            assert again[:place] == first[:place] and not set(again[place:]) & set(first)


async def test_an_unfinished_run_is_rewound_under_its_owner_and_gives_up_its_token(world, store_url):
    async def body():
        name = await do("name", "first")
        async with Hook(token=name) as hook:
            return [name, await hook.receive()]

    async with world.runtime(body, store=store_url) as rt:
        await waits_on(run := await rt.start("w"), "hook first")
        result, world.answers["name"] = asyncio.create_task(run.result(timeout=30)), "second"
        await run.rewind("step-1")
        await waits_on(run, "hook second")
        with pytest.raises(NotFound):
            await rt.deliver("first", 1)
        await rt.deliver("second", 2)
        assert await result == ["second", 2]


async def test_a_fork_may_take_another_version(world):
    async def newer():
        return [await do("reserve"), "newer"]

    async with world.runtime(order, workflow(name="w", version=2)(newer)) as rt:
        await (run := await rt.start(workflow(name="w")(order))).result(timeout=30)
        assert await (await run.fork("step-2", version=2)).result(timeout=30) == [None, "newer"]


async def test_what_would_be_unsafe_or_is_unknown_is_refused_and_changes_nothing(world):
    @workflow
    async def inner() -> None:
        await do("inner")

    async def body():
        await inner.options(id="inner")()
        async with Hook(token="t"):
            await do("in the hook")
        await do("hang")

    machine = Machine("m", states=[State("a", On("go"))])
    async with world.runtime(body, inner, machine) as rt:
        run, still = await rt.start("w"), await rt.start(machine)
        await eventually(lambda: "hang" in world.calls)
        for call in (run.rewind, run.fork):
            with pytest.raises(WrongState, match=r"while step-4 \(do\) is running"):
                await call("step-3")
        await run.cancel(force=True)
        before = await run.events()
        for call, error, text in [
            (lambda: run.fork("step-3"), WrongState, "hook-2 would be open in both"),
            (lambda: run.rewind("do"), NotFound, "the calls of 'do' are step-3, step-4"),
            (lambda: run.rewind("step-3", keep=["debti"]), NotFound, "no step 'debti' to keep"),
            (lambda: rt.get("inner").rewind("step-1"), WrongState, "has taken the result"),
            (lambda: still.rewind("step-1"), WrongState, "is a machine"),
        ]:
            with pytest.raises(error, match=text):
                await call()
        assert await run.events() == before


# Each body's first branch fails while the second goes on, so the log has later calls than the failed one.


def deploy(first_branch):
    async def second_branch():
        return [await do("one", 1), await do("two", 2)]

    async def body():
        other = asyncio.create_task(second_branch())
        try:
            mine = await first_branch()
        finally:
            theirs = await other
        return [mine, theirs, await do("last")]

    return body


@step
async def charge(argument: str) -> str:
    world = resource(World)
    await eventually(lambda: "two" in world.calls)
    await asyncio.sleep(0.01)
    return await do("charge", argument)


async def faulty():
    return await charge("wrong" if "argument" in FAULT else "right")


async def changed():
    return await charge("mended")


async def preceded():
    await do("check")
    return await charge("right")


async def doubled():
    return (await asyncio.gather(do("check"), charge("right"), do("check again")))[1]


async def removed():
    return "right"


FAULT = set()


@pytest.mark.parametrize("mended", [faulty, preceded, doubled, removed])
async def test_a_retried_call_keeps_its_key_wherever_it_now_stands(world, mended):
    world.broken.add("charge")
    async with world.runtime(deploy(faulty)) as rt:
        await failure(run := await rt.start("w"))
    world.broken = {"last"}
    for _ in range(2):  # the second retry replays all that the first has written
        async with world.runtime(deploy(mended)) as rt:
            await (run := rt.get(run.id)).retry()
            with contextlib.suppress(RunError):
                await run.result(timeout=30)
            world.broken.clear()
    async with world.runtime() as rt:
        assert await rt.get(run.id).result(timeout=30) == ["right", [1, 2], None]
    assert [world.calls.count(name) for name in ("one", "two", "last")] == [1, 1, 2]
    assert len(world.keys_of("charge")) == (1 if mended is removed else 2)
    assert len(set(world.keys_of("charge"))) == 1


@pytest.mark.parametrize("checks_first", [False, True])
async def test_a_begun_call_that_comes_back_changed_needs_force(world, monkeypatch, checks_first):
    async def mended():
        if checks_first:
            await do("check")
        return await changed()

    monkeypatch.setitem(globals(), "FAULT", {"argument"})
    async with world.runtime(deploy(faulty)) as rt:
        await failure(run := await rt.start("w"))
    async with world.runtime(deploy(mended)) as rt:
        for _ in range(2):
            await (run := rt.get(run.id)).retry()
            text = await failure(run)
            assert '"mended"' in text and '"wrong"' in text and "force=True" in text
            assert world.calls.count("charge") == 1
        await run.retry(force=True)
        assert await run.result(timeout=30) == ["mended", [1, 2], None]
    assert len(set(world.keys_of("charge"))) == 2
    assert [world.calls.count(name) for name in ("one", "two", "check")] == [1, 1, checks_first]


async def test_a_step_that_reacted_to_the_failure_keeps_its_key_when_it_does_again(world):
    async def body():
        try:
            await do("ship")
        except Permanent:
            await do("refund")
            raise

    world.broken.add("ship")
    async with world.runtime(body) as rt:
        await failure(run := await rt.start("w"))
        for _ in itertools.repeat(None, 2):
            await run.retry(force=True)
            await failure(run)
    assert len(world.keys_of("refund")) == 3 and len(set(world.keys)) == 2
