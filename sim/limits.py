"""Checks that no limit or rate is exceeded. It counts from the logs, and not from the store's own tallies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from perdure.core.ledger import requests as q
from perdure.core.ledger.records import LIMIT_KIND
from perdure.core.log import events as ev
from perdure.sim.database import Change, Database, Life
from perdure.sim.invariants import label

_RUN = 0
"""The entity that stands for a whole run."""
_STEP_STOPS = (ev.StepCompleted, ev.StepFailed, ev.StepRetrying, ev.StepCancelled)


class _Holder(NamedTuple):
    life: Life
    entity: int
    epoch: int

    def stopped_by(self, change: Change) -> bool:
        row = change.life.row
        if change.life is not self.life:
            return False
        if row.ending or any(isinstance(event, ev.RunCreated | ev.RunRewound) for event in change.events):
            return True
        if self.entity == _RUN:
            return False
        # A step whose node has lost the run may still be running, but nothing could stop it.
        taken_away = row.owner is None or row.epoch != self.epoch
        return taken_away or any(
            isinstance(event, _STEP_STOPS) and event.entity == self.entity for event in change.events
        )


class Limits:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._holders: dict[str, list[_Holder]] = defaultdict(list)
        self._starts: dict[str, list[float]] = defaultdict(list)
        self._sizes: dict[str, int] = {}
        """What `set_limit` has given each line."""

    def check(
        self, requests: Sequence[q.Request[Any]], outcomes: Sequence[Any], changes: Sequence[Change]
    ) -> Iterator[str]:
        """Describes each start in one commit that went past a limit or a rate."""
        lives = self._database.lives
        for holders in self._holders.values():
            holders[:] = [
                holder
                for holder in holders
                if lives.get(holder.life.row.id) is holder.life and not any(map(holder.stopped_by, changes))
            ]
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(request, q.CompareAndSet) and request.note.kind == LIMIT_KIND and outcome:
                self._sizes[request.note.name] = 0 if request.remove else int(bytes(request.note.value))
            elif isinstance(request, q.Append) and isinstance(outcome, q.Appended) and request.extras:
                self._withdraw(request, request.extras.returned)
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(request, q.Append) and isinstance(outcome, q.Appended) and request.extras:
                for ask in request.extras.permit_requests:
                    for gate in ask.gates if ask.entity in outcome.granted else ():
                        yield from self._admit(gate, _Holder(lives[request.run], ask.entity, request.epoch))

    def _withdraw(self, request: q.Append, steps: Sequence[int]) -> None:
        """A step whose start was stored, though its node was not told so, is paused without having run."""
        for holders in self._holders.values() if request.paused or request.held else ():
            holders[:] = [
                each
                for each in holders
                if each.life.row.id != request.run or each.entity == _RUN or each.entity not in steps
            ]

    def _admit(self, gate: q.Gate, new: _Holder) -> Iterator[str]:
        size = self._sizes.get(gate.line) or gate.size
        who = label(new.life.row) if new.entity == _RUN else f"step #{new.entity} of {label(new.life.row)}"
        if gate.per:
            now, starts = self._database.now, self._starts[gate.name]
            starts[:] = [*(start for start in starts if start + gate.per > now), now]
            if len(starts) > size:
                yield f"{who} made {len(starts)} starts in {gate.per:g} s, under a rate of {size}"
            return
        holders = self._holders[gate.name]
        others = [each for each in holders if each.life is not new.life or each.entity != new.entity]
        asked_again, holders[:] = len(others) < len(holders), [*others, new]
        if len(holders) > size and not asked_again:
            yield f"{who} made {len(holders)} at once, under a limit of {size}"
