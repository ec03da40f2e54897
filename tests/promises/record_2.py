"""Writes a folder of stored fixtures, one for each store: `python -m tests.promises.record_2 NAME`.

They hold the runs of `record.py`, and those that use what format 2 has added. Run it once for each release
that changes what is stored. Fixtures that exist are never rewritten.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import sqlite3
import sys
import tempfile
from pathlib import Path

import asyncpg

from perdure import Encrypted, Runtime, WrongState
from perdure.actors.host import Host
from perdure.core.ledger import queries, tables
from tests import postgres, redis_server
from tests.promises import program as p
from tests.promises import program_2 as q
from tests.promises import record as first
from tests.promises.dumps import dump_redis, restore_sqlite
from tests.promises.fields import stored_names
from tests.promises.record import STORED, hide_frames, waits_on
from tests.waiting import eventually, reaches

DEATHS = 3
"""Of the workers under the run "fatal". The third dies in a trial."""


def runtime(definitions, store, sealed, node, era=None, **options):
    """`node` takes the place of the host's name."""

    class Named(Host):
        def node_id(self):
            return node

    codec, resources = Encrypted([p.KEY]) if sealed else None, [era or q.Era(True, None)]
    rt = Runtime(
        definitions,
        store=store,
        codec=codec,
        resources=resources,
        plugins=q.PLUGINS,
        shutdown_grace=0,
        **options,
    )
    rt._new_host = Named
    return rt


async def start(rt, what):
    return await rt.start(q.calling.options(id=what), what)


async def has_noted(era, what, run):
    await eventually(lambda: (what, run) in era.ran)


async def row_has(rt, id, field):
    async def probe():
        [row] = await rt._node.storage.read(queries.Find(tables.RUNS, [("id", "=", id)]))
        return getattr(row, field)

    await eventually(probe)


def die(store, sealed, number):
    async def work():
        era = q.Era(True, None)
        definitions = [q.fatal] if number else [q.fatal, q.calling, q.bereaved]
        async with runtime(definitions, store, sealed, f"dead-{number}", era) as rt:
            if not number:
                await start(rt, "bereaved")
                await has_noted(era, "hanging", "bereaved")
                await rt.start(q.fatal.options(id="fatal"))
            await asyncio.sleep(30)
            raise TimeoutError("the step has not killed its worker")

    logging.disable(logging.ERROR)
    asyncio.run(work())


async def earlier_workers(store, sealed):
    for number in range(DEATHS):
        worker = multiprocessing.get_context("spawn").Process(target=die, args=(store, sealed, number))
        worker.start()
        worker.join()
        assert worker.exitcode == 0
    async with runtime([p.staged, q.reporting, q.asked, q.waits], store, sealed, "stopped") as rt:
        await reaches(await rt.start(p.staged.options(id="mailed"), "signal", p.ORDER), "waiting")
        await reaches(await rt.start(q.reporting.options(id="reporting")), "waiting")
        await reaches(await rt.start(q.asked.options(id="ask-mailed")), "waiting")
        await (await rt.start(q.waits.options(id="tallied", signal=("go", 1)))).result()


async def pauses_and_limits(rt):
    for id in ("paused", "resumed"):
        run = await rt.start(q.waits.options(id=id))
        await reaches(run, "waiting")
        await run.pause()
    await rt.get("paused").signal("go", 1)
    await rt.get("resumed").resume()
    await rt.pause(workflow=q.waits)
    await rt.resume(workflow=q.waits)
    await rt.pause(workflow=q.held_workflow)
    await rt.pause(step=q.held_step)
    for definition in (q.held_workflow, q.calls_held_step):
        await row_has(rt, (await rt.start(definition.options(id=definition.name))).id, "held")
    await rt.set_limit("lane", 2)
    for number, words in enumerate(["signal go", "signal go", "permit"]):
        await waits_on(await rt.start(q.in_lane.options(id=f"lane-{number}")), words)
    await (await rt.start(q.spends.options(id="spent"), q.WINDOW)).result()
    await reaches(await rt.start(q.spends.options(id="over-quota"), 1), "waiting")


async def repairs(rt, era):
    run = await rt.start(q.routed.options(id="repaired"))
    assert await run.result() == "air"
    [choice] = await run.steps(name="choose")
    await waits_on(await run.fork(choice.id, id="forked"), "signal go")
    await run.rewind(choice.id, keep=[q.mark])
    await waits_on(run, "signal go")
    await waits_on(run := await rt.start(q.fanned.options(id="fanned")), "signal go")
    await waits_on(await run.fork("step-2", id="fan-forked"), "signal go")
    await reaches(run := await rt.start(q.retried.options(id="retried")), "failed")
    await run.retry()
    await has_noted(era, "hanging", "retried")


async def leave_open(run, amount):
    with contextlib.suppress(TimeoutError):
        await run.ask(q.ADD, amount, id=f"add-{amount}", timeout=0.2)


