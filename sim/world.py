"""`World`: what a scenario is given. It is a runtime that no fault can reach, and a script's controls."""

import asyncio
import copy
import functools
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any

from perdure import views
from perdure.actors.node import Node
from perdure.client.engine import engine_of
from perdure.client.stats import NodeInfo
from perdure.core import checks
from perdure.core.errors import Invalid, NotFound, Unavailable
from perdure.core.ledger import requests as q
from perdure.core.ledger.records import receipt_key
from perdure.core.ledger.tables import RECEIPTS
from perdure.core.ledger.transaction import RowCache
from perdure.core.log import events as ev
from perdure.core.messages import KINDS, Answer, Kind, MessageContent
from perdure.handles import Run
from perdure.runtime import Runtime
from perdure.sim.database import Life
from perdure.sim.director import EPOCH
from perdure.sim.holds import EVENT_TYPES, Hold, Pattern
from perdure.sim.monitor import Copy, Execution
from perdure.sim.nodes import SimNode
from perdure.sim.process import Process, SimRuntime
from perdure.sim.settings import known_settings
from perdure.sim.stage import Stage
from perdure.sim.stalls import stalled_runs
from perdure.storage.store import finish_now


class _Nodes(list[SimNode]):
    """`world.nodes` is a list, and `await world.nodes()` is still the runtime's call of that name."""

    def __init__(self, nodes: list[SimNode], live: Callable[[], Awaitable[list[NodeInfo]]]) -> None:
        super().__init__(nodes)
        self._live = live

    async def __call__(self) -> list[NodeInfo]:
        return await self._live()


