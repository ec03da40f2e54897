"""What every store must do."""

import asyncio
import time

import pytest
from msgspec import Raw

from perdure import Duplicate, NotFound, WrongState
from perdure.core.codec import digest
from perdure.core.data import Change
from perdure.core.ledger import queries
from perdure.core.ledger import requests as q
from perdure.core.ledger import tables as t
from perdure.core.ledger.records import NoteRow
from perdure.core.messages import Kind
from perdure.storage import Store
from tests.storage.rig import DEFINITIONS, FAR, Rig, append, ask, beat, blob, claim, create, post, take
from tests.waiting import eventually


@pytest.fixture
async def rig(store_url):
    rig = await Rig.open(store_url)
    yield rig
    await rig.close()


def ids(rows):
    return [row.id for row in rows]


async def test_a_new_store_is_empty_and_has_a_clock(rig):
    assert isinstance(rig.store, Store)
    assert [await rig.rows(table) for table in t.TABLES] == [[]] * len(t.TABLES)
    sweep = await rig.store.read(queries.SweepQuery("n", DEFINITIONS, census=True, saturated=True))
    assert sweep.now == pytest.approx(time.time(), abs=100)
    assert sweep.next_due is None


async def test_an_id_names_one_run_and_keys_rise(rig):
    first, again, second = await rig.all(create("b", fingerprint="x"), create("b"), create("a"))
    assert (first.new, again.new, second.new) == (True, False, True)
    assert first.row.seq < second.row.seq < (await rig.one(create("c"))).row.seq
    assert (await rig.one(create("b", fingerprint="y"))).clash


async def test_a_key_is_held_until_its_run_ends(rig):
    await rig.owned("a", key="k")
    assert (await rig.one(create("b", key="k"))).row.id == "a"
    ending = append(await rig.run("a"), finish=True)
    assert (await rig.all(ending, create("c", key="k")))[1].new


async def test_positions_are_dense_and_a_stale_append_is_refused_alone(rig):
    a, b = await rig.owned("a"), await rig.owned("b")
    outcomes = await rig.all(append(a, "first"), append(a, "stale"), append(b, "neighbour"))
    assert outcomes == [q.Appended(), q.Refused("stale"), q.Appended()]
    assert await rig.events("a") == ["created a", "first"]
    assert [entry.position for entry in await rig.rows(t.LOG, ("run", "=", b.seq))] == [1, 2]


async def test_an_evicted_nodes_writes_are_refused(rig):
    stale = await rig.owned("a", "old")
    _, _, [taken] = await rig.all(beat("new"), q.Evict("old", "died"), take("new"))
    assert (taken.owner, taken.epoch, taken.orphaned) == ("new", 2, True)
    assert await rig.one(append(stale)) == q.Refused("lost")
    assert await rig.one(take("old")) == []


async def test_a_lease_is_checked_again_at_eviction(rig):
    await rig.all(beat("live"), beat("silent", lease=-1.0))
    await rig.all(q.Evict("live", "expired"), q.Evict("silent", "expired"))
    assert ids(await rig.rows(t.NODES)) == ["live"]


async def test_a_claim_takes_the_earliest_due_runs_of_its_definitions(rig):
    starts = [
        ("late", "w", 30.0),
        ("never", "w", FAR),
        ("alien", "x", 1.0),
        ("b", "v", 20.0),
        ("a", "w", 10.0),
    ]
    await rig.all(beat("n"), *(create(id, workflow, start_at=at) for id, workflow, at in starts))
    assert ids(await rig.one(q.ClaimRuns("n", ["w@1", "v@1"], 2))) == ["a", "b"]
    assert ids(await rig.one(take("n"))) == ["late"]
    assert (await rig.store.read(queries.SweepQuery("n", DEFINITIONS, False, False))).next_due == FAR


