"""Guards alone keep commits apart: with no lock and stale caches, the result is that of one at a time."""

import copy
import itertools
import types

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perdure.core.ledger import queries
from perdure.core.ledger import requests as q
from perdure.core.ledger import tables as t
from perdure.core.ledger.commit import commit
from perdure.core.ledger.transaction import RowCache
from perdure.storage.memory import MemoryTables
from perdure.storage.store import finish_now
from tests.storage.rig import append, ask, beat, create, take
from tests.storage.test_agreement import IDS, comparable, others, turns


@types.coroutine
def pause():
    yield


class Overlapping:
    """Tables that let another commit run before each call."""

    def __init__(self, tables, seqs=None):
        self._tables, self._seqs = tables, seqs
        self.now, self.calls, self.seq = 10.0, 0, None

    async def next_seq(self):
        self.seq = next(self._seqs)
        return self.seq

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            self.calls += 1
            await pause()
            return await getattr(self._tables, name)(*args, **kwargs)

        return call


def run(work):
    while True:
        try:
            work.send(None)
        except StopIteration as stop:
            return stop.value


def rows(tables, table):
    return finish_now(queries.Find(table, [], table.key).answer(tables))


def request_of(item, tables):
    if isinstance(item, q.ClaimRuns):  # a claim may pass over any due run, unless it is given their ids
        return take(item.node, only=IDS)
    if not isinstance(item, tuple):
        return item
    id, finish, wanted = item
    row = next((row for row in rows(tables, t.RUNS) if row.id == id), None)
    if row is None or row.owner is None:
        return take("n", only=[id]) if row else create(id, owner="m")
    return append(row, finish=finish and "restart" not in wanted, extras=wanted)


batches = st.lists(turns | others.filter(lambda each: type(each) is not q.Purge), min_size=1, max_size=3)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(batches, batches), min_size=4, max_size=10), st.randoms(use_true_random=True))
def test_commits_that_overlap_at_any_point_equal_the_same_commits_in_turn(rounds, chance):
    shared, model, caches, seqs = (
        MemoryTables(),
        MemoryTables(),
        (RowCache(), RowCache()),
        itertools.count(1, 99),
    )
    first = [beat("m"), beat("n"), create("a", owner="m"), create("B", owner="n")]
    for pair in [(first, []), *rounds]:
        under_way = []
        for batch, cache in zip(pair, caches, strict=True):
            requests, tables = [request_of(item, shared) for item in batch], Overlapping(shared, seqs)
            under_way.append((commit(tables, copy.deepcopy(requests), cache), tables, requests))
        while under_way:
            work, tables, requests = chosen = chance.choice(under_way)
            try:
                work.send(None)
            except StopIteration as stop:
                under_way.remove(chosen)
                alone = Overlapping(model, itertools.repeat(tables.seq))
                expected = run(commit(alone, copy.deepcopy(requests), RowCache()))
                assert list(map(comparable, stop.value.outcomes)) == list(map(comparable, expected.outcomes))
                assert [rows(shared, table) for table in t.TABLES] == [
                    rows(model, table) for table in t.TABLES
                ]


def test_an_owners_turn_is_one_call_on_the_store_and_a_stale_row_costs_one_more():
    shared, cache, seqs = MemoryTables(), RowCache(), itertools.count(1, 99)

    def calls(*requests, cache=cache):
        run(commit(tables := Overlapping(shared, seqs), requests, cache))
        return tables.calls

    calls(beat("n"))
    assert calls(create("a", owner="n")) == 1
    assert calls(append(rows(shared, t.RUNS)[0])) == 1
    assert (
        calls(append(rows(shared, t.RUNS)[0], extras={"permit_requests": [ask(1, q.Gate("limit", 5))]})) == 1
    )
    assert calls(append(rows(shared, t.RUNS)[0]), cache=RowCache()) == 2
    assert calls(append(rows(shared, t.RUNS)[0])) == 2
