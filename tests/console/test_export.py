"""A run is exported as one file, and replayed from it with no store and no step."""

import codecs
import contextlib
import json
import os
import sqlite3
import types
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
import pytest

from perdure import (
    BlockingRuntime,
    CorruptedLog,
    Encrypted,
    Invalid,
    Machine,
    NotFound,
    On,
    RunError,
    Runtime,
    SchemaTooNew,
    State,
    WrongState,
    new_uuid,
    receive,
    rng,
    step,
    workflow,
)
from perdure.console.web import create_app
from perdure.core.ledger import queries
from perdure.testing import replay
from perdure.tooling import exports
from perdure.tooling.export_replay import replay_export
from tests.console import shop
from tests.console.commands import OnTerminal, complaint
from tests.console.serving import BEARER, TOKEN
from tests.promises import program
from tests.promises.record import STORED
from tests.waiting import reaches

APP = """
from datetime import datetime
from perdure import *

@step
def price(item: str, token: str, at: datetime) -> int:
    open("steps.txt", "a").close()
    return {"tea": 0}.get(item, 4)

@step
def ship(item: str) -> None:
    open("steps.txt", "a").close()

@workflow
async def order(item: str, at: datetime) -> str:
    cents = await price(item, str(new_uuid()), at)
    share = 100 // cents
    await receive("packed")
    await ship(item)
    return f"{share} in {at.tzinfo}"

runtime = Runtime([order], store="absent/shop.db")
"""
NOON = datetime(2030, 3, 30, 12, tzinfo=ZoneInfo("Europe/Paris"))


def order_of(old="", new=""):
    assert old in APP
    module = types.ModuleType("orders")
    exec(APP.replace(old, new), vars(module))
    return module.order


async def save(run, path):
    Path(path).write_bytes(b"".join([piece async for piece in await exports.export(run)]))
    return path


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def files(perdure, sqlite_url):
    """failed.json, waiting.json and completed.json. Their store is gone, and no step may run again."""
    order = order_of()
    with BlockingRuntime([order], store=sqlite_url) as rt:
        with pytest.raises(RunError):
            rt.start(order.options(id="failed"), "tea", NOON).result()
        rt.start(order.options(id="completed", signal=("packed", None)), "thé", NOON).result()
        next(
            info
            for info in rt.start(order.options(id="waiting"), "pot", NOON).watch()
            if info.status == "waiting"
        )
    for run in ("failed", "waiting", "completed"):
        Path(f"{run}.json").write_text(perdure("export", run).out, encoding="utf-8")
    os.remove(sqlite_url)
    os.remove("steps.txt")
    yield
    assert not os.path.exists("steps.txt") and not os.path.exists(sqlite_url)


def test_the_command_says_how_each_replay_ends(files, perdure, app):
    for run, change, words in [
        ("completed", (), 'completes with "25 in Europe/Paris", as it did'),
        (
            "completed",
            ("100", "200"),
            'completes with "50 in Europe/Paris"; it had returned "25 in Europe/Paris"',
        ),
        (
            "completed",
            ("    return f", "    await ship('x')\n    return f"),
            "goes on to step 'ship'; it had ended",
        ),
        ("waiting", (), "waits where its log ends"),
        ("failed", (), "fails as it did, with ZeroDivisionError"),
        (
            "failed",
            ("// cents", "// (cents or 1)"),
            "waits where its log ends; it had failed with ZeroDivisionError",
        ),
    ]:
        done = perdure("replay", f"{run}.json", app([order_of(*change)]))
        assert done.status == 0 and done.out.startswith(f"{run} (order, version 1) {words}"), done
        assert ("in order" in done.err) == words.startswith("fails")
        assert replay(f"{run}.json", [order_of(*change)]) is None


def test_a_fault_is_raised_in_the_words_of_check(files, perdure, app):
    for run, change, kind, words, cause in [
        ("waiting", ("price(item,", "price('x',"), CorruptedLog, "would diverge: at position 3", None),
        ("completed", ("100 // cents", "{}[cents]"), CorruptedLog, "would diverge: .* KeyError", KeyError),
        ("waiting", ("100 // cents", "{}[cents]"), RunError, "would fail: KeyError", KeyError),
        ("failed", ("100 // cents", "{}[cents]"), RunError, "would fail: KeyError", KeyError),
        ("completed", ("{share}", "{shares}"), RunError, "would fail: NameError", NameError),
        ("waiting", ("order(item: str", "order(item: int"), RunError, "would fail: argument 'item'", Invalid),
        ("waiting", ("@workflow", "@workflow(version=2)"), NotFound, "has no definition", None),
    ]:
        with pytest.raises(kind, match=rf"^{run} \(order, version 1\) {words}") as fault:
            replay(f"{run}.json", [order_of(*change)])
        assert isinstance(fault.value.__cause__, cause or type(None))
        done = perdure("replay", f"{run}.json", app([order_of(*change)]))
        assert (done.status, done.out) == (1, "") and done.err.endswith(f"perdure: {fault.value}\n")


