"""`run.retry()` keeps what finished and runs the rest again."""

import asyncio

import pytest

from perdure import (
    Duplicate,
    Hook,
    Permanent,
    Retry,
    RunError,
    RunTimeout,
    WaitTimeout,
    WrongState,
    current,
    patched,
    receive,
    resource,
    step,
    workflow,
)
from tests.stage import HOUR, Stage, do, failure_of, fragile, hold, logged, skip_time, waits_on
from tests.waiting import reaches


@step
async def alert(error: RunError) -> None:
    await do("alert")


@workflow(on_failure=alert)
async def three() -> list[str]:
    return [await do("a"), await fragile("b"), await fragile("c")]


def broken(url, *names):
    stage = Stage(url)
    stage.broken.update(names)
    return stage


async def test_a_retry_keeps_finished_steps_however_often_it_takes(store_url):
    stage = broken(store_url, "b", "c")
    async with stage.running(three) as run:
        for mended in ("nothing", "b", "c"):
            await failure_of(run)
            stage.broken.discard(mended)
            await run.retry()
        assert await run.result() == ["a", "b", "c"]
        assert not any(event.duplicate for event in await run.events())
        assert (await run.info()).error is None
    assert stage.done == ["a", "b", "alert", "b", "alert", "b", "c", "alert", "c"]


async def test_a_client_without_the_definition_can_retry(store_url):
    stage = broken(store_url, "b")
    await stage.failure(three)
    stage.broken.clear()
    async with stage.resumed() as run:
        outcomes = await asyncio.gather(run.retry(), run.retry(), return_exceptions=True)
    assert {type(each) for each in outcomes} == {type(None), WrongState}
    async with stage.resumed(three) as run:
        assert await run.result() == ["a", "b", "c"]


async def test_the_failed_step_gets_fresh_attempts_and_keeps_its_idempotency_key():
    @step(retry=Retry(attempts=2, delay=0))
    async def always() -> None:
        resource(Stage).done.append((current().attempt, current().idempotency_key))
        raise OSError

    @workflow
    async def fails() -> None:
        await always()

    stage = Stage()
    async with stage.running(fails) as run:
        await failure_of(run)
        await run.retry()
        await failure_of(run)
    attempts, keys = zip(*stage.done, strict=True)
    assert (attempts, len(set(keys))) == ((1, 2, 1, 2), 1)


async def test_a_retry_keeps_a_patch_that_was_recorded_in_the_turn_of_the_failure():
    stage = broken("memory://", "body")

    @workflow
    async def upgraded() -> str:
        work = asyncio.create_task(do("new" if patched("change") else "old"))
        await receive("go")
        if "body" in stage.broken:
            raise KeyError("a mistake")
        return await work

    async with stage.running(upgraded.options(signal=("go", None))) as run:
        await failure_of(run)
        stage.broken.clear()
        await run.retry()
        assert await run.result() == "new"


async def test_only_a_failed_run_can_be_retried():
    @workflow
    async def waits() -> None:
        await receive("go")

    stage = Stage()
    async with stage.running(waits, beside=[three]) as waiting:
        done, cancelled = await stage.rt.start(three), await stage.rt.start(waits)
        await cancelled.cancel(force=True)
        for run, status in ((waiting, "waiting"), (done, "completed"), (cancelled, "cancelled")):
            await reaches(run, status)
            with pytest.raises(WrongState, match=status):
                await run.retry()


async def test_a_run_that_compensated_is_retried_only_by_force(store_url):
    @workflow
    async def saga() -> str:
        await do("charge")
        try:
            await fragile("ship")
        except Permanent:
            await do.options(name="refund")("refund")
            raise
        return await do("thank")

    stage = broken(store_url, "ship")
    async with stage.running(saga) as run:
        await failure_of(run)
        stage.broken.clear()
        with pytest.raises(WrongState, match=r"'refund'.*force=True"):
            await run.retry()
        await run.retry(force=True)
        assert await run.result() == "thank"
    assert stage.done == ["charge", "ship", "refund", "ship", "thank"]


