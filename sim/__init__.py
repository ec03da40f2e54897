"""The deterministic simulator: the shipped runtime on virtual time, under faults that a seed decides."""

from perdure.sim.faults import Fault, Faults
from perdure.sim.search import Report, explore, run
from perdure.sim.trace import Failure, Trace
from perdure.sim.world import World

__all__ = ["Failure", "Fault", "Faults", "Report", "Trace", "World", "explore", "run"]
