"""Turns a finished turn into the `Append` that stores it, with the status and wake time that follow."""

from itertools import islice

from msgspec import Raw
from msgspec.structs import replace

from perdure.core.codec import Codec
from perdure.core.ledger.records import Boxed, RunRow, Summary
from perdure.core.ledger.requests import NOW, Append, Finish
from perdure.core.log import events as ev
from perdure.core.log import packing
from perdure.core.run import pausing
from perdure.core.run.state import LogCursor, cursor_at
from perdure.core.run.turn import Turn
from perdure.core.status import Status

_REMOTE_LOOKED_AT = 10
_MAX_ROW_BYTES = 64 * 1024 * 1024


def is_active(turn: Turn) -> bool:
    """Whether the run has work that would be lost with this process: an attempt, or a reaction to store."""
    decision = turn.decision
    return bool(
        len(turn.inputs.running) > len(decision.drop)
        or decision.start
        or turn.effects.ready
        or turn.state.settling
        or decision.claims
        or decision.permit_requests
        or decision.unapplied
        or turn.restarts
    )


def status_and_wake_time(turn: Turn) -> tuple[Status, float | None]:
    """An active run needs a node at once. Any other needs one at its earliest deadline, if it has any."""
    decision, effects = turn.decision, turn.effects
    if decision.ending is not None:
        return ev.ENDINGS[type(decision.ending)], None
    active, mutex = is_active(turn), turn.state.behaviour.busy
    busy = active if mutex is None else mutex
    status = Status.PENDING if not effects.open.started else Status.BUSY if busy else Status.WAITING
    decision.timers_wait = turn.pausing and turn.timers_wait
    return status, NOW if active else None if decision.timers_wait else effects.timers.earliest()


def append_of(turn: Turn) -> Append | None:
    """`None` if the turn has changed nothing."""
    state, decision, inbox = turn.state, turn.decision, turn.inputs.inbox
    cursor, behaviour, codec = state.cursor, state.behaviour, state.codec
    if changes := state.document.changes:
        state.document.changes = []
        turn.extras.data = [replace(change, value=codec.pack(Boxed(change.value))) for change in changes]
    status, wake_at = status_and_wake_time(turn)
    waiting_on = [] if decision.ending else _waiting_on(turn)
    held = pausing.held_by(turn) if turn.pausing and decision.ending is None else ()
    shown = status, wake_at, held, *waiting_on
    if shown == cursor.shown and not (
        decision.events or decision.taken or decision.cancel or turn.written or inbox
    ):
        return None
    cursor.shown = shown
    request = _append(cursor, _log_rows(decision.events, codec), turn.marks, status, wake_at)
    request.ordered, request.extras, request.held = turn.ordered, turn.written, held
    if inbox:
        request.inbox_read, request.last_mail = inbox[-1].number, inbox[-1]
    if turn.reacted is not None:
        request.settled = 0 if turn.restarts else turn.reacted
        request.acquitted = cursor.suspected and not any(
            step.crashes for step in turn.effects.open.steps.values()
        )
    if state.machine:
        request.state, request.snapshot, request.recall = behaviour.state, state.snapshot(), behaviour.recall
    if decision.ending is not None:
        _finish(request, decision.ending, len(decision.events), codec, turn.inputs.observed)
    elif waiting_on:
        steps = islice(turn.effects.open.steps.values(), _REMOTE_LOOKED_AT)
        remote = tuple({step.name: None for step in steps if step.remote and step.running})
        request.summary = codec.pack(Summary(waiting_on, None, remote))
    return request


def ending_of(row: RunRow, ending: ev.Event, codec: Codec, *, observed: bool) -> Append:
    """An append that ends the run with no turn of its behaviour. The log may have that ending already."""
    events = [] if row.ending else [ending]
    request = _append(cursor_at(row), _log_rows(events, codec), [], ev.ENDINGS[type(ending)], None)
    request.snapshot, request.recall, request.state = row.snapshot, row.recall, row.state
    _finish(request, ending, len(events), codec, observed)
    return request


def _waiting_on(turn: Turn) -> list[str]:
    state = turn.state
    lines = state.behaviour.waiting_on() + turn.effects.waiting_on(state.in_line)
    if state.cancelling and (step := turn.effects.open.steps.get(min(state.cancelling))) is not None:
        lines.insert(0, f"cancelled step {step.name} to stop")
    if state.settling:
        name = turn.effects.open.steps[min(state.settling)].name
        lines.insert(0, f"the database of step {name}, to learn whether it has committed")
    return lines


def _append(
    cursor: LogCursor, rows: list[tuple[int, Raw]], marks: list[int], status: Status, wake_at: float | None
) -> Append:
    return Append(
        cursor.run, cursor.seq, cursor.owner, cursor.epoch, cursor.head, cursor.turn, cursor.generation,
        rows, marks, status, wake_at, cursor.settled, cursor.inbox_read, paused=cursor.paused,
    )  # fmt: skip


def _log_rows(events: list[ev.Event], codec: Codec) -> list[tuple[int, Raw]]:
    if not events:
        return []
    blob, half = packing.pack(events, codec), len(events) // 2
    if len(blob) <= _MAX_ROW_BYTES or not half:
        return [(len(events), blob)]
    return _log_rows(events[:half], codec) + _log_rows(events[half:], codec)


def _finish(request: Append, ending: ev.Event, events: int, codec: Codec, observed: bool) -> None:
    failed = ending if isinstance(ending, ev.RunFailed) else None
    request.finish = Finish(
        request.head + events, keep=failed is not None and failed.setback is None, owed=observed
    )
    if failed is not None:
        request.summary = codec.pack(Summary(error=str(failed.error)))
