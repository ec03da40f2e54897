"""Connections that are made when they are needed, and thrown away at the first doubt.

asyncpg's own pool waits for the server when a call is cancelled and when it closes; this one does not.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, TypeAlias

import asyncpg

from perdure.storage.postgres.address import Address

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
"""All that the driver raises. A timeout is an `OSError`."""
_LEEWAY = 0.05


async def connect(address: Address) -> Connection:
    attempt = asyncio.create_task(
        asyncpg.connect(
            address.dsn,
            timeout=address.connect_timeout,
            command_timeout=address.command_timeout,
            statement_cache_size=0 if address.pooled else 256,
            max_cached_statement_lifetime=0,
        ),
        name="perdure: connect",
    )
    try:
        await asyncio.wait([attempt])
    except asyncio.CancelledError:
        # Cancelled just as its socket opens, the driver has asyncio log an error. This gets it past that.
        attempt.add_done_callback(_discard)
        try:
            await asyncio.wait([attempt], timeout=_LEEWAY)
        finally:
            attempt.cancel()
        await asyncio.wait([attempt])
        raise
    return attempt.result()


def _discard(attempt: "asyncio.Task[Connection]") -> None:
    if not attempt.cancelled() and attempt.exception() is None:
        attempt.result().terminate()


class Pool:
    def __init__(self, address: Address, size: int) -> None:
        self._address = address
        self._turns = asyncio.Semaphore(size)
        self._idle: list[Connection] = []
        self._lent: set[Connection] = set()
        self._closed = False

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[Connection]:
        """An exception ends the connection, and with it any transaction."""
        # Or in an outage each caller would sit through the timeouts of all those before it.
        async with asyncio.timeout(self._address.command_timeout):
            await self._turns.acquire()
        try:
            connection = await self._take()
            self._lent.add(connection)
            try:
                yield connection
            except BaseException as error:
                connection.terminate()
                if isinstance(error, FAILURES):
                    self._drop_idle()  # they lead to the same server
                raise
            finally:
                self._lent.discard(connection)
            self._idle.append(connection)
        finally:
            self._turns.release()

    def close(self) -> None:
        self._closed = True
        self._idle += self._lent
        self._drop_idle()

    async def _take(self) -> Connection:
        while self._idle:
            if not (connection := self._idle.pop()).is_closed():
                return connection
        if not self._closed:
            connection = await connect(self._address)
            if not self._closed:
                return connection
            connection.terminate()
        raise ConnectionAbortedError("it is closed")

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()
