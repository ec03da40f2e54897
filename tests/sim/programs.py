"""Generated workflows: a tree of operations that one workflow interprets, and what the world does to it."""

import asyncio
import contextlib

from hypothesis import strategies as st

from perdure import (
    Cancelled,
    Duplicate,
    Hook,
    HookConflict,
    Limit,
    NotFound,
    Permanent,
    Rate,
    Retry,
    RunError,
    RunTimeout,
    WaitTimeout,
    WrongState,
    current,
    emit,
    new_uuid,
    now,
    receive,
    resource,
    rng,
    run_id,
    set_attributes,
    spawn,
    step,
    update_data,
    workflow,
)
from tests.sim import meddling


@step(retry=Retry(attempts=3, delay=1))
async def work(path: str, seconds: float, failures: int, writes: bool) -> str:
    if writes:
        set_attributes({"step": path})
        await emit(path)
    await asyncio.sleep(seconds)
    if current().attempt <= failures:
        raise Permanent("planned") if failures > 3 else ConnectionError("planned")
    return path


class Debits:
    """The key of each debit. Every rewind and fork keeps that step, so one call never has two."""

    def __init__(self):
        self.keys = {}


@step(retry=Retry(attempts=3, delay=1))
async def debit(path: str, seconds: float, failures: int, writes: bool) -> str:
    resource(Debits).keys.setdefault((run_id(), path), set()).add(current().idempotency_key)
    return await work(path, seconds, failures, writes)


VARIANTS = {
    "debit": debit,
    "drawn": work.options(name="drawn"),
    "plain": work,
    "remote": work.options(name="remote", executor="remote"),
    "limited": work.options(name="limited", concurrency=Limit(1)),
    "rated": work.options(name="rated", rate=Rate(1, 2)),
}


async def perform(operation, path):
    kind, *rest = operation

    def parts():
        return [perform(each, f"{path}.{index}") for index, each in enumerate(rest)]

    match kind:
        case "step":
            variant, *arguments = rest
            path += f" {new_uuid()} {run_id()}" if variant == "drawn" else ""
            assert await VARIANTS[variant](path, *arguments) == path, "a result reached another call"
        case "sleep":
            await asyncio.sleep(rest[0])
        case "signal":
            with contextlib.suppress(WaitTimeout):
                return ["got", await receive("go", int, timeout=rest[0])]
        case "hook":
            with contextlib.suppress(WaitTimeout, HookConflict):
                async with Hook(int, token=rest[0]) as hook:
                    return ["got", await hook.receive(timeout=rest[1])]
        case "write":
            set_attributes({"body": path})
            update_data({path: rng().randrange(100)})
            await emit(path)
        case "sequence":
            return [await perform(each, f"{path}.{index}") for index, each in enumerate(rest)]
        case "gather":
            return await asyncio.gather(*parts())
        case "race":
            tasks = [asyncio.create_task(part) for part in parts()]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            return [task.result() for task in done]
        case "finally":
            try:
                return await perform(rest[0], f"{path}.try")
            finally:
                await perform(rest[1], f"{path}.finally")
        case "timeout":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rest[0]):
                    return await perform(rest[1], f"{path}.in")
        case "catch":
            with contextlib.suppress(ConnectionError, Permanent):
                return await perform(rest[0], f"{path}.in")
        case "child":
            return await program([rest[0]])
        case "queued":
            return await queued(rest[0])
        case "spawn":
            return await spawn(program, [rest[0]])
        case "named":
            with contextlib.suppress(Duplicate):  # the id is taken, with other arguments
                return await job.options(id=JOB)(*rest)
        case "keyed":
            return await job.options(key="shared")(*rest)
    return now().timestamp()


@workflow
async def program(laps: list) -> object:
    result = await perform(laps[0], f"{len(laps)}/{rng().randrange(10**9)}")
    if laps[1:]:
        program.continue_as_new(laps[1:])
    return result


@workflow(concurrency=Limit(1))
async def queued(seconds: float) -> None:
    await work("queued", seconds, 0, False)


@workflow
async def job(seconds: float, failures: int) -> None:
    """A child that several parents may share, by its id or its key. It is slow to stop."""
    try:
        await VARIANTS["limited"]("job", seconds, failures, False)
    except asyncio.CancelledError:
        await asyncio.sleep(2)
        raise


DEFINITIONS = [program, queued, job, VARIANTS["remote"]]
ROOT, JOB = "root", "job"

# Few distinct times, so that things often fall on one instant.
_seconds = st.sampled_from([0, 1, 1, 2, 5])
_deadlines = st.sampled_from([1, 2, 5, 20])
_tokens = st.sampled_from(["x", "x", "y", None])
_leaves = st.one_of(
    st.tuples(
        st.just("step"),
        st.sampled_from(["plain", "plain", "debit", "debit", "drawn", "limited", "rated", "remote"]),
        _seconds,
        st.sampled_from([0, 0, 0, 0, 1, 3, 4]),
        st.booleans(),
    ),
    st.tuples(
        st.just("step"), st.sampled_from(["plain", "debit", "drawn"]), _seconds, st.just(0), st.just(False)
    ),
    st.tuples(st.sampled_from(["sleep", "signal", "queued"]), _deadlines),
    st.tuples(st.just("hook"), _tokens, _deadlines),
    st.just(("write",)),
    st.tuples(
        st.sampled_from(["named", "named", "keyed"]), st.sampled_from([1, 1, 5]), st.sampled_from([0, 0, 4])
    ),
).map(list)


