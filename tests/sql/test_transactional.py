"""A transactional step's writes happen once, and the log agrees with the database on whether they did."""

import asyncio
import contextlib
import functools
import os
import sqlite3
import threading
from datetime import date
from pathlib import Path

import aiosqlite
import pytest
from django.db import transaction
from sqlalchemy.ext.asyncio import async_sessionmaker

from perdure import (
    Cancelled,
    Catch,
    Encrypted,
    Invalid,
    Machine,
    On,
    Permanent,
    Plugin,
    Retry,
    Runtime,
    State,
    StepTimeout,
    current,
    emit,
    receive,
    sim,
    step,
    workflow,
)
from perdure.execution.transactions import CREATE_TABLE
from perdure.sql import transactional
from perdure.testing import VirtualRuntime
from tests.sql.applications import Application, execute
from tests.stage import HOUR, ONCE, failure_of, logged, waits_on
from tests.waiting import eventually

QUICKLY = Retry(attempts=3, delay=0)
WRITE = "INSERT INTO ledger VALUES (250)"
DAY = date(2030, 1, 2)


def calling(called):
    @workflow(name="calling")
    async def body() -> object:
        return await called()

    return body


@contextlib.asynccontextmanager
async def running(app, definition, *beside, **options):
    async with Runtime([definition, *beside], store=app.store, shutdown_grace=0, **options) as rt:
        yield await rt.start(definition.options(id="run"))


async def statuses(run):
    return [each.status for each in await run.steps()]


def debit_of(app, **options):
    @step(**options)
    @transactional(app.async_session)
    async def debit(session) -> int:
        await execute(session, WRITE)
        return 250

    return debit


async def _lose_the_reply(context, proceed):
    await proceed()
    raise ConnectionResetError("after the commit")


LOSSY = Plugin("lossy", around_step=_lose_the_reply)


async def survives_each_kind_of_failure(app, debit, calls):
    """Its first attempt fails before the commit, and its second after it."""

    async def lose_the_second_reply(context, proceed):
        return await (_lose_the_reply(context, proceed) if context.attempt == 2 else proceed())

    @workflow
    async def paying() -> list[str]:
        with contextlib.suppress(Permanent):
            await debit(0)
        return [repr(await debit(cents=250))]

    async with running(app, paying, plugins=[Plugin("lossy", around_step=lose_the_second_reply)]) as run:
        assert await run.result(timeout=30) == [repr((DAY, "100% :a ? \0"))]
    assert (calls, app.ledger) == ([0, 250, 250], [250])
    assert sorted(app.query("SELECT run_id, result IS NULL FROM perdure_step_results")) == [
        ("run", False),
        ("run", True),
    ]


def after_the_write(calls, cents):
    calls.append(cents)
    if not cents or current().attempt == 1:
        raise OSError("before the commit") if cents else Permanent("declined")
    return DAY, "100% :a ? \0"


async def test_each_async_driver_writes_once(async_app):
    @step(retry=QUICKLY)
    @transactional(async_app.begin)
    async def debit(connection, cents: int) -> tuple[date, str]:
        await execute(connection, f"INSERT INTO ledger VALUES ({cents})")
        return after_the_write(calls, cents)

    await survives_each_kind_of_failure(async_app, debit, calls := [])


async def test_each_sync_driver_writes_once(sync_app):
    @step(retry=QUICKLY)
    @transactional(sync_app.begin)
    def debit(connection, cents: int) -> tuple[date, str]:
        execute(connection, f"INSERT INTO ledger VALUES ({cents})")
        return after_the_write(calls, cents)

    await survives_each_kind_of_failure(sync_app, debit, calls := [])


async def test_djangos_atomic_is_a_begin(sqlite_url):
    app = Application(sqlite_url)
    alias, used = app.django_alias(), []

    @step
    @transactional(lambda: transaction.atomic(alias))
    def debit(connection) -> None:
        execute(connection, WRITE)
        connection.inc_thread_sharing()
        used.append(connection)

    async with running(app, calling(debit)) as run:
        await run.result(timeout=30)
    await asyncio.to_thread(used.pop().close)
    assert app.ledger == [250]


