"""How the time for a step changes beside a busy task, and with ten times the work or the history."""

import asyncio
import os
import shutil
from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.harness.bench import Bench, Job
from benchmarks.harness.child import Figures
from benchmarks.harness.findings import Finding, at_least, at_most, row


@row("crowded")
def crowded(bench: Bench) -> Iterator[Finding]:
    runs = bench.size(500)
    sides = {
        "crowded": Job(workloads.concurrent, runs=runs, crowded=True),
        "alone": Job(workloads.concurrent, runs=runs),
    }
    title = f"{runs:,} runs of 3 steps, beside a task that yields every 1 ms"
    yield Finding(title, "steps/s", bench.compare(sides).of("rate"), at_least(0.2), ("crowded", "alone"))


def _tenfold(bench: Bench, what: str, jobs: dict[int, Job]) -> Finding:
    sides = {f"{size:,}": job for size, job in jobs.items()}
    small, large = sides
    return Finding(
        f"ten times the {what}", "ms a step", bench.compare(sides).of("ms"), at_most(1.3), (large, small)
    )


def _sizes(bench: Bench, small: int) -> tuple[int, int]:
    return bench.size(small), 10 * bench.size(small)


@row("more-runs")
def more_runs(bench: Bench) -> Iterator[Finding]:
    yield _tenfold(bench, "runs", {n: Job(workloads.concurrent, runs=n) for n in _sizes(bench, 500)})


@row("more-steps")
def more_steps(bench: Bench) -> Iterator[Finding]:
    yield _tenfold(bench, "steps", {n: Job(workloads.sequential, steps=n) for n in _sizes(bench, 1000)})


@row("more-fan-out")
def more_fan_out(bench: Bench) -> Iterator[Finding]:
    yield _tenfold(bench, "fan-out", {n: Job(workloads.parallel, steps=n) for n in _sizes(bench, 500)})


async def fill(store: str, runs: int) -> Figures:
    async with workloads.warmed(store) as (rt, _):
        for batch in workloads.batches(runs):
            await asyncio.gather(*(workloads.chained(rt, number, 3) for number in batch))
    return {}


async def on_a_copy(store: str, of: str, runs: int) -> Figures:
    """So that each sample meets the same history."""
    shutil.copy(of, store)
    os.sync()
    return await workloads.concurrent(store, runs)


@row("more-history")
def more_history(bench: Bench) -> Iterator[Finding]:
    jobs = {}
    for stored in _sizes(bench, 5000):
        bench.run(Job(fill, store=(store := bench.sqlite()), runs=stored))
        jobs[stored] = Job(on_a_copy, of=store, runs=bench.size(500))
    yield _tenfold(bench, "finished runs in the store", jobs)
