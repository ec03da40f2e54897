"""`run` and `explore`: one seed or many, and the shrinking of a failure to its fewest faults."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict, Unpack

import attrs

from perdure.actors.asyncio_internals import running_loop
from perdure.core import checks
from perdure.core.errors import Invalid
from perdure.plugin import Plugin
from perdure.sim.database import LogKind
from perdure.sim.faults import Fault, Faults
from perdure.sim.settings import Setup
from perdure.sim.simulation import Simulation
from perdure.sim.trace import Failure, Trace
from perdure.sim.world import Scenario

_MOVES = 120
"""How far from its start a lone fault is tried, in place of several."""


class Options(TypedDict, total=False):
    nodes: int
    fence: bool
    log: LogKind
    faults: Faults
    resources: Iterable[object]
    steps: Mapping[Any, Callable[..., Any]]
    plugins: Iterable[Plugin]
    settings: Mapping[str, Any]
    """Further arguments of each node's `Runtime`."""
    budget: int
    """Rounds of the nodes' loops, after which a simulation fails."""


@attrs.frozen(kw_only=True)
class Report:
    """What an exploration went through without a failure. The counts are over all its seeds."""

    seeds: int
    faults: int
    crashes: int
    duplicates: int


def run(
    scenario: Scenario, definitions: Iterable[Any], *, seed: int = 0, **options: Unpack[Options]
) -> Trace:
    """Simulates `scenario(world)` once, on nodes that have the `definitions`, by default with no faults.

    `seed` decides the order of the nodes' turns, and the faults if there are any. The options are `nodes`,
    `faults`, `steps`, `resources`, `plugins`, `settings`, `budget`, `fence` and `log`. Raises `Failure` if
    the scenario raises or a rule is broken, and `Invalid` for a wrong option.
    """
    setup = _setup(scenario, definitions, options)
    trace, cause = play(setup, checks.whole(seed, "seed", least=0))
    if trace.violations:
        raise Failure(trace, _call(setup, trace, options)) from cause
    return trace


def explore(
    scenario: Scenario,
    definitions: Iterable[Any],
    *,
    seeds: int | Iterable[int] = 100,
    **options: Unpack[Options],
) -> Report:
    """As `run`, once for each seed, and by default with all kinds of fault.

    `seeds` is a count, or the seeds themselves. The first that fails is shrunk to its fewest faults, and
    raises `Failure`.
    """
    return search(_setup(scenario, definitions, {"faults": Faults(), **options}), seeds, options)


def search(setup: Setup, seeds: int | Iterable[int], options: Mapping[str, object]) -> Report:
    count = faults = crashes = duplicates = 0
    for seed in seeds if isinstance(seeds, Iterable) else range(checks.whole(seeds, "seeds")):
        trace, cause = play(setup, checks.whole(seed, "a seed", least=0))
        if trace.violations:
            trace, cause = _shrink(setup, trace, cause)
            raise Failure(trace, _call(setup, trace, options)) from cause
        count, faults = count + 1, faults + len(trace.faults)
        crashes, duplicates = crashes + trace.crashes, duplicates + trace.duplicates
    if not count:
        raise Invalid("seeds is empty, so nothing would be checked")
    return Report(seeds=count, faults=faults, crashes=crashes, duplicates=duplicates)


def play(setup: Setup, seed: int) -> tuple[Trace, BaseException | None]:
    """Gives the trace, violations and all, and the exception behind them."""
    simulation = Simulation(setup, seed)
    if running_loop() is None:
        return simulation.play(), simulation.director.cause
    with ThreadPoolExecutor(1) as thread:  # the caller's loop has this one
        return thread.submit(simulation.play).result(), simulation.director.cause


def _setup(scenario: Scenario, definitions: Iterable[Any], options: Mapping[str, Any]) -> Setup:
    for name in options:
        if name not in Options.__annotations__:
            raise Invalid(
                f"a simulation has no option {name!r}; it takes {', '.join(Options.__annotations__)}"
            )
    return Setup(scenario, definitions, **options)


def _shrink(setup: Setup, trace: Trace, cause: BaseException | None) -> tuple[Trace, BaseException | None]:
    rule, plans = trace.violations[0].rule, _smaller(trace.faults)
    while (plan := next(plans, None)) is not None:
        smaller, why = play(attrs.evolve(setup, faults=Faults(plan=plan)), trace.seed)
        if any(violation.rule == rule for violation in smaller.violations):
            trace, cause, plans = smaller, why, _smaller(smaller.faults)
    return trace, cause


def _smaller(faults: Sequence[Fault]) -> Iterator[tuple[Fault, ...]]:
    if faults:
        yield ()
    if len(faults) > 1:
        yield from ((fault,) for fault in faults)
    if len(faults) > 2:
        yield from ((*faults[:index], *faults[index + 1 :]) for index in range(len(faults)))
    if len(faults) > 1:
        # Without the earlier faults, the moment that matters comes at another count, perhaps on another node.
        nodes = dict.fromkeys(fault.node for fault in faults)
        for fault in {fault.kind: fault for fault in faults}.values():
            last = min(max(each.at for each in faults), _MOVES)
            yield from ((fault._replace(node=node, at=at),) for at in range(1, last + 1) for node in nodes)


def _call(setup: Setup, trace: Trace, options: Mapping[str, object]) -> str:
    names = ", ".join(getattr(each, "__name__", each.name) for each in setup.definitions)
    arguments = [getattr(setup.scenario, "__name__", "scenario"), f"[{names}]", f"seed={trace.seed}"]
    for name, value in options.items():
        if name != "faults":
            arguments.append(f"{name}={value!r}" if isinstance(value, int | str) else f"{name}=...")
    if trace.faults:
        arguments.append(f"faults=sim.Faults(plan={[tuple(fault) for fault in trace.faults]})")
    return f"sim.run({', '.join(arguments)})"