async def test_claims_from_several_connections_never_share_a_run(rig):
    rigs = {"a": rig, "b": await rig.another(), "c": await rig.another()}
    await rig.all(*map(beat, rigs), *(create(f"run {number}") for number in range(150)))

    async def drain(node):
        taken = []
        while more := await rigs[node].one(take(node, 7)):
            taken += ids(more)
        return taken

    taken = [id for each in await asyncio.gather(*map(drain, rigs)) for id in each]
    assert len(taken) == len(set(taken)) == 150


async def test_racing_starts_make_one_run_for_each_id_and_key(rig):
    rigs = [rig, await rig.another(), await rig.another()]

    def batch(number):
        requests = [create(f"id {n}") for n in range(20)]
        requests += [create(f"{number} {n}", key=f"key {n}") for n in range(20)]
        return requests[:: -1 if number % 2 else 1]

    outcomes = await asyncio.gather(*(each.all(*batch(number)) for number, each in enumerate(rigs)))
    assert sum(created.new for each in outcomes for created in each) == 40
    assert len({created.row.id for each in outcomes for created in each}) == 40
    assert len(await rig.rows(t.RUNS)) == 40


async def test_mail_keeps_its_order_and_a_receipt_makes_a_resend_harmless(rig):
    await rig.owned("a")
    outcomes = await rig.all(post("a", 1, receipt="r"), post("a", 2), post("a", 3, receipt="r"), post("b"))
    assert outcomes[:3] == [q.Posted.ACCEPTED, q.Posted.ACCEPTED, q.Posted.REPEATED]
    assert isinstance(outcomes[3], NotFound)
    assert [bytes(letter.body) for letter in await rig.mail("a")] == [b"1", b"2"]
    assert (await rig.store.read(queries.SweepQuery("n", DEFINITIONS, False, False))).needs_read == {"a": 1}
    await rig.turn("a", finish=True)
    assert await rig.rows(t.MAIL) == []
    assert isinstance(await rig.one(post("a")), WrongState)


async def test_mail_that_is_written_and_dropped_in_one_commit_leaves_nothing(rig):
    row = await rig.owned("a")
    await rig.all(post("a"), append(row, finish=True))
    assert await rig.rows(t.MAIL) == []


async def test_a_token_has_one_holder(rig):
    other = await rig.another()
    a, b = await rig.owned("a"), await rig.owned("b", "m")
    wanted = {"claims": [claim("token")]}
    outcomes = await asyncio.gather(rig.one(append(a, extras=wanted)), other.one(append(b, extras=wanted)))
    assert sorted(outcome.claims for outcome in outcomes) == [(False,), (True,)]
    holder = "a" if outcomes[0].claims[0] else "b"
    assert await rig.store.read(queries.Addressee("token", None)) == (holder, False)


async def test_a_childs_ending_is_mailed_to_its_parent_in_the_same_commit(rig):
    await rig.owned("parent")
    await rig.turn("parent", extras={"starts": [create("child", parent="parent", entity=4, owner="n")]})
    await rig.turn("child", "the end", finish=True)
    [letter] = await rig.mail("parent")
    assert (letter.kind, letter.entity, letter.body) == (Kind.CHILD_ENDED, 4, blob(["the end"]))


async def test_a_child_that_two_calls_have_joined_mails_its_ending_to_both(rig):
    await rig.owned("parent", fingerprint="x")
    for entity in (4, 5, 5):
        start = create("child", parent="parent", entity=entity, owner="n")
        await rig.turn("parent", extras={"starts": [start]})
    await rig.turn("child", finish=True)
    assert [letter.entity for letter in await rig.mail("parent")] == [4, 5]


async def test_a_child_owes_a_new_parent_nothing_of_the_calls_of_a_deleted_one_with_its_id(rig):
    await rig.owned("child")
    await rig.owned("parent", fingerprint="x")
    await rig.turn("parent", extras={"starts": [create("child", parent="parent", entity=4)]})
    await rig.turn("parent", finish=True)
    await rig.all(q.Delete("parent"), create("later"))
    await rig.owned("parent", fingerprint="x")
    await rig.turn("parent", extras={"starts": [create("child", parent="parent", entity=5)]})
    await rig.turn("child", finish=True)
    assert [letter.entity for letter in await rig.mail("parent")] == [5]


