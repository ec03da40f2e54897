"""Retries, rewinds and forks that follow each other, or meet timeouts, children and large logs."""

import asyncio
import contextlib
import sqlite3

import pytest

from perdure import (
    Encrypted,
    Hook,
    NotFound,
    Permanent,
    RunError,
    Runtime,
    WrongState,
    new_uuid,
    receive,
    set_attributes,
    step,
    update_data,
    workflow,
)
from perdure.core.ledger import queries
from perdure.core.values import encoding
from perdure.testing import VirtualRuntime
from tests.promises import program
from tests.promises.record import STORED
from tests.runtime.test_rewinding import World, debit, deploy, do, failure, faulty, preceded
from tests.stage import waits_on
from tests.waiting import eventually


@pytest.fixture
def world():
    return World()


def virtual(world, body, **options):
    return VirtualRuntime([workflow(name="w", **options)(body)], resources=[world])


async def test_a_rewind_to_before_an_earlier_one_gives_the_run_its_whole_time(world):
    async def body():
        await do("one")
        await do("two")
        await asyncio.sleep(5)

    async with virtual(world, body, timeout=60) as rt:
        run = await rt.start("w")
        for call in ("step-2", "step-1"):
            await rt.advance(1000)
            await run.rewind(call)
        await rt.advance(1000)
        await run.result(timeout=30)


async def test_a_timeout_that_began_in_a_pause_gets_its_whole_time_at_a_retry(world):
    async def body():
        await receive("go")
        async with asyncio.timeout(60):
            await asyncio.sleep(5)
            return await receive("done")

    async with virtual(world, body) as rt:
        await waits_on(run := await rt.start("w"), "signal go")
        await run.pause()
        await run.signal("go")
        await rt.advance(1000)
        await run.resume()
        await failure(run)
        await run.retry()
        await rt.advance(59)
        await run.signal("done", 1)
        assert await run.result(timeout=30) == 1


async def test_a_kept_result_outlasts_a_retry(world):
    async def body():
        try:
            await do("ship")
        except Permanent:
            await debit("fee")
            raise

    world.broken.add("ship")
    async with world.runtime(body) as rt:
        await failure(run := await rt.start("w"))
        await run.rewind("step-1", keep=[debit])
        for _ in range(2):
            await failure(run)
            await run.retry()
        await failure(run)
    assert world.calls.count("fee") == 1


async def test_a_kept_key_outlasts_a_rewind_before_its_step_has_begun_again(world):
    async def body():
        await do("route")
        await debit("debit")

    world.broken.add("debit")
    async with world.runtime(body) as rt:
        await failure(run := await rt.start("w"))
        await rt.pause(step=debit)
        await run.rewind("step-1", keep=[debit])
        await eventually(lambda: run.steps(status="pending", name="debit"))
        await run.rewind((await run.steps())[0].id, keep=[debit])
        await rt.resume(step=debit)
        await failure(run)
    first, second = world.keys_of("debit")
    assert first == second


async def test_a_step_may_be_kept_before_it_has_been_called(world):
    async def body():
        return await do("route")

    async with world.runtime(body) as rt:
        await (run := await rt.start("w")).result(timeout=30)
        assert len(await run.rewind("step-1", keep=[debit])) == 1


async def test_a_kept_result_that_no_longer_fits_its_step_fails_the_run(world):
    @step(name="debit")
    async def stricter(name: str, argument: object = None) -> list[int]:
        return []

    def calling(paying):
        async def body():
            await do("route")
            await paying("debit", "receipt")

        return body

    async with world.runtime(calling(debit)) as rt:
        await (run := await rt.start("w")).result(timeout=30)
    async with world.runtime(calling(stricter)) as rt:
        await (run := rt.get(run.id)).rewind("step-1", keep=["debit"])
        with pytest.raises(RunError, match="a rewind has kept"):
            await run.result(timeout=3)


async def test_a_retry_after_too_much_data_gives_no_finished_calls_key_away(world, monkeypatch):
    async def body():
        await do("poll")
        for name in "abc":
            update_data({name: "x" * 400})
        await do("poll")

    async with world.runtime(body) as rt:
        with monkeypatch.context() as patch:
            patch.setattr(encoding, "MAX_VALUE_BYTES", 1000)
            await failure(run := await rt.start("w"))
        await run.retry()
        await run.result(timeout=30)
    assert len(set(world.keys)) == 2


