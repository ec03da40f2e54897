"""Changing code under unfinished runs: versions side by side, `patched` and `continue_as_new`."""

import asyncio
import logging

import pytest

from perdure import (
    Hook,
    Invalid,
    ReplayFilter,
    RunError,
    Runtime,
    RunTimeout,
    emit,
    new_uuid,
    patched,
    receive,
    set_attributes,
    sleep,
    step,
    update_data,
    workflow,
)
from perdure.testing import VirtualRuntime
from tests.waiting import reaches


@step
async def echo(text: str) -> str:
    return text


@workflow(name="order")
async def order_1() -> list[str]:
    first = await echo("first")
    await receive("go")
    return [first, await echo("last")]


@workflow(name="order", version=2)
async def order_2() -> list[str]:
    return ["second version"]


@workflow(name="order")
async def order_patched() -> list[str]:
    done = [await echo("early")] if patched("early") else []
    done.append(await echo("first"))
    await receive("go")
    if patched("late"):
        done.append(await echo("late"))
    if patched("early"):
        done.append("second point")
    return [*done, await echo("last")]


async def park(store, definition, id):
    async with Runtime([definition], store=store) as rt:
        await reaches(await rt.start(definition.options(id=id)), "waiting")


async def test_a_run_stays_on_its_version_and_a_start_by_name_takes_the_highest(durable_url):
    await park(durable_url, order_1, "old")
    async with Runtime([order_2, order_1], store=durable_url) as rt, Runtime(store=durable_url) as client:
        await client.get("old").signal("go")
        assert await client.get("old").result() == ["first", "last"]
        for starter in (rt, client):
            assert await (await starter.start("order")).result() == ["second version"]
        assert (await (await rt.start(order_1)).info()).version == 1


async def test_a_run_whose_version_is_gone_waits_for_it_and_says_so(durable_url):
    await park(durable_url, order_1, "old")
    async with Runtime([order_2], store=durable_url) as rt:
        await rt.get("old").signal("go")
        await (await rt.start(order_2)).result()
        assert "no live node has version 1" in (await rt.get("old").info()).waiting_on[0]
        async with Runtime([order_1], store=durable_url):
            assert await rt.get("old").result() == ["first", "last"]


@pytest.mark.parametrize("max_resident", [0, 10])
async def test_patched_is_true_unless_code_without_the_patch_passed_first(durable_url, max_resident):
    await park(durable_url, order_1, "old")
    await park(durable_url, order_patched, "new")
    async with Runtime([order_patched], store=durable_url, max_resident=max_resident) as rt:
        for id in ("old", "new"):
            await rt.get(id).signal("go")
        assert await rt.get("new").result() == ["early", "first", "late", "second point", "last"]
        assert await rt.get("old").result() == ["first", "late", "second point", "last"]


async def test_a_patch_can_be_removed_once_only_patched_runs_are_left(durable_url):
    @workflow(name="order")
    async def order_settled() -> list[str]:
        done = [await echo("early"), await echo("first")]
        await receive("go")
        return done

    await park(durable_url, order_patched, "new")
    async with Runtime([order_settled], store=durable_url) as rt:
        await rt.get("new").signal("go")
        assert await rt.get("new").result() == ["early", "first"]


@workflow
async def laps(seen: list[str]) -> list[str]:
    if not seen:
        set_attributes({"first": "lap"})
    update_data({str(len(seen)): True})
    await emit(str(new_uuid()))
    async with Hook(str, token="door"):
        seen = [*seen, await echo(await receive("word", str))]
    if len(seen) < 3:
        laps.continue_as_new(seen)
    return seen


async def test_continuing_as_new_keeps_the_runs_identity_and_drops_its_log(store_url):
    async with Runtime([laps], store=store_url) as rt:
        first = laps.options(id="l", key="k", labels={"team": "a"})
        run = await rt.start(first, [])
        await run.signal("word", "one", id="m1")
        await anext(run.stream(start=1))
        await run.signal("word", "again", id="m1")
        assert (await rt.start(laps.options(key="k"), [])).id == (await rt.start(first, [])).id == "l"
        await run.signal("word", "two")
        await run.signal("word", "three")
        assert await run.result() == ["one", "two", "three"]
        info = await run.info()
        assert (info.key, info.labels, info.attributes) == ("k", {"team": "a"}, {"first": "lap"})
        assert (await run.data()).data == {"0": True, "1": True, "2": True}
        chunks = [chunk async for chunk in run.stream()]
        assert [chunk.index for chunk in chunks] == [0, 1, 2]
        assert len({chunk.value for chunk in chunks}) == 3
        assert [event.type for event in await run.events()].count("step_completed") == 1


