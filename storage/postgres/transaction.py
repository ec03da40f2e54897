"""What a commit does on one connection. The usual one is a single statement, with no BEGIN or COMMIT.

A transaction is begun only when something must outlast a statement: the pieces of a large value, the runs
that a claim has picked, or the lock of a row that other writers want too. Holding such a row from one
decision to the next is what keeps a writer from losing every race for it.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import asyncpg
import attrs

from perdure.core.ledger.commit import commit
from perdure.core.ledger.requests import Committed, Request, weight_of
from perdure.core.ledger.tables import GUARDED, MAIL
from perdure.core.ledger.transaction import RowCache
from perdure.core.ledger.write_set import Conflict, Records, RowName, WriteSet
from perdure.storage.postgres.apply_function import FailedGuard, payload_of, read_reply, writer_name
from perdure.storage.postgres.connections import Connection
from perdure.storage.postgres.tables import SETTINGS, PostgresTables, Server
from perdure.storage.postgres.transfers import LARGE, TooLarge, Uploads, download

_IDLE_SECONDS = 30.0
"""A connection that has rested this long is tried with a harmless statement before a commit."""
_TRIES_WITHOUT_LOCKS = 3
_CONTESTED = {f"perdure_{table.name}" for table in GUARDED if table is not MAIL}


@attrs.define
class Blocked(Exception):
    """The requests need rows that another transaction keeps locked. Nothing has been written."""

    rows: frozenset[RowName] = frozenset()
    """Empty if the lock is not on a guarded row, as when a whole table is locked."""


@attrs.define
class WriterState:
    """What a store's commits learn for those that follow."""

    patience: float
    """For how many seconds a commit goes on after conflicts."""
    cache: RowCache = attrs.Factory(RowCache)
    slow_holders: deque[str] = attrs.Factory(lambda: deque(maxlen=100))
    """Transactions that have kept a row through a whole wait. No commit waits for them again."""
    used_at: float = -_IDLE_SECONDS
    node_ctid: str | None = None
    """Only a hint: a row that is not there is found by its key."""


def is_conflict(error: BaseException) -> bool:
    """Whether another writer came first, so that trying again will help."""
    if isinstance(error, asyncpg.UniqueViolationError):
        return error.as_dict().get("table_name") in _CONTESTED
    return isinstance(error, asyncpg.DeadlockDetectedError | asyncpg.SerializationError)


def begin_write(schema: str, lock_wait_ms: int) -> str:
    return f"""BEGIN ISOLATION LEVEL READ COMMITTED; {SETTINGS};
        SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
        SET LOCAL lock_timeout = {lock_wait_ms}; SET LOCAL application_name = '{writer_name(schema)}'"""


