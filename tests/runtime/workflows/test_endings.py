"""How a run ends: failure and its handlers, cancellation, `Discard`, and the run's timeout."""

import asyncio
import contextlib

import pytest

from perdure import (
    Cancelled,
    Discard,
    Discarded,
    Invalid,
    Permanent,
    Retry,
    RunError,
    RunTimeout,
    WaitTimeout,
    heartbeat,
    receive,
    resource,
    step,
    workflow,
)
from tests.stage import (
    HOUR,
    ONCE,
    Stage,
    do,
    failure_of,
    fragile,
    hold,
    logged,
    skip_time,
    types_of,
    waits_on,
)
from tests.waiting import reaches


@step
async def on_failure(error: RunError) -> None:
    resource(Stage).done.append(("failure", type(error.__cause__).__name__, error.step))


@step
def on_timeout(error: RunError) -> None:
    resource(Stage).done.append(("timeout", type(error.__cause__).__name__, error.step))


@step
async def discard() -> None:
    resource(Stage).done.append("discard")
    raise Discard("out of stock")


@step(retry=ONCE)
async def endless() -> None:
    heartbeat()
    await asyncio.Event().wait()


async def test_a_failed_run_raises_run_error_with_its_context_and_the_original(store_url):
    @workflow(on_failure=on_failure, on_timeout=on_timeout)
    async def ship() -> None:
        await fragile("van")

    stage = Stage(store_url)
    stage.broken.add("van")
    async with stage.running(ship.options(id="r1")) as run:
        live = await failure_of(run)
    async with stage.resumed() as run:
        stored, info = await failure_of(run), await run.info()
    for error in (live, stored):
        assert (error.run_id, error.workflow, error.step, error.attempt) == ("r1", "ship", "fragile", 1)
        assert (type(error.__cause__), str(error)) == (Permanent, "van is broken")
        assert (
            error.describe()
            == "run 'r1' of 'ship' failed in step 'fragile', attempt 1: Permanent: van is broken"
        )
    assert (info.status, info.error) == ("failed", "Permanent: van is broken")
    assert stage.done == ["van", ("failure", "Permanent", "fragile")]


async def test_a_mistake_in_a_body_fails_the_run_at_once_and_shows_where(store_url, caplog):
    @workflow
    async def typo() -> None:
        {}["sku"]

    async with Stage(store_url).running(typo) as run:
        error = await failure_of(run)
        assert '{}["sku"]' in (await run.events())[-1].data["error"]["traceback"]
    assert (type(error.__cause__), error.step) == (KeyError, None)
    assert "KeyError" in caplog.text


TIMEOUTS = {
    "StepTimeout": lambda: endless.options(timeout=0.01)(),
    "HeartbeatTimeout": lambda: endless.options(heartbeat=0.01)(),
    "WaitTimeout": lambda: receive("never", timeout=0.01),
    "RunTimeout": lambda: receive("never"),
}


@pytest.mark.parametrize("handler", [on_timeout, None], ids=["timeout", "failure"])
@pytest.mark.parametrize("kind", TIMEOUTS)
async def test_on_timeout_takes_the_place_of_on_failure_for_every_timeout(kind, handler):
    @workflow(on_failure=on_failure, on_timeout=handler, timeout=0.01 if kind == "RunTimeout" else None)
    async def late() -> None:
        await TIMEOUTS[kind]()

    stage = Stage()
    error = await stage.failure(late)
    assert type(error.__cause__).__name__ == kind
    assert not isinstance(error, TimeoutError)
    assert [each[:2] for each in stage.done] == [("timeout" if handler else "failure", kind)]


async def test_a_failure_handler_survives_a_restart_and_its_own_failure_hides_nothing(store_url, caplog):
    @step(retry=Retry(attempts=2, delay=0))
    async def alert(error: RunError) -> None:
        await hold(f"alert {error}")
        raise OSError("no pager")

    @workflow(on_failure=alert)
    async def fails() -> None:
        raise ValueError("bad")

    stage = Stage(store_url)
    async with stage.running(fails) as run:
        await stage.sees("alert bad")
        assert (await run.info()).status == "busy"
    stage.open("alert bad")
    async with stage.resumed(fails) as run:
        assert repr((await failure_of(run)).__cause__) == "ValueError('bad')"
    assert stage.done.count("alert bad") == 3
    assert "failure handler" in caplog.text


