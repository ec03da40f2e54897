"""What is particular to the store on Redis: searches, snapshots, reservations and faults."""

import asyncio
import itertools
import math
import os
import random
import sys
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure import Unavailable
from perdure.core.ledger import queries
from perdure.core.ledger import requests as q
from perdure.core.ledger import tables as t
from perdure.core.ledger.damage import Damaged
from perdure.core.ledger.records import RunRow, TagRow
from perdure.core.ledger.write_set import Write, WriteSet
from perdure.core.status import Status
from perdure.storage.clock import ServerClock
from perdure.storage.memory import MemoryTables
from perdure.storage.redis import holds, layout, scripts
from perdure.storage.redis.commits import CommitTables
from perdure.storage.redis.connection import Connection
from tests.proxy import Proxy
from tests.storage.rig import Rig, append, ask, beat, blob, create, post, take
from tests.waiting import eventually


@pytest.fixture
async def rig(redis_url):
    rig = await Rig.open(redis_url)
    yield rig
    await rig.close()


@pytest.fixture
async def linked(shared_redis, redis_url):
    """A store behind a proxy, which is its `link`."""
    with Proxy(shared_redis.port) as link:
        rig = await Rig.open(link.route(redis_url) + "&command_timeout=1")
        rig.link = link
        yield rig
        await rig.close()


def before_each_script(monkeypatch, meddle, *watched):
    """Awaits `meddle(request)` before each call of these scripts, but for the calls that it makes itself."""
    run, meddling = Connection.run, set()

    async def preceded(connection, script, request, *more):
        if script in watched and not meddling:
            meddling.add(script)
            await meddle(request)
            meddling.clear()
        return await run(connection, script, request, *more)

    monkeypatch.setattr(Connection, "run", preceded)


def commands_run(server):
    return server.command("INFO", "stats")["total_commands_processed"]


NUMBERS = (
    st.integers(1 - 2**63, 2**63 - 1) | st.floats(0.1, 1e15) | st.floats(-1e15, -0.1) | st.integers(-2, 2)
)
TEXTS = st.text("\0\1\2\3 =ab\né😀", max_size=3)


@given(st.lists(st.tuples(TEXTS, NUMBERS, TEXTS), max_size=20))
def test_columns_come_back_as_they_were_and_sort_as_their_values(rows):
    encoded = sorted(layout.join(row).encode() for row in rows)
    assert list(map(layout.split, encoded)) == sorted(rows)


def random_run(chance, seq):
    row = RunRow(
        seq, f"run {seq}", chance.choice("vw"), 1, chance.choice(list(Status)), chance.randrange(9) / 2, 0
    )
    row.state, row.owner = chance.choice([None, "", "a", "ab"]), chance.choice([None, "m", "n"])
    row.finished_at, row.wake_at = chance.choice([None, 1.5, 2]), chance.choice([None, 1.0, 2.5])
    row.ready, row.needs_read = chance.random() < 0.5, chance.random() < 0.5
    return row


def random_search(chance, rows):
    def condition():
        place, op = (
            chance.randrange(len(t.RUNS.columns)),
            chance.choice(["=", "in", "<", "<=", ">", ">=", "tagged"]),
        )
        values = chance.choices([x for row in rows if (x := t.RUNS.values(row)[place]) is not None], k=3)
        if op == "tagged":
            return "seq", op, chance.choice("xy")
        return t.RUNS.columns[place], op, values if op == "in" else values[0]

    where = [condition() for _ in range(chance.randrange(4))]
    order = chance.choice([("seq",), ("id",), ("status", "seq"), ("created_at", "seq")])
    options = {"order": order, "descending": chance.random() < 0.5, "limit": chance.choice([None, 1, 4])}
    by, size = chance.choice(["status", "workflow", "owner"]), chance.randrange(2000)
    return chance.choice(
        [
            lambda tables: tables.find(t.RUNS, *where, **options),
            lambda tables: tables.find(t.RUNS, *where, **options),
            lambda tables: tables.count(t.RUNS, by, *where),
            lambda tables: tables.page(t.RUNS, *where, order=order, size=size),
        ]
    )