async def test_a_failure_that_the_body_handled_long_ago_stays_handled():
    @workflow
    async def copes() -> str:
        try:
            await fragile("optional")
        except Permanent:
            await do("fallback")
        return await fragile("needed")

    stage = broken("memory://", "optional", "needed")
    async with stage.running(copes) as run:
        await failure_of(run)
        stage.broken.clear()
        await run.retry()
        assert await run.result() == "needed"
    assert stage.done == ["optional", "fallback", "needed", "needed"]


async def test_siblings_results_signals_and_sleeps_are_kept_through_a_retry_and_a_restart(store_url):
    @workflow
    async def fan() -> list[str | None]:
        async def late_failure():
            await hold("gate")
            return await fragile("weak")

        return await asyncio.gather(
            do("quick"), hold("slow"), late_failure(), receive("one"), receive("two"), asyncio.sleep(HOUR)
        )

    stage = broken(store_url, "weak")
    async with stage.running(fan) as run:
        await run.signal("one", "1")
        await logged(run, "step_completed")
        stage.open("gate")
        await failure_of(run)
        stage.broken.clear()
        await run.retry()
        await logged(run, "step_completed", 3)
    stage.open("slow")
    async with stage.resumed(fan) as run:
        await run.signal("two", "2")
        await run.wake()
        assert await run.result() == ["quick", "slow", "weak", "1", "2", None]
    assert [stage.done.count(name) for name in ("quick", "gate", "weak")] == [1, 1, 2]


async def test_each_failure_of_a_gather_that_collects_them_runs_again():
    @workflow
    async def collect() -> list[str]:
        results = await asyncio.gather(fragile("a"), do("b"), fragile("c"), return_exceptions=True)
        if errors := [each for each in results if isinstance(each, Exception)]:
            raise ExceptionGroup("some failed", errors)
        return results

    stage = broken("memory://", "a", "c")
    async with stage.running(collect) as run:
        await failure_of(run)
        stage.broken.clear()
        await run.retry()
        assert await run.result() == ["a", "b", "c"]
    assert sorted(stage.done) == ["a", "a", "b", "c", "c"]


async def test_a_mistake_in_the_body_is_mended_by_new_code_and_a_retry(store_url):
    def version(field):
        @workflow
        async def lookup() -> str:
            await do("before")
            return await do({"sku": "after"}[field])

        return lookup

    stage = Stage(store_url)
    await stage.failure(version("typo"))
    async with stage.resumed(version("sku")) as run:
        await run.retry()
        assert await run.result() == "after"
    assert stage.done == ["before", "after"]


@workflow
async def hooked(name: str) -> int:
    async with Hook(int, token="t") as hook:
        await fragile(name)
        return await hook.receive()


@pytest.mark.parametrize(("key", "held"), [("k", "the key 'k'"), (None, "token")])
async def test_a_retry_takes_its_key_and_tokens_again_or_raises_duplicate(store_url, key, held):
    stage = broken(store_url, "first")
    async with stage.running(hooked.options(key=key), "first") as run:
        await failure_of(run)
        stage.broken.clear()
        rival = await stage.rt.start(hooked.options(key=key, delay=HOUR if key else None), "second")
        await waits_on(rival, "its start" if key else "hook t")
        with pytest.raises(Duplicate, match=held):
            await run.retry()
        assert (await run.info()).status == "failed"
        await rival.cancel(force=True)
        await run.retry()
        if key:
            assert (await stage.rt.start(hooked.options(key=key), "third")).id == run.id
        await stage.rt.deliver("t", 7)
        assert await run.result() == 7


async def test_a_retry_reopens_the_child_that_failed_and_those_that_it_cancelled(store_url):
    @workflow
    async def part(name: str) -> str:
        await hold(name)
        return await fragile(f"{name} check")

    @workflow
    async def whole() -> list[str]:
        return await asyncio.gather(*(part.options(id=name)(name) for name in "abc"))

    stage = broken(store_url, "b check")
    stage.open("a")
    async with stage.running(whole, beside=[part]) as run:
        await stage.sees("a", "b", "c")
        await reaches(stage.rt.get("a"), "completed")
        stage.open("b")
        await failure_of(run)
        await reaches(stage.rt.get("c"), "cancelled")
        stage.broken.clear()
        stage.open("c")
        await run.retry()
        assert await run.result() == ["a check", "b check", "c check"]
    assert [stage.done.count(name) for name in "abc"] == [1, 1, 2]


