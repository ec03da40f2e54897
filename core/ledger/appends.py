"""A turn of a run: the fence that it must pass, and all that commits with its events."""

from perdure.core.checks import patch_tags
from perdure.core.errors import Error
from perdure.core.ledger import endings, mail, pauses, starts, tasks, versions
from perdure.core.ledger import tables as t
from perdure.core.ledger.records import ChunkRow, MailRow, RunRow, is_parent, key_name
from perdure.core.ledger.requests import NOW, UNBORN, Append, Appended, Claim, Extras, Refused, Restart
from perdure.core.ledger.transaction import Transaction
from perdure.core.log import spans
from perdure.core.messages import Kind
from perdure.core.values import NULL

_SHUT_SECONDS = 5.0


def append(tx: Transaction, request: Append) -> Appended | Refused:
    """The fence: only the run's owner may append, at the log's head, and to what has not ended."""
    if (row := row_of(tx, request)) is None:
        return Refused("lost")
    if not is_current(row, request) or _has_read_lost_mail(tx, request.last_mail):
        return refusal_of_stale(row, request)
    if row.ending or _touches_ended(row, request.marks):
        return Refused("finished")
    return write_turn(tx, row, request)


def row_of(tx: Transaction, request: Append) -> RunRow | None:
    row = tx.runs.get(request.run)
    return None if row is None or request.seq not in (row.seq, UNBORN) or row.is_stand_in else row


def owns(row: RunRow, request: Append) -> bool:
    return row.owner == request.node and row.epoch == request.epoch


def is_current(row: RunRow, request: Append) -> bool:
    return owns(row, request) and row.turn == request.turn and row.head == request.head


def _has_read_lost_mail(tx: Transaction, last: MailRow | None) -> bool:
    """A failover can lose the end of an inbox, whose numbers then go to new mail. A guard shows that."""
    return last is not None and tx.mail.adopt([last], bool) != [last]


def refusal_of_stale(row: RunRow, request: Append) -> Refused:
    return Refused("stale" if owns(row, request) else "lost")


def write_turn(tx: Transaction, row: RunRow, request: Append) -> Appended | Refused:
    if refusal := must_wait(tx, row, request):
        return refusal
    outcome, extras = Appended(), request.extras
    if extras is not None:
        write_for_entities(tx, row, extras)
        starts.free_names(tx, row, extras.disposed)
        if extras.restart is not None:
            _restart(tx, row, extras.restart)
    write_events(tx, row, request)
    if request.finish is not None and not row.ending:
        row.ending = request.finish.position
    _take_state(tx, row, request)
    if request.held or row.held:
        pauses.hold(tx, row, request.held)
    if extras is not None:
        outcome.claims = tuple(claim_token(tx, row, claim) for claim in extras.claims)
        row.gated = row.gated or bool(extras.permit_requests)
        tx.permit_requests += [(row, ask, outcome) for ask in extras.permit_requests]
        write_to_others(tx, row, extras)
    if request.finish is not None:
        endings.finish(tx, row, keep=request.finish.keep, owed=request.finish.owed)
    outcome.needs_read, tx.writer = row.needs_read, request.node
    tx.runs.put(row)
    return outcome


def must_wait(tx: Transaction, row: RunRow, request: Append) -> Refused | None:
    """Refuses a turn that must be played again once it knows of a pause, some mail or a published version."""
    if request.paused != row.paused and not row.ending:
        return Refused("paused")
    if request.ordered and row.urgent > max(request.inbox_read, row.inbox_read):
        # Senders wait while the owner catches up, or a steady flow could keep it behind for ever.
        row.shut_until = tx.now + _SHUT_SECONDS
        tx.runs.put(row)
        return Refused("mail")
    for change in () if request.extras is None else request.extras.data:
        if change.version is not None and versions.exists(tx, row, change.version):
            return Refused("version", change.version)
    return None


def write_events(tx: Transaction, row: RunRow, request: Append) -> None:
    for mark in request.marks:
        if mark < 0:
            spans.add(row.ended, -mark)
    for count, events in request.entries:
        tx.log(row, count, events)
    row.turn, row.updated_at, row.settled = row.turn + 1, tx.now, max(row.settled, request.settled)


