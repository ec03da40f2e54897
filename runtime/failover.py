"""`Failover`: two runtimes, on separate stores, behind one `start`."""

import contextlib
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, ParamSpec, TypeVar, overload

from perdure.client.engine import engine_of
from perdure.core import checks
from perdure.core.errors import Invalid, KeyRequired, NotFound, Unavailable
from perdure.definitions.startable import Startable, spec_of
from perdure.handles import MachineRun, Run
from perdure.machines.definition import Machine
from perdure.machines.parts import plain_function
from perdure.runtime import Runtime
from perdure.workflows.definition import Workflow

P = ParamSpec("P")
R = TypeVar("R")
logger = logging.getLogger("perdure")


class Failover:
    """Starts runs on `primary`, or on `secondary` when the primary has an outage.

    `on(error)` says whether an error is one. It may also be an exception class, or a tuple of them.

    The caller opens and closes both runtimes. A run stays in the store where it began, and the stores know
    nothing of each other: one `id` or `key` can have a run in each.
    """

    def __init__(
        self,
        primary: Runtime,
        secondary: Runtime,
        *,
        on: Callable[[Exception], object] | type[Exception] | tuple[type[Exception], ...] = Unavailable,
    ) -> None:
        for field, runtime in (("primary", primary), ("secondary", secondary)):
            if not isinstance(runtime, Runtime):
                raise Invalid(f"{field} must be a Runtime, not {type(runtime).__name__}")
        if primary is secondary:
            raise Invalid("primary and secondary must be two runtimes, each on its own store")
        self._primary, self._secondary = primary, secondary
        self._is_outage = _predicate(on)
        self._moved = False

    @overload
    async def start(self, definition: Workflow[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Run[R]: ...
    @overload
    async def start(self, definition: Machine, /, data: object = None) -> MachineRun[dict[str, Any]]: ...
    @overload
    async def start(self, definition: Startable, /, *args: Any, **kwargs: Any) -> Run[Any]: ...
    async def start(self, definition: Any, /, *args: Any, **kwargs: Any) -> Run[Any]:
        """As `Runtime.start`, for a definition with an `id` or a `key` among its options.

        Raises `KeyRequired` for one that has neither, since the start may be sent to both stores.
        """
        if not isinstance(definition, Startable | str):
            raise Invalid(f"start takes a workflow or a machine, not {type(definition).__name__}")
        if isinstance(definition, str) or not (
            spec_of(definition).options.id or spec_of(definition).options.key
        ):
            raise KeyRequired(
                "a start through Failover may be sent twice, so it needs a name: "
                "pass definition.options(id=...) or definition.options(key=...)"
            )
        given: Any = definition
        try:
            run: Run[Any] = await self._primary.start(given, *args, **kwargs)
        except Exception as error:
            if not self._is_outage(error):
                raise
            if not self._moved:
                logger.warning("starts go to the secondary store, because %s", error)
            self._moved = True
            run = await self._secondary.start(given, *args, **kwargs)
        else:
            self._moved = False
        return run

    @overload
    def get(self, id: str, *, of: Workflow[..., R]) -> Run[R]: ...
    @overload
    def get(self, id: str, *, of: Machine) -> MachineRun[dict[str, Any]]: ...
    @overload
    def get(self, id: str, *, of: None = None) -> MachineRun[Any]: ...
    def get(self, id: str, *, of: Startable | None = None) -> Run[Any]:
        """A handle that looks for its store at its first call, in the primary first, and then keeps to it."""
        return _Seeker(self._primary, self._either, checks.text(id, "id"), of)

    @overload
    async def find(self, definition: Workflow[..., R], key: str) -> Run[R]: ...
    @overload
    async def find(self, definition: Machine | str, key: str) -> MachineRun[Any]: ...
    async def find(self, definition: Any, key: str) -> Run[Any]:
        """The newest run with this key, in those of the two stores that answer. Raises `NotFound`."""
        found: Run[Any] = await self._either(lambda runtime: runtime.find(definition, key))
        if engine_of(found) is engine_of(self._primary):
            try:
                other: Run[Any] = await self._secondary.find(definition, key)
                if (await other.info()).created_at > (await found.info()).created_at:
                    return other
            except Exception as error:
                if not (isinstance(error, NotFound) or self._is_outage(error)):
                    raise
        return found

    async def deliver(self, token: str, payload: object = None, *, id: str | None = None) -> Run[Any]:
        """As `Runtime.deliver`, in the primary store or else in the secondary."""
        return await self._either(lambda runtime: runtime.deliver(token, payload, id=id))

    async def _either(self, call: Callable[[Runtime], Awaitable[R]]) -> R:
        """It is `NotFound` only if both stores say so."""
        try:
            return await call(self._primary)
        except NotFound:
            return await call(self._secondary)
        except Exception as error:
            if self._is_outage(error):
                with contextlib.suppress(NotFound):
                    return await call(self._secondary)
            raise


def _predicate(on: Any) -> Callable[[Exception], object]:
    kinds = on if isinstance(on, tuple) else (on,)
    if all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        return lambda error: isinstance(error, kinds)
    if isinstance(on, type) or not callable(on) or (function := plain_function(on, "on")) is None:
        raise Invalid(
            f"on must be a function of the error, an exception class or a tuple of them, not {on!r}"
        )
    return function


class _Seeker(MachineRun[Any]):
    """A handle whose every call first settles which runtime it belongs to."""

    def __init__(
        self, primary: Runtime, either: Callable[..., Awaitable[Runtime]], id: str, of: Startable | None
    ) -> None:
        super().__init__(engine_of(primary), id, None if of is None else spec_of(of))
        self._either, self._settled = either, False

    async def _settle(self) -> None:
        async def holds(runtime: Runtime) -> Runtime:
            await runtime.get(self.id).info()
            return runtime

        if not self._settled:
            runtime = await self._either(holds)
            if not self._settled:
                self._engine, self._settled = engine_of(runtime), True


def _after_settling(method: Callable[..., Any]) -> Callable[..., Any]:
    async def call(self: _Seeker, /, *args: Any, **kwargs: Any) -> Any:
        await self._settle()
        return await method(self, *args, **kwargs)

    async def iterate(self: _Seeker, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        await self._settle()
        async with contextlib.aclosing(method(self, *args, **kwargs)) as items:
            async for item in items:
                yield item

    return functools.wraps(method)(iterate if inspect.isasyncgenfunction(method) else call)


for _name, _method in inspect.getmembers(MachineRun, inspect.isfunction):
    if not _name.startswith("_"):
        setattr(_Seeker, _name, _after_settling(_method))
