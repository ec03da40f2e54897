"""A transaction's writes, held back so that they reach the server as one statement."""

from collections.abc import Sequence
from typing import Any

from perdure.core.ledger.tables import Table
from perdure.storage.postgres import statements
from perdure.storage.postgres.connections import Connection
from perdure.storage.postgres.statements import Verb

_MAX_CHARACTERS = 16 * 1024 * 1024
"""Of documents in one statement, give or take a row. The server refuses a message of 1 GB."""

Row = tuple[Any, ...]


class Writes:
    def __init__(self, connection: Connection, schema: str) -> None:
        self._connection, self._schema = connection, schema
        self._held: dict[Table[Any], dict[Verb, list[Row]]] = {}
        self._characters = 0

    def touch(self, table: Table[Any]) -> bool:
        return table in self._held

    async def add(self, table: Table[Any], verb: Verb, rows: list[Row]) -> None:
        """Each row is its first columns and then its document; for a delete, a key or the start of one."""
        if not rows:
            return
        if self._overlaps(table, verb, rows):
            await self.send()
        if verb == "delete":
            self._held[table] = {verb: list(rows)}
            return
        first = 0
        for place, row in enumerate(rows):
            if self._characters > _MAX_CHARACTERS:
                if place:
                    self._held.setdefault(table, {}).setdefault(verb, []).extend(rows[first:place])
                first = place
                await self.send()
            self._characters += len(row[-1])
        self._held.setdefault(table, {}).setdefault(verb, []).extend(rows[first:])

    async def send(self, notifications: Sequence[str] = ()) -> None:
        if not self._held and not notifications:
            return
        shapes: list[statements.Shape] = []
        arrays: list[Row] = []
        for table in sorted(self._held, key=lambda table: table.name):
            for verb, rows in sorted(self._held[table].items()):
                shapes.append((table, verb, len(rows[0])))
                arrays += zip(*rows, strict=True)
        self._held, self._characters = {}, 0
        sql = statements.writes(self._schema, tuple(shapes))
        await self._connection.execute(sql, *arrays, self._schema, notifications)

    def _overlaps(self, table: Table[Any], verb: Verb, rows: list[Row]) -> bool:
        """The parts of one statement do not see each other, so no two may write one row."""
        held = self._held.get(table)
        if held is None:
            return False
        if verb == "delete" or "delete" in held:
            return True
        width = len(table.key)
        keys = {row[:width] for row in rows}
        return any(row[:width] in keys for earlier in held.values() for row in earlier)
