"""Starts and signals that commit with the application's own transaction."""

import asyncio
import contextlib
import os
import sqlite3

import asyncpg
import pytest
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import async_sessionmaker

from perdure import (
    BlockingRuntime,
    Duplicate,
    Encrypted,
    Invalid,
    Machine,
    NotFound,
    NotStarted,
    On,
    Plugin,
    Runtime,
    State,
    Unsupported,
    receive,
    workflow,
)
from perdure.plugins import debounce, unique
from tests.sql.applications import Application, execute
from tests.waiting import eventually

AWKWARD = "100% 'sure'? :name $1 \\ \0 é"
WRITE = "INSERT INTO ledger VALUES (1)"
DOOR = Machine("door", [State("shut", On("open", to="ajar")), State("ajar")])


class Declined(Exception):
    pass


@workflow
async def collect(first: str, more: int = 0) -> list[str]:
    return [first, *[await receive("word", str) for _ in range(more)]]


def outbox(app):
    return app.query("SELECT run_id, refused_at IS NOT NULL FROM perdure_outbox")


async def committed_elsewhere(app, definition, *args):
    """As a process does that dies right after its commit."""
    async with app.async_session() as session, Runtime([definition], store=app.store, worker=False) as rt:
        await execute(session, WRITE)
        await rt.within(session).start(definition, *args)


async def test_each_async_driver_starts_and_signals_only_if_it_commits(async_app):
    async def place(id):
        await execute(transaction, WRITE)
        await rt.within(transaction).start(collect.options(id=id), AWKWARD, 1)
        await rt.within(transaction).signal(id, "word", id)

    async with Runtime([collect], store=async_app.store) as rt:
        with pytest.raises(Declined):
            async with async_app.begin() as transaction:
                await place("dropped")
                raise Declined
        async with async_app.begin() as transaction:
            await place("it's kept?")
        assert await rt.get("it's kept?").result(timeout=30) == [AWKWARD, "it's kept?"]
        with pytest.raises(Invalid, match="no open transaction"):
            await rt.within(transaction).start(collect, "late")
        assert [info.id async for info in rt.runs()] == ["it's kept?"]
    assert (async_app.ledger, outbox(async_app)) == ([1], [])


def test_each_sync_driver_starts_and_signals_only_if_it_commits(sync_app):
    def place(id):
        execute(transaction, WRITE)
        run = rt.within(transaction).start(collect.options(id=id), AWKWARD, 1)
        rt.within(transaction).signal(id, "word", id)
        return run

    with BlockingRuntime([collect], store=sync_app.store) as rt:
        with pytest.raises(Declined), sync_app.begin() as transaction:
            dropped = place("dropped")
            raise Declined
        with sync_app.begin() as transaction:
            kept = place("kept")
        assert kept.result(timeout=30) == [AWKWARD, "kept"]
        with pytest.raises(NotFound):
            dropped.info()
        with pytest.raises(Invalid, match="no open transaction"):
            rt.within(transaction).start(collect, "late")
        assert [info.id for info in rt.runs()] == ["kept"]
    assert (sync_app.ledger, outbox(sync_app)) == ([1], [])


async def test_a_worker_finds_by_itself_what_another_process_has_committed(app):
    await committed_elsewhere(app, collect, "alone")
    async with Runtime([collect], store=app.store) as rt:

        async def done():
            return (await rt.counts())["completed"]

        assert await eventually(done) == 1


async def test_the_node_that_wrote_an_entry_applies_it_unasked(app):
    async with Runtime([collect], store=app.store, worker=False) as rt:
        async with app.async_session() as session:
            await rt.within(session).start(collect, "soon")
        await eventually(lambda: app.query("SELECT id FROM perdure_runs"))


async def first_of(items):
    async with contextlib.aclosing(items):
        return await anext(items)


async def test_after_the_commit_each_call_finds_the_run_with_no_worker_up(app):
    calls = {
        "info": lambda run: run.info(),
        "events": lambda run: run.events(),
        "steps": lambda run: run.steps(),
        "history": lambda run: run.history(),
        "signal": lambda run: run.signal("word", "x"),
        "pause": lambda run: run.pause(),
        "cancel": lambda run: run.cancel(force=True),
        "watch": lambda run: first_of(run.watch()),
    }
    async with Runtime(store=app.store) as client:
        for name, call in calls.items():
            await committed_elsewhere(app, collect.options(id=name), name)
            assert outbox(app) == [(name, False)]
            await call(client.get(name))
        await committed_elsewhere(app, collect.options(id="result"), "")
        with pytest.raises(TimeoutError):
            await client.get("result").result(timeout=0)
        with pytest.raises(NotFound):
            await client.get("never").info()


