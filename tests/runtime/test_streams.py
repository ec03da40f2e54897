"""Streams: durable, numbered without a gap, readable from anywhere, and no part of the log."""

import asyncio
import json
import sys
from decimal import Decimal

import pytest

from perdure import Invalid, NotFound, Retry, RunError, Runtime, current, emit, receive, step, workflow
from tests.waiting import eventually, reaches


@step(retry=Retry(2, delay=0))
async def speak(words: list[str], stumble: bool = False) -> None:
    for word in words:
        await emit(word)
        if stumble and current().attempt == 1:
            raise OSError("cut off")


@workflow
async def talk(words: list[str]) -> None:
    await emit("begun", stream="progress")
    await speak(words)
    await receive("more")
    await emit("resumed", stream="progress")
    await speak(["bye"])


async def values(run, *args, **options):
    return [chunk.value async for chunk in run.stream(*args, **options)]


async def test_chunks_are_read_as_they_come_and_the_stream_ends_with_the_run(store_url):
    async with Runtime([talk], store=store_url) as rt:
        run = await rt.start(talk, ["a", "b"])
        chunks = []
        async for chunk in run.stream():
            chunks.append(chunk)
            if chunk.value == "b":
                await run.signal("more")
        assert (await run.info()).status == "completed"
        assert [(chunk.index, chunk.value) for chunk in chunks] == [(0, "a"), (1, "b"), (2, "bye")]
        assert chunks[0].call == chunks[1].call != chunks[2].call
        assert await values(run, "progress") == ["begun", "resumed"]
        assert await values(run, "unused") == await values(run, start=99) == []
        assert "begun" not in repr(await run.events())


async def test_a_replay_repeats_no_chunk_and_a_reader_resumes_by_index(durable_url):
    words = [str(n) for n in range(1200)]
    async with Runtime([talk], store=durable_url) as rt:
        await reaches(await rt.start(talk.options(id="t"), words), "waiting")
    async with Runtime([talk], store=durable_url) as rt:
        await rt.get("t").signal("more")
        assert await values(rt.get("t"), start=150) == [*words[150:], "bye"]
        assert await values(rt.get("t"), "progress") == ["begun", "resumed"]


READER = """
import asyncio, json, sys
from perdure import Runtime

async def main():
    async with Runtime(store=sys.argv[1]) as client:
        async for chunk in client.get("t").stream():
            print(json.dumps(chunk.value), flush=True)

asyncio.run(main())
"""


async def test_another_process_follows_a_stream_live(durable_url):
    async with Runtime([talk], store=durable_url) as rt:
        run = await rt.start(talk.options(id="t"), ["é\0"])
        reader = await asyncio.create_subprocess_exec(
            sys.executable, "-c", READER, durable_url, stdout=asyncio.subprocess.PIPE
        )
        first = await reader.stdout.readline()
        await run.signal("more")
        rest, _ = await reader.communicate()
    assert (json.loads(first), json.loads(rest), reader.returncode) == ("é\0", "bye", 0)


async def test_execution_lets_a_reader_drop_a_broken_attempt(store_url):
    @workflow
    async def stumbling() -> None:
        await speak(["a", "b"], stumble=True)

    async with Runtime([stumbling], store=store_url) as rt:
        chunks = [chunk async for chunk in (await rt.start(stumbling)).stream()]
    assert [(chunk.execution, chunk.value) for chunk in chunks] == [(1, "a"), (2, "a"), (2, "b")]
    assert len({chunk.call for chunk in chunks}) == 1


async def test_execution_rises_after_a_shutdown_and_after_a_retry(durable_url):
    plan = ["hang", "fail", "pass"]

    @step(retry=Retry(1))
    async def unsteady() -> None:
        await emit(how := plan.pop(0))
        if how == "hang":
            await asyncio.Event().wait()
        if how == "fail":
            raise OSError(how)

    @workflow
    async def job() -> None:
        await emit("body")
        await unsteady()

    async with Runtime([job], store=durable_url, shutdown_grace=0) as rt:
        run = await rt.start(job.options(id="j"))
        assert (await anext(run.stream(start=1))).value == "hang"
    async with Runtime([job], store=durable_url) as rt:
        await reaches(rt.get("j"), "failed")
        await rt.get("j").retry()
        chunks = [(chunk.value, chunk.execution) async for chunk in rt.get("j").stream()]
    assert chunks == [("body", 0), ("hang", 1), ("fail", 2), ("pass", 3)]


async def test_chunks_are_durable_before_their_steps_result(store_url):
    @step
    async def count() -> int:
        stream = current().runtime.get(current().run_id).stream(start=299)
        return (await asyncio.wait_for(anext(stream), 30)).index

    @workflow
    async def job() -> int:
        await asyncio.gather(*(speak(["x"] * 100) for _ in range(3)))
        return await count()

    async with Runtime([job], store=store_url) as rt:
        assert await (await rt.start(job)).result() == 299


async def test_a_chunk_is_plain_json_and_one_that_cannot_be_stored_fails_by_name():
    @workflow
    async def job() -> None:
        await emit({"price": Decimal("1.10")})
        await emit(object(), stream="odd")

    async with Runtime([job], store="memory://") as rt:
        run = await rt.start(job)
        assert await values(run) == [{"price": "1.10"}]
        with pytest.raises(RunError, match="a chunk of stream 'odd'"):
            await run.result()


async def test_a_reader_is_released_by_a_forced_cancel_and_refused_for_bad_input(store_url):
    async with Runtime([talk], store=store_url) as rt:
        run, read = await rt.start(talk, ["a"]), []

        async def follow():
            async for chunk in run.stream():
                read.append(chunk.value)

        reader = asyncio.create_task(follow())
        await eventually(lambda: read)
        await run.cancel(force=True)
        await reader
        with pytest.raises(Invalid, match="start"):
            await values(run, start=-1)
        await run.delete()
        with pytest.raises(NotFound):
            await values(run)
    assert read == ["a"]
