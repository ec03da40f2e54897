"""`Runtime`: a worker and a client in one, inside the application's own process."""

import asyncio
import functools
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, Unpack, overload

from perdure.actors.host import Host
from perdure.actors.node import Node, Settings
from perdure.client import listing, pausing
from perdure.client.engine import Engine, engine_of
from perdure.client.filters import Filters, MoreFilters, filter_of, name_of
from perdure.client.stats import NodeInfo, WorkflowStats, live_nodes, workflow_stats
from perdure.core import checks
from perdure.core.checks import Duration
from perdure.core.codec import Codec
from perdure.core.errors import AlreadyStarted, Invalid, NotFound, Unsupported
from perdure.core.ledger import queries
from perdure.core.ledger.mail import no_hook
from perdure.core.ledger.records import key_name, receipt_key, step_pause, token_name, workflow_pause
from perdure.core.ledger.requests import Create
from perdure.core.ledger.starts import clash
from perdure.core.log.events import RunCreated
from perdure.core.messages import Kind, MessageContent
from perdure.core.run.creation import creation
from perdure.core.run.replay import events_of
from perdure.core.status import Status
from perdure.core.values import encode_for_receiver
from perdure.definitions.startable import Spec, Startable, spec_of
from perdure.definitions.steps import Step
from perdure.encrypted import announce_key, check_keys
from perdure.execution.performer import Performer, StandIns
from perdure.execution.portable import invocation_of
from perdure.execution.processes.pool import refuse_runtime_at_import
from perdure.execution.threads import StepThreads
from perdure.handles import MachineRun, Run, message_id, step_name
from perdure.plugin import (
    RUNTIME,
    Plugin,
    Start,
    StartRequest,
    check_plugins,
    new_run_listener,
    process_pool,
    request_of,
    step_wrapper,
)
from perdure.scheduling.plans import Missed, Overlap, Schedule
from perdure.scheduling.schedules import Scheduler
from perdure.selection import Selection
from perdure.storage import Capabilities, Store, store_for
from perdure.storage.upgrades import When, migrate_when
from perdure.views import RunInfo
from perdure.within import Within
from perdure.workflows.definition import Workflow
from perdure.workflows.hooks import WebRequest

if TYPE_CHECKING:
    from perdure.machines.definition import Machine

P = ParamSpec("P")
R = TypeVar("R")
Observer = TypeVar("Observer", bound=Callable[[RunInfo], object])

_OBSERVER_THREADS = 16


