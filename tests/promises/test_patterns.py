"""Runs that a release left in the middle of every asyncio pattern finish on this code and this Python."""

import asyncio
import contextlib
import sqlite3

import pytest

from perdure import Cancelled, RunError, Runtime, RunTimeout
from tests.promises import patterns as p
from tests.promises.record_patterns import RECORDED

CLEAN_UPS = {
    "cancel_of_a_gather": ["a1", "a2", "b1", "b2"],
    "cancel_of_a_task_group": ["a1", "a2", "b1", "b2"],
    "run_timeout": ["undo1", "undo2"],
}


async def outcome(run):
    try:
        return await run.result()
    except Cancelled:
        return "cancelled"
    except RunError as error:
        return "failed" if isinstance(error.__cause__, RunTimeout) else str(error)


async def results_of_steps(run):
    return sorted(event.data["result"] for event in await run.events() if event.type == "step_completed")


@pytest.mark.parametrize("fixture", ["rules-1-python-3.11.sql", "rules-2-python-3.11.sql"])
async def test_recorded_runs_finish_with_their_results_and_repeat_no_step(fixture, tmp_path):
    store, steps = tmp_path / "store.db", p.Steps(recording=False)
    with contextlib.closing(sqlite3.connect(store)) as db:
        db.executescript((RECORDED / fixture).read_text(encoding="utf-8"))
    async with Runtime(store=store, worker=False) as client:
        runs = [info async for info in client.runs(workflow="patterned")]
        before = {info.id: await results_of_steps(client.get(info.id)) for info in runs}
        unfinished = [info.id for info in runs if not info.status.finished]
        for id in unfinished:
            await client.get(id).signal("go")
    names = {id: id.partition("@")[0] for id in unfinished}
    assert set(names.values()) == set(p.PATTERNS)

    async with asyncio.timeout(90), Runtime(p.DEFINITIONS, store=store, resources=[steps]) as rt:
        outcomes = {id: await outcome(rt.get(id)) for id in unfinished}
        assert outcomes == {id: p.PATTERNS[name][1] for id, name in names.items()}
        for id, name in names.items():
            assert not set(before[id]) & set(steps.ran[id]), id
            if name in CLEAN_UPS:
                assert await results_of_steps(rt.get(id)) == CLEAN_UPS[name], id
