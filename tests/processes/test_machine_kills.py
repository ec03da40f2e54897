"""SIGKILL at every commit of a machine's chain: nothing stays busy, and no finished task runs again."""

import asyncio
import itertools

from perdure import Auto, Machine, On, Runtime, State, Status, Subflow, current, step, workflow
from perdure.core.ledger.requests import Append
from perdure.sim import invariants
from perdure.storage import store_for
from tests.processes.crew import die, say, serve
from tests.waiting import eventually


def task(name):
    @step(name=name)
    async def counted(data: dict) -> dict:
        say("ran", current().parent or current().run_id, name)
        return {name: data.get(name, 0) + 1}

    return counted


NAMES = ["first", "left", "right", "leave", "enter", "auto", "inner"]
first, left, right, leave, enter, auto, inner = map(task, NAMES)


async def errand() -> dict:
    return await inner({})


def definitions(point):
    """A version for each point, so that the doomed workers can run together and leave each other alone."""
    child = workflow(version=point + 1)(errand)
    states = [
        State("idle", On("go", to="middle", tasks=[first, (left, right)]), on_exit=[leave]),
        State("middle", Auto(to="below", tasks=[auto]), on_entry=[enter]),
        State("below", Auto(to="rest"), subflow=Subflow(child, output=lambda result: result)),
        State("rest", On("finish", to="done")),
        State("done", final=True),
    ]
    return [Machine("chain", states=states, version=point + 1), child]


POINTS = range(24)
DEFINITIONS = [definition for point in POINTS for definition in definitions(point)]


async def die_at(url, point):
    """A worker that dies just before its commit number `point // 2`, or for an odd point just after it."""
    store, points = store_for(url), itertools.count()
    commit = store.commit

    async def fatal(requests):
        counts = any(isinstance(request, Append) for request in requests)
        if counts and next(points) == point:
            die()
        committed = await commit(requests)
        if counts and next(points) == point:
            die()
        return committed

    store.commit = fatal
    await serve(definitions(point), store)


async def finished_tasks(runtime, id):
    names = set()
    async for info in runtime.runs():
        if id in (info.id, info.parent):
            events = await runtime.get(info.id).events()
            done = {event.entity for event in events if event.type == "step_completed"}
            names |= {e.data["name"] for e in events if e.type == "step_created" and e.entity in done}
    return names


async def rests(run):
    info = await run.info()
    return (info.state, info.status) == ("rest", Status.WAITING)


async def test_a_chain_goes_on_after_a_kill_at_each_of_its_commits(crew, durable_url):
    store = store_for(durable_url)
    async with Runtime(DEFINITIONS, store=store, worker=False) as runtime:
        runs = [await runtime.start(machine, {}) for machine in DEFINITIONS[::2]]
        sent = asyncio.gather(*(run.send("go", queue=True) for run in runs))
        for points in (POINTS[:8], POINTS[8:16], POINTS[16:]):
            for child, run in [(crew.spawn(die_at, durable_url, point), runs[point]) for point in points]:
                await eventually(lambda child=child, run=run: not child.alive or rests(run), timeout=60)
                await child.kill()
        assert await rests(runs[-1]), "the points reach past the chain's last commit"
        finished = [await finished_tasks(runtime, run.id) for run in runs]
        assert {len(names) for names in finished} >= {0, 1, 3, 4, 5, 6, 7}

        heir = await crew.worker(__name__, durable_url)
        await sent
        for run, names in zip(runs, finished, strict=True):
            await eventually(lambda run=run: rests(run))
            await run.send("finish")
            assert await run.result() == dict.fromkeys(NAMES, 1)
            assert not [name for name in names if f"ran {run.id} {name}" in heir.lines]
        assert not list(invariants.check(await store.read(invariants.Everything())))
