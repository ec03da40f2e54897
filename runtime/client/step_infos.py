"""`run.steps()`: a run's calls of steps and children, as its log tells of them."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias, get_args

import msgspec

from perdure.actors.node import Node
from perdure.client import logs
from perdure.core import checks
from perdure.core.call_note import without_note
from perdure.core.errors import Invalid, NotFound
from perdure.core.failures import Failure
from perdure.core.ledger.mail import no_run
from perdure.core.ledger.records import RunRow
from perdure.core.log import events as ev
from perdure.core.log import history
from perdure.core.run.replay import events_of
from perdure.core.values import without_notes

StepStatus: TypeAlias = Literal["pending", "running", "retrying", "completed", "failed", "cancelled"]

_STATUS_AFTER: dict[type[ev.Event], StepStatus] = {
    ev.StepRetrying: "retrying",
    ev.StepCompleted: "completed",
    ev.StepFailed: "failed",
    ev.StepCancelled: "cancelled",
    ev.ChildCompleted: "completed",
    ev.ChildFailed: "failed",
    ev.ChildCancelled: "cancelled",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class StepInfo:
    """One call of a step or a child. Its values are plain JSON."""

    id: str
    """As in "step-3" or "child-4". `rewind` and `fork` take it."""
    name: str
    status: StepStatus
    attempts: int = 0
    """How many have begun. It is 0 for a result that a rewind has kept."""
    arguments: dict[str, Any]
    result: Any = None
    error: str | None = None
    """The type and message of its last failure, unless it has completed since."""
    traceback: str | None = None
    child: str | None = None
    """The id of a child's run."""
    spawned: bool = False
    """It is an independent run, which the body did not wait for and a rewind does not undo."""
    started_at: datetime | None = None
    finished_at: datetime | None = None


class Call(msgspec.Struct, gc=False):
    """What a `StepInfo` is made from, and the positions of the events that have its values."""

    created: ev.StepCreated | ev.ChildCreated
    created_at: int
    status: StepStatus = "pending"
    attempts: int = 0
    child: str | None = None
    started: float | None = None
    finished: float | None = None
    outcome_at: int = 0

    @property
    def spawned(self) -> bool:
        return isinstance(self.created, ev.ChildCreated) and self.created.detached

    @property
    def info(self) -> StepInfo:
        """Without its values. It is made on demand, since a long log has many calls and few are shown."""
        created = self.created
        return StepInfo(
            id=ev.entity_name(created),
            name=created.name if isinstance(created, ev.StepCreated) else created.workflow,
            status=self.status,
            attempts=self.attempts,
            arguments={},
            child=self.child,
            spawned=self.spawned,
            started_at=_time(self.started),
            finished_at=_time(self.finished),
        )


def calls_in(entries: Iterable[history.Entry], *, ended: bool = False) -> dict[int, Call]:
    """By entity. It passes over copies. With `ended`, the run's ending cuts the open ones short."""
    calls: dict[int, Call] = {}
    for position, event in entries:
        if (call := calls.get(event.entity)) is not None:
            if call.finished is None:
                _advance(call, position, event)
        elif type(event) is ev.StepCreated:
            calls[event.entity] = Call(event, position)
        elif type(event) is ev.ChildCreated:
            calls[event.entity] = Call(event, position, "running", 1, event.id, event.at)
        elif ended and type(event) in ev.ENDINGS:  # what a late writer has put behind it had no effect
            break
        elif type(event) is ev.Reopened:
            for each in event.retried.unfinished or ():
                if each.entity in calls:  # else a later rewind has set it aside
                    calls[each.entity].status = "pending"
    for call in calls.values() if ended else ():
        if call.finished is None:
            call.status = "completed" if call.spawned else "cancelled"
    return calls


def _advance(call: Call, position: int, event: ev.Event) -> None:
    if type(event) is ev.StepStarted:
        call.status, call.attempts, call.started = "running", event.attempt, call.started or event.at
    elif type(event) is ev.ChildStarted:
        call.child = event.id
    elif (status := _STATUS_AFTER.get(type(event))) is not None:
        call.status, call.finished = status, None if status == "retrying" else event.at
        if status == "completed" or getattr(event, "error", None):
            call.outcome_at = position


def find(calls: dict[int, Call], id: object, run: str) -> Call:
    wanted = checks.text(id, "a step's id").strip().lower()
    if found := next((call for call in calls.values() if ev.entity_name(call.created) == wanted), None):
        return found
    named = [call.info.id for call in calls.values() if call.info.name == id]
    hint = f"the calls of {id!r} are {', '.join(named[:10])}" if named else "run.steps() lists them"
    raise NotFound(f"run {run!r} has no step or child with the id {id!r}; {hint}")


async def with_values(node: Node, row: RunRow, calls: Sequence[Call]) -> list[StepInfo]:
    """Reads only the pages of the log that it needs. Raises `LogReplaced`."""
    wanted = sorted({at for call in calls for at in (call.created_at, call.outcome_at) if at}, reverse=True)
    values: dict[int, dict[str, Any]] = {0: {}}
    while wanted:
        async with contextlib.aclosing(logs.pages(node, row, wanted[-1] - 1)) as pages:
            events = events_of(page := await anext(pages), node.codec)
        while wanted and wanted[-1] <= page[-1].position:
            position = wanted.pop()
            values[position] = _values_of(events[position - page[-1].position - 1])
    return [replace(call.info, **values[call.created_at], **values[call.outcome_at]) for call in calls]


def _values_of(event: ev.Event) -> dict[str, Any]:
    if isinstance(event, ev.StepCreated | ev.ChildCreated):
        return {"arguments": without_note(event.args)}
    if isinstance(event, ev.StepCompleted | ev.ChildCompleted):
        return {"result": msgspec.json.decode(without_notes(event.result))}
    error: Failure = getattr(event, "error")  # noqa: B009 - each of the other events has one
    return {"error": str(error), "traceback": error.traceback or None}


async def listed(
    node: Node, run: str, status: str | None, name: str | None, after: str | None, limit: int | None
) -> list[StepInfo]:
    if status is not None and (status := str(status).strip().lower()) not in get_args(StepStatus):
        raise Invalid(f"status must be one of {', '.join(get_args(StepStatus))}; got {status!r}")
    name = None if name is None else checks.text(name, "name")
    limit = None if limit is None else checks.whole(limit, "limit", least=0)
    while (found := await logs.read(node, run)) is not None:
        calls = calls_in(history.effective(found.log), ended=found.row.status.finished)
        first = 0 if after is None else find(calls, after, run).created_at
        chosen = [
            call
            for call in calls.values()
            if call.created_at > first
            and status in (None, call.status)
            and (name is None or name == call.info.name)
        ]
        with contextlib.suppress(logs.LogReplaced):
            return await with_values(node, found.row, chosen[:limit])
    raise no_run(run)


def _time(at: float | None) -> datetime | None:
    return None if at is None else datetime.fromtimestamp(at, UTC)