async def test_entries_apply_once_and_in_order_though_several_nodes_drain_them(app):
    words = [f"{number:03}" * 300 for number in range(200)]  # more than one commit takes
    async with Runtime([collect], store=app.store) as one, Runtime([collect], store=app.store) as two:
        async with app.async_session() as session:
            await one.within(session).start(collect.options(id="a", signal=("word", "early")), "", 202)
            for word in words:
                await one.within(session).signal("a", "word", word)
            await two.within(session).signal("a", "word", "once", id="m")
            await two.within(session).signal("a", "word", "twice", id="m")
        results = await asyncio.gather(one.get("a").result(timeout=30), two.get("a").result(timeout=30))
    assert results == [["", "early", *words, "once"]] * 2


async def test_a_later_call_on_the_same_node_does_not_overtake_an_entry(app):
    async with Runtime([collect], store=app.store) as rt:
        run = await rt.start(collect, "a", 2)
        async with app.async_session() as session:
            await rt.within(session).signal(run.id, "word", "b")
            await rt.within(session).start(collect.options(id="taken"), "first")
        await run.signal("word", "c")
        assert await run.result(timeout=30) == ["a", "b", "c"]
        assert not (await rt.start(collect.options(id="taken"), "first")).created


async def test_a_repeated_id_joins_its_run_however_the_arguments_are_spelled(app):
    async with Runtime([collect], store=app.store) as rt:
        for args, created in ((["a"], True), (["a"], False), (["a", 0], False)):
            async with app.async_session() as session:
                run = await rt.within(session).start(collect.options(id="same"), *args)
            assert (run.created, await run.result(timeout=30)) == (created, ["a"])
    assert outbox(app) == []


async def test_a_refused_entry_is_kept_and_logged_and_holds_up_no_other(app, caplog):
    async with Runtime([collect], store=app.store) as rt:
        await (await rt.start(collect.options(id="done"), "a")).result()
        async with app.async_session() as session:
            clashing = await rt.within(session).start(collect.options(id="done"), "b")
            await rt.within(session).signal("done", "word", "late")
            await rt.within(session).signal("nobody", "word", "lost")
            sound = await rt.within(session).start(collect, "c")
        assert await sound.result(timeout=30) == ["c"]
        for call in (clashing.result, clashing.info, clashing.cancel):
            with pytest.raises(Duplicate, match="other arguments"):
                await call()
        assert await rt.get("done").result() == ["a"]
        assert {name: each.refused_entries for name, each in (await rt.stats()).items()} == {
            "": 1,
            "collect": 2,
        }
    assert sorted(outbox(app)) == [("done", True), ("done", True), ("nobody", True)]
    errors = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    for error, reason in zip(errors, ("other arguments", "is completed", "no run 'nobody'"), strict=True):
        assert reason in error
    async with Runtime([collect], store=app.store, retention=0.01):
        await eventually(lambda: not outbox(app))


async def test_an_entry_that_is_larger_than_a_page_of_the_outbox_is_applied(app):
    await committed_elsewhere(app, collect.options(id="large"), "x" * 300_000)
    async with Runtime(store=app.store) as client:
        await asyncio.wait_for(client.get("large").info(), 10)
    assert outbox(app) == []


async def test_a_damaged_entry_holds_up_no_other(app):
    await committed_elsewhere(app, collect.options(id="torn"), "a")
    app.query("UPDATE perdure_outbox SET doc = '{'")
    await committed_elsewhere(app, collect.options(id="whole"), "b")
    async with Runtime([collect], store=app.store) as rt:
        assert await rt.get("whole").result(timeout=30) == ["b"]
    assert outbox(app) == [("torn", True)]


async def test_plugins_and_the_codec_run_at_the_call_and_options_are_kept(app):
    async def label(start, proceed):
        return await proceed(start.with_labels({"by": "plugin"}))

    options = {"plugins": [Plugin("label", around_start=label)], "codec": Encrypted(os.urandom(32))}
    async with Runtime([collect, DOOR], store=app.store, **options) as rt:
        async with app.async_session() as session:
            later = await rt.within(session).start(collect.options(delay=3600), "secret")
            door = await rt.within(session).start("door", {"colour": "secret"})
            assert "secret" not in str((await execute(session, "SELECT doc FROM perdure_outbox")).all())
        info = await later.info()
        assert (info.labels, info.status) == ({"by": "plugin"}, "pending")
        assert (await door.send("open", queue=True)).state == "ajar"
        assert (await door.data()).data == {"colour": "secret"}


@pytest.mark.parametrize(
    ("field", "definition", "plugins"),
    [
        ("key", collect.options(key="k"), []),
        ("unique", collect, [unique()]),
        ("debounce", collect, [debounce(period=1)]),
    ],
)
async def test_what_only_the_store_can_decide_is_unsupported(sqlite_url, field, definition, plugins):
    app = Application(sqlite_url)
    async with Runtime([collect], store=app.store, plugins=plugins) as rt, app.async_session() as session:
        with pytest.raises(Unsupported, match=f"cannot have {field}"):
            await rt.within(session).start(definition, "a")
    assert outbox(app) == []


