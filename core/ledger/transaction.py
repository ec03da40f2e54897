"""A commit's view of the store: the rows that it knows, and one decision's working copy of them.

The copy remembers what the rules read, as guards, and what they write. It never waits. A row or a lookup
that is not known yet reads as empty and is noted as missing, and the decision is made again once it is there.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar, TypeVarTuple

from msgspec import Raw

from perdure.core.ledger import lookups
from perdure.core.ledger import tables as t
from perdure.core.ledger.damage import UNREADABLE, decode_record
from perdure.core.ledger.records import LogRow, PermitRow, RunRow, TagRow, TaskRow, tags_of
from perdure.core.ledger.requests import Appended, Create, Notices, PermitRequest
from perdure.core.ledger.tables import R, Record, Table, Tables
from perdure.core.ledger.write_set import Conflict, Records, RowName, Verb, Write, WriteSet

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Key = tuple[Any, ...]

_GENERATION_BYTES = 4 * 1024 * 1024
_BYTES_BESIDE_A_DOCUMENT = 600
_OWNER = t.RUNS.columns.index("owner")


class RowCache:
    """The rows of a node's recent commits, so that the usual commit loads nothing.

    When the newer of its two generations is full, the older is forgotten.
    """

    def __init__(self) -> None:
        self._newer: dict[RowName, Record] = {}
        self._older: dict[RowName, Record] = {}
        self._bytes = 0

    def get(self, name: RowName) -> Record | None:
        return self._newer.get(name) or self._older.get(name)

    def keep(self, records: Records) -> None:
        newer, older = self._newer, self._older
        for table, rows in records.items():
            for handle, record in rows.items():
                name = table, handle
                older.pop(name, None)
                if (replaced := newer.pop(name, None)) is not None:
                    self._bytes -= len(replaced[1]) + _BYTES_BESIDE_A_DOCUMENT
                if record and table is not t.MAIL and (table is not t.RUNS or record[0][_OWNER] is not None):
                    newer[name] = record
                    self._bytes += len(record[1]) + _BYTES_BESIDE_A_DOCUMENT
        if self._bytes > _GENERATION_BYTES:
            self._older = newer if self._bytes <= 2 * _GENERATION_BYTES else {}
            self._newer, self._bytes = {}, 0


class Known:
    """What a commit takes the store to hold. Any of it may be out of date, which the guards will show.

    A row stays as the commit first saw it until its guard fails, so no answer is older than its rows.
    """

    def __init__(self, cache: RowCache) -> None:
        self.cache = cache
        self.records: Records = defaultdict(dict)
        self.answers: dict[Hashable, list[Any]] = {}
        """To the lookups."""
        self.locked: set[RowName] = set()

    def learn(self, records: Records) -> None:
        for table, rows in records.items():
            self.records[table].update(rows)

    def correct(self, conflict: Conflict) -> None:
        self.learn(conflict.current)
        self.locked |= conflict.locked
        self.answers.clear()

    def is_locked(self, table: Table[Any], handle: Hashable) -> bool:
        return (table, handle) in self.locked


class Rows(Generic[R]):
    """The rows of one guarded table that the decision has touched, by their `Table.handle`."""

    __slots__ = ("_known", "_stored", "changed", "guards", "missing", "rows", "table")

    def __init__(self, table: Table[R], known: Known) -> None:
        self.table, self._known, self._stored = table, known, known.records[table]
        self.rows: dict[Hashable, R | None] = {}
        self.guards: dict[Hashable, Record | None] = {}
        self.changed: dict[Hashable, None] = {}
        self.missing: dict[Hashable, Record | None] = {}

    def get(self, handle: Hashable, *, expected: bool = True) -> R | None:
        """An unknown row that is not `expected` is taken to be absent, which saves loading it."""
        if handle in self.rows:
            return self.rows[handle]
        if handle in self._stored:
            record = self._stored[handle]
        elif (record := self._known.cache.get((self.table, handle))) is not None:
            self._stored[handle] = record
        elif expected:
            self.missing[handle] = None
        self.guards[handle] = record
        try:
            row = None if record is None else self.table.decode_one(record[1])
        except UNREADABLE:
            row = self.as_stored(handle)
        self.rows[handle] = row
        return row

    def as_stored(self, handle: Hashable) -> R | None:
        """A row that has been read, without this decision's changes."""
        return None if (record := self.guards[handle]) is None else decode_record(self.table, record)

    def adopt(
        self, found: Iterable[R], where: Callable[[R], object], *, skip_locked: bool = False
    ) -> list[R]:
        """The working copies that match `where`, of the rows that a lookup found or that have changed."""
        handles: dict[Hashable, None] = {}
        for row in found:
            handle = self.table.handle_of(row)
            if handle not in self._stored:
                # A row is nearly always stored as it would be encoded now. If not, its guard puts that right.
                self._stored[handle] = self.table.record(row)
            if not (skip_locked and self._known.is_locked(self.table, handle)):
                handles[handle] = None
        return [mine for handle in handles | self.changed if (mine := self.get(handle)) and where(mine)]

    def put(self, row: R) -> None:
        handle = self.table.handle_of(row)
        if handle not in self.rows:
            self.get(handle, expected=False)
        self.rows[handle], self.changed[handle] = row, None

    def drop(self, handle: Hashable) -> None:
        self.get(handle)
        self.rows[handle] = self.changed[handle] = None

    def writes(self) -> tuple[list[Write], dict[Hashable, Record | None]]:
        """Also returns the touched rows as they will then be."""
        table, width, after = self.table, len(self.table.key), self.guards.copy()
        by_verb: dict[Verb, list[Record]] = {"delete": [], "insert": [], "update": [], "rewrite": []}
        for handle in self.changed:
            row, old = self.rows[handle], after[handle]
            new = after[handle] = None if row is None else table.record(row)
            if old is not None and new is not None and old[0][0] == new[0][0]:
                if old[0] != new[0]:
                    by_verb["update"].append(new)
                elif old[1] != new[1]:
                    by_verb["rewrite"].append(new)
                continue
            if old is not None:  # with a new row too, a run's id has been used again under another `seq`
                by_verb["delete"].append((old[0][:width], b""))
            if new is not None:
                by_verb["insert"].append(new)
        return [Write(table, verb, records) for verb, records in by_verb.items() if records], after