def test_a_failed_run_is_stepped_through_in_pdb(files, monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "0")  # from Python 3.14, pdb colours the source
    Path("orders.py").write_text(APP.replace("    cents =", "    breakpoint()\n    cents ="))
    with OnTerminal("replay", "failed.json", "orders:runtime") as command:
        shown = command.read(until="(Pdb) ")
        while "-> share = 100" not in shown:  # over the step, whose result comes from the file
            command.type("next")
            shown = command.read(until="(Pdb) ")
            assert "orders.py" in shown
        command.type("p item, cents, at.tzinfo.key")
        assert "('tea', 0, 'Europe/Paris')" in command.read(until="(Pdb) ")
        command.type("continue")
        rest = command.read()
        assert "share = 100 // cents" in rest and "fails as it did, with ZeroDivisionError" in rest
        assert command.status() == 0
    with OnTerminal("replay", "failed.json", "orders:runtime") as command:
        command.read(until="(Pdb) ")
        command.type("quit\ny")  # from Python 3.14 it asks
        assert "BdbQuit" not in command.read()
        assert command.status() == 1


def test_a_file_replays_alike_however_it_was_saved_or_formatted(files, perdure, app):
    text = Path("completed.json").read_text(encoding="utf-8")
    for content in (
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        text.encode("utf-16"),
        json.dumps(json.loads(text), indent="\t").encode(),
        json.dumps(json.loads(text), sort_keys=True).encode(),
    ):
        Path("é.json").write_bytes(content)
        assert perdure("replay", "é.json", app([order_of()])).out.endswith('Paris", as it did\n')


def test_a_file_that_is_no_whole_export_is_refused_with_the_cause(files, perdure, app):
    text = Path("completed.json").read_text(encoding="utf-8")
    fewer = json.loads(text)
    del fewer["events"][3]
    for content, kind, words in [
        (b"", Invalid, "not a whole file"),
        (text[:-40].encode(), Invalid, "truncated"),
        (text.encode("cp1252"), Invalid, "utf-8"),
        (b'{"id": "completed"}', Invalid, "perdure_export"),
        (b'{"perdure_export": 2, "events": {}}', SchemaTooNew, "has format 2, and this perdure reads 1"),
        (json.dumps(fewer).encode(), Invalid, "has 9 events, and its run had 10"),
        (text.replace("run_started", "run_teleported").encode(), Invalid, "event 2 of bad.json .* upgrade"),
    ]:
        Path("bad.json").write_bytes(content)
        with pytest.raises(kind, match=words):
            replay("bad.json", [order_of()])
    assert "absent.json cannot be read" in complaint(perdure("replay", "absent.json", app([order_of()])))


def test_an_encrypted_run_is_exported_with_its_key_and_replayed_without(perdure, app, sqlite_url):
    def runtime(kind):
        return kind(shop.definitions, store=sqlite_url, codec=Encrypted(bytes(32)))

    with runtime(BlockingRuntime) as rt:
        rt.start(shop.parent.options(id="parent"), "X1234567").result()
        rt.start(shop.poll.options(id="poll"), {"topic": "X1234567"}).send("open", {})
    assert "--app" in complaint(perdure("export", "parent"))
    assert "no run 'nobody'" in complaint(perdure("export", "nobody", "--app", app(runtime(Runtime))))
    for run, words in (
        ("parent", 'completes with "X1234567"'),
        ("poll", "fits its definition, in state 'collect'"),
    ):
        text = perdure("export", run, "--app", app(runtime(Runtime))).out
        assert "X1234567" in text and Encrypted(bytes(32)).key_ids[0] not in text
        Path("run.json").write_text(text, encoding="utf-8")
        assert words in perdure("replay", "run.json", app(shop.definitions)).out


