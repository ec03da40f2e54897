"""`retention` removes finished runs, with all that is theirs, and nothing else."""

import asyncio
import contextlib
import sqlite3
from datetime import timedelta

import pytest

from perdure import Invalid, Limit, NotFound, Runtime, emit, receive, set_attributes, update_data, workflow
from perdure.testing import VirtualRuntime
from tests.waiting import eventually, reaches

DAY = 86400


@workflow(concurrency=Limit(1000))
async def job(wait: bool = False) -> None:
    set_attributes({"a": "b"})
    update_data({"n": 1})
    await emit("chunk")
    if wait:
        await receive("go")


async def ids(rt):
    return {info.id async for info in rt.runs()}


async def holds_only(rt, *expected):
    async def probe():
        return await ids(rt) == set(expected)

    await eventually(probe)


async def test_a_run_goes_once_it_has_been_finished_that_long_and_its_id_is_free_again():
    async with VirtualRuntime([job], retention=timedelta(days=1)) as rt:
        early, late = await rt.start(job.options(id="early")), await rt.start(job.options(id="late"), True)
        await rt.advance(DAY - 100)
        assert await ids(rt) == {"early", "late"}
        await rt.advance(200)
        with pytest.raises(NotFound):
            await early.info()
        await late.cancel()
        await rt.advance(DAY - 100)
        assert await ids(rt) == {"late"}
        assert (await rt.start(job.options(id="early"))).created


async def test_without_retention_nothing_goes():
    async with VirtualRuntime([job]) as rt:
        await rt.start(job.options(id="kept"))
        await rt.advance(3650 * DAY)
        assert await ids(rt) == {"kept"}


async def test_more_runs_than_one_batch_go_on_every_store(store_url):
    async with Runtime([job], store=store_url, retention=0.2) as rt:
        await asyncio.gather(rt.start(job.options(id="open"), True), *(rt.start(job) for _ in range(250)))
        await holds_only(rt, "open")


async def test_no_row_of_a_removed_run_is_left(sqlite_url):
    async with Runtime([job], store=sqlite_url, retention=0.05) as rt:
        run = await rt.start(job.options(key="k", labels={"c": "d"}), True)
        await run.signal("unread", id="m1")
        await run.signal("go", id="m2")
        await holds_only(rt)
    with contextlib.closing(sqlite3.connect(sqlite_url)) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        used = {name for name in tables if database.execute(f"SELECT 1 FROM {name}").fetchall()}
    assert used == {"perdure_schema", "perdure_notes"}


async def test_a_run_stays_until_its_observer_has_heard_and_holds_up_no_other():
    rt, failing = VirtualRuntime([job], retention=10), {str(n) for n in range(120)}

    @rt.on_finished
    async def observer(info):
        if info.id in failing:
            raise OSError("the pager is down")

    async with rt:
        await asyncio.gather(*(rt.start(job.options(id=id)) for id in failing))
        await rt.advance(0.1)
        await rt.start(job)
        await rt.advance(11)
        await rt.advance(5)
        assert await ids(rt) == failing
        failing.clear()
        await rt.advance(100)
        await rt.advance(100)
        assert await ids(rt) == set()


async def test_an_ending_that_no_worker_could_hear_of_does_not_stay_for_good(durable_url):
    @workflow
    async def other() -> None: ...

    async with Runtime([job], store=durable_url) as rt:
        await reaches(await rt.start(job.options(id="retired"), True), "waiting")
    async with Runtime([other], store=durable_url, retention=0.05) as rt:
        await rt.get("retired").cancel(force=True)
        await holds_only(rt)


@pytest.mark.parametrize("retention", [0, -1, "30d", True])
def test_a_bad_retention_is_refused_by_name(retention):
    with pytest.raises(Invalid, match="retention"):
        Runtime(retention=retention)


async def test_no_more_endings_are_observed_at_once_than_the_node_has_slots():
    inside, counts, told, let_go = set(), [], [], asyncio.Event()

    async def observer(info):
        inside.add(info.id)
        counts.append(len(inside))
        await let_go.wait()
        inside.remove(info.id)
        told.append(info.id)

    rt = Runtime([job], store="memory://", max_steps=3)
    rt.on_finished(observer)
    async with rt:
        for _ in range(10):
            await (await rt.start(job)).result(timeout=30)
        let_go.set()
        await eventually(lambda: len(told) == 10)
    assert max(counts) == 3
