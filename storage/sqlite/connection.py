"""The store's two connections. Each has a thread, where one trip from the loop runs a whole transaction."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import aiosqlite
import attrs

from perdure.core.errors import Unavailable
from perdure.storage.sqlite.guard import Guard

T = TypeVar("T")
Work: TypeAlias = Callable[[sqlite3.Connection], T]
Closer: TypeAlias = Callable[[Callable[[], None]], None]
logger = logging.getLogger("perdure")

_LATE = 0.002
"""After this many seconds, a call is taken to be short of the GIL."""
_LEND_LONGEST = 0.01
_LEND_WAITING = 0.0002
_READER_SHARE = 0.1
"""How long the loop pauses for the reader, as a share of the time that the loop has just had."""
_WARN_LOCKED = 5.0


@attrs.frozen(kw_only=True)
class Target:
    """What to connect to."""

    uri: str
    name: str
    """Names the store in messages."""
    timeout: float = math.inf
    """How many seconds a call waits for a locked file."""


class _JobConnection(sqlite3.Connection):
    """aiosqlite runs only a connection's own methods on its thread, so here `commit` runs the next job.

    A trip for each statement would be far slower. Jobs end their transactions with the SQL `COMMIT`.
    """

    def __init__(
        self, *args: Any, jobs: collections.deque[Work[None]], closer: Closer | None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._jobs, self._closer = jobs, closer

    def commit(self) -> None:
        self._jobs.popleft()(self)

    def close(self) -> None:
        if self._closer is None:
            super().close()
        else:
            self._closer(super().close)


class _GilLender:
    """Lets a connection's thread have the GIL beside an event loop that never rests.

    A busy loop frees the GIL only for the instant of each `select`. That is too short for a waiting thread to
    wake, and it restarts the wait after which Python would force a switch. So the thread might never run.

    While any `with` block of the lender is open, the loop calls `pause` every few milliseconds.
    `pause` blocks for a moment without the GIL. It is given the seconds since the last pause.
    """

    def __init__(self, pause: Callable[[float], None]) -> None:
        self._pause = pause
        self._calls = 0
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        if self._timer is None:
            self._schedule()
        self._calls += 1

    def __exit__(self, *_: object) -> None:
        self._calls -= 1
        if not self._calls and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LATE, self._lend, time.monotonic())

    def _lend(self, since: float) -> None:
        self._pause(time.monotonic() - since)
        self._schedule()


class Connection:
    """Runs functions on aiosqlite's thread, in the order of the calls.

    `closer` runs on the thread in place of the connection's `close`, which it is given.

    The thread keeps a reference to the connection, which a forked child can never drop. That matters:
    closing the connection there would roll back the parent's transaction in the memory that they share.
    """

    def __init__(self, target: Target, guard: Guard, closer: Closer | None = None) -> None:
        self._target, self._guard, self._closing = target, guard, False
        self._jobs: collections.deque[Work[None]] = collections.deque()
        factory = functools.partial(_JobConnection, jobs=self._jobs, closer=closer)
        # A thread is a daemon if the thread that made it is. Were aiosqlite's not, a program whose clean-up
        # was interrupted could never exit.
        self._database = _call_on_daemon_thread(
            lambda: aiosqlite.connect(
                target.uri, uri=True, timeout=0, isolation_level=None, cached_statements=512, factory=factory
            )
        )

    async def open(self) -> None:
        await self._database

    async def close(self) -> None:
        self._closing = True
        await self._database.close()

    def run(self, work: Work[T]) -> Awaitable[T]:
        """Runs `work` on the thread, and again for as long as it finds the file locked."""
        if self._closing:
            raise Unavailable(f"the store {self._target.name} is closed")
        return self._on_thread(functools.partial(self._retry_while_locked, work, time.monotonic()))

    async def _on_thread(self, work: Work[T]) -> T:
        results: list[T] = []
        self._jobs.append(lambda connection: results.append(work(connection)))
        await self._database.commit()
        return results.pop()

    async def read(self, work: Work[T]) -> T:
        """Runs `work` on one snapshot. It may run more than once."""
        return await self.run(functools.partial(self._read, work))

    def _retry_while_locked(self, work: Work[T], called: float, connection: sqlite3.Connection) -> T:
        # SQLite's own busy handler cannot be interrupted, and backs off so far that a busy peer starves it.
        name, warned = self._target.name, False
        while True:
            try:
                return work(connection)
            except (sqlite3.OperationalError, BlockingIOError) as error:
                if not _means_locked(error) or self._closing:
                    raise
                waited = time.monotonic() - called
                if waited >= self._target.timeout:
                    raise Unavailable(
                        f"the store {name} is locked by another connection, "
                        f"and its timeout of {self._target.timeout:g} s has passed"
                    ) from error
            if waited > _WARN_LOCKED and not warned:
                warned = True
                logger.warning("still waiting for %s, which another connection keeps locked", name)
            time.sleep(min(0.0003 + waited / 50, 0.02))

    def _read(self, work: Work[T], connection: sqlite3.Connection) -> T:
        # Holding checkpoints off during every read would let the WAL grow, so only a repeat does that.
        start = self._guard.position()
        try:
            result = _in_snapshot(work, connection)
            if not self._guard.may_have_overwritten(start):
                return result
            del result
        except Exception:
            if self._closing or not self._guard.may_have_overwritten(start):
                raise
        with self._guard.without_checkpoints():
            return _in_snapshot(work, connection)


class Reader(Connection):
    """The loop pauses for it briefly and never until a query ends, so a slow query stalls nothing."""

    def __init__(self, target: Target, guard: Guard) -> None:
        super().__init__(target, guard)
        self._lender = _GilLender(lambda waited: time.sleep(min(waited * _READER_SHARE, _LEND_LONGEST)))

    async def run(self, work: Work[T]) -> T:
        with self._lender:
            return await super().run(work)

    async def close(self) -> None:
        self._closing = True
        await self._database.interrupt()
        await super().close()


class Writer(Connection):
    """It is closed after the reader, and releases the guard."""

    def __init__(self, target: Target, guard: Guard) -> None:
        super().__init__(target, guard, guard.release)
        self._lender = _GilLender(lambda _: self._pause_loop())
        # Held while the thread has Python to run; free while it is idle, syncing or waiting for a lock.
        self._working = threading.Lock()

    async def write(self, work: Work[T]) -> T:
        """Runs `work` in a write transaction, and commits. Calls that overlap take turns."""
        with self._lender:
            return await self.run(functools.partial(self._write, work))

    async def close(self) -> None:
        self._closing = True
        try:
            await self._on_thread(self._checkpoint)
        finally:
            await super().close()

    def _write(self, work: Work[T], connection: sqlite3.Connection) -> T:
        try:
            with self._working:
                self._guard.begin_write(connection)
                result = work(connection)
            connection.execute("COMMIT")  # which also checkpoints, once the WAL is long enough
            return result
        except BaseException:
            connection.rollback()
            raise
        finally:
            self._guard.end_write()

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        """Does under the guard the checkpoint that SQLite's `close` would do without it."""
        if connection.total_changes:
            with contextlib.suppress(sqlite3.Error, OSError), contextlib.ExitStack() as stack:
                stack.callback(self._guard.end_write)
                self._guard.begin_write(connection)
                connection.execute("COMMIT")
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _pause_loop(self) -> None:
        """Waits for the transaction's statements, since other processes wait for its lock."""
        if self._working.locked():
            if self._working.acquire(timeout=_LEND_LONGEST):
                self._working.release()
        else:
            time.sleep(_LEND_WAITING)


def _in_snapshot(work: Callable[[sqlite3.Connection], T], connection: sqlite3.Connection) -> T:
    connection.execute("BEGIN")
    try:
        return work(connection)
    finally:
        connection.rollback()


def _means_locked(error: sqlite3.OperationalError | BlockingIOError) -> bool:
    return isinstance(error, BlockingIOError) or error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY


def _call_on_daemon_thread(function: Callable[[], T]) -> T:
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join()
    return outcome.result()
