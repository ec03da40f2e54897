"""Waiting for something to come true, in place of a fixed sleep."""

import asyncio
import inspect


async def eventually(probe, timeout=30):
    """Returns the first true value of `probe()`, which may be async."""
    async with asyncio.timeout(timeout):
        while True:
            value = probe()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            await asyncio.sleep(0.005)


async def reaches(run, status):
    """Returns the run's info once it has the status."""

    async def probe():
        info = await run.info()
        return info if info.status == status else None

    return await eventually(probe)
