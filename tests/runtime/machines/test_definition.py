"""A machine is checked as it is declared."""

import pytest

from perdure import (
    PARENT,
    After,
    Auto,
    Catch,
    Invalid,
    Machine,
    On,
    Runtime,
    Send,
    Spawn,
    State,
    Subflow,
    Update,
    step,
)
from tests.runtime.machines.props import DONE

CHILD = Machine("child", [DONE])


@step
async def greedy(data, payload, third): ...


async def undecorated(data): ...


def machine(*states, **options):
    return Machine("m", list(states), **options)


WRONG = {
    "no states": (lambda: machine(), "states of machine 'm'"),
    "a name for a state": (lambda: machine("a"), "states of machine 'm'"),
    "a repeated state": (lambda: machine(State("a"), State("a")), "two states named 'a'"),
    "one state twice": (lambda: machine(DONE, DONE), "two states named 'done'"),
    "a repeated transition": (
        lambda: State("a", On("x"), On("x")),
        "state 'a' has two transitions named 'x'",
    ),
    "an unknown target": (
        lambda: machine(State("a", On("x", to="b"))),
        "'x' of state 'a' .* unknown state 'b'",
    ),
    "an unknown auto target": (lambda: machine(State("a", Auto(to="b"))), "state 'a' .* unknown state 'b'"),
    "an unknown timer target": (lambda: machine(State("a", After(1, to="b"))), "unknown state 'b'"),
    "an unknown catch target": (lambda: machine(State("a"), catch=Catch(to="b")), "unknown state 'b'"),
    "an unknown shared target": (lambda: machine(State("a"), shared=[On("x", to="b")]), "'x' .* state 'b'"),
    "an unknown only": (lambda: machine(State("a"), shared=[On("x", only=["b"])]), "'x' .* state 'b'"),
    "a number for only": (lambda: On("x", only=5), r"only of On\('x'\)"),
    "only in a state": (lambda: State("a", On("x", only=["a"])), "state 'a' has only="),
    "shared is no list": (lambda: machine(State("a"), shared=On("x")), "shared of machine 'm'"),
    "shared and own": (lambda: machine(State("a", On("x")), shared=[On("x")]), "state 'a' .* 'x'"),
    "an unreachable state": (lambda: machine(State("a"), State("b", On("x"))), "from 'a' to 'b'"),
    "a final state that goes on": (lambda: State("a", On("x"), final=True), "state 'a' is final"),
    "a list of transitions": (lambda: State("a", [On("x")]), "transitions of state 'a'"),
    "a bare function": (lambda: On("x", tasks=[undecorated]), r"tasks of On\('x'\).*@step"),
    "a task that is no list": (lambda: State("a", on_entry=greedy), "on_entry of state 'a'"),
    "three parameters": (lambda: machine(DONE, on_update=[greedy]), "'greedy' in on_update"),
    "an async guard": (lambda: Auto(to="a", when=undecorated), "when of Auto"),
    "an async input": (lambda: Subflow(CHILD, input=undecorated), "Subflow's input"),
    "a negative timer": (lambda: After(-1, to="a"), "duration of After"),
    "a wrong bump": (lambda: On("x", bump="Major"), r"bump of On\('x'\)"),
    "into with no payload": (lambda: On("x", into="y"), "no payload="),
    "a value for a payload": (lambda: On("x", payload={"a": int}), r"payload of On\('x'\)"),
    "a value for a schema": (lambda: machine(DONE, schema={"type": "object"}), "schema of machine 'm'"),
    "a catch that does nothing": (lambda: Catch(ValueError), "either to= or ignore=True"),
    "a catch of a name": (lambda: Catch("ValueError", ignore=True), "exception types"),
    "a subflow by name": (lambda: Subflow("child"), "Subflow takes a machine or a workflow"),
    "a machine for a subflow": (lambda: State("a", subflow=CHILD), "subflow of state 'a'"),
    "a guard with no parameter": (lambda: Auto(to="a", when=lambda: True), "when of Auto.* one argument"),
    "a guard with two": (lambda: On("x", when=lambda data, payload: True), "when of On.* one argument"),
    "a machine for a task": (lambda: On("x", tasks=[CHILD]), "tasks of On.* Spawn.* or Subflow"),
    "a list for a group": (lambda: On("x", tasks=[[Spawn(CHILD)]]), "tasks of On.* in a tuple"),
    "an empty key": (lambda: Spawn(CHILD, key=""), "Spawn's key"),
    "an id for a target": (lambda: Send("run-1", "x"), "Send's target"),
    "a list for a delta": (lambda: Update(PARENT, [1]), "Update's delta must be a JSON object"),
    "a version in words": (lambda: machine(DONE, version="one"), "version of machine 'm'"),
}


@pytest.mark.parametrize(("declare", "place"), WRONG.values(), ids=WRONG)
def test_a_wrong_definition_is_invalid_and_names_the_place(declare, place):
    with pytest.raises(Invalid, match=place):
        declare()


def test_a_state_may_be_reached_by_a_catch_or_a_shared_transition_alone():
    states = State("a"), State("b"), State("c")
    assert "s2" in machine(*states, shared=[On("x", to="b")], catch=Catch(to="c")).mermaid()


def test_mermaid_draws_every_edge_and_keeps_names_as_text():
    drawn = machine(
        State('a "b"', On("x;\ny", to="wait")),
        State("wait", Auto(to="done"), After(60, to="done"), catch=Catch(KeyError, to="wait")),
        DONE,
    ).mermaid()
    assert [line.strip() for line in drawn.splitlines()] == [
        "stateDiagram-v2",
        'state "a #34;b#34;" as s0',
        'state "wait" as s1',
        'state "done" as s2',
        "[*] --> s0",
        "s0 --> s1: x#59;#10;y",
        "s1 --> s2: auto",
        "s1 --> s2: after 1 min",
        "s1 --> s1: catch KeyError",
        "s2 --> [*]",
    ]


@pytest.mark.parametrize(
    ("seconds", "label"),
    [(0, "0 s"), (0.5, "0.5 s"), (90, "90 s"), (5400, "90 min"), (129600, "36 h"), (86400, "1 d"),
     (1234567, "1234567 s"), (3153600000, "36500 d")],
)  # fmt: skip
def test_a_timer_is_drawn_in_the_largest_unit_that_is_exact(seconds, label):
    assert f"s0 --> s1: after {label}\n" in machine(State("a", After(seconds, to="done")), DONE).mermaid()


async def test_a_client_without_the_definition_gets_its_diagram(sqlite_url):
    door = Machine("door", [State("shut", On("open", to="done")), DONE])
    async with Runtime([door], store=sqlite_url) as rt, Runtime(store=sqlite_url) as client:
        shape = await client.get((await rt.start(door)).id).diagram()
    assert (shape.states, shape.finals) == (("shut", "done"), ("done",))
    assert shape.edges == (("shut", "done", "open"),)
