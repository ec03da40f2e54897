"""`executor="process"`, with real children."""

import asyncio
import functools
import logging
import os
import signal
import subprocess
import sys
import textwrap
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from perdure import (
    BlockingRuntime,
    ContextFilter,
    HeartbeatTimeout,
    Invalid,
    Limit,
    Machine,
    On,
    Permanent,
    Plugin,
    Retry,
    RunError,
    Runtime,
    State,
    StepError,
    StepTimeout,
    sim,
    step,
    workflow,
)
from perdure.actors.steps.attempt import Attempt
from perdure.plugins import opentelemetry
from perdure.testing import VirtualRuntime
from tests.runtime import child_steps as steps
from tests.waiting import eventually, reaches

ROOT = Path(__file__).parents[2]


@workflow
async def call(name: str, args: list, options: dict) -> object:
    if "attempts" in options:
        options["retry"] = Retry(options.pop("attempts"))
    if "limit" in options:
        options["concurrency"] = Limit(options.pop("limit"))
    return await getattr(steps, name).options(**options)(*args)


async def start(rt, name, *args, **options):
    return await rt.start(call, name, list(args), options)


async def result(rt, name, *args, **options):
    return await (await start(rt, name, *args, **options)).result()


async def cause(run):
    with pytest.raises(RunError) as failed:
        await run.result()
    return failed.value.__cause__


async def spinning(file):
    await eventually(file.exists)
    return [int(each) for each in file.read_text().split()]


def running(pids):
    """An orphan's zombie is not ours to reap, so it counts as gone."""
    listed = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(map(str, pids))], capture_output=True)
    return [state for state in listed.stdout.split() if not state.startswith(b"Z")]


async def test_values_cross_by_their_annotations_and_one_child_serves_until_the_runtime_stops(sqlite_url):
    due = datetime(2030, 1, 2, tzinfo=ZoneInfo("Europe/Oslo"))

    @workflow
    async def prints() -> list[int]:
        page = await steps.turn(steps.Page(1, due), by=2)
        assert (page, page.due.tzinfo) == (steps.Page(3, due), due.tzinfo)
        assert await steps.length("é" * 200_000, times=3) == 600_000
        assert await steps.Printer.model() == "Printer"
        return await asyncio.gather(steps.pid(), steps.pid())

    async with Runtime([prints], store=sqlite_url, max_processes=1) as rt:
        first, second = await (await rt.start(prints)).result()
        assert first == second != os.getpid()
        group = os.getpgid(first)
    assert not running([first, group])


async def test_failures_are_those_of_any_step(caplog):
    async with VirtualRuntime([call]) as rt:
        assert await result(rt, "fail", "jam") == 2
        run = await start(rt, "fail", "jam", attempts=1)
        jammed = await cause(run)
        assert (type(jammed), jammed.tray) == (steps.Jammed, 2)
        assert "in fail\n    raise Jammed(2)" in caplog.text
        assert type(await cause(await start(rt, "fail", "permanent"))) is Permanent
        unstorable = await cause(await start(rt, "fail", "unstorable"))
        assert type(unstorable) is Invalid and "the result of step 'fail'" in str(unstorable)
        assert "sys.exit(4)" in str(await cause(await start(rt, "fail", "exit", attempts=1)))
        for what in "resource", "runtime":
            error = await cause(await start(rt, "fail", what, attempts=1))
            assert type(error) is Invalid and what in str(error) and "runs in a child" in str(error)
        later = await start(rt, "fail", "later")
        await rt.advance(3599)
        assert not (await later.info()).status.finished
        await rt.advance(1)
        assert await later.result() == 2


