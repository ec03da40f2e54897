"""`Tables` in SQL, on the connection's own thread.

sqlite3 lets go of the GIL for every row that it steps over, and may wait long to get it back. So a
read returns one row, of concatenated documents, and a write passes many rows to one statement.
"""

import bisect
import contextlib
import functools
import itertools
import math
import operator
import sqlite3
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from perdure.core.ledger.damage import UNREADABLE, decode_record
from perdure.core.ledger.records import RunRow
from perdure.core.ledger.tables import PAGE_ROWS, RUNS, Condition, R, Record, Table
from perdure.core.ledger.write_set import Conflict, Verb, WriteSet

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256)
"""Rows to a statement. Writes are padded to one of these, so that few statements fill sqlite3's cache."""
_encode = msgspec.json.Encoder().encode


class SqliteTables:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.now = time.time()
        self._connection = connection

    async def find(
        self,
        table: Table[R],
        *where: Condition,
        order: Sequence[str] = (),
        descending: bool = False,
        limit: int | None = None,
    ) -> list[R]:
        clause, values = _where(where)
        if order:
            clause += " ORDER BY " + ", ".join(f"{column} DESC" if descending else column for column in order)
        # The LIMIT also keeps SQLite from dropping the order of a subquery that feeds an aggregate.
        return self._rows(
            table, f"SELECT doc FROM perdure_{table.name}{clause} LIMIT ?", [*values, _limit(limit)]
        )

    async def page(self, table: Table[R], *where: Condition, order: Sequence[str], size: int) -> list[R]:
        clause, values = _where(where)
        sizes = f"SELECT length(CAST(doc AS BLOB)) AS size FROM perdure_{table.name}{clause}"
        sql = f"SELECT json_group_array(size) FROM ({sizes} ORDER BY {', '.join(order)} LIMIT ? OFFSET ?)"
        totals = [0]
        # SQLite reads a document to measure it, so few rows are looked at until they prove to be small.
        while totals[-1] <= size and (wanted := min(4 * len(totals), PAGE_ROWS + 1 - len(totals))):
            [(found,)] = self._connection.execute(sql, [*values, wanted, len(totals) - 1]).fetchall()
            more = msgspec.json.decode(found)
            totals += itertools.accumulate(more, initial=totals.pop())
            if len(more) < wanted:
                break
        return await self.find(table, *where, order=order, limit=bisect.bisect_right(totals, size) - 1)

    async def due(
        self, definitions: Sequence[str], until: float, limit: int, since: float = -math.inf
    ) -> list[RunRow]:
        clause, values = _where(
            [("definition", "in", definitions), ("due", ">=", since), ("due", "<=", until)]
        )
        sql = f"SELECT doc FROM perdure_runs INDEXED BY perdure_runs_due{clause} ORDER BY due LIMIT ?"
        return self._rows(RUNS, sql, [*values, limit])

    async def count(self, table: Table[Any], by: str, *where: Condition) -> dict[Any, int]:
        clause, values = _where(where)
        return dict(
            self._connection.execute(
                f"SELECT {by}, count(*) FROM perdure_{table.name}{clause} GROUP BY 1", values
            )
        )

    async def next_seq(self) -> int:
        [(last,)] = self._connection.execute("SELECT max(seq) FROM perdure_runs").fetchall()
        return int(last or 0) + 1

    async def apply(self, write_set: WriteSet) -> Conflict | None:
        current = {
            table: failed
            for table, guards in write_set.guards.items()
            if (failed := self._failed(table, guards))
        }
        if current:
            return Conflict(current)
        for table, verb, records in write_set.writes:
            if verb == "update":
                places = _key_and_changes(table, records, write_set.guards.get(table, {}))
            else:
                places = tuple(range(len(table.key if verb == "rewrite" else records[0][0])))
            self._write(table, verb, records, places)
        return None

    def _failed(self, table: Table[Any], guards: dict[Any, Record | None]) -> dict[Any, Record | None]:
        """The stored rows in place of the guards that do not hold."""
        handles, source = [_encode(list(guards)).decode()], _by_handles(table)
        with contextlib.suppress(sqlite3.DataError):  # together they may pass SQLite's limit for one value
            joined = f"SELECT CAST(group_concat(coalesce(doc, char(1)), char(2)) AS BLOB) {source}"
            [(stored,)] = self._connection.execute(joined, handles).fetchall()
            if stored == b"\2".join([b"\1" if record is None else record[1] for record in guards.values()]):
                return {}
        columns = ", ".join(f"stored.{column}" for column in table.columns)
        found = self._connection.execute(f"SELECT {columns}, CAST(doc AS BLOB) {source}", handles).fetchall()
        return {
            handle: None if row[-1] is None else (row[:-1], row[-1])
            for (handle, expected), row in zip(guards.items(), found, strict=True)
            if row[-1] != (expected and expected[1])
        }

    def _rows(self, table: Table[R], sql: str, values: Sequence[Any]) -> list[R]:
        # Together the documents may pass SQLite's limit for one value, or one of them may be damaged.
        with contextlib.suppress(sqlite3.DataError, *UNREADABLE):
            joined = f"SELECT CAST('[' || group_concat(doc) || ']' AS BLOB), count(*) FROM ({sql})"
            [(documents, count)] = self._connection.execute(joined, values).fetchall()
            if len(rows := table.decode(documents) if count else []) == count:
                return rows
        apart = sql.replace("doc", f"{', '.join(table.columns)}, CAST(doc AS BLOB)", 1)
        return [
            decode_record(table, (row[:-1], row[-1]))
            for row in self._connection.execute(apart, values).fetchall()
        ]

    def _write(self, table: Table[Any], verb: Verb, records: list[Record], places: tuple[int, ...]) -> None:
        """Passes the document and the columns at `places`. Setting any column rewrites its indexes."""
        width = len(places)
        pick = operator.itemgetter(slice(width)) if places[-1] < width else operator.itemgetter(*places)
        for first in range(0, len(records), _SIZES[-1]):
            values: list[Any] = []
            for columns, document in (part := records[first : first + _SIZES[-1]]):
                values += pick(columns)
                values.append(document.decode())
            size = _SIZES[bisect.bisect_left(_SIZES, len(part))]
            values += [0] * ((size - len(part)) * (width + 1))
            self._connection.execute(_statement(table, verb, places, size), values)


