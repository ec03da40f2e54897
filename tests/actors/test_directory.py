"""The directory shares the loop with the application."""

import asyncio
import time

from perdure import Runtime, workflow


async def test_other_tasks_get_the_loop_between_slow_turns():
    passes = 0

    @workflow
    async def slow() -> int:
        time.sleep(0.002)
        return passes

    async def count_passes():
        nonlocal passes
        while True:
            passes += 1
            await asyncio.sleep(0)

    async with Runtime([slow], store="memory://") as rt:
        counter = asyncio.create_task(count_passes())
        runs = await asyncio.gather(*(rt.start(slow) for _ in range(20)))
        seen = {await run.result() for run in runs}
        counter.cancel()
    assert len(seen) > 1
