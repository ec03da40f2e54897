"""Starting a run: its id, its key, and its tie to a parent."""

from collections.abc import Sequence

from perdure.core.data import Change
from perdure.core.errors import Duplicate, Error
from perdure.core.ledger import lookups, mail, versions
from perdure.core.ledger import tables as t
from perdure.core.ledger.damage import Damaged
from perdure.core.ledger.records import NameRow, RunRow, TagRow, birth, key_name, tags_of
from perdure.core.ledger.requests import Create, Created, Slot
from perdure.core.ledger.transaction import Transaction
from perdure.core.messages import Kind
from perdure.core.status import Status


def names_of(request: Create) -> list[str]:
    names = [slot.name for slot in request.slots]
    if request.key is not None:
        names.append(key_name(request.workflow, request.key))
    return names


def create(tx: Transaction, request: Create) -> Created | Error:
    row = tx.runs.get(request.id, expected=False)
    if row is not None:
        return Created(row, new=False, clash=request.fingerprint not in (None, row.fingerprint))
    if request.key is not None:
        row = holder(tx, key_name(request.workflow, request.key))
    if row is None and request.slots:
        found = _slot_holder(tx, request)
        if isinstance(found, Error):
            return found
        row = found
    new = row is None
    if row is None:
        row = _insert(tx, request)
        tx.new_runs.append(request)
    if request.signal is not None:
        request.signal.run = row.id
        if isinstance(refusal := mail.post(tx, request.signal, patient=False), Error):
            return refusal
    return Created(row, new)


def start_child(tx: Transaction, parent: RunRow, request: Create) -> None:
    """The parent hears by mail what became of it. Asking twice does no harm."""
    outcome = create(tx, request)
    if isinstance(outcome, Error) or outcome.clash:
        why = str(outcome if isinstance(outcome, Error) else clash(request.id))
        mail.put(tx, parent, Kind.CHILD_REFUSED, entity=request.entity, subject=why)
        return
    child = outcome.row
    if child.id == parent.id and not request.detached:
        why = f"run {parent.id!r} would wait for itself; give the child another id or key"
        mail.put(tx, parent, Kind.CHILD_REFUSED, entity=request.entity, subject=why)
        return
    if request.detached or child.id != request.id:
        mail.put(tx, parent, Kind.CHILD_STARTED, entity=request.entity, subject=child.id)
    if request.detached:
        return
    if not is_watcher(parent, child):  # the entries are those of a deleted run that had the parent's id
        child.watchers = tuple(watcher for watcher in child.watchers if watcher[0] != parent.id)
    if (parent.id, request.entity) not in child.watchers:
        child.watchers += ((parent.id, request.entity),)
        if parent.fingerprint is not None:
            child.watcher_births[parent.id] = birth(parent)
        tx.runs.put(child)
    if child.status.finished:
        tell_watchers(tx, child, [(parent.id, request.entity)])


def is_watcher(row: RunRow, child: RunRow) -> bool:
    """Whether the child's watchers that have this run's id are this very run."""
    return child.watcher_births.get(row.id) in (None, birth(row))


def tell_watchers(tx: Transaction, child: RunRow, watchers: Sequence[tuple[str, int]]) -> None:
    """Mails each a copy of the log row that holds the child's ending."""
    entries = [entry for entry in tx.inserted(t.LOG, child.seq) if entry.position >= child.ending]
    if not entries or ((stored := tx.runs.as_stored(child.id)) and stored.ending == child.ending):
        entries = tx.look_up(lookups.log_row, child.seq, child.ending)
    for run, entity in watchers:
        if (parent := tx.runs.get(run)) is not None and is_watcher(parent, child):
            for entry in entries[:1]:
                mail.put(tx, parent, Kind.CHILD_ENDED, entity=entity, subject=child.id, body=entry.events)


def clash(run: str) -> Duplicate:
    return Duplicate(f"run {run!r} exists with another workflow or other arguments; choose another id")


