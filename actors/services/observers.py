"""Tells the application's observers of each ending, at least once.

An ending is stored with a mark that the observers have not been called yet, and its node keeps the run until
they have. If the node dies first, the mark makes the run due, and the next owner tells them.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from perdure.actors.storage_actor import StorageActor
from perdure.actors.tasks import Backoff, Tasks
from perdure.core.errors import Unavailable
from perdure.core.ledger.requests import Release

logger = logging.getLogger("perdure")


class Observers:
    def __init__(
        self,
        node_id: str,
        storage: StorageActor,
        tasks: Tasks,
        observe: Callable[[str], Awaitable[None]] | None,
        told: Callable[[str], None],
        at_once: int,
    ) -> None:
        """`observe` is given each ending until it returns without raising. `told` follows each try."""
        self._node_id, self._storage, self._tasks = node_id, storage, tasks
        self._observe, self._told = observe, told
        self.telling: set[tuple[str, int]] = set()
        """The id and epoch of each run whose observers are being called, or wait for a place."""
        self._places = asyncio.Semaphore(at_once)
        self._backoff = Backoff()
        self._closed = False

    def tell(self, run: str, epoch: int) -> None:
        if not self._closed and (run, epoch) not in self.telling:
            self.telling.add((run, epoch))
            self._tasks.spawn(self._tell(run, epoch))

    def close(self) -> None:
        self._closed = True

    async def _tell(self, run: str, epoch: int) -> None:
        release = Release(run, self._node_id, epoch, observed=True)
        try:
            if self._observe is not None:
                async with self._places:
                    await self._observe(run)
        except Exception as error:
            release.delay = self._backoff.next_pause(run)
            if not isinstance(error, Unavailable):
                logger.exception(
                    "an observer failed for run %r, and will be told again in %g s", run, release.delay
                )
        finally:
            self.telling.remove((run, epoch))
            self._told(run)
        self._storage.submit(release, lambda _: None)
