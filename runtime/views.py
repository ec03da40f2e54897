"""What callers are shown of a run: its summary, its events, its data versions, its chunks.

The records are dataclasses, which web frameworks know how to send.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from perdure.core.call_note import NOTE_KEY
from perdure.core.codec import Codec
from perdure.core.data import Json
from perdure.core.errors import Cancelled, RunError
from perdure.core.failures import Failure, run_error
from perdure.core.ledger.records import (
    NO_PAUSES,
    DataRow,
    NodeRow,
    Pauses,
    RunRow,
    Summary,
    definition_name,
    workflow_pause,
)
from perdure.core.log import events as ev
from perdure.core.log import history
from perdure.core.log.effects import moment
from perdure.core.status import Status
from perdure.core.values import NULL, without_notes

_SUMMARY = msgspec.json.Decoder(Summary)
_TRIED = "a trial: it runs apart, since it was in flight when processes died"
_VERDICT = "a verdict: it is held apart, in case the workers that it seems to have killed come back"
_HELD = "a trial of other runs: it is held apart while its worker looks for what killed a process"


class _WithEnding:
    """Gives `RunInfo` a slot that is no field, so that what turns a dataclass into JSON passes over it."""

    __slots__ = ("_ending",)


@dataclass(frozen=True, kw_only=True, slots=True)
class RunInfo(_WithEnding):
    """A run at one moment."""

    id: str
    workflow: str
    version: int
    status: Status
    state: str | None
    """A machine's state."""
    key: str | None
    labels: Mapping[str, str]
    attributes: Mapping[str, str]
    parent: str | None
    owner: str | None
    """The node that has it loaded."""
    waiting_on: tuple[str, ...]
    """Why it is not moving, in words."""
    error: str | None
    """The type and message of what failed it."""
    created_at: datetime
    updated_at: datetime
    finished_at: datetime | None
    wake_at: datetime | None
    """When it is next due, if no message comes first."""
    paused: bool = False
    """It is paused, or its workflow is, or it is held at a paused step."""
    forked_from: str | None = None
    """The id of the run that it is a fork of."""

    @property
    def failure(self) -> RunError | Cancelled | None:
        """The error that `result()` would raise, or `None` if the run has completed or is unfinished."""
        ending = getattr(self, "_ending", None)
        if ending is None:  # in a copy, or where the log is damaged, the fields say all that is known
            kind, _, message = (self.error or "").partition(": ")
            ending = {
                Status.FAILED: ev.RunFailed(Failure(kind, message), None),
                Status.CANCELLED: ev.RunCancelled(),
                Status.DISCARDED: ev.RunDiscarded(),
            }.get(self.status)
        return failure_of(self.id, self.workflow, ending)


def failure_of(run: str, workflow: str, ending: ev.Event | None) -> RunError | Cancelled | None:
    if isinstance(ending, ev.RunFailed):
        return run_error(ending.error, run, workflow, ending.step, ending.attempt)
    return history.why_stopped(run, ending) if isinstance(ending, ev.RunCancelled | ev.RunDiscarded) else None


class Event:
    """One event of a run's log. `duplicate` is true where the log alone shows it to be an inert copy."""

    __slots__ = ("_event", "_rejected", "duplicate", "position")

    position: int
    """Its place in the log, counted from 1."""
    duplicate: bool

    def __init__(self, position: int, event: ev.Event, duplicate: bool, rejected: Mapping[str, str]) -> None:
        self.position, self.duplicate = position, duplicate
        self._event, self._rejected = event, rejected

    @property
    def type(self) -> str:
        """Such as "step_completed"."""
        return ev.type_name(self._event)

    @property
    def entity(self) -> str:
        """What it is about: "step-3", "wait-4", "signal-packed", or "run"."""
        return ev.entity_name(self._event)

    @property
    def at(self) -> datetime:
        """When it was recorded, in UTC."""
        return _time(self._event.at)

    @property
    def data(self) -> dict[str, Any]:
        """Its other fields, as plain JSON."""
        event = self._event
        data: dict[str, Any] = msgspec.json.decode(without_notes(msgspec.json.encode(event)))
        for hidden in (
            "type",
            "entity",
            "at",
            "secret",
            "queued_as",
            "trace_context",
            "key",
            "aside",
            "passed_over",
            "last_kept",
            "boundary",
            "unfinished",
            "seconds",
        ):
            data.pop(hidden, None)
        if isinstance(event, ev.RunCreated | ev.ChildCreated | ev.StepCreated):
            data["args"].pop(NOTE_KEY, None)
        if isinstance(event, ev.StepCompleted | ev.RunCompleted | ev.ChildCompleted):
            data.setdefault("result", None)
        if isinstance(event, ev.HookReceived) and event.message in self._rejected:
            data["rejected"] = self._rejected[event.message]
        return data

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and (self.position, self._event) == (other.position, other._event)

    def __hash__(self) -> int:
        return self.position

    def __repr__(self) -> str:
        return f"<Event {self.position} {self.type} {self.entity} {self.data}{' duplicate' * self.duplicate}>"