class World(SimRuntime):
    """It has the calls of a started `Runtime`. Each takes effect once, whatever becomes of the nodes."""

    def __init__(self, stage: Stage, processes: list[Process], nodes: list[SimNode]) -> None:
        """The first of `processes` is its own. `boot` adds to both lists."""
        super().__init__(processes[0], stage.setup.definitions)
        self._stage, self._processes, self._nodes = stage, processes, nodes

    @property
    def nodes(self) -> _Nodes:
        """They are named a, b, c and so on."""
        return _Nodes(self._nodes, super().nodes)

    @property
    def elapsed(self) -> float:
        """Seconds of virtual time."""
        return self._stage.director.now - EPOCH

    @property
    def executions(self) -> list[Execution]:
        """Each time that a step began to run, in order."""
        return list(self._stage.monitor.executions)

    @property
    def duplicates(self) -> list[Copy]:
        """Each copy of an event that has been stored, with the node that wrote it."""
        return list(self._stage.monitor.copies)

    @property
    def refusals(self) -> list[tuple[str, str]]:
        """The node and the reason for each append that was refused, or without the fence was "behind"."""
        return list(self._stage.monitor.refusals)

    def log(self, run: Run[Any]) -> list[views.Event]:
        """As `run.events()`, without giving any node a turn."""
        return views.events_shown(self._stage.database.log(self._life(run)))

    def owner(self, run: Run[Any]) -> SimNode | None:
        """The node that the store says has the run now, if any has."""
        owner = self._life(run).row.owner or ""
        return self._node_named(owner.rpartition(".")[0])

    def _node_named(self, name: str) -> SimNode | None:
        return next((node for node in self._nodes if node.name == name), None)

    def _life(self, run: Run[Any]) -> Life:
        if (life := self._stage.database.lives.get(run.id)) is None:
            raise NotFound(f"there is no run {run.id!r}")
        return life

    async def boot(self, name: str, definitions: Sequence[Any] | None = None, **settings: Any) -> SimNode:
        """Adds a node. `settings` are those of `sim.run`, for this node alone."""
        stage = self._stage
        known_settings(settings)
        if name == self._process.name or self._node_named(name) is not None:
            raise Invalid(f"the name {name!r} is taken; restart() that node, or choose another")
        definitions = stage.setup.definitions if definitions is None else definitions
        node = SimNode(stage, self._processes, name, definitions, settings)
        self._nodes.append(node)
        await node.started()
        return node

    def hold(
        self, *, before: str | None = None, after: str | None = None, name: str | None = None,
        run: Run[Any] | None = None, skip: int = 0,
    ) -> Hold[SimNode | None]:  # fmt: skip
        """Holds whoever next commits this event or kind of mail, `before` or `after` it takes effect.

        `name` is a step's or a signal's, and `skip` lets that many commits pass first.
        """
        return self._stage.hold(None, before, after, name, run, skip, self._node_named)

    def outage(self, seconds: float | timedelta) -> None:
        """No node reaches the store for this long."""
        self._stage.outage(checks.seconds(seconds, "an outage"))

    async def until(self, run: Run[Any], event: str, *, name: str | None = None, count: int = 1) -> None:
        """Returns as soon as the run's log has `count` such events."""
        if event not in EVENT_TYPES:
            raise Invalid(f"{event!r} is no event type; a signal or a delivery is logged as 'hook_received'")
        checks.whole(count, "count")
        pattern, lives = Pattern.of(event, name, run), self._stage.database.lives

        def there() -> bool:
            log = lives[run.id].events if run.id in lives else []
            return sum(pattern.fits(run.id, each, log) for each in log) >= count

        await self._stage.wait_for(there, str(pattern))

    async def taken_over(self, run: Run[Any]) -> SimNode:
        """Waits until a node that is running owns the run, and gives that node."""
        life, nodes = self._life(run), self._nodes

        def owners() -> list[SimNode]:
            return [node for node in nodes if node.process.running and node.process.id == life.row.owner]

        found: list[SimNode] = []
        await self._stage.wait_for(lambda: bool(found.extend(owners()) or found), "a takeover")  # type: ignore[func-returns-value]
        return found[0]

    async def settle(self) -> None:
        """Returns once nothing will move until time passes. No time passes meanwhile."""
        self._stage.settlers.append(future := asyncio.get_running_loop().create_future())
        await future

    async def stalled(self) -> list[str]:
        """Lets time pass until nothing at all can move, then describes each run that is unfinished."""
        self._stage.stallers.append(future := asyncio.get_running_loop().create_future())
        await future
        return stalled_runs(self._stage.database, self._processes)

    def _expect(self, rule: str) -> None:
        """The scenario stages a violation of this rule, and fails if there is none."""
        self._stage.expected.append(rule)

    async def _forge(self, run: Run[Any], *events: ev.Event) -> None:
        """Appends events that no node wrote, as damage to the store would, and makes the run due."""
        database = self._stage.database
        row = database.lives[run.id].row
        entries = [(len(events), database.codec.pack(events))]
        request = q.Append(
            row.id, row.seq, row.owner, row.epoch, row.head, row.turn, row.generation,  # type: ignore[arg-type]
            entries, [], row.status, q.NOW, row.settled, row.inbox_read,
        )  # fmt: skip
        committed, changes = database.commit_as([request], RowCache(), database.mint())
        self._stage.monitor.committed("forger", request.node, [request], committed.outcomes, changes)

    # A process that is both worker and client takes short cuts, so the seed sends some calls through a node.

    def _new_node(self) -> Node:
        node = super()._new_node()
        node.create = functools.partial(self._create_somewhere, node.create)  # type: ignore[assignment]
        node.send = functools.partial(self._send_somehow, node.send)  # type: ignore[method-assign]
        return node

    def _detour(self, run: str | None) -> SimNode | None:
        stage, life = self._stage, self._stage.database.lives.get(run or "")
        nodes = [node for node in self._nodes if node.process.running]
        if life is not None:
            nodes = [node for node in nodes if node.process.id == life.row.owner]
        if stage.scripted or not nodes or stage.director.random.random() < 0.4:
            return None
        return stage.director.random.choice(nodes)

    async def _create_somewhere(
        self, create: Callable[[q.Create], Awaitable[q.Created]], request: q.Create
    ) -> q.Created:
        # Only a start that no other can stand for may be repeated, if its outcome is unknown.
        shield = bool(request.fingerprint or request.key or request.slots)
        if (node := self._detour(None)) is None:
            return await create(request)
        try:
            return await self._through(node, shield, lambda actors: actors.create(copy.copy(request)))  # type: ignore[no-any-return]
        except Unavailable:
            return q.Created((await create(request)).row, new=True)

    async def _send_somehow(
        self,
        send: Callable[..., Awaitable[Answer]],
        run: str,
        kind: Kind,
        content: MessageContent,
        id: str | None = None,
        token: str | None = None,
    ) -> Answer:
        stage, payload = self._stage, kind in (Kind.SIGNAL, Kind.DELIVERY)
        message = id or self._process.host.new_id()
        acknowledged = stage.monitor.sending(run, message, to_hook=token is not None)
        if id is not None:
            key = receipt_key(token or run, id, hook=token is not None)
            payload = payload and not finish_now(stage.database.find(RECEIPTS, ("key", "=", key)))

        async def call(actors: Node, send: Callable[..., Awaitable[Answer]] | None = None) -> Answer:
            actors.host.next_id = None if id else message  # type: ignore[attr-defined]
            answer = await (send or actors.send)(run, kind, content, id, token)
            if payload:
                acknowledged()
            return answer

        if id is None and (node := self._detour(run)) is not None:
            try:
                return await self._through(node, KINDS[kind].answered or kind is Kind.WAKE, call)  # type: ignore[no-any-return]
            except Unavailable:
                if stage.monitor.holds(run, message):
                    return Answer()
        return await call(self._running(), send)

    async def _through(self, node: SimNode, shield: bool, call: Callable[[Node], Awaitable[Any]]) -> Any:
        """With `shield`, no fault strikes the node meanwhile: the outcome could not be found out later."""
        process = node.process

        async def work(runtime: Runtime) -> Any:
            return await call(engine_of(runtime).running())

        process.link.shielded += shield
        try:
            return await node.call(work)
        finally:
            process.link.shielded -= shield


Scenario = Callable[[World], Awaitable[object]]
