"""Which nodes' processes are alive: each keeps a file locked, and the system frees the lock at its death.

The lock must survive a step that reads the file, and must not pass to a forked child (see `descriptors`).
It must also conflict with SQLite's own locks: perdure 0.1 holds and tests these files as empty databases.
"""

import contextlib
import os
import secrets
import sqlite3
from pathlib import Path

from perdure.core.codec import digest
from perdure.storage.sqlite import descriptors, ownership
from perdure.storage.sqlite.descriptors import WHOLE_FILE, Descriptor


class Presence:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._folder = database.with_name(f"{database.name}-nodes")
        self._held: dict[str, contextlib.ExitStack] = {}

    def hold_liveness_lock(self, node: str) -> None:
        if node in self._held:
            if self._file(node).exists():
                return
            self._held.pop(node).close()
        self._make_folder()
        self._held[node] = self._hold(self._file(node))

    def is_dead(self, node: str) -> bool:
        file = self._file(node)
        try:
            if self._is_held(file):
                return False
        except FileNotFoundError:
            return self._folder.is_dir()
        except (sqlite3.Error, OSError):
            return False
        with contextlib.suppress(OSError):
            file.unlink()
        return True

    def close(self) -> None:
        while self._held:
            node, lock = self._held.popitem()
            lock.close()
            with contextlib.suppress(OSError):
                self._file(node).unlink()

    def _make_folder(self) -> None:
        if self._folder.is_dir() and not os.access(self._folder, os.W_OK | os.X_OK):
            self._remove_foreign_folder()
        self._folder.mkdir(exist_ok=True)
        ownership.share_folder(self._folder, self._database)

    def _remove_foreign_folder(self) -> None:
        """Removes a folder that another user has left, or renames it if it holds the files of dead nodes."""
        try:
            self._folder.rmdir()
        except FileNotFoundError:
            pass
        except OSError:
            if any(self._is_held(file) for file in self._folder.iterdir()):
                raise PermissionError(
                    f"{self._folder} is not writable, and another user's worker uses it"
                ) from None
            if not os.access(self._folder, os.W_OK | os.X_OK):  # a sibling may have replaced it by now
                self._folder.rename(f"{self._folder}-unused-{secrets.token_hex(4)}")

    def _hold(self, file: Path) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            try:
                descriptor = Descriptor(file, os.O_RDWR | os.O_CREAT | os.O_EXCL)
                stack.callback(descriptor.close)
                ownership.share_file(descriptor, self._database)
            except FileExistsError:
                descriptor = stack.enter_context(contextlib.closing(Descriptor(file)))
            if descriptors.has_ofd_locks(self._folder):
                descriptor.lock(WHOLE_FILE, exclusive=True)
            else:
                descriptor.flock()
                # On macOS and BSD the flock shuts SQLite out, here and in other processes alike.
                with contextlib.suppress(sqlite3.OperationalError):
                    stack.callback(_lock_as_database(file).close)
            return stack.pop_all()

    def _is_held(self, file: Path) -> bool:
        with contextlib.closing(Descriptor(file, os.O_RDONLY)) as descriptor:
            if descriptors.has_ofd_locks(self._folder):
                return descriptor.is_locked(WHOLE_FILE)
            try:
                descriptor.flock()
            except BlockingIOError:
                return True
        try:
            _lock_as_database(file).close()
        except sqlite3.OperationalError:
            return True
        return False

    def _file(self, node: str) -> Path:
        return self._folder / digest(node)


def _lock_as_database(file: Path) -> sqlite3.Connection:
    uri = f"{file.as_uri()}?mode=rw"
    lock = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error:
        lock.close()
        raise
    return lock