@pytest.mark.parametrize("executor", [None, "remote"])
async def test_a_stored_result_wins_over_the_last_attempts_failure(app, executor):
    debit, codec = debit_of(app, retry=ONCE, executor=executor), Encrypted(os.urandom(32))
    async with running(app, calling(debit), debit, plugins=[LOSSY], codec=codec) as run:
        assert await run.result(timeout=30) == 250
    [(stored,)] = app.query("SELECT result FROM perdure_step_results")
    assert app.ledger == [250] and stored.startswith(f'"{codec.key_ids[0]}:')


@pytest.mark.parametrize("executor", [None, "remote"])
async def test_a_cancel_between_attempts_finds_the_stored_result(app, executor):
    debit = debit_of(app, retry=Retry(delay=HOUR, max_delay=HOUR), executor=executor)
    async with running(app, calling(debit), debit, plugins=[LOSSY]) as run:
        await logged(run, "step_retrying")
        await run.cancel()
        with pytest.raises(Cancelled):
            await run.result(timeout=30)
        assert (await statuses(run), app.ledger) == (["completed"], [250])


async def test_a_cancel_after_a_restart_finds_the_stored_result(app):
    async def hang(context, proceed):
        await proceed()
        hanging.set()
        await asyncio.Event().wait()

    paying, hanging = calling(debit_of(app)), asyncio.Event()
    async with running(app, paying, plugins=[Plugin("hang", around_step=hang)]):
        await eventually(hanging.is_set)  # aiosqlite leaks a connection that is cancelled while it opens
        assert app.ledger == [250]
    async with Runtime(store=app.store) as client:
        await client.get("run").cancel()
    async with running(app, paying) as run:
        with pytest.raises(Cancelled):
            await run.result(timeout=30)
        assert (await statuses(run), app.ledger) == (["completed"], [250])


class Stuck:
    """A step whose first call stands still until it is let go, before its transaction or inside it."""

    def __init__(self, app, **options):
        self.entered, self.go, self.left = threading.Event(), threading.Event(), threading.Event()

        @contextlib.contextmanager
        def begin():
            with contextlib.ExitStack() as stack:
                if not self.entered.is_set():
                    stack.callback(self.left.set)
                if app.on_sqlite:  # inside, it would keep the whole file locked
                    self._stand_still()
                yield stack.enter_context(app.connection())

        @step(**options)
        @transactional(begin)
        def debit(connection) -> str:
            execute(connection, WRITE)
            return "late" if self._stand_still() else "timely"

        app.query(CREATE_TABLE)
        self.debit = debit

    def _stand_still(self):
        if self.entered.is_set():
            return False
        self.entered.set()
        return self.go.wait(30)

    async def let_go(self):
        self.go.set()
        await eventually(self.left.is_set)


async def test_a_thread_that_a_timeout_left_behind_cannot_commit_until_a_retry(app):
    stuck = Stuck(app, retry=ONCE, timeout=0.5)
    async with running(app, calling(stuck.debit)) as run:
        assert isinstance((await failure_of(run)).__cause__, StepTimeout)
        await stuck.let_go()
        assert app.ledger == []
        await run.retry()
        assert (await run.result(timeout=30), app.ledger) == ("timely", [250])


async def test_a_thread_that_outlasts_the_next_attempt_rolls_back(app):
    stuck = Stuck(app, retry=QUICKLY, timeout=0.5)
    async with running(app, calling(stuck.debit)) as run:
        assert await run.result(timeout=30) == "timely"
        await stuck.let_go()
    assert app.ledger == [250]


@pytest.mark.parametrize(
    "options", [{}, {"wait_on_cancel": False}, {"wait_on_cancel": False, "executor": "remote"}], ids=str
)
async def test_a_thread_that_a_cancel_left_behind_cannot_commit(app, options):
    stuck = Stuck(app, **options)

    @workflow
    async def impatient() -> None:
        call = asyncio.create_task(stuck.debit())
        await receive("enough")
        call.cancel()
        await asyncio.wait([call])

    async with running(app, impatient, stuck.debit) as run:
        await eventually(stuck.entered.is_set)
        await run.signal("enough")
        await run.result(timeout=30)
        await stuck.let_go()
        assert (await statuses(run), app.ledger) == (["cancelled"], [])


