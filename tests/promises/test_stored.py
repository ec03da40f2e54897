"""What a release stored opens in today's code, whole, and its unfinished runs go on."""

import asyncio
import contextlib
import sqlite3

import asyncpg
import pytest

from perdure import Cancelled, Discarded, Encrypted, Permanent, RunError, Runtime, Status, WebRequest
from tests.promises import program as p
from tests.promises.record import STORED
from tests.waiting import eventually

FIXTURES = sorted(path.name for path in STORED.glob("*.sql"))


def test_there_is_a_fixture_for_each_database():
    assert {name.split(".")[-2] for name in FIXTURES} == {"sqlite", "postgres"}


async def restore_postgres(script, cluster):
    database = cluster.new_store().rpartition("=")[2]
    url = f"{cluster.url.rpartition('/')[0]}/{database}"
    for where, statements in [(cluster.url, f"CREATE DATABASE {database}"), (url, script)]:
        connection = await asyncpg.connect(where)
        await connection.execute(statements)
        await connection.close()
    return url


@pytest.fixture(params=FIXTURES)
def database(request):
    """The fixture's name, and the cluster if it needs one."""
    return request.param, request.getfixturevalue("cluster") if "postgres" in request.param else None


async def test_a_stored_fixture_opens_and_goes_on(database, tmp_path):
    name, cluster = database
    script, era = (STORED / name).read_text(encoding="utf-8"), p.Era(past=False)
    if cluster is None:
        store = tmp_path / "store.db"
        with contextlib.closing(sqlite3.connect(store)) as db:
            db.executescript(script)
    else:
        store = await restore_postgres(script, cluster)
    codec = Encrypted([p.KEY]) if "sealed" in name else None
    async with Runtime(store=store, codec=codec) as client:
        before = {info.id: await client.get(info.id).events() async for info in client.runs()}
        assert {event.type for event in before["failed"]} >= {"step_failed", "run_failed"}
        assert (await client.get("pending").info()).status is Status.PENDING
        assert (await client.get("step").info()).status is Status.BUSY
    async with asyncio.timeout(60), Runtime(p.DEFINITIONS, store=store, codec=codec, resources=[era]) as rt:
        await finished_runs_are_whole(rt)
        await workflows_go_on(rt)
        await machines_go_on(rt)
        await schedules_go_on(rt, before)
        for id, events in before.items():
            assert id == "laps" or (await rt.get(id).events())[: len(events)] == events
    recorded = {id for id, events in before.items() if any(e.type == "step_completed" for e in events)}
    assert not [(step, id) for step, id in era.ran if id in recorded]


async def finished_runs_are_whole(rt):
    run = await rt.find(p.quick, "k")
    assert (run.id, await run.result()) == ("completed", p.ORDER)
    assert not (await rt.start(p.quick.options(id="completed"), p.ORDER)).created
    assert [info.id async for info in rt.runs(labels={"team": "a"}, attributes={"stage": "done"})] == [run.id]
    assert (await run.data()).data == {"progress": 1}
    assert [chunk.value async for chunk in run.stream()] == ["one"]
    with pytest.raises(Discarded, match="not wanted"):
        await rt.get("discarded").result()
    with pytest.raises(Cancelled, match="changed my mind"):
        await rt.get("cancelled").result()
    with pytest.raises(RunError, match="out of stock") as failure:
        await rt.get("failed").result()
    assert isinstance(failure.value.__cause__, Permanent)


async def workflows_go_on(rt):
    assert (await rt.start(p.staged.options(key="signal"), "signal", p.ORDER)).id == "signal"
    await rt.get("failed").retry()
    for id in ("delayed", "sleep"):
        await rt.get(id).wake()
    for id in ("signal", "the-child", "scheduling", "holder", "queued", "unions"):
        await rt.get(id).signal("go", 1)
    await rt.deliver("fixture-token", 1)
    token = (await rt.get("webhook").info()).attributes["token"]
    await rt.deliver(token, WebRequest("POST", {}, {}, b"\xff"))
    for amount, id in [(100, "add-1"), (2, "add-2"), (3, "add-3")]:
        await rt.get("laps").signal("add", amount, id=id)
    orders = "pending delayed failed mailed step permit-held permit-wanted backoff sleep nap signal hook"
    for id in [*orders.split(), "webhook", "child"]:
        assert await rt.get(id).result() == p.ORDER, id
    assert [await rt.get(id).result() for id in ("scheduling", "laps", "holder", "queued")] == [True, 6, 1, 1]
    assert await rt.get("unions").result() == "('abcd', b'abcd')"
    assert [chunk.execution async for chunk in rt.get("step").stream()] == [1, 2]


async def machines_go_on(rt):
    resting, done = rt.get("machine-resting", of=p.gate), {"count": 1, "slow": "resumed"}
    await resting.update({"b": 3}, id="update-1")
    assert [(version.version, version.data) for version in await resting.history()] == [
        ("1.0.0", {"a": 1}),
        ("1.1.0", {"a": 1, "b": 2}),
        ("1.0.1", {"old": True}),
    ]
    await resting.send("open")
    assert await resting.result() == {"a": 1, "b": 2, **done}
    assert await rt.get("machine-busy").result() == done
    await rt.get("machine-nested").send("open")
    assert await rt.get("machine-nested").result() == {"inner": done}
    assert await rt.get("machine-lined").result() == {"slow": "resumed", **{f"u{n}": n for n in range(20)}}


async def schedules_go_on(rt, before):
    assert [(each.name, each.cron, each.zone) for each in await rt.schedules()] == [
        ("often", None, "UTC"),
        ("yearly", "0 0 1 1 *", "Europe/Paris"),
    ]

    async def ticked():
        return [info.id async for info in rt.runs(workflow=p.quick) if info.id not in before]

    assert await rt.get((await eventually(ticked))[0]).result() == p.ORDER
