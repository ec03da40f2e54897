"""One process's connection to the simulated database. Each call can be held, delayed or failed."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from perdure.core.errors import Unavailable
from perdure.core.ledger import requests as q
from perdure.core.ledger.queries import Load, Log, LogPage, Query, Stored, SweepQuery
from perdure.core.ledger.transaction import RowCache
from perdure.sim.faults import Fault
from perdure.sim.link import Link
from perdure.sim.stage import Stage
from perdure.storage.store import Capabilities

T = TypeVar("T")
Requests = Sequence[q.Request[Any]]

_CHORES = (q.RenewLease, q.Purge)


class SimStore:
    knows_deaths = False

    def __init__(
        self, stage: Stage, link: Link, consumed_by: Callable[[Requests], dict[str, list[str]]]
    ) -> None:
        """`consumed_by` gives, by run, the messages that a commit uses up and does not log."""
        self._stage, self._link, self._consumed_by = stage, link, consumed_by
        self._director, self._database = stage.director, stage.database
        self.capabilities = Capabilities(durable=True, notifications=True, fence=self._database.fence)
        self._written, self._cache = 0, RowCache()

    async def open(self, listener: Callable[[q.Notices], None]) -> None:
        self._link.listener = listener

    async def close(self) -> None:
        self._link.listener = None
        self._stage.present.discard(self._link.id)

    async def hold_liveness_lock(self, node: str) -> None:
        self._check_link()
        self._stage.present.add(node)

    async def dead_nodes(self, nodes: Sequence[str]) -> list[str]:
        self._check_link()
        cutoff = self._director.now - self._stage.setup.reconnect_grace
        unreachable = {
            link.id for link in self._stage.links if link.cut_at is not None and link.cut_at <= cutoff
        }
        return [node for node in nodes if node not in self._stage.present or node in unreachable]

    async def commit(self, requests: Requests) -> q.Committed:
        link, database = self._link, self._database
        minted, consumed = database.mint(), self._consumed_by(requests)
        fault = None if all(isinstance(each, _CHORES) for each in requests) else link.roll("commit")
        await self._travel(fault if fault is not None and fault.at % 2 else None)
        await self._hold(requests, after=False)
        self._reach()
        committed, changes = database.commit_as(requests, self._cache, minted)
        self._written, cuts = database.version, link.cuts
        self._stage.monitor.committed(link.name, link.id, requests, committed.outcomes, changes)
        if any(isinstance(each, q.Refused) or getattr(each, "behind", False) for each in committed.outcomes):
            link.lift_veils()
        for request, outcome in zip(requests, committed.outcomes, strict=True) if consumed else ():
            if isinstance(request, q.Append) and isinstance(outcome, q.Appended):
                self._stage.monitor.logged.update((request.run, id) for id in consumed.get(request.run, ()))
        self._stage.committed()
        self._notify(committed.notices)
        lost = link.loses(requests, database) or (fault is not None and fault.kind == "lost_reply")
        await self._hold(requests, after=True)
        await self._travel(fault if fault is not None and not fault.at % 2 else None)
        if (lost and not link.shielded) or link.cuts != cuts:
            self._director.note(link.name, "LOST REPLY: it cannot tell whether that committed")
            self._director.mark_activity()
            raise Unavailable("the simulated store's reply was lost")
        return committed

    async def read(self, query: Query[T]) -> T:
        link, database = self._link, self._database
        if not isinstance(query, SweepQuery):  # polls are most of all reads, and one pause shows their races
            await asyncio.sleep(0)
        self._reach()
        behind = isinstance(query, Load | SweepQuery) and self._written < database.version
        if behind and link.roll("read", 1.0 if isinstance(query, Load) else 0.1):
            self._director.note(link.name, "STALE READ: it sees no commit since its own last")
            self._director.mark_activity()
            answer = database.read_as_of(self._written, query)
        else:
            answer = database.read(query)
        if isinstance(query, LogPage):
            self._stage.monitor.identities.read(link.name, query.row.seq)
        if isinstance(query, Load) and isinstance(answer, dict):
            for stored in answer.values():
                self._show(stored, whole=not (stored.row.ending or stored.more_log))
                if not query.inbox_only:
                    link.loads.append(stored.row.id)
                for veil in link.veils:
                    veil.cover(stored, database)
                if not (query.inbox_only or stored.row.ending or stored.row.machine or stored.more_log):
                    self._stage.monitor.read(link.name, stored)
        elif isinstance(query, Log) and isinstance(answer, Stored):
            self._show(answer, whole=query.limit is None)
            if query.limit is None:
                self._stage.monitor.read(link.name, answer)
        await asyncio.sleep(0)
        return answer

    def _show(self, stored: Stored, *, whole: bool) -> None:
        database, row = self._database, stored.row
        life = database.lives.get(row.id)
        reordered = database.mint_ordered and whole and stored.log and not row.machine
        if reordered and life is not None and life.row.generation == row.generation:
            database.show(stored, database.log(life, row.head))

    async def _travel(self, fault: Fault | None) -> None:
        if fault is not None and fault.kind == "delay":
            self._director.note(self._link.name, f"DELAY of a commit by {fault.seconds:g} s")
            await asyncio.sleep(fault.seconds)
        await asyncio.sleep(0)

    def _check_link(self) -> None:
        if self._link.cut_at is not None:
            raise Unavailable("the link to the simulated store is cut")

    def _reach(self) -> None:
        self._check_link()
        link, director = self._link, self._director
        cut_off = link.dice is not None and not link.shielded and director.now < self._stage.outage_until
        if cut_off or director.over:
            director.mark_activity()
            raise Unavailable("the simulated store is down")

    async def _hold(self, requests: Requests, *, after: bool) -> None:
        link = self._link
        for hold in self._stage.holds:
            if hold.catches(link.name, after, requests, self._database):
                self._director.note(link.name, f"HELD {'after' if after else 'before'} {hold.pattern}")
                self._director.mark_activity()
                link.held = True
                await hold.keep(link.name)
                link.held = False
                self._director.note(link.name, "RELEASED")
                self._director.mark_activity()

    def _notify(self, notices: q.Notices) -> None:
        if not (notices.needs_read or notices.news or notices.due or notices.notes or notices.tasks):
            return
        for other in self._stage.links:
            if other is self._link or other.dead or other.listener is None or other.deaf:
                continue
            if other.cut_at is not None:
                continue
            if other.roll("notice"):
                self._director.note(other.name, "LOST NOTICE")
            else:
                other.loop.call_soon(other.listener, notices)
