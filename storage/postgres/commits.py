"""Commits a batch around rows that another transaction keeps locked.

Nearly always the batch commits whole. When it is blocked, the requests that are known to need the rows get
`Locked`. If none is known to, the batch is halved, and each half commits by itself, until the request that
needs them stands alone.
"""

import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs

from perdure.core.errors import Unavailable
from perdure.core.ledger import requests as q
from perdure.core.ledger import tables as t
from perdure.core.ledger.write_set import RowName
from perdure.storage.postgres.transaction import Blocked
from perdure.storage.store import Locked

LOCK_WAIT_MS = 500
"""How long a batch queues for a row. It also parts two inserts that wait for each other."""
_PART_WAIT_MS = 20
"""The same for a part, once the batch has waited."""
_RETRY_WAIT_MS = 2
"""The same for a request that was stopped before, by a lock that could not be named."""
_SEARCH_SECONDS = 1.0
"""After this long the parts that are still blocked get `Locked` whole, so that the others can commit."""
_REMEMBER_SECONDS = 10.0
"""For a stopped request that is not sent again."""

CommitPart: TypeAlias = Callable[[Sequence[q.Request[Any]], int], Awaitable[q.Committed]]
"""Takes requests, and how many milliseconds to wait for a lock."""


@attrs.define
class _Stopped:
    request: q.Request[Any]
    """Kept, so that no other request can have its `id()`."""
    rows: frozenset[RowName]
    tried_at: float = attrs.Factory(time.monotonic)
    seen_at: float = attrs.Factory(time.monotonic)


@attrs.define
class _Batch:
    requests: Sequence[q.Request[Any]]
    committed: q.Committed
    search_ends: float = math.inf
    left_out: dict[str, int] = attrs.Factory(dict)
    """For each run, the index of its first request that got `Locked`."""


class Committer:
    def __init__(self, commit_part: CommitPart, shown: str, patience: float) -> None:
        self._commit_part, self._shown, self._patience = commit_part, shown, patience
        self._stopped: dict[int, _Stopped] = {}

    async def commit(self, requests: Sequence[q.Request[Any]]) -> q.Committed:
        batch = _Batch(requests, q.Committed([None] * len(requests), q.Notices()))
        whole, first = list(range(len(requests))), 0
        # Of the requests that met an unnamed lock, each commit tries one: the one that has waited longest.
        unexplained = self._unexplained(requests) if self._stopped else []
        for index in unexplained[1:]:
            self._leave_out(batch, index)
        for index in unexplained[:1]:
            await self._commit_around_locks(batch, whole[:index], LOCK_WAIT_MS)
            await self._commit_around_locks(batch, [index], _RETRY_WAIT_MS)
            first = index + 1
        await self._commit_around_locks(batch, whole[first:], LOCK_WAIT_MS)
        return batch.committed

    def _unexplained(self, requests: Sequence[q.Request[Any]]) -> list[int]:
        now, tried_at = time.monotonic(), {}
        for index, request in enumerate(requests):
            if (stopped := self._stopped.get(id(request))) is not None:
                stopped.seen_at = now
                if not stopped.rows:
                    tried_at[index] = stopped.tried_at
        self._stopped = {
            key: each for key, each in self._stopped.items() if each.seen_at > now - _REMEMBER_SECONDS
        }
        return sorted(tried_at, key=tried_at.__getitem__)

    async def _commit_around_locks(self, batch: _Batch, part: list[int], wait_ms: int) -> None:
        if batch.left_out or self._stopped:
            part = [index for index in part if self._may_try(batch, index)]
        if not part:
            return
        requests, outcomes = [batch.requests[index] for index in part], batch.committed.outcomes
        try:
            committed = await self._commit_part(requests, wait_ms)
        except Blocked as blocked:
            batch.search_ends = min(batch.search_ends, time.monotonic() + _SEARCH_SECONDS)
            needing = [
                index for index in part if not blocked.rows.isdisjoint(self._needs(batch.requests[index]))
            ]
            if len(part) == 1:
                self._stopped[id(requests[0])] = _Stopped(requests[0], blocked.rows)
            if len(part) == 1 or (batch.left_out and time.monotonic() > batch.search_ends):
                needing = needing or part
            for index in needing:
                self._leave_out(batch, index)
            if needing:
                return await self._commit_around_locks(
                    batch, [index for index in part if not outcomes[index]], wait_ms
                )
            wait_ms = wait_ms if blocked.rows else min(wait_ms, _PART_WAIT_MS)
        except Exception as error:
            if isinstance(error, Unavailable) or len(part) == len(outcomes):
                raise
            if len(part) == 1:  # it cannot be raised, since the caller would send the other parts again
                outcomes[part[0]] = error
                return
        else:
            for index, outcome in zip(part, committed.outcomes, strict=True):
                outcomes[index] = outcome
            batch.committed.notices.add(committed.notices)
            batch.committed.new_runs += committed.new_runs
            return self._forget(requests) if self._stopped else None
        for half in (part[: len(part) // 2], part[len(part) // 2 :]):
            await self._commit_around_locks(batch, half, wait_ms)

    def _forget(self, requests: list[q.Request[Any]]) -> None:
        for request in requests:
            stopped = self._stopped.pop(id(request), None)
            if stopped is not None and not stopped.rows:  # the same lock has probably stopped the others
                self._stopped = {key: other for key, other in self._stopped.items() if other.rows}

    def _needs(self, request: q.Request[Any]) -> Iterator[RowName]:
        """Rows that the request names, or was stopped by. That it needs others is found by trying it."""
        if (run := q.run_of(request)) is not None:
            yield t.RUNS, run
        if isinstance(request, q.Append) and request.extras is not None:
            yield from ((t.GATES, gate.name) for ask in request.extras.permit_requests for gate in ask.gates)
        if (stopped := self._stopped.get(id(request))) is not None:
            yield from stopped.rows

    def _may_try(self, batch: _Batch, index: int) -> bool:
        if batch.left_out.get(q.run_of(batch.requests[index]) or "", math.inf) < index:
            self._leave_out(batch, index)
        return batch.committed.outcomes[index] is None

    def _leave_out(self, batch: _Batch, index: int) -> None:
        run = q.run_of(batch.requests[index])
        if run is not None:
            batch.left_out[run] = min(index, batch.left_out.get(run, index))
        what = "rows locked" if run is None else f"rows locked that run {run!r} needs"
        batch.committed.outcomes[index] = Locked(
            f"the store {self._shown} wrote nothing: another connection keeps its {what}; "
            "end that transaction, and try again",
            self._patience,
        )
