"""Nodes and the runs that they own. A node has one lease; each of its runs names it as owner."""

from msgspec.structs import replace

from perdure.core.ledger import deaths, lookups, tallies, tasks
from perdure.core.ledger import tables as t
from perdure.core.ledger.records import PAUSES_NOTE, Damage, RunRow, definition_name, pauses_in
from perdure.core.ledger.requests import ClaimRuns, Evict, Release, RenewLease
from perdure.core.ledger.transaction import Transaction


def renew(tx: Transaction, request: RenewLease) -> bool:
    node, known = request.node, tx.nodes.get(request.node.id)
    counts = known.tallies if known else {}
    if known is not None and known.was_evicted:
        known = None
    since, claims = (known.since, known.claims) if known else (tx.now, 0)
    row = replace(node, expires=tx.now + node.lease, since=since, claims=claims, tallies=counts)
    row.pauses_missed = (
        known.pauses_missed if known else pauses_in(tx.notes.get(PAUSES_NOTE, expected=False)).revision
    )
    tx.nodes.put(row)
    if known is None:
        deaths.retract(tx, node.id, blocked=request.blocked)
    return known is not None


def evict(tx: Transaction, request: Evict) -> None:
    node = tx.nodes.get(request.node)
    if (node is None or node.was_evicted) and request.why == "left":
        deaths.retract(tx, request.node, blocked=False)
    if node is None or (request.why == "expired" and not node.has_expired(tx.now)):
        return
    owned, locked = _owned(tx, node.id)
    if locked:  # the node's row stays, with its lease ended, so that it is evicted again
        tx.nodes.put(replace(node, expires=0.0))
    else:
        tx.nodes.drop(node.id)
        tallies.add_to_notes(tx, node.tallies)
    was_lost, certain = request.why != "left" and not node.was_evicted, request.why == "died"
    for row in owned:
        if was_lost and row.is_due(tx.now):
            row.deaths = deaths.record(tx, node, row.deaths, certain=certain)
        row.owner, row.shut_until = None, 0.0
        row.orphaned = row.orphaned or request.why != "left"
        if row.gated:
            tx.evicted_runs.append(row.seq)
        tx.runs.put(row)
        tx.notices.due = True
    if node.remote_steps or not node.lease:  # a damaged row no longer says
        tasks.hand_back(tx, node, crashed=was_lost, certain=certain)


def claim(tx: Transaction, request: ClaimRuns) -> list[RunRow]:
    node = tx.nodes.get(request.node)
    if node is None or not node.may_take_runs:
        return []
    if request.owned:
        # An earlier claim whose reply was lost may still be on its way to the store. This makes it fail.
        node.claims += 1
        tx.nodes.put(node)
        owned, locked = _owned(tx, node.id)
        return [row for row in owned + locked if not _must_be_set_aside(row)]

    def is_free(row: RunRow) -> bool:
        served = definition_name(row.workflow, row.version) in request.definitions
        return row.owner is None and row.is_due(tx.now) and served and not _must_be_set_aside(row)

    if request.only is None:
        found = tx.look_up(lookups.due_runs, tuple(request.definitions), tx.now, request.limit)
        due = tx.runs.adopt(found, is_free, skip_locked=True)
        taken = sorted(due, key=lambda row: (row.wake_at or 0.0, row.seq))[: request.limit]
    else:
        named = [
            tx.runs.get(run) for run in dict.fromkeys(request.only) if not tx.known.is_locked(t.RUNS, run)
        ]
        taken = [row for row in named if row is not None and is_free(row)]
    for row in taken:
        row.owner, row.epoch, node.claims = node.id, row.epoch + 1, node.claims + 1
        tx.runs.put(row)
        tx.nodes.put(node)
    return taken


def set_aside_damaged(tx: Transaction) -> None:
    """Whichever request has met a run whose own row is damaged, no node is to look at that run again."""
    for row in tx.runs.rows.values():
        if row is not None and row.damage is not None and _must_be_set_aside(row):
            row.owner, row.needs_read = None, False
            row.wake(None)
            tx.runs.put(row)


def _must_be_set_aside(row: RunRow) -> bool:
    return row.is_stand_in and not row.ending


def release(tx: Transaction, request: Release) -> None:
    row = tx.runs.get(request.run)
    if row is None or row.owner != request.node or row.epoch != request.epoch:
        return
    row.owner, row.shut_until = None, 0.0
    if request.delay is not None:
        row.wake(tx.now + request.delay)
    elif (request.observed and row.ending) or request.damage is not None:  # a failover can lose an ending
        row.wake(None)
        row.needs_read = False
    if request.damage is not None:
        row.damage = Damage(request.damage)
    tx.notices.due = tx.notices.due or row.wake_at is not None
    tx.runs.put(row)


def _owned(tx: Transaction, node: str) -> tuple[list[RunRow], list[RunRow]]:
    """The node's runs that can be changed, and those that someone keeps locked."""
    found = tx.look_up(lookups.owned_runs, node)
    owned = tx.runs.adopt(found, lambda row: row.owner == node, skip_locked=True)
    return sorted(owned, key=lambda row: row.id), [row for row in found if tx.known.is_locked(t.RUNS, row.id)]
