"""One simulation from beginning to end: boot, the scenario under faults, a calm, and the checks."""

import math
import string
import traceback

from perdure.client.engine import engine_of
from perdure.core.ledger.queries import Find
from perdure.core.ledger.tables import TASKS
from perdure.definitions.startable import Spec
from perdure.sim import invariants
from perdure.sim.director import listen
from perdure.sim.nodes import SimNode
from perdure.sim.process import Process
from perdure.sim.settings import Setup
from perdure.sim.stage import Stage
from perdure.sim.stalls import stalled_runs
from perdure.sim.trace import Trace
from perdure.sim.world import World

_POLLS = 1.1
"""Longer than any poll or pause of the runtime."""


class Simulation:
    def __init__(self, setup: Setup, seed: int) -> None:
        stage = self.stage = Stage(setup, seed)
        self.director, self.database = stage.director, stage.database
        self.director.patience, self.director.lull = self._patience, self._lull
        self.nodes: list[SimNode] = []
        self.processes: list[Process] = []
        """All that there have been, the scenario's own first."""
        self._calm = self._rested = False
        self._misuse: BaseException | None = None

    def play(self) -> Trace:
        listen()
        director = self.director
        try:
            director.direct(self._open)
            if self._misuse is not None:
                raise self._misuse
            with director.inside(None):
                self._check()
        finally:
            for process in self.processes:
                process.tear_down()
        violations = [each for each in director.violations if each.rule not in self.stage.expected]
        return Trace(
            seed=self.stage.seed,
            moments=director.moments,
            faults=tuple(self.stage.dice.struck),
            crashes=self.stage.crashes,
            duplicates=len(self.stage.monitor.copies),
            stalled=tuple(stalled_runs(self.database, self.processes)),
            violations=tuple(violations),
        )

    def _open(self) -> None:
        self.processes.append(client := Process(self.stage, "world", "world", worker=False))
        self.stage.loop = client.loop
        self._main = client.spawn(self._perform())

    async def _perform(self) -> None:
        stage, director, setup = self.stage, self.director, self.stage.setup
        try:
            world = stage.world = await World(stage, self.processes, self.nodes).__aenter__()
            for name in _NAMES[: setup.nodes]:
                self.nodes.append(SimNode(stage, self.processes, name, setup.definitions, {}))
            for node in self.nodes:
                await node.started()
            await world.settle()
        except Exception as error:
            self._misuse, director.over = error, True
            return
        self.stage.dice.on = True
        try:
            await setup.scenario(world)
        except BaseException as error:  # a test framework's own failures are no `Exception`
            if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit) or director.over:
                raise
            director.violate("scenario", _explain(error))
            director.cause, director.over = error, True
            return
        await self._calm_down()

    async def _calm_down(self) -> None:
        """The faults stop, and nothing new is started."""
        self.stage.dice.on, self.stage.outage_until = False, 0.0
        self._check_script()
        for hold in self.stage.holds:
            hold.release()
        for node in self.nodes:
            node.thaw()
            node.reconnect()
            node.deafen(False)
            for veil in node.process.link.veils:
                veil.lift()
        if all(node.process.dead for node in self.nodes):
            for node in self.nodes:
                node.revive()
        for schedule in await self.stage.world.schedules():
            await self.stage.world.unschedule(schedule.name)
        self._calm = True
        self.director.mark_activity()

    def _check_script(self) -> None:
        unreached = [str(hold) for hold in self.stage.holds if not hold.reached.done()]
        for link in self.stage.links:
            unreached += [f"the hiding of {veil.pattern}" for veil in link.veils if not veil.reads]
            unreached += [f"the lost reply to {pattern}" for pattern in link.lost_replies]
        for each in unreached:
            self.director.violate("script", f"{each} was never reached")

    # For the director

    def _patience(self) -> float:
        """While a lease is held for a process that does not answer, the others' polls will end it."""
        running = {process.id for process in self.processes if process.running}
        silent = any(id not in running for id in self.database.node_ids())
        return _POLLS + silent * 2 * self.stage.setup.lease

    def _lull(self, final: bool) -> bool:
        waiting = self.stage.stallers if final and not self.stage.settlers else self.stage.settlers
        if waiting:
            if not (future := waiting.pop(0)).done():
                future.set_result(None)
            return True
        if self._calm and (final or self._at_rest()):
            self._rested = self.director.over = True
            return True
        if final:
            self._check_script()
            awaited = [f"the scenario awaits {what}" for _, _, what in self.stage.conditions]
            stuck = (
                "; ".join([*awaited, *stalled_runs(self.database, self.processes, busy=True)])
                or "no run is unfinished"
            )
            self.director.violate("stalled", f"nothing can move, and the scenario has not returned: {stuck}")
        return False

    def _at_rest(self) -> bool:
        for node in self.nodes:
            process = node.process
            if not process.dead and not (process.running and process.actors and process.actors.settled):
                return False
        definitions, now = self._definitions(), self.director.now
        rows = [life.row for life in self.database.lives.values()]
        if any(row.tasks for row in rows):
            workers = [node.process.actors for node in self.nodes if not node.process.dead]
            listed = {step for worker in workers if worker is not None for step in worker.remote.steps}
            if any(task.step in listed for task in self.database.read(Find(TASKS, []))):
                return False
        paused = self.stage.monitor.pauses.stored
        return not any(
            invariants.unrest(row, now) or not paused.issuperset(row.held)
            for row in rows
            if (row.workflow, row.version) in definitions
        )

    def _definitions(self) -> dict[tuple[str, int], Spec]:
        """Of the nodes that are up, or will be."""
        runtimes = [node.process.runtime for node in self.nodes if node.returning or not node.process.dead]
        return {
            key: each
            for rt in runtimes
            if rt is not None
            for key, each in engine_of(rt).registry.definitions.items()
        }

    # The verdict

    def _check(self) -> None:
        director, database = self.director, self.database
        contents, definitions = database.read(invariants.Everything()), self._definitions()
        for stored in contents.runs:
            life = database.lives[stored.row.id]
            if database.mint_ordered:
                database.show(stored, database.log(life))
        served = all((run.row.workflow, run.row.version) in definitions for run in contents.runs)
        for violation in invariants.check(
            contents, database.codec, fence=database.fence, at_rest=self._rested and served
        ):
            director.violate(*violation)
        self.stage.monitor.check_reads()
        if self._rested:
            self.stage.monitor.finish()
        if self._rested and served:
            self.stage.monitor.check_observed(
                sum(plugin.on_finished is not None for plugin in self.stage.setup.plugins)
            )
        for life in database.lives.values():
            row = life.row
            definition = definitions.get((row.workflow, row.version))
            settled = row.status.finished or (self._rested and (row.wake_at or math.inf) > director.now)
            if definition is not None and not row.machine and settled and not (row.paused or row.held):
                self.stage.agreement.replay_cold(definition, row, database.log(life))
        for rule in self.stage.expected:
            if not any(violation.rule == rule for violation in director.violations):
                director.violate("script", f"it was to break the rule {rule!r}, and did not")


_NAMES = string.ascii_lowercase


def _explain(error: BaseException) -> str:
    """A bare `assert` says nothing, so its line speaks for it."""
    frames = traceback.extract_tb(error.__traceback__)
    said = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    return (
        f"{said}, at `{frames[-1].line}`" if isinstance(error, AssertionError) and frames[-1].line else said
    )
