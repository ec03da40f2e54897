"""Any series of commits gives each durable store the outcomes and rows that it gives the memory store."""

import asyncio
import copy
import functools
import itertools
from unittest import mock

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from perdure.core.codec import digest
from perdure.core.data import Change
from perdure.core.ledger import queries
from perdure.core.ledger import requests as q
from perdure.core.ledger import tables as t
from perdure.core.ledger.commit import decide
from perdure.core.ledger.records import NoteRow
from perdure.core.ledger.transaction import RowCache
from perdure.storage.memory import MemoryTables
from tests.storage.rig import DEFINITIONS, FAR, Rig, append, ask, beat, blob, claim, create, post, take

IDS = ["a", "B", "é", "d'"]
runs, nodes, entities = st.sampled_from(IDS), st.sampled_from("mn"), st.integers(1, 3)
few = functools.partial(st.lists, min_size=1, max_size=2)
starts = st.builds(
    create,
    runs,
    key=st.none() | st.just("k"),
    owner=nodes | st.none(),
    labels=st.sampled_from([{}, {"team": "x"}]),
    priority=st.integers(0, 1),
    start_at=st.sampled_from([None, 5.0, FAR]),
    slots=st.sampled_from([(), (), (q.Slot("u", "unique", -1.0),), (q.Slot("d", "debounce"),)]),
)
posts = st.builds(post, runs, st.integers(0, 9), receipt=st.sampled_from([None, "r1", "r2"]))
gates = st.sampled_from([[q.Gate("limit", 1)], [q.Gate("limit", 2), q.Gate("rate", 2, 3600.0)]])
EXTRAS = {
    "attributes": few(st.tuples(entities, st.sampled_from([{"x": "1"}, {"x": "2"}, {"x": None}]))),
    "data": few(st.builds(Change, st.just(blob({})), version=st.sampled_from([None, (1, 2, 0), (1, 10, 0)]))),
    "chunks": few(st.builds(q.Chunk, st.sampled_from("st"), st.just(blob(0)), entities)),
    "starts": few(starts),
    "cancels": few(runs),
    "posts": few(posts),
    "answers": st.just([("r1", blob("answer"))]),
    "claims": few(st.builds(claim, st.sampled_from(["t1", "t2"]), entities)),
    "disposed": st.just(["t1"]),
    "returned": few(entities),
    "permit_requests": st.builds(lambda entity, wanted: [ask(entity, *wanted)], entities, gates),
    "restart": st.just(q.Restart("w", 1)),
}
extras = st.lists(st.sampled_from(sorted(EXTRAS)), max_size=4, unique=True).flatmap(
    lambda names: st.fixed_dictionaries({name: EXTRAS[name] for name in names})
)
turns = st.tuples(runs, st.sampled_from([False, False, False, True]), extras)
notes = st.builds(
    NoteRow, st.just("kind"), runs, st.integers(0, 1), st.just(blob(0)), st.none() | st.just(FAR)
)
others = st.one_of(
    starts,
    posts,
    st.builds(take, nodes, st.integers(1, 3)),
    st.builds(beat, nodes),
    st.builds(q.Evict, nodes, st.sampled_from(["left", "died", "expired"])),
    st.builds(q.Release, runs, nodes, st.integers(1, 2), st.none() | st.just(0.0)),
    st.builds(q.ForceCancel, runs, st.just(blob(["halted"]))),
    st.builds(q.Delete, runs),
    st.builds(q.Purge, st.none() | st.just(0.0)),
    st.builds(q.CompareAndSet, notes, st.booleans(), st.none() | starts),
)
QUERIES = [
    *(queries.Find(table, [], table.key) for table in t.TABLES),
    queries.Load(IDS),
    queries.Counts([("seq", "tagged", digest("label", "team", "x"))]),
    queries.Listing([("status", "in", ["waiting", "pending"])], 2),
    queries.Versions("a", (1,)),
    queries.Chunks("a", "s", 1),
]


class Everything(queries.Query):
    async def answer(self, tables):
        due = await tables.due(DEFINITIONS, FAR, 9)
        return [due] + [await query.answer(tables) for query in QUERIES]


class Agreement(RuleBasedStateMachine):
    """A store chooses its own clock and its own keys for runs, so the model is given the same."""

    def __init__(self, runner, rig):
        super().__init__()
        self.run, self.rig = runner.run, rig
        self.now, self.model = 0.0, MemoryTables(lambda: self.now)

    @initialize()
    def begin(self):
        self.commit([beat("m"), beat("n"), create("a", owner="m"), create("B", owner="n")])

    @rule(batch=st.lists(turns | others, min_size=1, max_size=6))
    def mixed(self, batch):
        self.commit(batch)

    @rule(batch=st.lists(turns, min_size=1, max_size=3))
    def owners_write(self, batch):
        self.commit(batch)

    @rule(run=runs)
    def retry(self, run):
        if row := self.row(run):
            self.commit(
                [
                    q.RetryRun([q.Reopening(run, row.epoch, row.head, blob(["retried"]), {"t1": 1}, [])]),
                    take("m"),
                ]
            )

    def row(self, run):
        return next(iter(self.model.read(queries.Find(t.RUNS, [("id", "=", run)]))), None)

    def request(self, item):
        if not isinstance(item, tuple):
            return item
        run, finish, wanted = item
        row = self.row(run)
        if row is None or row.owner is None:
            return take("n") if row else create(run, owner="m")
        return append(row, finish=finish and "restart" not in wanted, extras=wanted)

    def commit(self, batch):
        requests, seqs = [self.request(item) for item in batch], []

        def recording(requests, known, now, next_seq, rules):
            self.now = now
            seqs.append(next_seq)
            return decide(requests, known, now, next_seq, rules)

        def repeating(requests, known, now, next_seq, rules):
            return decide(requests, known, now, seqs[-1], rules)

        with mock.patch("perdure.core.ledger.commit.decide", recording):
            actual = self.run(self.rig.store.commit(copy.deepcopy(requests)))
        with mock.patch("perdure.core.ledger.commit.decide", repeating):
            expected = self.model.commit(copy.deepcopy(requests), RowCache())
        assert list(map(comparable, actual.outcomes)) == list(map(comparable, expected.outcomes))
        assert actual.notices == expected.notices
        stored, modelled = self.run(self.rig.store.read(Everything())), self.model.read(Everything())
        for answer, expected_answer in zip(stored, modelled, strict=True):
            assert answer == expected_answer

    def teardown(self):
        self.run(self.rig.close())


def comparable(outcome):
    return (type(outcome), str(outcome)) if isinstance(outcome, Exception) else outcome


def hold_to_the_model(new_url):
    with asyncio.Runner() as runner:
        run_state_machine_as_test(
            lambda: Agreement(runner, runner.run(Rig.open(new_url()))),
            settings=settings(
                max_examples=6,
                stateful_step_count=20,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            ),
        )


def test_sqlite_agrees_with_the_memory_store(tmp_path):
    numbers = itertools.count()
    hold_to_the_model(lambda: str(tmp_path / f"{next(numbers)}.db"))


def test_postgres_agrees_with_the_memory_store(cluster):
    hold_to_the_model(cluster.new_store)


def test_redis_agrees_with_the_memory_store(shared_redis):
    hold_to_the_model(shared_redis.new_store)
