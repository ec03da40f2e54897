"""`Encrypted` keeps users' values out of the store's files, and a wrong key harms no run."""

import base64
import contextlib
import sqlite3
from pathlib import Path

import pytest

from perdure import (
    Encrypted,
    Hook,
    Invalid,
    Limit,
    Machine,
    On,
    Retry,
    RunError,
    Runtime,
    State,
    emit,
    receive,
    step,
    update_data,
    workflow,
)
from perdure.plugins import circuit_breaker, unique
from tests.waiting import eventually, reaches

OLD, NEW = bytes(range(32)), bytes(range(32, 64))
PLACES = [
    "argument", "result", "step-input", "step-output", "signal", "delivery", "token", "chunk", "document",
    "child", "error", "retried-error", "reason", "unread", "machine-data", "transition", "update",
    "published", "schedule", "first-signal", "next-lap", "mistyped",
]  # fmt: skip


def secret(place):
    return f"SECRET-{place}."


@step(concurrency=Limit(1, key=lambda text: text))
async def work(text: str) -> str:
    await emit(secret("chunk"))
    return secret("step-output")


@step(retry=Retry(2, delay=0))
async def fail() -> None:
    raise ValueError(secret("retried-error"))


@workflow
async def child(text: str) -> None:
    with contextlib.suppress(ValueError):
        await fail()
    raise KeyError(secret("error"))


@workflow
async def everything(text: str) -> str:
    await work(secret("step-input"))
    update_data({"note": secret("document")})
    with contextlib.suppress(KeyError):
        await child(secret("child"))
    async with Hook(str, token=secret("token")) as hook:
        await emit("ready", stream="ready")
        await hook.receive()
    await receive("word", str)
    return secret("result")


@workflow
async def parked(text: str, lap: bool = False) -> str:
    if lap:
        parked.continue_as_new(secret("next-lap"))
    return text + await receive("word", str)


form = Machine(
    "form",
    [State("open", On("edit", payload=dict[str, str]), On("close", to="shut")), State("shut", final=True)],
)


async def use_everything(rt):
    run = await rt.start(everything, secret("argument"))
    await anext(run.stream("ready"))
    await rt.deliver(secret("token"), secret("delivery"), id="d")
    await run.signal("word", [secret("mistyped")])
    await run.signal("word", secret("signal"))
    assert await run.result() == secret("result")
    assert [chunk.value async for chunk in run.stream()] == [secret("chunk")]
    assert (await run.data()).data == {"note": secret("document")}
    [failed] = [info async for info in rt.runs(workflow=child)]
    assert secret("error") in failed.error
    with pytest.raises(RunError, match=secret("error")):
        await rt.get(failed.id).result()

    for force in (False, True):
        run = await rt.start(parked.options(signal=("other", secret("first-signal"))), str(force), True)
        await reaches(run, "waiting")
        await run.cancel(secret("reason"), force=force)
        await reaches(run, "cancelled")

    machine = await rt.start(form, {"a": secret("machine-data")})
    await machine.send("edit", {"b": secret("transition")}, id="s")
    await machine.update({"c": secret("update")})
    await machine.publish("2.0.0", {"d": secret("published")})
    await rt.schedule("nightly", parked, every=86400, args=(secret("schedule"),))


@pytest.mark.parametrize("codec", [None, Encrypted(OLD)], ids=["plain", "encrypted"])
async def test_no_value_or_error_text_is_in_the_database_file_or_its_log(sqlite_url, codec):
    def found():
        files = [path for path in Path(sqlite_url).parent.iterdir() if path.is_file()]
        stored = b"".join(path.read_bytes() for path in files)
        return {place for place in PLACES if secret(place).encode() in stored}, b"SECRET" in stored

    expected = (set(PLACES), True) if codec is None else (set(), False)
    definitions, plugins = [everything, child, parked, form], [unique(), circuit_breaker()]
    async with Runtime(store=sqlite_url, codec=codec) as client:
        async with Runtime(definitions, store=sqlite_url, codec=codec, plugins=plugins) as rt:
            await use_everything(rt)
        await (await client.start("parked", "no worker")).signal("word", secret("unread"))
        assert Path(sqlite_url + "-wal").stat().st_size
    assert found() == expected


