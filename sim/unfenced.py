"""The unfenced mode, all of it: a store that takes a late writer's append, and a turn that can bear that.

No shipped store works like this. The simulator does, to show that replay does not depend on the fence.
"""

from msgspec.structs import replace

from perdure.core.errors import Error
from perdure.core.ledger import appends, endings, starts
from perdure.core.ledger import requests as q
from perdure.core.ledger.commit import RULES, Rules
from perdure.core.ledger.records import RunRow
from perdure.core.ledger.transaction import Transaction
from perdure.core.log import events as ev
from perdure.core.log import spans
from perdure.core.run.turn import Turn


class UnfencedTurn(Turn):
    """Its events may land behind others that it has not seen, so the behaviour sees them only once they have
    committed in place. Until then the turn must look among its own events for what it has done.
    """

    __slots__ = ()

    def apply(self, event: ev.Event) -> None:
        self.decision.unapplied += (event,)

    def started(self) -> bool:
        return super().started() or self._has_recorded(ev.RunStarted)

    def stopping(self) -> bool:
        return super().stopping() or self._has_recorded(ev.StopRequested)

    def child(self, entity: int) -> ev.ChildCreated | None:
        child = super().child(entity)
        for event in self.decision.unapplied:
            if event.entity == entity and isinstance(event, ev.ChildCreated):
                child = event
            elif event.entity == entity and isinstance(event, ev.ChildStarted) and child is not None:
                child = replace(child, id=event.id)
        return child

    def _has_recorded(self, kind: type[ev.Event]) -> bool:
        return any(type(event) is kind for event in self.decision.unapplied)


def _append(tx: Transaction, request: q.Append) -> q.Appended | q.Refused:
    if (row := appends.row_of(tx, request)) is None:
        return q.Refused("lost")
    if appends.is_current(row, request):
        outcome = appends.write_turn(tx, row, request)
        # A disposal that was first written behind the head has left its token in place.
        starts.free_names(tx, row, [name for name, hook in row.names.items() if spans.holds(row.ended, hook)])
        return outcome
    # Continuing as new and retrying both open the run afresh, so a write across them would be no copy.
    restarts = request.extras is not None and request.extras.restart is not None
    if restarts or row.generation != request.generation or request.epoch < row.reopened:
        return appends.refusal_of_stale(row, request)
    return appends.must_wait(tx, row, request) or _append_behind(tx, row, request)


def _append_behind(tx: Transaction, row: RunRow, request: q.Append) -> q.Appended:
    """A late writer changes no status, and takes no token or permit. The owner is told to read the log."""
    outcome = q.Appended(behind=True)
    extras = q.Extras() if row.ending or request.extras is None else request.extras
    appends.write_for_entities(tx, row, extras)
    appends.write_events(tx, row, request)
    if request.finish is not None and not row.ending:
        row.ending = row.head
    tx.notify_owner(row)
    for claim in extras.claims:
        if tx.names.get(claim.name) is not None:
            appends.claim_token(tx, row, claim)
    appends.write_to_others(tx, row, extras)
    tx.runs.put(row)
    return outcome


def _retry_run(tx: Transaction, request: q.RetryRun) -> Error | None:
    refusal = endings.retry_run(tx, request)
    for reopening in () if refusal else request.runs:
        if (row := tx.runs.get(reopening.run)) is not None:
            row.reopened = row.epoch
    return refusal


UNFENCED_RULES: Rules = {
    **RULES,
    q.Append: _append,
    q.RetryRun: _retry_run,
}
