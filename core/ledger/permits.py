"""Limits and rates. Each has a line of waiters, by priority and then arrival.

A permit is granted only in a commit by the waiting run's own node. When there is room, those at the front
of the line are called by mail, and their places are kept until they ask again. A step that needs both
passes its limit first, and holds that permit while it waits for its rate.
"""

from collections import Counter

from perdure.core.ledger import lookups, mail, rates, tasks
from perdure.core.ledger import tables as t
from perdure.core.ledger.records import GateRow, PermitRow, RunRow
from perdure.core.ledger.requests import RETRIED_RUNS_PLACE, Appended, Gate, PermitRequest
from perdure.core.ledger.transaction import Transaction
from perdure.core.messages import Kind
from perdure.core.values import NULL


def _key(run: int, entity: int, rate: bool) -> str:
    return f"{run}:{entity}:{'rate' if rate else 'limit'}"


class PermitRound:
    """Settles all of one commit's returns and asks."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._permits, self._gates = tx.permits, tx.gates
        self._asks = [(row, ask, outcome) for row, ask, outcome in tx.permit_requests if not row.ending]
        self._asking: dict[str, Appended] = {}
        self._passed: set[str] = set()
        self._touched: dict[str, GateRow] = {}
        self._recounted = False
        self._left_line: Counter[str] = Counter()
        self._joined: dict[str, list[PermitRow]] = {}
        """For each gate, those who are new in its line."""

    def run(self) -> None:
        for permit in self._leaving():
            self._leave(permit)
        self._touched |= {name: gate for name in self._tx.resized if (gate := self._gate(name))}
        for rate in (False, True):
            for row, ask, outcome in self._asks:
                wanted = [gate for gate in ask.gates if bool(gate.per) == rate]
                if wanted and (not rate or self._has(row, ask, rates=False)):
                    self._join(row, ask, wanted[0], outcome)
            for gate in self._touched.values():
                if bool(gate.per) == rate:
                    self._admit(gate)
        for row, ask, outcome in self._asks:
            if self._has(row, ask, rates=True):
                if ask.won != NULL:
                    self._tx.log(row, 1, ask.won)
                if ask.dispatch is not None:
                    tasks.dispatch(self._tx, row, ask.dispatch)
                self._tx.runs.put(row)
                outcome.granted += (ask.entity,)

    def _leaving(self) -> list[PermitRow]:
        """The permits and places that are given up."""
        tx, get = self._tx, self._permits.get
        leaving = [
            permit
            for run, entity in tx.returned
            for rate in (False, True)
            if (permit := get(_key(run, max(entity, 0), rate), expected=False))
            and not (permit.held and entity == RETRIED_RUNS_PLACE)
        ]
        for row, ask, _ in self._asks:
            for gate in ask.gates:
                permit = get(_key(row.seq, ask.entity, bool(gate.per)), expected=False)
                if permit is not None and permit.gate != gate.name:
                    leaving.append(permit)
        if tx.ended_runs or tx.evicted_runs:
            ended, evicted = set(tx.ended_runs), set(tx.evicted_runs)
            leaving += self._permits.adopt(
                tx.look_up(lookups.rows_of_runs, t.PERMITS, (*tx.ended_runs, *tx.evicted_runs)),
                lambda permit: (
                    permit.run in ended
                    or (permit.run in evicted and permit.held and permit.entity > 0 and not permit.remote)
                ),
            )
        return list({permit.key: permit for permit in leaving}.values())

    def _gate(self, name: str, *, expected: bool = True) -> GateRow | None:
        """The stand-in for a damaged gate has no arrivals, and that for a held permit names no gate."""
        gate = self._gates.get(name, expected=expected) if name else None
        if gate is not None and not gate.arrivals:
            gate.arrivals = int(self._tx.now * 1e6)
        elif name:
            return gate
        for stored, held, waiting in () if self._recounted else self._tx.look_up(lookups.miscounted_gates):
            for mine in self._gates.adopt([stored], lambda each: each.name == stored.name):  # noqa: B023
                mine.held += held - stored.held
                mine.waiting += waiting - stored.waiting
                self._touched[mine.name] = mine
        self._recounted = True
        return gate

    def _leave(self, permit: PermitRow) -> None:
        self._permits.drop(permit.key)
        if (gate := self._gate(permit.gate)) is not None:
            self._touched[gate.name] = gate
            gate.held -= permit.held
            gate.waiting -= not permit.held
            self._left_line[gate.name] += not permit.held

    def _join(self, row: RunRow, ask: PermitRequest, wanted: Gate, outcome: Appended) -> None:
        # Arrivals count from the time, so a gate that is made anew never looks like the old one to a guard.
        gate = self._gate(wanted.name, expected=False) or GateRow(
            wanted.name, wanted.size, arrivals=int(self._tx.now * 1e6)
        )
        gate.size, gate.per, gate.line = wanted.size, wanted.per, wanted.line
        self._gates.put(gate)
        self._touched[gate.name] = gate
        key = _key(row.seq, ask.entity, bool(gate.per))
        permit = self._permits.get(key, expected=False)
        if permit is None:
            gate.arrivals += 1
            gate.waiting += 1
            permit = PermitRow(key, gate.name, row.seq, row.id, ask.entity, -row.priority, gate.arrivals)
            self._joined.setdefault(gate.name, []).append(permit)
        permit.called, permit.remote = False, ask.dispatch is not None
        self._permits.put(permit)
        self._asking[key] = outcome
        if permit.held:
            self._passed.add(key)

    def _has(self, row: RunRow, ask: PermitRequest, *, rates: bool) -> bool:
        gates = [gate for gate in ask.gates if rates or not gate.per]
        return all(_key(row.seq, ask.entity, bool(gate.per)) in self._passed for gate in gates)

    def _admit(self, gate: GateRow) -> None:
        size = rates.size_of(self._tx, gate)
        window = rates.Window(gate, size, self._gates, self._tx.now)
        room = window.room(gate.waiting) if gate.per else max(0, size - gate.held)
        line = self._front(gate, room + 1) if gate.waiting and (room or gate.per) else []
        for permit in line if gate.name in self._tx.resized else ():
            permit.called = False  # the first at a rate has a timer, which is set for the old size
        for permit in line[:room]:
            if permit.key in self._asking:
                self._grant(gate, permit, window)
            else:
                self._call(permit)
        if gate.per and len(line) > room and not window.room(1):
            # Only time makes room at a rate, so the first in line keeps a timer for all.
            first = line[room]
            if first.key in self._asking:
                first.called = True
                self._permits.put(first)
                self._asking[first.key].ask_again[first.entity] = window.opens_in()
            else:
                self._call(first)
        if gate.held or gate.waiting or gate.starts:
            self._gates.put(gate)
        else:
            self._gates.drop(gate.name)

    def _front(self, gate: GateRow, length: int) -> list[PermitRow]:
        line = self._joined.get(gate.name, [])
        if gate.waiting > len(line):
            found = self._tx.look_up(lookups.line, gate.name, length + self._left_line[gate.name])
            line = self._permits.adopt(found, lambda permit: permit.gate == gate.name and not permit.held)
        return sorted(line, key=lambda permit: (permit.rank, permit.arrival))[:length]

    def _grant(self, gate: GateRow, permit: PermitRow, window: rates.Window) -> None:
        gate.waiting -= 1
        self._passed.add(permit.key)
        if gate.per:
            window.add_start()
            self._permits.drop(permit.key)
        else:
            gate.held += 1
            permit.held = True
            self._permits.put(permit)

    def _call(self, permit: PermitRow) -> None:
        if not permit.called:
            permit.called = True
            self._permits.put(permit)
            if (waiter := self._tx.run_of(permit)) is not None:
                mail.put(self._tx, waiter, Kind.PERMIT, entity=permit.entity)
