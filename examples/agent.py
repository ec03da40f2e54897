"""An agent loop: a model streams its words, and the tools that it asks for run in parallel.

Each reply and each tool's result is logged, so after a crash none that had finished is paid for again.
Run it with `python examples/agent.py [store]`.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from perdure import Limit, Permanent, Retry, Run, Runtime, emit, resource, step, workflow

MAX_TURNS = 8
DEGREES = {"Lisbon": 19, "Oslo": 4, "Cairo": 27}


@dataclass
class ToolCall:
    tool: str
    argument: str


@dataclass
class Message:
    role: str
    text: str
    calls: list[ToolCall] = field(default_factory=list)


class Model:
    """Stands in for a provider's client. It takes each capitalised word but the first for a city."""

    async def reply(self, messages: list[Message]) -> AsyncIterator[str | ToolCall]:
        if findings := [message.text for message in messages if message.role == "tool"]:
            text, cities = f"Here is what I found: {'; '.join(findings)}.", []
        else:
            cities = [word.strip(",.?") for word in messages[0].text.split()[1:] if word.istitle()]
            text = "Let me look that up." if cities else "Name a city."
        for word in text.split():
            await asyncio.sleep(0.02)
            yield f"{word} "
        for city in cities:
            yield ToolCall("weather", city)


@step(retry=Retry(attempts=5), timeout=120, concurrency=Limit(20))
async def think(messages: list[Message]) -> Message:
    text, calls = "", []
    async for part in resource(Model).reply(messages):
        if isinstance(part, ToolCall):
            calls.append(part)
        else:
            text += part
            await emit(part)
    return Message("assistant", text.strip(), calls)


@step(timeout=30)
async def weather(city: str) -> str:
    if city not in DEGREES:
        raise Permanent(f"no station in {city}")
    return f"{DEGREES[city]} degrees in {city}"


TOOLS = {"weather": weather}


async def use(call: ToolCall) -> Message:
    """A tool's failure is news for the model, and does not end the run."""
    if call.tool not in TOOLS:
        return Message("tool", f"no tool named {call.tool}")
    try:
        return Message("tool", await TOOLS[call.tool](call.argument))
    except Exception as error:
        return Message("tool", str(error))


@workflow
async def agent(question: str) -> str:
    messages = [Message("user", question)]
    for _ in range(MAX_TURNS):
        reply = await think(messages)
        if not reply.calls:
            return reply.text
        messages += [reply, *await asyncio.gather(*map(use, reply.calls))]
    raise RuntimeError(f"no answer after {MAX_TURNS} turns")


async def follow(run: Run[str]) -> None:
    """Prints the words as they come. Any process that has the store could do this, at any time."""
    last = None
    async for chunk in run.stream():
        if last and chunk.call != last.call:
            print()
        elif last and chunk.execution != last.execution:
            print("[cut off]")
        print(chunk.value, end="", flush=True)
        last = chunk
    print()


async def main(store: str = "memory://") -> None:
    async with Runtime([agent], store=store, resources=[Model()]) as rt:
        # If this program was killed midway, the key finds the unfinished run, which goes on.
        run = await rt.start(agent.options(key="weather"), "How warm are Lisbon, Oslo and Cairo?")
        await follow(run)
        print("answer:", await run.result())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