def _touches_ended(row: RunRow, marks: list[int]) -> bool:
    ending: set[int] = set()
    for mark in marks:
        entity = abs(mark)
        if entity in ending or spans.holds(row.ended, entity):
            return True
        if mark < 0:
            ending.add(entity)
    return False


def _take_state(tx: Transaction, row: RunRow, request: Append) -> None:
    row.status, row.state, row.orphaned = request.status, request.state, False
    row.summary, row.snapshot, row.recall = request.summary, request.snapshot, request.recall
    row.damage = None
    if request.acquitted:
        row.deaths = ()
    if request.inbox_read > row.inbox_read:
        mail.remove(tx, row, request.inbox_read)
    row.needs_read = row.inbox_head > row.inbox_read
    if row.inbox_read >= row.urgent:
        row.shut_until = 0.0
    if request.wake_at == NOW or row.needs_read:
        tx.make_due(row)
    else:
        row.wake(request.wake_at)


def write_for_entities(tx: Transaction, row: RunRow, extras: Extras) -> None:
    """Attributes, data, chunks and returned permits. What an entity writes after its end is passed over."""
    for entity, changes in extras.attributes:
        if not spans.holds(row.ended, entity):
            with tx.retagging(row):
                row.attributes = patch_tags(row.attributes, changes)
    for change in extras.data:
        if not spans.holds(row.ended, change.entity):
            versions.append(tx, row, change)
    for chunk in extras.chunks:
        if not spans.holds(row.ended, chunk.call) if chunk.call else chunk.origin > row.settled:
            number = row.streams.get(chunk.stream, 0)
            row.streams[chunk.stream] = number + 1
            tx.insert(
                t.CHUNKS, ChunkRow(row.seq, chunk.stream, number, chunk.call, chunk.execution, chunk.value)
            )
    for entity, value in extras.progress:
        if value == NULL:
            row.progress.pop(entity, None)
        elif not spans.holds(row.ended, entity):
            row.progress[entity] = value
    if extras.chunks:
        tx.notices.news.append(row.id)
    tx.returned += [(row.seq, entity) for entity in extras.returned]


def write_to_others(tx: Transaction, row: RunRow, extras: Extras) -> None:
    """Answers, remote steps, children and messages."""
    for entity, how in extras.recalls:
        tasks.recall(tx, row, entity, how)
    for task in extras.dispatches if extras.restart is None else ():
        if not spans.holds(row.ended, task.entity):
            tasks.dispatch(tx, row, task)
    for key, blob in extras.answers:
        mail.answer(tx, row, key, blob)
    for start in extras.starts:
        starts.start_child(tx, row, start)
    for run in extras.cancels:
        endings.cancel_child(tx, row, run)
    for post in extras.posts:
        target = tx.runs.get(post.run)
        parent_deleted = post.to_parent and target is not None and not is_parent(target, row)
        refusal = mail.no_run(post.run) if parent_deleted else mail.post(tx, post, patient=False)
        if isinstance(refusal, Error) and post.kind is not Kind.REFUSED:
            mail.put(tx, row, Kind.REFUSED, id=post.id, subject=str(refusal))


def claim_token(tx: Transaction, row: RunRow, claim: Claim) -> bool:
    if tx.names.get(claim.name, expected=False) is None:
        starts.take_name(tx, row, claim.name, claim.entity)
    won = row.names.get(claim.name) == claim.entity
    if not won:
        spans.add(row.ended, claim.entity)
    tx.log(row, 1, claim.won if won else claim.lost)
    return won


def _restart(tx: Transaction, row: RunRow, restart: Restart) -> None:
    tx.clear(t.LOG, row.seq)
    starts.free_names(tx, row, [name for name, hook in row.names.items() if hook])
    if row.key is not None and restart.workflow != row.workflow:
        starts.free_names(tx, row, [key_name(row.workflow, row.key)])
        with tx.retagging(row):
            row.workflow = restart.workflow
        if tx.names.get(name := key_name(row.workflow, row.key), expected=False) is None:
            starts.take_name(tx, row, name)
    if row.gated:
        tx.ended_runs.append(row.seq)
    if row.tasks:
        tasks.drop_all(tx, row)
    row.progress, row.task_deaths = {}, {}
    row.workflow, row.version = restart.workflow, restart.version
    row.head, row.settled, row.ended, row.generation = 0, 0, [], row.generation + 1
