"""Pauses a workflow or a step, and resizes a line, on all nodes."""

import asyncio
import contextlib

import msgspec
from msgspec import Raw

from perdure.actors.node import Node
from perdure.actors.polling import POLL_FASTEST, POLL_SLOWEST
from perdure.core.ledger import queries
from perdure.core.ledger.records import LIMIT_KIND, NoteRow
from perdure.core.ledger.requests import CompareAndSet, Evict, PauseName, Readmit
from perdure.core.ledger.tables import GATES, NODES
from perdure.storage.store import Locked

_GATES_AT_ONCE = 500
_GRACE = 2.0
"""Seconds that a node whose lease has ended is given to renew it, as it will after the store's outage."""


async def set_paused(node: Node, name: str, *, paused: bool) -> None:
    """A pause returns once every node has heard of it, or has been evicted for silence past its lease."""
    storage, delay, waited = node.storage, POLL_FASTEST, 0.0
    revision = await storage.write(PauseName(name, paused))
    while paused:
        nodes = await storage.read(queries.Find(NODES, []))
        if not (late := [each for each in nodes if each.pauses_seen < revision and not each.was_evicted]):
            return
        await asyncio.sleep(delay := min(2 * delay, POLL_SLOWEST))
        if (waited := waited + delay) >= _GRACE:
            waited = 0.0
            for each in late:  # the store passes over those whose lease has not ended
                with contextlib.suppress(Locked):
                    await storage.write(Evict(each.id, "expired"))


async def set_limit(node: Node, line: str, size: int | None) -> None:
    storage, value = node.storage, Raw(msgspec.json.encode(size))
    while True:
        revision = sum(note.revision for note in await storage.read(queries.notes(LIMIT_KIND, line)))
        if await storage.write(
            CompareAndSet(NoteRow(LIMIT_KIND, line, revision, value), remove=size is None)
        ):
            break
    after = ""
    while gates := await storage.read(
        queries.Find(GATES, [("name", ">", after)], ("name",), limit=_GATES_AT_ONCE)
    ):
        # Also those with no waiter yet: one may be in a commit that has read the old size.
        if names := [gate.name for gate in gates if gate.line == line]:
            await storage.write(Readmit(names))
        after = gates[-1].name