@workflow(on_failure=on_failure)
async def guarded(how: str) -> None:
    try:
        if how == "discard":
            await asyncio.gather(hold("sibling"), discard())
        await hold("work")
    except Exception:
        await do("except")
    finally:
        await hold("clean-up")


async def test_cancel_interrupts_the_running_step_and_the_clean_up_runs_once(store_url):
    stage = Stage(store_url)
    async with stage.running(guarded, "plain") as run:
        await stage.sees("work")
        await run.cancel("changed my mind")
        await stage.sees("work interrupted", "clean-up")
        await run.cancel("again")
        stage.open("clean-up")
        with pytest.raises(Cancelled, match="changed my mind") as caught:
            await run.result()
        await run.cancel(force=True)
        assert (await types_of(run)).count("run_cancelled") == 1
    assert type(caught.value) is Cancelled
    assert sorted(stage.done) == ["clean-up", "work", "work interrupted"]


async def test_a_cancel_sent_while_no_worker_is_up_ends_the_interrupted_step(store_url):
    stage = Stage(store_url)
    stage.open("clean-up")
    async with stage.running(guarded, "plain"):
        await stage.sees("work")
    async with stage.resumed() as run:
        await run.cancel()
    async with stage.resumed(guarded) as run:
        await reaches(run, "cancelled")
    assert stage.done == ["work", "work interrupted", "clean-up"]


async def test_a_clean_up_goes_on_after_a_restart(store_url):
    stage = Stage(store_url)
    async with stage.running(guarded, "plain") as run:
        await stage.sees("work")
        await run.cancel()
        await stage.sees("clean-up")
    stage.open("clean-up")
    async with stage.resumed(guarded) as run:
        await reaches(run, "cancelled")
    assert (stage.done.count("work"), stage.done.count("clean-up")) == (1, 2)


@pytest.mark.parametrize("from_a_client", [False, True])
async def test_a_forced_cancel_ends_the_run_with_no_clean_up(store_url, from_a_client):
    stage = Stage(store_url)
    async with stage.running(guarded, "plain") as run, stage.runtime() as client:
        await stage.sees("work")
        await (client.get(run.id) if from_a_client else run).cancel("now", force=True)
        assert (await run.info()).status == "cancelled"
        with pytest.raises(Cancelled, match="now"):
            await run.result()
        await stage.sees("work interrupted")
    assert stage.done == ["work", "work interrupted"]


async def test_a_cancel_at_any_point_of_a_loop_gives_one_ending_and_one_clean_up(store_url):
    @workflow
    async def loop(name: str) -> None:
        try:
            for _ in range(4):
                await do(f"{name} work")
            await receive("never")
        finally:
            await do(f"{name} clean-up")

    async def cancel_after(turns):
        run = await rt.start(loop, str(turns))
        for _ in range(turns):
            await (run.info() if turns % 2 and turns < 12 else asyncio.sleep(0))
        await asyncio.gather(run.cancel(), run.cancel())
        with pytest.raises(Cancelled):
            await run.result()
        types = await types_of(run)
        assert types.count("run_cancelled") == types.count("stop_requested") == 1
        assert stage.done.count(f"{turns} clean-up") == ("run_started" in types)

    stage = Stage(store_url)
    async with stage.runtime(loop) as rt:
        await asyncio.gather(*map(cancel_after, range(30)))


async def test_a_run_cancelled_before_it_began_never_runs(store_url):
    stage = Stage(store_url)
    async with stage.running(guarded.options(delay=HOUR), "plain") as run:
        await run.cancel()
        await reaches(run, "cancelled")
    assert stage.done == []


