"""How many seeds the simulator explores in a second."""

import time
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Job
from benchmarks.harness.child import Figures, expect
from benchmarks.harness.findings import Finding, at_least, row
from benchmarks.workloads import chain
from perdure import sim


async def three_steps(world: sim.World) -> None:
    run = await world.start(chain, 0, 3)
    expect(await run.result(), 3, "the chain's result")


def explore(store: None, seeds: int) -> Figures:
    began = time.perf_counter()
    report = sim.explore(three_steps, [chain], seeds=seeds, nodes=2)
    seconds = time.perf_counter() - began
    expect((report.seeds, report.crashes > 0), (seeds, True), "the seeds, and whether any crashed a node")
    return {"rate": seeds / seconds}


@row("simulator")
def simulator(bench: Bench) -> Iterator[Finding]:
    samples = bench.compare({"perdure": Job(explore, store=None, seeds=bench.size(200, least=30))})
    yield Finding("simulating 3 steps on two nodes, with faults", "seeds/s", samples.of("rate"), at_least(50))
