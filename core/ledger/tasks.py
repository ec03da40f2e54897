"""Remote steps. Each attempt is a row that waits for a node, which then owns it until it has ended.

All that a task has to say reaches its run as mail, in the commit that changes the row. So the run need not be
loaded meanwhile, and a node that has lost the task is not heard.
"""

import msgspec
from msgspec import Raw
from msgspec.structs import astuple, replace

from perdure.core.blame import assess_remote_step
from perdure.core.ledger import deaths, lookups, mail, rates
from perdure.core.ledger import tables as t
from perdure.core.ledger.records import (
    PAUSES_NOTE,
    GateRow,
    NodeRow,
    RunRow,
    TaskRow,
    pauses_in,
    step_pause,
    workflow_pause,
)
from perdure.core.ledger.requests import ClaimTasks, Dispatch, Recall, ReportTask
from perdure.core.ledger.transaction import Transaction
from perdure.core.log import spans
from perdure.core.messages import HandedBack, Kind
from perdure.core.values import NULL

_RATE_SLACK = 0.25
"""A claim may come this early for its rate, in seconds or as a share of the window, whichever is less."""
_PAUSE_NOTICE = 0.25
"""Seconds before a paused task is offered again. Its run's node may not have heard of the pause yet."""


def _key(run: int, entity: int) -> str:
    return f"{run}:{entity}"


def dispatch(tx: Transaction, row: RunRow, task: Dispatch) -> None:
    key = _key(row.seq, task.entity)
    if not row.ending and tx.tasks.get(key, expected=False) is None:
        tx.tasks.put(
            TaskRow(
                key, row.seq, row.id, task.entity, task.step, -row.priority, int(tx.now * 1e6),
                task.execution, task.call, task.cleans_up, None if task.rate is None else astuple(task.rate),
            )
        )  # fmt: skip
        row.tasks, tx.notices.tasks = row.tasks + 1, True


def recall(tx: Transaction, row: RunRow, entity: int, how: Recall) -> None:
    if (task := tx.tasks.get(_key(row.seq, entity))) is None:  # its end is in the run's inbox
        return
    tx.notices.tasks = True
    if how == "drop":
        _drop(tx, row, task)
    elif task.owner is None:
        _end(tx, task)
    else:
        task.recall = how
        tx.tasks.put(task)


def drop_all(tx: Transaction, row: RunRow) -> None:
    tx.notices.tasks = True
    found = tx.look_up(lookups.rows_of_runs, t.TASKS, (row.seq,))
    for task in tx.tasks.adopt(found, lambda task: task.run == row.seq):
        _drop(tx, row, task)


def claim(tx: Transaction, request: ClaimTasks) -> list[TaskRow]:
    """A task that nodes have died under is given only to a node with no other, and then runs there alone."""
    if (node := tx.nodes.get(request.node)) is None or node.was_evicted:
        return []
    paused = pauses_in(tx.notes.get(PAUSES_NOTE, expected=False)).paused
    found = [
        task for step in request.steps for task in tx.look_up(lookups.waiting_tasks, step, request.limit)
    ]
    waiting = tx.tasks.adopt(
        found, lambda task: task.owner is None and task.step in request.steps, skip_locked=True
    )
    front = sorted(waiting, key=lambda task: (task.rank, task.arrival, task.entity))[: request.limit]
    claimed: list[TaskRow] = []
    for task, run in [(task, tx.run_of(task)) for task in front]:
        if run is None or task.is_stand_in:
            _end(tx, task)
            continue
        if _is_paused(task, run, paused):
            _end(tx, task, HandedBack(delay=_PAUSE_NOTICE))
            continue
        suspicion = assess_remote_step(
            task.entity, deaths.standing(tx, run.task_deaths.get(task.entity, ())), tx.now
        )
        if suspicion is not None and suspicion.convicted is not None:
            reason = "" if suspicion.verdict_in else str(suspicion.error(f"remote step {task.step!r}"))
            _end(tx, task, HandedBack(delay=suspicion.verdict_in, abandoned=reason))
        elif suspicion is not None and (claimed or not request.idle):
            break
        elif task.rate is not None and (delay := _pass_rate(tx, *task.rate)):
            _end(tx, task, HandedBack(delay=delay))
        else:
            node.claims += 1
            task.owner, task.claim, task.is_suspect = node.id, request.number, suspicion is not None
            claimed.append(replace(task))
            task.call = NULL
            tx.tasks.put(task)
            tx.nodes.put(node)
            if task.is_suspect:
                break
    if any(tx.tasks.get(task.key) is None for task in front):  # others may wait behind those handed back
        tx.notices.tasks = True
    return claimed


def _is_paused(task: TaskRow, run: RunRow, paused: dict[str, float]) -> bool:
    run_is_paused = run.paused or workflow_pause(run.workflow) in paused
    return (run_is_paused and not task.cleans_up) or step_pause(task.step) in paused


def _pass_rate(tx: Transaction, name: str, size: int, per: float, line: str) -> float:
    """Counts a claim, or returns the seconds until there is room for one.

    The run has passed this rate already, but tasks pile up while no node takes them, and must not all start
    at once. So claims have a window of their own.
    """
    name = f"{name} claims"
    gate = tx.gates.get(name, expected=False) or GateRow(name, size)
    gate.size, gate.per, gate.line = size, per, line
    window = rates.Window(gate, rates.size_of(tx, gate), tx.gates, tx.now)
    if (delay := window.opens_in()) > _RATE_SLACK * min(1.0, per):
        return delay
    window.add_start()
    tx.gates.put(gate)
    return 0.0


def report(tx: Transaction, request: ReportTask) -> bool:
    task = tx.tasks.get(request.task[0])
    if task is None or (task.owner, task.name) != (request.node, request.task):
        return False
    row = tx.run_of(task)
    if request.cancelled and not task.recall:  # a failover has lost the recall, so it must start again
        _end(tx, task)
    elif request.last:
        if row is not None and request.body != NULL:
            row.task_deaths.pop(task.entity, None)
        _end(tx, task, body=request.body)
    elif request.number > task.reports and row is not None:
        task.reports = request.number
        tx.tasks.put(task)
        mail.put(tx, row, Kind.STEP_REPORTED, entity=task.entity, body=request.body)
    return True


def hand_back(tx: Transaction, node: NodeRow, *, crashed: bool, certain: bool) -> None:
    """Follows the node's eviction."""
    for task in tx.tasks.adopt(tx.look_up(lookups.owned_tasks, node.id), lambda task: task.owner == node.id):
        if crashed and (row := tx.run_of(task)) is not None:
            earlier = row.task_deaths.get(task.entity, ())
            row.task_deaths[task.entity] = deaths.record(tx, node, earlier, certain=certain)
        _end(tx, task, HandedBack(crashed=crashed))


def _end(tx: Transaction, task: TaskRow, why: HandedBack | None = None, body: Raw = NULL) -> None:
    """With no `body`, the attempt has had no outcome."""
    row, subject = tx.run_of(task), "" if why is None else msgspec.json.encode(why).decode()
    _drop(tx, row, task)
    if row is not None:
        mail.put(tx, row, Kind.STEP_ENDED, entity=task.entity, subject=subject, body=body)


def _drop(tx: Transaction, row: RunRow | None, task: TaskRow) -> None:
    tx.tasks.drop(task.key)
    if row is not None and row.tasks:
        row.tasks -= 1
        if not row.tasks:
            row.task_deaths = {
                e: names for e, names in row.task_deaths.items() if not spans.holds(row.ended, e)
            }
        tx.runs.put(row)