async def test_a_rewind_gives_a_new_key_to_a_call_that_a_retry_had_moved(world):
    world.broken.add("charge")
    async with world.runtime(deploy(faulty)) as rt:
        await failure(run := await rt.start("w"))
    world.broken.clear()
    async with world.runtime(deploy(preceded)) as rt:
        await (run := rt.get(run.id)).retry()
        await run.result(timeout=30)
        await run.rewind((await run.steps(name="charge"))[-1].id)
        await run.result(timeout=30)
    failed, retried, rewound = world.keys_of("charge")
    assert failed == retried != rewound


async def test_a_call_that_is_given_up_at_once_does_not_move_where_draws_are_new(world):
    async def body():
        async with asyncio.timeout(60):
            set_attributes({"stage": "paying"})
        return [await do("kept", str(new_uuid())), await do("chosen")]

    async with world.runtime(body) as rt:
        first = await (run := await rt.start("w")).result(timeout=30)
        await run.rewind((await run.steps())[-1].id)
        assert await run.result(timeout=30) == first


async def test_a_reopened_step_is_pending_until_a_worker_starts_it(world):
    async def body():
        await do("one")
        await do("two")

    world.broken.add("two")
    async with world.runtime(body) as rt:
        await failure(run := await rt.start("w"))
    async with world.runtime() as rt:
        await (run := rt.get(run.id)).retry()
        assert [each.status for each in await run.steps()] == ["completed", "pending"]
        await run.rewind("step-1")


async def test_an_earlier_call_that_failed_after_the_chosen_one_has_fresh_attempts(world):
    @step
    async def flaky() -> None:
        world.calls.append("flaky")
        raise ConnectionError

    async def body():
        await asyncio.gather(flaky(), do("chosen"))

    async with virtual(world, body) as rt:
        run = await rt.start("w")
        await rt.advance(1e6)
        before = world.calls.count("flaky")
        await run.rewind("step-2")
        await rt.advance(1e6)
        assert world.calls.count("flaky") == 2 * before > 2


async def test_a_run_that_failed_with_its_child_still_running_is_not_rewound(world):
    @workflow
    async def inner() -> None:
        await receive("go")

    def beginning_with(name):
        async def body():
            await do(name)
            await inner.options(id="inner")()

        return body

    async with world.runtime(beginning_with("old"), inner) as rt:
        await waits_on(run := await rt.start("w"), "child inner")
    async with world.runtime(beginning_with("new"), inner) as rt:
        await (run := rt.get(run.id)).signal("load")
        assert "cannot be replayed" in await failure(run)
        for call in (run.rewind, run.fork):
            with pytest.raises(WrongState, match=r"while child-2 \(inner\) is running"):
                await call("step-1")
        await rt.get("inner").signal("go")
        await rt.get("inner").result(timeout=30)
        await run.rewind("step-1")
        await run.result(timeout=30)


async def test_a_fork_into_a_version_that_nobody_has_is_refused(world):
    async def body():
        await do("one")

    async with world.runtime(body) as rt:
        await (run := await rt.start("w")).result(timeout=30)
        with pytest.raises(NotFound, match="version 7 of 'w'"):
            await run.fork("step-1", id="copy", version=7)
        with pytest.raises(NotFound):
            await rt.get("copy").info()


