"""How a run ends, is reopened, and is removed."""

from typing import Any

from perdure.core.errors import Duplicate, Error, WrongState
from perdure.core.ledger import deaths, lookups, mail, starts, tasks
from perdure.core.ledger import tables as t
from perdure.core.ledger.records import RunRow, birth, definition_name, is_parent, key_name, tags_of
from perdure.core.ledger.requests import Delete, ForceCancel, Moved, Purge, RetryRun
from perdure.core.ledger.transaction import Rows, Transaction
from perdure.core.messages import Kind
from perdure.core.status import Status
from perdure.core.values import NULL

_PURGE_BATCH = 100


def finish(tx: Transaction, row: RunRow, *, keep: bool, owed: bool) -> None:
    """Follows the write of an ending, whose status and position the row already has."""
    row.finished_at, row.needs_read, row.deaths, row.task_deaths = tx.now, False, (), {}
    if row.paused or row.held:
        with tx.retagging(row):
            row.paused, row.held = False, ()
    if not keep:
        mail.remove(tx, row, row.inbox_head)
        if row.names:
            starts.free_names(tx, row, list(row.names))
    if row.gated:
        tx.ended_runs.append(row.seq)
    if row.tasks or row.is_stand_in:
        tasks.drop_all(tx, row)
    if owed:
        tx.make_due(row)
    else:
        row.owner = None
        row.wake(None)
    tx.notices.news.append(row.id)
    if row.watchers:
        starts.tell_watchers(tx, row, row.watchers)


def cancel_child(tx: Transaction, parent: RunRow, run: str) -> None:
    """A run that the parent only joined, by its id or key, goes on."""
    child = tx.runs.get(run)
    if child is not None and is_parent(parent, child):
        mail.put(tx, child, Kind.CANCEL)


def force_cancel(tx: Transaction, request: ForceCancel) -> Error | None:
    row = tx.runs.get(request.run)
    if row is None:
        return mail.no_run(request.run)
    if row.ending:
        return None
    if row.is_stand_in:
        _recover_holdings(tx, row)
    tx.log(row, 1, request.events)
    row.turn += 1
    row.status, row.ending, row.updated_at, row.summary = Status.CANCELLED, row.head, tx.now, NULL
    finish(tx, row, keep=False, owed=True)
    if row.owner is not None:
        tx.notify_owner(row)
    running = [child for child in tx.look_up(lookups.children, row.id) if not child.ending]
    for child in tx.runs.adopt(
        running, lambda child: any(watcher == row.id for watcher, _ in child.watchers)
    ):
        cancel_child(tx, row, child.id)
    return None


def _recover_holdings(tx: Transaction, row: RunRow) -> list[str]:
    """Puts back the log's head, the key and the tokens, which a damaged row has lost. Returns its tags."""
    for head, names, tags in tx.look_up(lookups.holdings, row.seq, row.id):
        row.head = head
        row.names |= {name: 0 for name in names if (held := tx.names.get(name)) and held.run_id == row.id}
        return tags
    return []


