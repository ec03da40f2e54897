"""How long the migration of a large store of release 0.1 takes. Nobody can write to the store meanwhile."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import AsyncIterator, Iterator

import asyncpg

from benchmarks import crowds
from benchmarks.crowds import ORIGINALS
from benchmarks.harness.bench import Bench, Job
from benchmarks.harness.child import Figures, expect
from benchmarks.harness.findings import Finding, row
from benchmarks.waiting import parked, until_all
from perdure import Runtime, Status

# PostgreSQL's documents are changed as text, since its JSON types would respell them.
_MULTIPLY = """
    INSERT INTO perdure_runs (seq, id, workflow, definition, status, created_at, finished_at, doc)
    SELECT copy, new_id, workflow, definition, status, created_at, finished_at,
        replace(replace(doc, '"seq":' || seq || ',', '"seq":' || copy || ','), id, new_id)
    FROM copies JOIN perdure_runs ON seq = original, concat('run-', lpad(number::text, 7, '0')) AS new_id;
    INSERT INTO perdure_log (run, position, doc)
    SELECT copy, position, replace(doc, '"run":' || run || ',', '"run":' || copy || ',')
    FROM copies JOIN perdure_log ON run = original
"""


@contextlib.asynccontextmanager
async def _connected(store: str) -> AsyncIterator[asyncpg.Connection]:
    settings = {"search_path": store.rpartition("schema=")[2]}
    connection = await asyncpg.connect(store.partition("?")[0], server_settings=settings)
    try:
        yield connection
    finally:
        await connection.close()


async def _multiply_on_postgres(store: str, runs: int) -> None:
    async with _connected(store) as connection:
        await connection.execute(
            f"""CREATE TEMPORARY TABLE copies AS
            SELECT number, seq AS original, (SELECT max(seq) FROM perdure_runs) + number AS copy
            FROM generate_series({ORIGINALS}, {runs - 1}) AS number
            JOIN perdure_runs ON id = 'run-' || lpad((number % {ORIGINALS})::text, 7, '0');
            {_MULTIPLY}"""
        )
        for statement in "VACUUM ANALYZE perdure_runs", "CHECKPOINT":
            await connection.execute(statement)


async def _format_of(store: str) -> int:
    query = "SELECT version FROM perdure_schema"
    if store.startswith("postgres"):
        async with _connected(store) as connection:
            return int(await connection.fetchval(query))
    with contextlib.closing(sqlite3.connect(store)) as db:
        return int(db.execute(query).fetchone()[0])


async def build(store: str, runs: int) -> Figures:
    """The runs with an even number have completed, and the others wait."""
    async with Runtime([parked], store=store) as rt:
        for number in range(ORIGINALS):
            run = await rt.start(parked.options(id=f"run-{number:07}"), number)
            if number % 2 == 0:
                await run.signal("go", 1)
                await run.result()
        await until_all(rt, parked, Status.WAITING, ORIGINALS // 2)
    if store.startswith("postgres"):
        await _multiply_on_postgres(store, runs)
    else:
        crowds.multiply(store, runs)
    return {}


async def check(store: str, runs: int) -> None:
    async with Runtime([parked], store=store) as rt:
        counts = await rt.counts()
        found = counts[Status.COMPLETED], counts[Status.WAITING]
        expect(found, (runs - runs // 2, runs // 2), "the completed runs and the waiting ones")
        numbers = crowds.spread(runs, 100)
        handles = {number: rt.get(f"run-{number:07}", of=parked) for number in numbers}
        await asyncio.gather(*(run.signal("go", 1) for number, run in handles.items() if number % 2))
        results = [await run.result() for run in handles.values()]
    expect(results, [number % ORIGINALS + 1 for number in numbers], "the results")


async def migrate(store: str, runs: int) -> Figures:
    expect(await _format_of(store), 1, "the store's format")
    client, began = Runtime(store=store), time.perf_counter()
    async with client:
        seconds = time.perf_counter() - began
        tallied = (await client.stats())[parked.name].counts[Status.COMPLETED]
    expect(tallied, runs - runs // 2, "the completed runs that the migration has tallied")
    await check(store, runs)
    return {"seconds": seconds}


@row("migration", "operating")
def migration(bench: Bench) -> Iterator[Finding]:
    runs = bench.size(100_000, least=ORIGINALS)
    for kind, new_store in ("SQLite", bench.sqlite), ("PostgreSQL", bench.postgres):
        bench.run(Job(build, release=True, store=(store := new_store()), runs=runs))
        samples = bench.compare({"perdure": Job(migrate, once=True, store=store, runs=runs)})
        yield Finding(f"migrating {runs:,} runs from format 1, on {kind}", "s", samples.of("seconds"))
