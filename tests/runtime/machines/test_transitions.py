"""Transitions: their order, payloads, guards, autos and timers."""

import asyncio
from dataclasses import dataclass
from typing import TypedDict

import msgspec
import pydantic
import pytest

from perdure import (
    After,
    Auto,
    Invalid,
    Machine,
    NotFound,
    On,
    RunError,
    State,
    Subflow,
    WrongState,
    step,
    workflow,
)
from tests.runtime.machines.props import DONE, Held, count, data, entered, mark, stored, versions, where


async def test_a_transition_runs_in_its_order(site):
    trace = []

    def noting(name, value):
        return lambda data: (trace.append(name), value)[1]

    @step
    async def first(data: dict):
        trace.append(f"task sees {data}")

    machine = Machine(
        "m",
        [
            State("a", On("go", to="b", payload=dict, tasks=[first]), on_exit=[mark("exit", trace)]),
            State(
                "b",
                After(noting("timer", 5), to="done"),
                Auto(to="done", when=noting("auto", False)),
                on_entry=[mark("entry", trace)],
            ),
            DONE,
        ],
    )
    run = await site.start(machine)
    info = await run.send("go", {"x": 1})
    assert (info.status, info.state) == ("waiting", "b")
    assert trace == ["task sees {'x': 1}", "exit", "entry", "auto", "timer"]


async def test_tasks_run_in_order_and_a_tuple_in_parallel(site):
    left, right, trace = Held("left", left=1), Held("right", right=1), []
    tasks = [count, count, (left.task, right.task), mark("last", trace)]
    run = await site.start(Machine("m", [State("a", On("go", to="done", tasks=tasks)), DONE]))
    await run.send("go", wait=False)
    await site.pause()
    assert (left.starts, right.starts, await data(run)) == (1, 1, {"count": 2})
    right.release()
    await site.pause()
    assert (await data(run), trace) == ({"count": 2, "right": 1}, [])
    left.release()
    assert await run.result() == {"count": 2, "left": 1, "right": 1}
    assert trace == ["last"]


async def test_a_task_gets_the_data_and_the_payload_as_its_annotations_ask(site):
    @dataclass
    class Cart:
        total: int

    @dataclass
    class Item:
        price: int
        quantity: int = 2

    @step
    def add(cart: Cart, item: Item) -> Cart:
        return Cart(cart.total + item.price * item.quantity)

    machine = Machine("m", [State("a", On("add", payload=Item, into="last", tasks=[add]))])
    run = await site.start(machine, Cart(1))
    await run.send("add", {"price": 5})
    assert await data(run) == {"total": 11, "last": {"price": 5}}


async def test_a_task_or_guard_that_changes_its_argument_changes_nothing(local):
    @step
    async def spoil(data: dict):
        data["list"].append("task")

    guard = On("go", tasks=[spoil], when=lambda data: data["list"].append("guard") is None)
    run = await local.start(Machine("m", [State("a", guard)]), {"list": []})
    await run.send("go")
    await run.complete()
    assert await run.result() == {"list": []}


async def test_with_no_target_it_enters_its_state_again(site):
    trace = []
    state = State("a", On("again"), on_entry=[mark("entry", trace)], on_exit=[mark("exit", trace)])
    run = await site.start(Machine("m", [state]))
    await run.send("again")
    assert trace == ["entry", "exit", "entry"]


@dataclass
class DataclassEdit:
    title: str
    pages: int | None = None


class StructEdit(msgspec.Struct):
    title: str
    pages: int | None = None


class ModelEdit(pydantic.BaseModel):
    title: str
    pages: int = 0


class DictEdit(TypedDict, total=False):
    title: str
    pages: int


@pytest.mark.parametrize("edit", [DataclassEdit, StructEdit, ModelEdit, DictEdit])
async def test_only_declared_fields_that_were_set_are_merged(site, edit):
    run = await site.start(Machine("m", [State("a", On("edit", payload=edit))]), {"title": "a", "pages": 9})
    await run.send("edit", {"title": "b", "admin": True})
    assert await data(run) == {"title": "b", "pages": 9}
    await run.send("edit", edit(title="c"))
    assert await data(run) == {"title": "c", "pages": 9}


