"""`perdure sim`: lists, runs and explores the book of races."""

import difflib
from collections.abc import Sequence
from typing import Annotated, Literal

from cyclopts import App, Parameter, validators
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from perdure.console.terminal import print_json
from perdure.core.errors import NotFound
from perdure.sim import Failure, Trace
from perdure.sim.book import Race, races
from perdure.sim.database import LogKind
from perdure.sim.search import play, search

app = App(name="sim", help="Stage races on the deterministic simulator.")

Fence = Literal["on", "off"]
Flag = Annotated[bool, Parameter(negative=())]
AsJson = Annotated[bool, Parameter(name="--json", negative=())]


@app.command(name="list")
def list_races(*, as_json: AsJson = False) -> None:
    """List the races of the book.

    Parameters
    ----------
    as_json
        Print JSON.
    """
    book = list(races().values())
    if as_json:
        print_json([{"scenario": r.name, "row": r.row, "fence": r.fence, "summary": r.summary} for r in book])
        return
    width = max(len(race.name) for race in book)
    for race in book:
        needs = "" if race.fence is None else f" [fence {'on' if race.fence else 'off'}]"
        print(f"{race.row or '':>3}  {race.name:<{width}}  {race.summary}{needs}")


@app.command
def run(
    *names: str,
    every: Annotated[bool, Parameter(name="--all", negative=())] = False,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    fence: Fence = "on",
    log: LogKind = "append-only",
    faults: Flag = False,
    trace: Flag = False,
    as_json: AsJson = False,
) -> None:
    """Run races once each. Exits 1 if any fails.

    Parameters
    ----------
    names
        Races, by name or by row.
    every
        Run the whole book.
    seed
        Decides the order of the nodes' turns, and the faults.
    fence
        Whether the store refuses stale appends. A race that needs one setting keeps it.
    log
        mint-ordered is a faulty store, on which some races fail.
    faults
        Strike the faults that `explore` strikes for this seed.
    trace
        Draw each timeline, with a lane for each node.
    as_json
        Print JSON.
    """
    if bool(names) == every:
        raise SystemExit("error: name some races or pass --all, but not both; `perdure sim list` shows them")
    results = []
    for race in _chosen(names):
        result, _ = play(race.setup(fence=fence == "on", log=log, explore=faults), seed)
        results.append(_result(race, result, timeline=trace))
        if not as_json:
            _show(race, result, f"{_count(result.duplicates, 'duplicate')}, digest {result.digest}", trace)
    _conclude(results, as_json)


@app.command
def explore(
    *names: str,
    seeds: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 100,
    fence: Fence = "on",
    log: LogKind = "append-only",
    trace: Flag = False,
    as_json: AsJson = False,
) -> None:
    """Run races for many seeds, under random faults where a race is not scripted. Exits 1 if any fails.

    Parameters
    ----------
    names
        Races, by name or by row; by default all.
    seeds
        How many seeds for each race.
    fence
        Whether the store refuses stale appends. A race that needs one setting keeps it.
    log
        mint-ordered is a faulty store, on which some races fail.
    trace
        Draw the timeline of each failure, shrunk to its fewest faults.
    as_json
        Print JSON.
    """
    results: list[dict[str, object]] = []
    for race in _chosen(names):
        try:
            report = search(race.setup(fence=fence == "on", log=log, explore=True), seeds, {})
        except Failure as failure:
            results.append({**_result(race, failure.trace, timeline=trace), "seed": failure.seed})
            again = f"perdure sim run {race.name} --seed {failure.seed} --fence {fence} --log {log} --faults"
            if not as_json:
                _show(race, failure.trace, f"to see it again: {again} --trace", trace)
            continue
        counts = {name: getattr(report, name) for name in ("seeds", "faults", "crashes", "duplicates")}
        results.append({"scenario": race.name, "passed": True, "violations": [], "digest": None, **counts})
        if not as_json:
            print(f"ok    {race.name}  ({', '.join(f'{name}: {count:,}' for name, count in counts.items())})")
    _conclude(results, as_json)


def _chosen(names: Sequence[str]) -> list[Race]:
    book, chosen = races(), []
    for name in names:
        wanted = name.strip().lower().replace("_", "-")
        found = [
            race for race in book.values() if wanted == race.name or wanted == f"{race.row or race.name}"
        ]
        if not found:
            near = "".join(f"did you mean {each!r}? " for each in difflib.get_close_matches(wanted, book, 1))
            raise NotFound(f"the book has no race {name!r}; {near}`perdure sim list` shows them all")
        chosen += found
    return chosen or list(book.values())


def _result(race: Race, trace: Trace, *, timeline: bool) -> dict[str, object]:
    result: dict[str, object] = {
        "scenario": race.name,
        "passed": not trace.violations,
        "violations": [str(violation) for violation in trace.violations],
        "duplicates": trace.duplicates,
        "digest": trace.digest,
    }
    return {**result, "trace": [moment._asdict() for moment in trace.moments]} if timeline else result


def _show(race: Race, trace: Trace, remark: str, timeline: bool) -> None:
    print(f"{'FAIL' if trace.violations else 'ok  '}  {race.name}  ({remark})")
    for violation in trace.violations:
        print(f"        {violation}")
    if timeline:
        Console(highlight=False).print(_lanes(trace))
        for stalled in trace.stalled:
            print(f"stalled: {stalled}")


def _lanes(trace: Trace) -> Table:
    nodes = sorted({moment.node for moment in trace.moments})
    table = Table(box=box.MINIMAL, pad_edge=False)
    table.add_column("seconds", justify="right", no_wrap=True)
    for node in nodes:
        table.add_column(Text(node), overflow="fold")
    for moment in trace.moments:
        style = "bold red" if moment.text[:4].isupper() else "yellow" if "(copy)" in moment.text else ""
        cell = Text(moment.text, style)
        table.add_row(f"{moment.at:,.3f}", *(cell if node == moment.node else "" for node in nodes))
    return table


def _conclude(results: Sequence[dict[str, object]], as_json: bool) -> None:
    failed = sum(not result["passed"] for result in results)
    if as_json:
        print_json(results)
    else:
        print(f"{len(results) - failed} passed, {failed} failed")
    if failed:
        raise SystemExit(1)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