async def test_a_crash_fails_only_its_own_attempt(tmp_path, caplog):
    async with VirtualRuntime([call], max_processes=2) as rt:
        beside = await start(rt, "beat_until", str(tmp_path / "go"))
        await eventually((tmp_path / "go.begun").exists)
        assert await result(rt, "fail", "segfault") == 2
        assert "the process of step 'fail' was killed by SIGSEGV" in caplog.text
        error = await cause(await start(rt, "fail", "_exit", attempts=1))
        assert type(error) is StepError and "exited with status 3" in str(error)
        (tmp_path / "go").touch()
        idle = await beside.result()
        os.kill(idle, signal.SIGKILL)
        # `ps` shows a zombie while its other threads are still ending, which is before its parent can tell.
        await eventually(lambda: os.waitid(os.P_PID, idle, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        assert await result(rt, "pid") != idle


@pytest.mark.parametrize("how", ["timeout", "heartbeat", "cancel", "shutdown"])
async def test_a_step_that_holds_the_gil_is_ended_with_the_programs_that_it_started(how, tmp_path):
    options = {how: 10} if how in ("timeout", "heartbeat") else {}
    async with VirtualRuntime([call], shutdown_grace=0) as rt:
        run = await start(rt, "spin", str(tmp_path / "pids"), **options)
        pids = await spinning(tmp_path / "pids")
        assert len(running(pids)) == 3
        if how == "cancel":
            await run.cancel()
            await reaches(run, "cancelled")
            assert not running(pids[:1])
        elif options:
            await rt.advance(10, patience=0)
            assert type(await cause(run)) is (StepTimeout if how == "timeout" else HeartbeatTimeout)
        if how != "shutdown":
            await eventually(lambda: not running(pids))
    await eventually(lambda: not running(pids))


async def test_waiting_for_a_process_does_not_count_toward_a_timeout(tmp_path):
    async with VirtualRuntime([call], max_processes=1) as rt:
        first = await start(rt, "spin", str(tmp_path / "first"), timeout=100)
        await spinning(tmp_path / "first")
        second = await start(rt, "spin", str(tmp_path / "second"), timeout=10)
        await rt.advance(109, patience=0)
        assert type(await cause(first)) is StepTimeout
        await spinning(tmp_path / "second")
        assert not (await second.info()).status.finished
        await rt.advance(1, patience=0)
        assert type(await cause(second)) is StepTimeout


async def test_heartbeats_keep_it_alive_and_a_flood_of_them_is_thinned(tmp_path, monkeypatch):
    beats, beat = [], Attempt.beat
    monkeypatch.setattr(Attempt, "beat", lambda *args: (beat(*args), beats.append(None)))
    async with VirtualRuntime([call]) as rt:
        run = await start(rt, "beat_until", str(tmp_path / "go"), heartbeat=10, limit=1)
        held = await start(rt, "beat_until", str(tmp_path / "held"), limit=1)
        for _ in range(3):
            beats.clear()
            await eventually(lambda: len(beats) > 1)
            await rt.advance(9, patience=0)
        assert not (tmp_path / "held.begun").exists()
        for name in "held", "go":
            (tmp_path / name).touch()
        assert await run.result() == await held.result()
        beats.clear()
        await result(rt, "beat_often", 50_000)
    assert 0 < len(beats) < 10_000


async def test_its_last_progress_reaches_the_next_attempt():
    async with VirtualRuntime([call]) as rt:
        assert await result(rt, "resume") == 1000


async def test_it_knows_its_run_and_reports_to_it():
    seen = []

    async def around_step(context, proceed):
        seen.append(context)
        return await proceed() | {"wrapped": True}

    async with VirtualRuntime([call], plugins=[Plugin("p", around_step=around_step)]) as rt:
        run = await rt.start(call.options(labels={"floor": "3"}), "report", [200], {})
        here = await run.result()
        assert [chunk.value async for chunk in run.stream()] == list(range(200))
        assert (await run.info()).attributes == {"tray": "2"}
    assert here.pop("wrapped") and here.pop("pid") != os.getpid()
    assert here == {name: getattr(seen[0], name) for name in here}
    assert (here["run_id"], here["labels"]) == (run.id, {"floor": "3"})


async def test_its_log_records_and_its_trace_are_the_workers(caplog):
    caplog.set_level(logging.INFO, "child_steps")
    spans, tracers = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    context.attach(baggage.set_baggage("user", "17"))
    caplog.handler.addFilter(added := ContextFilter())
    try:
        async with VirtualRuntime([call], plugins=[opentelemetry(tracer_provider=tracers)]) as rt:
            await (run := await start(rt, "log")).result()
            traced = await result(rt, "trace")
    finally:
        caplog.handler.removeFilter(added)
    info, error = (record for record in caplog.records if record.name == "child_steps")
    assert (info.getMessage(), info.tray, info.run_id, info.step) == ("50% of a", 2, run.id, "log")
    assert error.levelname == "ERROR" and "Jammed: tray 2 is jammed" in caplog.text
    [span] = (each for each in spans.get_finished_spans() if each.name == "step trace")
    assert traced == [f"{span.context.span_id:x}", "17"]


def test_on_a_blocking_runtime_it_outlives_sigterm_and_its_own_forks_do_not():
    with BlockingRuntime([call], store="memory://", max_processes=1) as rt:
        assert rt.start(call, "fork_and_signal", [], {}).result() == [-signal.SIGTERM, 4]


async def passing(context, proceed):
    return await proceed()


@pytest.mark.parametrize("plugins", [[], [Plugin("p", around_step=passing)]], ids=["bare", "wrapped"])
async def test_it_can_be_a_machines_task_or_check_and_a_failures_handler(plugins):
    approval = On("approve", to="done", payload=dict, check=steps.approve)
    job = Machine("job", [State("counted", approval, on_entry=[steps.count]), State("done", final=True)])

    @workflow(on_failure=steps.mourn)
    async def jams() -> None:
        await steps.fail.options(retry=Retry(attempts=1))("jam")

    async with VirtualRuntime([job, jams], plugins=plugins) as rt:
        run = await rt.start(job, {"text": "abc"})
        await rt.settle()
        with pytest.raises(ValueError, match="miscounted"):
            await run.send("approve", {"pages": 2})
        await run.send("approve", {"pages": 3})
        data = await run.result()
        assert data["pages"] == 3 and data["pid"] != os.getpid()
        await cause(failed := await rt.start(jams))
        assert (await failed.info()).attributes == {"mourned": "fail 2"}


async def test_a_stand_in_and_a_direct_call_need_no_child():
    async with VirtualRuntime([call], steps={steps.pid: lambda: -os.getpid()}) as rt:
        assert await result(rt, "pid") == -os.getpid()
    assert await steps.pid() == os.getpid()


def test_the_simulator_runs_it_in_place():
    async def scenario(world):
        runs = [await start(world, "fail", "jam"), await start(world, "report", 2), await start(world, "pid")]
        attempt, here, pid = [await run.result() for run in runs]
        assert (attempt, here["step"], pid) == (2, "report", os.getpid())

    sim.explore(scenario, [call], seeds=10, settings={"max_processes": 1})


def test_what_has_no_name_in_its_module_is_refused_where_it_is_declared():
    def local() -> None: ...

    for function in local, lambda: None, functools.partial(steps.doubled, len):
        with pytest.raises(Invalid, match=r"step 'f' .* a child process cannot import it"):
            step(name="f", executor="process")(function)
    with pytest.raises(Invalid, match="cannot import it"):
        step(local).options(executor="process")
    with pytest.raises(Invalid, match="max_processes"):
        Runtime(max_processes=0)


async def test_an_instances_method_and_a_module_that_is_gone_are_refused_with_no_retry(tmp_path, monkeypatch):
    (tmp_path / "fleeting.py").write_text("def work() -> None: ...")
    monkeypatch.syspath_prepend(tmp_path)
    gone = step(executor="process")(__import__("fleeting").work)
    (tmp_path / "fleeting.py").unlink()

    @workflow
    async def refused(method: bool) -> None:
        await (steps.Printer().serial.options(retry=Retry()) if method else gone)()

    async with VirtualRuntime([refused]) as rt:
        error = await cause(await rt.start(refused, True))
        assert type(error) is Invalid and "Printer.serial does not lead to it" in str(error)
        error = await cause(await rt.start(refused, False))
        assert type(error) is Invalid and "cannot import work from fleeting" in str(error)
        assert type(error.__cause__) is ModuleNotFoundError
    del sys.modules["fleeting"]


SCRIPT = """
import atexit, logging
from perdure import BlockingRuntime, Retry, step, workflow

logger = logging.getLogger(__name__)
logger.addHandler(logging.StreamHandler())

class Jammed(Exception): ...

@step(executor="process", retry=Retry(attempts=1))
def jam() -> None:
    atexit.register(print, "the child exits")
    logger.info("jamming")
    raise Jammed

@workflow
async def job() -> str:
    try:
        await jam()
    except Exception as error:
        return f"{type(error) is Jammed} {error}"

def main():
    logger.setLevel("INFO")
    with BlockingRuntime([job], store="memory://") as rt:
        print(rt.start(job).result(), flush=True)
"""
GUARDED = SCRIPT + "if __name__ == '__main__': main()"
SPAWNED = GUARDED.replace(
    ": main()", ": __import__('multiprocessing').get_context('spawn').Process(target=main).start()"
)


@pytest.mark.parametrize(
    ("text", "arguments", "said"),
    [
        (GUARDED, ["app.py"], "True \nthe child exits\n"),
        (GUARDED, ["-m", "app"], "True \nthe child exits\n"),
        (SPAWNED, ["app.py"], "True \nthe child exits\n"),
        (SCRIPT + "main()", ["app.py"], "app.py opens a Runtime; open it in a function, or under `if __name"),
        ("", ["-c", GUARDED], "it was typed in, and is in no file"),
    ],
    ids=["script", "module", "spawned", "unguarded", "no file"],
)
def test_a_step_of_the_main_script(text, arguments, said, tmp_path):
    (tmp_path / "app.py").write_text(text)
    command = [sys.executable, "-W", "error", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and said in done.stdout, done.stderr
    assert done.stderr.count("jamming") == (text in (GUARDED, SPAWNED)) and "Warning" not in done.stderr


async def test_children_die_with_a_worker_that_is_killed_though_a_fork_of_it_lives_on(tmp_path):
    script = """
        import os, sys, time
        from perdure import BlockingRuntime, workflow
        from tests.runtime.child_steps import spin

        @workflow
        async def job(file: str) -> None:
            await spin(file)

        with BlockingRuntime([job], store="memory://") as rt:
            rt.start(job, sys.argv[1])
            input()
            if os.fork():
                print("forked", flush=True)
            sys.stdin.read()
            os._exit(0)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path / "pids"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        try:
            pids = await spinning(tmp_path / "pids")
            os.write(worker.stdin.fileno(), b"\n")
            assert worker.stdout.readline() == b"forked\n" and len(running(pids)) == 3
        finally:
            worker.kill()
            worker.wait()
        await eventually(lambda: not running(pids))
