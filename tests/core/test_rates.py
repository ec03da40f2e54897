"""A rate's window, whose earlier starts lie in pages."""

import random

import pytest

from perdure.core.ledger import queries
from perdure.core.ledger import requests as q
from perdure.core.ledger import tables as t
from perdure.core.ledger.transaction import RowCache
from perdure.storage.memory import MemoryTables
from tests.storage.rig import append, ask, beat, create


class Asker:
    now = 1000.0

    def __init__(self, gate):
        self.gate, self.tables, self.cache, self.entity = gate, MemoryTables(lambda: self.now), RowCache(), 0
        self.commit(beat("n"), create("a", owner="n"))

    def commit(self, *requests):
        return self.tables.commit(requests, self.cache).outcomes

    def rows(self, table):
        return self.tables.read(queries.Find(table, []))

    def ask(self):
        """The seconds until it would be granted, or 0 if it is. It gives up its last place in line."""
        self.entity += 1
        extras = {"returned": [self.entity - 1], "permit_requests": [ask(self.entity, self.gate)]}
        [outcome] = self.commit(append(self.rows(t.RUNS)[0], extras=extras))
        return 0 if outcome.granted else outcome.ask_again[self.entity]


@pytest.mark.parametrize("size", [1, 63, 64, 65, 200])
def test_a_start_is_granted_exactly_when_the_window_has_room(size):
    asker, chance, starts = Asker(q.Gate("rate", size, 50.0)), random.Random(size), []
    for count in range(700):
        asker.now += chance.choice([0, 0, 0, 0.125, 0.25]) + (60 if count == 400 else 0)
        if count % 50 == 0:
            asker.commit(q.Purge(None))
        opens_in = max(0, starts[-size] + 50 - asker.now) if len(starts) >= size else 0
        assert asker.ask() == opens_in
        if not opens_in:
            starts.append(asker.now)
    assert size < len(starts) < 700
    assert max(len(gate.starts) for gate in asker.rows(t.GATES)) <= 64
    asker.commit(append(asker.rows(t.RUNS)[0], finish=True))
    asker.now += 51
    asker.commit(q.Purge(None))
    assert asker.rows(t.GATES) == []


def test_after_the_clock_has_gone_back_the_window_is_no_longer_than_before():
    asker = Asker(q.Gate("rate", 100, 50.0))
    assert not any(asker.ask() for _ in range(100))
    asker.now -= 900
    assert asker.ask() == 50
    asker.now += 50
    assert asker.ask() == 0
