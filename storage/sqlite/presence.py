"""Which nodes' processes are alive: each keeps a file locked, and the system frees the lock at its death.

The files are empty SQLite databases, since SQLite's locking is portable and holds within one process too.
"""

import contextlib
import sqlite3
from pathlib import Path

from perdure.core.codec import digest


class Presence:
    def __init__(self, database: Path) -> None:
        self._folder = database.with_name(f"{database.name}-nodes")
        self._held: dict[str, sqlite3.Connection] = {}

    def attend(self, node: str) -> None:
        if node in self._held:
            if self._file(node).exists():
                return
            self._held.pop(node).close()
        self._folder.mkdir(exist_ok=True)
        self._held[node] = self._lock(node, "rwc")

    def departed(self, node: str) -> bool:
        try:
            self._lock(node, "rw").close()
            self._file(node).unlink(missing_ok=True)
        except (sqlite3.Error, OSError):
            return self._folder.is_dir() and not self._file(node).exists()
        return True

    def close(self) -> None:
        for node, lock in self._held.items():
            lock.close()
            with contextlib.suppress(OSError):
                self._file(node).unlink()
        self._held.clear()

    def _lock(self, node: str, mode: str) -> sqlite3.Connection:
        uri = f"{self._file(node).as_uri()}?mode={mode}"
        lock = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error:
            lock.close()
            raise
        return lock

    def _file(self, node: str) -> Path:
        return self._folder / digest(node)
