"""The data that all simulated nodes share: the memory store's tables, with a past and a choice of log."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import attrs

from perdure.core.codec import Codec
from perdure.core.ledger import requests as q
from perdure.core.ledger.commit import RULES
from perdure.core.ledger.queries import Query, Stored
from perdure.core.ledger.records import LogRow, MailRow, RunRow
from perdure.core.ledger.tables import LOG, MAIL, NODES, RUNS
from perdure.core.ledger.transaction import RowCache
from perdure.core.log import packing
from perdure.core.log.events import Event, HookReceived
from perdure.sim.fold import Fold
from perdure.sim.keys import Calls, Keys
from perdure.sim.unfenced import UNFENCED_RULES
from perdure.storage.memory import MemoryTables, _decode

T = TypeVar("T")
LogKind: TypeAlias = Literal["append-only", "mint-ordered"]

_REMEMBERED = 6
"""Commits that a stale read can be behind."""


@attrs.define
class Life:
    """One run, as the simulation has seen it committed. `continue_as_new` empties its log."""

    row: RunRow
    fold: Fold
    calls: Calls
    events: list[Event] = attrs.Factory(list)
    minted: list[int] = attrs.Factory(list)
    """For each event, when its writer made it."""


@attrs.define
class Change:
    """What one commit did to one run."""

    life: Life
    before: RunRow | None
    events: list[Event] = attrs.Factory(list)
    mail: list[MailRow] = attrs.Factory(list)

    @property
    def is_fork(self) -> bool:
        """The commit made the run as a fork, so its events are its original's and nothing new."""
        return self.before is None and self.life.row.forked_from is not None


class Database(MemoryTables):
    def __init__(self, clock: Callable[[], float], codec: Codec, fence: bool, log: LogKind) -> None:
        super().__init__(clock)
        self.codec, self.fence, self.mint_ordered = codec, fence, log == "mint-ordered"
        self.lives: dict[str, Life] = {}
        self.keys = Keys()
        self.version = 0
        self.mint = itertools.count().__next__
        self._posted: dict[str, int] = {}
        self._past: deque[list[tuple[Any, Any, Any]]] = deque(maxlen=_REMEMBERED)

    def commit_as(
        self, requests: Sequence[q.Request[Any]], cache: RowCache, minted: int
    ) -> tuple[q.Committed, list[Change]]:
        committed = self.commit(requests, cache, RULES if self.fence else UNFENCED_RULES)
        self.version += 1
        self._past.append(self._undo)
        for request in requests:
            if isinstance(request, q.Post):
                self._posted.setdefault(request.id, minted)
        return committed, self._changes(minted)

    def read_as_of(self, version: int, query: Query[T]) -> T:
        """Answers as of an earlier commit, or of the earliest that it remembers."""
        undone = [_rewind(undo) for undo in itertools.islice(reversed(self._past), self.version - version)]
        try:
            return self.read(query)
        finally:
            for redo in reversed(undone):
                _rewind(redo)

    def log(self, life: Life, length: int | None = None) -> list[Event]:
        """The run's events, or the first `length` that were committed, in the order that a reader gets."""
        events = life.events[:length]
        if not self.mint_ordered or life.row.machine:
            return events
        return [events[index] for index in sorted(range(len(events)), key=life.minted.__getitem__)]

    def show(self, stored: Stored, events: Sequence[Event]) -> None:
        """Puts these in place of the log that was read."""
        stored.log = [LogRow(stored.row.seq, len(events), self.codec.pack(events))]

    def node_ids(self) -> list[str]:
        return [id for (id,) in self._rows[NODES].records]

    def _changes(self, minted: int) -> list[Change]:
        runs, log = self._rows[RUNS], self._rows[LOG]
        changes: dict[int, Change] = {}
        for key in dict.fromkeys(key for rows, key, _ in self._undo if rows is runs):
            if key not in runs.records:
                self.lives = {id: life for id, life in self.lives.items() if life.row.seq != key[0]}
                continue
            [row] = _decode(RUNS, [runs.records[key]])
            life = self.lives.get(row.id)
            if life is None or life.row.seq != row.seq:
                life = self.lives[row.id] = Life(row, Fold(row.machine), Calls(self.keys))
                changes[row.seq] = Change(life, None)
            else:
                changes[row.seq], life.row = Change(life, life.row), row
        written = {key for rows, key, _ in self._undo if rows is log and key in log.records}
        for entry in _decode(LOG, [log.records[key] for key in sorted(written)]):
            change, events = changes[entry.run], packing.unpack(entry.events, self.codec)
            life = change.life
            if entry.position == len(events) and life.events:
                life.fold, life.events, life.minted = Fold(life.row.machine), [], []
                life.calls = Calls(self.keys)
            change.events += events
            for event in events:
                made = self._posted.get(event.message, minted) if isinstance(event, HookReceived) else minted
                life.events.append(event)
                life.minted.append(max(made, life.minted[0]) if life.minted else made)
        inbox = self._rows[MAIL]
        posted = {key for rows, key, _ in self._undo if rows is inbox and key in inbox.records}
        for mail in _decode(MAIL, [inbox.records[key] for key in sorted(posted)]):
            changes[mail.run].mail.append(mail)
        return list(changes.values())


def _rewind(undo: list[tuple[Any, Any, Any]]) -> list[tuple[Any, Any, Any]]:
    """Returns what would take the tables forward again."""
    return [(rows, key, rows.set(key, record)) for rows, key, record in reversed(undo)]