async def test_a_required_field_that_is_none_removes_its_key(site):
    @dataclass
    class Note:
        text: str | None

    run = await site.start(Machine("m", [State("a", On("note", payload=Note))]), {"text": "old", "x": 1})
    await run.send("note", Note(None))
    assert await data(run) == {"x": 1}


async def test_a_payload_goes_under_into_with_its_bump(site):
    run = await site.start(
        Machine("m", [State("a", On("tag", payload=list[str], into="tags", bump="major"))]), {}
    )
    await run.send("tag", ["x"])
    assert (await data(run), await versions(run)) == ({"tags": ["x"]}, ["1.0.0#1", "2.0.0#1"])


@dataclass
class Account:
    balance: int


REFUSING = Machine(
    "refusing",
    [
        State(
            "a",
            On("plain", to="b"),
            On("edit", payload=DataclassEdit),
            On("number", payload=int),
            On("any", payload=dict),
            On("guarded", payload=dict, when=lambda data: data["balance"] > 5),
            On("crooked", when=lambda data: data["missing"]),
        ),
        State("b", On("later")),
    ],
    shared=[On("only_b", only=["b"])],
    schema=Account,
)


@pytest.mark.parametrize("queue", [False, True])
@pytest.mark.parametrize(
    ("name", "payload", "error", "cause"),
    [
        ("nonesuch", None, NotFound, "no transition 'nonesuch'; state 'a' takes 'plain'"),
        ("later", None, WrongState, "state 'a' does not allow transition 'later'"),
        ("only_b", None, WrongState, "state 'a' does not allow transition 'only_b'"),
        ("guarded", {"balance": 9}, WrongState, "guard of transition 'guarded'"),
        ("crooked", None, WrongState, "guard of transition 'crooked' raised KeyError"),
        ("plain", {"x": 1}, Invalid, "'plain' takes no payload"),
        ("edit", None, Invalid, "payload of transition 'edit'"),
        ("edit", {"title": 5}, Invalid, r"payload of transition 'edit'.*\$\.title"),
        ("number", 5, Invalid, "give the transition into="),
        ("any", {"balance": "much"}, Invalid, r"data of machine 'refusing'.*\$\.balance"),
        ("any", {"x": float("nan")}, Invalid, r"\$\.x"),
    ],
)
async def test_a_refused_send_names_its_cause_and_stores_nothing(site, name, payload, error, cause, queue):
    run = await site.start(REFUSING, {"balance": 1})
    before = await stored(run)
    with pytest.raises(error, match=cause) as refusal:
        await run.send(name, payload, wait=False, queue=queue)
    assert type(refusal.value) is error
    assert await stored(run) == before
    assert (await run.send("plain")).state == "b"


async def test_shared_transitions_apply_in_any_state_or_those_named(site):
    shared = [On("ping", tasks=[count]), On("close", to="done", only=["b"])]
    run = await site.start(Machine("m", [State("a", On("go", to="b")), State("b"), DONE], shared=shared))
    for name in ("ping", "go", "ping", "close"):
        info = await run.send(name)
    assert (info.status, await run.result()) == ("completed", {"count": 2})


async def test_a_finished_machine_refuses_all_but_cancel_and_complete(site):
    run = await site.start(Machine("m", [DONE]), {"x": 1})
    for call in (run.send("go"), run.update({"x": 2}), run.publish("2.0.0", {})):
        with pytest.raises(WrongState, match="is completed"):
            await call
    await run.cancel()
    await run.complete()
    assert await run.result() == {"x": 1}


async def test_machines_and_workflows_refuse_each_others_calls(site):
    @workflow
    async def sleeper():
        await asyncio.sleep(10)

    await site.open(sleeper, REFUSING)
    flow, run = site.caller.get((await site.caller.start("sleeper")).id), await site.start(REFUSING)
    with pytest.raises(WrongState, match="is a workflow"):
        await flow.send("go")
    with pytest.raises(WrongState, match="is a machine"):
        await run.signal("go")
    with pytest.raises(NotFound, match="no run 'nobody'"):
        await site.caller.get("nobody").send("go")


async def test_a_repeated_id_has_one_effect(site):
    run = await site.start(Machine("m", [State("a", On("go", tasks=[count]))], on_update=[count]))
    for _ in range(2):
        await run.send("go", id="first")
        await run.update({}, id="second")
    assert await data(run) == {"count": 2}


