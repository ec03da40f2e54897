"""A named node, which outlives its processes: what faults and scripts can do to it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar

from perdure.client.engine import engine_of
from perdure.core import checks
from perdure.core.errors import Invalid, Unavailable
from perdure.handles import MachineRun, Run, same_run_through
from perdure.runtime import Runtime
from perdure.sim.faults import Fault
from perdure.sim.holds import Hold, Pattern, Veil
from perdure.sim.invariants import label
from perdure.sim.process import Process, SimRuntime
from perdure.sim.stage import Stage

T = TypeVar("T")
P = ParamSpec("P")

_BOOT_AGAIN = 0.5


class SimNode:
    def __init__(
        self,
        stage: Stage,
        processes: list[Process],
        name: str,
        definitions: Sequence[Any],
        settings: Mapping[str, Any],
    ) -> None:
        """Each process that it starts is added to `processes`."""
        self.name, self.definitions, self._processes = name, definitions, processes
        self._stage, self._settings, self._boots = stage, settings, 0
        self.loads: list[str] = []
        """The id of each run that it has read from the store, in order."""
        self.returning = False
        """It is down, and will start again by itself."""
        self._thaw: asyncio.TimerHandle | None = None
        self._reconnect: asyncio.TimerHandle | None = None
        self._boot()

    def __repr__(self) -> str:
        return f"<node {self.name}>"

    async def start(self, definition: Any, /, *args: Any, **kwargs: Any) -> MachineRun[Any]:
        """Starts a run through this node, which then owns it. The handle is the world's."""
        started: Run[Any] = await self.call(lambda runtime: runtime.start(definition, *args, **kwargs))
        return same_run_through(engine_of(self._stage.world), started)

    async def call(
        self, function: Callable[Concatenate[Runtime, P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Awaits `function(runtime)` on this node's loop. Raises `Unavailable` if the node crashes first."""
        process = self.process
        if process.dead or process.runtime is None:
            raise Invalid(f"node {self.name} is down; restart() it first")
        runtime = process.runtime

        async def work() -> T:
            return await function(runtime, *args, **kwargs)

        return await self._outcome(process, process.spawn(work()))

    def hold(
        self, *, before: str | None = None, after: str | None = None, name: str | None = None,
        run: Run[Any] | None = None, skip: int = 0,
    ) -> "Hold[SimNode]":  # fmt: skip
        """As `World.hold`, for this node's commits only."""
        return self._stage.hold(self.name, before, after, name, run, skip, lambda _: self)

    def hide(self, event: str, *, name: str | None = None, run: Run[Any] | None = None) -> Veil:
        """Keeps an event, or a kind of mail, out of its loads until one of its writes is found stale."""
        self._stage.scripted = True
        self.process.link.veils.append(veil := Veil(Pattern.of(event, name, run)))
        return veil

    def lose_reply(self, event: str, *, name: str | None = None, run: Run[Any] | None = None) -> None:
        """Its next commit with this event succeeds, and it is told `Unavailable`."""
        self._stage.scripted = True
        self.process.link.lost_replies.append(Pattern.of(event, name, run))

    def deafen(self, deaf: bool = True) -> None:
        """It gets no notifications, and learns of others' commits only by polling."""
        self.process.link.deaf = deaf

    def crash(self, *, silently: bool = False) -> None:
        """Its process stops dead. The others notice at once, or if `silently` when its lease ends."""
        self._stage.scripted = True
        self._crash(silently, scripted=True)

    def freeze(self) -> None:
        """Its loop stands still, while time passes."""
        self._stage.scripted = True
        self._freeze("FREEZE")

    def thaw(self) -> None:
        if (loop := self.process.loop).frozen:
            loop.frozen = False
            loop.ring(loop.timers)
            loop.ring(loop.polls)
            self._note("THAW")
        if self._thaw is not None:
            self._thaw.cancel()

    def cut(self) -> None:
        """Cuts its link to the store, while its steps and timers go on.

        Its commits and reads fail, and it gets no notices. A commit that has landed loses its reply.
        After a third of a lease it looks dead to the other nodes. A restart gives it a new link.
        """
        self._stage.scripted = True
        self._cut("CUT")

    def reconnect(self) -> None:
        """Restores a link that was cut."""
        if self._reconnect is not None:
            self._reconnect.cancel()
        if self.process.link.cut_at is not None and not self.process.dead:
            self.process.link.reconnect()
            self._note("RECONNECT")

    def skew(self, seconds: float | timedelta) -> None:
        """Its wall clock jumps, forward or back."""
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        checks.number(seconds, "a skew", least=-checks.MAX_SECONDS, most=checks.MAX_SECONDS)
        self.process.host.skew += seconds
        self._note(f"SKEW of {seconds:+g} s")

    async def unload(self, run: Run[Any]) -> None:
        """It gives up the run, as when it has too many loaded."""

        async def release(runtime: Runtime) -> None:
            actor = engine_of(runtime).running().directory.actors.get(run.id)
            if actor is None:
                raise Invalid(f"node {self.name} has not loaded {run!r}, so it cannot unload it")
            self._note(f"UNLOAD of {label(self._stage.database.lives[run.id].row)}")
            actor.release()

        await self.call(release)

    async def stop(self) -> None:
        """Shuts it down in good order."""
        self._stage.scripted = True
        await self.call(lambda runtime: runtime.__aexit__())
        self._note("STOP")
        self._end()

    async def restart(self, definitions: Sequence[Any] | None = None) -> None:
        """Starts a new process, perhaps with other code. One that is running crashes first."""
        self.crash()
        self.definitions = self.definitions if definitions is None else definitions
        self._boot()
        await self.started()

    async def started(self) -> None:
        await self._outcome(self.process, self._booting)

    def strike(self, fault: Fault) -> None:
        stage, process = self._stage, self.process
        if fault.kind == "crash":
            self._crash(silently=fault.seconds < 0, scripted=False)
            self.returning = True
            stage.loop.call_later(abs(fault.seconds), self.revive)
        elif fault.kind == "freeze":
            self._freeze(f"FREEZE for {fault.seconds:g} s")
            self._thaw = stage.loop.call_later(fault.seconds, self.thaw)
        elif fault.kind == "cut":
            self._cut(f"CUT for {fault.seconds:g} s")
            self._reconnect = stage.loop.call_later(fault.seconds, self.reconnect)
        elif fault.kind == "skew":
            self.skew(fault.seconds)
        elif fault.kind == "outage":
            stage.outage(fault.seconds)
        elif process.actors is not None and (idle := list(process.actors.directory.idle.values())):
            self._note("UNLOAD of its idle runs")
            for actor in idle:
                actor.release()

    def revive(self) -> None:
        if self.process.dead:
            self._boot()

    def _boot(self) -> None:
        self._boots, self.returning = self._boots + 1, False
        process = self.process = Process(self._stage, self.name, f"{self.name}.{self._boots}", worker=True)
        self._processes.append(process)
        process.link.loads = self.loads
        process.death = self._stage.loop.create_future()
        process.loop.after_round = self._after_round
        self._booting = process.spawn(_enter(SimRuntime(process, self.definitions, **self._settings)))

    def _after_round(self) -> None:
        actors = self.process.actors
        # Most rounds of an idle node are polls, where a fault would teach little.
        busy = actors is not None and actors.directory.active
        if (fault := self.process.link.roll("round", 1.0 if busy else 0.1)) is not None:
            self.strike(fault)

    def _crash(self, silently: bool, *, scripted: bool) -> None:
        if not self.process.dead:
            self._note("CRASH, unnoticed" if silently else "CRASH")
            self._stage.crashes += 1
            self._stage.monitor.blame.crashed(self.process.id, scripted=scripted)
            if not silently:
                self._stage.present.discard(self.process.id)
            self._end()

    def _end(self) -> None:
        process = self.process
        process.link.dead = True
        self._stage.director.kill(process.loop)
        if process.death is not None:
            process.death.set_result(None)

    def _freeze(self, text: str) -> None:
        self.process.loop.frozen = True
        self._note(text)

    def _cut(self, text: str) -> None:
        if self._reconnect is not None:
            self._reconnect.cancel()
        self.process.link.cut()
        self._note(text)

    def _note(self, text: str) -> None:
        self._stage.director.note(self.name, text)
        self._stage.director.mark_activity()

    async def _outcome(self, process: Process, task: "asyncio.Task[T]") -> T:
        """Waits, on the scenario's loop, for a task on the node's."""
        done = self._stage.loop.create_future()

        def wake(_: object) -> None:
            if not done.done():
                done.set_result(None)

        assert process.death is not None
        for each in (task, process.death):
            each.add_done_callback(wake)
        try:
            if not task.done():
                await done
        except asyncio.CancelledError:
            task.cancel()
            raise
        finally:
            process.death.remove_done_callback(wake)
        if not task.done():
            raise Unavailable(f"node {self.name} crashed during the call")
        return task.result()


async def _enter(runtime: Runtime) -> None:
    """As a supervisor would, it starts the process again until the store answers."""
    while True:
        try:
            await runtime.__aenter__()
            return
        except Unavailable:
            await asyncio.sleep(_BOOT_AGAIN)
