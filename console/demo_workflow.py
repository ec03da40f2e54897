"""The workflow of `perdure demo`: the SHA-256 of every file in a folder. Nothing in it deals with crashes."""

import asyncio
import hashlib
import os
from urllib.parse import quote, unquote_to_bytes

from perdure import emit, step, update_data, workflow

BATCHES = 60


@step
def list_files(folder: bytes) -> list[str]:
    """Regular files, as `find . -type f` has them. Names are %-quoted, since they need not be UTF-8."""
    found: list[bytes] = []
    # A subfolder that cannot be read is listed too, so that it is reported with the unreadable files.
    for parent, _, names in os.walk(folder, onerror=lambda error: found.append(error.filename)):
        paths = (os.path.join(parent, name) for name in names)
        found.extend(path for path in paths if os.path.isfile(path) and not os.path.islink(path))
    return [quote(os.path.relpath(path, folder)) for path in sorted(found)]


@step
def hash_files(folder: bytes, names: list[str]) -> dict[str, str | None]:
    """Each name's digest, or `None` for a file that cannot be read."""
    digests: dict[str, str | None] = {}
    for name in names:
        try:
            with open(os.path.join(folder, unquote_to_bytes(name)), "rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            digests[name] = None
    return digests


@workflow
async def manifest(folder: bytes) -> None:
    """Hashes in parallel steps, and streams the digests in order of name."""
    names = await list_files(folder)
    size = len(names) // BATCHES + 1
    batches = [names[first : first + size] for first in range(0, len(names), size)]
    update_data({"files": len(names), "batches": len(batches)})
    for task in [asyncio.ensure_future(hash_files(folder, batch)) for batch in batches]:
        await emit(await task)
