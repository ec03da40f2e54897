"""What follows a task's error: `Catch`, a failed run, and `retry()`."""

import asyncio

import pytest

from perdure import (
    PARENT,
    After,
    Auto,
    Cancelled,
    Catch,
    CorruptedLog,
    Invalid,
    Machine,
    On,
    Plugin,
    Retry,
    RunError,
    Runtime,
    State,
    Subflow,
    Update,
    WrongState,
    current,
    step,
)
from perdure.storage.memory import MemoryStore
from tests.runtime.machines.props import DONE, Faulty, Held, count, data, entered, mark, where
from tests.waiting import eventually, reaches


async def test_with_no_catch_the_run_fails_and_names_its_task(site):
    run = await site.start(Machine("m", [State("a", On("go", to="done", tasks=[Faulty().task])), DONE]))
    info = await run.send("go")
    assert (info.status, info.state, info.error) == ("failed", "a", "ValueError: it is broken")
    with pytest.raises(RunError) as failure:
        await run.result()
    assert (failure.value.step, type(failure.value.__cause__)) == ("faulty", ValueError)


async def test_a_catch_waits_for_the_retries_and_the_machine_is_busy_meanwhile(local):
    @step(retry=Retry(attempts=3, delay=10, factor=1, jitter=0))
    async def failing():
        raise KeyError(current().attempt)

    run = await local.start(Machine("m", [State("a", on_entry=[failing]), DONE], catch=Catch(to="done")))
    await local.advance(19)
    assert await where(run) == ("busy", "a")
    await local.advance(1)
    assert await where(run) == ("completed", "done")


@pytest.mark.parametrize(("error", "state"), [(KeyError, "near"), (IndexError, "near"), (OSError, "far")])
async def test_a_catch_is_searched_on_the_state_and_then_the_machine(local, error, state):
    trace = []
    tasks = [Faulty(error).task, mark("next", trace)]
    first = State(
        "a", On("go", tasks=tasks), on_exit=[mark("exit", trace)], catch=Catch(LookupError, to="near")
    )
    run = await local.start(Machine("m", [first, State("near"), State("far")], catch=Catch(to="far")))
    assert ((await run.send("go")).state, trace) == (state, ["exit"])


async def test_ignoring_goes_on_with_the_next_task(local):
    tasks = [Faulty().task, (Faulty().task, count), count]
    run = await local.start(Machine("m", [State("a", on_entry=tasks)], catch=Catch(ignore=True)))
    assert (await where(run), await data(run)) == (("waiting", "a"), {"count": 2})


async def test_a_catch_cancels_the_tasks_beside_the_failed_one(local):
    held = Held()
    state = State("a", on_entry=[(held.task, Faulty().task)], catch=Catch(to="b"))
    run = await local.start(Machine("m", [state, State("b")]))
    assert (await where(run), held.cancelled) == (("waiting", "b"), True)


async def test_a_state_whose_exit_failed_is_not_left_twice(local):
    faulty = Faulty()
    state = State("a", On("go"), on_exit=[faulty.task], catch=Catch(to="b"))
    run = await local.start(Machine("m", [state, State("b")]))
    assert ((await run.send("go")).state, faulty.starts) == ("b", 1)


async def test_an_error_in_an_update_s_task_is_caught_too(site):
    machine = Machine("m", [State("a"), State("b")], on_update=[Faulty().task, count], catch=Catch(to="b"))
    run = await site.start(machine)
    await run.update({"x": 1})
    assert (await where(run), await data(run)) == (("waiting", "b"), {"x": 1})


@pytest.mark.parametrize(
    "state",
    [
        State("a", on_entry=[Update(PARENT, {})], catch=Catch(to="a")),
        State("a", subflow=Subflow(Machine("child", [DONE]), input=lambda data: data["missing"])),
    ],
    ids=["task", "subflow"],
)
async def test_a_loop_of_catches_that_runs_no_step_fails_the_run(local, state):
    run = await local.start(Machine("m", [state], catch=Catch(to="a")))
    with pytest.raises(RunError, match="1,000 autos or catches"):
        await run.result()


@pytest.mark.parametrize(
    ("output", "cause"),
    [(5, "must be a JSON object"), ({"count": "many"}, r"\$\[\.\.\.\]"), ({"a": (1,)}, "tuple")],
)
async def test_a_wrong_output_fails_its_task_for_good_and_stores_nothing(local, output, cause):
    attempts = []

    @step
    async def wrong():
        attempts.append(current().attempt)
        return output

    run = await local.start(Machine("m", [State("a", on_entry=[wrong])], schema=dict[str, int]), {"count": 1})
    with pytest.raises(RunError, match=cause) as failure:
        await run.result()
    assert (failure.value.step, type(failure.value.__cause__), attempts) == ("wrong", Invalid, [1])
    assert len(await run.history()) == 1


