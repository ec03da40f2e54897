"""Nodes and the runs that they own. A node has one lease; each of its runs names it as owner."""

from msgspec.structs import replace

from perdure.core.ledger import tables as t
from perdure.core.ledger.records import RunRow, definition_name
from perdure.core.ledger.requests import Beat, Evict, Release, Take
from perdure.core.ledger.transaction import Transaction


async def beat(tx: Transaction, request: Beat) -> bool:
    known = await tx.nodes.get(request.node.id) is not None
    tx.nodes.put(replace(request.node, expires=tx.now + request.node.lease))
    return known


async def evict(tx: Transaction, request: Evict) -> None:
    node = await tx.nodes.get(request.node)
    if node is None or (request.why == "expired" and node.expires > tx.now):
        return
    tx.nodes.drop(node.id)
    for row in await _owned(tx, node.id):
        row.owner, row.shut_until = None, 0.0
        row.orphaned = row.orphaned or request.why != "left"
        if row.gated:
            tx.voided.append(row.seq)
        tx.runs.put(row)
        tx.notices.due = True


async def take(tx: Transaction, request: Take) -> list[RunRow]:
    if await tx.nodes.get(request.node) is None:
        return []
    if request.owned:
        return await _owned(tx, request.node)
    if request.only is None:
        await tx.flush()
        rows = tx.runs.adopt(await tx.tables.due(request.definitions, tx.now, request.limit, lock=True))
    else:
        rows = [row for run in request.only if (row := await tx.runs.get(run)) is not None]
    taken = []
    for row in rows:
        due = row.owner is None and row.wake_at is not None and row.wake_at <= tx.now
        if due and definition_name(row.workflow, row.version) in request.definitions:
            row.owner, row.epoch = request.node, row.epoch + 1
            tx.runs.put(row)
            taken.append(row)
    return taken


async def release(tx: Transaction, request: Release) -> None:
    row = await tx.runs.get(request.run)
    if row is None or row.owner != request.node or row.epoch != request.epoch:
        return
    row.owner, row.shut_until = None, 0.0
    if request.delay is not None:
        row.wake_at = tx.now + request.delay
    elif request.observed:
        row.wake_at, row.knocked = None, False
    tx.notices.due = tx.notices.due or row.wake_at is not None
    tx.runs.put(row)


async def _owned(tx: Transaction, node: str) -> list[RunRow]:
    await tx.flush()
    return tx.runs.adopt(await tx.tables.find(t.RUNS, ("owner", "=", node), order=("id",), lock=True))
