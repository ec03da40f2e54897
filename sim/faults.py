"""The faults that a simulation may strike, and the dice that decide when."""

import random
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

import attrs
import msgspec

from perdure.core.errors import Invalid

_POINTS = {
    "round": ("crash", "freeze", "skew", "outage", "unload", "cut"),
    "commit": ("lost_reply", "delay"),
    "notice": ("lost_notice",),
    "read": ("stale_read",),
}
"""Where each kind can strike: after a round of a node's loop, or at one of its dealings with the store."""
KINDS = tuple(kind for kinds in _POINTS.values() for kind in kinds)
_POINT_OF = {kind: point for point, kinds in _POINTS.items() for kind in kinds}
_ODDS = {"round": 1.0, "commit": 2.0, "notice": 4.0, "read": 6.0}
"""Evens out how often the points come by."""
_LEASES = {
    "crash": (-2.0, 2.0),
    "freeze": (1.2, 3.0),
    "skew": (-2.0, 2.0),
    "outage": (0.0, 1.5),
    "cut": (0.0, 2.0),
    "delay": (0.0, 0.4),
}
"""The range of a fault's `seconds`, in leases."""
_MOST = 8
MOST_CRASHES = 3
"""A few more, each under the same step, would be evidence against that step, however healthy it is."""


class Fault(NamedTuple):
    """One fault. It strikes `node` the `at`-th time that one of its kind could.

    `seconds` is its length, the clock's jump for a skew, or the time to the restart for a crash.
    A crash with negative `seconds` is silent: the others must wait for the lease to end.
    """

    kind: str
    node: str
    at: int
    seconds: float = 0.0


def _plan(faults: Iterable[Iterable[object]] | None) -> tuple[Fault, ...] | None:
    if faults is None:
        return None
    try:
        plan = msgspec.convert(list(faults), tuple[Fault, ...])
    except (TypeError, msgspec.ValidationError) as error:
        raise Invalid(f"a plan is a list of (kind, node, at, seconds), not {faults!r}: {error}") from None
    _check_kinds(fault.kind for fault in plan)
    return plan


def _check_kinds(kinds: Iterable[str]) -> None:
    for kind in kinds:
        if kind not in KINDS:
            raise Invalid(f"there is no fault {kind!r}; choose from {', '.join(KINDS)}")


@attrs.frozen(kw_only=True)
class Faults:
    """The kinds of fault that seeds choose from: all, unless turned off. A `plan` strikes just its own."""

    crash: bool = True
    freeze: bool = True
    skew: bool = True
    outage: bool = True
    unload: bool = True
    lost_reply: bool = True
    delay: bool = True
    lost_notice: bool = True
    stale_read: bool = True
    cut: bool = attrs.Factory(lambda self: self.outage and self.freeze, takes_self=True)
    """A cut has the effects of an outage and of a freeze, so turning off either turns it off too."""
    plan: tuple[Fault, ...] | None = attrs.field(default=None, converter=_plan)

    def __attrs_post_init__(self) -> None:
        for kind in KINDS:
            if not isinstance(given := getattr(self, kind), bool):
                raise Invalid(f"{kind} must be True or False, not {given!r}; each seed picks its own rate")

    @classmethod
    def only(cls, *kinds: str) -> Self:
        """Just these kinds, as in `Faults.only("crash")`. Raises `Invalid` for an unknown one."""
        _check_kinds(kinds)
        return cls(plan=None, **{kind: kind in kinds for kind in KINDS})


class Dice:
    """It has a generator of its own, so that a plan of what it struck gives the same simulation."""

    def __init__(self, faults: Faults, seed: int, lease: float) -> None:
        self.on = False
        self.struck: list[Fault] = []
        self._lease = lease
        self._passed: Counter[tuple[str, str]] = Counter()
        self._random = rng = random.Random(f"faults {seed}")
        self._planned = {(_POINT_OF[fault.kind], fault.node, fault.at): fault for fault in faults.plan or ()}
        allowed = [kind for kind in KINDS if getattr(faults, kind) and faults.plan is None]
        # A few kinds at a time reach states that all of them together would drown out.
        chosen = [kind for kind in allowed if rng.random() < (0.7 if kind == "crash" else 0.5)] or allowed
        self._kinds = {point: [kind for kind in kinds if kind in chosen] for point, kinds in _POINTS.items()}
        self._rate = 10 ** rng.uniform(-2.2, -0.9)

    def roll(self, point: str, node: str, weight: float = 1.0) -> Fault | None:
        if not self.on:
            return None
        at = self._passed[point, node] = self._passed[point, node] + 1
        fault = self._planned.get((point, node, at)) if self._planned else self._draw(point, node, at, weight)
        if fault is not None:
            self.struck.append(fault)
        return fault

    def _draw(self, point: str, node: str, at: int, weight: float) -> Fault | None:
        rng, kinds = self._random, self._kinds[point]
        if not kinds or len(self.struck) >= _MOST or rng.random() >= self._rate * _ODDS[point] * weight:
            return None
        kind = rng.choice(kinds)
        if kind == "crash" and sum(fault.kind == "crash" for fault in self.struck) >= MOST_CRASHES:
            return None
        return Fault(kind, node, at, round(rng.uniform(*_LEASES.get(kind, (0, 0))) * self._lease, 2))