async def test_retry_goes_on_with_the_same_transition_and_repeats_no_finished_task(site):
    faulty, held, trace = Faulty(mended=True), Held(held=True), []
    tasks = [count, (mark("quick", trace), held.task, faulty.task), count]
    run = await site.start(Machine("m", [State("a", On("go", to="done", tasks=tasks)), DONE]))
    for _ in range(2):
        await (run.retry() if faulty.starts else run.send("go"))
        await reaches(run, "failed")
    faulty.broken = False
    held.release()
    await run.retry()
    assert await run.result() == {"count": 2, "mended": True, "held": True}
    assert (trace, faulty.starts, await entered(run)) == (["quick"], 3, ["a", "done"])


async def test_retry_applies_the_updates_that_had_been_accepted(site):
    faulty, held = Faulty(), Held()
    run = await site.start(Machine("m", [State("a")], on_update=[held.task, faulty.task, count]))
    for number in range(3):
        await run.update({"last": number}, wait=False)
    held.release()
    await reaches(run, "failed")
    with pytest.raises(WrongState, match="is failed"):
        await run.update({})
    faulty.broken = False
    await run.retry()
    await site.settle()
    assert (await where(run), await data(run)) == (("waiting", "a"), {"last": 2, "count": 3})


async def test_retry_after_a_timeout_resumes_the_chain_and_its_timers(local):
    held = Held()
    states = [State("a", After(30, to="done"), on_entry=[count, held.task]), DONE]
    run = await local.start(Machine("m", states, timeout=60))
    await local.advance(60, patience=0)
    assert await where(run) == ("failed", "a")
    held.release()
    await run.retry()
    await local.advance(30)
    assert await run.result(timeout=0) == {"count": 1}


async def test_retry_drops_what_is_left_of_a_failed_on_timeout(local):
    held = Held()
    states = [State("a", On("go", to="done")), DONE]
    run = await local.start(Machine("m", states, timeout=60, on_timeout=[(held.task, Faulty().task)]))
    await local.advance(60, patience=0)
    assert await where(run) == ("failed", "a")
    await run.retry()
    assert ((await run.send("go")).status, held.starts) == ("completed", 1)


async def test_retry_finishes_a_cancel_whose_clean_up_failed(local):
    faulty, child = Faulty(cleaned=True), Machine("child", [State("idle")])
    run = await local.start(
        Machine("m", [State("a", subflow=Subflow(child))], on_cancel=[count, faulty.task])
    )
    await run.cancel("enough")
    await local.settle()
    assert await where(run) == ("failed", "a")
    faulty.broken = False
    await run.retry()
    with pytest.raises(Cancelled, match="enough"):
        await run.result()
    await local.settle()
    assert await data(run) == {"count": 1, "cleaned": True}
    assert [(await each.info()).status for each in await local.children(run)] == ["cancelled"]


async def test_after_a_restart_the_same_transition_goes_on(durable_url):
    held, trace = Held(), []
    tasks = [mark("first", trace), held.task, count]
    machine = Machine("m", [State("a", On("go", to="b", tasks=tasks)), State("b", Auto(to="done")), DONE])
    async with Runtime([machine], store=durable_url, shutdown_grace=0) as rt:
        run = await rt.start(machine)
        await run.send("go", wait=False, queue=True)
        await eventually(lambda: held.starts)
    held.release()
    async with Runtime([machine], store=durable_url) as rt:
        assert await rt.get(run.id).result() == {"count": 1}
    assert (trace, held.starts) == (["first"], 2)


async def test_a_definition_that_lost_the_run_s_state_fails_it_until_the_old_one_is_back():
    store, old = MemoryStore(), Machine("m", [State("a", On("go", to="done")), DONE])
    async with Runtime([old], store=store) as rt:
        id = (await rt.start(old, {"x": 1})).id
        await reaches(rt.get(id), "waiting")
    async with Runtime([Machine("m", [State("renamed")])], store=store) as rt:
        with pytest.raises(WrongState):
            await rt.get(id).send("go")
        (failure,) = await asyncio.gather(rt.get(id).result(), return_exceptions=True)
        assert isinstance(failure.__cause__, CorruptedLog) and "state 'a'" in str(failure)
    async with Runtime([old], store=store) as rt:
        await rt.get(id).retry()
        assert await rt.get(id).result() == {"x": 1}


@pytest.mark.parametrize("final", [True, False])
async def test_the_machine_s_catch_does_not_enter_its_state_again_when_that_entry_fails(local, final):
    work, alarm = Faulty(name="work"), Faulty(name="alarm")
    states = [State("a", on_entry=[work.task]), State("broken", on_entry=[alarm.task], final=final)]

    async def mend_in_a_loop(context, proceed):
        alarm.broken = alarm.starts < 3
        return await proceed()

    plugins = [Plugin("bound", around_step=mend_in_a_loop)]
    run = await local.start(Machine("m", states, catch=Catch(to="broken")), plugins=plugins)
    assert (await where(run), work.starts, alarm.starts) == (("failed", "broken"), 1, 1)
    await run.retry()
    await local.settle()
    assert (await where(run), work.starts, alarm.starts) == (("failed", "broken"), 1, 2)