async def test_a_run_can_continue_as_a_version_that_only_another_node_has(durable_url):
    @workflow(name="order")
    async def moving() -> list[str]:
        order_2.continue_as_new()

    @workflow
    async def parent() -> list[str]:
        return await moving()

    async with Runtime([parent, moving], store=durable_url) as old, Runtime([order_2], store=durable_url):
        assert await (await old.start(parent)).result() == ["second version"]
        assert [info.version async for info in old.runs(workflow="order")] == [2]


async def test_the_deadline_carries_over():
    @workflow(timeout=100)
    async def forever() -> None:
        await sleep(30)
        forever.continue_as_new()

    async with VirtualRuntime([forever]) as rt:
        run = await rt.start(forever)
        await rt.advance(99)
        assert (await run.info()).status == "waiting"
        await rt.advance(1)
        with pytest.raises(RunError) as failure:
            await run.result(timeout=0)
    assert isinstance(failure.value.__cause__, RunTimeout)


async def test_wrong_arguments_for_the_next_lap_fail_this_one_with_its_log_kept():
    @workflow
    async def counter(n: int) -> None:
        await echo("kept")
        counter.continue_as_new("one")

    async with VirtualRuntime([counter]) as rt:
        run = await rt.start(counter, 0)
        with pytest.raises(RunError, match="argument 'n'"):
            await run.result()
        assert "kept" in repr(await run.events())
    with pytest.raises(Invalid, match="only in a workflow's body"):
        counter.continue_as_new(1)


@workflow
async def collector(numbers: list[int]) -> list[int]:
    for _ in range(50):
        numbers.append(await receive("number", int))
        if len(numbers) == 999:
            return numbers
    collector.continue_as_new(numbers)


async def send_numbers(run, in_turn):
    for first in range(0, 1000, 20):
        sends = [run.signal("number", "wrong" if n == 500 else n) for n in range(first, first + 20)]
        if in_turn:
            for send in sends:
                await send
        else:
            await asyncio.gather(*sends)


async def test_no_signal_is_lost_to_a_run_that_continues_as_new():
    async with Runtime([collector], store="memory://") as rt:
        run = await rt.start(collector, [])
        await send_numbers(run, in_turn=True)
        assert await run.result() == [n for n in range(1000) if n != 500]


@pytest.mark.parametrize("early", [False, True], ids=["while it runs", "before it starts"])
async def test_no_signal_from_another_node_is_lost_either(durable_url, early):
    async with Runtime([collector], store=durable_url, worker=False) as client:
        run = await client.start(collector, [])
        sending = asyncio.create_task(send_numbers(run, in_turn=False))
        if early:
            await sending
        async with Runtime([collector], store=durable_url):
            await sending
            numbers = await run.result()
    # Those sent at once have no order among themselves.
    assert [n // 20 for n in numbers] == [n // 20 for n in range(1000) if n != 500]
    assert len(set(numbers)) == 999


async def test_the_replay_filter_lets_each_log_line_through_once(caplog):
    logger = logging.getLogger("shop")

    @step
    async def pack(n: int) -> None:
        logger.warning("step %d", n)

    @workflow
    async def chatty() -> None:
        try:
            for n in range(3):
                logger.warning("body %d", n)
                await pack(n)
                await sleep(1)
        finally:
            logger.warning("done")

    async def lines():
        caplog.clear()
        async with VirtualRuntime([chatty], max_resident=0) as rt:
            await rt.start(chatty)
            await rt.advance(3)
        return caplog.messages

    assert (await lines()).count("body 0") > 1
    logger.addFilter(quiet := ReplayFilter())
    try:
        assert await lines() == [f"{who} {n}" for n in range(3) for who in ("body", "step")] + ["done"]
    finally:
        logger.removeFilter(quiet)