class Searches(queries.Query):
    searches: list
    rounds_before: int

    async def answer(self, tables):
        for number in range(self.rounds_before):
            [_] = await tables.count(t.TAGS, "tag", ("tag", "in", ["kept", str(number)]))
        return [await search(tables) for search in self.searches]


@pytest.mark.parametrize("rounds_before", [0, 4], ids=["now", "in a snapshot"])
async def test_any_search_finds_what_the_memory_store_finds(rig, monkeypatch, rounds_before):
    chance, model, first = random.Random(1), MemoryTables(), 2**62
    rows = [random_run(chance, first + number) for number in range(60)]
    tags = [TagRow(tag, row.seq) for row in rows for tag in "xy" if chance.random() < 0.3]

    def write_set(*writes):
        return WriteSet(
            {}, [Write(table, verb, list(map(table.record, rows))) for table, verb, rows in writes]
        )

    async def apply(write_set):
        async with rig.store._writers.lend() as connection:
            assert await CommitTables(connection, 0, 0).apply(write_set) is None

    stored = write_set((t.RUNS, "insert", rows), (t.TAGS, "insert", [*tags, TagRow("kept", first)]))
    await model.apply(stored)
    await apply(stored)
    later = write_set(
        (t.RUNS, "update", [random_run(chance, row.seq) for row in rows[::3]]),
        (t.RUNS, "insert", [random_run(chance, first - number) for number in range(1, 9)]),
        (t.TAGS, "insert", [TagRow("x", row.seq) for row in rows[::3] if TagRow("x", row.seq) not in tags]),
    )
    for table, gone in (t.RUNS, rows[1::7]), (t.TAGS, [tag for tag in tags if (tag.run - first) % 6 == 0]):
        later.writes.append(Write(table, "delete", [(table.key_of(row), b"") for row in gone]))
    rounds = itertools.count()

    async def change_once_the_snapshot_is_open(request):
        if next(rounds) == 1:
            await apply(later)

    monkeypatch.setattr(holds, "_SHORTEST_SECONDS", 60)
    before_each_script(monkeypatch, change_once_the_snapshot_is_open, scripts.READ_AND_HOLD)
    query = Searches([random_search(chance, rows) for _ in range(300)], rounds_before)
    assert await rig.store.read(query) == model.read(query)
    assert (await rig.rows(t.RUNS) == rows) == (not rounds_before)


@pytest.mark.parametrize("expires", [False, True])
async def test_a_query_ends_and_sees_one_moment_though_its_run_changes_before_each_call(
    rig, shared_redis, monkeypatch, expires
):
    await rig.owned("a")
    writer, lasts = await rig.another(), iter([0] * 2 * expires)

    async def write(request):
        if request.get("snapshot"):
            request["lasts"] = next(lasts, 60_000)
            await asyncio.sleep(0.003)
        await writer.turn("a")

    before_each_script(monkeypatch, write, scripts.READ, scripts.READ_AND_HOLD)
    stored, wanted = await rig.store.read(queries.Excerpt("a", 0, None, 2, False))
    assert [entry.position for entry in stored.log] == [*wanted] == [stored.row.head - 1, stored.row.head]
    prefix = rig.url.rpartition("=")[2]
    assert shared_redis.command("KEYS", f"{prefix}:[hs]*") == [], "no hold or snapshot is left"


@pytest.mark.parametrize(
    "query",
    [
        queries.Listing([], 5),
        queries.Listing([("status", "in", ["pending", "waiting"]), ("workflow", "=", "w")], 5),
        queries.Listing([("workflow", "=", "rare")], 5),
        queries.Listing([("status", "in", ["failed"])], 5),
        queries.Listing([("created_at", ">=", 4e9)], 5),
        queries.Counts([]),
        queries.Counts([("workflow", "=", "w")]),
        queries.SweepQuery("n", ["w@1"], True, True),
    ],
    ids=str,
)
async def test_a_first_page_a_count_and_a_sweep_cost_the_same_with_ten_times_the_runs(
    rig, shared_redis, query
):
    await rig.one(create("first", "rare"))
    await rig.store.read(query)
    costs = []
    for numbers in range(20), range(20, 200):
        await rig.all(*(create(str(number), start_at=4e9) for number in numbers))
        await rig.store._session.publisher.close()
        before = commands_run(shared_redis)
        await rig.store.read(query)
        costs.append(commands_run(shared_redis) - before)
    assert costs[0] == costs[1]


