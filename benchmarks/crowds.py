"""Stores with too many runs to start one by one. A few real runs are made, and SQL copies their rows."""

import asyncio
import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Job
from benchmarks.harness.child import Figures, expect
from benchmarks.harness.findings import Finding, at_most, row
from benchmarks.waiting import bodies, boot, parked, resident_mib, start_all, until_all
from benchmarks.workloads import batches
from perdure import Runtime, Status, workflow

ORIGINALS = 10
NAP = 2.0
"""Seconds: long enough for the originals' runtime to close before they are due."""


@workflow
async def napping(number: int) -> int:
    await asyncio.sleep(NAP)
    bodies["woken"] += 1
    return number


def multiply(store: str, runs: int) -> None:
    """Copies the store's runs in turn, each with its rows in every table, until there are so many."""
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -200000")
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = [name for _, name, *_ in db.execute(f"PRAGMA table_info({table})")]
            if (key := "seq" if table == "perdure_runs" else "run") not in columns:
                continue
            seq = f"{key} + shift"
            id = f"printf('run-%07d', {seq} - 1)"
            changed = {key: seq} | ({"id": id} if key == "seq" else {})
            paths = ", ".join(f"'$.{name}', {value}" for name, value in changed.items())
            changed["doc"] = f"json_replace(doc, {paths})"
            db.execute(
                f"""WITH RECURSIVE shifts (shift) AS (
                    SELECT :step UNION ALL SELECT shift + :step FROM shifts WHERE shift + :step < :runs),
                originals AS MATERIALIZED (SELECT * FROM {table})
                INSERT INTO {table} SELECT {", ".join(changed.get(name, name) for name in columns)}
                FROM shifts CROSS JOIN originals WHERE {seq} <= :runs""",
                {"step": ORIGINALS, "runs": runs},
            )
    os.sync()


async def build(store: str, runs: int, due: bool) -> Figures:
    """The perdure that will be measured makes the originals, so the store is in its own format."""
    definition = napping if due else parked
    async with Runtime([definition], store=store) as rt:
        await start_all(rt, definition, ORIGINALS)
        await until_all(rt, definition, Status.WAITING, ORIGINALS)
    due_at = time.monotonic() + NAP
    multiply(store, runs)
    async with Runtime(store=store) as rt:
        expect((await rt.counts())[Status.WAITING], runs, "the waiting runs")
    if due:
        await asyncio.sleep(due_at - time.monotonic())
    return {}


def spread(runs: int, most: int) -> list[int]:
    """Numbers of runs from all over the store, with copies of every original among them."""
    return list(range(runs - 1, -1, -(runs // most // ORIGINALS * ORIGINALS + 1)))[:most]


async def hold(store: str, runs: int, woken: int) -> Figures:
    """Memory after loading more runs than may stay. They then finish, to show that copies are sound."""
    async with Runtime([parked], store=f"{store}.empty", max_resident=1000):
        empty = resident_mib()
    bodies.clear()
    async with Runtime([parked], store=store, max_resident=1000) as rt:
        numbers = spread(runs, woken)
        handles = [rt.get(f"run-{number:07}", of=parked) for number in numbers]
        for batch in batches(len(handles)):
            await asyncio.gather(*(handles[index].signal("unheeded") for index in batch))
            while bodies["entered"] < batch.stop:
                await asyncio.sleep(0.01)
        grown = resident_mib() - empty
        await asyncio.gather(*(run.signal("go", 1) for run in handles))
        results = [await run.result() for run in handles]
    expect(results, [number % ORIGINALS + 1 for number in numbers], "the woken runs' results")
    return {"mib": grown}


async def drain(store: str, runs: int) -> Figures:
    """From opening the runtime until the store holds every run's ending."""
    bodies.clear()
    began = time.perf_counter()
    async with Runtime([napping], store=store) as rt:
        while bodies["woken"] < runs:  # counting in the store all along would slow what is timed
            await asyncio.sleep(0.02)
        await until_all(rt, napping, Status.COMPLETED, runs)
        seconds = time.perf_counter() - began
        numbers = spread(runs, 100)
        results = [await rt.get(f"run-{number:07}", of=napping).result() for number in numbers]
    expect(results, [number % ORIGINALS for number in numbers], "the results")
    return {"seconds": seconds}


@row("million", "tuning")
def million(bench: Bench) -> Iterator[Finding]:
    runs, full, empty = bench.size(1_000_000, least=ORIGINALS), bench.sqlite(), bench.sqlite()
    bench.run(Job(build, store=full, runs=runs, due=False))
    bench.run(Job(boot, store=empty))  # so that neither side pays for making the tables
    sides = {"parked": Job(boot, store=full), "empty": Job(boot, store=empty)}
    boots = bench.compare(sides, repeats=2 * bench.repeats - 1).of("ms")
    yield Finding(f"boot over {runs:,} parked runs", "ms", boots, at_most(1.5, aim=1), ("parked", "empty"))
    memory = bench.compare({"perdure": Job(hold, store=full, runs=runs, woken=3000, once=True)}).of("mib")
    yield Finding(f"{runs:,} parked runs, memory above an empty runtime", "MiB", memory, at_most(50))
    os.remove(full)  # it takes about a gigabyte


@row("due", "tuning")
def due(bench: Bench) -> Iterator[Finding]:
    runs, sides = bench.size(100_000, least=ORIGINALS), {}
    for side, release in {"perdure": False, "release": True}.items():
        bench.run(Job(build, release=release, store=(store := bench.sqlite()), runs=runs, due=True))
        sides[side] = Job(drain, release=release, once=True, store=store, runs=runs)
    title = f"waking and finishing {runs:,} runs that are due at once"
    yield Finding(title, "s", bench.compare(sides).of("seconds"), at_most(0.5), ("perdure", "release"))
