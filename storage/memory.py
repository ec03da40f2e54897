"""A store that lives in the process: for tests, and under the simulator."""

import asyncio
import bisect
import heapq
import itertools
import math
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from perdure.core.ledger.commit import RULES, Rules, commit
from perdure.core.ledger.queries import Query
from perdure.core.ledger.records import RunRow
from perdure.core.ledger.requests import Committed, Notices, Request
from perdure.core.ledger.tables import GUARDED, PAGE_ROWS, RUNS, TABLES, TAGS, Condition, R, Record, Table
from perdure.core.ledger.transaction import RowCache
from perdure.core.ledger.write_set import Conflict, Records, WriteSet
from perdure.storage.store import Capabilities, finish_now

T = TypeVar("T")
Key: TypeAlias = tuple[Any, ...]

_INDEXED = frozenset({"id", "run", "owner", "knock", "queue", "tag", "key", "name", "kind"})
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "in": lambda value, among: value in among,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class _Rows:
    """One table, with a look-up for each column that is searched by equality."""

    def __init__(self, table: Table[Any]) -> None:
        self.records: dict[Key, Record] = {}
        self.by_handle: dict[Hashable, Record] = {}
        self._handle_in = table.handle_in if table in GUARDED else None
        self.place = {column: place for place, column in enumerate(table.columns)}
        self.lookups: dict[int, dict[Any, dict[Key, None]]] = {
            place: defaultdict(dict) for column, place in self.place.items() if column in _INDEXED
        }
        self.due: dict[Key, None] = {}
        self._due_place = self.place.get("due")

    def set(self, key: Key, record: Record | None) -> Record | None:
        """Returns what it replaced."""
        old = self.records.pop(key, None) if record is None else self.records.get(key)
        for place, lookup in self.lookups.items():
            before, after = old and old[0][place], record and record[0][place]
            if before != after:
                if before is not None:
                    del lookup[before][key]
                    if not lookup[before]:
                        del lookup[before]
                if after is not None:
                    lookup[after][key] = None
        if old is not None and self._handle_in is not None:
            del self.by_handle[self._handle_in(old[0])]
        if record is not None:
            self.records[key] = record
            if self._handle_in is not None:
                self.by_handle[self._handle_in(record[0])] = record
        if self._due_place is not None:
            self.due.pop(key, None)
            if record is not None and record[0][self._due_place] is not None:
                self.due[key] = None
        return old


