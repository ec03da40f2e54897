"""Hooks: a token, unique in the store, by which anyone who knows it can reach a run."""

import asyncio
from datetime import datetime
from typing import Any, Generic, Self, TypeVar, overload

import msgspec

from perdure.core import checks
from perdure.core.checks import Duration
from perdure.core.errors import Invalid
from perdure.core.log.events import HookCreated
from perdure.core.values import shape_of
from perdure.workflows.consumers import HookConsumer
from perdure.workflows.payloads import Payloads
from perdure.workflows.replayer import running_replayer

T = TypeVar("T")


class Hook(Generic[T]):
    """`async with Hook(type) as hook` claims a token, or raises `HookConflict`. `rt.deliver` sends to it.

    Without a `token` it gets one that cannot be guessed.
    """

    _web = False

    @overload
    def __init__(self, type: type[T], *, token: str | None = None) -> None: ...
    @overload
    def __init__(self: "Hook[Any]", type: object = Any, *, token: str | None = None) -> None: ...
    def __init__(self, type: object = Any, *, token: str | None = None) -> None:
        self._replayer = running_replayer("a hook")
        self._shape = shape_of(type)
        self.token = self._replayer.draw("token") if token is None else checks.text(token, "a hook's token")
        self._consumer: HookConsumer | None = None

    async def __aenter__(self) -> Self:
        if self._consumer is not None:
            raise Invalid("this hook is open already")
        calls = self._replayer.calls
        consumer = HookConsumer(
            HookCreated(self.token, self._web), future := self._replayer.loop.create_future()
        )
        consumer.payloads = Payloads("a hook")
        calls.add(consumer)
        try:
            await future
        except asyncio.CancelledError:
            calls.abandon(consumer)
            raise
        self._consumer = consumer
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._consumer is not None:
            self._replayer.calls.abandon(self._consumer)
            self._consumer = None

    async def receive(self, *, timeout: Duration | datetime | None = None) -> T:
        """The next payload. Raises `WaitTimeout` after `timeout`: a duration, or an aware datetime."""
        if self._consumer is None:
            raise Invalid("a hook receives only inside its `async with` block")
        payload: T = await self._consumer.payloads.receive(self._shape, timeout, self._replayer)
        return payload

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await self.receive()


class WebRequest(msgspec.Struct, frozen=True):
    """An HTTP request to a `Webhook`. Header names are in lower case."""

    method: str
    headers: dict[str, str]
    query: dict[str, str]
    body: bytes


class Webhook(Hook[WebRequest]):
    """A hook that the HTTP API serves at `path`, below wherever the API is mounted."""

    _web = True

    def __init__(self) -> None:
        super().__init__(WebRequest)
        self.path = f"/webhooks/{self.token}"
