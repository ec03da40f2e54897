"""A body that nothing could rightly wake fails with `Invalid`, and one that waits for a cancel does not."""

import asyncio
import concurrent.futures
import math
import signal
import subprocess
import sys
import threading

import anyio
import anyio.to_thread
import pytest

from perdure import Cancelled, Invalid, Permanent, RunError, receive, set_attributes, step, workflow
from tests.stage import HOUR, Stage, do, failure_of, fragile, hold, waits_on
from tests.waiting import eventually, reaches


def flow_of(body, **options):
    @workflow(**options)
    async def flow() -> None:
        await body()

    return flow


def is_invalid(error, words):
    return type(error.__cause__) is Invalid and words in str(error)


@pytest.mark.parametrize("starter", ["anyio.to_thread.run_sync", "asyncio.futures.wrap_future"])
async def test_a_librarys_thread_is_refused(starter):
    ran = []

    async def body():
        if starter.startswith("anyio"):
            await anyio.to_thread.run_sync(ran.append, "thread")
        await asyncio.wrap_future(concurrent.futures.Future())

    assert is_invalid(await Stage().failure(flow_of(body)), f"({starter}); move that work into a step")
    assert ran == []


async def test_a_file_is_not_written_through_anyio(tmp_path):
    path = anyio.Path(tmp_path / "note")
    assert is_invalid(await Stage().failure(flow_of(lambda: path.write_text("x"))), "anyio.to_thread")
    assert not await path.exists()


@pytest.mark.parametrize("how", ["call_soon_threadsafe", "run_coroutine_threadsafe", "set_result"])
@pytest.mark.parametrize("late", [False, True], ids=["at once", "once the run rests"])
async def test_a_thread_that_calls_into_a_body_fails_the_run(how, late):
    go, threads = threading.Event(), []

    def work(loop, future):
        go.wait()
        if how == "set_result":
            future.set_result(None)
        elif how == "call_soon_threadsafe":
            loop.call_soon_threadsafe(future.set_result, None)
        else:
            asyncio.run_coroutine_threadsafe(coroutine := asyncio.sleep(0), loop)
            coroutine.close()

    async def body():
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        future.add_done_callback(lambda _: None)
        threads.append(threading.Thread(target=work, args=(loop, future)))
        threads[0].start()
        if not late:
            go.set()
            threads[0].join()
        await future
        await do("woken")

    stage = Stage()
    async with stage.running(flow_of(body)) as run:
        if late:
            await reaches(run, "waiting")
            go.set()
        assert is_invalid(await failure_of(run), "step")
    threads[0].join()
    assert stage.done == []


async def test_a_thread_that_outlives_its_run_in_memory_is_reported(caplog):
    loops = []

    async def body():
        loops.append(asyncio.get_running_loop())
        await asyncio.Future()

    async with Stage().running(flow_of(body)) as run:
        await waits_on(run, "a cancel")
    await asyncio.to_thread(loops[0].call_soon_threadsafe, print)
    assert f"in run {run.id!r}" in caplog.text
    assert "cannot do I/O or use threads" in caplog.text


@pytest.mark.parametrize(
    "use",
    [
        lambda future: future,
        lambda future: asyncio.wait([future]),
        lambda future: asyncio.wait_for(future, HOUR),
        lambda future: asyncio.gather(future),
        lambda future: asyncio.gather(asyncio.sleep(0), future),
        lambda future: asyncio.shield(future),
    ],
    ids=["await", "wait", "wait_for", "gather", "gather beside a task", "shield"],
)
async def test_a_future_of_the_programs_loop_is_refused(use):
    future = asyncio.get_running_loop().create_future()
    assert is_invalid(await Stage().failure(flow_of(lambda: use(future))), "cannot share a future")


async def test_a_lock_of_the_programs_loop_is_refused_inside_a_task_group_too():
    lock = asyncio.Lock()
    await lock.acquire()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(lock.acquire(), 0.001)

    async def body():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(lock.acquire())

    assert is_invalid(await Stage().failure(flow_of(body)), "cannot share a future")


async def test_an_event_that_the_program_sets_fails_the_run_and_wakes_no_body():
    event = asyncio.Event()

    async def body():
        await event.wait()
        await do("woken")

    stage = Stage()
    async with stage.running(flow_of(body)) as run:
        await waits_on(run, "a cancel")
        event.set()
        assert is_invalid(await failure_of(run), "use a signal")
    assert stage.done == []


async def test_a_queue_between_two_runs_fails_the_one_that_waits():
    queue = asyncio.Queue()

    @workflow
    async def sender() -> None:
        queue.put_nowait("item")

    stage = Stage()
    async with stage.running(flow_of(lambda: asyncio.wait_for(queue.get(), HOUR)), beside=[sender]) as run:
        await waits_on(run, "timeout")
        await (await stage.rt.start(sender)).result()
        assert is_invalid(await failure_of(run), "another run")


async def test_a_steps_own_trouble_with_loops_keeps_its_type():
    @step
    async def confused() -> None:
        raise Permanent("a future is attached to a different loop")

    assert type((await Stage().failure(flow_of(confused))).__cause__) is Permanent


async def locks_twice():
    async with (lock := asyncio.Lock()):
        set_attributes({"stage": "locked"})
        await lock.acquire()


async def starves():
    queue = asyncio.Queue()
    await asyncio.gather(queue.get(), queue.get(), do("beside"))


@pytest.mark.parametrize("deadlock", [locks_twice, starves])
async def test_a_deadlock_raises_at_the_wait_and_the_clean_up_runs(deadlock):
    async def body():
        try:
            await deadlock()
        finally:
            await do("tidied")

    stage = Stage()
    assert is_invalid(await stage.failure(flow_of(body)), "none of its tasks can go on")
    assert stage.done[-1] == "tidied"


