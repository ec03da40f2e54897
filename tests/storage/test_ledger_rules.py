"""Rules of the ledger that only rare states reach: a shut inbox, a damaged permit, a copy taken over."""

import contextlib
import sqlite3

import pytest
from msgspec.structs import replace

from perdure import WrongState
from perdure.core.ledger import requests as q
from perdure.core.ledger import tables as t
from perdure.core.ledger.copies import MARK, WriteRows
from perdure.core.ledger.records import NameRow, NoteRow
from perdure.core.ledger.write_set import Write
from perdure.core.messages import Kind
from tests.storage.rig import Rig, append, ask, beat, blob, post


@pytest.fixture
async def rig():
    rig = await Rig.open("memory://")
    yield rig
    await rig.close()


async def shut_inbox(rig, id):
    """The run's owner tries to overtake a message, so callers are asked to wait."""
    behind = await rig.owned(id)
    await rig.one(post(id, "first"))
    assert await rig.one(append(behind, ordered=True)) == q.Refused("mail")
    assert await rig.one(post(id)) is q.Posted.LATER


async def test_a_message_from_another_run_reaches_an_inbox_that_is_shut_to_callers(rig):
    await shut_inbox(rig, "a")
    await rig.owned("sender")
    await rig.turn("sender", extras={"posts": [post("a", "second")]})
    assert [bytes(letter.body) for letter in await rig.mail("a")] == [b'"first"', b'"second"']


async def test_a_shut_inbox_opens_once_its_owner_has_read_past_the_last_message(rig):
    wanted = {"permit_requests": [ask(1, q.Gate("gate", 1))]}
    for id in ("holder", "a"):
        await rig.owned(id)
        await rig.turn(id, extras=wanted)
    await shut_inbox(rig, "a")
    await rig.turn("holder", finish=True)
    assert [letter.kind for letter in await rig.mail("a")] == [Kind.SIGNAL, Kind.PERMIT]
    await rig.turn("a")
    assert await rig.one(post("a")) is q.Posted.ACCEPTED


async def test_a_node_that_comes_back_retracts_its_death_however_many_came_before(rig):
    earlier = [NoteRow("death", f"{at:020.6f} other", 0, blob({})) for at in range(1100)]
    await rig.all(*map(q.CompareAndSet, earlier))
    await rig.owned("a")
    await rig.all(beat("n", lease=-1.0), q.Evict("n", "expired"))
    [death] = (await rig.run("a")).deaths
    assert await rig.rows(t.NOTES, ("name", "=", death))
    await rig.one(beat("n"))
    assert await rig.rows(t.NOTES, ("name", "=", death)) == []


async def test_a_waiter_whose_permit_is_damaged_is_called_for_the_step_that_asked(sqlite_url):
    rig = await Rig.open(sqlite_url)
    try:
        for id in ("holder", "waiter"):
            await rig.owned(id)
            await rig.turn(id, extras={"permit_requests": [ask(7, q.Gate("gate", 1))]})
        with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db, db:
            assert db.execute("UPDATE perdure_permits SET doc = '{' WHERE queue = 'gate'").rowcount == 1
        await (await rig.another()).turn("holder", finish=True)
        assert [(letter.kind, letter.entity) for letter in await rig.mail("waiter")] == [(Kind.PERMIT, 7)]
    finally:
        await rig.close()


async def test_a_copy_writes_only_until_another_takes_over_its_target(rig):
    def insert(name):
        return WriteRows(mark, Write(t.NAMES, "insert", [t.NAMES.record(NameRow(name, "a", None))]))

    await rig.one(q.CompareAndSet(NoteRow(*MARK, 0, blob("first copy"))))
    [mark] = await rig.rows(t.NOTES, ("kind", "=", MARK[0]))
    assert await rig.one(insert("early")) is None
    assert await rig.one(q.CompareAndSet(replace(mark, value=blob("second copy"))))
    assert isinstance(await rig.one(insert("late")), WrongState)
    assert [row.name for row in await rig.rows(t.NAMES)] == ["early"]


@pytest.mark.parametrize(
    "ending",
    [{"extras": {"recalls": [(1, "cancel")]}}, {"extras": {"restart": q.Restart("w", 1)}}, {"finish": True}],
    ids=["cancelled", "run continues as new", "run ends"],
)
async def test_nodes_are_told_at_once_of_a_remote_step_that_is_no_longer_wanted(rig, ending):
    await rig.owned("a")
    await rig.turn("a", extras={"dispatches": [q.Dispatch(1, "step", 1, blob([]), False, None)]})
    _, claimed = await rig.all(beat("worker"), q.ClaimTasks("worker", ["step"], 1, idle=True, number=1))
    assert len(claimed) == 1
    assert (await rig.store.commit([append(await rig.run("a"), **ending)])).notices.tasks