def _composed(inner):
    several = st.lists(inner, min_size=2, max_size=3)
    return st.one_of(
        st.builds(
            lambda kind, parts: [kind, *parts], st.sampled_from(["sequence", "gather", "race"]), several
        ),
        st.builds(lambda kind, parts: [kind, *parts], st.sampled_from(["gather", "race"]), several),
        st.tuples(st.just("finally"), inner, inner).map(list),
        st.tuples(st.just("timeout"), _deadlines, inner).map(list),
        st.tuples(st.sampled_from(["catch", "child", "child", "spawn"]), inner).map(list),
    )


_operations = _composed(st.recursive(_leaves, _composed, max_leaves=4))
_acts = st.tuples(
    _seconds,
    st.sampled_from(
        [
            *["signal", "signal", "x", "x", "y", "cancel", "force", "wake", "retry", "retry"],
            *["delete", "renew", "replace", "replace", "delete job", "retry job", "force job"],
        ]
    ),
    st.booleans(),
    meddling.LATENESS,
)
_repairs = st.tuples(
    st.sampled_from([0, 0, 1, 2, 5]),
    st.sampled_from(
        [
            *[
                "rewind",
                "rewind",
                "rewind",
                "fork",
                "fork",
                "rewind job",
                "pause",
                "pause",
                "pause",
                "pause job",
            ],
            *["pause-workflow program", "pause-workflow program", "pause-workflow queued", "pause-step work"],
            *["pause-step debit", "pause-step limited", "pause-step rated", "pause-step remote"],
            *["resize limited", "resize rated", "resize queued"],
        ]
    ),
    st.integers(0, 5),
    meddling.LATENESS,
)
"""The number picks the call to go back to, or says how long a hold lasts."""
_afterwards = st.tuples(st.sampled_from(["retry", "rewind", "rewind", "fork"]), st.integers(0, 5))
CASES = st.fixed_dictionaries(
    {
        "laps": st.lists(_operations, min_size=1, max_size=2),
        "acts": st.lists(_acts, max_size=6),
        "repairs": st.lists(_repairs, max_size=4),
        "afterwards": st.lists(_afterwards, max_size=3),
        "named": st.sampled_from([True, True, False]),
        "key": st.sampled_from([None, "root"]),
        "timeout": st.sampled_from([None, None, None, 5]),
        "retry": st.booleans(),
        "observer": meddling.OBSERVERS,
        "settings": st.sampled_from([{}, {}, {}, {"max_resident": 0}, {"max_steps": 1}, {"retention": 2}]),
    }
)


def simulation(case):
    """The scenario, the definitions and the options for one case."""
    observer = meddling.Observer(case["observer"])
    debits = Debits()
    root = program.options(id=ROOT if case["named"] else None, key=case["key"], timeout=case["timeout"])

    async def scenario(world):
        observer.reset()
        debits.keys.clear()
        run = await world.start(root, case["laps"])

        async def start(runtime):
            await runtime.start(root.options(id=run.id), case["laps"])

        async with meddling.Meddler(world, start) as meddler:
            repairs = asyncio.create_task(_repair(meddler, run, case["repairs"]))
            for number, (pause, act, with_id, lateness) in enumerate(case["acts"]):
                await asyncio.sleep(pause)
                act, _, whom = act.partition(" ")
                if act in meddling.ACTS:
                    await meddler.act(act, whom or run.id, lateness)
                else:
                    with contextlib.suppress(WrongState, NotFound):
                        await _send(world, run, act, number, f"message-{number % 2}" if with_id else None)
            await repairs
        with contextlib.suppress(NotFound, Duplicate):
            if await _fails(run) and case["retry"]:
                try:
                    await run.retry(force=True)
                except WrongState as refusal:
                    assert "two of its hooks would hold one token" in str(refusal)
                await _fails(run)
            for act, place in case["afterwards"]:
                await meddler.act(act, run.id, 0, place, keep=[debit, VARIANTS["limited"]][: 1 + place % 2])
                run = world.get(meddler.forks.pop()) if meddler.forks else run
                await _fails(run)
        assert await world.stalled() == []
        assert all(len(keys) == 1 for keys in debits.keys.values()), "a kept step ran under two keys"

    options = {"plugins": observer.plugins, "settings": case["settings"], "resources": [debits]}
    return scenario, DEFINITIONS, options


async def _repair(meddler, run, repairs):
    for pause, words, number, lateness in repairs:
        await asyncio.sleep(pause)
        act, _, whom = words.partition(" ")
        if act in meddling.HOLDS:
            await meddler.hold(act, whom or run.id, number * number)
        else:
            await meddler.act(act, whom or run.id, lateness, number, keep=[debit])


async def _send(world, run, act, number, id):
    match act:
        case "signal":
            await run.signal("go", number, id=id)
        case "cancel":
            await run.cancel()
        case "wake":
            await run.wake()
        case token:
            await world.deliver(token, number, id=id)


async def _fails(run):
    try:
        got = list(_payloads(await run.result()))
        assert len(got) == len(set(got)), "a payload was received twice"
    except Cancelled:
        pass
    except RunError as error:
        planned = isinstance(error.__cause__, ConnectionError | Permanent | RunTimeout | Cancelled)
        if not planned and "a rewind has kept" not in str(error):
            raise
        return True
    return False


def _payloads(result):
    if isinstance(result, list):
        yield from result[1:] if result[0] == "got" else (got for each in result for got in _payloads(each))
