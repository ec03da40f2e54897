"""Subflows, spawned children, and mail between machines."""

import asyncio

import pytest

from perdure import (
    PARENT,
    After,
    Auto,
    Busy,
    Catch,
    Machine,
    NotFound,
    On,
    RunError,
    Runtime,
    Send,
    Spawn,
    State,
    Subflow,
    Update,
    WrongState,
    workflow,
)
from tests.runtime.machines.props import DONE, Faulty, Held, count, data, entered, logged, where
from tests.waiting import eventually

LEAF = Machine("leaf", [State("open", On("sign", to="done", payload=dict), On("note", tasks=[count])), DONE])
MIDDLE = Machine(
    "middle",
    [
        State("ready", On("descend", to="over")),
        State("over", Auto(to="done"), subflow=Subflow(LEAF, output=lambda leaf: {"leaf": leaf})),
        DONE,
    ],
)
TOP = Machine(
    "top",
    [
        State(
            "over",
            Auto(to="after"),
            On("own", to="done"),
            subflow=Subflow(MIDDLE, input=lambda data: {"from": data["name"]}, output=lambda out: out),
        ),
        State("after", On("end", to="done")),
        DONE,
    ],
    shared=[On("remark", to="done", tasks=[count])],
    on_update=[count],
)


async def test_a_send_goes_to_the_deepest_child_and_outputs_are_mapped_upward(site):
    run = await site.start(TOP, {"name": "top"})
    assert await where(run) == ("waiting", "over")
    await run.send("descend")
    await run.send("note")
    info = await run.send("sign", {"by": "x"})
    assert (info.id, info.status, info.state) == (run.id, "waiting", "after")
    assert await data(run) == {"name": "top", "from": "top", "leaf": {"count": 1, "by": "x"}}
    assert (await run.data()).version == "1.0.1"


@pytest.mark.parametrize("options", [{"wait": False}, {"queue": True}, {"queue": True, "wait": False}])
async def test_a_send_finds_the_child_however_it_is_sent(site, options):
    run = await site.start(TOP, {"name": "top"})
    for name, payload in (("descend", None), ("sign", {})):
        await run.send(name, payload, **options)
        await site.settle()
    assert await where(run) == ("waiting", "after")


async def test_a_send_that_was_queued_at_a_busy_parent_is_passed_on(site):
    held = Held()
    run = await site.start(Machine("m", [State("a", on_entry=[held.task], subflow=Subflow(LEAF))]))
    await run.send("note", queue=True, wait=False)
    waiting = asyncio.ensure_future(run.send("note", queue=True))
    await site.pause()
    held.release()
    await waiting
    await site.settle()
    assert [await data(each) for each in await site.children(run)] == [{"count": 2}]


async def test_a_repeated_id_reaches_the_child_once(site):
    run = await site.start(Machine("m", [State("a", subflow=Subflow(LEAF))]))
    for _ in range(2):
        await run.send("note", id="once")
    assert [await data(each) for each in await site.children(run)] == [{"count": 1}]


async def test_refusals_come_up_from_the_child(site):
    run = await site.start(TOP, {"name": "top"})
    with pytest.raises(NotFound, match="'nonesuch'"):
        await run.send("nonesuch")
    with pytest.raises(WrongState, match="'own' while its subflow is open"):
        await run.send("own")


async def test_a_busy_child_makes_the_send_busy_while_its_parent_waits(site):
    held = Held()
    child = Machine("child", [State("a", On("go"), on_entry=[held.task])])
    run = await site.start(Machine("m", [State("a", subflow=Subflow(child))]))
    with pytest.raises(Busy):
        await run.send("go")
    assert await where(run) == ("waiting", "a")
    held.release()


async def test_over_a_subflow_a_shared_transition_runs_its_tasks_only(site):
    run = await site.start(TOP, {"name": "top"})
    assert (await run.send("remark")).state == "over"
    assert ((await data(run))["count"], await entered(run)) == (1, ["over"])
    assert [await where(each) for each in await site.children(run)] == [("waiting", "ready")]


async def test_over_a_subflow_an_update_stores_its_delta_only(site):
    run = await site.start(TOP, {"name": "top"})
    await run.update({"x": 1})
    assert (await data(run), await entered(run)) == ({"name": "top", "x": 1}, ["over"])
    assert [await data(each) for each in await site.children(run)] == [{"from": "top"}]


@workflow
async def double_later(number: int) -> int:
    await asyncio.sleep(10)
    return number * 2


async def test_a_workflow_can_be_a_subflow_and_takes_no_sends(site):
    subflow = Subflow(double_later, input=lambda data: data["n"], output=lambda n: {"n": n})
    run = await site.start(
        Machine("m", [State("a", Auto(to="done"), On("go"), subflow=subflow), DONE]), {"n": 2}
    )
    with pytest.raises(WrongState, match="while its subflow is open"):
        await run.send("go")
    await site.advance(10)
    assert await run.result() == {"n": 4}


async def test_a_failed_subflow_is_an_error_of_the_parent_s_state(local):
    child = Machine("child", [State("a", on_entry=[Faulty(KeyError).task])])
    state = State("a", subflow=Subflow(child), catch=Catch(KeyError, to="done"))
    assert await where(await local.start(Machine("m", [state, DONE]))) == ("completed", "done")


async def test_retry_on_the_parent_retries_the_child(site):
    faulty = Faulty(mended=True)
    child = Machine("child", [State("a", Auto(to="done"), on_entry=[count, faulty.task]), DONE])
    state = State("a", Auto(to="done"), subflow=Subflow(child, output=lambda out: out))
    run = await site.start(Machine("m", [state, DONE]))
    with pytest.raises(RunError, match="it is broken"):
        await run.result()
    faulty.broken = False
    await run.retry()
    assert await run.result() == {"count": 1, "mended": True}
    assert len(await site.children(run)) == 1