class CommitTables(PostgresTables):
    _locks_due = True

    def __init__(self, connection: Connection, server: Server, state: WriterState, lock_wait_ms: int) -> None:
        super().__init__(connection, server)
        self._state, self._lock_wait_ms = state, lock_wait_ms
        self._uploads = Uploads(connection, server.up)
        self._deadline = time.monotonic() + state.patience
        self._tries = 0
        self._contended: set[RowName] = set()
        self._reported: set[RowName] = set()
        self.in_doubt = False
        """Whether the last statement could have committed."""

    async def commit(self, requests: Sequence[Request[Any]]) -> Committed:
        connection = self._connection
        if time.monotonic() - self._state.used_at >= _IDLE_SECONDS:
            await self._server.read_clock(connection)
        if any(weight_of(request) > LARGE for request in requests):
            await self._begin()
            await self._uploads.stage(requests)
            await connection.execute("SAVEPOINT unlocked")
            self._deadline = time.monotonic() + self._state.patience
        self.now = self._server.clock.now
        try:
            committed = await commit(self, requests, self._state.cache)
        except (Blocked, asyncpg.LockNotAvailableError) as error:
            self.in_doubt = False
            if connection.is_in_transaction():
                await connection.execute("ROLLBACK")
            raise Blocked(error.rows if isinstance(error, Blocked) else frozenset()) from None
        if connection.is_in_transaction():
            self.in_doubt = not connection.is_closed()
            await connection.execute("COMMIT")
        self._state.used_at = time.monotonic()
        return committed

    async def next_seq(self) -> int:
        return self._server.clock.next_seq()

    async def apply(self, write_set: WriteSet) -> Conflict | None:
        self._tries += 1
        if self._tries > _TRIES_WITHOUT_LOCKS:
            await self._begin()
        try:
            failed = await self._call(write_set)
            while holders := self._holders_to_wait_for(failed):
                failed = await self._wait_and_call(write_set, holders)
        except asyncpg.PostgresError as error:
            if not is_conflict(error) or time.monotonic() > self._deadline:
                raise
            self.in_doubt = False
            await self._free_locks()
            return Conflict({})
        finally:
            self.now = self._server.clock.now
        if not failed:
            return None
        locked = frozenset(guard.row for guard in failed if guard.holder is not None)
        if needed := locked & self._reported:  # the ledger was told, and cannot do without them
            raise Blocked(needed)
        self._reported |= locked
        current: Records = {}
        for (table, handle), stored, _ in failed:
            current.setdefault(table, {})[handle] = stored
        return Conflict(current, locked)

    def _holders_to_wait_for(self, failed: list[FailedGuard]) -> dict[RowName, str]:
        slow = self._state.slow_holders
        return {row: holder for row, _, holder in failed if holder is not None and holder not in slow}

    async def _wait_and_call(self, write_set: WriteSet, holders: dict[RowName, str]) -> list[FailedGuard]:
        if time.monotonic() > self._deadline:
            raise Blocked(frozenset(holders))
        self._contended.update(holders)
        await self._free_locks()
        await self._begin()
        with contextlib.suppress(asyncpg.LockNotAvailableError):
            return await self._call(write_set, self._contended)
        self._contended.clear()
        await self._free_locks()
        failed = await self._call(write_set)
        # A row that has changed hands meanwhile is only popular, and is queued for again.
        self._state.slow_holders += {guard.holder for guard in failed if guard.holder} & set(holders.values())
        return failed

    async def _call(self, write_set: WriteSet, wait_for: Iterable[RowName] = ()) -> list[FailedGuard]:
        server, connection = self._server, self._connection
        payload = payload_of(write_set, wait_for, self._lock_wait_ms, self._state.node_ctid)
        if len(payload) > server.up.piece or self._uploads.has_staged:
            await self._begin()
            payload = await self._uploads.shorten(payload)
        alone, began = not connection.is_in_transaction(), time.monotonic()
        self.in_doubt = alone and bool(write_set.writes)
        sql = f'SELECT doc FROM "{server.schema}".perdure_apply($1) AS doc'
        try:
            with server.up.timing(len(payload)):
                reply = await download(connection, server.down, sql, [payload], at_most=0 if alone else None)
        except TooLarge:  # only rows that failed their guards make a long reply, so nothing was written
            self.in_doubt = False
            await self._begin()
            return await self._call(write_set)
        now, last_seq, self._state.node_ctid, failed = read_reply(reply, write_set)
        self.in_doubt = self.in_doubt and not failed
        server.clock.observe(now, began)
        server.clock.last_seq = max(server.clock.last_seq, last_seq)
        return failed

    async def _fetch(self, sql: str, values: Sequence[Any]) -> str:
        await self._begin()
        return await super()._fetch(sql, values)

    async def _begin(self) -> None:
        if not self._connection.is_in_transaction():
            begin = begin_write(self._server.schema, self._lock_wait_ms)
            await self._connection.execute(f"{begin}; SAVEPOINT unlocked")

    async def _free_locks(self) -> None:
        if self._connection.is_in_transaction():
            await self._connection.execute("ROLLBACK TO unlocked")
