"""Checks that nothing meant for a deleted run reaches a later run of the same id.

The store finds runs by id. These checks go by `Life`, of which each run has its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from perdure.core.ledger import requests as q
from perdure.core.log import events as ev
from perdure.core.messages import Kind
from perdure.sim.database import Change, Database, Life
from perdure.sim.invariants import label


class Identities:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._parents: dict[int, Life | None] = {}
        """By each child's `seq`, the run that started it."""
        self._awaited: dict[tuple[int, int], list[Life]] = defaultdict(list)
        """By a parent's `seq` and entity, the runs that it started or joined for that call."""
        self._read: set[tuple[str, int]] = set()

    def read(self, node: str, seq: int) -> None:
        """The node has read this run's log."""
        self._read.add((node, seq))

    def check(
        self,
        node: str,
        requests: Sequence[q.Request[Any]],
        outcomes: Sequence[Any],
        changes: Sequence[Change],
    ) -> Iterator[str]:
        """Describes each mistaken identity in one commit. The changes' events have been folded."""
        lives = self._database.lives
        for change in changes:
            if change.before is None and (parent := change.life.row.parent) is not None:
                self._parents[change.life.row.seq] = lives.get(parent)
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(request, q.Append) and isinstance(outcome, q.Appended) and request.run in lives:
                for start in request.extras.starts if request.extras else ():
                    self._note_start(lives[request.run], start)
        deleted = {request.run for request in requests if isinstance(request, q.Delete)}
        for change in changes:
            yield from self._check_events(node, change)
            if change.life.row.parent not in deleted:  # else the parent's last writes left no trace
                yield from self._check_cancels(change, changes)

    def _note_start(self, parent: Life, start: q.Create) -> None:
        lives, call = self._database.lives, (parent.row.id, start.entity)
        if start.id in lives:
            found = [lives[start.id]]
        else:  # it joined the holder of a key
            found = [life for life in lives.values() if call in life.row.watchers]
        self._awaited[parent.row.seq, start.entity] += found

    def _check_events(self, node: str, change: Change) -> Iterator[str]:
        row = change.life.row
        for event in () if change.is_fork else change.events:
            if isinstance(event, ev.RunRetried) and (node, row.seq) not in self._read:
                yield f"{node} retried {label(row)}, having read only an earlier run of that id"
            elif isinstance(event, ev.ChildCompleted | ev.ChildFailed) and not _is_refusal(event):
                children = self._awaited[row.seq, event.entity]
                awaited = [child for child in children if (row.id, event.entity) in child.row.watchers]
                if awaited and not any(map(self._has_ended, awaited)):
                    yield f"{label(row)} took another run's ending for that of {label(awaited[-1].row)}"

    def _has_ended(self, life: Life) -> bool:
        deleted = self._database.lives.get(life.row.id) is not life
        return deleted or life.fold.retried or life.fold.ending is not None

    def _check_cancels(self, change: Change, changes: Sequence[Change]) -> Iterator[str]:
        """A cancel with no message id is a parent's, so the commit must have written to that parent."""
        row = change.life.row
        from_parent = any(mail.kind == Kind.CANCEL and not mail.id for mail in change.mail)
        if from_parent and not any(other.life is self._parents.get(row.seq) for other in changes):
            yield f"{label(row)} was cancelled as the child of a run that did not start it"


def _is_refusal(event: ev.Event) -> bool:
    """A start that clashes with another run's id fails its call at once."""
    return isinstance(event, ev.ChildFailed) and "Duplicate" in str(event.error).partition(":")[0]
