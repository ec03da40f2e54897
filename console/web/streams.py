"""A run's stream as server-sent events, which a reader can resume by `Last-Event-ID`."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from perdure import Error, Invalid, Run
from perdure.console import documents
from perdure.console.web import wire
from perdure.core import checks

KEEP_ALIVE = 15.0
"""Proxies close a connection that stays silent, and only a write shows that a reader has gone."""


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, messages: AsyncGenerator[bytes, None]) -> None:
        super().__init__(messages, headers={"X-Accel-Buffering": "no"})
        self._messages = messages

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._messages.aclose()


async def respond(request: Request, run: Run[Any], name: str, start: int) -> Response:
    checks.text(name, "a stream's name")
    finished = (await run.info()).status.finished
    if seen := request.headers.get("last-event-id"):
        if not re.fullmatch("[0-9]{1,9}", seen):
            raise Invalid(f"Last-Event-ID must be the index of a chunk, not {seen!r}")
        start = int(seen) + 1
    # An `EventSource` connects again whenever a stream closes, unless it is answered 204.
    if finished and await anext(run.stream(name, start=start), None) is None:
        return Response(status_code=204)
    if request.method == "HEAD":
        return Response(media_type=EventStream.media_type)
    return EventStream(_messages(_chunks(run, name, start)))


async def _chunks(run: Run[Any], name: str, start: int) -> AsyncIterator[bytes]:
    try:
        async for chunk in run.stream(name, start=start):
            yield _message(f"id: {chunk.index}", documents.document(documents.Chunk, chunk))
        yield _message("event: end", {"status": (await run.info()).status})
    except Error as error:
        yield _message("event: error", wire.problem_of(error)[0])


async def _messages(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """The chunks, and a comment whenever they are slow to come."""
    while True:
        # In a task, since a timeout around the wait would end the stream itself.
        coming = asyncio.ensure_future(anext(chunks, None))
        try:
            while not (await asyncio.wait([coming], timeout=KEEP_ALIVE))[0]:
                yield b":\n\n"
        finally:
            coming.cancel()
        if (message := coming.result()) is None:
            return
        yield message


def _message(field: str, data: object) -> bytes:
    return b"%s\ndata: %s\n\n" % (field.encode(), msgspec.json.encode(data))
