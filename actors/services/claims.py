"""Claims runs for this node. One rule finds work: a run is due, and no node owns it."""

import asyncio

from perdure.actors.directory import Directory
from perdure.actors.futures import resolve
from perdure.actors.steps.running import Slots
from perdure.actors.storage_actor import StorageActor
from perdure.core.ledger import requests as q
from perdure.core.ledger.queries import SweepState
from perdure.core.ledger.records import NodeRow, RunRow, definition_name
from perdure.storage.store import Locked

MAX_CLAIM = 250


class Claims:
    def __init__(self, node: NodeRow, storage: StorageActor, directory: Directory, slots: Slots) -> None:
        self._node, self._storage, self._directory, self._slots = node, storage, directory, slots
        self.open = False
        """The node takes on runs."""
        self.backlog = False
        """Runs are due that this node had no room for."""
        self.reserved = 0
        """Counts the starts on their way to the store that will make a run here."""
        self.needs_reconcile = False
        """The node may own runs that it has no actor for, as after a commit whose reply was lost."""

    def room(self) -> int:
        """How many more runs the node could keep busy."""
        return self._slots.size - self.reserved - max(self._directory.active, self._slots.wanted)

    async def reconcile(self) -> None:
        if not self.needs_reconcile:
            return
        await self._storage.store.hold_liveness_lock(self._node.id)
        self.needs_reconcile = False
        try:
            await self._claim(q.ClaimRuns(self._node.id, self._node.definitions, 0, owned=True))
        except Locked:  # the rest of the sweep goes on, and the next tries again
            self.needs_reconcile = True

    def pass_on_mail(self, sweep: SweepState) -> None:
        for run, epoch in sweep.needs_read.items():
            self._directory.inbox_changed(run)
            if not self._directory.looks_after(run, epoch):
                self.needs_reconcile = True

    async def claim_due(self, sweep: SweepState) -> bool:
        """Says whether it claimed any, in which case more may be due."""
        node, room = self._node, min(self.room(), MAX_CLAIM)
        self.backlog = sweep.next_due is not None and sweep.next_due <= sweep.now
        if self.backlog and room > 0:
            return await self._claim(q.ClaimRuns(node.id, node.definitions, room)) > 0
        if sweep.unowned_mail:  # a cancel must not wait for a free slot
            await self._claim(q.ClaimRuns(node.id, node.definitions, 0, only=sweep.unowned_mail))
        return False

    async def _claim(self, request: q.ClaimRuns) -> int:
        done: asyncio.Future[int] = asyncio.get_running_loop().create_future()

        def claimed(rows: list[RunRow] | Exception) -> None:
            # Done in the reply itself, so that it keeps its order among the other commits' replies.
            if not isinstance(rows, Exception) and self.open:
                for row in rows:
                    self._adopt(row)
            resolve(done, rows if isinstance(rows, Exception) else len(rows))

        self._storage.submit(request, claimed)
        return await done

    def _adopt(self, row: RunRow) -> None:
        if definition_name(row.workflow, row.version) not in self._node.definitions:
            self._storage.submit(q.Release(row.id, self._node.id, row.epoch), lambda _: None)
        elif not self._directory.looks_after(row.id, row.epoch):
            self._directory.adopt(row)