def retry_run(tx: Transaction, request: RetryRun) -> Error | None:
    reopened = []
    reopenings = {each.run: each for each in request.runs}.values()  # two calls may await one child
    # All the rows are read before the first refusal, so that those which are missing load together.
    for reopening, row in [(each, tx.runs.get(each.run)) for each in reopenings]:
        if row is None:
            return mail.no_run(reopening.run)
        if reopening.unfinished is None:
            same = row.epoch == reopening.epoch and row.status.finished
        else:
            same = reopening.unfinished == (*birth(row), row.generation) and not row.ending
        if not same or row.head != reopening.head:
            return Moved(f"run {row.id!r} has changed since its log was read")
        names = dict(reopening.tokens)
        if row.key is not None:
            names[key_name(row.workflow, row.key)] = 0
        for name, hook in names.items():
            held = tx.names.get(name, expected=False)
            if held is not None and held.run_id != row.id:
                what = "a hook's token" if hook else f"the key {row.key!r}"
                return Duplicate(f"run {row.id!r} cannot be retried while run {held.run_id!r} holds {what}")
        reopened.append((row, reopening, names))
    for row, reopening, names in reopened:
        starts.free_names(tx, row, [name for name, hook in row.names.items() if hook and name not in names])
        for name, hook in names.items():
            starts.take_name(tx, row, name, hook)
        tx.log(row, 1, reopening.events)
        for key, answer in reopening.answers:
            mail.answer(tx, row, key, answer)
        row.status, row.ending, row.ended, row.summary = Status.BUSY, 0, reopening.ended, NULL
        row.epoch, row.turn = row.epoch + 1, row.turn + 1
        row.updated_at, row.finished_at, row.deaths = tx.now, None, ()
        if reopening.unfinished is None:
            row.owner = None
            tx.make_due(row)
        else:  # its owner must learn that it has to load the run again
            tx.notify_owner(row)
            tx.ended_runs += [row.seq] if row.gated else []
    return None


def delete(tx: Transaction, request: Delete) -> Error | None:
    row = tx.runs.get(request.run)
    if row is None:
        return mail.no_run(request.run)
    if not row.status.finished:
        return WrongState(f"run {row.id!r} is {row.status}; cancel it before deleting it")
    _remove(tx, [row])
    return None


def purge(tx: Transaction, request: Purge) -> bool:
    names, gates = _drop_expired(tx, tx.names), _drop_expired(tx, tx.gates)
    deaths.forget_old(tx, _PURGE_BATCH)
    old = [] if request.retention is None else _past_keeping(tx, tx.now - request.retention)
    _remove(tx, old)
    if request.retention is not None:
        refused = tx.look_up(lookups.refused_entries, tx.now - request.retention, _PURGE_BATCH)
        for entry in tx.outbox.adopt(refused, lambda entry: entry in refused, skip_locked=True):
            tx.outbox.drop(entry.key)
    return max(names, gates, len(old)) > _PURGE_BATCH // 2


def _drop_expired(tx: Transaction, rows: Rows[Any]) -> int:
    found = tx.look_up(lookups.expired, rows.table, tx.now, _PURGE_BATCH)
    for row in (expired := rows.adopt(found, lambda row: row in found, skip_locked=True)):
        rows.drop(row.name)
    return len(expired)


def _past_keeping(tx: Transaction, cutoff: float) -> list[RunRow]:
    """An ending that is owed to observers stays for as long as some node could still tell them."""
    served = {name for node in tx.look_up(lookups.nodes) for name in node.definitions}

    def may_go(row: RunRow) -> bool:
        owed = row.wake_at is not None and definition_name(row.workflow, row.version) in served
        return row.finished_at is not None and row.finished_at <= cutoff and not row.owner and not owed

    for limit in (_PURGE_BATCH, 20 * _PURGE_BATCH):  # the second looks past those that must stay
        found = tx.look_up(lookups.finished_runs, cutoff, limit)
        going = [row for row in found if may_go(row)][:_PURGE_BATCH]
        if len(found) < limit or len(going) > _PURGE_BATCH // 2:
            break
    return tx.runs.adopt(going, may_go, skip_locked=True)


def _remove(tx: Transaction, rows: list[RunRow]) -> None:
    for row in rows:
        for tag in _recover_holdings(tx, row) if row.is_stand_in else tags_of(row):
            tx.delete(t.TAGS, (tag, row.seq))
        starts.free_names(tx, row, list(row.names))
        for table in (t.LOG, t.MAIL, t.DATA, t.CHUNKS):
            tx.clear(table, row.seq)
        tx.runs.drop(row.id)
        tx.notices.news.append(row.id)
    if seqs := tuple(row.seq for row in rows):
        found = tx.look_up(lookups.rows_of_runs, t.RECEIPTS, seqs)
        for receipt in tx.receipts.adopt(found, lambda receipt: receipt.run in seqs):
            tx.receipts.drop(receipt.key)
