"""Stores of format 2 open in today's code, whole, and their unfinished runs go on."""

import asyncio
import contextlib
import json
import re
import sqlite3

import msgspec
import pytest

from perdure import Cancelled, Encrypted, RunError, Runtime, Status, WrongState
from perdure.core.ledger.tables import LOG, TABLES
from perdure.core.log.events import EVENTS
from perdure.tooling.replay_check import rehearse
from tests.promises import program as p
from tests.promises import program_2 as q
from tests.promises import test_stored as first
from tests.promises.dumps import restore_redis, restore_sqlite
from tests.promises.record import STORED, waits_on


def text_of(name):
    return (STORED / "2" / name).read_text(encoding="utf-8")


def with_short_lease(text):
    """Nothing tells another server that the fixture's worker is dead, so its whole lease is waited out."""
    text, count = re.subn(r'(?<=lease)(\\?":)15\.0', r"\g<1>0.1", text)
    assert count == 1
    return text


@pytest.fixture(params=["sqlite", "sealed", "postgres", "redis"])
def kind(request):
    """With the server that it needs."""
    server = {"postgres": "cluster", "redis": "redis_url"}.get(request.param)
    return request.param, server and request.getfixturevalue(server)


async def test_a_stored_fixture_opens_and_goes_on(kind, tmp_path):
    name, server = kind
    if name == "postgres":
        store = await first.restore_postgres(with_short_lease(text_of("postgres.sql")), server)
    elif name == "redis":
        store = restore_redis(with_short_lease(text_of("redis.jsonl")), server)
    else:
        store = restore_sqlite(text_of(f"{name}.sql"), tmp_path / "store.db")
    era = q.Era(False, restore_sqlite(text_of(f"{name}.application.sql"), tmp_path / "application.db"))
    options = {"store": store, "codec": Encrypted([p.KEY]) if name == "sealed" else None}
    checked = [each async for each in rehearse(Runtime(q.DEFINITIONS, **options))]
    assert checked and not [each for each in checked if each.fault]
    async with Runtime(**options) as client:
        before = {info.id: await client.get(info.id).events() async for info in client.runs()}
        await tallies_agree_with_the_runs(client)
    worker = Runtime(q.DEFINITIONS, resources=[era], plugins=q.PLUGINS, **options)
    async with asyncio.timeout(60), worker as rt:
        await first.finished_runs_are_whole(rt)
        await first.workflows_go_on(rt)
        await first.machines_go_on(rt)
        await first.schedules_go_on(rt, before)
        await pauses_hold_until_they_end(rt, era)
        await limits_keep_their_sizes_and_windows(rt)
        await repaired_runs_go_on(rt, era)
        await requests_are_answered_once(rt)
        await steps_go_on(rt, era)
        await transactions_commit_once(rt, era)
        if name != "redis":
            await the_outbox_is_applied(rt)
        for id, events in before.items():
            assert id == "laps" or (await rt.get(id).events())[: len(events)] == events
    recorded = {id for id, events in before.items() if any(e.type == "step_completed" for e in events)}
    assert [(step, id) for step, id in era.ran if id in recorded] == [("debit", "forked")]


async def tallies_agree_with_the_runs(rt):
    stats = await rt.stats()
    assert (stats["waits"].counts[Status.COMPLETED], stats["staged"].counts[Status.FAILED]) == (1, 1)
    for status, count in (await rt.counts()).items():
        assert sum(each.counts[status] for each in stats.values()) == count, status


async def pauses_hold_until_they_end(rt, era):
    assert [each.name for each in await rt.schedules() if each.paused] == ["yearly"]
    assert [name for name, each in (await rt.stats()).items() if each.paused] == ["held_workflow"]
    assert (await rt.get("paused").info()).paused and ("released", "held_workflow") not in era.ran
    for id in ("paused", "held_workflow", "calls_held_step"):
        assert "pause" in " ".join((await rt.get(id).info()).waiting_on), id
    await rt.get("paused").resume()
    await rt.resume(workflow=q.held_workflow)
    await rt.resume(step=q.held_step)
    assert await results(rt, "paused held_workflow calls_held_step") == [1, "released", "released"]


async def results(rt, ids):
    return [await rt.get(id).result() for id in ids.split()]