async def test_a_later_lap_with_a_log_of_many_pages_is_rewound_and_forked(world, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_BYTES", 300)

    @workflow(name="w")
    async def laps(left: int) -> list:
        drawn = [await do("draw", str(new_uuid())) for _ in range(4)]
        paid = await debit("debit", left)
        if left:
            laps.continue_as_new(left - 1)
        return [*drawn, paid]

    async with world.runtime(laps) as rt:
        results = [await (run := await rt.start(laps, 1)).result(timeout=30)]
        for verb, place in (("rewind", 3), ("fork", 2), ("rewind", 3), ("fork", 0)):
            outcome = await getattr(run, verb)((await run.steps())[place].id, keep=[debit])
            run = outcome if verb == "fork" else run
            results.append(await run.result(timeout=30))
            same = [old == new for old, new in zip(*results[-2:], strict=True)]
            assert same == [True] * place + [False] * (4 - place) + [True]
            assert [each.result for each in await run.steps()] == results[-1]
    assert world.calls.count("debit") == 2 and len(set(world.keys)) == len(world.keys)


@pytest.mark.parametrize("sealed", [False, True])
async def test_a_run_that_the_first_release_began_is_forked_and_rewound(tmp_path, sealed):
    store, codec = tmp_path / "store.db", Encrypted([program.KEY]) if sealed else None
    with contextlib.closing(sqlite3.connect(store)) as db:
        db.executescript((STORED / f"1{'.sealed' * sealed}.sqlite.sql").read_text(encoding="utf-8"))
    resources = [program.Era(past=False)]
    async with Runtime(
        program.DEFINITIONS, store=store, codec=codec, resources=resources, shutdown_grace=0
    ) as rt:
        await rt.get("failed").retry()
        for run in (rt.get("failed"), rt.get("completed")):
            assert await run.result(timeout=30) == program.ORDER
            for place in (-1, 0):
                fork = await run.fork((chosen := (await run.steps())[place]).id)
                assert (await run.rewind(chosen.id))[0] == chosen
                assert await fork.result(timeout=30) == await run.result(timeout=30) == program.ORDER
        assert (await fork.data()).data == {"progress": 1}


async def test_a_timeout_that_a_mended_body_adds_begins_at_the_retry(world):
    async def body():
        if world.broken:
            return await do("slow")
        async with asyncio.timeout(60):
            await do("slow")
            await receive("done")

    world.broken.add("slow")
    async with virtual(world, body) as rt:
        await failure(run := await rt.start("w"))
        await rt.advance(1000)
        world.broken.clear()
        await run.retry()
        await rt.advance(59)
        await run.signal("done")
        await run.result(timeout=30)


async def test_a_kept_call_that_was_given_up_as_it_was_made_is_answered_after_a_retry(world):
    async def body():
        await do("route")
        return await asyncio.gather(do("other"), debit("debit", 250))

    async with world.runtime(body) as rt:
        await (run := await rt.start("w")).result(timeout=30)
    async with world.runtime() as rt:
        await (run := rt.get(run.id)).rewind("step-2", keep=[debit])
        await run.fail("before any worker came")
    async with world.runtime(body) as rt:
        await failure(run := rt.get(run.id))
        await run.retry()
        assert await run.result(timeout=30) == [None, 250]
        await run.rewind((await run.steps(name="do"))[-1].id, keep=[debit])
        assert await run.result(timeout=30) == [None, 250]
    assert world.calls.count("debit") == 1


async def test_a_rewind_that_would_leave_two_hooks_with_one_token_is_refused(world):
    async def hold(name):
        async with Hook(token="shared"):
            await receive(name)

    async def body():
        first = asyncio.create_task(hold("first"))
        await receive("go")
        await asyncio.gather(hold("second"), do("chosen"), first)

    async with world.runtime(body) as rt:
        await waits_on(run := await rt.start("w"), "hook shared")
        await run.pause()  # so that one turn has the second claim, the step and the first hook's disposal
        for name in ("go", "first", "second"):
            await run.signal(name)
        await run.resume()
        await run.result(timeout=30)
        with pytest.raises(WrongState, match="two of its hooks would hold one token"):
            await run.rewind((await run.steps())[0].id)


async def test_a_failed_step_under_a_timeout_is_removed_by_leaving_the_timeout_around_another_await(world):
    async def body():
        async with asyncio.timeout(60):
            await debit("charge")
        return await do("two", 2)

    async def without_the_timeout():
        return await do("two", 2)

    async def without_the_step():
        async with asyncio.timeout(60):
            await asyncio.sleep(0.001)
        return await do("two", 2)

    world.broken.add("charge")
    async with world.runtime(body) as rt:
        await failure(run := await rt.start("w"))
    async with world.runtime(without_the_timeout) as rt:
        await rt.get(run.id).retry()
        assert "the log holds a timeout" in await failure(rt.get(run.id))
    async with world.runtime(without_the_step) as rt:
        await rt.get(run.id).retry()
        assert await rt.get(run.id).result(timeout=5) == 2
    assert world.calls == ["charge", "two"]