async def test_a_failure_waits_until_the_database_can_be_asked(sqlite_url, caplog):
    app, down = Application(sqlite_url), True

    def begin():
        if down:
            raise ConnectionRefusedError("it is down")
        return app.async_session()

    @step(retry=ONCE)
    @transactional(begin)
    async def debit(session) -> None: ...

    async with running(app, calling(debit)) as run:
        await waits_on(run, "the database of step debit")
        await eventually(lambda: "cannot learn whether step 'debit' has committed" in caplog.text)
        down = False
        assert isinstance((await failure_of(run)).__cause__, ConnectionRefusedError)


async def test_a_rewind_keeps_it_unless_it_is_the_chosen_call(sqlite_url):
    app = Application(sqlite_url)
    debit = debit_of(app)

    @workflow
    async def twice() -> int:
        return await debit.options(name="first")() + await debit()

    async with running(app, twice) as run:
        await run.result(timeout=30)
        await run.rewind("step-1")
        assert (await run.result(timeout=30), app.ledger) == (500, [250] * 3)


async def test_a_machines_task_is_settled_when_it_fails_and_when_a_catch_cancels_it(sqlite_url):
    app = Application(sqlite_url)

    @step(retry=ONCE)
    @transactional(app.async_session)
    async def debit(session, data: dict) -> dict:
        await execute(session, WRITE)
        return {"paid": data["cents"]}

    @step(retry=ONCE)
    async def refuse() -> None:
        await eventually(lambda: len(app.ledger) == 2)
        raise ValueError

    patient = debit.options(name="patient", retry=Retry(delay=HOUR, max_delay=HOUR))
    paying = [On("pay", to="open", tasks=[debit]), On("both", to="open", tasks=[(patient, refuse)])]
    till = Machine("till", [State("open", *paying), State("shut")], catch=[Catch(ValueError, to="shut")])
    async with Runtime([till], store=app.store, plugins=[LOSSY]) as rt:
        run = await rt.start(till, {"cents": 250})
        await run.send("pay", queue=True)
        assert (await run.data()).data == {"cents": 250, "paid": 250}
        assert (await run.send("both")).state == "shut"
        await logged(run, "step_completed", 2)
    assert app.ledger == [250, 250]


@pytest.mark.parametrize("executor", [None, "remote"])
async def test_a_machines_retry_gets_past_the_tombstone(sqlite_url, executor):
    app, declines = Application(sqlite_url), [1, 2]

    @step(retry=ONCE, executor=executor)
    @transactional(app.async_session)
    async def debit(session) -> None:
        await execute(session, WRITE)
        if declines:
            raise OSError(declines.pop())

    till = Machine("till", [State("open", On("pay", to="shut", tasks=[debit])), State("shut", final=True)])
    async with running(app, till, debit) as run:
        await run.send("pay", queue=True, wait=False)
        for _ in range(2):
            assert isinstance((await failure_of(run)).__cause__, OSError)
            await run.retry()
        await run.result(timeout=30)
    assert app.ledger == [250]


@pytest.mark.parametrize("commits", [False, True])
async def test_a_machine_that_another_task_fails_settles_it_first_even_across_a_restart(sqlite_url, commits):
    app, begun, down, broken = Application(sqlite_url), asyncio.Event(), False, True

    def begin():
        if down:
            raise ConnectionRefusedError
        return app.async_session()

    @step
    @transactional(begin)
    async def debit(session) -> dict:
        await execute(session, WRITE)
        return {"paid": True}

    async def hang(context, proceed):
        if context.step != "debit":
            return await proceed()
        if commits:
            await proceed()
        begun.set()
        await asyncio.Event().wait()

    @step(retry=ONCE)
    async def refuse() -> None:
        nonlocal down
        if broken:
            down = await begun.wait()
            raise ValueError

    both = On("pay", to="shut", tasks=[(debit, refuse)])
    till = Machine("till", [State("open", both), State("shut", final=True)])
    async with running(app, till, plugins=[Plugin("hang", around_step=hang)]) as run:
        await run.send("pay", queue=True, wait=False)
        await logged(run, "step_failed")
        assert not (await run.info()).status.finished
    down = broken = False
    async with running(app, till) as run:
        assert isinstance((await failure_of(run)).__cause__, ValueError)
        assert await statuses(run) == ["completed" if commits else "cancelled", "failed"]
        assert app.query("SELECT result IS NOT NULL FROM perdure_step_results") == [(commits,)]
        await run.retry()
        assert (await run.result(timeout=30), app.ledger) == ({"paid": True}, [250])


