"""A row that a foreign transaction keeps locked holds up only the requests that need it."""

import asyncio
import contextlib

import pytest

from perdure import Limit, Runtime, step, workflow
from perdure.core.ledger import requests as q
from perdure.core.ledger import tables as t
from perdure.storage.postgres import commits, tables
from perdure.storage.store import Locked
from tests.storage.rig import Rig, append, ask, beat, create, post, take
from tests.storage.test_postgres import blocks_another, connected, holding
from tests.waiting import eventually


@pytest.fixture
async def rig(postgres_url, monkeypatch):
    monkeypatch.setattr(commits, "LOCK_WAIT_MS", 50)
    monkeypatch.setattr(commits, "_SEARCH_SECONDS", 60)
    rig = await Rig.open(postgres_url)
    yield rig
    await rig.close()


@pytest.fixture
async def sql(postgres_url):
    async with connected(postgres_url) as connection:
        yield connection


@contextlib.asynccontextmanager
async def uncommitted(sql, statement):
    await sql.execute(f"BEGIN; {statement}")
    yield
    await sql.execute("ROLLBACK")


def locked(outcomes):
    return [index for index, outcome in enumerate(outcomes) if isinstance(outcome, Locked)]


async def test_the_other_requests_commit_and_the_same_lock_is_not_waited_for_again(rig, sql, cluster):
    await rig.all(create("a"), create("b"))
    first, second = post("a", 1), post("a", 2)
    async with holding(sql, "a"):
        outcomes = await rig.all(first, post("b"), second, create("c"))
        assert locked(outcomes) == [0, 2] and "run 'a'" in str(outcomes[0])
        timeouts = cluster.log().count("lock timeout")
        assert locked(await rig.all(first, second, post("b"), post("a", 3))) == [0, 1, 3]
        assert cluster.log().count("lock timeout") == timeouts
        assert [len(await rig.mail(run)) for run in "abc"] == [0, 2, 0]
    assert not locked(await rig.all(first, second))
    assert [bytes(letter.body) for letter in await rig.mail("a")] == [b"1", b"2"]


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT FROM perdure_runs WHERE id = 'parent' FOR SHARE",
        "UPDATE perdure_gates SET doc = doc",
        "DELETE FROM perdure_permits",
        "SELECT FROM perdure_names FOR UPDATE",
        "SELECT FROM perdure_mail FOR UPDATE",
        "LOCK perdure_gates",
        "INSERT INTO perdure_mail SELECT seq, 1, doc FROM perdure_runs WHERE id = 'parent'",
    ],
)
async def test_a_lock_in_any_table_stops_only_the_run_that_needs_it(rig, sql, statement):
    await rig.owned("parent")
    await rig.turn("parent", extras={"starts": [create("a", parent="parent", entity=1, owner="n", key="k")]})
    await rig.turn("a", extras={"permit_requests": [ask(1, q.Gate("limit", 1))]})
    await rig.one(post("a"))
    batch = [create("b"), append(await rig.run("a"), finish=True), beat("n"), q.Delete("a"), create("c")]
    before = await rig.events("a")
    async with uncommitted(sql, statement):
        committed = await rig.store.commit(batch)
        assert locked(committed.outcomes) == [1, 3]
        assert committed.notices.due and [start.id for start in committed.new_runs] == ["b", "c"]
        assert locked(await rig.all(batch[1], batch[3], create("d"))) == [0, 1]
        assert await rig.events("a") == before
    assert await rig.all(batch[1], batch[3]) == [q.Appended(), None]
    assert [row.id for row in await rig.rows(t.RUNS)] == ["parent", "b", "c", "d"]


async def test_a_row_that_has_changed_hands_is_queued_for_again(rig, sql, monkeypatch):
    await rig.one(create("a"))
    async with holding(sql, "a"):
        assert locked(await rig.all(post("a"))) == [0]
    monkeypatch.setattr(commits, "LOCK_WAIT_MS", 20_000)
    async with holding(sql, "a"):
        waiting = asyncio.create_task(rig.one(post("a")))
        await blocks_another(sql)
    assert await waiting is q.Posted.ACCEPTED