def holder(tx: Transaction, name: str) -> RunRow | None:
    held = tx.names.get(name, expected=False)
    if held is not None and not held.run_id:
        raise Damaged(
            f"the row of perdure_names with name {name!r} is damaged; cancel the run that holds the key"
        )
    return None if held is None else tx.runs.get(held.run_id)


def take_name(tx: Transaction, row: RunRow, name: str, entity: int = 0) -> None:
    row.names[name] = entity
    tx.names.put(NameRow(name, row.id))


def free_names(tx: Transaction, row: RunRow, names: list[str]) -> None:
    for name in names:
        if row.names.pop(name, None) is not None:
            tx.names.drop(name)


def _slot_holder(tx: Transaction, request: Create) -> RunRow | Error | None:
    for slot in request.slots:
        held = tx.names.get(slot.name, expected=False)
        if slot.mode == "unique" and held is not None and (held.expires is None or held.expires > tx.now):
            return Duplicate(f"run {held.run_id!r} of {request.workflow!r} already stands for this start")
    for slot in request.slots:
        row = holder(tx, slot.name) if slot.mode == "debounce" else None
        if row is not None and _supersede(tx, row, request, slot):
            return row
    return None


def _supersede(tx: Transaction, row: RunRow, request: Create, slot: Slot) -> bool:
    """Gives a run that has not begun the new start's arguments and time, or else frees its slot."""
    tx.runs.put(row)
    if row.head > 1 or row.generation or row.owner is not None or row.inbox_head:
        free_names(tx, row, [slot.name])
        return False
    tx.clear(t.LOG, row.seq)
    tx.clear(t.DATA, row.seq)
    row.head, row.data, row.version, row.updated_at = 0, None, request.version, tx.now
    row.turn += 1  # the row guards the log, so it must change with it even if the clock stands still
    _begin(tx, row, request)
    return True


def first_epoch(request: Create) -> int:
    """An id can be deleted and used again, and so can a `seq` on SQLite. If each run counted its epochs
    from 0, a late write about the old run would pass the new one's fence.
    """
    return request.epoch


def new_row(request: Create, seq: int, now: float) -> RunRow:
    row = RunRow(seq, request.id, request.workflow, request.version, Status.PENDING, now, now)
    row.machine, row.priority, row.fingerprint = request.machine, request.priority, request.fingerprint
    row.labels, row.key, row.parent = request.labels, request.key, request.parent
    row.epoch = first_epoch(request)
    if (forked := request.forked) is not None:
        row.forked_from, row.attributes, row.status = forked.run, forked.attributes, Status.BUSY
        row.settled, row.ended = forked.settled, list(forked.ended)
    return row


def _insert(tx: Transaction, request: Create) -> RunRow:
    row = new_row(request, tx.next_seq, tx.now)
    tx.next_seq += 1
    # A node that was evicted may own nothing: nobody would free its runs again.
    if request.owner is not None and (node := tx.nodes.get(request.owner)) and node.may_take_runs:
        row.owner, row.epoch, node.claims = request.owner, row.epoch + 1, node.claims + 1
        tx.nodes.put(node)
    if request.labels or request.key is not None or request.parent is not None or row.attributes:
        for tag in tags_of(row):
            tx.insert(t.TAGS, TagRow(tag, row.seq))
    if request.key is not None:
        take_name(tx, row, key_name(request.workflow, request.key))
    for slot in request.slots:
        if slot.period is None:
            take_name(tx, row, slot.name)
        else:
            tx.names.put(NameRow(slot.name, row.id, tx.now + slot.period))
    _begin(tx, row, request)
    return row


def _begin(tx: Transaction, row: RunRow, request: Create) -> None:
    for position, events in request.forked.log if request.forked else ():
        tx.log(row, position - row.head, events)
    for key, answer in request.forked.answers if request.forked else ():
        mail.answer(tx, row, key, answer)
    tx.log(row, 1, request.events)
    if request.data is not None:
        versions.append(tx, row, Change(request.data, whole=True))
    row.wake_at, row.ready = request.start_at or tx.now, request.start_at is None
    if row.owner is None:
        tx.notices.due = True
    tx.runs.put(row)