async def requests(rt):
    rewound = await rt.start(q.asked.options(id="ask-rewound"))
    await rewound.ask(q.ADD, 3, id="add-3")
    await rewound.rewind((await rewound.steps())[0].id)
    run = await rt.start(q.asked.options(id="asked"))
    assert await run.ask(q.ADD, 1, id="add-1") == 1
    with contextlib.suppress(q.Refusal):
        await run.ask(q.ADD, -1, id="add--1")
    for amount in (10, 100):
        await leave_open(run, amount)
    with contextlib.suppress(WrongState):
        await rt.get("resumed").ask(q.ADD, 1, id="unheard")


async def steps(rt, era):
    for what in ("progress", "claimed"):
        await row_has(rt, (await start(rt, what)).id, "progress")
    for what in ("cancelling", "recalled", "swallowed", "committed", "shared"):
        await start(rt, what)
        await has_noted(era, "hanging", what)
    for what in ("cancelling", "recalled"):
        await rt.get(what).cancel("changed my mind")
        await has_noted(era, "stopping", what)
    await rt.get("swallowed").signal("cancel")
    await waits_on(rt.get("swallowed"), "signal go")
    await reaches(await start(rt, "buried"), "failed")
    for what in ("unserved", "caught", "instant"):
        await reaches(await start(rt, what), "waiting")
    await rt.start(q.noted.options(id="noted"), *q.NOTED)
    await has_noted(era, "hanging", "noted")
    await has_noted(era, "reported", "reporting")
    await row_has(rt, "fatal", "orphaned")


@contextlib.asynccontextmanager
async def transaction(store):
    if store.startswith("postgres"):
        connection = await asyncpg.connect(store.partition("?")[0])
        async with connection.transaction():
            yield connection
        await connection.close()
    else:
        with contextlib.closing(sqlite3.connect(store)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db


async def outbox(store, sealed):
    """The last transaction commits once its client has closed, so nobody applies its entries."""
    async with (
        contextlib.AsyncExitStack() as last,
        runtime(q.SERVED, store, sealed, "client", worker=False) as client,
    ):
        async with transaction(store) as refused:
            await client.within(refused).signal("nobody", "go", 1)
            await client.within(refused).start(q.spends.options(id="spent"), 0)

        async def both_refused():
            return sum(each.refused_entries for each in (await client.stats()).values()) == 2

        await eventually(both_refused)
        within = client.within(await last.enter_async_context(transaction(store)))
        await within.start(q.waits.options(id="entered", labels={"from": "outbox"}, priority=1))
        await within.signal("entered", "go", 5, id="go-5")
        await within.start(p.gate.options(id="entered-machine"), {"a": 1})


async def record(store, dump, application, sealed=False):
    """The dump is taken beside a live node, so to a later reader that node has died."""
    era = q.Era(True, restore_sqlite("CREATE TABLE ledger (run_id text)", application))
    await earlier_workers(store, sealed)
    async with runtime(q.SERVED, store, sealed, "fixture", era) as rt:
        try:
            await pauses_and_limits(rt)
            await repairs(rt, era)
            await requests(rt)
            await steps(rt, era)
            await rt.schedule("yearly", p.quick, cron="0 0 1 1 *", zone="Europe/Paris", args=[p.ORDER])
            await rt.pause(schedule="yearly")
            await first.finished_runs(rt)
            await first.machines(rt)
            await first.unfinished_runs(rt)
            await rt.schedule("often", p.quick, every=3, args=[p.ORDER])
            rt._node.stop_claiming()
            async with runtime(q.SERVED, store, sealed, "client", worker=False) as client:
                await client.start(p.quick.options(id="pending"), p.ORDER)
                await client.get("mailed").signal("go", 1)
                await leave_open(client.get("ask-mailed"), 2)
            if rt.capabilities.transactions:
                await outbox(store, sealed)
            return dump()
        finally:
            era.dumped.set()


async def main(name):
    logging.disable(logging.ERROR)
    hide_frames()
    files = {"fields.txt": "".join(f"{name}\n" for name in sorted(stored_names()))}
    with (
        tempfile.TemporaryDirectory() as folder,
        postgres.Cluster() as pg,
        redis_server.RedisServer() as redis,
    ):
        plain, sealed, prefixed = f"{folder}/plain.db", f"{folder}/sealed.db", redis.new_store()
        for file, store, dump in [
            ("sqlite.sql", plain, lambda: first.dump_sqlite(plain)),
            ("sealed.sql", sealed, lambda: first.dump_sqlite(sealed)),
            (
                "postgres.sql",
                f"{pg.url}?reconnect_grace={postgres.QUICK_GRACE}",
                lambda: first.dump_postgres(pg),
            ),
            ("redis.jsonl", prefixed, lambda: dump_redis(prefixed)),
        ]:
            application = Path(folder, f"{Path(file).stem}.application.sql")
            files[file] = await record(store, dump, application, sealed=store == sealed)
            files[application.name] = first.dump_sqlite(application)
    (STORED / name).mkdir()
    for file, text in files.items():
        (STORED / name / file).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
