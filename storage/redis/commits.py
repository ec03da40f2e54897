"""What a commit does on one connection. The usual one is a single call of `apply.lua`.

A commit whose rows have changed under it twice reserves them, which keeps it from losing every race.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from perdure.core.ledger.commit import commit
from perdure.core.ledger.damage import Damaged
from perdure.core.ledger.requests import Committed, Request
from perdure.core.ledger.tables import NOTES, RUNS, Record, Table
from perdure.core.ledger.transaction import RowCache
from perdure.core.ledger.write_set import Conflict, Records, Write, WriteSet
from perdure.storage.redis import layout, scripts
from perdure.storage.redis.connection import Connection
from perdure.storage.redis.holds import Holder
from perdure.storage.redis.plans import Search, for_script
from perdure.storage.redis.settings import confirmation_failed
from perdure.storage.redis.tables import RedisTables

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05


class CommitTables(RedisTables):
    _reserves_due = True

    def __init__(self, connection: Connection, replicas: int, confirm_seconds: float) -> None:
        """So many `replicas` must sync the commit, within `confirm_seconds`."""
        self._connection, self._holder = connection, Holder(connection)
        self._replicas, self._confirm_seconds = replicas, confirm_seconds
        self._contended = False
        self._taken_key: object = None
        self.now = connection.clock.now
        self.in_doubt = False
        """Whether any call so far could have committed."""

    async def commit(self, requests: Sequence[Request[Any]], cache: RowCache) -> Committed:
        committed = await commit(self, requests, cache)
        await self._holder.release()
        return committed

    async def next_seq(self) -> int:
        return self._connection.clock.next_seq()

    async def apply(self, write_set: WriteSet) -> Conflict | None:
        verdict, *details = await self._apply_in_turn(write_set)
        self.now = self._connection.clock.now
        if verdict == b"done":
            return None
        if verdict == b"taken":
            name, key = details[0].decode(), layout.split(details[1])
            if name == RUNS.name and key != self._taken_key:  # two writers chose one `seq`
                self._taken_key = key
                return Conflict({})
            raise Damaged(f"perdure_{name} has a row with the key {key} already")
        rows = [(table, handle) for table, guards in write_set.guards.items() for handle in guards]
        current: Records = {}
        for number, columns, document in details[0]:
            table, handle = rows[number - 1]
            current.setdefault(table, {})[handle] = columns and (layout.split(columns), document)
            # A row that was taken to be absent has only been loaded.
            self._contended = self._contended or write_set.guards[table][handle] is not None
        return Conflict(current)

    async def _apply_in_turn(self, write_set: WriteSet) -> list[Any]:
        """Waits for as long as an older commit has reserved one of the rows."""
        request = {
            "format": str(layout.FORMAT),
            "guards": [_guards(table, guards) for table, guards in write_set.guards.items()],
            "writes": list(map(_write, write_set.writes)),
            "reserves": self._contended,
            "confirms": self._replicas > 0,
        }
        documents = b"".join([document for write in write_set.writes for _, document in write.records])
        script = scripts.APPLY if documents and not _makes_room(write_set) else scripts.APPLY_EVEN_IF_FULL
        # A replica answers before it syncs, and then not for a second unless it is asked again. So ask twice.
        wait_ms = max(int(self._confirm_seconds * 1000 / 2), 1)
        wait = [("WAIT", self._replicas, wait_ms), ("WAITAOF", 1, self._replicas, wait_ms)]
        began = time.monotonic()
        while True:
            self.in_doubt, tried = bool(write_set.writes), time.monotonic()
            reply, *waits = await self._holder.run(script, request, documents, wait if self._replicas else ())
            if reply[0] == b"done" and waits and (synced := waits[-1][1]) < self._replicas:
                raise confirmation_failed(synced, self._replicas, self._confirm_seconds)
            self.in_doubt = self.in_doubt and reply[0] == b"done"
            if reply[0] != b"wait":
                return reply  # type: ignore[no-any-return]
            await asyncio.sleep(min(_SHORTEST_PAUSE + (tried - began) / 8, _LONGEST_PAUSE))
            self._holder.discount(time.monotonic() - tried)
            self._contended = True

    async def _answer(self, search: Search) -> bytes:
        [(_, [answer])] = await self._holder.run(scripts.READ_AND_HOLD, {"searches": [for_script(search)]})
        return answer  # type: ignore[no-any-return]


def _makes_room(write_set: WriteSet) -> bool:
    """It deletes runs, and stores nothing but notes, which is where finished runs are counted."""
    deletes_runs = any(write[:2] == (RUNS, "delete") for write in write_set.writes)
    return deletes_runs and all(
        verb in ("clear", "delete") or table is NOTES for table, verb, _ in write_set.writes
    )


def _guards(table: Table[Any], guards: dict[Any, Record | None]) -> tuple[object, list[tuple[str, str, str]]]:
    width, rows = len(table.key), []
    for handle, record in guards.items():
        name = layout.encode(handle) if len(table.handle) == 1 else layout.join(handle)
        key = name if table.handle == table.key else layout.join(record[0][:width]) if record else ""
        rows.append((name, key, scripts.digest(record[1]) if record else ""))
    return layout.DESCRIPTIONS[table], rows


def _write(write: Write) -> dict[str, object]:
    table, verb, records = write
    width = len(table.key)
    keys = [layout.join(columns[:width]) for columns, _ in records]
    has_columns = verb in ("insert", "update") and len(table.columns) > width
    others = [layout.join(columns[width:]) for columns, _ in records] if has_columns else []
    sizes = [len(document) for _, document in records]
    return {
        "table": layout.DESCRIPTIONS[table],
        "verb": verb,
        "keys": keys,
        "columns": others,
        "sizes": sizes,
    }
