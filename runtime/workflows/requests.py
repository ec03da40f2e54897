"""The requests that a body has been sent, and the blocks that answer them.

A request is *taken* when its handler begins. Both that and its answer are in the log, so a replay handles
it again at the same point, and tells nobody.
"""

import asyncio
import contextvars
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from msgspec import Raw

from perdure.core.errors import Invalid
from perdure.core.failures import capture
from perdure.core.log import events as ev
from perdure.core.messages import Answer, cancelled_request, refused_request
from perdure.core.run.behaviour import Reply
from perdure.core.values import shape_of
from perdure.definitions.asks import Ask
from perdure.workflows.calls import Calls
from perdure.workflows.consumers import Consumer
from perdure.workflows.lifecycle import Continuing, Lifecycle
from perdure.workflows.loop import WorkflowLoop


class Block:
    """One `async with handle(...)`."""

    def __init__(self, ask: Ask[Any, Any], handler: Callable[[Any], Awaitable[Any]]) -> None:
        self.ask, self.handler, self.context = ask, handler, contextvars.copy_context()
        self.closing = False
        self.task: asyncio.Task[Raw] | None = None
        self.message = ""
        """The request that `task` handles."""

    async def call(self, payload: Raw) -> Raw:
        ask = self.ask
        reply = await self.handler(shape_of(ask.type).decode(payload, f"the payload of request {ask.name!r}"))
        return shape_of(ask.reply).encode(reply, f"the reply to request {ask.name!r}")


class Requests:
    def __init__(
        self, run: str, loop: WorkflowLoop, life: Lifecycle, calls: Calls, retries: Iterable[ev.RunRetried]
    ) -> None:
        self._run, self._loop, self._life, self._calls = run, loop, life, calls
        self._passed_over = {message for event in retries for message in event.passed_over}
        self._queues: defaultdict[str, deque[ev.RequestReceived]] = defaultdict(deque)
        self.blocks: dict[str, Block] = {}

    def put(self, request: ev.RequestReceived) -> None:
        if request.message not in self._passed_over:
            self._queues[request.name].append(request)
            self._take_next(request.name)

    def refused(self, event: ev.RequestRefused) -> None:
        if (queue := self._queues[event.name]) and queue[0].message == event.message:
            queue.popleft()

    def open(self, block: Block) -> None:
        if block.ask.name in self.blocks:
            raise Invalid(f"request {block.ask.name!r} has a handler already; leave its block first")
        self.blocks[block.ask.name], block.closing = block, False
        self._take_next(block.ask.name)

    async def close(self, block: Block, *, cancel: bool) -> None:
        """Waits for the running handler. Whatever cancels that wait cancels the handler too."""
        block.closing, task = True, block.task
        interruption: asyncio.CancelledError | None = None
        while task is not None and not task.done():
            if cancel:
                task.cancel()
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancel, interruption = True, error
        if task is not None:
            self._answer(block, task)
        del self.blocks[block.ask.name]
        if interruption is not None:
            raise interruption

    def _take_next(self, name: str) -> None:
        block, queue = self.blocks.get(name), self._queues[name]
        is_over = self._life.unwinding or self._loop.unloading
        if queue and block is not None and block.task is None and not (block.closing or is_over):
            request = queue.popleft()
            self._calls.add(Consumer(ev.RequestTaken(request.message)))
            block.message = request.message
            block.task = self._loop.create_task(block.call(request.payload), context=block.context.copy())
            block.task.add_done_callback(lambda task: self._answer(block, task))

    def _answer(self, block: Block, task: "asyncio.Task[Raw]") -> None:
        if block.task is not task:
            return
        if task.cancelled() or isinstance(error := task.exception(), Continuing | SystemExit):
            answer = cancelled_request(self._run)
        else:
            answer = Answer(result=task.result()) if error is None else Answer(failure=capture(error))
        self._calls.add(Consumer(ev.RequestAnswered(block.message, answer)))
        block.task = None
        self._take_next(block.ask.name)

    def waiting(self) -> list[ev.RequestReceived]:
        return [request for queue in self._queues.values() for request in queue]

    def unhandled(self) -> list[ev.RequestReceived]:
        """Those that no block is open for. A closing one still counts, since another may follow it."""
        return [
            request for name, queue in self._queues.items() if name not in self.blocks for request in queue
        ]

    def last_replies(self, *, continues: bool) -> list[Reply]:
        """For an ending. Handlers are still running only if the run has failed with no clean-up."""
        running = [block.message for block in self.blocks.values() if block.task is not None]
        return [Reply(message, cancelled_request(self._run)) for message in running] + [
            Reply(each.message, refused_request(self._run, each.name))
            for each in self.waiting()
            if not continues
        ]

    def waiting_on(self) -> list[str]:
        return [
            f"the handler of request {name}" if block.closing else f"request {name}"
            for name, block in self.blocks.items()
        ][:10]