class Runtime:
    """Runs the given workflows and machines while it is open, and starts and steers runs.

    `store` is a path, `sqlite:///path`, `postgresql://…`, `redis://…`, `memory://` or a `Store`; by default
    `$PERDURE_STORE`, then `perdure.db`. The constructor opens nothing: `async with` does. Leaving lets
    running steps finish within `shutdown_grace`, and hands the rest back to the store.
    With `worker=False`, or with no definitions, it is a client that runs nothing.
    """

    def __init__(
        self,
        definitions: "Iterable[Workflow[..., Any] | Machine | Step[..., Any]]" = (),
        *,
        store: str | os.PathLike[str] | Store | None = None,
        worker: bool = True,
        resources: Iterable[object] = (),
        plugins: Iterable[Plugin] = (),
        codec: Codec | None = None,
        lease: Duration = 15,
        max_resident: int = 10_000,
        max_steps: int = 1_000,
        shutdown_grace: Duration = 10,
        retention: Duration | None = None,
        cancel_grace: Duration = 10,
        max_threads: int | None = None,
        max_processes: int | None = None,
    ) -> None:
        if not isinstance(definitions, Iterable) or isinstance(definitions, str):
            raise Invalid(f"definitions must be a list of workflows and machines, not {definitions!r}")
        if codec is not None and not isinstance(codec, Codec):
            raise Invalid(f"codec must be Encrypted(keys), not a {type(codec).__name__}")
        backend = store if isinstance(store, Store) else store_for(store)
        self._codec = codec or Codec()
        if not isinstance(resources, Iterable):
            raise Invalid(f"resources must be a list of objects, not a {type(resources).__name__}")
        self._engine = Engine(store, backend, worker, tuple(resources))
        self._registry, self._plugins = self._engine.registry, check_plugins(plugins)
        self._settings = Settings(
            lease=checks.seconds(lease, "lease", zero=False),
            max_resident=checks.whole(max_resident, "max_resident", least=0),
            max_steps=checks.whole(max_steps, "max_steps"),
            shutdown_grace=checks.seconds(shutdown_grace, "shutdown_grace"),
            cancel_grace=checks.seconds(cancel_grace, "cancel_grace"),
            retention=checks.time_limit(retention, "retention"),
        )
        self._max_threads = checks.whole(max_steps if max_threads is None else max_threads, "max_threads")
        self._max_processes = None if max_processes is None else checks.whole(max_processes, "max_processes")
        self._observers = [plugin.on_finished for plugin in self._plugins if plugin.on_finished is not None]
        # The simulator and `VirtualRuntime` replace these two.
        self._new_host: Callable[[], Host] = Host
        self._stand_ins: StandIns = {}
        self.register(*definitions)

    @property
    def capabilities(self) -> Capabilities:
        """What the store can do."""
        return self._engine.store.capabilities

    @property
    def healthy(self) -> bool:
        """Whether it is open, reached the store at its last try, and, if it is a worker, holds its lease."""
        return (node := self._node) is not None and node.healthy

    def register(self, *definitions: "Workflow[..., Any] | Machine | Step[..., Any]") -> None:
        """Before start only. Several versions of a name may be registered."""
        self._before_start("register")
        for definition in definitions:
            self._registry.add(definition)

    def on_finished(self, callback: Observer) -> Observer:
        """Before start only. `callback` gets a `RunInfo` for every ending, at least once, across restarts."""
        self._before_start("on_finished")
        if not callable(callback):
            raise Invalid(f"on_finished takes a function, not {callback!r}")
        self._observers.append(callback)
        return callback

    async def __aenter__(self) -> Self:
        self._before_start("async with")
        refuse_runtime_at_import()
        definitions = self._registry.definitions
        for definition in definitions.values():
            for capability in sorted(definition.original.requires):
                if not getattr(self.capabilities, capability):
                    raise Unsupported(definition.title, capability)
        node = self._new_node()
        self._scheduler = Scheduler(node, self._registry)
        self._observer_threads = asyncio.Semaphore(_OBSERVER_THREADS)
        node.sweeper.notes_due = self._scheduler.wake
        node.storage.on_new_runs = new_run_listener(self._plugins)
        self._engine.entered = True
        works = self._engine.worker and self._registry.has_work
        when: When = "at open" if works else "at first write" if self._engine.guest else "at open if idle"
        migrate_when(self._engine.store, when)
        try:
            await node.open()
            await self._prepare(node)
            self._engine.node = node
            if works:
                await node.work()
        except BaseException:
            await self._stop(node)
            raise
        return self

    def _new_node(self) -> Node:
        enter = functools.partial(RUNTIME.set, self)
        around_step = step_wrapper([plugin.around_step for plugin in self._plugins])
        around_thread = step_wrapper([plugin.around_thread for plugin in self._plugins])
        threads, host = StepThreads(self._max_threads, around_thread), self._new_host()
        self._pool = process_pool(self._plugins, self._max_processes or host.cores(), host)
        perform = Performer(enter, around_step, self._stand_ins, threads, self._pool)
        definitions = self._registry.definitions
        observe = self._observe if self._observers else None
        remote = {
            name: functools.partial(invocation_of, step) for name, step in self._registry.remote_steps.items()
        }
        return Node(
            self._engine.store,
            host,
            self._codec,
            definitions,
            self._settings,
            perform,
            observe,
            remote,
        )

    async def _prepare(self, node: Node) -> None:
        """What must be in the store before anything runs."""
        if not self._engine.guest:
            await announce_key(node)
            await self._registry.announce(node)
            return
        try:
            await check_keys(node)
        except Invalid as error:
            raise Invalid(f"{error}, to a Runtime that you name with --app MODULE:NAME") from None

    async def __aexit__(self, *exc_info: object) -> None:
        if self._node is not None:
            await self._stop(self._node)

    async def _stop(self, node: Node) -> None:
        try:
            await node.stop()
        finally:
            self._engine.node, self._engine.entered = None, False
            await self._pool.close()

    @overload
    async def start(self, definition: Workflow[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Run[R]: ...
    @overload
    async def start(self, definition: "Machine", /, data: object = None) -> MachineRun[dict[str, Any]]: ...
    @overload
    async def start(self, definition: str, /, *args: Any, **kwargs: Any) -> MachineRun[Any]: ...
    async def start(self, definition: Startable | str, /, *args: Any, **kwargs: Any) -> Run[Any]:
        """Returns once the start is durable. `run.created` is false if the run existed."""
        return await self._start(definition, args, kwargs, self._create)

    def within(self, transaction: object) -> Within:
        """Has `start` and `signal`, which take effect if and only if the application's transaction commits.

        `transaction` is a session or a connection of SQLAlchemy, or a connection of psycopg 3, asyncpg,
        `sqlite3`, aiosqlite or Django, on the store's own database. Raises `Unsupported` on other stores.
        """
        if not self.capabilities.transactions:
            raise Unsupported("within()", "transactions")
        return Within(self._engine, transaction, self._start, self._creation, self._same_start)

    async def _start(
        self,
        definition: Startable | str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        proceed: Callable[[Start], Awaitable[Run[Any]]],
    ) -> Run[Any]:
        found = await self._registry.resolve(self._running(), definition)
        start = Start(
            self, found.name, found.version, StartRequest(found, found.encode(args, kwargs), found.options)
        )
        for plugin in reversed(self._plugins):
            if plugin.around_start is not None:
                proceed = functools.partial(_around, plugin, proceed)
        return await proceed(start)

    async def definition(self, name: str) -> Startable:
        """The highest version of a name that any node has registered. Its `options` go with `start`."""
        return (await self._registry.resolve(self._running(), name)).original

    def _creation(self, start: Start) -> Create:
        node, asked = self._running(), request_of(start)
        request = creation(
            node.codec,
            id=asked.options.id or node.host.new_id(),
            workflow=start.workflow,
            version=start.version,
            machine=asked.spec.machine,
            args=asked.args,
            options=asked.options,
            secret=node.host.secret(),
            now=node.host.now(),
        )
        request.slots = asked.slots
        return request

    async def _create(self, start: Start) -> Run[Any]:
        node, request, asked = self._running(), self._creation(start), request_of(start)
        if request.id in node.outbox.expected:
            await node.outbox.flush(request.id)
        created = await node.create(request)
        if created.clash and not await self._same_start(start, request.id):
            raise clash(request.id)
        return self._handle(created.row.id, asked.spec, created.new)

    async def _same_start(self, start: Start, run: str) -> bool:
        """The same values can be spelled otherwise: a set's order, a default that is now passed."""
        node, asked = self._running(), request_of(start)
        stored = await node.storage.read(queries.Log(run, 1))
        first = events_of(stored.log, node.codec)[0] if stored and not stored.row.generation else None
        if not isinstance(first, RunCreated) or first.workflow != start.workflow:
            return False
        return asked.spec.same_arguments(first.args, asked.args)

    @overload
    def get(self, id: str, *, of: Workflow[..., R]) -> Run[R]: ...
    @overload
    def get(self, id: str, *, of: "Machine") -> MachineRun[dict[str, Any]]: ...
    @overload
    def get(self, id: str, *, of: None = None) -> MachineRun[Any]: ...
    def get(self, id: str, *, of: Startable | None = None) -> Run[Any]:
        """A handle, typed by the definition `of`. Its calls raise `NotFound` for an unknown id."""
        return self._handle(checks.text(id, "id"), None if of is None else spec_of(of))

    @overload
    async def find(self, definition: Workflow[..., R], key: str) -> Run[R]: ...
    @overload
    async def find(self, definition: "Machine | str", key: str) -> MachineRun[Any]: ...
    async def find(self, definition: Startable | str, key: str) -> Run[Any]:
        """The newest run with this key, finished or not. Raises `NotFound`."""
        name = name_of(definition)
        tag = key_name(name, checks.text(key, "key"))
        rows, _ = await self._running().storage.read(queries.Listing([("seq", "tagged", tag)], 1))
        if not rows:
            raise NotFound(f"no run of {name!r} has the key {key!r}")
        return self._handle(rows[0].id, None if isinstance(definition, str) else spec_of(definition))

    async def runs(
        self,
        *,
        workflow: Startable | str | None = None,
        status: Status | str | Iterable[Status | str] | None = None,
        labels: Mapping[str, str] | None = None,
        attributes: Mapping[str, str] | None = None,
        state: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        after: str | None = None,
        order: listing.Order = "created",
        **more: Unpack[MoreFilters],
    ) -> AsyncIterator[RunInfo]:
        """Newest first, or with `order="updated"` by their last change.

        `since` and `until` bound the creation; `after` is the last id of an earlier page.
        """
        filter = filter_of(
            self._codec, workflow=workflow, status=status, labels=labels, attributes=attributes, state=state,
            since=since, until=until, **more,
        )  # fmt: skip
        async for info in listing.runs(self._running(), filter, order, limit, after):
            yield info

    async def counts(
        self,
        *,
        workflow: Startable | str | None = None,
        status: Status | str | Iterable[Status | str] | None = None,
        labels: Mapping[str, str] | None = None,
        attributes: Mapping[str, str] | None = None,
        state: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        **more: Unpack[MoreFilters],
    ) -> dict[Status, int]:
        """How many of the runs that `runs` would list have each status."""
        filter = filter_of(
            self._codec, workflow=workflow, status=status, labels=labels, attributes=attributes, state=state,
            since=since, until=until, **more,
        )  # fmt: skip
        return await listing.counts(self._running(), filter)

    def select(self, **filters: Unpack[Filters]) -> Selection:
        """The runs that `runs` would list, to count or act on together. Raises `Invalid` with no filter."""
        return Selection(self._engine, filter_of(self._codec, **filters))

    async def stats(self) -> dict[str, WorkflowStats]:
        """For each workflow that has runs or a live worker, by name. Finished runs cost it nothing."""
        return await workflow_stats(self._running())

    async def nodes(self) -> list[NodeInfo]:
        """The live workers. One that was killed stays until another notices, or its lease ends."""
        return await live_nodes(self._running())

    async def deliver(self, token: str, payload: object = None, *, id: str | None = None) -> Run[Any]:
        """Delivers to the hook that holds the token. A repeated `id` succeeds with no effect."""
        node, id = self._running(), message_id(id)
        name = token_name(checks.text(token, "token"), isinstance(payload, WebRequest))
        content = MessageContent(payload=encode_for_receiver(payload, "the payload"))
        receipt = None if id is None else receipt_key(name, id, hook=True)
        run, repeated = await node.storage.read(queries.Addressee(name, receipt))
        if run is None:
            raise no_hook()
        if not repeated:
            await node.send(run, Kind.DELIVERY, content, id, name)
        return Run(self._engine, run, None)

    async def pause(
        self,
        *,
        workflow: Startable | str | None = None,
        step: Step[..., Any] | str | None = None,
        schedule: str | None = None,
    ) -> None:
        """Pauses everything of one name, on all nodes and across restarts, as `run.pause()` does one run.

        A run that comes to a paused step is held there: it spends no attempt, and no timeout fires in it.
        A paused schedule starts no run. Raises `NotFound` for an unknown workflow or schedule.
        """
        await self._set_paused(workflow, step, schedule, paused=True)

    async def resume(
        self,
        *,
        workflow: Startable | str | None = None,
        step: Step[..., Any] | str | None = None,
        schedule: str | None = None,
    ) -> None:
        """Ends a `pause` of that name. Runs that were paused by themselves stay so.

        The ticks that a schedule has let pass count as `missed`.
        """
        await self._set_paused(workflow, step, schedule, paused=False)

    async def _set_paused(
        self, workflow: Startable | str | None, step: object, schedule: str | None, *, paused: bool
    ) -> None:
        node = self._running()
        if sum(each is not None for each in (workflow, step, schedule)) != 1:
            raise Invalid("give exactly one of workflow, step and schedule")
        if schedule is not None:
            return await self._scheduler.set_paused(schedule, paused=paused)
        if workflow is None:
            name = step_pause(step_name(step, "step"))
        else:
            name = workflow_pause((await self._registry.resolve(node, name_of(workflow))).name)
        await pausing.set_paused(node, name, paused=paused)

    async def set_limit(self, name: str, n: int | None) -> None:
        """Gives a line another size on all nodes, until `None` restores the code's.

        `name` is that of a `Limit` or a `Rate`, or else of the step or workflow that has it.
        """
        size = None if n is None else checks.whole(n, "a limit's n")
        await pausing.set_limit(self._running(), checks.text(name, "a limit's name"), size)

    async def schedule(
        self,
        name: str,
        definition: Startable | str,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        zone: str = "UTC",
        args: Sequence[Any] = (),
        missed: Missed = "once",
        overlap: Overlap = "allow",
    ) -> None:
        """Starts one run at each tick, however many nodes there are. It replaces a schedule of this name.

        `missed` says what becomes of ticks that passed with no worker up, and `overlap` whether a tick
        starts a run while the last one is unfinished.
        """
        self._running()
        await self._scheduler.put(name, definition, cron, every, zone, args, missed, overlap)

    async def unschedule(self, name: str) -> None:
        """Runs that it has started go on. Raises `NotFound`."""
        self._running()
        await self._scheduler.remove(name)

    async def schedules(self) -> list[Schedule]:
        """All of the store's schedules, by name."""
        self._running()
        return await self._scheduler.listed()

    async def trigger(self, name: str) -> MachineRun[Any]:
        """Starts a schedule's run now, even while it is paused. Its ticks stay as they are.

        Raises `NotFound`, and `WrongState` if it has `overlap="skip"` and an unfinished run.
        """
        self._running()
        created = await self._scheduler.trigger(name)
        return MachineRun(self._engine, created.row.id, None, created.new)

    async def backfill(self, name: str, start: datetime, end: datetime) -> list[MachineRun[Any]]:
        """Starts a run for each past tick from `start` until before `end` that has none, and returns those.

        They start together, whatever `overlap` says. Raises `NotFound`, and `Invalid` past 10,000 ticks.
        """
        self._running()
        started = await self._scheduler.backfill(name, start, end)
        return [MachineRun(self._engine, id, None, created=True) for id in started]

    def _handle(self, id: str, of: Spec | None, created: bool = False) -> Run[Any]:
        return (MachineRun if of is None or of.machine else Run)(self._engine, id, of, created)

    @property
    def _node(self) -> Node | None:
        return self._engine.node

    def _running(self) -> Node:
        return self._engine.running()

    def _before_start(self, what: str) -> None:
        if self._engine.entered:
            raise AlreadyStarted(f"`{what}` is allowed only before the runtime starts")

    async def _observe(self, run: str) -> None:
        try:
            info = await Run(self._engine, run, None).info()
        except NotFound:
            return
        errors = []
        for observer in self._observers if info.status.finished else ():
            try:
                await self._tell(observer, info)
            except Exception as error:  # one that is broken must not keep the news from the others
                errors.append(error)
        if errors:
            raise errors[0] if len(errors) == 1 else ExceptionGroup("several observers failed", errors)

    async def _tell(self, observer: Callable[[RunInfo], object], info: RunInfo) -> None:
        outcome: object
        if inspect.iscoroutinefunction(observer):
            outcome = observer(info)
        else:
            async with self._observer_threads:
                outcome = await self._running().host.in_thread(functools.partial(observer, info))
        if inspect.isawaitable(outcome):
            await outcome


def unopened_node(runtime: Runtime) -> Node:
    """A node with the runtime's store, codec and definitions, for a caller that opens and stops it itself."""
    migrate_when(engine_of(runtime).store, "at first write")
    return runtime._new_node()  # noqa: SLF001 - a method without the underscore would be public API


async def _around(plugin: Plugin, proceed: Callable[[Start], Awaitable[Run[Any]]], start: Start) -> Run[Any]:
    assert plugin.around_start is not None
    run = await plugin.around_start(start, proceed)
    if not isinstance(run, Run):
        raise Invalid(
            f"around_start of plugin {plugin.name!r} returned {run!r:.100}; it must return what proceed does"
        )
    return run
