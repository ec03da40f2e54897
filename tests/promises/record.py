"""Writes fixtures as format 1 has them: `python -m tests.promises.record NAME`.

Later formats are recorded by `record_2.py`, which adds to these runs. No fixture is ever rewritten.
"""

import asyncio
import contextlib
import logging
import re
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from datetime import UTC, datetime
from pathlib import Path

from perdure import Encrypted, Runtime
from perdure.actors.host import Host
from tests import postgres
from tests.promises import program as p
from tests.waiting import eventually, reaches

STORED = Path(__file__).parent / "stored"
AT_REST = ("sleep", "signal", "hook", "webhook", "child", "nap", "backoff")


class Nameless(Host):
    def node_id(self):
        return "fixture"


async def waits_on(run, words):
    async def probe():
        return any(words in line for line in (await run.info()).waiting_on)

    await eventually(probe)


async def finished_runs(rt):
    await (await rt.start(p.quick.options(id="completed", key="k", labels={"team": "a"}), p.ORDER)).result()
    for name, wait, status in [("failed", "failure", "failed"), ("discarded", "discard", "discarded")]:
        await reaches(await rt.start(p.staged.options(id=name), wait, p.ORDER), status)
    cancelled = await rt.start(p.staged.options(id="cancelled"), "sleep", p.ORDER)
    await reaches(cancelled, "waiting")
    await cancelled.cancel("changed my mind")
    await reaches(cancelled, "cancelled")


async def machines(rt):
    resting = await rt.start(p.gate.options(id="machine-resting"), {"a": 1})
    await resting.update({"b": 2}, bump="minor", id="update-1")
    await resting.publish("1.0.1", {"old": True})
    busy = await rt.start(p.gate.options(id="machine-busy"), {})
    await reaches(busy, "waiting")
    await busy.send("open", wait=False)
    await waits_on(busy, "step slow")
    await waits_on(await rt.start(p.nest.options(id="machine-nested"), {}), "child")
    lined = await rt.start(p.lined.options(id="machine-lined"), {})
    for number in range(20):  # more than a snapshot holds
        await lined.update({f"u{number}": number}, wait=False)


async def unfinished_runs(rt):
    await rt.start(p.quick.options(id="delayed", at=datetime(2200, 1, 1, tzinfo=UTC)), p.ORDER)
    await waits_on(await rt.start(p.scheduling.options(id="scheduling")), "signal go")
    await waits_on(await rt.start(p.unions.options(id="unions"), "abcd", b"abcd"), "signal go")
    lapping = await rt.start(p.laps.options(id="laps"), 0)
    await lapping.signal("add", 1, id="add-1")
    await reaches(await rt.start(p.exclusive.options(id="holder")), "waiting")
    await waits_on(await rt.start(p.exclusive.options(id="queued")), "permit")
    await waits_on(await rt.start(p.staged.options(id="step"), "step", p.ORDER), "step hang")
    await waits_on(await rt.start(p.staged.options(id="permit-held"), "permit", p.ORDER), "step narrow")
    await waits_on(await rt.start(p.staged.options(id="permit-wanted"), "permit", p.ORDER), "permit")
    for wait in AT_REST:
        await reaches(await rt.start(p.staged.options(id=wait, key=wait), wait, p.ORDER), "waiting")
    await reaches(rt.get("the-child"), "waiting")


async def record(store, dump, codec=None):
    """The dump is taken beside a live node, so to a later reader that node has died."""
    first = Runtime([p.staged], store=store, resources=[p.Era(past=True)], codec=codec)
    async with first:
        await reaches(await first.start(p.staged.options(id="mailed"), "signal", p.ORDER), "waiting")
    live = Runtime(p.DEFINITIONS, store=store, resources=[p.Era(past=True)], codec=codec, shutdown_grace=0)
    live._new_host = Nameless
    async with live as rt:
        await rt.schedule("yearly", p.quick, cron="0 0 1 1 *", zone="Europe/Paris", args=[p.ORDER])
        await rt.schedule("often", p.quick, every=3, args=[p.ORDER])
        await finished_runs(rt)
        await machines(rt)
        await unfinished_runs(rt)
        rt._node.stop_claiming()
        async with Runtime(p.DEFINITIONS, store=store, worker=False, codec=codec) as client:
            await client.start(p.quick.options(id="pending"), p.ORDER)
            await client.get("mailed").signal("go", 1)
        return dump()


def dump_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return "\n".join(db.iterdump()) + "\n"


def dump_postgres(cluster):
    command = [postgres.binaries() / "pg_dump", "--inserts", "--no-owner", "--schema=perdure", cluster.url]
    text = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    # Comments, psql's own commands and settings differ between versions of the server.
    return re.sub(r"^(--.*|\\.*|SET .*|SELECT pg_catalog.set_config.*|)\n", "", text, flags=re.M)


def save(name, text):
    with (STORED / f"{name}.sql").open("x", encoding="utf-8") as file:
        file.write(text)


def hide_frames():
    """Stored tracebacks would name folders."""
    traceback.format_exception = lambda *error: traceback.format_exception_only(*error[:2])


async def main(name):
    logging.disable(logging.WARNING)
    hide_frames()
    STORED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        plain, sealed = Path(folder, "plain.db"), Path(folder, "sealed.db")
        save(f"{name}.sqlite", await record(plain, lambda: dump_sqlite(plain)))
        save(f"{name}.sealed.sqlite", await record(sealed, lambda: dump_sqlite(sealed), Encrypted([p.KEY])))
    with postgres.Cluster() as cluster:
        save(f"{name}.postgres", await record(cluster.url, lambda: dump_postgres(cluster)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
