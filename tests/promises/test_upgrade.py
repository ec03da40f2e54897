"""Who migrates a store of format 1, and what becomes of a process of that format afterwards."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
import time

import asyncpg
import pytest

from perdure import NotFound, Runtime, Unavailable, WrongState
from perdure.tooling import lending
from perdure.tooling.replay_check import rehearse
from tests.promises import program as p
from tests.promises.record import STORED
from tests.promises.test_stored import restore_postgres
from tests.waiting import eventually


class OldStore:
    """With `sql`, a test writes as a process of 0.1 does."""

    def __init__(self, url):
        self.url = url

    async def sql(self, statement, as_a_commit=False):
        if not self.url.startswith("postgres"):
            with contextlib.closing(sqlite3.connect(self.url, isolation_level=None, timeout=30)) as db:
                return db.execute(statement).fetchall()
        settings = {"search_path": "perdure", "application_name": "perdure commit perdure" * as_a_commit}
        connection = await asyncpg.connect(self.url, server_settings=settings)
        try:
            return [tuple(row) for row in await connection.fetch(statement)]
        finally:
            await connection.close()

    async def format(self):
        return (await self.sql("SELECT version FROM perdure_schema"))[0][0]

    async def add_worker(self):
        row = json.dumps({"id": "old", "expires": time.time() + 3600, "lease": 3600.0, "definitions": []})
        await self.sql(f"INSERT INTO perdure_nodes (id, doc) VALUES ('old', '{row}')")


@pytest.fixture(params=["sqlite", "postgres"])
def script(request):
    cluster = request.getfixturevalue("cluster") if request.param == "postgres" else None
    return (STORED / f"1.{request.param}.sql").read_text(encoding="utf-8"), cluster


@pytest.fixture
async def old(script, tmp_path):
    text, cluster = script
    if cluster is not None:
        return OldStore(await restore_postgres(text, cluster))
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as db:
        db.executescript(text)
    return OldStore(str(tmp_path / "store.db"))


async def test_looking_migrates_nothing_and_the_first_write_does(old):
    checked = [each async for each in rehearse(Runtime(p.DEFINITIONS, store=old.url))]
    assert checked and not any(each.fault for each in checked)
    async with lending.as_guest(Runtime(store=old.url)) as rt:
        counts = await rt.counts()
        with pytest.raises(NotFound):
            await rt.get("nobody").info()
        with pytest.raises(WrongState, match="has been migrated"):
            await rt.stats()
        assert await old.format() == 1
        await rt.get("signal").signal("go", 1)
        assert await old.format() == 2 and await rt.counts() == counts
        finished = sum(each.counts["completed"] for each in (await rt.stats()).values())
        assert finished == counts["completed"] > 0


async def test_beside_old_workers_only_a_worker_migrates_and_it_locks_them_out(old):
    await old.add_worker()
    async with Runtime(store=old.url) as client:
        with pytest.raises(Unavailable, match="start a worker of this release"):
            await client.get("signal").signal("go", 1)
        assert await old.format() == 1
        async with Runtime(p.DEFINITIONS, store=old.url, resources=[p.Era(past=False)]):
            await client.get("signal").signal("go", 1)
            assert await client.get("signal").result(timeout=30)

            async def evicted():
                return not await old.sql("SELECT id FROM perdure_nodes WHERE id = 'old'")

            await eventually(evicted)
    for table, key in [("runs", "id"), ("nodes", "id"), ("notes", "name")]:
        update = (
            f"UPDATE perdure_{table} SET doc = column2 FROM (VALUES ('x', '')) AS given WHERE {key} = column1"
        )
        with pytest.raises((sqlite3.Error, asyncpg.PostgresError), match=r"ambiguous|upgrade perdure"):
            await old.sql(update, as_a_commit=True)
    columns = "seq, id, workflow, definition, status, created_at, doc"
    with pytest.raises((sqlite3.Error, asyncpg.PostgresError), match="upgrade perdure"):
        await old.sql(
            f"INSERT INTO perdure_runs ({columns}) VALUES (999, 'x', 'w', 'w@1', 'pending', 0, '')", True
        )


KILLED_BEFORE_ITS_COMMIT = """
import asyncio, os, signal, sys
from perdure import Runtime
from perdure.storage.postgres import store as postgres
from perdure.storage.sqlite import store as sqlite

def on_sqlite(db, path, migrate=sqlite.migrate):
    db.execute("PRAGMA cache_size = 1")  # so that the changes reach the disk, as a large store's do
    migrate(db, path)
    os.kill(os.getpid(), signal.SIGKILL)

async def on_postgres(connection, address, migrate=postgres.migrate):
    await migrate(connection, address)
    os.kill(os.getpid(), signal.SIGKILL)

sqlite.migrate, postgres.migrate = on_sqlite, on_postgres
asyncio.run(Runtime(store=sys.argv[1]).__aenter__())
"""


async def test_a_migration_that_is_killed_changes_nothing_and_the_next_is_whole(old):
    runs = await old.sql("SELECT * FROM perdure_runs ORDER BY seq")
    killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_ITS_COMMIT, old.url], timeout=60)
    assert killed.returncode == -signal.SIGKILL
    assert await old.format() == 1
    assert await old.sql("SELECT * FROM perdure_runs ORDER BY seq") == runs
    update = (
        "UPDATE perdure_runs SET id = column2 FROM (VALUES ('failed', 'failed')) AS given WHERE id = column1"
    )
    await old.sql(update, as_a_commit=True)
    async with Runtime(store=old.url) as rt:
        assert await old.format() == 2
        assert len([info async for info in rt.runs(order="updated")]) == len(runs)
        assert (await rt.stats())["quick"].counts["completed"] == 2