async def test_a_body_may_answer_a_cancel_with_a_result_or_be_cancelled_again():
    @workflow
    async def stubborn(wait: bool) -> str:
        with contextlib.suppress(asyncio.CancelledError):
            await receive("first")
        return await receive("second", str) if wait else "partial"

    stage = Stage()
    async with stage.running(stubborn, False) as run:
        await waits_on(run, "signal first")
        await run.cancel()
        assert await run.result() == "partial"
    async with stage.running(stubborn, True) as run:
        await waits_on(run, "signal first")
        await run.cancel()
        await waits_on(run, "signal second")
        await run.cancel(force=True)
        assert (await run.info()).status == "cancelled"


async def test_a_shielded_step_finishes_though_the_run_is_cancelled():
    @workflow
    async def careful() -> None:
        task = asyncio.create_task(hold("commit"))
        try:
            await asyncio.shield(task)
        finally:
            await task

    stage = Stage()
    async with stage.running(careful) as run:
        await stage.sees("commit")
        await run.cancel()
        stage.open("commit")
        await reaches(run, "cancelled")
        assert "step_completed" in await types_of(run)
    assert stage.done == ["commit"]


async def test_discard_ends_the_body_as_a_cancel_does_with_no_retry_and_no_handler(store_url):
    stage = Stage(store_url)
    stage.open("clean-up")
    async with stage.running(guarded, "discard") as run:
        with pytest.raises(Discarded, match="out of stock"):
            await run.result()
        assert (await run.info()).status == "discarded"
    assert sorted(stage.done) == ["clean-up", "discard", "sibling", "sibling interrupted"]


async def test_a_body_may_raise_discard_itself():
    @workflow(on_failure=on_failure)
    async def spam() -> None:
        raise Discard("spam")

    stage = Stage()
    with pytest.raises(Discarded, match="spam"):
        await stage.result(spam)
    assert stage.done == []


async def test_the_timeout_of_a_run_counts_while_no_worker_is_up_and_lets_it_clean_up(monkeypatch):
    stage = Stage()
    stage.open("clean-up")
    async with stage.running(guarded.options(timeout=HOUR), "plain"):
        await stage.sees("work")
    skip_time(monkeypatch, 2 * HOUR)
    async with stage.resumed(guarded) as run:
        assert type((await failure_of(run)).__cause__) is RunTimeout
    assert stage.done == ["work", "work interrupted", "clean-up", ("failure", "RunTimeout", None)]


async def test_the_timeout_of_a_start_overrides_the_definition_and_counts_from_the_beginning():
    @workflow(timeout=0.001)
    async def waits() -> None:
        await receive("never")

    async with Stage().running(waits.options(timeout=HOUR, delay=2 * HOUR)) as run:
        await run.wake()
        info = await waits_on(run, "signal never")
        assert abs((info.wake_at - info.created_at).total_seconds() - HOUR) < 60


async def test_the_timeout_of_a_run_interrupts_a_clean_up_that_hangs(monkeypatch):
    stage = Stage()
    async with stage.running(guarded.options(timeout=HOUR), "plain") as run:
        await stage.sees("work")
        await run.cancel()
        await logged(run, "step_started", 2)
    skip_time(monkeypatch, 2 * HOUR)
    async with stage.resumed(guarded) as run:
        assert type((await failure_of(run)).__cause__) is RunTimeout


async def test_a_wait_timeout_that_is_caught_calls_no_handler():
    @workflow(on_failure=on_failure, on_timeout=on_timeout)
    async def copes() -> str:
        with contextlib.suppress(WaitTimeout):
            await receive("never", timeout=0)
        return "fine"

    stage = Stage()
    assert (await stage.result(copes), stage.done) == ("fine", [])


@pytest.mark.parametrize("error", [asyncio.CancelledError, GeneratorExit, BaseException])
async def test_what_is_no_exception_fails_its_own_run_and_nothing_else(error):
    @workflow
    async def odd() -> None:
        await do("first")
        raise error

    assert error.__name__ in (await Stage().failure(odd)).describe()


async def test_a_result_that_does_not_fit_its_annotation_fails_the_run():
    @workflow
    async def wrong() -> int:
        return "one"

    error = await Stage().failure(wrong)
    assert type(error.__cause__) is Invalid
    assert "the result of workflow 'wrong'" in str(error)