async def test_every_feature_works_encrypted_on_every_store(store_url):
    async with Runtime([everything, child, parked, form], store=store_url, codec=Encrypted(OLD)) as rt:
        await use_everything(rt)
        assert [schedule.name for schedule in await rt.schedules()] == ["nightly"]


async def park(store, codec, id="p"):
    async with Runtime([parked], store=store, codec=codec) as rt:
        await reaches(await rt.start(parked.options(id=id), "a"), "waiting")


async def finish(store, codec, id="p"):
    async with Runtime([parked], store=store, codec=codec) as rt:
        await rt.get(id).signal("word", "b")
        return await rt.get(id).result()


@pytest.mark.parametrize("wrong", [None, Encrypted(NEW)], ids=["none", "another"])
async def test_a_runtime_with_the_wrong_key_does_not_start_and_fails_no_run(durable_url, wrong):
    await park(durable_url, Encrypted(OLD))
    for worker in (True, False):
        with pytest.raises(Invalid, match=f"encrypted with key {Encrypted(OLD).key_ids[0]}"):
            async with Runtime([parked], store=durable_url, codec=wrong, worker=worker):
                pass
    assert await finish(durable_url, Encrypted(OLD)) == "ab"


async def test_a_running_worker_that_meets_a_newer_key_leaves_the_run_for_one_that_has_it(
    durable_url, caplog
):
    newer = Encrypted([NEW, OLD])
    async with Runtime(store=durable_url, codec=Encrypted(OLD)) as stale_client:
        async with (
            Runtime([parked], store=durable_url, codec=Encrypted(OLD)),
            Runtime(store=durable_url, codec=newer) as client,
        ):
            run = await client.start((await client.definition("parked")).options(id="p"), "a")
            await eventually(lambda: f"encrypted with key {newer.key_ids[0]}" in caplog.text)
            assert (await run.info()).status == "pending"
        assert await finish(durable_url, newer) == "ab"
        with pytest.raises(Invalid, match="encrypted with key"):
            await stale_client.get("p").result()


async def test_an_old_key_reads_after_a_rotation_and_can_go_with_its_last_run(durable_url):
    await park(durable_url, None, "plain")
    await park(durable_url, Encrypted(OLD), "old")
    await park(durable_url, Encrypted([NEW, OLD]), "new")
    with pytest.raises(Invalid, match="encrypted with key"):
        await finish(durable_url, Encrypted(NEW), "new")
    for id in ("plain", "old"):
        assert await finish(durable_url, Encrypted([NEW, OLD]), id) == "ab"
        async with Runtime(store=durable_url, codec=Encrypted([NEW, OLD])) as client:
            await client.get(id).delete()
    assert await finish(durable_url, Encrypted(NEW), "new") == "ab"


async def test_an_altered_value_is_reported_and_not_believed(sqlite_url):
    await park(sqlite_url, codec := Encrypted(OLD))
    with contextlib.closing(sqlite3.connect(sqlite_url)) as database, database:
        prefix = f"{codec.key_ids[0]}:"
        database.execute("UPDATE perdure_log SET doc = replace(doc, ?, ?)", (prefix, prefix + "AAAA"))
    async with Runtime(store=sqlite_url, codec=codec) as client:
        with pytest.raises(Invalid, match="has been altered"):
            await client.get("p").events()


def test_every_spelling_of_a_key_is_the_same_key_and_no_two_seals_are_alike():
    text = base64.b64encode(NEW)
    spellings = [
        NEW,
        NEW.hex().upper(),
        text + b"\n",
        f"\ufeff{text.decode()}\r\n",
        base64.urlsafe_b64encode(NEW),
    ]
    assert len({Encrypted([key]).key_ids for key in spellings}) == 1
    assert Encrypted(NEW).seal(b"{}") != Encrypted(NEW).seal(b"{}")
    assert NEW.hex() not in repr(Encrypted(NEW))


@pytest.mark.parametrize("keys", [[], None, "hunter2", [OLD, b"hunter2"], "hunter2!" * 4])
def test_a_bad_key_is_refused_without_being_shown(keys):
    with pytest.raises(Invalid, match="openssl rand") as refusal:
        Encrypted(keys)
    assert "hunter2" not in str(refusal.value)
