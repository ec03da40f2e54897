"""Signals and hooks: each payload arrives once, in order, and a wrong one does no harm."""

import asyncio
import dataclasses
from typing import Literal

import pytest

from perdure import (
    Hook,
    HookConflict,
    Invalid,
    NotFound,
    Signal,
    WaitTimeout,
    Webhook,
    WebRequest,
    WrongState,
    new_uuid,
    receive,
    workflow,
)
from tests.stage import HOUR, Stage, do, failure_of, hold, logged, skip_time, waits_on


@dataclasses.dataclass
class Approval:
    by: str
    amount: int = 0


@workflow
async def collect(count: int) -> list[int]:
    await hold("first")
    return [await receive("n", int) for _ in range(count)]


async def test_signals_sent_before_any_worker_and_during_a_step_are_consumed_once_in_order(store_url):
    stage = Stage(store_url)
    async with stage.running(collect, 5, worker=False) as run:
        await run.signal("n", 1)
        await run.signal("other", 9)
        await run.signal("n", 2)
    async with stage.resumed(collect) as run:
        await stage.sees("first")
        await run.signal("n", 3)
        await run.signal("n", 3)
        stage.open("first")
        await waits_on(run, "signal n")
    async with stage.resumed(collect) as run:
        await run.signal("n", 4)
        assert await run.result() == [1, 2, 3, 3, 4]


async def test_a_repeated_message_id_is_ignored_even_after_a_restart_and_the_end(store_url):
    stage = Stage(store_url)
    stage.open("first")
    async with stage.running(collect, 2) as run:
        await asyncio.gather(*(run.signal("n", 1, id="m1") for _ in range(3)))
    async with stage.resumed(collect) as run:
        await run.signal("n", 7, id="m1")
        await run.signal("n", 2, id="m2")
        assert await run.result() == [1, 2]
        await run.signal("n", 2, id="m2")
        with pytest.raises(WrongState, match="completed"):
            await run.signal("n", 3)


async def test_signals_with_and_without_ids_keep_their_order(store_url):
    stage = Stage(store_url)
    stage.open("first")
    async with stage.running(collect, 20) as run:
        for number in range(20):
            await run.signal("n", number, id=str(number) if number % 3 == 0 else None)
        assert await run.result() == list(range(20))


async def test_a_receive_that_timed_out_does_not_swallow_the_next_payload(store_url):
    @workflow
    async def patient() -> str:
        with pytest.raises(WaitTimeout, match="signal 'word'"):
            await receive("word", str, timeout=0.01)
        await hold("between")
        return await receive("word", str, timeout=0)

    stage = Stage(store_url)
    async with stage.running(patient) as run:
        await stage.sees("between")
        await run.signal("word", "late")
        stage.open("between")
        assert await run.result() == "late"


async def test_a_payload_that_comes_in_time_clears_the_timeout():
    @workflow
    async def prompt() -> None:
        await receive("first", timeout=HOUR)
        await receive("second")

    async with Stage().running(prompt) as run:
        await waits_on(run, "timeout at")
        await run.signal("first")
        assert (await waits_on(run, "signal second")).wake_at is None


async def test_a_signal_sent_in_time_beats_the_timeout_though_no_worker_was_up(monkeypatch):
    @workflow
    async def punctual() -> str:
        return await receive("word", str, timeout=HOUR)

    stage = Stage()
    async with stage.running(punctual) as run:
        await logged(run, "wait_created")
    async with stage.resumed() as run:
        await run.signal("word", "in time")
    skip_time(monkeypatch, 2 * HOUR)
    async with stage.resumed(punctual) as run:
        assert await run.result() == "in time"


async def test_two_receivers_of_one_name_take_a_payload_each():
    @workflow
    async def pair() -> list[int]:
        return await asyncio.gather(receive("n", int), receive("n", int))

    async with Stage().running(pair) as run:
        await asyncio.gather(run.signal("n", 1), run.signal("n", 2))
        assert await run.result() == [1, 2]


async def test_a_payload_of_the_wrong_type_stays_in_the_log_marked_with_one_warning(store_url, caplog):
    stage = Stage(store_url)
    stage.open("first")
    async with stage.running(collect, 2) as run:
        await run.signal("n", "one")
        await run.signal("n", 1)
        await logged(run, "payload_rejected")
    async with stage.resumed(collect) as run:
        await run.signal("n", 2)
        assert await run.result() == [1, 2]
        received = [event.data for event in await run.events() if event.type == "hook_received"]
    assert [(data["payload"], "rejected" in data) for data in received] == [
        ("one", True),
        (1, False),
        (2, False),
    ]
    assert caplog.text.count("passed over a payload") == 1


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        (Approval, Approval("kim", 3), {"amount": 3}),
        (Literal["yes", "no"], "no", "maybe"),
        (Approval | int | None, Approval("kim"), "kim"),
    ],
)
async def test_a_typed_signal_is_checked_by_its_sender(kind, right, wrong):
    signal, got = Signal("answer", kind), []

    @workflow
    async def ask() -> None:
        got.append(await receive(signal))

    async with Stage().running(ask) as run:
        with pytest.raises(Invalid, match="signal 'answer'"):
            await run.signal(signal, wrong)
        await run.signal(signal, right)
        await run.result()
        assert [event.type for event in await run.events()].count("hook_received") == 1
    assert got == [right]