async def test_a_body_that_swallows_the_deadlock_fails_all_the_same():
    async def body():
        while True:
            try:
                await asyncio.Queue().get()
            except Invalid:
                continue

    assert is_invalid(await Stage().failure(flow_of(body)), "none of its tasks can go on")


@pytest.mark.parametrize(
    "forever",
    [
        lambda: asyncio.sleep(math.inf),
        lambda: asyncio.Event().wait(),
        lambda: asyncio.Future(),
        lambda: asyncio.get_running_loop().create_future(),
        lambda: asyncio.gather(asyncio.Future(), asyncio.Queue().get()),
        lambda: asyncio.gather(receive("never"), asyncio.Queue().get()),
        anyio.sleep_forever,
    ],
)
async def test_a_body_may_wait_for_its_cancel(forever):
    async def body():
        idle = asyncio.create_task(asyncio.Queue().get())
        try:
            await forever()
        finally:
            idle.cancel()
            await do("tidied")

    stage = Stage()
    async with stage.running(flow_of(body)) as run:
        await reaches(run, "waiting")
        await run.cancel()
        with pytest.raises(Cancelled):
            await run.result(timeout=30)
    assert stage.done == ["tidied"]


@pytest.mark.parametrize("group", ["anyio", "asyncio"])
async def test_anyios_move_on_after_ends_a_task_group_and_awaits_its_clean_up(group):
    async def member(name):
        try:
            await hold(name)
        finally:
            with anyio.CancelScope(shield=True):
                await do(f"undo {name}")
            for _ in range(30):  # the scope is still cancelled, so each of these is interrupted
                with pytest.raises(asyncio.CancelledError) if group == "anyio" else anyio.CancelScope():
                    await asyncio.sleep(HOUR if group == "anyio" else 0)

    @workflow
    async def impatient() -> bool:
        with anyio.move_on_after(0.02) as scope:
            async with anyio.create_task_group() if group == "anyio" else asyncio.TaskGroup() as tasks:
                for name in "ab":
                    tasks.start_soon(member, name) if group == "anyio" else tasks.create_task(member(name))
        await receive("go")
        return scope.cancelled_caught

    stage = Stage()
    async with stage.running(impatient) as run:
        await waits_on(run, "signal go")
    async with stage.resumed(impatient) as run:
        await run.signal("go")
        assert await run.result(timeout=30) is True
    assert sorted(each for each in stage.done if "undo" in each) == ["undo a", "undo b"]


# A body's own exit


@step
async def alert(error: RunError) -> None:
    await do("alert")


async def exits():
    sys.exit(3)


async def exits_in_a_task():
    task = asyncio.create_task(exits())
    task.add_done_callback(lambda done: done.exception())
    await asyncio.sleep(HOUR)


async def exits_in_a_group():
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(exits())
        tasks.create_task(asyncio.sleep(HOUR))


async def exits_in_a_callback():
    asyncio.get_running_loop().call_later(0.001, sys.exit, 3)
    await asyncio.sleep(HOUR)


@pytest.mark.parametrize("leave", [exits, exits_in_a_task, exits_in_a_group, exits_in_a_callback])
async def test_a_bodys_own_exit_fails_its_run_after_the_clean_up_and_spares_the_worker(leave):
    async def body():
        try:
            await leave()
        finally:
            await do("tidied")

    stage = Stage()
    error = await stage.failure(flow_of(body, on_failure=alert))
    assert "workflow 'flow' called sys.exit(3)" in str(error)
    assert stage.done == ["tidied", "alert"]


async def test_an_exit_in_a_finally_block_does_not_end_the_worker_that_unloads_the_run():
    async def body():
        try:
            await receive("go")
        finally:
            sys.exit(3)

    stage = Stage()
    async with stage.running(flow_of(body)) as run:
        await waits_on(run, "signal go")
    async with stage.resumed(flow_of(body)) as run:
        await run.signal("go")
        assert "called sys.exit(3)" in str(await failure_of(run))


async def test_a_retry_repeats_the_step_whose_failure_led_to_the_exit():
    async def body():
        try:
            await fragile("work")
        except Permanent:
            sys.exit(1)

    stage = Stage()
    stage.broken.add("work")
    async with stage.running(flow_of(body)) as run:
        await failure_of(run)
        stage.broken.clear()
        await run.retry()
        await eventually(lambda: stage.done == ["work", "work"])
        await run.result(timeout=30)


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)


SIGNALLED = f"""
import asyncio, signal, sys
from perdure import Runtime, workflow

@workflow
async def interrupted() -> None:
    signal.raise_signal({signal.SIGTERM:d})

async def main():
    async with Runtime([interrupted], store="memory://") as rt:
        await (await rt.start(interrupted)).result()

signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
asyncio.run(main())
"""


def test_an_exit_from_the_programs_signal_handler_ends_the_program():
    assert python(SIGNALLED).returncode == 7


STUBBORN = """
import asyncio, gc, os
from perdure import Runtime, receive, workflow

@workflow
async def stubborn() -> None:
    while True:
        try:
            await receive("go")
        except GeneratorExit:
            os.write(1, b"resumed outside its loop")
            raise
        except BaseException:
            pass

async def main():
    async with Runtime([stubborn], store="memory://") as rt:
        run = await rt.start(stubborn)
        while (await run.info()).status != "waiting":
            await asyncio.sleep(0.01)

asyncio.run(main())
gc.collect()
"""


def test_a_body_that_cannot_be_unwound_is_never_resumed_by_the_collector_or_at_exit():
    done = python(STUBBORN)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
