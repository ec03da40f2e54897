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
    Plugin,
    Rate,
    Retry,
    RunError,
    RunTimeout,
    WaitTimeout,
    WrongState,
    current,
    emit,
    now,
    receive,
    rng,
    set_attributes,
    spawn,
    step,
    update_data,
    workflow,
)


@step(retry=Retry(attempts=3, delay=1))
async def work(path: str, seconds: float, failures: int, writes: bool) -> str:
    if writes:
        set_attributes({"step": path})
        await emit(path)
    await asyncio.sleep(seconds)
    if current().attempt <= failures:
        raise Permanent("planned") if failures > 3 else ConnectionError("planned")
    return path


VARIANTS = {
    "plain": work,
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
    return now().timestamp()


@workflow
async def program(laps: list) -> object:
    result = await perform(laps[0], str(len(laps)))
    if laps[1:]:
        program.continue_as_new(laps[1:])
    return result


@workflow(concurrency=Limit(1))
async def queued(seconds: float) -> None:
    await work("queued", seconds, 0, False)


DEFINITIONS = [program, queued]

# Few distinct times, so that things often fall on one instant.
_seconds = st.sampled_from([0, 1, 1, 2, 5])
_deadlines = st.sampled_from([1, 2, 5, 20])
_tokens = st.sampled_from(["x", "y"])
_leaves = st.one_of(
    st.tuples(
        st.just("step"),
        st.sampled_from(["plain", "plain", "plain", "limited", "rated"]),
        _seconds,
        st.sampled_from([0, 0, 0, 0, 1, 3, 4]),
        st.booleans(),
    ),
    st.tuples(st.just("step"), st.just("plain"), _seconds, st.just(0), st.just(False)),
    st.tuples(st.sampled_from(["sleep", "signal", "queued"]), _deadlines),
    st.tuples(st.just("hook"), _tokens, _deadlines),
    st.just(("write",)),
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
_acts = st.sampled_from(["signal", "signal", "x", "x", "y", "cancel", "force", "wake", "retry"])
CASES = st.fixed_dictionaries(
    {
        "laps": st.lists(_operations, min_size=1, max_size=2),
        "acts": st.lists(st.tuples(_seconds, _acts), max_size=5),
        "timeout": st.sampled_from([None, None, None, 5]),
        "retry": st.booleans(),
        "observed": st.booleans(),
        "settings": st.sampled_from([{}, {}, {"max_resident": 0}, {"max_steps": 1}]),
    }
)


def simulation(case):
    """The scenario, the definitions and the options for one case."""
    told = set()

    async def scenario(world):
        told.clear()
        run = await world.start(program.options(timeout=case["timeout"]), case["laps"])
        for number, (pause, act) in enumerate(case["acts"]):
            await asyncio.sleep(pause)
            with contextlib.suppress(WrongState, NotFound, Duplicate):
                await _act(world, run, act, number)
        if await _fails(run) and case["retry"]:
            with contextlib.suppress(Duplicate):
                await run.retry(force=True)
            await _fails(run)
        assert await world.stalled() == []
        assert not case["observed"] or told == {info.id async for info in world.runs()}

    plugins = [Plugin("observer", on_finished=lambda info: told.add(info.id))] * case["observed"]
    return scenario, DEFINITIONS, {"plugins": plugins, "settings": case["settings"]}


async def _act(world, run, act, number):
    match act:
        case "signal":
            await run.signal("go", number)
        case "cancel" | "force":
            await run.cancel(force=act == "force")
        case "wake":
            await run.wake()
        case "retry":
            await run.retry(force=True)
        case token:
            await world.deliver(token, number)


async def _fails(run):
    try:
        got = list(_payloads(await run.result()))
        assert len(got) == len(set(got)), "a payload was received twice"
    except Cancelled:
        pass
    except RunError as error:
        if not isinstance(error.__cause__, ConnectionError | Permanent | RunTimeout | Cancelled):
            raise
        return True
    return False


def _payloads(result):
    if isinstance(result, list):
        yield from result[1:] if result[0] == "got" else (got for each in result for got in _payloads(each))
