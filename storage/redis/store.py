"""The store on Redis or Valkey: connections that write, others that read beside them, and a session."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from redis import exceptions as refusals

from perdure.core.errors import Invalid, NotFound, SchemaTooNew, Unavailable
from perdure.core.ledger.queries import Query
from perdure.core.ledger.requests import Committed, Notices, Request
from perdure.core.ledger.transaction import RowCache
from perdure.core.ledger.write_set import WriteSet
from perdure.storage.pool import Pool
from perdure.storage.redis import reads
from perdure.storage.redis.address import parse
from perdure.storage.redis.commits import CommitTables
from perdure.storage.redis.connection import Connection
from perdure.storage.redis.layout import FORMAT
from perdure.storage.redis.server import FAILURES, Server
from perdure.storage.redis.session import Session
from perdure.storage.redis.settings import Unfit
from perdure.storage.store import Capabilities

T = TypeVar("T")
logger = logging.getLogger("perdure")

_WRITERS = 2
"""The second is made when a commit of large values overlaps with an ordinary one."""
_READERS = 3
_CONFIRM_SECONDS = 5.0
"""How long a commit waits for the replicas, unless `command_timeout` leaves less."""
_PASSING = ("BUSY", "MISCONF", "NOREPLICAS", "MASTERDOWN")
"""Refusals that a server which is set up rightly can give for a while."""
_TLS_FILES = (
    "ssl_ca_certs names the server's authority, and ssl_certfile and ssl_keyfile the client's own PEM files"
)


class RedisStore:
    """With `create=False`, a prefix that has no store is `NotFound`."""

    knows_deaths = False

    def __init__(self, url: str, *, create: bool = True) -> None:
        self._address, self._create = parse(url), create
        self._server, self._cache = Server(self._address), RowCache()
        self._make_pools()
        self._session: Session | None = None

    def __repr__(self) -> str:
        return f"<RedisStore {self._address.shown}>"

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(durable=self._server.verdict.durable, notifications=True)

    def _make_pools(self) -> None:
        self._writers, self._readers = (Pool(self._server.connect, FAILURES, n) for n in (_WRITERS, _READERS))

    async def open(self, listener: Callable[[Notices], None]) -> None:
        try:
            self._server.tls = self._address.tls_context()
        except (OSError, ValueError) as error:
            raise self._unfit(f"a file for TLS cannot be read ({error}); {_TLS_FILES}") from error
        self._make_pools()
        self._session = Session(self._server, listener)
        try:
            await self._server.use(self._writers, self._prepare)
            await self._session.open()
        except BaseException as error:
            await self.close()
            if isinstance(error, ssl.SSLError) and "EOF" not in str(error):
                raise self._unfit(f"TLS failed ({error}); {_TLS_FILES}") from error
            if _is_bad_setup(error):
                raise self._unfit(str(error)) from error
            with self._translated():
                raise

    async def _prepare(self, connection: Connection) -> None:
        shown, format, verdict = self._address.shown, self._server.format, self._server.verdict
        if format is None and not self._create:
            raise NotFound(f"{shown} is not a perdure store: it has no key {connection.format_key}")
        if format is not None and format != b"%d" % FORMAT:
            if not format.isdigit() or int(format) < FORMAT:
                raise Unfit(f"the key {connection.format_key} is not perdure's; choose another ?prefix=")
            raise SchemaTooNew(
                f"{shown} has format {int(format)}, and this perdure knows {FORMAT}; upgrade perdure"
            )
        if format is None or verdict.replicas:  # this stores the format, and shows that the replicas confirm
            await self._commit_tables(connection).apply(WriteSet({}, []))
        if format is None:
            logger.info("created the store %s", shown)
        if verdict.warning is not None:
            logger.warning("the store %s %s", shown, verdict.warning)

    async def close(self) -> None:
        session, self._session = self._session, None
        self._writers.close()
        self._readers.close()
        if session is not None:
            await session.close()
        await asyncio.sleep(0)  # a transport closes its socket from a callback

    async def commit(self, requests: Sequence[Request[Any]]) -> Committed:
        session, tries = self._opened(), list[CommitTables]()

        async def work(connection: Connection) -> Committed:
            tries.append(self._commit_tables(connection))
            return await tries[-1].commit(requests, self._cache)

        with self._translated():
            committed = await self._server.use(self._writers, work, lambda: any(x.in_doubt for x in tries))
        session.publisher.publish(committed.notices)
        return committed

    def _commit_tables(self, connection: Connection) -> CommitTables:
        seconds = min(_CONFIRM_SECONDS, (self._address.command_timeout or 2 * _CONFIRM_SECONDS) / 2)
        return CommitTables(connection, self._server.verdict.replicas, seconds)

    async def read(self, query: Query[T]) -> T:
        self._opened()
        with self._translated():
            return await self._server.use(self._readers, lambda connection: reads.answer(connection, query))

    async def hold_liveness_lock(self, node: str) -> None:
        with self._translated():
            await self._opened().hold_liveness_lock(node)

    async def dead_nodes(self, nodes: Sequence[str]) -> list[str]:
        with self._translated():
            return await self._opened().dead_nodes(nodes)

    def _opened(self) -> Session:
        if self._session is None:
            raise Unavailable(f"the store {self._address.shown} is closed")
        return self._session

    def _unfit(self, reason: str) -> Invalid:
        return Invalid(f"{self._address.shown} cannot be used as a perdure store: {reason}")

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            reason = str(error).rstrip(".") or "it did not answer in time"
            if isinstance(error, refusals.OutOfMemoryError):
                reason = "its memory is full, so it wrote nothing. Raise `maxmemory`, or delete finished runs"
            message = f"the store {self._address.shown} failed: {reason}; try again once that is mended"
            raise Unavailable(message) from error


def _is_bad_setup(error: BaseException) -> bool:
    if isinstance(error, refusals.OutOfMemoryError | refusals.ReadOnlyError) or str(error).startswith(
        _PASSING
    ):
        return False
    kinds = Unfit, refusals.ResponseError, refusals.AuthenticationError, refusals.InvalidResponse
    return isinstance(error, kinds)