async def test_another_database_is_refused_and_its_transaction_goes_on(app, tmp_path, cluster):
    name = f"other_{tmp_path.name.lower()[-12:]}"
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as file:
        server = await asyncpg.connect(cluster.url)
        await server.execute(f"CREATE DATABASE {name}")
        await server.close()
        server = await asyncpg.connect(cluster.url, database=name)
        file.execute("BEGIN")
        async with Runtime([collect], store=app.store) as rt, server.transaction():
            for other in (file, server):
                with pytest.raises(Invalid, match="another database"):
                    await rt.within(other).start(collect, "a")
            assert await server.fetchval("SELECT 1") == 1
        await server.close()


async def test_a_restart_of_the_server_leaves_it_the_same_database(own_cluster):
    app = Application(own_cluster.new_store())
    async with Runtime([collect], store=app.store) as rt:
        for restart in (False, True):
            if restart:
                await asyncio.to_thread(own_cluster.restart)
            async with app.async_session() as session:
                run = await rt.within(session).start(collect, "a")
            assert await run.result(timeout=30) == ["a"]


async def test_what_is_no_open_transaction_is_refused(app):
    async with Runtime([collect], store=app.store) as rt:
        async with (
            app.async_engine(isolation_level="AUTOCOMMIT").begin() as autocommitting,
            async_sessionmaker(app.async_engine())() as unbegun,
        ):
            for given in (autocommitting, unbegun):
                with pytest.raises(Invalid, match="no open transaction"):
                    await rt.within(given).start(collect, "a")
        with pytest.raises(Invalid, match=r"must be a session or a connection .* got a Engine"):
            await rt.within(app.engine()).start(collect, "a")
        async with app.async_session() as session:
            with pytest.raises(Invalid, match="wrong arguments"):
                await rt.within(session).start(collect)
    async with app.async_session() as session:
        with pytest.raises(NotStarted):
            await rt.within(session).start(collect, "a")
        with pytest.raises(Invalid, match="asynchronous"):
            BlockingRuntime(store=app.store).within(session)
    assert outbox(app) == []


def test_a_scoped_session_stands_for_its_session_and_a_savepoint_takes_its_entries_back(app):
    session = orm.scoped_session(orm.sessionmaker(app.engine()))
    with BlockingRuntime([collect], store=app.store) as rt:
        execute(session, WRITE)
        with pytest.raises(Declined), session.begin_nested():
            rt.within(session).start(collect, "dropped")
            raise Declined
        run = rt.within(session).start(collect, "kept")
        session.commit()
        assert run.result(timeout=30) == ["kept"]
        assert len(list(rt.runs())) == 1


def test_a_store_that_is_no_sql_database_is_unsupported():
    with pytest.raises(Unsupported, match="transactions"):
        Runtime(store="memory://").within(object())


async def test_the_store_may_be_given_as_sqlalchemys_url(sqlite_url):
    engine = Application(sqlite_url).async_engine()
    async with Runtime([collect], store=str(engine.url)) as rt:
        async with engine.begin() as connection:
            run = await rt.within(connection).start(collect, "a")
        assert await run.result(timeout=30) == ["a"]


async def test_a_role_with_the_documented_rights_can_start_runs(postgres_url):
    app = Application(postgres_url)
    role = f"app_of_{app.schema}"
    async with Runtime([collect], store=app.store) as rt:
        app.query(f"CREATE ROLE {role}")
        for right in (
            f"USAGE ON SCHEMA {app.schema}",
            "USAGE ON perdure_outbox_numbers",
            "INSERT ON perdure_outbox",
        ):
            app.query(f"GRANT {right} TO {role}")
        async with app.async_session() as session:
            await execute(session, f"SET LOCAL ROLE {role}")
            run = await rt.within(session).start(collect, "a")
        assert await run.result(timeout=30) == ["a"]


async def test_an_open_transaction_holds_up_nothing_on_postgres(postgres_url):
    app = Application(postgres_url)
    async with Runtime([collect], store=app.store) as rt:
        waiting = await rt.start(collect, "a", 2)
        async with app.async_session() as slow:
            await rt.within(slow).signal(waiting.id, "word", "slow")
            held = await rt.within(slow).start(collect.options(id="both"), "b")
            locks = "SELECT DISTINCT relation::regclass::text FROM pg_locks WHERE pid = pg_backend_pid()"
            locked = {name for (name,) in await execute(slow, locks) if name and "perdure" in name}
            assert locked and all(name.startswith("perdure_outbox") for name in locked)
            async with app.async_session() as quick:
                await rt.within(quick).signal(waiting.id, "word", "quick")
                same = await rt.within(quick).start(collect.options(id="both"), "b")
            assert await same.result(timeout=30) == ["b"]
        assert await waiting.result(timeout=30) == ["a", "quick", "slow"]
        assert await held.result(timeout=30) == ["b"]