async def test_what_an_entity_writes_after_its_end_is_passed_over(rig):
    await rig.owned("a")
    await rig.turn("a", marks=[1, 2, -1])
    await rig.turn("a", extras={"attributes": [(1, {"ended": "x"}), (2, {"open": "x"})]})
    assert (await rig.run("a")).attributes == {"open": "x"}


async def test_a_limit_calls_its_waiters_by_priority_and_then_arrival(rig):
    wanted = {"permit_requests": [ask(1, q.Gate("gate", 1))]}
    for id, priority in (("holder", 0), ("early", 0), ("late", 0), ("urgent", 5)):
        await rig.owned(id, priority=priority)
        assert (await rig.turn(id, extras=wanted)).granted == ((1,) if id == "holder" else ())
    for leaving, called in (("holder", "urgent"), ("urgent", "early"), ("early", "late")):
        await rig.turn(leaving, extras={"returned": [1]})
        assert [letter.kind for letter in await rig.mail(called)] == [Kind.PERMIT]
        assert (await rig.turn(called, extras=wanted)).granted == (1,)
    await rig.turn("late", finish=True)
    assert await rig.rows(t.PERMITS) == await rig.rows(t.GATES) == []


async def test_data_versions_are_ordered_as_numbers(rig):
    await rig.owned("a", data=blob({"value": {}}))
    changes = [Change(blob(n), whole=True, version=(1, n, 0), entity=n) for n in (10, 9, 2)]
    await rig.turn("a", extras={"data": changes})
    assert (await rig.store.read(queries.Versions("a", (1,)))).data[-1].version == (1, 10, 0)
    assert await rig.turn("a", extras={"data": changes[1:2]}) == q.Refused("version", (1, 9, 0))


async def test_runs_are_listed_newest_first_and_counted_by_their_tags(rig):
    await rig.all(*(create(id, labels={"team": team}) for id, team in zip("abcd", "xyxx", strict=True)))
    await rig.one(q.ForceCancel("c", blob(["halted"])))
    where = [("seq", "tagged", digest("label", "team", "x"))]
    assert ids((await rig.store.read(queries.Listing(where, 2)))[0]) == ["d", "c"]
    assert await rig.store.read(queries.Counts(where)) == {"pending": 2, "cancelled": 1}
    assert await rig.store.read(queries.Counts([("status", "in", [])])) == {}


async def test_a_deleted_run_leaves_no_row_and_its_id_is_free_in_the_same_commit(rig):
    await rig.owned("a", key="k", labels={"x": "y"}, data=blob({"value": {}}))
    await rig.one(post("a", receipt="r"))
    await rig.turn("a", finish=True, extras={"chunks": [q.Chunk("s", blob(1), call=1)]})
    assert (await rig.all(q.Delete("a"), create("a")))[1].new
    assert {table.name for table in t.TABLES if await rig.rows(table)} == {"runs", "log", "nodes", "notes"}
    assert {note.kind for note in await rig.rows(t.NOTES)} == {"tally"}
    assert len(await rig.rows(t.LOG)) == 1


async def test_tidying_removes_what_has_expired_and_nothing_else(rig):
    await rig.owned("done")
    await rig.turn("done", finish=True)
    await rig.one(create("old", slots=(q.Slot("expired", "unique", -1.0),)))
    await rig.one(create("new", slots=(q.Slot("held", "unique", 3600.0),)))
    await rig.one(q.Purge(0.0))
    assert ids(await rig.rows(t.RUNS)) == ["old", "new"]
    assert [name.name for name in await rig.rows(t.NAMES)] == ["held"]
    assert isinstance(await rig.one(create("x", slots=(q.Slot("held", "unique", 1.0),))), Duplicate)


