"""Polls the store with one query, and hands what it finds to the services whose job that is.

Notices from commits only make a sweep sooner, so one that is lost loses nothing.
"""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from perdure.actors.futures import resolve
from perdure.actors.host import Host, Timer
from perdure.actors.polling import POLL_FASTEST, POLL_SLOWEST, SLOW_POLL
from perdure.actors.services.claims import Claims
from perdure.actors.services.evictions import evict_lost_nodes
from perdure.actors.services.lease import Lease
from perdure.actors.services.pauses import PauseKeeper
from perdure.actors.services.retention import Retention
from perdure.actors.storage_actor import StorageActor
from perdure.core.errors import Unavailable
from perdure.core.ledger.queries import SweepQuery

logger = logging.getLogger("perdure")


class Sweeper(msgspec.Struct):
    storage: StorageActor
    host: Host
    lease: Lease
    claims: Claims
    retention: Retention
    pauses: PauseKeeper
    clock_lag: Callable[[float], None]
    """Is told how far this node's clock is behind the store's."""
    notes_due: Callable[[], None] = lambda: None
    """Is called for as long as a schedule is due."""
    entries_wait: Callable[[], None] = lambda: None
    """Is called for as long as the outbox has any."""
    sweeping: bool = False
    _again: bool = False
    _census_wanted: bool = False
    """The next sweep is to look at nodes and schedules too, which it does only twice a second otherwise."""
    _census_at: float = 0.0
    _pause: "asyncio.Future[None] | None" = None
    _timers: dict[str, Timer] = {}

    def sweep_now(self, *, census: bool = False) -> None:
        self._again = self.sweeping = True
        self._census_wanted = self._census_wanted or census
        self._end_pause()

    async def run(self) -> None:
        poll = POLL_SLOWEST
        try:
            while True:
                asked, self._again, self.sweeping = self._again, False, True
                found = await self._try_to_sweep()
                if not self._again:
                    poll = POLL_FASTEST if found and not asked else min(poll * 1.5, POLL_SLOWEST)
                    delay = SLOW_POLL if self.storage.store.capabilities.notifications else poll
                    self._pause, self.sweeping = asyncio.get_running_loop().create_future(), False
                    self._set_timer("poll", self.host.call_idle(delay, self._end_pause))
                    await self._pause
        finally:
            for timer in self._timers.values():
                timer.cancel()

    async def _try_to_sweep(self) -> bool:
        try:
            return await self._sweep()
        except Unavailable as error:
            logger.debug("the sweep did not reach the store: %s", error)
        except Exception:
            logger.exception("a sweep failed, and will be tried again")
        self._again = False
        return False

    async def _sweep(self) -> bool:
        """Says whether it found work."""
        claims, node = self.claims, self.lease.row
        await claims.reconcile()
        census = self._census_wanted or abs(self.host.now() - self._census_at) >= SLOW_POLL * 0.99
        self._census_wanted = False
        sweep = await self.storage.read(SweepQuery(node.id, node.definitions, census, claims.room() <= 0))
        self.clock_lag(sweep.now - self.host.now())
        claims.pass_on_mail(sweep)
        if census:
            self._census_at = self.host.now()
            if sweep.entries_wait:
                self.entries_wait()
            if await self.pauses.follow(sweep.pauses):
                self._again = self._census_wanted = True
            await evict_lost_nodes(self.storage, self.lease, sweep.nodes, sweep.now)
            self._sweep_at("note", sweep.next_note, sweep.now)
            if sweep.next_note is not None and sweep.next_note <= sweep.now:
                self.notes_due()
        self._sweep_at("run", sweep.next_due, sweep.now)
        claimed = await claims.claim_due(sweep)
        if await self.retention.purge_if_due() or claimed:
            self._again = True
        return claims.backlog or bool(sweep.needs_read)

    def _sweep_at(self, name: str, due: float | None, now: float) -> None:
        """`due` and `now` are on the store's clock."""
        timer = None
        if due is not None and due > now:
            when = self.host.now() + (due - now) + 1e-4
            timer = self.host.call_at(when, lambda: self.sweep_now(census=name == "note"))
        self._set_timer(name, timer)

    def _set_timer(self, name: str, timer: Timer | None) -> None:
        if (old := self._timers.pop(name, None)) is not None:
            old.cancel()
        if timer is not None:
            self._timers[name] = timer

    def _end_pause(self) -> None:
        if self._pause is not None:
            resolve(self._pause, None)
