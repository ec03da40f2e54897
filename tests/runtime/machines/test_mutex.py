"""Busy is the mutex: sends, updates and stops, while waiting and while busy."""

import asyncio
from collections import Counter

import pytest

from perdure import (
    Auto,
    Busy,
    Cancelled,
    Discard,
    Discarded,
    Machine,
    On,
    RunError,
    Runtime,
    RunTimeout,
    State,
    Subflow,
    WrongState,
    step,
)
from perdure.machines import admission
from tests.runtime.machines.props import (
    DONE,
    Faulty,
    Held,
    count,
    data,
    entered,
    logged,
    mark,
    stored,
    where,
)
from tests.waiting import eventually, reaches


async def held_in_flight(site, *more, **options):
    """A machine that is busy on its way from "a" to "b"."""
    held = Held(held=True)
    states = [State("a", On("go", to="b", tasks=[held.task])), State("b", *more), *[DONE] * bool(more)]
    run = await site.start(Machine("m", states, **options), {})
    await run.send("go", wait=False)
    await site.pause()
    assert await where(run) == ("busy", "a")
    return run, held


@pytest.mark.parametrize("tasks", [[], [count]], ids=["no task", "a task"])
async def test_of_a_hundred_sends_at_one_instant_one_is_taken(site, tasks):
    run = await site.start(Machine("m", [State("a", On("go", tasks=tasks))]))
    outcomes = await asyncio.gather(*(run.send("go") for _ in range(100)), return_exceptions=True)
    assert Counter(type(each).__name__ for each in outcomes) == {"RunInfo": 1, "Busy": 99}
    assert await entered(run) == ["a", "a"]


async def test_of_a_hundred_sends_from_two_runtimes_one_is_taken(durable_url):
    held = Held()
    machine = Machine("m", [State("a", On("go", to="done", tasks=[held.task])), DONE])
    async with Runtime([machine], store=durable_url) as worker, Runtime(store=durable_url) as client:
        run = await worker.start(machine)
        await reaches(run, "waiting")
        sends = [each.get(run.id).send("go", wait=False) for each in (client, worker) * 50]
        outcomes = await asyncio.gather(*sends, return_exceptions=True)
        assert Counter(type(each).__name__ for each in outcomes) == {"RunInfo": 1, "Busy": 99}
        held.release()
        await run.result()
        assert held.starts == 1


async def test_busy_comes_before_validation_and_stores_nothing(site):
    run, held = await held_in_flight(site)
    before = await stored(run)
    for name, payload in (("go", None), ("nonesuch", None), ("go", {"not": "taken"})):
        with pytest.raises(Busy, match="queue=True"):
            await run.send(name, payload)
    assert await stored(run) == before
    held.release()


async def test_the_table_is_what_decides(local, monkeypatch):
    monkeypatch.setitem(admission.ADMISSION, admission.Request.NORMAL, (admission.QUEUE,) * 5)
    monkeypatch.setitem(admission.ADMISSION, admission.Request.UNCONDITIONAL, (admission.BUSY,) * 5)
    run, held = await held_in_flight(local, On("end", to="done"))
    with pytest.raises(Busy):
        await run.update({})
    await run.send("end", wait=False)
    held.release()
    assert await run.result() == {"held": True}


async def test_queued_sends_wait_their_turn_and_are_judged_then(site):
    run, held = await held_in_flight(site, On("again", tasks=[count]), On("end", to="done"))
    sends = [run.send(name, queue=True) for name in ("again", "go", "again", "end", "again")]
    outcomes = asyncio.gather(*sends, return_exceptions=True)
    await eventually(lambda: _accepted(run, 6))
    held.release()
    kinds = [type(each).__name__ for each in await outcomes]
    assert kinds == ["RunInfo", "WrongState", "RunInfo", "RunInfo", "WrongState"]
    assert await run.result() == {"held": True, "count": 2}


async def _accepted(run, number):
    return len(await logged(run, "transition_accepted")) == number


async def test_a_queued_send_that_nobody_waits_for_is_refused_in_the_log(site):
    run, held = await held_in_flight(site)
    await run.send("go", queue=True, wait=False)
    held.release()
    await site.settle()
    (refusal,) = await logged(run, "message_refused")
    assert "state 'b' does not allow transition 'go'" in refusal["reason"]


async def test_a_queued_send_comes_after_earlier_updates(site):
    held = Held(ready=True)
    states = [State("a", On("go", to="done", when=lambda data: data.get("ready"))), DONE]
    run = await site.start(Machine("m", states, on_update=[held.task]))
    await run.update({}, wait=False)
    await run.send("go", queue=True, wait=False)
    held.release()
    assert await run.result() == {"ready": True}


async def test_an_update_is_taken_beside_the_chain_and_leaves_it_busy(site):
    run, held = await held_in_flight(site, on_update=[count])
    await run.update({"x": 1})
    assert (await where(run), await data(run)) == (("busy", "a"), {"x": 1, "count": 1})
    held.release()


async def test_an_update_with_running_tasks_does_not_make_it_busy(site):
    held, trace = Held(), []
    state = State("a", On("go", to="b"), on_entry=[mark("entry", trace)])
    run = await site.start(Machine("m", [state, State("b")], on_update=[held.task]))
    await run.update({"x": 1}, wait=False)
    await site.pause()
    assert (held.starts, await where(run), trace) == (1, ("waiting", "a"), ["entry"])
    assert (await run.send("go")).state == "b"
    held.release()


