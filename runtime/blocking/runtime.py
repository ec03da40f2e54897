"""`BlockingRuntime` and its handles: the same calls for synchronous programs, each handed to a `Runtime`."""

import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, cast, overload

import attrs

from perdure.blocking.bridge import Bridge
from perdure.client import drivers
from perdure.client.bulk import BulkResult
from perdure.client.filters import Filters
from perdure.core.checks import Duration
from perdure.core.codec import Codec
from perdure.core.errors import Invalid
from perdure.definitions.asks import Ask
from perdure.definitions.signals import Signal
from perdure.definitions.steps import Step
from perdure.handles import Kept, MachineRun, Run
from perdure.machines.definition import Machine
from perdure.plugin import Plugin
from perdure.runtime import Observer, Runtime
from perdure.selection import Selection
from perdure.storage import Capabilities, Store
from perdure.storage.store import finish_now
from perdure.workflows.definition import Workflow

P = ParamSpec("P")
T = TypeVar("T")
Reply = TypeVar("Reply")
R_co = TypeVar("R_co", covariant=True)


class _Options(TypedDict, total=False):
    store: str | os.PathLike[str] | Store | None
    worker: bool
    resources: Iterable[object]
    plugins: Iterable[Plugin]
    codec: Codec | None
    lease: Duration
    max_resident: int
    max_steps: int
    max_threads: int | None
    max_processes: int | None
    shutdown_grace: Duration
    cancel_grace: Duration
    retention: Duration | None


class _Front:
    """Stands in front of an asynchronous object."""

    _bridge: Bridge
    _behind: Any

    def _handle(self, run: Run[Any]) -> "BlockingRun[Any]":
        return (BlockingMachineRun if isinstance(run, MachineRun) else BlockingRun)(self._bridge, run)


