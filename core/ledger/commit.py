"""A commit is load, decide, write.

`decide` is pure. It applies a batch of requests to what is known of the store, and a request that is
refused writes nothing of its own. `commit` loads what the decision turned out to need, has the store apply
its `WriteSet`, and decides again if a guard fails. An owner knows its own runs' rows, so the usual commit
is one call on the store.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from perdure.core.ledger import appends, copies, endings, leases, mail, outbox, pauses, starts, tallies, tasks
from perdure.core.ledger import requests as q
from perdure.core.ledger.permits import PermitRound
from perdure.core.ledger.transaction import Known, RowCache, Transaction
from perdure.core.ledger.write_set import WritableTables, WriteSet

Rules: TypeAlias = Mapping[type, Callable[[Transaction, Any], Any]]
"""What is done with each type of request."""


def _compare_and_set(tx: Transaction, request: q.CompareAndSet) -> bool:
    note = request.note
    stored = tx.notes.get((note.kind, note.name), expected=note.revision > 0)
    if note.revision != (stored.revision if stored else 0):
        return False
    if request.remove:
        tx.notes.drop((note.kind, note.name))
    else:
        tx.notes.put(replace(note, revision=note.revision + 1))
    if request.start is not None:
        starts.create(tx, request.start)
    tx.notices.notes = tx.notices.notes or note.due is not None
    return True


RULES: dict[type, Callable[[Transaction, Any], Any]] = {
    q.Create: starts.create,
    q.Append: appends.append,
    q.Post: mail.post,
    q.ForceCancel: endings.force_cancel,
    q.RetryRun: endings.retry_run,
    q.PauseRun: pauses.pause_run,
    q.PauseName: pauses.pause_name,
    q.WakeHeld: pauses.wake_held,
    q.Readmit: lambda tx, request: tx.resized.extend(request.gates),
    q.Drain: outbox.drain,
    q.Delete: endings.delete,
    q.Purge: endings.purge,
    q.RenewLease: leases.renew,
    q.Evict: leases.evict,
    q.ClaimRuns: leases.claim,
    q.ClaimTasks: tasks.claim,
    q.ReportTask: tasks.report,
    q.Release: leases.release,
    q.CompareAndSet: _compare_and_set,
    copies.WriteRows: copies.write_rows,
}


class Plan(NamedTuple):
    transaction: Transaction
    outcomes: list[Any] | Exception
    """What a rule raises may come of a row that is missing or stale, so it counts only if the guards hold."""


def decide(requests: Sequence[q.Request[Any]], known: Known, now: float, next_seq: int, rules: Rules) -> Plan:
    tx = Transaction(known, now, next_seq)
    try:
        outcomes = [rules[type(request)](tx, request) for request in requests]
        if tx.permit_requests or tx.returned or tx.ended_runs or tx.evicted_runs or tx.resized:
            PermitRound(tx).run()
        leases.set_aside_damaged(tx)
        tallies.count_changes(tx)
    except Exception as error:
        return Plan(tx, error)
    return Plan(tx, outcomes)


async def commit(
    tables: WritableTables, requests: Sequence[q.Request[Any]], cache: RowCache, rules: Rules = RULES
) -> q.Committed:
    known, now, needs_seq = Known(cache), tables.now, any(map(q.may_start_runs, requests))
    while True:
        tx, outcomes = decide(requests, known, now, await tables.next_seq() if needs_seq else 0, rules)
        if missing := tx.missing_rows():
            # Asking whether rows are absent loads them: the store answers with those that are not.
            known.learn(missing)
            if found := await tables.apply(WriteSet(missing, [])):
                known.learn(found.current)
        elif tx.missing_lookups:
            for lookup, arguments in tx.missing_lookups:
                known.answers[lookup, arguments] = await lookup(tables, *arguments)
        else:
            failed = isinstance(outcomes, Exception)
            write_set, after = (WriteSet(tx.guards(), []), {}) if failed else tx.write_set()
            if conflict := await tables.apply(write_set):
                known.correct(conflict)
                now = tables.now
            elif isinstance(outcomes, Exception):
                raise outcomes
            else:
                cache.keep(after)
                return q.Committed(outcomes, tx.notices, tx.new_runs)