async def test_an_eviction_frees_the_other_runs_at_once_and_the_locked_one_later(rig, sql):
    await rig.all(beat("dead"), beat("heir"), *(create(run, owner="dead") for run in "abc"))
    async with holding(sql, "b"):
        for expected in (["a", "c"], []):
            _, taken = await rig.all(q.Evict("dead", "died"), take("heir"))
            assert [row.id for row in taken] == expected
        assert [node.id for node in await rig.rows(t.NODES)] == ["dead", "heir"]
    _, taken = await rig.all(q.Evict("dead", "died"), take("heir"))
    assert [row.id for row in taken] == ["b"]
    assert [node.id for node in await rig.rows(t.NODES)] == ["heir"]


async def test_a_locked_run_does_not_wait_for_the_lease_of_a_node_that_has_left(rig, sql):
    await rig.all(beat("gone"), create("a", owner="gone"))
    async with holding(sql, "a"):
        await rig.one(q.Evict("gone", "left"))
    await rig.one(q.Evict("gone", "expired"))
    assert (await rig.run("a")).owner is None and await rig.rows(t.NODES) == []


async def test_a_node_that_was_evicted_around_a_locked_run_learns_of_it_and_has_not_died(rig, sql):
    await rig.all(beat("n"), *(create(run, owner="n") for run in "ab"))
    async with holding(sql, "b"):
        await rig.one(q.Evict("n", "died"))
        assert len(await rig.rows(t.NOTES)) == 1
        assert await rig.one(take("n")) == []
        assert [await rig.one(beat("n")) for _ in range(2)] == [False, True]
        assert await rig.rows(t.NOTES) == []
        assert [row.id for row in await rig.one(take("n", owned=True))] == ["b"]


@pytest.mark.parametrize(("why", "deaths"), [("died", 1), ("left", 0)])
async def test_an_eviction_that_is_repeated_for_a_locked_run_adds_no_death(rig, sql, why, deaths):
    await rig.all(beat("n"), *(create(run, owner="n") for run in "ab"))
    async with holding(sql, "b"):
        await rig.one(q.Evict("n", why))
    await rig.one(q.Evict("n", "died"))
    assert len(await rig.rows(t.NOTES)) == deaths


async def test_claims_and_retention_go_around_locked_runs(rig, sql, monkeypatch):
    monkeypatch.setattr(tables, "_PASS_OVER", 1)
    for run in ("done", "done locked", "owned", "owned locked"):
        await rig.owned(run)
    for run in ("done", "done locked"):
        await rig.turn(run, finish=True)
    await rig.all(*map(create, ["1 locked", "2 locked", "3 locked", "4", "5"]))
    async with uncommitted(sql, "SELECT FROM perdure_runs WHERE id LIKE '%locked' FOR UPDATE"):
        owned, claimed, named, _ = await rig.all(
            take("n", owned=True), take("n", 1), take("n", only=["1 locked", "5"]), q.Purge(0)
        )
    assert [row.id for row in owned + claimed + named] == ["owned", "owned locked", "4", "5"]
    assert await rig.run("done") is None and await rig.run("done locked") is not None


async def test_a_new_size_lets_in_a_waiter_whose_commit_was_under_way(postgres_url, sql):
    began = []

    @step(concurrency=Limit(1, name="line"))
    async def hold(number: int) -> None:
        began.append(number)
        await asyncio.Event().wait()

    @workflow
    async def holding_on(number: int) -> None:
        await hold(number)

    async with (
        Runtime([holding_on], store=postgres_url, shutdown_grace=0) as rt,
        Runtime(store=postgres_url) as operator,
    ):
        await rt.start(holding_on, 1)
        await eventually(lambda: began)
        await sql.execute(
            """CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM pg_sleep(0.4); RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON perdure_permits INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION slow()"""
        )
        second = asyncio.create_task(rt.start(holding_on, 2))
        sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        while not second.done() and not await sql.fetchval(sleeping):
            await asyncio.sleep(0.005)
        await operator.set_limit("line", 2)
        await second
        await eventually(lambda: began == [1, 2])