@dataclass(frozen=True, kw_only=True, slots=True)
class DataVersion:
    """One version of a run's document, as `run.data()` and `run.history()` give it."""

    data: Json
    version: str
    ordinal: int
    """Counts from 1 within one version."""
    latest: bool
    etag: str
    """It differs for each version, so it can serve as an HTTP `ETag`."""
    at: datetime


@dataclass(frozen=True, kw_only=True, slots=True)
class Chunk:
    """One value that a run has emitted, as `run.stream()` gives it."""

    index: int
    """Its place in the stream, counted from 0."""
    value: Any
    call: int
    """One number for each step call; 0 for the body."""
    execution: int
    """Rises each time that call runs, so a reader can drop what a broken attempt wrote."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Diagram:
    """A machine's shape. The first state is the initial one."""

    states: tuple[str, ...]
    finals: tuple[str, ...]
    edges: tuple[tuple[str, str, str], ...]
    """Source, target and label."""


def summary_of(row: RunRow, codec: Codec) -> Summary:
    return Summary() if row.summary == NULL else codec.unpack(row.summary, _SUMMARY)


def pauses_on(row: RunRow, pauses: Pauses) -> list[str]:
    """What is paused and holds the run: itself, its workflow, or steps."""
    names = dict.fromkeys([workflow_pause(row.workflow), *row.held])
    held_by = ["the run"] * row.paused + [name for name in names if name in pauses.paused]
    return [] if row.status.finished else held_by


def info_of(
    row: RunRow,
    nodes: Sequence[NodeRow],
    codec: Codec,
    ending: ev.Event | None = None,
    pauses: Pauses = NO_PAUSES,
) -> RunInfo:
    """`nodes` are those alive. `ending` is for `RunInfo.failure`."""
    summary = summary_of(row, codec)
    finished = row.status.finished
    waiting_on = [] if finished else summary.waiting_on
    owned = not finished and any(node.id == row.owner for node in nodes)
    trial = next((node.trial for node in nodes if node.id == row.owner), None)
    if trial is not None and not finished and row.ready:
        waiting_on.insert(0, _TRIED if any(run == row.id for run, _ in trial.suspects) else _HELD)
    if row.deaths and not finished and row.owner is None and not row.ready and row.wake_at is not None:
        waiting_on.insert(0, _VERDICT)
    if not finished and row.damage is not None and not owned:
        waiting_on = [f"repair: {row.damage.reason}"]
    elif not finished and not owned:
        if not any(definition_name(row.workflow, row.version) in node.definitions for node in nodes):
            waiting_on.insert(0, f"a worker: no live node has version {row.version} of {row.workflow}")
        if not row.turn and row.wake_at is not None:
            delayed = row.wake_at > row.created_at and not row.inbox_head
            waiting_on += (
                [f"its start, at {moment(row.wake_at)}"]
                if delayed
                else []
                if waiting_on
                else ["a worker with room"]
            )
    for step in () if finished else summary.remote_steps:
        if not any(step in node.remote_steps for node in nodes):
            waiting_on.insert(0, f"a worker: no live node lists the remote step {step}")
    paused = pauses_on(row, pauses)
    waiting_on[:0] = [f"a resume: {name} is paused" for name in paused]
    info = RunInfo(
        id=row.id,
        workflow=row.workflow,
        version=row.version,
        status=row.status,
        state=row.state,
        key=row.key,
        labels=row.labels,
        attributes=row.attributes,
        parent=row.parent,
        owner=row.owner if owned else None,
        waiting_on=tuple(waiting_on),
        error=summary.error,
        created_at=_time(row.created_at),
        updated_at=_time(row.updated_at),
        finished_at=None if row.finished_at is None else _time(row.finished_at),
        wake_at=None if finished or row.wake_at is None or row.is_stand_in else _time(row.wake_at),
        paused=bool(paused),
        forked_from=row.forked_from,
    )
    object.__setattr__(info, "_ending", ending)
    return info


def events_shown(log: Sequence[ev.Event], first: int = 1) -> list[Event]:
    rejected = {event.message: event.reason for event in log if type(event) is ev.PayloadRejected}
    marked = zip(log, history.copies(log, first), strict=True)
    return [Event(position, event, copy, rejected) for position, (event, copy) in enumerate(marked, first)]


def version_of(row: DataRow, data: Json, run: RunRow) -> DataVersion:
    version = ".".join(map(str, row.version))
    latest = run.data is not None and run.data.latest == row.number
    etag = f"{version}-{row.ordinal}-{int(run.created_at * 1000):x}"
    return DataVersion(
        data=data, version=version, ordinal=row.ordinal, latest=latest, etag=etag, at=_time(row.at)
    )


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