def _rows_of(table: Table[R]) -> "functools.cached_property[Rows[R]]":
    def first_use(tx: "Transaction") -> Rows[R]:
        tx.touched.append(rows := Rows(table, tx.known))
        return rows

    return functools.cached_property(first_use)


class Transaction:
    nodes, names, receipts = _rows_of(t.NODES), _rows_of(t.NAMES), _rows_of(t.RECEIPTS)
    notes, gates, permits = _rows_of(t.NOTES), _rows_of(t.GATES), _rows_of(t.PERMITS)
    outbox, tasks = _rows_of(t.OUTBOX), _rows_of(t.TASKS)
    mail = _rows_of(t.MAIL)
    """Only for guards. Mail is written as a part of its run."""
    verbatim: tuple[Write, ...] = ()
    """The rows of a copied store, which are written as they are."""

    def __init__(self, known: Known, now: float, next_seq: int) -> None:
        self.known, self.now, self.next_seq = known, now, next_seq
        self.notices = Notices()
        self.new_runs: list[Create] = []
        self.runs = Rows(t.RUNS, known)
        self.touched: list[Rows[Any]] = [self.runs]
        self.missing_lookups: dict[Any, None] = {}
        # The other tables hold parts of runs. They need no guards, since a run's row changes with its parts.
        self._inserted: dict[Table[Any], dict[Any, dict[Key, Any]]] = defaultdict(dict)
        self._removed: dict[tuple[Table[Any], Verb], dict[Key, None]] = defaultdict(dict)
        # Permits are settled together, after all the requests.
        self.permit_requests: list[tuple[RunRow, PermitRequest, Appended]] = []
        self.returned: list[tuple[int, int]] = []
        self.ended_runs: list[int] = []
        self.evicted_runs: list[int] = []
        self.resized: list[str] = []
        self.writer = ""
        """The node whose turns are in the commit, if any are."""

    def look_up(
        self, lookup: Callable[[Tables, *Arguments], Awaitable[list[T]]], *arguments: *Arguments
    ) -> list[T]:
        """What one of `lookups` finds in the store, without this decision's changes. Change none of it."""
        if (answer := self.known.answers.get((lookup, arguments))) is None:
            self.missing_lookups[lookup, arguments] = None
        return answer or []

    def run_of(self, part: TaskRow | PermitRow) -> RunRow | None:
        """The stand-in for a damaged row knows only its run's `seq`."""
        if not part.run_id:
            found = self.look_up(lookups.run_with_seq, part.run)
            return next(iter(self.runs.adopt(found, lambda row: row.seq == part.run)), None)
        row = self.runs.get(part.run_id)
        return row if row is not None and row.seq == part.run else None

    def insert(self, table: Table[R], row: R) -> None:
        key = table.key_of(row)
        self._inserted[table].setdefault(key[0], {})[key] = row

    def inserted(self, table: Table[R], run: int) -> Iterable[R]:
        return self._inserted[table].get(run, {}).values()

    def delete(self, table: Table[Any], key: Key) -> None:
        self._inserted[table].get(key[0], {}).pop(key, None)
        self._removed[table, "delete"][key] = None

    def clear(self, table: Table[Any], run: int) -> None:
        """Deletes all of a run's rows in the table."""
        self._inserted[table].pop(run, None)
        self._removed[table, "clear"][run,] = None

    def log(self, row: RunRow, count: int, events: Raw) -> None:
        """Gives events their positions."""
        row.head += count
        self._inserted[t.LOG].setdefault(row.seq, {})[row.seq, row.head] = LogRow(row.seq, row.head, events)

    @contextlib.contextmanager
    def retagging(self, row: RunRow) -> Iterator[None]:
        """Makes the run's tags follow what the block changes in its row."""
        before = dict.fromkeys(tags_of(row))
        yield
        after = dict.fromkeys(tags_of(row))
        for tag in before | after:
            if tag not in after:
                self.delete(t.TAGS, (tag, row.seq))
            elif tag not in before:
                self.insert(t.TAGS, TagRow(tag, row.seq))

    def make_due(self, row: RunRow) -> None:
        if row.wake_at is None or row.wake_at > self.now:
            row.wake_at = self.now
        row.ready = True
        if row.owner is None:
            self.notices.due = True
        self.runs.put(row)

    def notify_owner(self, row: RunRow) -> None:
        """Makes the run due, and has its owner read what was written for it."""
        self.make_due(row)
        row.needs_read = True
        if row.owner is not None:
            self.notices.needs_read.append(row.id)

    def missing_rows(self) -> Records:
        return {rows.table: rows.missing for rows in self.touched if rows.missing}

    def guards(self) -> Records:
        return {rows.table: rows.guards for rows in self.touched if rows.guards}

    def write_set(self) -> tuple[WriteSet, Records]:
        """Also returns the guarded rows as they will be once it is applied."""
        writes = [Write(*what, [(key, b"") for key in keys]) for what, keys in self._removed.items()]
        guards: Records = {}
        after: Records = {}
        for rows in self.touched:
            if rows.guards:
                guards[rows.table] = rows.guards
                more, after[rows.table] = rows.writes()
                writes += more
        for table, groups in self._inserted.items():
            if records := [table.record(row) for group in groups.values() for row in group.values()]:
                writes.append(Write(table, "insert", records))
        writes += self.verbatim
        return WriteSet(guards, writes), after
