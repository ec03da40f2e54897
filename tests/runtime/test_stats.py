"""What a runtime says of its workflows, its nodes, its schedules and its own health."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from perdure import (
    BlockingRuntime,
    Invalid,
    Limit,
    NotFound,
    Runtime,
    Status,
    Unavailable,
    WrongState,
    receive,
    sim,
    step,
    workflow,
)
from perdure.storage import MemoryStore
from perdure.storage.memory import MemoryTables
from perdure.testing import VirtualRuntime
from tests.waiting import eventually, reaches

MONDAY = datetime(2030, 1, 7, tzinfo=UTC)
DAY = timedelta(days=1)


@step(concurrency=Limit(1))
async def scarce() -> None:
    await asyncio.Event().wait()


@workflow
async def queue_up() -> None:
    await asyncio.gather(scarce(), scarce())


@workflow(name="at@home")
async def quick(fail: bool = False) -> None:
    if fail:
        raise ValueError


@workflow(version=2)
async def listen() -> None:
    await receive("go")


@workflow(name="listen")
async def listen_as_before() -> None:
    await receive("go")


def some(stats):
    return {status.value: count for status, count in stats.counts.items() if count}


async def test_stats_agree_with_the_runs(store_url, monkeypatch):
    monkeypatch.setattr("perdure.client.stats._WAITERS_AT_ONCE", 2)
    async with Runtime([queue_up, quick, listen], store=store_url, shutdown_grace=0) as rt:
        assert {name: some(each) for name, each in (await rt.stats()).items()} == {
            "at@home": {},
            "listen": {},
            "queue_up": {},
        }
        await reaches(await rt.start(queue_up), "busy")
        for _ in range(2):
            await reaches(await rt.start(queue_up), "waiting")
        await reaches(await rt.start(quick, True), "failed")
        for _ in range(3):
            await (done := await rt.start(quick)).result()
        await done.delete()
        await rt.start(listen.options(delay=3600))
        await rt.pause(workflow=listen)
        stats = await rt.stats()
        assert some(stats["at@home"]) == {"completed": 2, "failed": 1}
        assert [(each.in_line, each.paused) for each in stats.values()] == [(0, False), (0, True), (3, False)]
        for name, each in stats.items():
            assert each.counts == await rt.counts(workflow=name)
            assert (each.due, each.oldest_due_age, each.unserved) == (0, 0, 0)


async def test_runs_that_nobody_takes_are_due_and_unserved(durable_url):
    async with (
        Runtime([listen], store=durable_url) as worker,
        Runtime([listen, listen_as_before], store=durable_url, worker=False) as client,
    ):
        await reaches(await client.start(listen), "waiting")
        timer = await client.start(listen_as_before.options(at=datetime.now(UTC) - DAY))
        await client.start(listen_as_before)
        await client.start(listen_as_before.options(delay=3600))
        await (await client.start(listen_as_before)).cancel(force=True)
        [stats] = (await worker.stats()).values()
        assert (stats.due, stats.unserved, stats.oldest_due_age // 3600) == (2, 3, 24)
        await timer.cancel(force=True)
        assert 0 < (await worker.stats())["listen"].oldest_due_age < 3600


async def test_nodes_show_their_definitions_and_load(durable_url):
    async with Runtime(store=durable_url) as client:
        async with Runtime([queue_up], store=durable_url, lease=1, max_steps=7, shutdown_grace=0) as worker:
            info = await reaches(await worker.start(queue_up), "busy")

            async def busy():
                return [node for node in await client.nodes() if node.running_steps == 1]

            [node] = await eventually(busy)
            assert (node.id, node.definitions) == (info.owner, ("queue_up@1",))
            assert (node.loaded_runs, node.max_steps) == (1, 7)
            assert node.started_at < node.last_beat <= datetime.now(UTC) + timedelta(seconds=1)
        assert await client.nodes() == []


class Flaky(MemoryStore):
    reads = commits = True

    async def commit(self, requests):
        if not self.commits:
            raise Unavailable("no commits")
        return await super().commit(requests)

    async def read(self, query):
        if not self.reads:
            raise Unavailable("no reads")
        return await super().read(query)


async def test_a_client_is_healthy_while_its_last_call_reached_the_store():
    rt = Runtime(store=(store := Flaky()))
    assert not rt.healthy
    async with rt:
        assert rt.healthy
        store.reads = False
        with pytest.raises(Unavailable):
            await rt.nodes()
        assert not rt.healthy
        store.reads = True
        await rt.nodes()
        assert rt.healthy
    assert not rt.healthy


async def test_a_worker_that_can_read_but_not_renew_its_lease_is_unhealthy():
    async with Runtime([listen], store=(store := Flaky()), lease=0.3) as rt:

        async def unhealthy_after_a_read():
            await rt.nodes()
            return not rt.healthy

        store.commits = False
        await eventually(unhealthy_after_a_read)
        store.commits = True
        await eventually(lambda: rt.healthy)


def test_a_simulated_node_is_unhealthy_while_it_is_cut_off():
    async def healthy(rt):
        return rt.healthy

    async def scenario(world):
        a, b = world.nodes
        run = await a.start(listen)
        await asyncio.sleep(3600)
        assert len(await world.nodes()) == 2 and await a.call(healthy)
        a.cut()
        await asyncio.sleep(60)
        assert [await a.call(healthy), await b.call(healthy)] == [False, True]
        a.reconnect()
        await asyncio.sleep(60)
        assert await a.call(healthy)
        assert (await world.select(workflow=listen).signal("go")).done == 1
        await run.result()
        assert some((await world.stats())["listen"]) == {"completed": 1}

    sim.run(scenario, [listen])


async def ticks(rt):
    return sorted([info.labels["tick"][8:13] async for info in rt.runs()])


@pytest.mark.parametrize(("missed", "caught_up"), [("skip", []), ("once", ["08"]), ("all", ["08", "09"])])
async def test_a_paused_schedule_starts_nothing_and_has_missed_those_ticks(missed, caught_up):
    async with VirtualRuntime([quick], now=MONDAY) as rt:
        await rt.schedule("daily", quick, cron="@daily", missed=missed)
        await rt.pause(schedule="daily")
        await rt.pause(schedule="daily")
        await rt.schedule("daily", quick, cron="@daily", missed=missed)
        await rt.advance(2.5 * DAY)
        [shown] = await rt.schedules()
        assert (shown.paused, shown.next_at, shown.overdue, await ticks(rt)) == (True, None, False, [])
        await rt.resume(schedule="daily")
        await rt.advance(1)
        [shown] = await rt.schedules()
        assert (shown.paused, shown.next_at, shown.skipping) == (False, MONDAY + 3 * DAY, missed == "skip")
        assert await ticks(rt) == [f"{day}T00" for day in caught_up]


async def test_a_schedule_shows_its_last_run_and_that_it_skips_ticks():
    async with VirtualRuntime([listen], now=MONDAY) as rt:

        async def shown():
            [each] = await rt.schedules()
            return each.last_run, each.last_status, each.skipping

        await rt.schedule("daily", listen, cron="@daily", overlap="skip")
        assert await shown() == (None, None, False)
        await rt.advance(DAY)
        first = "daily@2030-01-08T00:00:00Z"
        assert await shown() == (first, Status.WAITING, False)
        await rt.advance(DAY)
        assert await shown() == (first, Status.WAITING, True)
        with pytest.raises(WrongState, match=f"overlap.*{first}"):
            await rt.trigger("daily")
        await rt.get(first).cancel()
        await rt.advance(DAY)
        assert await shown() == ("daily@2030-01-10T00:00:00Z", Status.WAITING, False)


async def test_a_tick_that_no_worker_takes_is_overdue_after_a_minute():
    now = [MONDAY.timestamp()]
    async with Runtime([quick], store=MemoryStore(MemoryTables(lambda: now[0])), worker=False) as rt:
        await rt.schedule("often", quick, every=10)
        for seconds, overdue in (70, False), (1, True):
            now[0] += seconds
            assert (await rt.schedules())[0].overdue is overdue


async def test_a_trigger_starts_a_run_even_while_paused_and_moves_no_tick(store_url):
    async with Runtime([quick], store=store_url) as rt:
        await rt.schedule("daily", quick.name, every=DAY, args=(True,))
        [before] = await rt.schedules()
        await rt.pause(schedule="daily")
        await reaches(run := await rt.trigger("daily"), "failed")
        await rt.resume(schedule="daily")
        [after] = await rt.schedules()
        assert run.created and (after.last_run, after.last_status) == (run.id, Status.FAILED)
        assert (after.next_at, after.last_at) == (before.next_at, None)


@pytest.mark.parametrize("when", [{"cron": "@daily"}, {"every": DAY}])
async def test_a_backfill_starts_the_past_ticks_that_have_no_run(when):
    async with VirtualRuntime([listen], now=MONDAY + timedelta(microseconds=333)) as rt:
        await rt.schedule("daily", listen, overlap="skip", **when)
        [shown] = await rt.schedules()
        await rt.advance(2.5 * DAY)
        started = await rt.backfill("daily", shown.next_at - 3 * DAY, shown.next_at - DAY)
        assert [run.id[14:16] for run in started] == ["05", "06"]
        started = await rt.backfill("daily", shown.next_at - 3 * DAY, MONDAY + 100 * DAY)
        assert [run.id[14:16] for run in started] == ["07", "09"]
        assert await ticks(rt) == [f"0{day}T00" for day in range(5, 10)]


async def test_a_wrong_call_on_a_schedule_starts_nothing(monkeypatch):
    monkeypatch.setattr("perdure.scheduling.schedules._MAX_BACKFILL", 5)
    async with VirtualRuntime([quick], now=MONDAY) as rt:
        await rt.schedule("daily", quick, cron="@daily")
        await rt.schedule("fast", quick, every=0.1)
        for call, error, words in [
            (rt.trigger("dialy"), NotFound, "no schedule 'dialy'"),
            (rt.pause(schedule="dialy"), NotFound, "no schedule 'dialy'"),
            (rt.pause(schedule="daily", workflow=quick), Invalid, "exactly one"),
            (rt.backfill("daily", MONDAY, MONDAY - DAY), Invalid, "end must be after start"),
            (rt.backfill("daily", datetime(2030, 1, 1), MONDAY), Invalid, "start must be a datetime with"),
            (rt.backfill("daily", MONDAY - 6 * DAY, MONDAY), Invalid, "over 5 ticks"),
            (rt.backfill("fast", MONDAY - DAY, MONDAY), Invalid, "whole seconds"),
        ]:
            with pytest.raises(error, match=words):
                await call
        assert await ticks(rt) == []


def test_a_blocking_runtime_has_these_calls_too():
    with BlockingRuntime([quick], store="memory://") as rt:
        rt.schedule("daily", quick, cron="@daily")
        first = datetime(2020, 1, 1, tzinfo=UTC)
        for run in rt.trigger("daily"), *rt.backfill("daily", first, first + 2 * DAY):
            run.result()
        assert rt.healthy and len(rt.nodes()) == 1 and some(rt.stats()["at@home"]) == {"completed": 3}
