"""The long search: `python -m tests.sim.hunt` explores the book, generated workflows and generated machines.

It goes on after a failure, prints for each the command that repeats it, and exits 1 if there was any.
"""

import gc
import json
import os
import shlex
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import cyclopts
import hypothesis

from perdure import sim
from perdure.sim import book
from perdure.sim.search import play
from perdure.sim.settings import Setup
from tests.sim import machines, programs

GENERATORS = {"workflows": programs, "machines": machines}
ROTA = [
    ("book", True),
    ("workflows", True),
    ("machines", True),
    ("book", False),
    ("workflows", False),
]
"""The subject and the fence of each batch in turn. A machine cannot run without the fence."""
BATCH, SEEDS_A_CASE = 200, 4
CORES = os.cpu_count() or 1
RARE_COLLECTIONS = (50_000, 20, 100)
BUDGET = 20_000
"""Far more rounds than a generated case needs, so that a node that spins for a while is a failure too."""

app = cyclopts.App(name="python -m tests.sim.hunt", version_flags=())
Count = Annotated[int, cyclopts.Parameter(validator=cyclopts.validators.Number(gte=1))]
Seed = Annotated[int, cyclopts.Parameter(validator=cyclopts.validators.Number(gte=0))]


@app.default
def hunt(*, seeds: Count = 50_000, first: Seed = 0, processes: Count = CORES) -> None:
    """Simulate each seed once, under faults.

    Parameters
    ----------
    seeds
        How many in all.
    first
        The seed to begin with.
    processes
        How many search at once. It changes no result.
    """
    began, every, totals = time.monotonic(), range(first, first + seeds), defaultdict(Counter)
    batches = [every[start : start + BATCH] for start in range(0, seeds, BATCH)]
    with ProcessPoolExecutor(processes, initializer=gc.set_threshold, initargs=RARE_COLLECTIONS) as pool:
        for batch, (title, counts, failures) in zip(batches, pool.map(search, batches), strict=True):
            totals[title].update(counts)
            print(*failures, f"{batch.stop - first:,} of {seeds:,} seeds", sep="\n", flush=True)
    for title, counts in totals.items():
        print(f"{title}: {', '.join(f'{count:,.0f} {name}' for name, count in counts.items())}")
    failed = sum(counts["failed"] for counts in totals.values())
    print(f"{seeds - failed:,} passed, {failed:,} failed, in {time.monotonic() - began:.0f} s")
    if failed:
        raise SystemExit(1)


@app.command
def again(subject: str, seed: int, fence: str, case: str) -> None:
    """Repeat one generated case, and print its timeline with the fewest faults that still fail."""
    scenario, definitions, options = GENERATORS[subject].simulation(json.loads(case))
    try:
        print(sim.explore(scenario, definitions, seeds=[seed], fence=fence == "on", budget=BUDGET, **options))
    except sim.Failure as failure:
        print(failure.trace, *failure.trace.violations, sep="\n")
        raise SystemExit(1) from None


def search(seeds):
    subject, fence = ROTA[seeds.start // BATCH % len(ROTA)]
    setting, counts, failures, began = "on" if fence else "off", Counter(), [], time.process_time()
    trials = _races(seeds, setting) if subject == "book" else generated(subject, seeds, setting)
    for seed, setup, command in trials:
        trace, _ = play(setup, seed)
        counts.update(seeds=1, faults=len(trace.faults), crashes=trace.crashes, duplicates=trace.duplicates)
        counts.update(failed=int(bool(trace.violations)))
        if trace.violations:
            failures.append("\n  ".join([f"FAIL seed {seed}", *map(str, trace.violations), command]))
    counts["s of CPU"] = time.process_time() - began
    return f"{subject}, fence {setting}", counts, failures


def _races(seeds, setting):
    fence = setting == "on"
    races = [race for race in book.races().values() if race.fence in (None, fence)]
    for seed in seeds:
        race = races[seed % len(races)]
        command = f"perdure sim run {race.name} --seed {seed} --fence {setting} --faults --trace"
        yield seed, race.setup(fence=fence, explore=True), command


def generated(subject, seeds, setting):
    generator = GENERATORS[subject]
    cases = _draw(generator.CASES, len(seeds) // SEEDS_A_CASE + 1, seeds.start)
    for seed in seeds:
        case = json.dumps(cases[seed % len(cases)], separators=(",", ":"))
        scenario, definitions, options = generator.simulation(json.loads(case))
        options.update(fence=setting == "on", faults=sim.Faults(), budget=BUDGET)
        setup = Setup(scenario, definitions, **options)
        yield seed, setup, f"python -m tests.sim.hunt again {subject} {seed} {setting} {shlex.quote(case)}"


def _draw(strategy, count, seed):
    cases = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def keep(case):
        cases.append(case)

    keep()
    return cases[1:]  # the first is the simplest, whatever the seed


if __name__ == "__main__":
    app()
