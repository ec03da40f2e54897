"""Keeps the node's copy of what is paused, and wakes the runs that an ended pause has held."""

import contextlib
from collections.abc import Callable

import msgspec

from perdure.actors.services.lease import Lease
from perdure.actors.storage_actor import StorageActor
from perdure.core.ledger import queries
from perdure.core.ledger.records import PAUSES_NOTE, NoteRow, Pauses, pauses_in
from perdure.core.ledger.requests import WakeHeld
from perdure.storage.store import Locked


class PauseKeeper(msgspec.Struct):
    storage: StorageActor
    lease: Lease
    changed: Callable[[Pauses], None]

    async def load(self) -> None:
        """Comes after the node has taken its lease, so that whoever pauses later waits for this node."""
        self._learn(next(iter(await self.storage.read(queries.notes(*PAUSES_NOTE))), None))

    async def follow(self, note: NoteRow | None) -> bool:
        """Says whether more runs are left to wake."""
        if self._learn(note).waking:
            with contextlib.suppress(Locked):
                return await self.storage.write(WakeHeld())
        return False

    def _learn(self, note: NoteRow | None) -> Pauses:
        pauses = pauses_in(note)
        if pauses.revision > self.lease.row.pauses_seen:
            self.changed(pauses)
            self.lease.acknowledge_pauses(pauses.revision)
        return pauses
