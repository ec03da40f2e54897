"""The agent streams its words, runs its tools side by side, and repeats no finished turn."""

import asyncio
import subprocess
import sys

import pytest

from examples.agent import MAX_TURNS, Model, ToolCall, agent, follow, weather
from perdure import RunError, Runtime
from perdure.testing import VirtualRuntime

QUESTION = "How warm are Oslo and Atlantis?"
ANSWER = "Here is what I found: 4 degrees in Oslo; no station in Atlantis."


async def test_a_restart_in_the_second_turn_repeats_only_that_turn(durable_url, capsys):
    class Hangs(Model):
        async def reply(self, messages):
            async for part in super().reply(messages):
                yield part
                if part == "is ":
                    await asyncio.Event().wait()

    async with Runtime([agent], store=durable_url, resources=[Hangs()], shutdown_grace=0) as rt:
        run = await rt.start(agent, QUESTION)
        async for chunk in run.stream():
            if chunk.value == "is ":
                break
    async with Runtime([agent], store=durable_url, resources=[Model()]) as rt:
        await follow(rt.get(run.id))
        assert await rt.get(run.id).result() == ANSWER
    assert capsys.readouterr().out == f"Let me look that up. \nHere is [cut off]\n{ANSWER} \n"


async def test_the_tools_of_a_turn_run_at_once():
    barrier = asyncio.Barrier(2)

    async def meets_the_other(city):
        await barrier.wait()
        return city

    async with VirtualRuntime([agent], resources=[Model()], steps={weather: meets_the_other}) as rt:
        run = await rt.start(agent, QUESTION)
        assert await run.result(timeout=30) == "Here is what I found: Oslo; Atlantis."


async def test_a_model_that_never_answers_is_stopped():
    heard = []

    class Stubborn(Model):
        async def reply(self, messages):
            heard.append(messages[-1].text)
            yield ToolCall("oracle", "why")

    async with VirtualRuntime([agent], resources=[Stubborn()]) as rt:
        with pytest.raises(RunError, match="no answer after"):
            await (await rt.start(agent, QUESTION)).result()
    assert heard == [QUESTION] + ["no tool named oracle"] * (MAX_TURNS - 1)


def test_it_runs_as_a_script(tmp_path):
    command = [sys.executable, "-W", "error", sys.modules[Model.__module__].__file__, "agent.db"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    answer = "Here is what I found: 19 degrees in Lisbon; 4 degrees in Oslo; 27 degrees in Cairo."
    assert (done.stderr, done.stdout) == ("", f"Let me look that up. \n{answer} \nanswer: {answer}\n")