async def test_steps_that_all_find_no_table_make_it_once_and_do_not_conflict(app):
    engine = app.async_engine(isolation_level="SERIALIZABLE")

    @step(retry=ONCE)
    @transactional(engine.begin)
    async def debit(connection) -> None:
        await execute(connection, WRITE)

    @workflow
    async def many() -> None:
        await asyncio.gather(*(debit() for _ in range(6)))

    async with running(app, many) as run:
        await run.result(timeout=30)
    assert app.ledger == [250] * 6


async def test_on_the_stores_own_file_it_writes_to_the_store_only_within_its_transaction(sqlite_url):
    app = Application(sqlite_url)
    other = calling(debit_of(app))

    @step(retry=ONCE)
    @transactional(app.async_session)
    async def place(session) -> str:
        rt = current().runtime
        for write in (lambda: rt.start(other), lambda: rt.get("run").signal("s"), rt.get("run").pause):
            with pytest.raises(Invalid, match="wait for itself"):
                await write()
        for number in range(1100):  # more than a mailbox holds
            await emit(number)
            await asyncio.sleep(0)
        return (await rt.within(session).start(other.options(id="other"))).id

    @workflow
    async def placing() -> str:
        return await place()

    async with Runtime([placing, other], store=app.store) as rt:
        assert await rt.get(await (await rt.start(placing)).result(timeout=30)).result(timeout=30) == 250


def misuses(app):
    async def write(session) -> None:
        await execute(session, WRITE)

    async def commit(connection) -> None:
        await connection.commit()

    async def unstorable(session) -> int:
        await write(session)
        return object()

    async def nested() -> None:
        await debit_of(app)()

    autocommitting = app.async_engine(isolation_level="AUTOCOMMIT")
    yield "no open transaction", transactional(async_sessionmaker(app.async_engine()))(write)
    yield "no open transaction", transactional(app.async_engine().connect)(write)
    yield "no open transaction", transactional(autocommitting.begin)(write)
    yield "must give a context manager", transactional(list)(write)
    yield "synchronous context manager", transactional(app.async_session)(lambda session: None)
    yield "must be a session or a connection", transactional(contextlib.nullcontext)(write)
    yield "ended its own transaction", transactional(app.aiosqlite)(commit)
    yield "the result of step", transactional(app.async_session)(unstorable)
    yield "no key of its own", nested
    yield "no key of its own", functools.partial(transactional(app.async_session)(write))


async def test_a_misuse_fails_the_step_at_once_and_writes_nothing(sqlite_url):
    app = Application(sqlite_url)
    for message, function in misuses(app):
        definition = calling(step(name="misused")(function))
        async with VirtualRuntime([definition]) as rt:
            failure = await failure_of(await rt.start(definition))
        assert isinstance(failure.__cause__, Invalid) and message in str(failure)
    assert app.ledger == []


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "sync_app",
    ["session on sqlite", "connection on postgres", "sqlite3 on sqlite", "psycopg on postgres"],
    indirect=True,
)
async def test_a_function_that_commits_by_itself_and_goes_on_is_not_repeated(sync_app, fails):
    @step(retry=QUICKLY)
    @transactional(sync_app.begin)
    def debit(connection) -> None:
        execute(connection, WRITE)
        connection.commit()
        execute(connection, "DELETE FROM ledger WHERE cents = 0")
        if fails:
            raise OSError

    async with running(sync_app, calling(debit)) as run:
        assert "ended its own transaction" in str(await failure_of(run))
    assert sync_app.ledger == [250]


@pytest.mark.parametrize("sync_app", ["django on sqlite", "django on postgres"], indirect=True)
async def test_a_function_that_commits_behind_djangos_back_is_not_repeated(sync_app):
    @step(retry=QUICKLY)
    @transactional(sync_app.begin)
    def debit(connection) -> None:
        execute(connection, WRITE)
        execute(connection, "COMMIT")

    async with running(sync_app, calling(debit)) as run:
        assert "ended its own transaction" in str(await failure_of(run))
    assert sync_app.ledger == [250]


