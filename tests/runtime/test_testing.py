"""`VirtualRuntime` and `run_inline`."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime, timedelta

import anyio.from_thread
import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from perdure import (
    After,
    Hook,
    Invalid,
    Machine,
    NotStarted,
    On,
    Rate,
    Retry,
    RunError,
    State,
    StepTimeout,
    Subflow,
    WaitTimeout,
    current,
    now,
    receive,
    step,
    workflow,
)
from perdure.testing import VirtualRuntime, run_inline

START = datetime(2030, 1, 1, tzinfo=UTC)
DAY = 86400


@step
def slow_double(number: int) -> int:
    time.sleep(0.01)
    return number * 2


@workflow
async def doubling(days: int) -> int:
    number = 1
    for _ in range(days):
        number = await slow_double(number)
        await asyncio.sleep(DAY)
    return number


@workflow
async def naps(count: int, seconds: float) -> datetime:
    for _ in range(count):
        await asyncio.sleep(seconds)
    return now()


@workflow
async def approval() -> str:
    try:
        return await receive("verdict", str, timeout=3 * DAY)
    except WaitTimeout:
        return "expired"


@step(retry=Retry(attempts=3, delay=100, jitter=0))
async def third_time_lucky() -> int:
    if current().attempt < 3:
        raise ConnectionError("not yet")
    return current().attempt


@workflow
async def retrying() -> int:
    return await third_time_lucky()


@step(retry=Retry(attempts=1))
async def hang() -> None:
    await asyncio.Event().wait()


@workflow
async def hanging(timeout: float) -> None:
    await hang.options(timeout=timeout)()


async def status(run):
    return (await run.info()).status


async def test_time_moves_only_by_advance():
    async with VirtualRuntime([naps], now=START) as rt:
        run = await rt.start(naps, 1, 0.01)
        await asyncio.sleep(0.05)
        await rt.settle()
        assert (rt.now, await status(run)) == (START, "waiting")
        await rt.advance(timedelta(hours=1))
        assert await run.result() == START + timedelta(seconds=0.01)
        assert rt.now == START + timedelta(hours=1)


async def test_one_advance_passes_every_timer_and_waits_for_the_steps_between():
    async with VirtualRuntime([doubling]) as rt:
        run = await rt.start(doubling, 5)
        await rt.advance(5 * DAY - 0.001)
        assert await status(run) == "waiting"
        await rt.advance(0.001)
        assert await run.result(timeout=0) == 32


@pytest.mark.parametrize("max_resident", [0, 10])
async def test_a_delayed_start_and_short_sleeps_end_exactly_on_time(max_resident):
    async with VirtualRuntime([naps], now=START, max_resident=max_resident) as rt:
        run = await rt.start(naps.options(delay=60), 10, 0.1)
        await rt.advance(61)
        assert abs(await run.result(timeout=0) - START - timedelta(seconds=61)) < timedelta(milliseconds=0.1)


async def test_retry_delays_are_virtual():
    async with VirtualRuntime([retrying]) as rt:
        run = await rt.start(retrying)
        await rt.advance(299)
        assert not (await status(run)).finished
        await rt.advance(1)
        assert await run.result(timeout=0) == 3


async def test_time_passes_under_a_stuck_step_and_reaches_its_timeout():
    async with VirtualRuntime([hanging]) as rt:
        run = await rt.start(hanging, 30)
        await rt.advance(29, patience=0)
        assert await status(run) == "busy"
        await rt.advance(1, patience=0)
        with pytest.raises(RunError) as failure:
            await run.result(timeout=0)
        assert isinstance(failure.value.__cause__, StepTimeout)


async def test_a_schedule_ticks_once_for_each_period():
    async with VirtualRuntime([naps], now=START) as rt:
        await rt.schedule("hourly", naps, cron="0 * * * *", args=(0, 0))
        await rt.advance(5 * 3600)
        ends = [await rt.get(info.id, of=naps).result(timeout=0) async for info in rt.runs()]
        assert sorted(ends) == [START + timedelta(hours=hour) for hour in range(1, 6)]


async def test_a_stand_in_runs_in_place_of_its_step():
    async with VirtualRuntime([doubling], steps={slow_double: lambda number: number + 10}) as rt:
        run = await rt.start(doubling, 2)
        await rt.advance(2 * DAY)
        assert await run.result(timeout=0) == 21


async def test_settle_waits_for_observers():
    seen, rt = [], VirtualRuntime([naps])
    rt.on_finished(lambda info: (time.sleep(0.02), seen.append(info.id)))
    async with rt:
        run = await rt.start(naps, 0, 0)
        await rt.settle()
        assert seen == [run.id]


async def test_entering_again_is_a_restart_that_keeps_runs_and_time():
    rt = VirtualRuntime([approval], now=START)
    async with rt:
        run = await rt.start(approval)
        await rt.advance(2 * DAY)
    with pytest.raises(NotStarted):
        await rt.advance(1)
    async with rt:
        await rt.advance(DAY)
        assert await run.result(timeout=0) == "expired"
        assert rt.now == START + timedelta(days=3)


async def test_the_node_stays_alive_across_years():
    async with VirtualRuntime([naps]) as rt:
        run = await rt.start(naps, 1, 4000 * DAY)
        await rt.advance(3000 * DAY)
        (reason,) = (await run.info()).waiting_on
        assert reason.startswith("sleep until")


async def test_it_fits_behind_a_web_app():
    rt = VirtualRuntime([approval])

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with rt:
            yield

    async def ask(request):
        return JSONResponse((await rt.start(approval)).id)

    async def show(request):
        return JSONResponse(await status(rt.get(request.path_params["id"])))

    app = Starlette(routes=[Route("/", ask, methods=["POST"]), Route("/{id}", show)], lifespan=lifespan)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
    async with lifespan(app), client:
        id = (await client.post("/")).json()
        await rt.advance(DAY)
        assert (await client.get(f"/{id}")).json() == "waiting"
        await rt.advance(2 * DAY)
        assert (await client.get(f"/{id}")).json() == "completed"


async def test_a_rate_is_virtual():
    @workflow(rate=Rate(2, 60))
    async def rationed() -> datetime:
        return now()

    async with VirtualRuntime([rationed], now=START) as rt:
        runs = [await rt.start(rationed) for _ in range(5)]
        await rt.advance(1)
        assert (await rt.counts())["completed"] == 2
        await rt.advance(120)
        assert await runs[-1].result(timeout=0) > START + timedelta(seconds=60)


def test_it_fits_on_the_loop_of_another_thread():
    rt = VirtualRuntime([approval])
    with anyio.from_thread.start_blocking_portal() as portal, portal.wrap_async_context_manager(rt):
        run = portal.call(rt.start, approval)
        portal.call(rt.advance, 3 * DAY)
        assert portal.call(run.result) == "expired"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"store": "a.db"}, "store="), ({"steps": [hang]}, "steps must map"), ({"now": 5}, "now must be")],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(Invalid, match=cause):
        VirtualRuntime([naps], **options)


async def test_time_does_not_go_back():
    async with VirtualRuntime([naps]) as rt:
        with pytest.raises(Invalid, match="duration"):
            await rt.advance(-1)


async def test_inline_skips_sleeps_and_retry_delays():
    assert await run_inline(doubling, days=3) == 8
    assert await run_inline(retrying) == 3


async def test_inline_finds_children_by_itself():
    @workflow
    async def parent() -> int:
        return await doubling(2) + await retrying()

    assert await run_inline(parent) == 7


async def test_inline_times_out_a_receive_with_or_without_a_timeout():
    @workflow
    async def forever() -> None:
        await receive("verdict")

    assert await run_inline(approval) == "expired"
    assert await run_inline(approval.options(signal=("verdict", "yes"))) == "yes"
    with pytest.raises(RunError, match="signal 'verdict'") as failure:
        await run_inline(forever)
    assert isinstance(failure.value.__cause__, WaitTimeout)


async def test_inline_gives_a_step_its_real_time_and_no_more():
    @workflow
    async def hurried() -> int:
        return await slow_double.options(timeout=60)(4)

    assert await run_inline(hurried) == 8
    with pytest.raises(RunError, match="timeout"):
        await run_inline(hanging, 0.02)


async def test_inline_runs_a_machine_and_its_subflow():
    subflow = Subflow(doubling, input=3, output=lambda number: {"number": number})
    machine = Machine("timed", [State("a", After(10 * DAY, to="b"), subflow=subflow), State("b", final=True)])
    assert await run_inline(machine, {"x": 1}) == {"x": 1, "number": 8}


async def test_inline_says_what_a_run_that_cannot_end_waits_for():
    @workflow
    async def hooked() -> None:
        async with Hook(str, token="door") as hook:
            await hook.receive()

    with pytest.raises(WaitTimeout, match="hook door"):
        await run_inline(hooked)
    with pytest.raises(WaitTimeout, match="transition go"):
        await run_inline(Machine("manual", [State("a", On("go"))]))
