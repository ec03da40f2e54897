"""perdure's side of the comparison: trivial async steps, and the default settings."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from benchmarks.harness.child import Figures, expect, speed
from perdure import Runtime, receive, step, workflow
from perdure.storage import store_for


@step
async def increment(number: int) -> int:
    return number + 1


@workflow
async def chain(number: int, steps: int) -> int:
    for _ in range(steps):
        number = await increment(number)
    return number


@workflow
async def fan(steps: int) -> list[int]:
    return await asyncio.gather(*(increment(number) for number in range(steps)))


@workflow
async def echo() -> int:
    return await receive("go", int)


class Meter:
    """Counts a store's commits from outside, and times them."""

    def __init__(self, location: str) -> None:
        self.store = store_for(location)
        self._commit = self.store.commit
        self.store.commit = self._counted  # type: ignore[method-assign]
        self.restart()

    async def _counted(self, requests: Sequence[Any]) -> Any:
        self._commits += 1
        return await self._commit(requests)

    def restart(self) -> None:
        self._commits, self._began = 0, time.perf_counter()

    def figures(self, steps: int) -> Figures:
        return speed(steps, self._began) | {"commits": self._commits / steps}


@contextlib.asynccontextmanager
async def warmed(store: str) -> AsyncIterator[tuple[Runtime, Meter]]:
    """Every side finishes one run before its clock starts."""
    meter = Meter(store)
    async with Runtime([chain, fan, echo], store=meter.store) as rt:
        await chained(rt, 0, 3)
        meter.restart()
        yield rt, meter


async def chained(rt: Runtime, number: int, steps: int) -> None:
    run = await rt.start(chain, number, steps)
    expect(await run.result(), number + steps, "a chain's result")


async def concurrent(store: str, runs: int, crowded: bool = False) -> Figures:
    async with warmed(store) as (rt, meter):
        neighbour = asyncio.create_task(_compute() if crowded else asyncio.sleep(0))
        await asyncio.gather(*(chained(rt, number, 3) for number in range(runs)))
        neighbour.cancel()
        return meter.figures(runs * 3)


async def _compute() -> None:
    while True:
        until = time.perf_counter() + 0.001
        while time.perf_counter() < until:
            pass
        await asyncio.sleep(0)


async def parallel(store: str, steps: int) -> Figures:
    async with warmed(store) as (rt, meter):
        run = await rt.start(fan, steps)
        expect(await run.result(), list(range(1, steps + 1)), "the fan's result")
        return meter.figures(steps)


async def sequential(store: str, steps: int) -> Figures:
    async with warmed(store) as (rt, meter):
        await chained(rt, 0, steps)
        return meter.figures(steps)


async def signal(store: str, pauses: list[float]) -> Figures:
    """Each run is left a pause in which to come to rest, and its result is awaited before the signal."""
    waits = []
    async with warmed(store) as (rt, _):
        for number, pause in enumerate(pauses):
            run = await rt.start(echo)
            result = asyncio.create_task(run.result())
            await asyncio.sleep(pause)
            began = time.perf_counter()
            await run.signal("go", number)
            expect(await result, number, "the signalled run's result")
            waits.append(time.perf_counter() - began)
    return {"ms": statistics.median(waits) * 1000}


def batches(count: int, size: int = 500) -> Iterator[range]:
    return (range(first, min(first + size, count)) for first in range(0, count, size))