async def test_concurrent_increments_all_count(site):
    run = await site.start(Machine("m", [State("a")], on_update=[count]))
    await asyncio.gather(*(run.update({"last": number}) for number in range(200)))
    assert await data(run) == {"last": 199, "count": 200}


async def test_more_updates_than_a_snapshot_queues_all_count(local, monkeypatch):
    monkeypatch.setattr("perdure.machines.interpreter.MAX_QUEUED", 5)
    run = await local.start(Machine("m", [State("a")], on_update=[count]))
    await asyncio.gather(*(run.update({}) for _ in range(50)))
    assert await data(run) == {"count": 50}


async def test_several_updates_that_open_a_gate_advance_it_once(site):
    gate = Auto(to="b", when=lambda data: data.get("count", 0) >= 3, tasks=[mark("pass", trace := [])])
    run = await site.start(Machine("m", [State("a", gate), State("b")], on_update=[count]))
    await asyncio.gather(*(run.update({}) for _ in range(10)))
    await site.settle()
    assert (await entered(run), trace, await data(run)) == (["a", "b"], ["pass"], {"count": 10})


async def test_an_update_returns_with_its_gate_checked(site):
    run = await site.start(Machine("m", [State("a", Auto(to="done", when=lambda data: "go" in data)), DONE]))
    await run.update({"go": 1})
    assert await where(run) == ("completed", "done")


async def test_a_gate_opened_while_busy_is_seen_before_it_rests(site):
    run, held = await held_in_flight(site, Auto(to="done", when=lambda data: "open" in data))
    await run.update({"open": True})
    held.release()
    assert await run.result() == {"open": True, "held": True}


async def test_accepted_updates_are_applied_before_a_final_state(site):
    held = Held()
    machine = Machine("m", [State("a", On("end", to="done")), DONE], on_update=[held.task, count])
    run = await site.start(machine)
    for number in range(3):
        await run.update({f"k{number}": number}, wait=False)
    await run.send("end", wait=False)
    await site.pause()
    assert await where(run) == ("busy", "a")
    held.release()
    assert await run.result() == {"k0": 0, "k1": 1, "k2": 2, "count": 3}
    with pytest.raises(WrongState):
        await run.update({"late": True})


@pytest.mark.parametrize("how", ["cancel", "complete", "timeout"])
async def test_a_bypass_stops_the_chain_and_runs_its_own_tasks(site, how):
    handlers = {f"on_{each}": [mark(each, ran=each)] for each in ("cancel", "complete", "timeout")}
    run, held = await held_in_flight(site, timeout=60, **handlers)
    await (site.advance(60, patience=0) if how == "timeout" else getattr(run, how)())
    await site.settle()
    status = {"cancel": "cancelled", "complete": "completed", "timeout": "failed"}[how]
    assert (await where(run), await data(run), held.cancelled) == ((status, "a"), {"ran": how}, True)
    (outcome,) = await asyncio.gather(run.result(), return_exceptions=True)
    assert isinstance(outcome, {"cancel": Cancelled, "complete": dict, "timeout": RunError}[how])
    assert how != "timeout" or isinstance(outcome.__cause__, RunTimeout)


async def test_a_late_result_changes_nothing(site):
    @step
    async def stubborn():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return {"late": True}

    cleaning = Held()
    states = [State("a", On("go", to="done", tasks=[stubborn])), DONE]
    run = await site.start(Machine("m", states, on_complete=[cleaning.task]), {})
    sending = asyncio.ensure_future(run.send("go"))
    await reaches(run, "busy")
    await run.complete()
    await site.pause()
    with pytest.raises(WrongState, match="being stopped"):
        await run.send("go")
    cleaning.release()
    assert (await run.result(), (await sending).status) == ({}, "completed")


async def test_a_stop_keeps_the_deltas_it_had_accepted_and_refuses_those_who_wait(site):
    held = Held()
    run = await site.start(Machine("m", [State("a")], on_update=[held.task]))
    running = asyncio.ensure_future(run.update({"running": 1}))
    await eventually(lambda: held.starts)
    waiting = asyncio.ensure_future(run.update({"waiting": 1}))
    await run.update({"accepted": 1}, wait=False)
    await run.complete()
    assert await run.result() == {"running": 1, "accepted": 1}
    with pytest.raises(WrongState, match="delta is stored, but its tasks did not finish"):
        await running
    with pytest.raises(WrongState, match="is completed"):
        await waiting


@pytest.mark.parametrize("how", ["cancel", "complete"])
async def test_a_bypass_cancels_an_open_subflow(site, how):
    child = Machine("child", [State("idle")], on_cancel=[mark("clean", cleaned=True)])
    run = await site.start(Machine("m", [State("a", subflow=Subflow(child))]))
    await getattr(run, how)()
    await site.settle()
    (subflow,) = await site.children(run)
    assert ((await subflow.info()).status, await data(subflow)) == ("cancelled", {"cleaned": True})


async def test_a_discard_ends_it_as_a_cancel_does_and_cleans_up_once(local):
    cleaning = Held()
    machine = Machine("m", [State("a", on_entry=[Faulty(Discard).task])], on_cancel=[cleaning.task])
    run = await local.start(machine)
    await run.cancel()
    cleaning.release()
    with pytest.raises(Discarded, match="it is broken"):
        await run.result()
    assert cleaning.starts == 1