def _waiting(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[_Front, P], T]:
    @functools.wraps(method)
    def call(self: _Front, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._bridge.call(lambda: method(self._behind, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[_Front, P], Iterator[T]]:
    @functools.wraps(method)
    def call(self: _Front, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return self._bridge.iterate(method(self._behind, *args, **kwargs))

    return call


class BlockingRun(_Front, Generic[R_co]):
    """A `Run` whose calls block."""

    id: str
    created: bool
    """Whether the start that returned this handle made the run."""
    _behind: Run[R_co]

    def __init__(self, bridge: Bridge, run: Run[R_co]) -> None:
        self._bridge, self._behind = bridge, run
        self.id, self.created = run.id, run.created

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def result(self, *, timeout: Duration | None = None) -> R_co:
        """As `Run.result`."""
        return self._bridge.call(lambda: self._behind.result(timeout=timeout))

    @overload
    def signal(self, name: Signal[T], payload: T, *, id: str | None = None) -> None: ...
    @overload
    def signal(self, name: str | Signal[None], payload: object = None, *, id: str | None = None) -> None: ...
    def signal(self, name: Any, payload: object = None, *, id: str | None = None) -> None:
        """As `Run.signal`."""
        self._bridge.call(lambda: self._behind.signal(name, payload, id=id))

    @overload
    def ask(
        self, what: Ask[T, Reply], payload: T, *, id: str | None = None, timeout: Duration | None = None
    ) -> Reply: ...
    @overload
    def ask(
        self,
        what: Ask[None, Reply],
        payload: None = None,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Reply: ...
    @overload
    def ask(
        self,
        what: str,
        payload: object = None,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    def ask(
        self,
        what: str | Ask[Any, Any],
        payload: object = None,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """As `Run.ask`."""
        return self._bridge.call(lambda: self._behind.ask(cast(Any, what), payload, id=id, timeout=timeout))

    def fork(
        self, at: str, keep: Kept = (), id: str | None = None, version: int | None = None
    ) -> "BlockingRun[R_co]":
        """As `Run.fork`."""
        return self._handle(self._bridge.call(lambda: self._behind.fork(at, keep, id, version)))

    info = _waiting(Run.info)
    watch = _iterating(Run.watch)
    events = _waiting(Run.events)
    cancel = _waiting(Run.cancel)
    fail = _waiting(Run.fail)
    retry = _waiting(Run.retry)
    steps = _waiting(Run.steps)
    rewind = _waiting(Run.rewind)
    pause = _waiting(Run.pause)
    resume = _waiting(Run.resume)
    wake = _waiting(Run.wake)
    delete = _waiting(Run.delete)
    data = _waiting(Run.data)
    history = _waiting(Run.history)
    stream = _iterating(Run.stream)


class BlockingMachineRun(BlockingRun[R_co]):
    """A `MachineRun` whose calls block."""

    send = _waiting(MachineRun.send)
    update = _waiting(MachineRun.update)
    complete = _waiting(MachineRun.complete)
    publish = _waiting(MachineRun.publish)
    diagram = _waiting(MachineRun.diagram)


class BlockingSelection(_Front):
    """A `Selection` whose calls block."""

    _behind: Selection

    def __init__(self, bridge: Bridge, selection: Selection) -> None:
        self._bridge, self._behind = bridge, selection

    @overload
    def signal(self, name: Signal[T], payload: T, *, id: str | None = None) -> BulkResult: ...
    @overload
    def signal(
        self, name: str | Signal[None], payload: object = None, *, id: str | None = None
    ) -> BulkResult: ...
    def signal(self, name: Any, payload: object = None, *, id: str | None = None) -> BulkResult:
        """As `Selection.signal`."""
        return self._bridge.call(lambda: self._behind.signal(name, payload, id=id))

    count = _waiting(Selection.count)
    retry = _waiting(Selection.retry)
    cancel = _waiting(Selection.cancel)
    delete = _waiting(Selection.delete)
    pause = _waiting(Selection.pause)
    resume = _waiting(Selection.resume)


class BlockingWithin(_Front):
    """A `Within` whose calls block. Its statements run on the caller's thread, as the drivers demand."""

    def __init__(self, bridge: Bridge, transaction: object) -> None:
        async def on_loop(work: Callable[[], Awaitable[Any]]) -> Any:
            return bridge.call(work)

        if drivers.is_async(transaction):
            raise Invalid("a BlockingRuntime cannot use an asynchronous connection; use a Runtime")
        self._bridge, self._behind = bridge, attrs.evolve(bridge.runtime.within(transaction), on_loop=on_loop)

    @overload
    def start(self, definition: Workflow[P, T], /, *args: P.args, **kwargs: P.kwargs) -> BlockingRun[T]: ...
    @overload
    def start(self, definition: Machine, /, data: object = None) -> BlockingMachineRun[dict[str, Any]]: ...
    @overload
    def start(self, definition: str, /, *args: Any, **kwargs: Any) -> BlockingMachineRun[Any]: ...
    def start(self, definition: Any, /, *args: Any, **kwargs: Any) -> BlockingRun[Any]:
        """As `Within.start`."""
        return self._handle(finish_now(self._behind.start(definition, *args, **kwargs)))

    @overload
    def signal(self, run_id: str, name: Signal[T], payload: T, *, id: str | None = None) -> None: ...
    @overload
    def signal(
        self, run_id: str, name: str | Signal[None], payload: object = None, *, id: str | None = None
    ) -> None: ...
    def signal(self, run_id: str, name: Any, payload: object = None, *, id: str | None = None) -> None:
        """As `Within.signal`."""
        finish_now(self._behind.signal(run_id, name, payload, id=id))


class BlockingRuntime(_Front):
    """A `Runtime` on a thread of its own, used with `with` and no `await`, from any number of threads."""

    _behind: Runtime

    def __init__(
        self,
        definitions: Iterable[Workflow[..., Any] | Machine | Step[..., Any]] = (),
        **options: Unpack[_Options],
    ) -> None:
        """The options are `Runtime`'s."""
        self._behind = Runtime(definitions, **options)
        self._bridge = Bridge(self._behind)

    def __enter__(self) -> Self:
        self._bridge.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._bridge.close()

    @property
    def capabilities(self) -> Capabilities:
        """As `Runtime.capabilities`."""
        return self._behind.capabilities

    @property
    def healthy(self) -> bool:
        """As `Runtime.healthy`."""
        return self._behind.healthy

    def register(self, *definitions: Workflow[..., Any] | Machine | Step[..., Any]) -> None:
        """As `Runtime.register`."""
        self._behind.register(*definitions)

    def on_finished(self, callback: Observer) -> Observer:
        """As `Runtime.on_finished`."""
        return self._behind.on_finished(callback)

    @overload
    def start(self, definition: Workflow[P, T], /, *args: P.args, **kwargs: P.kwargs) -> BlockingRun[T]: ...
    @overload
    def start(self, definition: Machine, /, data: object = None) -> BlockingMachineRun[dict[str, Any]]: ...
    @overload
    def start(self, definition: str, /, *args: Any, **kwargs: Any) -> BlockingMachineRun[Any]: ...
    def start(self, definition: Any, /, *args: Any, **kwargs: Any) -> BlockingRun[Any]:
        """As `Runtime.start`."""
        return self._handle(self._bridge.call(lambda: self._behind.start(definition, *args, **kwargs)))

    def within(self, transaction: object) -> BlockingWithin:
        """As `Runtime.within`, for a synchronous session or connection."""
        return BlockingWithin(self._bridge, transaction)

    @overload
    def get(self, id: str, *, of: Workflow[..., T]) -> BlockingRun[T]: ...
    @overload
    def get(self, id: str, *, of: Machine) -> BlockingMachineRun[dict[str, Any]]: ...
    @overload
    def get(self, id: str, *, of: None = None) -> BlockingMachineRun[Any]: ...
    def get(self, id: str, *, of: Any = None) -> BlockingRun[Any]:
        """As `Runtime.get`."""
        return self._handle(self._behind.get(id, of=of))

    @overload
    def find(self, definition: Workflow[..., T], key: str) -> BlockingRun[T]: ...
    @overload
    def find(self, definition: Machine | str, key: str) -> BlockingMachineRun[Any]: ...
    def find(self, definition: Any, key: str) -> BlockingRun[Any]:
        """As `Runtime.find`."""
        return self._handle(self._bridge.call(lambda: self._behind.find(definition, key)))

    def deliver(self, token: str, payload: object = None, *, id: str | None = None) -> BlockingRun[Any]:
        """As `Runtime.deliver`."""
        return self._handle(self._bridge.call(lambda: self._behind.deliver(token, payload, id=id)))

    def select(self, **filters: Unpack[Filters]) -> BlockingSelection:
        """As `Runtime.select`."""
        return BlockingSelection(self._bridge, self._behind.select(**filters))

    def trigger(self, name: str) -> BlockingMachineRun[Any]:
        """As `Runtime.trigger`."""
        return BlockingMachineRun(self._bridge, self._bridge.call(lambda: self._behind.trigger(name)))

    def backfill(self, name: str, start: datetime, end: datetime) -> list[BlockingMachineRun[Any]]:
        """As `Runtime.backfill`."""
        started = self._bridge.call(lambda: self._behind.backfill(name, start, end))
        return [BlockingMachineRun(self._bridge, run) for run in started]

    definition = _waiting(Runtime.definition)
    runs = _iterating(Runtime.runs)
    counts = _waiting(Runtime.counts)
    stats = _waiting(Runtime.stats)
    nodes = _waiting(Runtime.nodes)
    pause = _waiting(Runtime.pause)
    resume = _waiting(Runtime.resume)
    set_limit = _waiting(Runtime.set_limit)
    schedule = _waiting(Runtime.schedule)
    unschedule = _waiting(Runtime.unschedule)
    schedules = _waiting(Runtime.schedules)


def runtime_behind(blocking: BlockingRuntime) -> Runtime:
    return blocking._behind  # noqa: SLF001 - an attribute without the underscore would be public API
