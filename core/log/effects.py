"""What a run has open: steps, waits, hooks and children. It is a fold of the log, for both behaviours."""

import heapq
from collections.abc import Callable, Container, Iterable
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import msgspec

from perdure.core.log import events as ev
from perdure.core.log import spans
from perdure.core.log.events import Event
from perdure.core.signature import NO_ARGUMENTS

START = 0
"""The timer of a run that has not begun."""
DEADLINE = -1
"""The timer of the run's timeout."""
_SHOWN = 10


class OpenStep(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    gated: bool = False
    attempt: int = 1
    errors: int = 0
    crashes: int = 0
    execution: int = 0
    since: float = 0.0
    """When its first attempt began."""
    running: bool = False
    due: float | None = None
    remote: bool = False
    key: str | None = None
    """Its idempotency key, where that does not follow from the run's secret."""
    transactional: bool = False


class Open(msgspec.Struct, omit_defaults=True):
    """The part of the fold that a machine's snapshot keeps."""

    created: ev.RunCreated | None = None
    started: bool = False
    deadline: float | None = None
    stopping: bool = False
    steps: dict[int, OpenStep] = {}
    waits: dict[int, ev.WaitCreated] = {}
    hooks: dict[int, ev.HookCreated] = {}
    children: dict[int, ev.ChildCreated] = {}


class Timers:
    """At most one deadline for each entity."""

    __slots__ = ("_heap", "due")

    def __init__(self) -> None:
        self.due: dict[int, float] = {}
        self._heap: list[tuple[float, int]] = []

    def set(self, entity: int, due: float) -> None:
        self.due[entity] = due
        heapq.heappush(self._heap, (due, entity))
        if len(self._heap) > 2 * len(self.due) + 64:
            self._heap = sorted((due, entity) for entity, due in self.due.items())

    def clear(self, entity: int) -> None:
        self.due.pop(entity, None)

    def earliest(self) -> float | None:
        heap = self._heap
        while heap and self.due.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def pop_due(self, until: float) -> int | None:
        if (due := self.earliest()) is None or due > until:
            return None
        entity = heapq.heappop(self._heap)[1]
        del self.due[entity]
        return entity


class Effects:
    __slots__ = ("held_back", "open", "ready", "timers")

    def __init__(self, kept: Open | None = None) -> None:
        self.open = kept or Open()
        self.timers = Timers()
        self.ready: dict[int, None] = {}
        """The steps whose next attempt can start, in order."""
        self.held_back: dict[int, None] | None = None
        """A failed run gave up its permit. After a retry, its ready steps stay here until it has it again."""
        if kept is not None:
            self._rebuild()

    def absorb(self, event: Event) -> None:
        fold = _FOLDS.get(type(event))
        if fold is not None:
            fold(self, event)

    def waiting_on(self, blocked: Container[int]) -> list[str]:
        """For people. `blocked` holds the entities that stand in line for a permit."""
        now_open, lines = self.open, []
        if not now_open.started:
            start = now_open.created and now_open.created.start_at
            return (
                ["a permit to start"]
                if START in blocked
                else [f"its start, at {moment(start)}"]
                if start
                else []
            )
        if START in blocked:
            return ["a permit to go on"]
        for entity, step in islice(now_open.steps.items(), _SHOWN):
            if step.running:
                lines.append(f"remote step {step.name}" if step.remote else f"step {step.name}")
            elif entity in blocked:
                lines.append(f"a permit for step {step.name}")
            elif step.due is not None and entity not in self.ready:
                lines.append(f"attempt {step.attempt} of step {step.name}, at {moment(step.due)}")
            else:
                lines.append(f"step {step.name}, which has not started")
        if now_open.waits or now_open.hooks or now_open.children:
            lines += [f"hook {hook.token}" for hook in islice(now_open.hooks.values(), _SHOWN)]
            lines += [f"child {child.id}" for child in islice(now_open.children.values(), _SHOWN)]
            for wait in islice(now_open.waits.values(), _SHOWN):
                lines.append(f"{'sleep until' if wait.sleep else 'timeout at'} {moment(wait.due)}")
        more = (
            len(now_open.steps)
            + len(now_open.waits)
            + len(now_open.hooks)
            + len(now_open.children)
            - len(lines)
        )
        return [*lines, f"{more} more"] if more else lines

    def readmit(self) -> None:
        self.ready |= {entity: None for entity in self.held_back or () if entity in self.open.steps}
        self.held_back = None

    def _rebuild(self) -> None:
        kept = self.open
        if not kept.started and kept.created is not None and kept.created.start_at is not None:
            self.timers.set(START, kept.created.start_at)
        if kept.deadline is not None:
            self.timers.set(DEADLINE, kept.deadline)
        for entity, wait in kept.waits.items():
            self.timers.set(entity, wait.due)
        for entity, step in kept.steps.items():
            if step.due is not None:
                self.timers.set(entity, step.due)
            elif not step.running:
                self.ready[entity] = None

    def _run_created(self, event: ev.RunCreated) -> None:
        self.open.created = msgspec.structs.replace(event, args=NO_ARGUMENTS)
        if event.start_at is not None:
            self.timers.set(START, event.start_at)

    def _run_started(self, event: ev.RunStarted) -> None:
        self.open.started = True
        self.timers.clear(START)
        if event.deadline is not None:
            self._set_deadline(event.deadline)

    def _set_deadline(self, deadline: float | None) -> None:
        self.open.deadline = deadline
        if deadline is None:
            self.timers.clear(DEADLINE)
        else:
            self.timers.set(DEADLINE, deadline)

    def _stop_requested(self, event: ev.StopRequested) -> None:
        self.open.stopping = True
        if event.how == "timeout" or event.overdue:
            self._set_deadline(None)

    def _run_retried(self, event: ev.RunRetried) -> None:
        self.open.stopping, self.held_back = False, {} if self.open.started else None
        self._start_afresh(event)

    def _start_afresh(self, event: ev.RunRetried) -> None:
        self._set_deadline(event.deadline)
        for entity, step in self.open.steps.items():
            self.open.steps[entity] = OpenStep(
                step.name,
                step.gated,
                execution=step.execution,
                key=step.key,
                transactional=step.transactional,
            )
            self.timers.clear(entity)
            self.ready[entity] = None

    def _reopened(self, event: ev.Reopened) -> None:
        self._start_afresh(event.retried)  # again, since attempts and earlier retries outlast a setback
        for each in event.retried.unfinished or ():
            if each.entity in self.open.steps:  # a later rewind may have set it aside
                step = self.open.steps[each.entity]
                step.key = each.key
                if step.running and step.remote:  # its task went with the run's ending
                    step.running, self.ready[each.entity] = False, None

    def _step_created(self, event: ev.StepCreated) -> None:
        self.open.steps[event.entity] = OpenStep(
            event.name,
            event.gated,
            execution=event.execution,
            key=event.key,
            transactional=event.transactional,
        )
        self.ready[event.entity] = None

    def _step_started(self, event: ev.StepStarted) -> None:
        step = self.open.steps[event.entity]
        step.execution += 1
        step.since = step.since or event.at
        if event.attempt >= step.attempt:
            self.ready.pop(event.entity, None)
            if step.due is not None:
                self.timers.clear(event.entity)
            step.attempt, step.running, step.due, step.remote = event.attempt, True, None, event.remote

    def _step_retrying(self, event: ev.StepRetrying) -> None:
        step = self.open.steps[event.entity]
        came_back = step.running and event.execution == step.execution
        if came_back or (event.attempt, event.crashes) > (step.attempt, step.crashes):
            step.attempt, step.errors, step.crashes = event.attempt, event.errors, event.crashes
            step.running, step.due = False, event.due
            self.ready.pop(event.entity, None)
            self.timers.set(event.entity, event.due)

    def _step_ended(self, event: Event) -> None:
        self.ready.pop(event.entity, None)  # after a load, a step that the log shows running is ready too
        if not self.open.steps.pop(event.entity).running:
            self.timers.clear(event.entity)

    def _wait_created(self, event: ev.WaitCreated) -> None:
        self.open.waits[event.entity] = event
        self.timers.set(event.entity, event.due)

    def _wait_ended(self, event: Event) -> None:
        del self.open.waits[event.entity]
        self.timers.clear(event.entity)

    def _hook_created(self, event: ev.HookCreated) -> None:
        self.open.hooks[event.entity] = event

    def _hook_disposed(self, event: Event) -> None:
        del self.open.hooks[event.entity]

    def _child_created(self, event: ev.ChildCreated) -> None:
        self.open.children[event.entity] = event

    def _child_started(self, event: ev.ChildStarted) -> None:
        # The run that it names is joined as it is, so its arguments are not compared.
        child = self.open.children[event.entity]
        self.open.children[event.entity] = msgspec.structs.replace(child, id=event.id, options=ev.Options())

    def _child_ended(self, event: Event) -> None:
        del self.open.children[event.entity]


_FOLDS: dict[type[Event], Callable[[Effects, Any], None]] = {
    ev.RunCreated: Effects._run_created,
    ev.RunStarted: Effects._run_started,
    ev.StopRequested: Effects._stop_requested,
    ev.RunRetried: Effects._run_retried,
    ev.RunRewound: Effects._run_retried,
    ev.Reopened: Effects._reopened,
    ev.StepCreated: Effects._step_created,
    ev.StepStarted: Effects._step_started,
    ev.StepRetrying: Effects._step_retrying,
    ev.StepCompleted: Effects._step_ended,
    ev.StepFailed: Effects._step_ended,
    ev.StepCancelled: Effects._step_ended,
    ev.WaitCreated: Effects._wait_created,
    ev.WaitCompleted: Effects._wait_ended,
    ev.WaitCancelled: Effects._wait_ended,
    ev.HookCreated: Effects._hook_created,
    ev.HookDisposed: Effects._hook_disposed,
    ev.ChildCreated: Effects._child_created,
    ev.ChildStarted: Effects._child_started,
    ev.ChildCompleted: Effects._child_ended,
    ev.ChildFailed: Effects._child_ended,
    ev.ChildCancelled: Effects._child_ended,
}


def fold(events: Iterable[Event]) -> tuple[Open, list[int]]:
    """What the events leave open, and the entities that have ended as `spans`, worked out with no behaviour.

    Like a behaviour, it passes over copies.
    """
    effects, made, ended = Effects(), set[int](), list[int]()
    for event in events:
        creates = type(event) in ev.CREATIONS
        if not event.entity or spans.holds(ended, event.entity):
            continue
        if creates != (event.entity in made):
            effects.absorb(event)
        if creates:
            made.add(event.entity)
        if ev.RULES[type(event)].ends:
            spans.add(ended, event.entity)
    return effects.open, ended


def first_few(lines: list[str], what: str) -> list[str]:
    """For `waiting_on`, which is stored with each turn."""
    return lines if len(lines) <= _SHOWN else [*lines[:_SHOWN], f"{len(lines) - _SHOWN} more {what}"]


def moment(when: float) -> str:
    return datetime.fromtimestamp(when, UTC).isoformat(timespec="seconds")
