"""Sharing a process with steps that block, an application that is busy, and a loop that shuts down."""

import asyncio
import gc
import threading
import time
from types import SimpleNamespace

import pytest

from perdure import Invalid, step, workflow
from perdure.actors.host import Host
from perdure.actors.steps.attempt import Attempt
from perdure.core.ledger.queries import Listing
from tests.stage import HOUR, Stage, do, hold, types_of
from tests.waiting import eventually, reaches

LEASE = 0.6


async def test_blocking_steps_overlap_outlast_the_lease_and_run_once_while_timers_fire(durable_url):
    entered, released = [], threading.Event()

    @step
    def block(name: str) -> bool:
        entered.append(name)
        return released.wait(60)

    @workflow
    async def blocks() -> list[bool]:
        return await asyncio.gather(block("a"), block("b"))

    @workflow
    async def naps() -> None:
        await asyncio.sleep(2.5 * LEASE)

    stage = Stage(durable_url)
    async with stage.running(blocks, beside=[naps], lease=LEASE) as run, stage.runtime(blocks, lease=LEASE):
        await eventually(lambda: len(entered) == 2)
        await (await stage.rt.start(naps)).result()
        released.set()
        assert await run.result() == [True, True]
    assert sorted(entered) == ["a", "b"]


async def test_commits_and_leases_go_on_while_the_application_keeps_the_loop_busy(durable_url):
    @workflow
    async def works() -> None:
        for number in range(10):
            await do(str(number))
        await hold("held")

    async def compute():
        while True:
            until = time.perf_counter() + 0.001
            while time.perf_counter() < until:
                pass
            await asyncio.sleep(0)

    stage = Stage(durable_url)
    async with stage.runtime(works, lease=LEASE) as rt:
        busy = asyncio.create_task(compute())
        run = await rt.start(works)
        await stage.sees("held")
        beats = set()

        async def beaten_twice():
            _, nodes = await rt._node.storage.read(Listing([], 0))
            beats.update(node.expires for node in nodes)
            return len(beats) > 2

        await eventually(beaten_twice)
        stage.open("held")
        await run.result()
        busy.cancel()
    assert len(stage.done) == 11


async def test_no_more_than_max_steps_run_at_once_and_all_get_their_turn():
    running, peak = set(), []

    @step
    async def count(name: str) -> None:
        running.add(name)
        peak.append(len(running))
        await asyncio.sleep(0.001)
        running.remove(name)

    @workflow
    async def fan(name: str) -> None:
        await asyncio.gather(*(count(f"{name}{number}") for number in range(8)))

    async with Stage().runtime(fan, max_steps=3) as rt:
        for run in [await rt.start(fan, name) for name in "abcde"]:
            await run.result()
    assert (max(peak), len(peak)) == (3, 40)


async def test_a_cancel_gets_in_while_every_slot_is_taken(store_url):
    @workflow
    async def holds(name: str) -> None:
        await hold(name)

    stage = Stage(store_url)
    async with stage.running(holds, "first", max_steps=1):
        await stage.sees("first")
        second = await stage.rt.start(holds, "second")
        await second.cancel()
        await reaches(second, "cancelled")
        assert stage.done == ["first"]


@pytest.mark.parametrize("begun", [False, True])
def test_a_loop_that_shuts_down_does_not_wait_for_the_steps_that_it_cancelled(begun, monkeypatch):
    @workflow
    async def holds() -> str:
        return await hold("step")

    async def serve():
        async with stage.running(holds.options(id="h"), shutdown_grace=HOUR):
            await asyncio.Event().wait()

    async def main():
        def launch_and_cancel(attempt):
            launch(attempt)
            if begun:
                asyncio.get_running_loop().call_soon(cancel_all)
            else:
                cancel_all()

        def cancel_all():
            for task in asyncio.all_tasks() - {me}:
                task.cancel()

        me, launch = asyncio.current_task(), Attempt.launch
        with monkeypatch.context() as patch:
            patch.setattr(Attempt, "launch", launch_and_cancel)
            _, stuck = await asyncio.wait([asyncio.create_task(serve())], timeout=10)
        assert not stuck
        stage.open("step")
        async with stage.running(holds.options(id="h")) as run:
            assert await run.result() == "step"
            assert "step_retrying" not in await types_of(run)

    stage = Stage()
    asyncio.run(main())


async def test_a_step_that_is_never_awaited_is_named_in_a_warning():
    @workflow
    async def forgets() -> None:
        do("forgotten")

    stage = Stage()
    with pytest.warns(RuntimeWarning, match="'do' was never awaited"):
        await stage.result(forgets)
        gc.collect(0)
    assert stage.done == []


async def test_a_body_that_blocks_the_loop_is_named_in_a_warning(monkeypatch, caplog):
    @workflow
    async def hog() -> None:
        until = time.monotonic() + 30
        while not caplog.records and time.monotonic() < until:
            time.sleep(0.005)

    monkeypatch.setattr("perdure.actors.host._WATCH_EVERY", 0.01)
    await Stage().result(hog)
    assert "workflow 'hog' has not yielded" in caplog.text
    assert ", in hog" in caplog.text


def warnings_after(caplog, *turns):
    """The watchdog looks once at each of these, with no pause."""
    host, looks = Host(), list(turns)

    def wait(seconds):
        if not looks:
            return True
        host.turning = looks.pop(0)
        return False

    host._closed = SimpleNamespace(wait=wait)
    host._watch(threading.get_ident())
    return len(caplog.records)


@pytest.mark.parametrize(("looks", "warnings"), [(10, 0), (11, 1), (50, 1)])
def test_a_turn_draws_one_warning_once_it_has_lasted_a_second(caplog, looks, warnings):
    assert warnings_after(caplog, *[("run", "hog")] * looks) == warnings


def test_an_idle_loop_and_many_short_turns_of_one_run_draw_no_warning(caplog):
    run = "run"
    assert warnings_after(caplog, *[None] * 20, *((run, "brisk") for _ in range(20))) == 0


async def test_a_body_that_spins_on_sleep_zero_fails(monkeypatch):
    @workflow
    async def spins() -> None:
        while True:
            await asyncio.sleep(0)

    monkeypatch.setattr("perdure.workflows.loop.WorkflowLoop.drain.__defaults__", (1000,))
    error = await Stage().failure(spins)
    assert type(error.__cause__) is Invalid
    assert "workflow 'spins' loops without awaiting" in str(error)
