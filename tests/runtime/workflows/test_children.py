"""Workflows that await or spawn other workflows."""

import asyncio
from decimal import Decimal

import pytest

from perdure import Cancelled, Duplicate, Permanent, current, receive, spawn, step, workflow
from tests.stage import HOUR, Stage, do, failure_of, fragile, hold, waits_on
from tests.waiting import eventually, reaches


@workflow
async def child(name: str) -> Decimal:
    try:
        await hold(name)
        await fragile(f"{name} check")
    except asyncio.CancelledError:
        await do(f"{name} clean-up")
        raise
    return Decimal("1.10")


@workflow
async def parent(names: list[str]) -> Decimal:
    return sum(await asyncio.gather(*(child.options(id=name)(name) for name in names)))


async def test_children_run_once_across_a_restart_and_give_typed_results(store_url):
    stage = Stage(store_url)
    stage.open("a")
    async with stage.running(parent, ["a", "b"], beside=[child]) as run:
        await stage.sees("a", "b")
        assert (await reaches(stage.rt.get("a"), "completed")).parent == run.id
        await waits_on(run, "child b")
    stage.open("b")
    async with stage.resumed(parent, child) as run:
        assert str(await run.result()) == "2.20"
    assert stage.done.count("a") == stage.done.count("b check") == 1


async def test_a_child_without_an_id_is_made_once_and_its_steps_know_the_parent(store_url):
    @step
    async def whose() -> str | None:
        await hold("asked")
        return current().parent

    @workflow
    async def inner() -> str | None:
        return await whose()

    @workflow
    async def outer() -> str | None:
        return await inner()

    stage = Stage(store_url)
    async with stage.running(outer, beside=[inner]):
        await stage.sees("asked")
    stage.open("asked")
    async with stage.resumed(outer, inner) as run:
        assert await run.result() == run.id
        assert len([info async for info in stage.rt.runs()]) == 2


async def test_a_failed_child_raises_its_own_exception_and_its_siblings_are_cancelled(store_url):
    stage = Stage(store_url)
    stage.broken.add("a check")
    async with stage.running(parent, ["a", "b"], beside=[child]) as run:
        await stage.sees("a", "b")
        stage.open("a")
        error = await failure_of(run)
        await reaches(stage.rt.get("b"), "cancelled")
    assert (type(error.__cause__), str(error)) == (Permanent, "a check is broken")


@pytest.mark.parametrize("force", [False, True])
async def test_cancelling_a_parent_cancels_its_children_which_clean_up(store_url, force):
    stage = Stage(store_url)
    async with stage.running(parent, ["a", "b"], beside=[child]) as run:
        await stage.sees("a", "b")
        await run.cancel(force=force)
        for each in (run, stage.rt.get("a"), stage.rt.get("b")):
            await reaches(each, "cancelled")
    assert stage.done.count("a clean-up") == stage.done.count("b clean-up") == 1


async def test_a_child_that_is_cancelled_by_itself_raises_cancelled_in_its_parent(store_url):
    stage = Stage(store_url)
    async with stage.running(parent, ["a"], beside=[child]) as run:
        await stage.sees("a")
        await stage.rt.get("a").cancel("not needed")
        error = await failure_of(run)
    assert type(error.__cause__) is Cancelled
    assert "not needed" in str(error)


@pytest.mark.parametrize("force", [False, True])
async def test_a_spawned_run_outlives_the_run_that_spawned_it(store_url, force):
    @workflow
    async def spawner() -> None:
        await do(await spawn(child.options(labels={"kind": "spawned"}), "a"))
        await receive("never")

    stage = Stage(store_url)
    async with stage.running(spawner, beside=[child]) as run:
        await waits_on(run, "signal never")
        await run.cancel(force=force)
        await reaches(run, "cancelled")
        [info] = [info async for info in stage.rt.runs(labels={"kind": "spawned"})]
        assert info.id in stage.done
        stage.open("a")
        assert await stage.rt.get(info.id).result() == Decimal("1.10")


async def test_a_child_with_a_held_key_joins_the_holder_and_does_not_cancel_it(store_url):
    @workflow
    async def joins() -> tuple[str, Decimal]:
        return await spawn(child.options(key="k"), "b"), await child.options(key="k")("c")

    stage = Stage(store_url)
    async with stage.running(child.options(key="k"), "a", beside=[joins]) as holder:
        leaves, stays = await stage.rt.start(joins), await stage.rt.start(joins)
        await waits_on(leaves, f"child {holder.id}")
        await waits_on(stays, f"child {holder.id}")
        await leaves.cancel()
        await reaches(leaves, "cancelled")
        stage.open("a")
        assert await stays.result() == (holder.id, Decimal("1.10"))
    assert stage.done == ["a", "a check"]


async def test_a_child_whose_id_is_taken_by_other_arguments_raises_duplicate(store_url):
    stage = Stage(store_url)
    async with stage.running(child.options(id="a", delay=HOUR), "other", beside=[parent]):
        assert type((await failure_of(await stage.rt.start(parent, ["a"]))).__cause__) is Duplicate


async def test_a_child_whose_id_has_finished_gives_that_result(store_url):
    stage = Stage(store_url)
    stage.open("a")
    await stage.result(child.options(id="a"), "a")
    assert await stage.result(parent, ["a", "a"], beside=[child]) == Decimal("2.20")
    assert stage.done == ["a", "a check"]


async def test_a_child_that_no_worker_has_is_named_in_a_warning_and_runs_when_one_comes(store_url, caplog):
    stage = Stage(store_url)
    stage.open("a")
    async with stage.running(parent, ["a"]) as run:
        await eventually(lambda: "no live worker has version 1 of 'child'" in caplog.text)
        await waits_on(stage.rt.get("a"), "a worker: no live node")
        async with stage.runtime(child):
            assert await run.result() == Decimal("1.10")


async def test_a_deep_chain_of_children_needs_one_slot_and_no_resident_run():
    @workflow
    async def depth(left: int) -> int:
        await do("level")
        return 0 if not left else 1 + await depth(left - 1)

    assert await Stage().result(depth, 20, max_steps=1, max_resident=0) == 20


@pytest.mark.parametrize("options", [{"id": "me"}, {"key": "k"}])
async def test_a_run_that_awaits_itself_fails_and_does_not_hang(options):
    @workflow
    async def narcissus() -> None:
        await narcissus.options(**options)()

    error = await Stage().failure(narcissus.options(**options))
    assert type(error.__cause__) is Duplicate
    assert "itself" in str(error)


@workflow
async def stubborn(name: str) -> str:
    try:
        return await hold(name)
    except asyncio.CancelledError:
        return await hold(f"{name} clean-up")


@workflow
async def asks(name: str) -> str:
    return await stubborn.options(id=name)(name)


async def test_a_run_never_gets_the_result_of_a_child_of_a_deleted_run_with_its_id(store_url):
    stage = Stage(store_url)
    async with stage.running(asks.options(id="order"), "old", beside=[stubborn]) as old:
        await stage.sees("old")
        await old.cancel()
        await stage.sees("old clean-up")
        await old.delete()
        new = await stage.rt.start(asks.options(id="order"), "new")
        await stage.sees("new")
        stage.open("old clean-up")
        await reaches(stage.rt.get("old"), "completed")
        stage.open("new")
        assert await new.result() == "new"