async def go(rt, ids):
    for id in ids.split():
        await rt.get(id).signal("go", 1)
    return await results(rt, ids)


async def limits_keep_their_sizes_and_windows(rt):
    await waits_on(rt.get("lane-2"), "permit")
    assert await go(rt, "lane-0 lane-2") == [1, 1]  # at the code's size, lane-1 would keep lane-2 out
    assert await go(rt, "lane-1") == [1]
    await rt.set_limit("quota", q.WINDOW + 1)
    assert await rt.get("over-quota").result() == 1
    await waits_on(await rt.start(q.spends, 1), "permit")  # the start that keeps it out lies in a page


async def repaired_runs_go_on(rt, era):
    assert (await rt.get("forked").info()).forked_from == "repaired"
    assert await go(rt, "repaired forked") == ["sea", "sea"]
    assert await go(rt, "fanned fan-forked") == [["fanned", "fanned"], ["fanned", "fan-forked"]]
    assert ("debit", "repaired") not in era.ran
    assert await rt.get("retried").result() is True


async def requests_are_answered_once(rt):
    run = rt.get("asked")
    assert [await run.ask(q.ADD, amount, id=f"add-{amount}") for amount in (100, 10, 1)] == [111, 11, 1]
    with pytest.raises(q.Refusal) as refusal:
        await run.ask(q.ADD, 5, id="add--1")
    assert refusal.value.amount == -1
    with pytest.raises(WrongState, match="no handler open"):
        await rt.get("resumed").ask(q.ADD, 1, id="unheard")
    assert await rt.get("ask-mailed").ask(q.ADD, 5) == 7
    assert await rt.get("ask-rewound").ask(q.ADD, 5, id="add-3") == 3
    assert await go(rt, "asked ask-mailed ask-rewound resumed") == [111, 7, 0, 1]


async def steps_go_on(rt, era):
    assert await results(rt, "progress claimed shared") == [3, 3, len(q.LARGE)]
    assert await results(rt, "unserved reporting bereaved fatal") == [
        "served",
        "reported",
        "resumed",
        "survived",
    ]
    assert ("reported", "reporting") not in era.ran
    assert [chunk.value async for chunk in rt.get("reporting").stream()] == ["reported"]
    assert (await rt.get("reporting").info()).attributes == {"stage": "reported"}
    assert await rt.get("noted").result() == "{'starts'} Europe/Paris 1 deque([1], maxlen=2)!"
    assert await go(rt, "swallowed caught instant") == [["swallowed", 1], 8, 1]
    for id in ("cancelling", "recalled"):
        with pytest.raises(Cancelled, match="changed my mind"):
            await rt.get(id).result()
    assert era.ran.count(("undo", "cancelling")) == 1
    with pytest.raises(RunError, match="circuit of step 'tripped' is open"):
        await (await rt.start(q.calling, "tripped")).result()


async def transactions_commit_once(rt, era):
    await rt.get("buried").retry()
    assert await results(rt, "committed buried") == [250, 250]
    assert ("debit", "committed") not in era.ran
    with contextlib.closing(sqlite3.connect(era.application)) as db:
        assert sorted(db.execute("SELECT run_id FROM ledger")) == [("buried",), ("committed",)]


async def the_outbox_is_applied(rt):
    assert await rt.get("entered").result() == 5
    assert [info.id async for info in rt.runs(labels={"from": "outbox"})] == ["entered"]
    await rt.get("entered-machine").send("open")
    assert await rt.get("entered-machine").result() == {"a": 1, "count": 1, "slow": "resumed"}
    refused = {
        name: each.refused_entries for name, each in (await rt.stats()).items() if each.refused_entries
    }
    assert refused == {"": 1, "spends": 1}


def test_no_stored_field_is_lost_on_reading():
    """A field that has been renamed would be passed over in silence."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(text_of("sqlite.sql"))
        for table in TABLES:
            documents = [doc for (doc,) in db.execute(f"SELECT doc FROM perdure_{table.name}")]
            assert documents, table.name
            for document in documents:
                row = table.decode_one(document.encode())
                if table is LOG:
                    row.events = EVENTS.decode(row.events)
                assert json.loads(msgspec.json.encode(row)) == json.loads(document)
