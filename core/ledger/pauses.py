"""Pausing: of one run, in its row; of a workflow or a step, in one note that every node keeps a copy of.

A run that a workflow's or a step's pause has held is tagged with that pause, and is not due. Resuming puts
the pause on a list, from which nodes wake those runs a batch at a time.
"""

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from perdure.core.errors import Error, WrongState
from perdure.core.ledger import lookups, mail
from perdure.core.ledger.records import PAUSES_NOTE, NoteRow, Pauses, RunRow, pauses_in
from perdure.core.ledger.requests import PauseName, PauseRun, WakeHeld
from perdure.core.ledger.transaction import Transaction

_BATCH = 250


def pause_run(tx: Transaction, request: PauseRun) -> Error | None:
    row = tx.runs.get(request.run)
    if row is None:
        return mail.no_run(request.run)
    if row.ending or row.is_stand_in:
        state = row.status if row.status.finished else "set aside" if row.is_stand_in else "finished"
        return WrongState(f"run {row.id!r} is {state}, so it cannot be paused or resumed")
    if row.paused == request.paused:
        return None
    with tx.retagging(row):
        row.paused = request.paused
    row.resumed_at = row.resumed_at if row.paused else tx.now
    tx.runs.put(row)
    if row.owner is not None or row.gated or not row.paused:  # else its next turn is soon enough to learn
        tx.notify_owner(row)
    return None


def pause_name(tx: Transaction, request: PauseName) -> int:
    pauses = pauses_in(tx.notes.get(PAUSES_NOTE, expected=False))
    if request.paused != (request.name in pauses.paused):
        pauses.waking[:] = [name for name in pauses.waking if name != request.name]
        if request.paused:
            pauses.paused[request.name] = tx.now
        else:
            del pauses.paused[request.name]
            pauses.resumed[request.name] = tx.now
            pauses.waking.append(request.name)
        _store(tx, pauses)
        return pauses.revision + 1
    return pauses.revision


def wake_held(tx: Transaction, request: WakeHeld) -> bool:
    pauses = pauses_in(tx.notes.get(PAUSES_NOTE))
    if not pauses.waking:
        return False
    name = pauses.waking[0]
    found = tx.look_up(lookups.held_runs, name, _BATCH)
    woken = tx.runs.adopt(found, lambda row: name in row.held, skip_locked=True)
    for row in woken:
        with tx.retagging(row):
            row.held = ()
        tx.notify_owner(row)
    if not any(name in row.held for row in found):  # a damaged row is still tagged, and holds nothing
        del pauses.waking[0]
        _store(tx, pauses)
    return bool(woken or (pauses.waking and name not in pauses.waking))


def hold(tx: Transaction, row: RunRow, names: tuple[str, ...]) -> None:
    """Follows a turn. A node that has not yet heard of a resume must not put the run to sleep for good."""
    paused = pauses_in(tx.notes.get(PAUSES_NOTE)).paused if names else {}
    with tx.retagging(row):
        row.held = tuple(name for name in names if name in paused)
    if row.held != names:
        tx.make_due(row)
        tx.notices.notes = True  # or the node would hold the run again, and again, until its next poll


def _store(tx: Transaction, pauses: Pauses) -> None:
    revision = pauses.revision + 1
    tx.notes.put(
        NoteRow(*PAUSES_NOTE, revision, Raw(msgspec.json.encode(replace(pauses, revision=revision))))
    )
    tx.notices.notes = True
