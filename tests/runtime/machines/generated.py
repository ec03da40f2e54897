"""Machines drawn by Hypothesis, as plain data and as definitions, and a model of how one behaves."""

import asyncio
from collections import Counter
from typing import NamedTuple

from hypothesis import strategies as st

from perdure import (
    PARENT,
    After,
    Auto,
    Catch,
    Limit,
    Machine,
    On,
    Retry,
    Spawn,
    State,
    Subflow,
    Update,
    current,
    step,
)
from tests.runtime.machines.props import DONE, ONCE

NAMES = ["next", "left", "right"]


class Sketch(NamedTuple):
    """One state. A target is a state's number; one past the last is the final state."""

    entry: list
    exit: list
    on: dict
    """Each name's target, or `None`, and its tasks."""
    auto: tuple | None
    """Its target, how often it may be taken, and the updates that its gate needs."""
    catch: str | None
    after: float | None
    child: str | None


def task_lists(kinds):
    return st.lists(st.lists(st.sampled_from(kinds), min_size=1, max_size=2), max_size=2)


@st.composite
def sketches(draw, *, orderly):
    """An `orderly` one has no timers or children, so that its calls alone decide its end."""
    count = draw(st.integers(1, 3))
    tasks = task_lists(["quick", "slow", "flaky", "limited", "faulty"] + ["spawn"] * (not orderly))
    if orderly:  # whether a task beside a failing one finishes is up to chance
        tasks = tasks.map(lambda groups: [["faulty"] if "faulty" in group else group for group in groups])
    target, states = st.integers(0, count), []
    for number in range(count):
        on = draw(st.dictionaries(st.sampled_from(NAMES[1:]), st.tuples(st.none() | target, tasks)))
        states.append(
            Sketch(
                entry=draw(tasks),
                exit=draw(tasks),
                on={"next": (number + 1, draw(tasks)), **on},
                auto=draw(st.none() | st.tuples(target, st.integers(1, 2), st.integers(0, 2))),
                catch=draw(st.sampled_from([None, "ignore", "onward"])),
                after=None if orderly else draw(st.sampled_from([None, None, 0, 0.3, 1])),
                child=None if orderly else draw(st.sampled_from([None, None, "manual", "timed", "faulty"])),
            )
        )
    return states


class Built:
    """The definition of a sketch. Each task counts its own completions under its name."""

    def __init__(self, sketch):
        self.broken = True
        self._last = len(sketch)
        self._reporter = Machine("reporter", [State("done", on_entry=[Update(PARENT, {})], final=True)])
        closing = {
            f"on_{how}": [(self._task(how, "slow"), self._task(f"{how} too", "faulty"))]
            for how in ("cancel", "complete", "timeout")
        }
        self.machine = Machine(
            "generated",
            [*(self._state(number, each) for number, each in enumerate(sketch)), DONE],
            shared=[On("shared", tasks=[self._task("shared", "slow")])],
            on_update=[self._task("updates", "slow")],
            **closing,
        )

    def _name(self, number):
        return None if number is None else "done" if number == self._last else f"s{number}"

    def _task(self, name, kind):
        if kind == "spawn":
            return Spawn(self._reporter)

        retry = Retry(attempts=2, delay=0.2) if kind == "flaky" else ONCE

        @step(name=name, retry=retry, concurrency=Limit(1) if kind == "limited" else None)
        async def task(data: dict):
            await asyncio.sleep(0.2 if kind == "slow" else 0)
            if (kind == "faulty" and self.broken) or (kind == "flaky" and current().attempt == 1):
                raise ValueError(name)
            return {name: data.get(name, 0) + 1}

        return task

    def _tasks(self, place, groups):
        return [tuple(self._task(*each) for each in group) for group in named(place, groups)]

    def _state(self, number, sketch):
        name, onward = self._name(number), self._name(number + 1)
        transitions = [
            On(on, to=self._name(to), tasks=self._tasks(f"{name} {on}", tasks))
            for on, (to, tasks) in sketch.on.items()
        ]
        if sketch.auto is not None:
            counting = self._task(f"{name} auto", "quick")
            transitions.append(
                Auto(
                    self._name(sketch.auto[0]),
                    when=lambda data: opens(number, sketch, data),
                    tasks=[counting],
                )
            )
        if sketch.after is not None:
            transitions.append(After(sketch.after, to=onward))
        return State(
            name,
            *transitions,
            on_entry=self._tasks(f"{name} entry", sketch.entry),
            on_exit=self._tasks(f"{name} exit", sketch.exit),
            catch={None: [], "ignore": Catch(ignore=True), "onward": Catch(to=onward)}[sketch.catch],
            subflow=sketch.child and self._subflow(f"{name} child", sketch.child),
        )

    def _subflow(self, name, kind):
        timers = [] if kind == "manual" else [After(0.3, to="done")]
        entry = [self._task(name, "faulty" if kind == "faulty" else "slow")]
        return Subflow(Machine(name, [State("open", On("next", to="done"), *timers, on_entry=entry), DONE]))


def named(place, groups):
    return [
        [(f"{place} {row}.{column}", kind) for column, kind in enumerate(group)]
        for row, group in enumerate(groups)
    ]


def opens(number, sketch, data):
    _, times, updates = sketch.auto
    return data.get(f"s{number} auto", 0) < times and data.get("updates", 0) >= updates


class Model:
    """An orderly sketch, run by plain recursion. After a failure its caller mends the fault and retries."""

    def __init__(self, sketch):
        self._sketch, self._broken = sketch, True
        self.data, self.entered = Counter(), []
        self._enter(0)

    @property
    def finished(self):
        return self.entered[-1] == len(self._sketch)

    def send(self, name):
        """Whether it is taken."""
        here = self.entered[-1]
        if self.finished or name not in self._sketch[here].on:
            return False
        to, tasks = self._sketch[here].on[name]
        went_well = self._run(name, tasks)
        self._leave(here + 1 if not went_well else here if to is None else to)
        return True

    def update(self):
        if self.finished:
            return False
        self.data["updates"] += 1
        self._check_auto()
        return True

    def _run(self, place, groups):
        """False if a catch leads onward."""
        here = self.entered[-1]
        catch = self._sketch[here].catch
        for name, kind in (each for group in named(f"s{here} {place}", groups) for each in group):
            if kind == "faulty" and self._broken:
                if catch == "onward":
                    return False
                if catch == "ignore":
                    continue
                self._broken = False
            self.data[name] += 1
        return True

    def _leave(self, to):
        here = self.entered[-1]
        self._enter(to if self._run("exit", self._sketch[here].exit) else here + 1)

    def _enter(self, number):
        self.entered.append(number)
        if self.finished:
            return
        if self._run("entry", self._sketch[number].entry):
            self._check_auto()
        else:
            self._leave(number + 1)

    def _check_auto(self):
        here = self.entered[-1]
        state = self._sketch[here]
        if state.auto is not None and opens(here, state, self.data):
            self.data[f"s{here} auto"] += 1
            self._leave(state.auto[0])