async def test_two_writers_that_choose_one_key_for_their_runs_both_get_a_run(rig):
    other = await rig.another()
    with mock.patch.object(ServerClock, "next_seq", side_effect=[2**62 + 1, 2**62 + 1, 2**62 + 2]):
        first, second = await rig.one(create("a")), await other.one(create("b"))
    assert (first.row.seq, second.row.seq) == (2**62 + 1, 2**62 + 2)
    assert [await rig.events(id) for id in "ab"] == [["created a"], ["created b"]]
    assert (await other.one(create("c"))).row.seq > second.row.seq


async def test_a_commit_that_would_replace_a_row_of_a_log_writes_nothing(rig, shared_redis):
    row = await rig.owned("a")
    shared_redis.command("HSET", f"{rig.url.rpartition('=')[2]}:log", layout.join([row.seq, 2]), "stray")
    with pytest.raises(Damaged, match="perdure_log"):
        await rig.all(create("b"), append(row))
    assert await rig.rows(t.RUNS) == [row]


async def test_a_batch_and_a_run_with_more_rows_than_lua_can_unpack_come_and_go(rig, shared_redis):
    await rig.owned("a")
    await rig.turn("a", finish=True, extras={"chunks": [q.Chunk("s", blob(0), call=1)] * 9000})
    assert len(await rig.rows(t.CHUNKS)) == 9000
    await rig.all(q.Delete("a"), q.Evict("n", "left"))
    prefix = rig.url.rpartition("=")[2]
    left = [key.decode() for key in shared_redis.command("KEYS", f"{prefix}:*")]
    assert [key for key in left if ":notes" not in key] == [f"{prefix}:format"]


async def test_a_writer_gets_through_though_a_rival_takes_the_gate_before_each_of_its_tries(rig, monkeypatch):
    rival, wanted, rivals = await rig.another(), {"permit_requests": [ask(1, q.Gate("gate", 100))]}, []
    rows = [await rig.owned(str(number)) for number in range(10)]
    monkeypatch.setattr(holds, "_SHORTEST_SECONDS", 60)

    async def take_the_gate(request):
        if not rivals or rivals[-1].done():
            rivals.append(asyncio.create_task(rival.one(append(rows.pop(), extras=wanted))))
            await asyncio.wait(rivals, timeout=0.3)

    before_each_script(monkeypatch, take_the_gate, scripts.APPLY)
    assert (await rig.one(append(rows.pop(), extras=wanted))).granted == (1,)
    assert [outcome.granted for outcome in await asyncio.gather(*rivals)] == [(1,)] * len(rivals)
    assert len(rivals) <= 4 and (await rig.rows(t.GATES))[0].held == len(rivals) + 1


async def test_a_claim_passes_over_the_runs_that_another_has_picked(rig, monkeypatch):
    other, claims = await rig.another(), []
    await rig.all(beat("m"), beat("n"), *map(create, "abcde"))
    monkeypatch.setattr(holds, "_SHORTEST_SECONDS", 60)

    async def claim_meanwhile(request):
        claims.append([row.id for row in await other.one(take("n", 2))])

    before_each_script(monkeypatch, claim_meanwhile, scripts.APPLY)
    assert [row.id for row in await rig.one(take("m", 2))] == ["a", "b"]
    assert claims == [["c", "d"]]


async def test_the_reservation_of_a_writer_that_has_died_ends_by_itself(rig, monkeypatch):
    other = await rig.another()
    await rig.all(beat("m"), beat("n"), create("a"))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        before_each_script(patch, mock.AsyncMock(side_effect=RuntimeError), scripts.APPLY)
        await rig.one(take("m"))
    assert await other.one(post("a")) is q.Posted.ACCEPTED
    assert [row.id for row in await other.one(take("n"))] == ["a"]


