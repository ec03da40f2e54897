"""What a simulation leaves behind: its timeline, the rules that it broke, and the failure that says so."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from perdure.sim.faults import Fault

_TAIL = 40


class Moment(NamedTuple):
    at: float
    """Seconds since the simulation began."""
    node: str
    text: str

    def __str__(self) -> str:
        return f"{self.at:12.3f}  {self.node:<8} {self.text}"


class Violation(NamedTuple):
    rule: str
    detail: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}"


@attrs.frozen(kw_only=True)
class Trace:
    """One simulation. `str(trace)` is its timeline."""

    seed: int
    moments: Sequence[Moment] = attrs.field(repr=False)
    faults: tuple[Fault, ...]
    """Those that the seed or the plan struck, and not those of a script."""
    crashes: int
    duplicates: int
    """Copies of an event that were committed, and were inert."""
    stalled: tuple[str, ...]
    """Each run that only a new message could wake, with what it awaits."""
    violations: tuple[Violation, ...]

    @property
    def digest(self) -> str:
        """Equal for equal timelines."""
        return hashlib.blake2b(str(self).encode(errors="replace"), digest_size=8).hexdigest()

    def __str__(self) -> str:
        return "\n".join([*map(str, self.moments), *(f"stalled: {run}" for run in self.stalled)])


class Failure(AssertionError):
    """A scenario failed, or the runtime broke one of its rules. What the scenario raised is `__cause__`."""

    trace: Trace
    seed: int
    faults: tuple[Fault, ...]
    """Those that struck. `explore` has shrunk them to the fewest that still break the same rule."""

    def __init__(self, trace: Trace, call: str) -> None:
        self.trace, self.seed, self.faults = trace, trace.seed, trace.faults
        self._call = call
        lines = [f"seed {trace.seed} failed, with {len(trace.faults)} fault{'s' * (len(trace.faults) != 1)}"]
        lines += [f"  {violation}" for violation in trace.violations]
        lines += ["", "To see it again:", f"  {call}", ""]
        if len(trace.moments) > _TAIL:
            lines.append(f"The last {_TAIL} of {len(trace.moments)} moments; str(failure.trace) has all:")
        super().__init__("\n".join([*lines, *map(str, trace.moments[-_TAIL:])]))

    def __reduce__(self) -> tuple[object, ...]:
        return Failure, (self.trace, self._call)
