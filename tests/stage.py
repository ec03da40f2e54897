"""One store and the world around it: runtimes come and go, and the stage remembers what their steps did."""

import asyncio
import collections
import contextlib
import time

import pytest

from perdure import Permanent, Retry, RunError, Runtime, resource, step
from perdure.storage.memory import MemoryStore, MemoryTables
from tests.waiting import eventually

HOUR = 3600
ONCE = Retry(attempts=1)


class Stage:
    def __init__(self, url="memory://"):
        self._url = url
        self._memory = MemoryStore(MemoryTables(clock=lambda: time.time()))
        self.done = []
        """What the steps have done, in order."""
        self.broken = set()
        self._gates = collections.defaultdict(asyncio.Event)

    def runtime(self, *definitions, **options):
        """Leaving it interrupts running steps at once, so the next runtime has to replay."""
        store = self._memory.sibling() if self._url == "memory://" else self._url
        return Runtime(definitions, store=store, resources=[self], **{"shutdown_grace": 0, **options})

    @contextlib.asynccontextmanager
    async def running(self, definition, *args, beside=(), **options):
        async with self.runtime(definition, *beside, **options) as rt:
            self.rt = rt
            run = await rt.start(definition, *args)
            self._last = run.id
            yield run

    @contextlib.asynccontextmanager
    async def resumed(self, *definitions, **options):
        """The run that was started last, under a new runtime."""
        async with self.runtime(*definitions, **options) as rt:
            self.rt = rt
            yield rt.get(self._last)

    async def result(self, definition, *args, **options):
        async with self.running(definition, *args, **options) as run:
            return await run.result(timeout=30)

    async def failure(self, definition, *args, **options):
        async with self.running(definition, *args, **options) as run:
            return await failure_of(run)

    def open(self, *names):
        for name in names:
            self._gates[name].set()

    async def sees(self, *names):
        await eventually(lambda: set(names) <= set(self.done))


@step
async def do(name: str) -> str:
    resource(Stage).done.append(name)
    return name


@step
async def hold(name: str) -> str:
    """Runs until the test opens its gate."""
    stage = resource(Stage)
    stage.done.append(name)
    try:
        await stage._gates[name].wait()
    except asyncio.CancelledError:
        stage.done.append(f"{name} interrupted")
        raise
    return name


@step
async def fragile(name: str) -> str:
    """Fails for as long as the stage calls it broken."""
    stage = resource(Stage)
    stage.done.append(name)
    if name in stage.broken:
        raise Permanent(f"{name} is broken")
    return name


async def failure_of(run):
    with pytest.raises(RunError) as caught:
        await run.result(timeout=30)
    return caught.value


async def types_of(run):
    return [event.type for event in await run.events()]


async def logged(run, kind, count=1):
    """Waits until the run's log holds this many events of a type."""

    async def probe():
        return (await types_of(run)).count(kind) >= count

    await eventually(probe)


async def waits_on(run, text):
    """Returns the run's info once a line of `waiting_on` starts with the text."""

    async def probe():
        info = await run.info()
        return info if any(line.startswith(text) for line in info.waiting_on) else None

    return await eventually(probe)


def skip_time(monkeypatch, seconds):
    """Moves the wall clock on, as if the application had been down for that long."""
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + seconds)