async def test_a_commit_whose_reply_is_lost_is_unavailable_and_is_not_sent_again(rig, linked):
    await linked.owned("a")
    linked.link.drop_replies()
    posting = asyncio.create_task(linked.one(post("a")))
    await eventually(lambda: rig.mail("a"))
    linked.link.cut()
    linked.link.restore()
    with pytest.raises(Unavailable):
        await posting
    assert len(await linked.mail("a")) == 1


async def test_a_connection_that_was_cut_while_it_rested_fails_no_call(linked):
    await linked.owned("a")
    linked.link.cut()
    await eventually(lambda: q.Notices(everything=True) in linked.heard)
    assert await linked.turn("a") == q.Appended()


async def test_a_silent_server_is_unavailable_and_a_slow_one_is_not(linked):
    await linked.one(q.Create("a", "w", 1, blob(["x" * 150_000])))
    linked.link.limit_rate(100_000)
    began = time.monotonic()
    assert await linked.events("a") == ["x" * 150_000]
    assert time.monotonic() - began > 1, "it took longer than command_timeout"
    linked.link.black_hole()
    for outcome in await asyncio.gather(linked.one(create("b")), linked.run("a"), return_exceptions=True):
        assert isinstance(outcome, Unavailable) and "did not answer in time" in str(outcome)


async def test_a_full_server_refuses_a_commit_whole_and_still_reads_and_deletes(own_redis):
    rig = await Rig.open(own_redis.new_store())
    row = await rig.owned("a")
    await rig.owned("done")
    await rig.turn("done", finish=True)
    own_redis.fill()
    with pytest.raises(Unavailable, match="memory is full"):
        await rig.all(q.Delete("done"), append(row), create("b"))
    assert [each.id for each in await rig.rows(t.RUNS)] == ["a", "done"]
    await rig.one(q.Purge(0.0))
    assert await rig.rows(t.RUNS) == [row]
    own_redis.make_room()
    assert await rig.one(append(row)) == q.Appended()
    await rig.close()


async def test_a_node_is_dead_only_after_its_grace_and_not_if_it_is_back(shared_redis, linked, rig):
    await linked.store.hold_liveness_lock("node")
    await linked.one(beat("node"))
    rig.store._session._absences._grace = math.inf
    linked.link.refuse()

    async def is_absent():
        assert await rig.store.dead_nodes(["node", "never seen"]) == []
        return rig.store._session._absences._absent

    await eventually(is_absent)
    rig.store._session._absences._grace = 0
    assert await rig.store.dead_nodes(["node", "never seen"]) == ["node"]
    linked.link.restore()
    await linked.store.hold_liveness_lock("node")
    assert await rig.store.dead_nodes(["node"]) == []


async def test_stores_in_two_databases_of_one_server_hear_nothing_of_each_other(rig, redis_url):
    apart, beside = await Rig.open(redis_url.replace("?", "/3?")), await rig.another()
    await rig.one(create("a"))
    await eventually(lambda: beside.heard)
    assert await apart.rows(t.RUNS) == [] == apart.heard
    await apart.close()


FORKS = """
import asyncio, os, sys
from tests.storage.rig import Rig

async def main():
    rig = await Rig.open(sys.argv[1])
    await rig.store.hold_liveness_lock("parent")
    if os.fork() == 0:
        sys.stdin.read()
    os._exit(0)

asyncio.run(main())
"""


async def test_a_forked_child_does_not_keep_its_dead_parent_alive(rig):
    child_waits, child_may_end = os.pipe()
    try:
        parent = await asyncio.create_subprocess_exec(sys.executable, "-c", FORKS, rig.url, stdin=child_waits)
        assert await parent.wait() == 0
        assert await eventually(lambda: rig.store.dead_nodes(["parent"]))
    finally:
        os.close(child_waits)
        os.close(child_may_end)
