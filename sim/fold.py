"""What one run's log implies, worked out from the names of its events alone.

It shares no table and no code with the replayer or the ledger, so that it cannot share their mistakes.
"""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from perdure.core.ledger.records import RunRow
from perdure.core.log.events import type_name

_OPENS = {"step_created", "wait_created", "hook_created", "child_created"}
_ONE_OFF = {
    "attr_set",
    "data_updated",
    "payload_rejected",
    "hook_conflict",
    "request_taken",
    "request_answered",
}
_CONTINUES = {"step_started", "step_retrying", "hook_received", "child_started"}
_UNDONE_BY_RETRY = ("_failed", "_cancelled", "_retrying", "_disposed", "_conflict")
ENDINGS = {f"run_{status}": status for status in ("completed", "failed", "cancelled", "discarded")}


class Fold:
    def __init__(self, machine: bool) -> None:
        self.machine = machine
        self.length = 0
        self.attributes: dict[str, str] = {}
        self.state: str | None = None
        self.problems: list[str] = []
        self.retried = False
        self.set_aside: list[Any] = []
        """The events that the last retry or rewind has taken back."""
        self.completed: set[int] = set()
        """The steps that have ever had a result."""
        self._history: list[tuple[int, Any]] = []
        self._reset()

    def _reset(self) -> None:
        self.created: Any = None
        self.started = self.stopping = False
        self.ending: Any = None
        self.deadline: float | None = None
        self.open: dict[int, Any] = {}
        """Each unfinished entity, with the event that made it."""
        self.ended: set[int] = set()
        self._ready_at: dict[int, float] = {}
        self._seen: set[tuple[object, ...]] = set()
        self._busy = self._in_flight = False

    def add(self, event: Any, *, behind: bool = False) -> bool:
        """Says whether the event is a copy. `behind` says that its writer had not seen the whole log."""
        self.length += 1
        name = type_name(event)
        if name in ("run_retried", "run_rewound"):
            self._reopen(name, event)
            return False
        made: Any = self.open.get(event.entity)
        copy = self._take(name, event, behind)
        if not copy:
            # It is checked only here, since a reopening takes it again without the deadline that it had.
            if name == "wait_completed" and not getattr(made, "sleep", True) and event.at < made.due:
                self._complain(name, f"it is {made.due - event.at:g} s early")
            self._history.append((self.length, event))
            if name == "attr_set" and (event.entity or event.step in self.open):
                merged = {**self.attributes, **event.changes}
                self.attributes = {key: value for key, value in merged.items() if value is not None}
            elif name == "run_created":
                self.attributes = dict(event.attributes)
        elif name == "run_started" and not self.started:  # behind an ending, which a retry may take back
            self._history.append((self.length, event))
        return copy

    def _take(self, name: str, event: Any, behind: bool) -> bool:
        if (self.created is None) != (name == "run_created"):
            self._complain(name, "a log begins with its one run_created")
        if self.ending is not None or event.entity in self.ended:
            return True
        if (mark := _mark(name, event)) is not None:
            # A step that was handed back starts its attempt again, and that is no copy.
            if mark in self._seen and (behind or name != "step_started"):
                return True
            self._seen.add(mark)
        if event.entity:
            self._of_entity(name, event)
        else:
            self._of_run(name, event)
        return False

    def _of_entity(self, name: str, event: Any) -> None:
        entity, made = event.entity, self.open.get(event.entity)
        if not self.started:
            self._complain(name, "the run has not started")
        if name in _OPENS or name in _ONE_OFF:
            if made is not None:
                self._complain(name, f"entity {entity} is already a {type_name(made)}")
            elif name in _ONE_OFF:
                self.ended.add(entity)
            else:
                self.open[entity] = event
                if name == "step_created" and not event.gated:
                    self._ready_at[entity] = -math.inf
        elif made is None or type_name(made).split("_")[0] != name.split("_")[0]:
            if not (self.machine and self.retried):  # a machine's retry goes by its snapshot, not its log
                self._complain(name, f"entity {entity} was never created as such")
        elif name == "step_started":
            self._ready_at[entity] = math.inf if event.remote else -math.inf
        elif name == "step_retrying":
            self._ready_at[entity] = math.inf if made.gated else event.due
        elif name not in _CONTINUES:
            if name == "step_completed" and ("step_started", entity) not in self._seen and not made.key:
                self._complain(name, "the step never started")
            if name == "step_completed" and not event.after_cancel:
                self.completed.add(entity)
            del self.open[entity]
            self._ready_at.pop(entity, None)
            self.ended.add(entity)
        if name == "step_started":
            self._seen.add((name, entity))

    def _of_run(self, name: str, event: Any) -> None:
        if name == "run_created":
            self.created = event
        elif name == "run_started":
            self.started, self.deadline = True, event.deadline
        elif name == "stop_requested":
            self.stopping = True
            self.deadline = None if event.how == "timeout" or event.overdue else self.deadline
        elif name in ENDINGS:
            self.ending = event
        elif name == "state_entered":
            self.state, self._in_flight = event.state, False
        elif name == "transition_accepted" and self._busy and not event.queued:
            self._complain(name, "another transition holds the mutex")
        elif name == "transition_started":
            if self._in_flight and event.trigger != "catch":
                self._complain(name, "another transition is in flight")
            self._busy, self._in_flight = True, event.to is not None
        elif name == "machine_rested":
            if self._in_flight:
                self._complain(name, "a transition is in flight")
            self._busy = False

    def _reopen(self, name: str, retried: Any) -> None:
        if self.ending is None and name == "run_retried":
            self._complain(name, "the run had not ended")
        self.retried, setback = True, retried.setback

        timeouts = {e.entity for _, e in self._history if type_name(e) == "wait_created" and not e.sleep}

        def stands(position: int, event: Any) -> bool:
            name = type_name(event)
            if self.machine:
                return name in ("run_created", "run_started")
            if position < setback.position:
                return True
            if event.entity:
                expired = name == "wait_completed" and event.entity in timeouts
                undone = expired or name.endswith(_UNDONE_BY_RETRY) or getattr(event, "after_cancel", False)
                return event.entity <= setback.entities and not undone
            return name in ("hook_received", "run_started")

        self.set_aside = [event for position, event in self._history if not stands(position, event)]
        self._history = [entry for entry in self._history if stands(*entry)]
        self._reset()
        for _, event in self._history:
            self._take(type_name(event), event, False)
        self.deadline, self.stopping = retried.deadline, False
        for entity in timeouts & self.open.keys():  # each has its whole time again
            if not (made := self.open[entity]).fixed:
                self.open[entity] = replace(made, due=retried.at + (made.seconds or made.due - made.at))
        self._seen = {mark for mark in self._seen if mark[0] != "step_retrying"}
        self._ready_at = {entity: -math.inf for entity in self._ready_at if not self.open[entity].gated}

    def _complain(self, name: str, why: str) -> None:
        self.problems.append(f"{name} at position {self.length}: {why}")

    @property
    def tokens(self) -> dict[int, str]:
        """By the entity of each hook that holds one."""
        if self.ending is not None and getattr(self.ending, "setback", True) is not None:
            return {}
        if self.ending is not None and type_name(self.ending) != "run_failed":
            return {}
        return {entity: made.token for entity, made in self.open.items() if type_name(made) == "hook_created"}

    def unstarted(self) -> Iterator[Any]:
        """The events that made the steps which have had no attempt yet."""
        for entity, made in self.open.items():
            if type_name(made) == "step_created" and ("step_started", entity) not in self._seen:
                yield made

    def due(self, gated: bool, idle: bool, paused: bool) -> float:
        """By when someone must look at the run. `gated` says that it may be standing in line.

        If it is `idle` too, a gated step that was started and then handed back may be in line again.
        A run that is `paused` has only its clean-up to do, with no deadline.
        """
        if paused and not self.stopping:
            return math.inf
        if not self.started:
            return math.inf if gated else self.created.start_at or -math.inf
        waits = [made.due for made in self.open.values() if type_name(made) == "wait_created"]
        ready = [
            at for entity, at in self._ready_at.items() if not (gated and idle and self.open[entity].gated)
        ]
        if gated and self.retried:  # it needs its permit back first
            ready = []
        return min([math.inf if paused else self.deadline or math.inf, *waits, *ready])

    def differences(self, row: RunRow, now: float) -> Iterator[str]:
        """Where the run's row is not what its log implies."""
        if self.ending is not None:
            expected = [ENDINGS[type_name(self.ending)]]
        else:
            expected = ["busy", "waiting"] if self.started else ["pending", "busy"]
            due = self.due(row.gated, idle=row.status == "waiting", paused=row.paused or bool(row.held))
            if any(name.startswith("step ") for name in row.held):
                due = math.inf
            wake_at = math.inf if row.wake_at is None else row.wake_at
            if row.gated and wake_at <= now:
                expected.append("pending")  # the store has granted its start, and its owner is yet to react
            awaits_verdict = row.deaths and row.wake_at is not None
            if wake_at > max(due, now) and not awaits_verdict:
                when = "now" if due <= now else f"in {due - now:g} s"
                wakes = "never" if row.wake_at is None else f"in {wake_at - now:g} s"
                yield f"it has work {when}, but wakes {wakes}"
        if row.status not in expected:
            yield f"its status is {row.status}, where the log implies {' or '.join(expected)}"
        if row.attributes != self.attributes:
            yield f"its attributes are {row.attributes}, where the log implies {self.attributes}"
        if row.state != self.state:
            yield f"its state is {row.state!r}, where the log implies {self.state!r}"
        if (hooks := sorted(filter(None, row.names.values()))) != sorted(self.tokens):
            yield f"it holds the tokens of hooks {hooks}, where the log implies {sorted(self.tokens)}"


def _mark(name: str, event: Any) -> tuple[object, ...] | None:
    """What an event shares with its copies, and with no other."""
    if name in _OPENS or name in ("run_started", "child_started"):
        return name, event.entity
    if name in ("hook_received", "request_received", "update_accepted", "transition_accepted"):
        return name, event.message, event.entity
    if name == "step_started":
        return name, event.entity, event.attempt
    return (
        (name, event.entity, event.attempt, event.crashes, event.execution)
        if name == "step_retrying"
        else None
    )
