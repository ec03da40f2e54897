"""The node's only writer. It commits all that has queued up in one transaction, and never waits for more.

Two sorts of request would hold up all the others in that transaction, so they are held aside: a large one,
which may take long to cross the network, and one that has met a row that someone else keeps locked. The
later requests for the same run wait behind them, since a run's requests must commit in order.
"""

import asyncio
import logging
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import msgspec

from perdure.actors.futures import copy_of, resolve
from perdure.actors.tasks import Tasks
from perdure.core.errors import Unavailable
from perdure.core.ledger import requests as q
from perdure.core.ledger.queries import Query
from perdure.core.ledger.requests import Create, Notices, Request
from perdure.storage.sql import check_may_write
from perdure.storage.store import Locked, Store

T = TypeVar("T")

logger = logging.getLogger("perdure")

MAX_BATCH = 1000
MAX_BATCH_BYTES = 4 * 1024 * 1024
LARGE_BYTES = 256 * 1024
_LONGEST_PAUSE = 0.5
_CHORES = (q.RenewLease, q.Evict, q.ClaimRuns, q.Purge, q.WakeHeld, q.ClaimTasks)
"""Their senders try again by themselves, and have other things to do meanwhile."""

Queued: TypeAlias = tuple[Request[Any], Callable[[Any], None]]


class _Lane(msgspec.Struct):
    """Requests that commit in order, a batch at a time."""

    queue: list[Queued] = []
    batch: list[Queued] = []
    writer: "asyncio.Task[None] | None" = None