class MemoryTables:
    """The data itself. Rows are kept encoded, so that they behave as a database's do."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.now = 0.0
        self._clock = clock
        self._rows = {table: _Rows(table) for table in TABLES}
        self._seq = 0
        self._undo: list[tuple[_Rows, Key, Record | None]] = []
        """What the last commit replaced."""

    def commit(self, requests: Sequence[Request[Any]], cache: RowCache, rules: Rules = RULES) -> Committed:
        self.now, self._undo = self._clock(), []
        try:
            return finish_now(commit(self, requests, cache, rules))
        except BaseException:
            for rows, key, record in reversed(self._undo):
                rows.set(key, record)
            raise

    def read(self, query: Query[T]) -> T:
        self.now = self._clock()
        return finish_now(query.answer(self))

    async def find(
        self,
        table: Table[R],
        *where: Condition,
        order: Sequence[str] = (),
        descending: bool = False,
        limit: int | None = None,
    ) -> list[R]:
        return _decode(table, self._sorted(table, where, order, descending)[:limit])

    async def page(self, table: Table[R], *where: Condition, order: Sequence[str], size: int) -> list[R]:
        records = self._sorted(table, where, order, descending=False)[:PAGE_ROWS]
        totals = list(itertools.accumulate(len(document) for _, document in records))
        return _decode(table, records[: bisect.bisect_right(totals, size)])

    async def due(
        self, definitions: Sequence[str], until: float, limit: int, since: float = -math.inf
    ) -> list[RunRow]:
        rows = self._rows[RUNS]
        due, definition = rows.place["due"], rows.place["definition"]
        records = (rows.records[key] for key in rows.due)
        ready = [
            record
            for record in records
            if since <= record[0][due] <= until and record[0][definition] in definitions
        ]
        return _decode(RUNS, heapq.nsmallest(limit, ready, key=lambda record: (record[0][due], record[0][0])))

    async def count(self, table: Table[Any], by: str, *where: Condition) -> dict[Any, int]:
        place = self._rows[table].place[by]
        return dict(Counter(columns[place] for columns, _ in self._select(table, where)))

    async def next_seq(self) -> int:
        return self._seq + 1

    async def apply(self, write_set: WriteSet) -> Conflict | None:
        current: Records = {}
        for table, guards in write_set.guards.items():
            for handle, expected in guards.items():
                stored = self._rows[table].by_handle.get(handle)
                if (stored and stored[1]) != (expected and expected[1]):
                    current.setdefault(table, {})[handle] = stored
        if current:
            return Conflict(current)
        for table, verb, records in write_set.writes:
            rows = self._rows[table]
            for record in records:
                key = record[0][: len(table.key)]
                for each in list(rows.lookups[0].get(key[0], ())) if verb == "clear" else [key]:
                    self._undo.append((rows, each, rows.set(each, record if record[1] else None)))
                if verb == "insert" and self._undo[-1][2] is not None:
                    raise KeyError(f"{table.name} has a row {key} already")
                if table is RUNS:
                    self._seq = max(self._seq, key[0])
        return None

    def _sorted(
        self, table: Table[Any], where: Sequence[Condition], order: Sequence[str], descending: bool
    ) -> list[Record]:
        records = self._select(table, where)
        if len(records) > 1:
            columns = operator.itemgetter(*(self._rows[table].place[name] for name in order or table.key))
            records.sort(key=lambda record: columns(record[0]), reverse=descending)
        return records

    def _select(self, table: Table[Any], where: Sequence[Condition]) -> list[Record]:
        rows = self._rows[table]
        keys: Iterable[Key] | None = None
        tests = []
        for column, op, value in where:
            place = rows.place[column]
            if op == "tagged":
                op, value = "in", [run for _, run in self._rows[TAGS].lookups[0].get(value, ())]
            if keys is None and place in rows.lookups and op in ("=", "in"):
                values = [value] if op == "=" else dict.fromkeys(value)
                keys = [key for each in values for key in rows.lookups[place].get(each, ())]
            else:
                tests.append((place, _TESTS[op], set(value) if op == "in" else value))
        records = list(rows.records.values()) if keys is None else [rows.records[key] for key in keys]
        for place, test, value in tests:
            records = [
                record for record in records if record[0][place] is not None and test(record[0][place], value)
            ]
        return records


def _decode(table: Table[R], records: Sequence[Record]) -> list[R]:
    return table.decode(b"[%b]" % b",".join([document for _, document in records])) if records else []


class MemoryStore:
    """Runtimes that follow one another may share one. For several at once, give each a `sibling()`."""

    capabilities = Capabilities(durable=False, notifications=True)
    knows_deaths = True

    def __init__(self, tables: MemoryTables | None = None) -> None:
        self.tables = tables or MemoryTables()
        self._cache = RowCache()
        self._listeners: dict[MemoryStore, Callable[[Notices], None]] = {}
        self._present: dict[str, MemoryStore] = {}

    def sibling(self) -> "MemoryStore":
        """Another connection to the same data, for a runtime on the same loop."""
        other = MemoryStore(self.tables)
        other._listeners, other._present = self._listeners, self._present
        return other

    async def open(self, listener: Callable[[Notices], None]) -> None:
        self._listeners[self] = listener

    async def close(self) -> None:
        self._listeners.pop(self, None)
        for node in [node for node, store in self._present.items() if store is self]:
            del self._present[node]

    async def commit(self, requests: Sequence[Request[Any]]) -> Committed:
        await asyncio.sleep(0)
        committed = self.tables.commit(requests, self._cache)
        for store, listener in self._listeners.items():
            if store is not self:
                asyncio.get_running_loop().call_soon(listener, committed.notices)
        return committed

    async def read(self, query: Query[T]) -> T:
        await asyncio.sleep(0)
        return self.tables.read(query)

    async def hold_liveness_lock(self, node: str) -> None:
        self._present[node] = self

    async def dead_nodes(self, nodes: Sequence[str]) -> list[str]:
        return [node for node in nodes if node not in self._present]
