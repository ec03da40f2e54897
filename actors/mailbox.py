"""A run actor's mailbox. Callers wait when it is full; a step's result and a cancel never do."""

import asyncio
from collections import deque
from typing import TYPE_CHECKING, TypeAlias

import msgspec

from perdure.actors.behaviour import Answer, Letter
from perdure.core.events import AttrSet
from perdure.core.ledger.requests import Chunk, Kind

if TYPE_CHECKING:
    from perdure.actors.attempt import Attempt

CAPACITY = 1000


class Envelope(msgspec.Struct, eq=False):
    """A message from a caller on this node, which skips the inbox."""

    kind: Kind
    id: str
    letter: Letter
    token: str | None
    at: float
    reply: "asyncio.Future[Answer | None]"
    """`None` sends the caller to the store: to post the message, or if it is `accepted`, for the answer."""
    accepted: bool = False

    def settle(self, outcome: Answer | Exception | None) -> None:
        if self.reply.done():
            return
        if isinstance(outcome, Exception):
            self.reply.set_exception(outcome)
        else:
            self.reply.set_result(outcome)


class Report(msgspec.Struct, eq=False):
    """Something that a running step has written."""

    attempt: "Attempt"
    content: Chunk | AttrSet
    at: float
    sent: bool = False
    """It went out in a commit whose outcome is unknown."""


Message: TypeAlias = "Envelope | Report | Attempt"


class Mailbox:
    __slots__ = ("_waiting", "messages")

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._waiting: deque[asyncio.Future[None]] | None = None

    def put(self, message: Message) -> None:
        self.messages.append(message)

    def put_back(self, messages: list[Message]) -> None:
        """Puts them in front."""
        self.messages[:0] = messages

    def take_all(self) -> list[Message]:
        messages, self.messages = self.messages, []
        return messages

    @property
    def full(self) -> bool:
        return len(self.messages) >= CAPACITY or bool(self._waiting)

    async def room(self) -> None:
        future = asyncio.get_running_loop().create_future()
        self._waiting = self._waiting or deque()
        self._waiting.append(future)
        await future

    def admit(self, *, everyone: bool = False) -> None:
        """Lets in as many waiting callers as there is room for."""
        room = CAPACITY - len(self.messages)
        while self._waiting and (everyone or room > 0):
            future = self._waiting.popleft()
            if not future.done():
                future.set_result(None)
                room -= 1