class StorageActor:
    def __init__(
        self,
        store: Store,
        tasks: Tasks,
        notify: Callable[[Notices], None],
        reply_lost: Callable[[], None],
    ) -> None:
        """`reply_lost` is called after each commit whose outcome is unknown."""
        self.store = store
        self.on_new_runs: Callable[[list[Create]], None] | None = None
        """Is given the starts that made a run in a commit of this node. It must not raise."""
        self._tasks, self._notify, self._reply_lost = tasks, notify, reply_lost
        self._main, self._large = _Lane(), _Lane()
        self._held: dict[Hashable, list[Queued]] = {}
        """For each run with a request that is held aside, the requests that wait to be queued again."""
        self._locked_since: dict[int, float] = {}
        """By the `id()` of each request that has met a lock."""
        self.reachable = True
        """The store answered the last read or commit."""
        self._closed = False
        self._down = False

    @property
    def idle(self) -> bool:
        return self._main.writer is None and not self._held

    def submit(
        self, request: Request[T], reply: Callable[[T | Exception], None], *, first: bool = False
    ) -> None:
        """`reply` gets the outcome, a refusal, or `Unavailable`. Replies come in the order of the commits."""
        if self._closed:
            reply(_stopped())
            return
        queue = self._main.queue
        queue.insert(0 if first else len(queue), (request, reply))
        if self._main.writer is None:
            self._start(self._main)

    async def write(self, request: Request[T]) -> T:
        check_may_write(self.store)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.submit(request, lambda outcome: resolve(future, outcome))
        return await future

    async def read(self, query: Query[T]) -> T:
        try:
            answer = await self.store.read(query)
        except Unavailable:
            self.reachable = False
            raise
        self.reachable = True
        return answer

    def close(self) -> None:
        self._closed = True
        self._abandon(self._main)
        self._abandon(self._large)

    def _start(self, lane: _Lane) -> None:
        if lane.writer is None and lane.queue:
            lane.writer = self._tasks.spawn(self._write(lane))
            lane.writer.add_done_callback(lambda task: self._writer_ended(lane, task))

    async def _write(self, lane: _Lane) -> None:
        while lane.queue:
            self._take_batch(lane)
            if lane.batch:
                outcomes, notices = await self._commit([request for request, _ in lane.batch])
                self._reply(lane, outcomes)
                for each in notices:
                    self._notify(each)
        lane.writer = None

    def _take_batch(self, lane: _Lane) -> None:
        taken = room = 0
        for queued in lane.queue[:MAX_BATCH]:
            request, weight = queued[0], q.weight_of(queued[0])
            if lane is self._main and self._held and _key(request) in self._held:
                self._held[_key(request)].append(queued)
            elif lane is self._main and weight > LARGE_BYTES:
                if any(_key(earlier) == _key(request) for earlier, _ in lane.batch):
                    break
                self._held[_key(request)] = []
                self._large.queue.append(queued)
                self._start(self._large)
            elif lane.batch and room + weight > MAX_BATCH_BYTES:
                break
            else:
                lane.batch.append(queued)
                room += weight
            taken += 1
        del lane.queue[:taken]

    def _reply(self, lane: _Lane, outcomes: list[Any]) -> None:
        locked: dict[Hashable, list[Queued]] = {}
        outcomes.reverse()
        lane.batch.reverse()
        while lane.batch:  # each turn's memory is freed as its reply is given
            queued, outcome = lane.batch.pop(), outcomes.pop()
            request, reply = queued
            if isinstance(outcome, Locked) and self._waits_for_lock(request, outcome.patience):
                locked.setdefault(_key(request), []).append(queued)
                continue
            if isinstance(outcome, Locked) and isinstance(request, q.Release):
                self._reply_lost()  # its actor has gone, and the store still names this node as the owner
            if self._locked_since:
                self._locked_since.pop(id(request), None)
            if lane is self._large:
                self._queue_again(_key(request))
            reply(outcome)
        for key, requests in locked.items():
            self._held[key] = requests + self._held.get(key, [])
            loop = asyncio.get_running_loop()
            waited = loop.time() - self._locked_since[id(requests[0][0])]
            loop.call_later(min(0.01 + waited, _LONGEST_PAUSE), self._queue_again, key)

    def _waits_for_lock(self, request: Request[Any], patience: float) -> bool:
        now = asyncio.get_running_loop().time()
        waited = now - self._locked_since.setdefault(id(request), now)
        return waited < patience and not isinstance(request, _CHORES)

    def _queue_again(self, key: Hashable) -> None:
        self._main.queue[:0] = self._held.pop(key, ())
        self._start(self._main)

    async def _commit(self, requests: list[Request[Any]]) -> tuple[list[Any], list[Notices]]:
        try:
            committed = await self.store.commit(requests)
        except Unavailable as error:
            if not self._down:
                logger.warning("%s. Runs will wait for the store, and go on", error)
            self._down, self.reachable = True, False
            self._reply_lost()
            return [copy_of(error) for _ in requests], []
        except Exception as error:
            if len(requests) == 1:
                return [error], []
            # One request is at fault, and must not fail its neighbours.
            left, right = (
                await self._commit(requests[: len(requests) // 2]),
                await self._commit(requests[len(requests) // 2 :]),
            )
            return left[0] + right[0], left[1] + right[1]
        self._down, self.reachable = False, True
        if committed.new_runs and self.on_new_runs is not None:
            self.on_new_runs(committed.new_runs)
        return committed.outcomes, [committed.notices]

    def _writer_ended(self, lane: _Lane, task: "asyncio.Task[None]") -> None:
        if task is lane.writer:  # cancelled from outside, as when the loop is shutting down
            lane.writer = None
            self._reply_lost()
            self._abandon(lane)

    def _abandon(self, lane: _Lane) -> None:
        held = [queued for requests in self._held.values() for queued in requests]
        unanswered, lane.batch, lane.queue, self._held = lane.batch + held + lane.queue, [], [], {}
        self._locked_since.clear()
        for _, reply in unanswered:
            reply(_stopped())


def _key(request: Request[Any]) -> Hashable:
    return q.run_of(request) or id(request)


def _stopped() -> Unavailable:
    return Unavailable("the runtime stopped before the store answered")
