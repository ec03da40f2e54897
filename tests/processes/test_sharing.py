"""Several processes on one store: none does another's work twice, and a lock only makes them wait."""

import asyncio
import contextlib
import os
import signal

import pytest

from perdure import Auto, Machine, Runtime, State, Status, step, workflow
from tests.processes.crew import gate, say
from tests.processes.locks import write_lock
from tests.waiting import eventually


@step
async def work(number: int, held: bool) -> int:
    say("ran", number)
    if held:
        await gate(f"go-{os.getpid()}")
        say("returned", number)
    return os.getpid()


@workflow
async def job(number: int, held: bool = False) -> int:
    return await work(number, held)


@step
async def increment(data: dict) -> dict:
    return {"count": data["count"] + 1}


counter = Machine(
    "counter",
    states=[State("open", Auto(to="done", when=lambda data: "stop" in data)), State("done", final=True)],
    on_update=[increment],
)

DEFINITIONS = [job, counter]


def client(url):
    return Runtime(DEFINITIONS, store=url, worker=False)


async def open_and_work(url, name):
    async def tick():
        while True:
            await asyncio.sleep(0.02)
            say("tick")

    ticker = asyncio.create_task(tick())
    async with Runtime(DEFINITIONS, store=url, lease=0.5) as runtime:
        say("opened")
        await gate("start")
        say("starting")
        runs = await asyncio.gather(*(runtime.start(job, name * 10 + number) for number in range(10)))
        for run in runs:
            await run.result()
    ticker.cancel()


async def test_four_processes_create_one_store_and_work_on_while_a_fifth_locks_it(crew, durable_url):
    async with contextlib.AsyncExitStack() as stack:
        if is_file := "://" not in durable_url:  # PostgreSQL has no table to lock yet
            await stack.enter_async_context(write_lock(durable_url))
        children = [crew.spawn(open_and_work, durable_url, name) for name in range(4)]
        for child in children:
            await child.says("tick", 25)
        assert not (is_file and crew.said("opened"))
    for child in children:
        await child.says("opened")
    async with write_lock(durable_url):
        crew.open("start")
        for child in children:
            await child.says("starting")
        for child, ticks in [(child, child.lines.count("tick")) for child in children]:
            await child.says("tick", ticks + 60)  # over two leases
        assert not crew.said("ran")
    for child in children:
        await child.succeeds()
    assert set(crew.said("ran")) == set(map(str, range(40)))


async def test_two_workers_run_each_of_1000_steps_once(crew, durable_url):
    workers = [await crew.worker(__name__, durable_url, max_steps=50, lease=120) for _ in range(2)]
    async with client(durable_url) as runtime:
        runs = await asyncio.gather(*(runtime.start(job, number, True) for number in range(1000)))
        await eventually(lambda: crew.said("ran").total() == 100)
        for worker in workers:
            crew.open(f"go-{worker.pid}")
        pids = await asyncio.gather(*(run.result(timeout=90) for run in runs))
    assert crew.said("ran") == {str(number): 1 for number in range(1000)}
    assert set(pids) == {worker.pid for worker in workers}


@pytest.mark.parametrize("thaw", ["while the runs are open", "after they have ended"])
async def test_a_worker_frozen_past_its_lease_has_its_stale_writes_refused(crew, durable_url, thaw):
    async with client(durable_url) as runtime:
        runs = await asyncio.gather(*(runtime.start(job, number, True) for number in range(20)))
        frozen = await crew.worker(__name__, durable_url, lease=0.5)
        await eventually(lambda: crew.said("ran").total() >= 20)
        # On SQLite, a freeze inside a transaction stalls everyone.
        async with contextlib.nullcontext() if "://" in durable_url else write_lock(durable_url):
            await frozen.freeze()
        heir = await crew.worker(__name__, durable_url, lease=120)
        await eventually(lambda: sum(line.startswith("ran") for line in heir.lines) == 20)
        if thaw == "after they have ended":
            crew.open(f"go-{heir.pid}")
            await asyncio.gather(*(run.result(timeout=60) for run in runs))

        crew.open(f"go-{frozen.pid}")
        frozen.send(signal.SIGCONT)
        await eventually(lambda: "lost its lease" in frozen.log)
        crew.open(f"go-{heir.pid}")
        assert await asyncio.gather(*(run.result(timeout=60) for run in runs)) == [heir.pid] * 20
        for run in runs:
            assert [event.type for event in await run.events()].count("step_completed") == 1

        await heir.kill()
        assert await (await runtime.start(job, 20)).result(timeout=60) == frozen.pid
        assert (await runtime.counts())[Status.COMPLETED] == 21


async def send_updates(url, count):
    async with Runtime(DEFINITIONS, store=url, lease=120) as runtime:
        run = await runtime.start(counter.options(id="counter"), {"count": 0})
        say("ready")
        await gate("start")
        await asyncio.gather(*(run.update({"last": f"{os.getpid()}-{number}"}) for number in range(count)))


async def test_1000_concurrent_updates_from_two_processes_count_1000(crew, durable_url):
    children = [crew.spawn(send_updates, durable_url, 500) for _ in range(2)]
    for child in children:
        await child.says("ready")
    crew.open("start")
    for child in children:
        await child.succeeds()
    async with client(durable_url) as runtime:
        history = await runtime.get("counter").history()
    assert history[-1].data["count"] == 1000
    assert len({version.data.get("last") for version in history[1:]}) == 1000
    assert len(history) == 2001
