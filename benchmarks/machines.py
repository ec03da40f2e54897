"""State machines: the rate of updates, and what a long history costs to load and to keep."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness.bench import Bench, Job
from benchmarks.harness.child import Figures, expect
from benchmarks.harness.findings import Finding, at_least, at_most, row
from perdure import Machine, MachineRun, On, Runtime, State

tally = Machine("tally", states=[State("open", On("close", to="closed")), State("closed", final=True)])


async def update_many(store: str, machines: int, each: int) -> Figures:
    """Each machine has one caller, who awaits an update before sending the next."""

    async def count_up(run: MachineRun[object]) -> None:
        for count in range(1, each + 1):
            await run.update({"count": count})

    meter = workloads.Meter(store)
    async with Runtime([tally], store=meter.store) as rt:
        runs = await asyncio.gather(*(rt.start(tally, {"count": 0}) for _ in range(machines)))
        meter.restart()
        await asyncio.gather(*map(count_up, runs))
        figures = meter.figures(machines * each)
        for run in runs:
            counts = [version.data["count"] for version in await run.history()]
            expect(counts, list(range(each + 1)), "a machine's history")
    return figures


async def age(store: str, updates: int) -> Figures:
    async with Runtime([tally], store=store) as rt:
        run = await rt.start(tally.options(id="aged"), {"count": 0})
        for batch in workloads.batches(updates):
            await asyncio.gather(*(run.update({"count": number + 1}) for number in batch))
        expect((await run.data()).ordinal, updates + 1, "the versions")
    return {}


async def load(store: str) -> Figures:
    """The first update after a boot, which has to load the machine."""
    async with Runtime([tally], store=store) as rt:
        await (await rt.start(tally, {})).update({"count": 0})
        run, nonce, began = rt.get("aged", of=tally), time.time_ns(), time.perf_counter()
        await run.update({"nonce": str(nonce)})
        seconds = time.perf_counter() - began
        data = (await run.data()).data
        expect((sorted(data), data["nonce"]), (["count", "nonce"], str(nonce)), "the document")
    return {"ms": seconds * 1000}


async def add_keys(store: str, updates: int) -> Figures:
    """The file's growth. It is read while closed, when the write-ahead log has been folded in."""
    async with Runtime([tally], store=store) as rt:
        await rt.start(tally.options(id="wide"), {})
    before = Path(store).stat().st_size
    async with Runtime([tally], store=store) as rt:
        run = rt.get("wide", of=tally)
        for number in range(updates):
            await run.update({f"key-{number:05}": number})
        expect((await run.data()).data, {f"key-{n:05}": n for n in range(updates)}, "the document")
    return {"kib": (Path(store).stat().st_size - before) / 1024}


@row("updates")
def updates(bench: Bench) -> Iterator[Finding]:
    machines = bench.size(100)
    sides = {
        "updates": Job(update_many, machines=machines, each=30),
        "steps": Job(workloads.concurrent, runs=bench.size(500)),
    }
    rates = bench.compare(sides).of("rate")
    yield Finding(f"updates over {machines} machines", "a second", rates, at_least(0.5), ("updates", "steps"))


@row("machine-load")
def machine_load(bench: Bench) -> Iterator[Finding]:
    sides = {}
    for count in 100, bench.size(100_000, least=200):
        bench.run(Job(age, store=(store := bench.sqlite()), updates=count))
        sides[f"{count:,}"] = Job(load, store=store)
    few, many = sides
    loads = bench.compare(sides, repeats=2 * bench.repeats - 1).of("ms")
    yield Finding("loading a machine, by its updates", "ms", loads, at_most(2), (many, few))


@row("machine-disk")
def machine_disk(bench: Bench) -> Iterator[Finding]:
    base = bench.size(500, least=50)
    sides = {f"{count:,}": Job(add_keys, updates=count, once=True) for count in (base, 10 * base)}
    few, many = sides
    sizes = bench.compare(sides).of("kib")
    yield Finding("disk for updates that each add a key", "KiB", sizes, at_most(12), (many, few))
