"""Unloading a run is no event in its life: its clean-up waits for its real end."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from perdure import Hook, Runtime, emit, receive, set_attributes, workflow
from tests.stage import HOUR, Stage, do, types_of, waits_on
from tests.waiting import eventually


@workflow
async def refunds() -> None:
    try:
        await receive("go")
    finally:
        set_attributes({"refunded": "yes"})
        await emit("refunding")
        await do("refund")


@workflow
async def refunds_from_a_generator_in_a_group() -> None:
    async def guard():
        try:
            yield
        finally:
            await do("refund")

    async with (
        contextlib.asynccontextmanager(guard)(),
        Hook(int),
        asyncio.timeout(HOUR),
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(receive("go"))


@workflow
async def swallows_everything() -> None:
    while True:
        try:
            await receive("go")
            break
        except BaseException:
            with contextlib.suppress(BaseException):
                await do("swallowed")
    await do("refund")


@workflow
async def neighbour() -> None:
    await do("neighbour")
    await receive("never")


async def unloaded(run):
    async def probe():
        return (await run.info()).owner is None

    await eventually(probe)


@pytest.mark.parametrize(
    "body", [refunds, refunds_from_a_generator_in_a_group, swallows_everything], ids=repr
)
async def test_unloading_and_shutting_down_run_no_clean_up(store_url, body, caplog, capfd):
    stage = Stage(store_url)
    async with stage.running(body, beside=[neighbour], max_resident=1) as run:
        await waits_on(run, "signal go")
        before = await types_of(run)
        await stage.rt.start(neighbour)
        await unloaded(run)
        gc.collect(1)
        await run.signal("other")
        await eventually(lambda: stage.done)
    gc.collect(1)
    async with stage.resumed(body) as run:
        assert [each for each in await types_of(run) if each != "hook_received"] == before
        assert (stage.done, (await run.info()).attributes) == (["neighbour"], {})
        await run.signal("go")
        await run.result()
        assert len([chunk async for chunk in run.stream()]) == (body is refunds)
    assert stage.done == ["neighbour", "refund"]
    assert (caplog.text, capfd.readouterr()) == ("", ("", ""))


async def test_an_unloaded_run_is_freed_and_a_loaded_one_is_not_replayed():
    class Ballast: ...

    loads = []

    @workflow
    async def heavy() -> None:
        ballast = Ballast()
        loads.append(weakref.ref(ballast))
        for _ in range(4):
            await do(await receive("go", str))

    stage = Stage()
    async with stage.running(heavy, beside=[neighbour], max_resident=1) as run:
        for word in "abc":
            await run.signal("go", word)
            await stage.sees(word)
        await waits_on(run, "signal go")
        assert len(loads) == 1
        await stage.rt.start(neighbour)
        await unloaded(run)
        gc.collect()
        assert loads[0]() is None
        await run.signal("go", "d")
        await run.result()
    assert len(loads) == 2


async def test_the_timers_of_unloaded_runs_fire(store_url):
    @workflow
    async def naps(number: int) -> int:
        await asyncio.sleep(0.02)
        await do("between")
        await asyncio.sleep(0.02)
        return number

    stage = Stage(store_url)
    async with stage.runtime(naps, max_resident=0) as rt:
        runs = await asyncio.gather(*(rt.start(naps, number) for number in range(10)))
        assert [await run.result() for run in runs] == list(range(10))
    assert len(stage.done) == 10


async def test_a_body_with_hundreds_of_compensations_is_unwound_to_its_end():
    unwound = []

    @workflow
    async def saga() -> None:
        async with contextlib.AsyncExitStack() as undo:
            undo.callback(unwound.append, True)
            for _ in range(300):
                undo.push_async_callback(do, "refund")
            await receive("never")

    stage = Stage()
    async with stage.running(saga) as run:
        await waits_on(run, "signal never")
    assert (unwound, stage.done) == ([True], [])


async def test_an_unloaded_body_is_freed_without_the_collector():
    freed = []

    class Luggage:
        def __del__(self):
            freed.append(True)

    @workflow
    async def parked() -> None:
        _ = Luggage()
        await receive("go")

    gc.disable()
    try:
        async with Runtime([parked], store="memory://", max_resident=0) as rt:
            await rt.start(parked)
            await eventually(lambda: freed)
    finally:
        gc.enable()