async def test_of_racing_swaps_one_wins(rig):
    rigs = [rig, await rig.another(), await rig.another()]
    for revision in (0, 1):
        swap = q.CompareAndSet(NoteRow("kind", "name", revision, blob(revision)))
        assert sorted(await asyncio.gather(*(each.one(swap) for each in rigs))) == [False, False, True]
    assert [note.revision for note in await rig.store.read(queries.notes("kind"))] == [2]


async def test_values_come_back_byte_for_byte(rig):
    exact = Raw(f'[{{"z": "\\u0000", "a": {10**400}, "a": 1.10, "e": 1E+2, "text": "é😀"}}]'.encode())
    await rig.one(q.Create("a", "w", 1, exact, start_at=0.1 + 0.2))
    stored = await rig.store.read(queries.Log("a"))
    assert stored.log[0].events == exact
    assert ids(await rig.rows(t.RUNS, ("due", "=", 0.1 + 0.2))) == ["a"]


async def test_names_stay_text_and_sort_by_code_point(rig):
    wide = "".join(chr(0x10000 + n * 1999) for n in range(512))
    names = [
        "a",
        "A",
        "a ",
        "NULL",
        "{a,b}",
        "'; DROP TABLE perdure_runs; --",
        '"\\',
        "$1 %s ?",
        "é",
        "1",
        wide,
    ]
    await rig.all(*(create(name, name, key=name) for name in names))
    await rig.all(*(q.CompareAndSet(NoteRow("kind", name, 0, blob(1))) for name in names))
    assert ids(await rig.rows(t.RUNS, ("id", "in", names), ("workflow", "in", names))) == names
    assert [note.name for note in await rig.store.read(queries.notes("kind"))] == sorted(names)


async def test_a_commit_that_raises_writes_nothing(rig):
    row = await rig.owned("a")
    broken = append(row, extras={"attributes": [(1, {"x": "y"})], "restart": "no restart"})
    with pytest.raises(AttributeError):
        await rig.all(create("b"), take("n"), broken)
    assert await rig.rows(t.RUNS) == [row]
    assert await rig.events("a") == ["created a"]
    assert (await rig.one(create("b"))).new


async def test_a_query_sees_one_moment(rig):
    await rig.owned("a")
    writer = await rig.another()

    async def write():
        for _ in range(30):
            await writer.turn("a")

    writing = asyncio.create_task(write())
    while not writing.done():
        stored = await rig.store.read(queries.Log("a"))
        assert stored.row.head == len(stored.log)
    await writing


async def test_a_large_batch_is_kept_whole(rig):
    names = [f"run {number:04}" for number in range(1000)]
    await rig.all(*map(create, names))
    assert sorted(await rig.store.read(queries.Load(names))) == names


async def test_a_node_has_departed_once_its_store_is_closed(rig):
    other = await rig.another()
    await rig.store.hold_liveness_lock("here")
    await other.store.hold_liveness_lock("there")
    await other.store.hold_liveness_lock("there")
    assert await rig.store.dead_nodes(["here", "there"]) == []
    await other.store.close()
    assert await eventually(lambda: rig.store.dead_nodes(["here", "there"])) == ["there"]


async def test_a_store_tells_of_other_nodes_commits_if_it_says_so(rig):
    other = await rig.another()
    await rig.owned("a")
    await other.one(post("a"))
    if rig.store.capabilities.notifications:
        await eventually(lambda: q.Notices(needs_read=["a"]) in rig.heard)
    else:
        assert rig.heard == []
    assert not any(notices.needs_read for notices in other.heard)


async def test_a_closed_store_opens_again_with_its_data(rig):
    await rig.one(create("a"))
    await rig.store.close()
    await rig.store.close()
    await rig.store.open(rig.heard.append)
    assert await rig.events("a") == ["created a"]
