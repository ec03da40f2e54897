"""Plugins wrap starts and attempts in the order listed, and observers hear of every ending."""

import asyncio
import threading

import pytest

from perdure import (
    AlreadyStarted,
    Discard,
    DuplicatePlugin,
    Invalid,
    Permanent,
    Plugin,
    Retry,
    RunError,
    Runtime,
    current,
    receive,
    step,
    workflow,
)
from tests.waiting import eventually, reaches


@step(retry=Retry(2, delay=0))
async def flaky(x: int) -> int:
    if current().attempt == 1:
        raise OSError("once")
    return x


@workflow
async def twice(x: int, tags: frozenset[str] = frozenset()) -> int:
    return await flaky(x)


@workflow
async def ends(how: str) -> None:
    if how == "failed":
        raise KeyError("no")
    if how == "discarded":
        raise Discard("spam")
    if how == "cancelled":
        await receive("never")


def recording(name, seen):
    async def around_start(start, proceed):
        seen.append(f"{name} before start")
        run = await proceed(start.with_labels({name: "yes"}))
        seen.append(f"{name} after start")
        return run

    async def around_step(context, proceed):
        seen.append(f"{name} enters {context.step} {context.attempt}")
        try:
            return await proceed()
        finally:
            seen.append(f"{name} leaves")

    return Plugin(name, around_start=around_start, around_step=around_step)


async def test_the_first_plugin_listed_is_outermost(store_url):
    seen = []
    async with Runtime([twice], store=store_url, plugins=[recording("a", seen), recording("b", seen)]) as rt:
        run = await rt.start(twice, 7)
        assert await run.result() == 7
        assert (await run.info()).labels == {"a": "yes", "b": "yes"}
    starts = [line for line in seen if "start" in line]
    assert starts == ["a before start", "b before start", "b after start", "a after start"]
    assert [line for line in seen if line not in starts] == [
        line
        for attempt in (1, 2)
        for line in (f"a enters flaky {attempt}", f"b enters flaky {attempt}", "b leaves", "a leaves")
    ]


async def test_a_plugin_sees_the_start_and_can_refuse_it():
    async def refuse(start, proceed):
        raise LookupError(start.workflow, start.version, start.id, start.key, start.arguments)

    async with Runtime([twice], store="memory://", plugins=[Plugin("guard", around_start=refuse)]) as rt:
        with pytest.raises(LookupError) as refusal:
            await rt.start(twice.options(id="i", key="k"), 7, frozenset("cab"))
        assert refusal.value.args == ("twice", 1, "i", "k", {"x": 7, "tags": ["a", "b", "c"]})
        assert [info async for info in rt.runs()] == []


async def test_what_around_step_returns_or_raises_is_the_attempts_outcome():
    async def cache(context, proceed):
        if context.labels:
            raise Permanent("closed")
        return 99

    async with Runtime([twice], store="memory://", plugins=[Plugin("cache", around_step=cache)]) as rt:
        assert await (await rt.start(twice, 7)).result() == 99
        with pytest.raises(RunError, match="closed"):
            await (await rt.start(twice.options(labels={"a": "b"}), 7)).result()


@pytest.mark.parametrize(
    ("declare", "error", "names"),
    [
        (lambda: Plugin(""), Invalid, "plugin's name"),
        (lambda: Plugin("audit", around_step=3), Invalid, "around_step of plugin 'audit'"),
        (lambda: Runtime(plugins=[print]), Invalid, "print.*call it"),
        (lambda: Runtime(plugins=Plugin("audit")), Invalid, "a list"),
        (lambda: Runtime(plugins=[Plugin("audit"), Plugin("audit")]), DuplicatePlugin, "'audit'"),
        (lambda: Runtime().on_finished(None), Invalid, "on_finished"),
    ],
)
def test_a_bad_plugin_is_refused_when_it_is_declared(declare, error, names):
    with pytest.raises(error, match=names):
        declare()


async def test_observers_hear_of_every_kind_of_ending(store_url):
    by_plugin, by_callback, threads = {}, {}, set()

    async def plugin(info):
        by_plugin[info.id] = info.status

    rt = Runtime([ends], store=store_url, plugins=[Plugin("ears", on_finished=plugin)])

    @rt.on_finished
    def callback(info):
        threads.add(threading.current_thread())
        by_callback[info.id] = info.status

    async with rt:
        expected = {how: how for how in ("completed", "failed", "discarded", "cancelled")}
        expected["forced"] = "cancelled"
        for id, how in expected.items():
            await rt.start(ends.options(id=id), how)
        await rt.get("cancelled").cancel()
        await rt.get("forced").cancel(force=True)
        await eventually(lambda: len(by_callback) == 5)
        with pytest.raises(AlreadyStarted):
            rt.on_finished(print)
    assert by_plugin == by_callback == expected
    assert threading.current_thread() not in threads


async def test_a_failing_observer_is_told_again_and_does_not_silence_the_others(store_url, caplog):
    calls = []
    rt = Runtime([ends], store=store_url)

    @rt.on_finished
    async def broken(info):
        calls.append("broken")
        if len(calls) == 1:
            raise OSError("the pager is down")

    @rt.on_finished
    async def sound(info):
        calls.append("sound")

    async with rt:
        run = await rt.start(ends, "completed")
        await eventually(lambda: len(calls) == 4)
        assert (await run.info()).status == "completed"
    assert calls == ["broken", "sound"] * 2
    assert "the pager is down" in caplog.text


async def test_an_ending_is_told_after_a_restart_until_an_observer_has_returned(durable_url):
    heard = []

    async def serve(observer, work):
        rt = Runtime([ends], store=durable_url, shutdown_grace=0 if observer is stuck else 30)
        rt.on_finished(observer)
        async with rt:
            await work(rt)

    async def stuck(info):
        heard.append("stuck")
        await asyncio.Event().wait()

    async def sound(info):
        heard.append(info.id)

    def finishing(id):
        async def work(rt):
            await rt.start(ends.options(id=id), "completed")
            await eventually(lambda: "stuck" in heard if id == "first" else {id, "first"} <= set(heard))

        return work

    await serve(stuck, finishing("first"))
    await serve(sound, finishing("second"))
    await serve(sound, finishing("third"))
    assert sorted(heard) == ["first", "second", "stuck", "third"]


async def test_an_ending_forced_while_no_worker_is_up_reaches_the_next_one(durable_url):
    async with Runtime([ends], store=durable_url) as rt:
        await reaches(await rt.start(ends.options(id="parked"), "cancelled"), "waiting")
    async with Runtime(store=durable_url) as client:
        await client.get("parked").cancel(force=True)
    heard = []
    rt = Runtime([ends], store=durable_url)
    rt.on_finished(heard.append)
    async with rt:
        await eventually(lambda: heard)
    assert [(info.id, info.status) for info in heard] == [("parked", "cancelled")]


async def test_an_around_start_that_forgets_to_return_the_run_is_named():
    @workflow
    async def nothing() -> None: ...

    async def forgetful(start, proceed):
        await proceed(start)

    async with Runtime([nothing], store="memory://", plugins=[Plugin("audit", around_start=forgetful)]) as rt:
        with pytest.raises(Invalid, match="around_start of plugin 'audit' returned None"):
            await rt.start(nothing)