async def test_retry_after_a_timeout_brings_the_cancelled_subflow_back(local):
    state = State("a", Auto(to="done"), subflow=Subflow(LEAF, output=lambda out: out))
    run = await local.start(Machine("m", [state, DONE], timeout=60))
    await run.send("note")
    await local.advance(60)
    await run.retry()
    await run.send("sign", {})
    assert await run.result() == {"count": 1}


async def test_a_spawn_starts_one_child_each_time_and_the_parent_goes_on(site):
    spawn = Spawn(LEAF, input=lambda data: {"n": data["count"]}, into=lambda data: f"child{data['count']}")
    run = await site.start(Machine("m", [State("a", On("more", tasks=[count, spawn]))], on_update=[count]))
    await run.send("more")
    await run.update({})
    await run.send("more")
    await run.cancel()
    await site.settle()
    first, second = await site.children(run)
    assert await data(run) == {"count": 3, "child1": first.id, "child3": second.id}
    assert (await data(second), await where(second)) == ({"n": 3}, ("waiting", "open"))


async def test_a_spawn_with_a_key_gets_the_holder(local):
    tasks = [Spawn(LEAF, key="one", into="a"), Spawn(LEAF, key=lambda data: "one", into="b")]
    run = await local.start(Machine("m", [State("a", on_entry=tasks)]))
    (child,) = await local.children(run)
    assert await data(run) == {"a": child.id, "b": child.id}


async def test_mail_queues_at_a_busy_machine_and_its_sender_does_not_wait(local):
    held = Held()
    tasks = [Update(PARENT, lambda data: {"told": data["n"]}), Send(PARENT, "end", {"by": "child"})]
    child = Machine("child", [State("done", on_entry=tasks, final=True)])
    state = State("a", On("end", to="done", payload=dict), on_entry=[Spawn(child, input={"n": 7}), held.task])
    run = await local.start(Machine("m", [state, DONE]))
    assert [(await each.info()).status for each in await local.children(run)] == ["completed"]
    held.release()
    assert await run.result() == {"told": 7, "by": "child"}


async def test_two_busy_machines_that_mail_each_other_do_not_deadlock(local):
    tasks = [count, Send(lambda data: data["peer"], "pong")]
    machine = Machine("m", [State("a", On("ping", tasks=tasks), On("pong", tasks=[count]))])
    left = await local.start(machine.options(id="left"), {"peer": "right"})
    right = await local.start(machine.options(id="right"), {"peer": "left"})
    await asyncio.gather(left.send("ping"), right.send("ping"))
    await local.settle()
    assert [(await data(each))["count"] for each in (left, right)] == [2, 2]


@pytest.mark.parametrize("task", [Send(PARENT, "nonesuch"), Update(PARENT, {"count": "many"})])
async def test_a_refusal_shows_in_both_logs_and_fails_neither(local, task):
    child = Machine("child", [State("a", on_entry=[task])])
    run = await local.start(Machine("m", [State("a", on_entry=[Spawn(child)])], schema=dict[str, int]))
    (sender,) = await local.children(run)
    (refusal,) = await logged(run, "message_refused")
    assert await logged(sender, "message_refused") == [refusal]
    assert [await where(each) for each in (run, sender)] == [("waiting", "a")] * 2


async def test_mail_to_no_run_is_refused_in_the_sender_s_log(local):
    run = await local.start(Machine("m", [State("a", on_entry=[Send(lambda data: "nobody", "go")])]))
    (refusal,) = await logged(run, "message_refused")
    assert "no run 'nobody'" in refusal["reason"]


async def test_a_send_task_to_a_parent_over_a_subflow_goes_down_to_it(local):
    poker = Machine("poker", [State("a", After(1, to="b")), State("b", on_entry=[Send(PARENT, "note")])])
    run = await local.start(Machine("m", [State("a", on_entry=[Spawn(poker)], subflow=Subflow(LEAF))]))
    await local.advance(1)
    _, leaf = await local.children(run)
    assert await data(leaf) == {"count": 1}


async def test_a_send_sees_the_end_of_a_subflow_that_another_node_ran(durable_url):
    state = State("a", Auto(to="b"), subflow=Subflow(LEAF))
    parent = Machine("m", [state, State("b", On("end", to="done")), DONE])
    near = Runtime([parent], store=durable_url)
    del near._registry.definitions["leaf", 1]
    async with Runtime([LEAF], store=durable_url), near:
        for _ in range(3):
            run = await near.start(parent)
            await eventually(lambda run=run: _is_over_its_subflow(run))
            assert (await run.send("sign", {})).state == "b"
            assert (await run.send("end")).status == "completed"


async def _is_over_its_subflow(run):
    return await where(run) == ("waiting", "a")


async def test_a_repeated_id_does_not_reach_the_parent_once_the_child_that_took_it_is_gone(site):
    child = Machine("child", [State("a", On("next", to="done")), DONE])
    states = [State("a", Auto(to="b"), subflow=Subflow(child)), State("b", On("next", to="done")), DONE]
    run = await site.start(Machine("m", states))
    await run.send("next", id="once")
    await run.send("next", id="once")
    [taker] = await site.children(run)
    await taker.delete()
    with pytest.raises(NotFound, match="deleted since"):
        await run.send("next", id="once")
    assert await where(run) == ("waiting", "b")
