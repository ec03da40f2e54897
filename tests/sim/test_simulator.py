"""`sim.run` and `sim.explore`, as a user meets them."""

import asyncio
import itertools
import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from perdure import (
    Encrypted,
    Hook,
    Invalid,
    Machine,
    On,
    Plugin,
    State,
    Unsupported,
    current,
    receive,
    resource,
    sim,
    step,
    workflow,
)
from perdure.sim.faults import KINDS


@step
async def add(number: int) -> int:
    await asyncio.sleep(1)
    return number + 1


@step
def double(number: int) -> int:
    return 2 * number


@workflow
async def sums(number: int) -> int:
    done, _ = await asyncio.wait([asyncio.create_task(add(number)) for _ in range(3)])
    await asyncio.sleep(30 * 86400)
    return await double(sum(task.result() for task in done)) + await receive("more", int)


async def sums_add_up(world):
    run = await world.start(sums, 1)
    await run.signal("more", 100)
    assert await run.result() == 112


def digests():
    options = [{"faults": sim.Faults(), "fence": fence} for fence in (True, False)]
    return [sim.run(sums_add_up, [sums], seed=seed, **each).digest for seed in range(4) for each in options]


def test_one_seed_gives_one_digest_in_any_process_and_under_any_hash_seed():
    here = digests()
    assert len(set(here)) > len(here) / 2
    for hash_seed in ("1", "2"):
        done = subprocess.run(
            [sys.executable, "-c", "from tests.sim.test_simulator import digests; print(*digests())"],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
        assert done.stdout.split() == here, done.stderr


def test_a_run_has_no_faults_and_takes_virtual_time():
    trace = sim.run(sums_add_up, [sums], seed=7)
    assert (trace.faults, trace.crashes, trace.duplicates) == ((), 0, 0)
    assert trace.moments[-1].at == pytest.approx(30 * 86400 + 1)
    assert "run_completed" in str(trace)


async def test_it_can_be_called_from_a_running_loop():
    assert sim.explore(sums_add_up, [sums], seeds=2).seeds == 2


MARKS = {"lost_reply": "LOST REPLY", "lost_notice": "LOST NOTICE", "stale_read": "STALE READ"}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_fault_strikes_and_a_plan_of_them_repeats_the_trace(kind):
    traces = (sim.run(sums_add_up, [sums], seed=seed, faults=sim.Faults.only(kind)) for seed in range(100))
    trace = next(trace for trace in traces if MARKS.get(kind, kind.upper()) in str(trace))
    assert {fault.kind for fault in trace.faults} == {kind}
    again = sim.run(sums_add_up, [sums], seed=trace.seed, faults=sim.Faults(plan=trace.faults))
    assert str(again) == str(trace)


def test_without_the_fence_a_freeze_leads_to_duplicates_that_do_no_harm():
    options = {"fence": False, "faults": sim.Faults.only("freeze")}
    seed = next(seed for seed in range(200) if sim.run(sums_add_up, [sums], seed=seed, **options).duplicates)
    report = sim.explore(sums_add_up, [sums], seeds=[seed, seed + 1], **options)
    assert report.seeds == 2 and report.duplicates and not report.crashes


class Bank:
    def __init__(self):
        self.charges = []


@step
async def charge() -> None:
    resource(Bank).charges.append(current().idempotency_key)


@workflow
async def checkout() -> None:
    await charge()


def test_a_failure_is_shrunk_and_its_message_has_the_call_that_repeats_it():
    bank = Bank()

    async def charged_once(world):
        bank.charges.clear()
        await (await world.start(checkout)).result()
        assert len(bank.charges) == 1

    def struck(seed):
        try:
            sim.run(charged_once, [checkout], seed=seed, faults=sim.Faults(), resources=[bank])
        except sim.Failure as failure:
            return len(failure.faults)
        return 0

    seed = next(seed for seed in range(500) if struck(seed) > 2)
    with pytest.raises(sim.Failure) as caught:
        sim.explore(charged_once, [checkout], seeds=[seed], resources=[bank])
    failure = caught.value
    assert (failure.seed, len(failure.faults)) == (seed, 1)
    assert isinstance(failure.__cause__, AssertionError)
    [call] = [line for line in str(failure).splitlines() if "sim.run(" in line]
    with pytest.raises(sim.Failure) as again:
        eval(call.replace("resources=...", "resources=[bank]"), globals(), locals())
    assert again.value.trace.digest == failure.trace.digest
    assert str(pickle.loads(pickle.dumps(failure))) == str(failure)


def test_a_crash_runs_no_finally_block():
    left = []

    @step
    async def slow() -> None:
        try:
            await asyncio.sleep(10)
        finally:
            left.append("finally")

    @workflow
    async def body() -> None:
        await slow()

    async def scenario(world):
        a, _ = world.nodes
        run = await a.start(body)
        await asyncio.sleep(5)
        a.crash()
        await run.result()
        assert ([each.node for each in world.executions], left) == (["a", "b"], ["finally"])

    assert sim.run(scenario, [body]).crashes == 1


@workflow
async def parked() -> None:
    async with Hook(token="nobody-calls") as hook:
        await hook.receive()


def test_a_run_that_nothing_can_wake_is_reported_with_what_it_awaits():
    async def starts(world):
        return await world.start(parked)

    async def waits(world):
        await (await starts(world)).result()

    assert sim.run(starts, [parked]).stalled == ("parked#1 awaits hook nobody-calls",)
    with pytest.raises(sim.Failure, match=r"stalled: .* awaits hook nobody-calls"):
        sim.run(waits, [parked])


def test_a_hold_that_cannot_be_reached_is_an_error():
    async def scenario(world):
        hold = world.hold(before="step_failed")
        await world.start(checkout.options(delay=60))
        await hold

    with pytest.raises(sim.Failure, match="the hold of a writer before step_failed was never reached"):
        sim.run(scenario, [checkout], resources=[Bank()])


def test_a_scenario_that_never_ends_runs_out_of_budget():
    async def forever(world):
        while True:
            await asyncio.sleep(1)

    with pytest.raises(sim.Failure, match="budget: it was still going after 500 rounds"):
        sim.run(forever, [parked], budget=500)


def test_a_scenario_that_polls_without_sleeping_sees_time_pass():
    async def polls(world):
        while world.elapsed == 0:
            await asyncio.sleep(0)

    assert not sim.run(polls, [parked], budget=5000).violations


_TICKS = itertools.count()


@workflow
async def passes_the_time() -> None:
    await double(time.time_ns() + next(_TICKS))


@workflow
async def returns_outside_state() -> int:
    return next(_TICKS)


@pytest.mark.parametrize("definition", [passes_the_time, returns_outside_state])
def test_a_body_that_is_not_deterministic_is_found_without_any_fault(definition):
    async def scenario(world):
        await (await world.start(definition)).result()

    with pytest.raises(sim.Failure, match=r"agreement: .* Keep time.time\(\), random") as caught:
        sim.run(scenario, [definition])
    assert "cold replay" in {violation.rule for violation in caught.value.trace.violations}


@step
async def streams(port: int) -> str:
    await asyncio.open_connection("127.0.0.1", port)
    return "real"


@step
def blocks(port: int) -> str:
    with socket.socket() as connection:
        connection.connect(("127.0.0.1", port))
    return "real"


@step
async def requests(port: int) -> str:
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        return (await client.get(f"http://127.0.0.1:{port}")).text


@pytest.mark.parametrize("fetch", [streams, blocks, requests])
def test_real_io_in_a_step_points_to_a_stand_in(fetch):
    @workflow
    async def body(port: int) -> str:
        return await fetch(port)

    with socket.create_server(("127.0.0.1", 0)) as server:

        async def scenario(world):
            run = await world.start(body, server.getsockname()[1])
            assert await run.result() == "stand-in"

        with pytest.raises(sim.Failure, match=f"step '{fetch.name}' did real I/O .* steps="):
            sim.run(scenario, [body])
        sim.run(scenario, [body], steps={fetch: lambda port: "stand-in"})


def test_schedules_observers_and_a_codec_work_under_faults():
    told = set()

    async def scenario(world):
        told.clear()
        await world.schedule("hourly", checkout, every=3600)
        await asyncio.sleep(3.5 * 3600)
        assert len(told) == 3

    observer = Plugin("observer", on_finished=lambda info: told.add(info.id))
    settings = {"codec": Encrypted([bytes(32)])}
    report = sim.explore(
        scenario, [checkout], seeds=5, resources=[Bank()], plugins=[observer], settings=settings
    )
    assert report.faults


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": -1}, "nodes"),
        ({"fence": "off"}, "fence must be True or False"),
        ({"log": "sorted"}, "log must be"),
        ({"faults": ["crash"]}, "faults must be a sim.Faults"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": []}, "seeds is empty"),
        ({"steps": {"charge": print}}, "steps must map"),
        ({"settings": {"store": "x.db"}}, "settings has no 'store'"),
        ({"fense": True}, "no option 'fense'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(Invalid, match=message):
        sim.explore(sums_add_up, [sums], **options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"crash": 0.1}, "crash must be True or False"),
        ({"plan": ["crash"]}, "a plan is a list of"),
        ({"plan": [("crash", "a", "soon")]}, "a plan is a list of"),
        ({"plan": 3}, "a plan is a list of"),
        ({"plan": [("fire", "a", 1)]}, "no fault 'fire'"),
    ],
)
def test_a_wrong_fault_is_named(given, message):
    with pytest.raises(Invalid, match=message):
        sim.Faults(**given)


def test_a_machine_needs_the_fence():
    door = Machine("door", [State("open", On("shut", to="closed")), State("closed", final=True)])
    with pytest.raises(Unsupported):
        sim.run(sums_add_up, [door], fence=False)