async def test_a_run_that_timed_out_gets_its_whole_timeout_again(monkeypatch):
    @workflow(timeout=HOUR)
    async def slow() -> str:
        await do("first")
        return await receive("go", str)

    stage = Stage()
    async with stage.running(slow) as run:
        await waits_on(run, "signal go")
    skip_time(monkeypatch, 2 * HOUR)
    async with stage.resumed(slow) as run:
        assert type((await failure_of(run)).__cause__) is RunTimeout
        await run.retry()
        info = await waits_on(run, "signal go")
        assert abs((info.wake_at - info.updated_at).total_seconds() - HOUR) < 60
        await run.signal("go", "at last")
        assert await run.result() == "at last"
    assert stage.done == ["first"]


async def test_a_run_that_failed_waiting_waits_again(monkeypatch):
    @workflow
    async def waits() -> str:
        await do("first")
        return await receive("go", str, timeout=HOUR)

    stage = Stage()
    async with stage.running(waits) as run:
        await waits_on(run, "signal go")
    skip_time(monkeypatch, 2 * HOUR)
    async with stage.resumed(waits) as run:
        assert type((await failure_of(run)).__cause__) is WaitTimeout
        await run.retry()
        await run.signal("go", "at last")
        assert await run.result() == "at last"
    assert stage.done == ["first"]


@pytest.mark.parametrize("tool", ["timeout", "wait_for"])
async def test_a_step_that_asyncio_timed_out_gets_the_whole_time_again(monkeypatch, tool):
    @workflow
    async def bounded() -> str:
        try:
            if tool == "wait_for":
                return await asyncio.wait_for(hold("slow"), HOUR)
            async with asyncio.timeout(HOUR):
                return await hold("slow")
        finally:
            await do("tidy")

    stage = Stage()
    async with stage.running(bounded):
        await stage.sees("slow")
    for _ in range(2):
        skip_time(monkeypatch, 2 * HOUR)
        async with stage.resumed(bounded) as run:
            assert type((await failure_of(run)).__cause__) is TimeoutError
            with pytest.raises(WrongState, match="after its failure"):
                await run.retry()
            await run.retry(force=True)
            await waits_on(run, "timeout at")
    stage.open("slow")
    async with stage.resumed(bounded) as run:
        assert await run.result() == "slow"


async def test_a_timeout_around_the_failed_step_has_not_run_out_by_a_late_retry(monkeypatch):
    @workflow
    async def bounded() -> str:
        async with asyncio.timeout(HOUR):
            return await fragile("weak")

    stage = broken("memory://", "weak")
    await stage.failure(bounded)
    skip_time(monkeypatch, 2 * HOUR)
    stage.broken.clear()
    async with stage.resumed(bounded) as run:
        await run.retry()
        assert await run.result() == "weak"


async def test_a_retry_is_refused_while_a_child_that_the_failure_cancelled_is_cleaning_up():
    @workflow
    async def sibling() -> str:
        try:
            return await hold("work")
        except asyncio.CancelledError:
            await hold("clean-up")
            raise

    @workflow
    async def both() -> str:
        work = asyncio.create_task(sibling.options(id="sibling")())
        await hold("first")
        await fragile("second")
        return await work

    stage = broken("memory://", "second")
    async with stage.running(both, beside=[sibling]) as run:
        await stage.sees("work")
        stage.open("first")
        await failure_of(run)
        stage.broken.clear()
        await stage.sees("clean-up")
        with pytest.raises(WrongState, match="child 'sibling'"):
            await run.retry()
        stage.open("clean-up", "work")
        await reaches(stage.rt.get("sibling"), "cancelled")
        await run.retry(force=True)
        assert await run.result() == "work"
