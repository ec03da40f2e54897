"""Tasks that tests can watch and hold, and short ways to look at a run."""

import asyncio

from perdure import Retry, State, step

ONCE = Retry(attempts=1)
DONE = State("done", final=True)


def mark(name, trace=None, **delta):
    """A task that notes its name in `trace`, and stores `delta`."""

    @step(name=name)
    async def task():
        if trace is not None:
            trace.append(name)
        return delta or None

    return task


class Held:
    """A task that runs until it is released."""

    def __init__(self, name="held", **delta):
        self.starts = 0
        self.cancelled = False
        self._released = asyncio.Event()
        self.release = self._released.set

        @step(name=name)
        async def task():
            self.starts += 1
            try:
                await self._released.wait()
            except asyncio.CancelledError:
                self.cancelled = True
                raise
            return delta or None

        self.task = task


class Faulty:
    """A task that fails until it is mended."""

    def __init__(self, error=ValueError, name="faulty", **delta):
        self.broken, self.starts = True, 0

        @step(name=name, retry=ONCE)
        async def task():
            self.starts += 1
            if self.broken:
                raise error("it is broken")
            return delta or None

        self.task = task


@step
async def count(data: dict) -> dict:
    await asyncio.sleep(0)
    return {"count": data.get("count", 0) + 1}


async def where(run):
    info = await run.info()
    return info.status, info.state


async def data(run):
    return (await run.data()).data


async def logged(run, type):
    return [event.data for event in await run.events() if event.type == type]


async def entered(run):
    return [event["state"] for event in await logged(run, "state_entered")]


async def versions(run):
    return [f"{each.version}#{each.ordinal}" for each in await run.history()]


async def stored(run):
    """All that a refused request must leave as it was."""
    return await run.events(), await run.history()