@workflow
async def approve(token: str | None) -> Approval:
    async with Hook(Approval, token=token) as hook:
        await do(hook.token)
        approval = await hook.receive()
    await receive("finish")
    return approval


async def test_a_delivery_reaches_the_hook_across_a_restart_and_returns_its_run(store_url):
    stage = Stage(store_url)
    async with stage.running(approve, None) as run:
        await waits_on(run, "hook")
        await logged(run, "step_completed")
    [token] = stage.done
    async with stage.resumed() as run:
        assert (await stage.rt.deliver(token, {"by": "kim"})).id == run.id
        await run.signal("finish")
    async with stage.resumed(approve) as run:
        assert await run.result() == Approval("kim")
    assert stage.done == [token]


async def test_a_token_has_one_holder_and_is_free_again_after_the_block(store_url):
    stage = Stage(store_url)
    async with stage.running(approve, "t") as first:
        await stage.sees("t")
        error = await failure_of(await stage.rt.start(approve, "t"))
        assert type(error.__cause__) is HookConflict
        await stage.rt.deliver("t", Approval("kim"), id="d1")
        await logged(first, "hook_disposed")
        with pytest.raises(NotFound):
            await stage.rt.deliver("t", Approval("kim"))
        assert (await stage.rt.deliver("t", Approval("kim"), id="d1")).id == first.id
        third = await stage.rt.start(approve, "t")
        await waits_on(third, "hook t")
        assert (await stage.rt.deliver("t", Approval("lee"))).id == third.id


@pytest.mark.parametrize("force", [False, True])
async def test_a_token_is_freed_when_its_run_ends(store_url, force):
    stage = Stage(store_url)
    async with stage.running(approve, "t") as run:
        await stage.sees("t")
        await run.cancel(force=force)
        await logged(run, "run_cancelled")
        with pytest.raises(NotFound):
            await stage.rt.deliver("t", Approval("kim"))
        await waits_on(await stage.rt.start(approve, "t"), "hook t")


async def test_of_many_runs_that_claim_a_token_together_one_wins(store_url):
    stage = Stage(store_url)
    async with stage.runtime(approve) as rt:
        runs = await asyncio.gather(*(rt.start(approve, "t") for _ in range(8)))
        await stage.sees("t")
        held = [run for run in runs if "hook_created" in [e.type for e in await run.events()]]
        assert len(held) == 1
        for run in runs:
            if run is not held[0]:
                assert type((await failure_of(run)).__cause__) is HookConflict


async def test_a_run_can_claim_its_own_token_again_and_again(store_url):
    @workflow
    async def rounds() -> list[int]:
        got = []
        for _ in range(3):
            async with Hook(int, token="t") as hook:
                got.append(await hook.receive())
        return got

    stage = Stage(store_url)
    async with stage.running(rounds) as run:
        for number in range(1, 4):
            await logged(run, "hook_created", number)
            await stage.rt.deliver("t", number)
        assert await run.result() == [1, 2, 3]


async def test_a_hook_iterates_past_wrong_payloads_and_times_out():
    @workflow
    async def until_zero() -> list[int]:
        got = []
        async with Hook(int, token="t") as hook:
            async for number in hook:
                if not number:
                    break
                got.append(number)
            with pytest.raises(WaitTimeout):
                await hook.receive(timeout=0.01)
        with pytest.raises(Invalid, match="async with"):
            await hook.receive()
        return got

    stage = Stage()
    async with stage.running(until_zero) as run:
        await waits_on(run, "hook t")
        for payload in (2, 2, "three", 4, 0):
            await stage.rt.deliver("t", payload)
        assert await run.result() == [2, 2, 4]


@pytest.mark.parametrize("token", ["", "x" * 513, "a\0b"])
async def test_a_token_that_is_empty_too_long_or_not_text_is_invalid(token):
    error = await Stage().failure(approve, token)
    assert type(error.__cause__) is Invalid
    assert "token" in str(error)


async def test_a_generated_token_follows_from_nothing_that_is_shown():
    @workflow
    async def tokens() -> list[str]:
        return [Hook(int).token, Hook(int).token, new_uuid().hex]

    first, second = [await Stage().result(tokens.options(id="same")) for _ in range(2)]
    assert len({*first, *second}) == 6
    async with Stage().running(tokens) as run:
        await run.result()
        assert "secret" not in repr(await run.events())


async def test_a_webhook_takes_requests_and_nothing_else():
    @workflow
    async def listen() -> bytes:
        async with Webhook() as hook:
            await do(hook.path)
            return (await hook.receive()).body

    stage = Stage()
    async with stage.running(listen) as run:
        await logged(run, "step_completed")
        token = stage.done[0].removeprefix("/webhooks/")
        with pytest.raises(NotFound):
            await stage.rt.deliver(token, "plain")
        await stage.rt.deliver(token, WebRequest("POST", {}, {}, b"\xff\0"))
        assert await run.result() == b"\xff\0"
