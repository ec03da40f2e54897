"""The store on a SQLite file: one connection writes, and another reads beside it."""

import contextlib
import logging
import math
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from perdure.core.errors import Invalid, NotFound, Unavailable
from perdure.core.ledger.commit import commit
from perdure.core.ledger.queries import Query
from perdure.core.ledger.requests import Committed, Notices, Request
from perdure.core.ledger.transaction import RowCache
from perdure.storage.connection_strings import without_password
from perdure.storage.sql import is_same_file
from perdure.storage.sqlite import ownership
from perdure.storage.sqlite.connection import Reader, Target, Writer
from perdure.storage.sqlite.guard import Guard
from perdure.storage.sqlite.migrations import MIGRATIONS, migrate, version_of
from perdure.storage.sqlite.presence import Presence
from perdure.storage.sqlite.tables import SqliteTables
from perdure.storage.store import Capabilities, finish_now
from perdure.storage.upgrades import Upgrade

T = TypeVar("T")
logger = logging.getLogger("perdure")

_OLDEST_SQLITE = (3, 33)
"""The first with `UPDATE ... FROM`."""
_WAL_SIZE_LIMIT = 6 << 20
"""What a long WAL is cut back to. SQLite checkpoints at 4 MiB, so a WAL in ordinary use is never cut."""
_SMALLEST_DATABASE = 512
_BAD_FILE = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CORRUPT)


class SqliteStore:
    """A store in one SQLite file, for the processes of one machine.

    With `create=False`, a file that is absent or has no perdure tables is `NotFound`. A call that has waited
    `timeout` seconds for a locked file raises `Unavailable`; by default it waits for as long as it takes.
    """

    capabilities = Capabilities(durable=True, notifications=False, transactions=True)
    knows_deaths = True
    dialect = "sqlite"
    outbox_insert = """INSERT INTO main.perdure_outbox (key, run_id, workflow, number, doc)
        SELECT ?, ?, ?, place, ? || place || '}'
        FROM (SELECT coalesce(max(number), 0) + 1 AS place FROM main.perdure_outbox WHERE number > 0)"""

    def __init__(
        self, path: str | os.PathLike[str], *, create: bool = True, timeout: float = math.inf
    ) -> None:
        self.path = Path(path).expanduser().resolve()
        self._name = without_password(str(self.path))
        self._create, self._timeout = create, timeout
        self._presence = Presence(self.path)
        self._cache = RowCache()
        self.upgrade = Upgrade(self._name, self._is_outdated, self._migrate, self._read)
        self._writer: Writer | None = None
        self._reader: Reader | None = None
        self._opened_by = os.getpid()

    async def open(self, listener: Callable[[Notices], None]) -> None:
        _check_sqlite_version()
        self._check_file()
        if self._opened_by != os.getpid():
            self._opened_by, self._presence = os.getpid(), Presence(self.path)
            self._writer = self._reader = None
        try:
            await self._connect()
        except BaseException as error:
            await self.close()
            if not isinstance(error, sqlite3.Error | OSError):
                raise
            if isinstance(error, PermissionError) or _code_of(error) in _BAD_FILE:
                raise Invalid(f"{self._name} cannot be used as a perdure store: {error}") from error
            raise self._unavailable(error) from error

    def _check_file(self) -> None:
        path, reason = self.path, None
        if not os.path.exists(path):
            if not self._create:
                raise NotFound(f"there is no store at {self._name}")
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
            raise Invalid(f"{self._name} cannot be used as a perdure store: {reason}")

    async def _connect(self) -> None:
        if self._create:
            ownership.create_for_folder_owner(self.path)
        guard = Guard(self.path)
        uri = f"{self.path.as_uri()}?mode={'rwc' if self._create else 'rw'}"
        target = Target(uri=uri, name=self._name, timeout=self._timeout)
        writer = Writer(target, guard)
        await writer.open()
        self._writer = writer
        await writer.run(lambda _: guard.hold_database())
        version = await writer.read(lambda db: version_of(db, self._name))
        if not version and not self._create:
            raise NotFound(f"{self._name} is not a perdure store: it has no perdure tables")
        await writer.run(_configure)
        await writer.run(guard.hold_index)
        if not version:
            await writer.write(lambda db: migrate(db, self._name))
            logger.info("created the store %s", self._name)
        reader = Reader(target, guard)
        await reader.open()
        self._reader = reader
        await self.upgrade.opened(outdated=0 < version < len(MIGRATIONS))

    async def _is_outdated(self) -> bool:
        with self._connections() as (_, reader):
            return await reader.read(lambda db: version_of(db, self._name)) < len(MIGRATIONS)

    async def _migrate(self) -> None:
        with self._connections() as (writer, _):
            await writer.write(lambda db: migrate(db, self._name))

    async def close(self) -> None:
        if self._opened_by != os.getpid():  # the threads, locks and node files are the parent's
            return
        reader, writer, self._reader, self._writer = self._reader, self._writer, None, None
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._presence.close)
            for connection in (writer, reader):
                if connection is not None:
                    stack.push_async_callback(connection.close)

    async def commit(self, requests: Sequence[Request[Any]]) -> Committed:
        if self.upgrade.pending:
            await self.upgrade.before_write()
        with self._connections() as (writer, _):
            return await writer.write(lambda db: finish_now(commit(SqliteTables(db), requests, self._cache)))

    async def read(self, query: Query[T]) -> T:
        return await (self.upgrade.read if self.upgrade.pending else self._read)(query)

    async def _read(self, query: Query[T]) -> T:
        with self._connections() as (_, reader):
            return await reader.read(lambda db: finish_now(query.answer(SqliteTables(db))))

    async def is_on(self, database: str) -> bool:
        return is_same_file(self.path, database)

    async def hold_liveness_lock(self, node: str) -> None:
        with self._connections() as (_, reader):
            await reader.run(lambda _: self._presence.hold_liveness_lock(node))

    async def dead_nodes(self, nodes: Sequence[str]) -> list[str]:
        with self._connections() as (_, reader):
            return await reader.run(lambda _: [node for node in nodes if self._presence.is_dead(node)])

    @contextlib.contextmanager
    def _connections(self) -> Iterator[tuple[Writer, Reader]]:
        """Gives the open connections, and turns their errors into `Unavailable`."""
        if self._writer is None or self._reader is None:
            raise Unavailable(f"the store {self._name} is closed")
        if self._opened_by != os.getpid():
            raise Unavailable(f"the store {self._name} was opened before a fork; open a new Runtime after it")
        try:
            yield self._writer, self._reader
        except sqlite3.IntegrityError:
            raise
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> Unavailable:
        cause = without_password(str(error))
        return Unavailable(f"the store {self._name} failed: {cause}; try again once that is mended")


def _check_sqlite_version() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        found, needed = (".".join(map(str, each)) for each in (sqlite3.sqlite_version_info, _OLDEST_SQLITE))
        raise Invalid(
            f"a SQLite store needs SQLite {needed} or later, and this Python has SQLite {found}; "
            "use a Python with a newer SQLite, or a PostgreSQL store"
        )


def _configure(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA journal_mode = WAL").fetchall()
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
    connection.execute("PRAGMA temp_store = MEMORY")
    connection.execute(f"PRAGMA journal_size_limit = {_WAL_SIZE_LIMIT}").fetchall()


def _code_of(error: Exception) -> int:
    """SQLite's primary result code, or 0 for an error that did not come from SQLite."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