async def test_before_its_start_a_send_is_refused_or_queued(site):
    machine = Machine("m", [State("a", On("go", to="done")), DONE])
    run = await site.start(machine.options(delay=60))
    with pytest.raises(WrongState, match="has not begun"):
        await run.send("go")
    await run.update({"early": True}, wait=False)
    await run.send("go", queue=True, wait=False)
    await site.advance(60)
    assert await run.result() == {"early": True}


async def test_the_first_auto_that_holds_wins_and_send_waits_for_the_whole_chain(site):
    autos = Auto(to="never", when=lambda data: False), Auto(to="c", tasks=[count]), Auto(to="never")
    states = [State("a", On("go", to="b")), State("b", *autos), State("c", on_entry=[count]), State("never")]
    run = await site.start(Machine("m", states))
    assert (await run.send("go")).state == "c"
    assert (await entered(run), await data(run)) == (["a", "b", "c"], {"count": 2})


async def test_a_thousand_autos_with_no_task_fail_the_run(local):
    run = await local.start(Machine("m", [State("a", Auto(to="b")), State("b", Auto(to="a"))]))
    with pytest.raises(RunError, match="1,000 autos"):
        await run.result()


async def test_more_autos_than_that_may_run_if_they_have_tasks(local):
    loop = Auto(to="a", when=lambda data: data.get("count", 0) < 1010, tasks=[count])
    run = await local.start(Machine("m", [State("a", loop, Auto(to="done")), DONE]))
    assert await run.result() == {"count": 1010}


async def test_an_auto_whose_guard_raises_fails_the_run(local):
    run = await local.start(Machine("m", [State("a", Auto(to="done", when=lambda data: data["n"])), DONE]))
    with pytest.raises(RunError) as failure:
        await run.result()
    assert isinstance(failure.value.__cause__, KeyError)


TIMED = Machine(
    "timed",
    [
        State(
            "a", After(lambda data: data["wait"], to="done", tasks=[count]), On("again"), On("leave", to="b")
        ),
        State("b"),
        DONE,
    ],
)


@pytest.mark.parametrize("max_resident", [0, 10])
async def test_a_timer_is_armed_on_entry_and_an_update_does_not_restart_it(site, max_resident):
    run = await site.start(TIMED, {"wait": 10}, max_resident=max_resident)
    await site.advance(9)
    await run.update({"wait": 100})
    assert await where(run) == ("waiting", "a")
    await site.advance(1)
    assert await run.result(timeout=0) == {"wait": 100, "count": 1}


async def test_entering_again_restarts_a_timer_and_leaving_drops_it(site):
    run = await site.start(TIMED, {"wait": 10})
    await site.advance(9)
    await run.send("again")
    await site.advance(9)
    await run.send("leave")
    await site.advance(100)
    assert (await where(run), (await run.info()).wake_at) == (("waiting", "b"), None)


async def test_a_timer_that_comes_due_while_busy_is_dropped_if_its_state_was_left(site):
    held = Held()
    states = [State("a", After(10, to="done"), On("go", to="b", tasks=[held.task])), State("b"), DONE]
    run = await site.start(Machine("m", states))
    await run.send("go", wait=False)
    await site.advance(20, patience=0)
    assert await where(run) == ("busy", "a")
    held.release()
    await site.settle()
    assert await where(run) == ("waiting", "b")


async def test_a_timer_that_comes_due_while_busy_fires_if_the_state_stays(site):
    held, child = Held(), Machine("child", [State("idle")])
    states = [State("a", After(10, to="done"), subflow=Subflow(child)), DONE]
    run = await site.start(Machine("m", states, shared=[On("note", tasks=[held.task])]))
    await run.send("note", wait=False)
    await site.advance(20, patience=0)
    assert await where(run) == ("busy", "a")
    held.release()
    await site.settle()
    assert await where(run) == ("completed", "done")
    assert [(await each.info()).status for each in await site.children(run)] == ["cancelled"]


async def test_info_says_what_a_machine_waits_for(site):
    run = await site.start(TIMED, {"wait": 10})
    first, second, timer = (await run.info()).waiting_on
    assert (first, second) == ("transition again", "transition leave")
    assert timer.startswith("timeout at")
    assert [info.id async for info in site.caller.runs(state="a")] == [run.id]