@pytest.mark.parametrize("sync_app", ["sqlite3 on sqlite", "django on sqlite"], indirect=True)
async def test_an_attempt_that_sqlite_rolls_back_for_want_of_space_is_retried(sync_app):
    @step(retry=QUICKLY)
    @transactional(sync_app.begin)
    def debit(connection) -> int:
        execute(connection, WRITE)
        if current().attempt == 1:
            execute(connection, "PRAGMA max_page_count = 1")
            execute(connection, "INSERT INTO ledger VALUES (zeroblob(1000000))")
        return current().attempt

    async with running(sync_app, calling(debit)) as run:
        assert await run.result(timeout=30) == 2
    assert sync_app.ledger == [250]


async def test_a_begin_that_never_commits_is_refused_though_the_table_exists(sqlite_url):
    app = Application(sqlite_url)
    app.query(CREATE_TABLE)

    @step
    @transactional(lambda: aiosqlite.connect(app.store))
    async def debit(connection) -> None:
        await execute(connection, WRITE)

    async with running(app, calling(debit)) as run:
        assert "does not commit at its end" in str(await failure_of(run))


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: transactional(transaction.atomic()), "takes a function that begins"),
        (lambda: transactional(list)(step(len)), "goes under @step"),
        (lambda: transactional(list)(lambda: None), "first parameter"),
        (lambda: transactional(list)(lambda self, session: None), "first parameter"),
        (lambda: step(executor="process")(transactional(list)(execute)), "cannot have executor='process'"),
    ],
)
def test_a_wrong_definition_is_refused(define, message):
    with pytest.raises(Invalid, match=message):
        define()


async def test_outside_a_run_it_is_a_plain_transaction_and_a_stand_in_needs_no_database(sqlite_url):
    app = Application(sqlite_url)
    debit = debit_of(app)
    assert (await debit(), await debit(), app.ledger) == (250, 250, [250, 250])

    def decline():
        raise Permanent("declined")

    async with VirtualRuntime([paying := calling(debit)], steps={debit: decline}) as rt:
        assert "declined" in str(await failure_of(await rt.start(paying)))
    assert not app.query("SELECT 1 FROM sqlite_master WHERE name = 'perdure_step_results'")


def test_the_manual_gives_the_tables_definition():
    assert CREATE_TABLE in (Path(__file__).parents[2] / "docs" / "database.md").read_text(encoding="utf-8")


@pytest.fixture
def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.mark.parametrize("executor", [None, "remote"])
def test_under_simulated_faults_the_ledger_has_just_the_steps_that_the_logs_show_completed(
    executor, database
):
    def slowly(function):
        @functools.wraps(function)
        async def call(number):
            await asyncio.sleep(number % 3)
            await function(number)
            await asyncio.sleep(number % 4)
            if number % 2:
                raise ConnectionResetError

        return call

    @step(retry=Retry(attempts=2), timeout=3.5, executor=executor)
    @slowly
    @transactional(lambda: database)
    async def debit(connection, number: int) -> None:
        if number % 5 == 0:
            raise OSError
        connection.execute("INSERT INTO ledger VALUES (?)", [number])

    @workflow
    async def paying(number: int) -> None:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(number % 7 + 0.5):
                await debit(number)

    async def scenario(world):
        database.executescript(
            "DROP TABLE IF EXISTS ledger; DROP TABLE IF EXISTS perdure_step_results; CREATE TABLE ledger (n)"
        )
        runs = [await world.start(paying.options(id=str(number)), number) for number in range(12)]
        for run in runs:
            await run.result()
        completed = [(int(run.id),) for run in runs if await statuses(run) == ["completed"]]
        await asyncio.sleep(60)  # frozen nodes thaw
        assert database.execute("SELECT n FROM ledger ORDER BY n").fetchall() == completed

    with contextlib.closing(database):
        assert sim.explore(scenario, [paying, debit], seeds=8).crashes


def test_a_step_that_kills_its_node_after_its_commit_is_completed_and_not_abandoned(database):
    async def hang(context, proceed):
        await proceed()
        await asyncio.sleep(HOUR)

    @step
    @transactional(lambda: database)
    async def debit(connection) -> int:
        return 250

    async def scenario(world):
        [node], run = world.nodes, await world.start(paying)
        deaths = 0
        while not (await run.info()).status.finished:
            await asyncio.sleep(0.25)
            if len(world.executions) > deaths:
                await node.restart()
                deaths += 1
        assert await run.result() == 250 and deaths > 1

    with contextlib.closing(database):
        sim.run(scenario, [paying := calling(debit)], nodes=1, plugins=[Plugin("hang", around_step=hang)])
