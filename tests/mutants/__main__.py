"""`python -m tests.mutants`, which `make mutants` runs."""

import math
import queue
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

from tests.mutants import judging, sampling
from tests.mutants.copies import MUTATED, Broken, Copy

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / "build" / "mutants"
QUICK = (
    "tests/core",
    "tests/actors",
    "tests/runtime",
    "tests/storage",
    "tests/sim",
    "tests/promises",
    "tests/sql",
)
WANTED = 0.9
FIRST_TRY = 8
"""Tests. Most mutants fail one of any few, and few tests are soon imported."""

app = App(name="python -m tests.mutants", version_flags=())
Positive = Parameter(validator=validators.Number(gt=0))


@app.default
def main(
    *names: str,
    count: Annotated[int, Positive] = 150,
    seed: int = 0,
    jobs: Annotated[int, Positive] = 2,
    minutes: Annotated[float, Positive] = 12,
    tests: Annotated[tuple[str, ...], Parameter(negative=())] = QUICK,
) -> int:
    """Tries mutants of core/ and actors/ in a copy of the checkout. Exits with 1 if under 90% are caught.

    Parameters
    ----------
    names
        Mutants to try again, as a run printed them, in place of a sample.
    count
        The size of the sample.
    seed
        The same seed draws the same sample from the same source.
    jobs
        How many copies are tested at once.
    minutes
        How long the whole should take. A mutant that survives its first tests meets as many more as fit.
        With `inf` it meets all that reach it.
    tests
        A file or folder of tests; repeat it for more. Tests that need a server are left out.
    """
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="perdure-mutants-") as folder:
        # All else is read from the first copy, so the checkout may be edited meanwhile.
        copies = [Copy(ROOT, Path(folder).resolve() / "0")]
        root = copies[0].root
        copies += [Copy(root, Path(folder).resolve() / str(number)) for number in range(1, jobs)]
        sources = _files(root, MUTATED, "*.py")
        try:
            files = _files(root, tests, "test_*.py")
            mutants = [sampling.named(root, sources, name) for name in names]
            mutants = mutants or sampling.sample(root, sources, count, seed)
            verdicts = _try(copies, mutants, _survey(copies, files), began + 60 * minutes)
        except (Broken, LookupError) as error:
            sys.exit(str(error))
    fates = [verdict.fate for verdict in verdicts]
    for mutant, verdict in zip(mutants, verdicts, strict=True):
        if verdict.fate == "survived":
            print(f"\n{mutant.name} survived {verdict.why}\n{mutant.diff()}")
    caught = len(fates) - fates.count("survived")
    print(
        f"\n{caught} of {len(fates)} caught ({caught / len(fates):.1%}), {fates.count('timed out')} of them"
        f" by a timeout, in {time.monotonic() - began:.0f} s"
    )
    return int(caught / len(fates) < WANTED)


def _files(root, paths, pattern):
    found = set()
    for path in paths:
        matches = [root / path] if (root / path).is_file() else list((root / path).rglob(pattern))
        if not matches or not matches[0].resolve().is_relative_to(root):
            raise LookupError(f"there is no {pattern} at {path!r}; give a path from the checkout's root")
        found.update(str(match.relative_to(root)) for match in matches)
    return sorted(found)


def _each(copies, work, items):
    """Gives `work(copy, item)` for the items in order, while each copy works on one at a time."""
    free = queue.SimpleQueue()
    for copy in copies:
        free.put(copy)

    def on_a_free_copy(item):
        copy = free.get()
        try:
            return work(copy, item)
        finally:
            free.put(copy)

    with ThreadPoolExecutor(len(copies)) as pool:
        return list(pool.map(on_a_free_copy, items))


def _survey(copies, files):
    print(f"Running {len(files)} test files with no mutant, to learn which lines they reach", flush=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    fingerprint, tests = judging.fingerprint(copies[0].root), {}
    for found in _each(copies, lambda copy, file: judging.survey(copy, file, CACHE, fingerprint), files):
        tests |= found
    # Lines are recorded only under a copy's root, so any at all show that the copy is what ran.
    if not any(test["lines"] for test in tests.values()):
        raise Broken(f"no test ran a line of the copy's {' or '.join(MUTATED)}")
    print(f"{len(tests):,} tests pass", flush=True)
    return tests


def _try(copies, mutants, tests, deadline):
    """Every mutant meets its first few tests. The time that is left is shared among those that survive."""
    reaching, verdicts = {mutant: judging.reaching(mutant, tests) for mutant in mutants}, {}

    def note(mutant, verdict):
        verdicts[mutant] = verdict
        print(f"{len(verdicts):>3} {mutant.name} {verdict.fate} {verdict.why}", flush=True)

    def first_try(copy, mutant):
        if verdict := judging.judge(copy, mutant, reaching[mutant][:FIRST_TRY], tests):
            note(mutant, verdict)

    def second_try(copy, mutant):
        turns = math.ceil((len(left) - left.index(mutant)) / len(copies))
        share = (deadline - time.monotonic()) / turns
        names = judging.within(share, reaching[mutant][FIRST_TRY:], tests)
        count = len(reaching[mutant])
        tried = f"{min(count, FIRST_TRY) + len(names)} of the {count} tests that reach it"
        note(mutant, judging.judge(copy, mutant, names, tests) or judging.Verdict("survived", tried))

    _each(copies, first_try, mutants)
    # Those with few tests go first, and leave what they do not use of their share to the others.
    left = sorted(reaching.keys() - verdicts.keys(), key=lambda each: (len(reaching[each]), each.name))
    _each(copies, second_try, left)
    return [verdicts[mutant] for mutant in mutants]


if __name__ == "__main__":
    app()
