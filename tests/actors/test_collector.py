"""The collector's threshold is the application's, but for while a node is crowded."""

import asyncio
import gc

import pytest

from perdure import Runtime, step, workflow
from perdure.actors import collector
from tests.waiting import eventually


@step
async def threshold() -> int:
    return gc.get_threshold()[0]


@workflow
async def looking() -> int:
    return await threshold()


@pytest.fixture(autouse=True)
def own_threshold():
    before = gc.get_threshold()
    gc.set_threshold(999)
    yield
    gc.set_threshold(*before)


async def seen_by(rt, count):
    runs = await asyncio.gather(*(rt.start(looking) for _ in range(count)))
    return {await run.result() for run in runs}


async def test_a_crowd_raises_it_until_the_runtime_closes(monkeypatch):
    monkeypatch.setattr(collector, "CALM", 3600)
    async with Runtime([looking], store="memory://") as rt:
        assert await seen_by(rt, 3) == {999}
        assert await seen_by(rt, 100) == {collector.SPACED[0]}
    assert gc.get_threshold()[0] == 999


async def test_calm_puts_it_back():
    async with Runtime([looking], store="memory://") as rt:
        await seen_by(rt, 100)
        await eventually(lambda: gc.get_threshold()[0] == 999)


@pytest.mark.parametrize("chosen", [0, 1234, 50_000, 10**6])
async def test_a_threshold_that_the_application_sets_meanwhile_stays(chosen):
    async with Runtime([looking], store="memory://") as rt:
        await seen_by(rt, 100)
        gc.set_threshold(chosen, 20)
        await seen_by(rt, 100)
    assert gc.get_threshold()[:2] == (chosen, 20)
