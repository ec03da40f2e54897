"""One SQLite connection on its own thread, which runs a whole transaction for each trip from the loop."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import aiosqlite

from perdure.core.errors import Unavailable

T = TypeVar("T")
logger = logging.getLogger("perdure")

_LATE = 0.002
"""After this long, a trip is taken to be short of the GIL."""
_LEND_WORKING = 0.01
_LEND_WAITING = 0.0002
_WARN_LOCKED = 5.0


class Connection:
    def __init__(self, path: Path, database: aiosqlite.Connection) -> None:
        self._path = path
        self._database = database
        self._closing = False
        self._trips = 0
        self._lender: asyncio.TimerHandle | None = None
        # Held while the thread has Python to run; free while it is idle, syncing or waiting for a lock.
        self._working = threading.Lock()

    @classmethod
    async def open(cls, path: Path, *, create: bool) -> "Connection":
        uri = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
        database = aiosqlite.connect(uri, uri=True, timeout=0, isolation_level=None, cached_statements=512)
        database._thread.daemon = True  # or a program whose clean-up was interrupted could never exit
        return cls(path, await database)

    async def close(self) -> None:
        self._closing = True
        if self._lender is not None:
            self._lender.cancel()
        await self._database.close()

    async def run(self, work: Callable[[sqlite3.Connection], T], begin: str | None) -> T:
        """Runs `work` inside the transaction that `begin` opens. Waits for as long as the file is locked."""
        if self._closing:
            raise Unavailable(f"the store {self._path} is closed")
        self._trips += 1
        if self._lender is None:
            self._lender = asyncio.get_running_loop().call_later(_LATE, self._lend_gil)
        try:
            # aiosqlite has no public way to run a function on its thread; a trip a statement is far slower.
            result: T = await self._database._execute(self._patiently, work, begin)  # type: ignore[no-untyped-call]
            return result
        finally:
            self._trips -= 1
            if not self._trips and self._lender is not None:
                self._lender.cancel()
                self._lender = None

    def _lend_gil(self) -> None:
        """Blocks the loop for a moment.

        A busy loop frees the GIL only for the instant of each `select`, and that restarts the wait after
        which Python would force a switch. Without this the thread may never run.
        """
        if self._working.locked():
            if self._working.acquire(timeout=_LEND_WORKING):
                self._working.release()
        else:
            time.sleep(_LEND_WAITING)
        self._lender = asyncio.get_running_loop().call_later(_LATE, self._lend_gil)

    def _patiently(self, work: Callable[[sqlite3.Connection], T], begin: str | None) -> T:
        # SQLite's own busy handler cannot be interrupted, and backs off so far that a busy peer starves it.
        started, warned = time.monotonic(), False
        while True:
            try:
                return self._transact(work, begin)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or self._closing:
                    raise
            waited = time.monotonic() - started
            if waited > _WARN_LOCKED and not warned:
                warned = True
                logger.warning("still waiting for %s, which another connection keeps locked", self._path)
            time.sleep(min(0.0003 + waited / 50, 0.02))

    def _transact(self, work: Callable[[sqlite3.Connection], T], begin: str | None) -> T:
        connection = self._database._conn
        try:
            with self._working:
                if begin is not None:
                    connection.execute(begin)
                result = work(connection)
            if begin is not None:
                connection.execute("COMMIT")
            return result
        except BaseException:
            connection.rollback()
            raise
