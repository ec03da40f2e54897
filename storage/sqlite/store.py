"""The store on a SQLite file: one connection writes, and another reads beside it."""

import logging
import os
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from perdure.core.errors import Invalid, NotFound, Unavailable
from perdure.core.ledger.commit import commit
from perdure.core.ledger.queries import Query
from perdure.core.ledger.requests import Committed, Notices, Request
from perdure.storage.sqlite.connection import Connection
from perdure.storage.sqlite.migrations import MIGRATIONS, migrate, version_of
from perdure.storage.sqlite.presence import Presence
from perdure.storage.sqlite.tables import SqliteTables
from perdure.storage.store import Capabilities, finish_now

T = TypeVar("T")
logger = logging.getLogger("perdure")

_SMALLEST_DATABASE = 512
_BAD_FILE = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CORRUPT)


class SqliteStore:
    """With `create=False`, a file that is absent or has no perdure tables is `NotFound`."""

    capabilities = Capabilities(durable=True, notifications=False)

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self.path = Path(path).expanduser().resolve()
        self._create = create
        self._presence = Presence(self.path)
        self._connections: list[Connection] = []

    async def open(self, listener: Callable[[Notices], None]) -> None:
        self._check_file()
        try:
            await self._connect()
        except BaseException as error:
            await self.close()
            if not isinstance(error, sqlite3.Error):
                raise
            if error.sqlite_errorcode & 0xFF in _BAD_FILE:
                raise Invalid(f"{self.path} cannot be used as a perdure store: {error}") from error
            raise self._unavailable(error) from error

    def _check_file(self) -> None:
        path, reason = self.path, None
        if not os.path.exists(path):
            if not self._create:
                raise NotFound(f"there is no store at {path}")
            if not os.path.isdir(path.parent):
                reason = "its folder does not exist"
        elif not path.is_file():
            reason = "it is not a file"
        elif 0 < path.stat().st_size < _SMALLEST_DATABASE:  # SQLite would write over a file of one byte
            reason = "file is not a database"
        elif not os.access(path, os.W_OK):
            reason = "it is not writable"
        if reason is None and not os.access(path.parent, os.W_OK):
            reason = "its folder is not writable"
        if reason is not None:
            raise Invalid(f"{path} cannot be used as a perdure store: {reason}")

    async def _connect(self) -> None:
        writer = await Connection.open(self.path, create=self._create)
        self._connections.append(writer)
        version = await writer.run(lambda db: version_of(db, self.path), "BEGIN")
        if not version and not self._create:
            raise NotFound(f"{self.path} is not a perdure store: it has no perdure tables")
        await writer.run(_make_durable, None)
        if version < len(MIGRATIONS):
            await writer.run(lambda db: migrate(db, self.path), "BEGIN IMMEDIATE")
        if not version:
            logger.info("created the store %s", self.path)
        self._connections.append(await Connection.open(self.path, create=False))

    async def close(self) -> None:
        while self._connections:
            await self._connections.pop().close()
        self._presence.close()

    async def commit(self, requests: Sequence[Request[Any]]) -> Committed:
        return await self._run(
            0, lambda db: finish_now(commit(SqliteTables(db), requests)), "BEGIN IMMEDIATE"
        )

    async def read(self, query: Query[T]) -> T:
        return await self._run(1, lambda db: finish_now(query.answer(SqliteTables(db))), "BEGIN")

    async def attend(self, node: str) -> None:
        await self._run(1, lambda _: self._presence.attend(node), None)

    async def departed(self, nodes: Sequence[str]) -> list[str]:
        return await self._run(1, lambda _: [node for node in nodes if self._presence.departed(node)], None)

    async def _run(self, which: int, work: Callable[[sqlite3.Connection], T], begin: str | None) -> T:
        if len(self._connections) < 2:
            raise Unavailable(f"the store {self.path} is closed")
        try:
            return await self._connections[which].run(work, begin)
        except sqlite3.IntegrityError:
            raise
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> Unavailable:
        return Unavailable(f"the store {self.path} failed: {error}; try again once that is mended")


def _make_durable(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA journal_mode = WAL").fetchall()
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
    connection.execute("PRAGMA temp_store = MEMORY")
