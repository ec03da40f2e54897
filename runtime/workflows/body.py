"""The functions that a workflow's body calls. Each gives the same answer on every replay."""

import asyncio
import random
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from perdure.core import checks
from perdure.core.checks import Duration
from perdure.core.data import encode_object
from perdure.core.decorators import innermost, is_async
from perdure.core.errors import Invalid
from perdure.core.log.events import DataUpdated
from perdure.core.values import shape_of
from perdure.definitions.asks import Ask
from perdure.definitions.signals import Signal
from perdure.definitions.startable import Startable, spec_of
from perdure.workflows.consumers import Consumer
from perdure.workflows.definition import Workflow
from perdure.workflows.replayer import running_replayer
from perdure.workflows.requests import Block

if TYPE_CHECKING:
    from perdure.machines.definition import Machine

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


def now() -> datetime:
    """The time of the last event that the body has seen, in UTC."""
    return datetime.fromtimestamp(running_replayer("now()").loop.clock, UTC)


def rng() -> random.Random:
    """The run's own generator. It is not for secrets."""
    return running_replayer("rng()").rng()


def new_uuid() -> uuid.UUID:
    """A random UUID for a body, which is the same on every replay."""
    return uuid.UUID(running_replayer("new_uuid()").draw("uuid"), version=4)


async def sleep(until: Duration | datetime, /) -> None:
    """A durable sleep, for a duration or until an aware datetime."""
    clock = running_replayer("sleep()").loop.clock
    if isinstance(until, datetime):
        await asyncio.sleep(checks.instant(until, "the end of a sleep") - clock)
    else:
        await asyncio.sleep(checks.seconds(until, "a sleep"))


@overload
async def receive(name: Signal[T], *, timeout: Duration | datetime | None = None) -> T: ...
@overload
async def receive(name: str, type: type[T], *, timeout: Duration | datetime | None = None) -> T: ...
@overload
async def receive(name: str, type: object = Any, *, timeout: Duration | datetime | None = None) -> Any: ...
async def receive(
    name: str | Signal[Any], type: object = Any, *, timeout: Duration | datetime | None = None
) -> Any:
    """The next signal of this name. A payload of another type is passed over.

    Raises `WaitTimeout` after `timeout`, which is a duration or an aware datetime.
    """
    replayer = running_replayer("receive()")
    if isinstance(name, Signal):
        return await replayer.signal(name.name).receive(shape_of(name.type), timeout, replayer)
    return await replayer.signal(checks.text(name, "a signal's name")).receive(
        shape_of(type), timeout, replayer
    )


@overload
def spawn(definition: Workflow[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, str]: ...
@overload
def spawn(definition: "Machine", data: object = ..., /) -> Coroutine[Any, Any, str]: ...
def spawn(definition: Startable, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, str]:
    """Starts an independent run, and gives its id."""
    if not isinstance(definition, Startable):
        raise Invalid(f"spawn takes a workflow or a machine, and then its arguments; got {definition!r}")
    return running_replayer("spawn()").call_child(spec_of(definition), args, kwargs, detached=True)


class _Handling:
    def __init__(self, block: Block) -> None:
        self._block, self._requests = block, running_replayer("handle()").requests

    async def __aenter__(self) -> None:
        self._requests.open(self._block)

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self._requests.close(self._block, cancel=kind is not None)


def handle(ask: Ask[T, R], handler: Callable[[T], Awaitable[R]]) -> "AbstractAsyncContextManager[None, None]":
    """Inside `async with handle(...)`, `handler` answers the run's requests, one at a time and in order.

    It is part of the body: it may await steps and set the body's variables. What it raises goes to the asker.
    Leaving the block waits for a running handler, and an exception cancels it.
    Raises `Invalid` if the request has a block open already.
    """
    if not isinstance(ask, Ask):
        raise Invalid(f"handle takes an Ask, as in Ask('change', Address, reply=Verdict); got {ask!r}")
    if not (is_async(handler) or is_async(innermost(handler))):
        raise Invalid(f"the handler of request {ask.name!r} must be an `async def` function, not {handler!r}")
    return _Handling(Block(ask, handler))


def update_data(delta: Mapping[str, Any]) -> None:
    """Merges into the run's versioned document, which `run.data()` reads."""
    replayer = running_replayer("update_data()")
    replayer.calls.add(Consumer(DataUpdated(encode_object(delta, "the delta"))))


def patched(name: str) -> bool:
    """True, unless this point was first passed by code without the patch."""
    return running_replayer("patched()").patched(checks.text(name, "a patch's name"))