def _key_and_changes(
    table: Table[Any], records: list[Record], guards: dict[Any, Record | None]
) -> tuple[int, ...]:
    """The places of the key's columns, and of those that some record changes from its guard."""
    new = [columns for columns, _ in records]
    old = [stored[0] for columns in new if (stored := guards.get(table.handle_in(columns)))]
    if len(old) < len(new):
        return tuple(range(len(table.columns)))
    pairs = enumerate(zip(zip(*old, strict=True), zip(*new, strict=True), strict=True))
    return tuple([place for place, (before, after) in pairs if place < len(table.key) or before != after])


@functools.cache
def _by_handles(table: Table[Any]) -> str:
    """One row for each handle of a JSON array, in its order."""
    parts = [f"json_extract(given.value, '$[{place}]')" for place in range(len(table.handle))]
    values = ", ".join(parts) if len(parts) > 1 else "given.value"
    columns = ", ".join(f"stored.{column}" for column in table.handle)
    return f"FROM json_each(?) AS given LEFT JOIN perdure_{table.name} AS stored ON ({columns}) = ({values})"


@functools.cache
def _statement(table: Table[Any], verb: Verb, places: tuple[int, ...], size: int) -> str:
    """It takes `size` rows, each of the columns at `places` and a document. A row of zeros is padding."""
    columns, width = [*(table.columns[place] for place in places), "doc"], len(places)
    name, row = f"perdure_{table.name}", f"({', '.join('?' * len(columns))})"
    given = f"(VALUES {', '.join([row] * size)}) AS given WHERE given.column{width + 1} <> 0"
    if verb == "insert":
        return f"INSERT INTO {name} ({', '.join(columns)}) SELECT * FROM {given}"
    if verb in ("clear", "delete"):
        keys = ", ".join(f"column{place + 1}" for place in range(width))
        return f"DELETE FROM {name} WHERE ({', '.join(columns[:width])}) IN (SELECT {keys} FROM {given})"
    pairs = [(column, f"{column} = given.column{place}") for place, column in enumerate(columns, 1)]
    changes = ", ".join(pair for column, pair in pairs if column not in (*table.key, *table.handle))
    match = " AND ".join(pair for column, pair in pairs if column in table.key)
    return f"UPDATE {name} SET {changes} FROM {given} AND {match}"


def _where(conditions: Sequence[Condition]) -> tuple[str, list[Any]]:
    tests, values = [], []
    for column, op, value in conditions:
        if op == "tagged":
            tests.append(f"{column} IN (SELECT run FROM perdure_tags WHERE tag = ?)")
        elif op != "in":
            tests.append(f"{column} {op} ?")
        elif len(value) == 1:
            tests.append(f"{column} = ?")
            value = value[0]
        else:
            tests.append(f"{column} IN (SELECT value FROM json_each(?))")
            value = _encode(value).decode()
        values.append(value)
    return " WHERE " + " AND ".join(tests) if tests else "", values


def _limit(limit: int | None) -> int:
    return -1 if limit is None else limit