async def test_the_route_gives_the_file_and_an_async_test_can_replay_it(store_url):
    async with Runtime(shop.definitions, store=store_url) as rt:
        run = await rt.start(shop.doomed.options(id="a/b"), "no stock")
        await reaches(run, "failed")
        await run.retry()
        await reaches(run, "failed")
        transport = httpx.ASGITransport(create_app(rt, token=TOKEN))
        async with httpx.AsyncClient(transport=transport, base_url="http://test/api") as client:
            assert (await client.get("/runs/a%2Fb/export")).status_code == 401
            assert (await client.get("/runs/nobody/export", headers=BEARER)).status_code == 404
            response = await client.get("/runs/a%2Fb/export", headers=BEARER)
        assert [each["type"] for each in response.json()["events"]] == [
            each.type for each in await run.events()
        ]
    Path("run.json").write_bytes(response.content)
    replay("run.json", shop.definitions)
    with pytest.raises(CorruptedLog, match="step 'refuse'"):
        replay("run.json", [workflow(name="doomed")(ask_nothing)])


@workflow
async def draw():
    return [str(await shop.charge(shop.Order(rng().randrange(10**9)))) + str(new_uuid()) for _ in range(2)]


async def test_a_run_that_was_rewound_or_forked_replays_to_its_latest_result():
    async with Runtime([draw], store="memory://") as rt:
        run = await rt.start(draw)
        await run.result()
        await run.rewind("step-2")
        await run.result()
        for each in (run, await run.fork("step-1")):
            await each.result()
            replayed = replay_export(await save(each, "run.json"), Runtime([draw], store="memory://"))
            assert replayed.summary.endswith("as it did")


async def ask_nothing(message): ...


async def test_a_machine_is_checked_against_its_states_and_its_schema():
    def poll(first="draft", schema=None):
        return Machine(
            "poll", [State(first, On("close", to="done")), State("done", final=True)], schema=schema
        )

    async with Runtime([poll()], store="memory://") as rt:
        run = await rt.start("poll", {"votes": 1})
        await run.update({"votes": 2})
        await save(run, "open.json")
        await run.send("close")
        await save(run, "closed.json")
    for path in ("open.json", "closed.json"):
        replay(path, [poll(schema=dict[str, int])])
        with pytest.raises(RunError, match="would fail: the data of machine 'poll'"):
            replay(path, [poll(schema=dict[str, str])])
    with pytest.raises(CorruptedLog, match="needs state 'draft'"):
        replay("open.json", [poll("new")])


@step
async def fetch(number: int) -> str:
    return str(number).ljust(100_000, "x")


@step
async def measure(page: str) -> int:
    return len(page)


@workflow
async def crawl(pages: int) -> None:
    for number in range(pages):
        assert await measure(await fetch(number)) == 100_000
    await receive("again")


async def test_a_long_log_is_exported_and_replayed_a_page_at_a_time(monkeypatch):
    monkeypatch.setattr(queries, "PAGE_BYTES", 350_000)
    async with Runtime([crawl], store="memory://") as rt:
        run = await rt.start(crawl, 12)
        await reaches(run, "waiting")
        sizes = [len(piece) async for piece in await exports.export(run)]
        assert sum(sizes) > 2_400_000 and max(sizes) < 700_000
        replay(await save(run, "run.json"), [crawl])

        pieces = await exports.export(run)
        await anext(pieces)
        await run.cancel(force=True)
        await run.delete()
        with pytest.raises(WrongState, match="during its export"):
            await anext(pieces)


@pytest.mark.parametrize("name", ["1.sqlite.sql", "1.sealed.sqlite.sql"])
async def test_runs_of_every_kind_from_the_first_release_replay(name, sqlite_url):
    with contextlib.closing(sqlite3.connect(sqlite_url)) as db:
        db.executescript((STORED / name).read_text(encoding="utf-8"))
    async with Runtime(store=sqlite_url, codec=Encrypted([program.KEY]) if "sealed" in name else None) as rt:
        paths = [await save(rt.get(info.id), f"{info.id}.json") async for info in rt.runs()]
    assert len(paths) > 25
    for path in paths:
        replay(path, program.DEFINITIONS)


def test_a_damaged_run_is_not_exported_as_if_it_were_whole(perdure, sqlite_url):
    with BlockingRuntime(shop.definitions, store=sqlite_url) as rt:
        for run in ("log", "row"):
            rt.start(shop.echo.options(id=run)).result()
    with contextlib.closing(sqlite3.connect(sqlite_url)) as db, db:
        db.execute("UPDATE perdure_log SET doc = '{' WHERE run = 1")
        db.execute("UPDATE perdure_runs SET doc = '{' WHERE id = 'row'")
    assert "perdure_log" in complaint(perdure("export", "log"))
    assert "perdure_runs" in complaint(perdure("export", "row"))
