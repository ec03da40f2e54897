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


async def test_two_busy_runtimes_do_not_lengthen_each_others_slices():
    turns = 0
    between_passes = []

    @workflow
    async def slow() -> None:
        nonlocal turns
        time.sleep(0.002)
        turns += 1

    async def count_turns():
        while True:
            before = turns
            await asyncio.sleep(0)
            between_passes.append(turns - before)

    async with Runtime([slow], store="memory://") as one, Runtime([slow], store="memory://") as other:
        counter = asyncio.create_task(count_turns())
        for run in await asyncio.gather(*(rt.start(slow) for rt in (one, other) for _ in range(100))):
            await run.result()
        counter.cancel()
    # A slower machine fits fewer turns into a slice, never more.
    assert max(between_passes) <= 22
