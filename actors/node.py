"""One runtime's actors and services, wired together: how they start, how a start or a message finds its
run, and how they stop."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping

import msgspec
from msgspec import Raw

from perdure.actors import exits
from perdure.actors.directory import Directory
from perdure.actors.futures import resolve
from perdure.actors.host import Host
from perdure.actors.loader import Loader
from perdure.actors.mailbox import LocalMessage
from perdure.actors.phases import GONE, LOADING
from perdure.actors.run_actor import ActorContext, RunActor
from perdure.actors.services.claims import Claims
from perdure.actors.services.lease import Lease
from perdure.actors.services.observers import Observers
from perdure.actors.services.outbox import Outbox
from perdure.actors.services.pauses import PauseKeeper
from perdure.actors.services.quarantine import Quarantine
from perdure.actors.services.remote_steps import RemoteSteps
from perdure.actors.services.retention import Retention
from perdure.actors.services.sweeper import Sweeper
from perdure.actors.services.waiters import Waiters
from perdure.actors.steps.attempt import Attempt, LocalExecutor
from perdure.actors.steps.running import Slots
from perdure.actors.storage_actor import StorageActor
from perdure.actors.tasks import Tasks
from perdure.actors.turn_queue import TurnQueue
from perdure.core.codec import Codec
from perdure.core.errors import Unavailable, WrongState
from perdure.core.ledger import requests as q
from perdure.core.ledger.deaths import Deaths
from perdure.core.ledger.queries import Listing, Stored
from perdure.core.ledger.records import (
    FORMAT,
    LogRow,
    NodeLoad,
    NodeRow,
    Pauses,
    definition_name,
    receipt_key,
)
from perdure.core.ledger.starts import names_of, new_row
from perdure.core.messages import KINDS, Answer, Kind, MessageContent, check_message_kind
from perdure.core.run.behaviour import Definition, Invocation
from perdure.core.run.decision import RemoteCall
from perdure.storage.sql import check_may_write
from perdure.storage.store import Store

logger = logging.getLogger("perdure")

_FAREWELL = 1.0
"""How long a node that is stopping waits to hand its runs back, and then for its tasks."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    lease: float
    max_resident: int
    max_steps: int
    shutdown_grace: float
    cancel_grace: float
    retention: float | None


class Unanswered(Exception):
    """The run has ended, and no turn has answered this request."""

    def __init__(self, message: str) -> None:
        self.message = message


class Node:
    """Until `work` is called it is a client: it has no lease, and owns nothing."""

    def __init__(
        self,
        store: Store,
        host: Host,
        codec: Codec,
        definitions: Mapping[tuple[str, int], Definition],
        settings: Settings,
        perform: Callable[[Attempt], Awaitable[Raw]],
        observe: Callable[[str], Awaitable[None]] | None,
        remote_steps: Mapping[str, Callable[[RemoteCall], Invocation]],
    ) -> None:
        self.id, self.loop = host.node_id(), asyncio.get_running_loop()
        self.host, self.codec, self.definitions = host, codec, definitions
        self.stopped = False
        self._shutdown_grace = settings.shutdown_grace
        self._expected: set[tuple[str, int]] = set()
        self._sweeping: asyncio.Task[None] | None = None
        self._progress: asyncio.Future[None] | None = None
        """While the node is stopping, it is set whenever a run has come to rest."""

        tasks = self.tasks = Tasks()
        storage = self.storage = StorageActor(store, tasks, self._notice, self._reply_lost)
        turns, slots = TurnQueue(host, self._made_progress), Slots(settings.max_steps)
        row = NodeRow(self.id, 0.0, settings.lease, [definition_name(*key) for key in definitions])
        row.remote_steps, row.format = list(remote_steps), FORMAT
        self.lease = Lease(row, storage, host, self._step_names, self._lease_lost, self.load)
        self.executor = LocalExecutor(host, codec, tasks, self.loop, perform, settings.cancel_grace)
        quarantine = Quarantine(
            tasks,
            lambda names: store.read(Deaths(names)),
            self.lease.announce,
            self._runs_nothing,
            turns.release_held,
        )
        self.context = ActorContext(
            node_id=self.id,
            host=host,
            codec=codec,
            definitions=definitions,
            storage=storage,
            loader=Loader(store, tasks, turns.caught_up),
            turns=turns,
            executor=self.executor,
            slots=slots,
            quarantine=quarantine,
            expect=self.expect,
            observed=observe is not None,
        )
        self.waiters = Waiters(storage, host, codec, tasks, lambda run: run in self.directory.actors)
        self.observers = Observers(self.id, storage, tasks, observe, self._observers_told, settings.max_steps)
        self.directory: Directory = Directory(
            self.context, self.waiters, self.observers, settings.max_resident, self._capacity_freed
        )
        self.remote = RemoteSteps(
            node=self.id,
            steps=remote_steps,
            storage=storage,
            host=host,
            codec=codec,
            tasks=tasks,
            executor=self.executor,
            slots=slots,
            may_claim=lambda: self.claims.open and not quarantine.active,
            ended=self._capacity_freed,
        )
        self.claims = Claims(row, storage, self.directory, slots)
        retention, clock_lag = Retention(storage, host, settings.retention), self._clock_lag
        self._pauses = PauseKeeper(storage, self.lease, self._pauses_changed)
        self.sweeper = Sweeper(storage, host, self.lease, self.claims, retention, self._pauses, clock_lag)
        self.outbox = Outbox(storage, host, tasks)
        self.sweeper.entries_wait = self.outbox.poll

    @property
    def closing(self) -> bool:
        return self.context.closing

    @property
    def settled(self) -> bool:
        """Nothing here will move until time passes or a message comes."""
        busy = (self.claims.open and self.sweeper.sweeping) or self.waiters.reading or self.observers.telling
        return (
            not (busy or self.remote.busy)
            and self.storage.idle
            and self.context.loader.idle
            and self.directory.quiet
        )

    @property
    def healthy(self) -> bool:
        return not self.closing and self.storage.reachable and (self.lease.held or not self.lease.asked_for)

    def load(self) -> NodeLoad:
        slots = self.context.slots
        return NodeLoad(len(self.directory.actors), slots.size - slots.free, slots.size)

    async def open(self) -> None:
        await self.storage.store.open(self._notice)

    async def work(self) -> None:
        """Takes a lease and begins to claim runs."""
        self.host.start()
        await self.lease.take()
        await self._pauses.load()
        self.claims.open = self.sweeper.sweeping = True
        self._sweeping = self.tasks.spawn(self.sweeper.run())
        self.remote.start()

    def stop_claiming(self) -> None:
        if self._sweeping is not None:
            self._sweeping.cancel()

    async def stop(self) -> None:
        """Lets running steps finish within the grace, then hands all its runs back."""
        self.context.closing, self.claims.open, crashed = True, False, False
        self.stop_claiming()
        for run in self.context.quarantine.stop():
            if (suspect := self.directory.actors.get(run)) is not None:
                suspect.leave()
        try:
            crashed = self.lease.asked_for and await exits.is_ending_by_stray_exit()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._shutdown_grace):
                    while self.observers.telling or self.remote.running or not self.directory.quiet:
                        self._progress = self.loop.create_future()
                        await self._progress
        finally:
            await self._leave(crashed)

    def halt(self) -> None:
        """Drops all runs and callers at once, and writes nothing."""
        self.stopped = self.context.closing = True
        self.claims.open = False
        self.lease.stop()
        self.observers.close()
        self.waiters.close()
        self.context.loader.close()
        self.remote.stop()
        self.directory.drop_all()

    async def _leave(self, crashed: bool) -> None:
        self.halt()
        try:
            if self.lease.asked_for:
                with contextlib.suppress(TimeoutError, Unavailable):
                    async with asyncio.timeout(_FAREWELL):
                        await self.storage.write(q.Evict(self.id, "died" if crashed else "left"))
        finally:
            self.storage.close()
            await self.tasks.cancel(_FAREWELL / 4)
            await self.storage.store.close()
            self.host.close()
            while not self.directory.quiet:  # bodies are unloaded from the turn queue
                await asyncio.sleep(0)

    # Starts and messages

    def expect(self, workflow: str, version: int) -> None:
        """Warns, once, of a run that is left for a definition that no live node has."""
        if (workflow, version) not in self.definitions and (workflow, version) not in self._expected:
            self._expected.add((workflow, version))
            self.tasks.spawn(self._look_for(workflow, version))

    async def _look_for(self, workflow: str, version: int) -> None:
        with contextlib.suppress(Unavailable):
            _, nodes = await self.storage.read(Listing([], 0))
            if not any(definition_name(workflow, version) in node.definitions for node in nodes):
                logger.warning(
                    "no live worker has version %d of %r, so its runs stay pending until a Runtime lists it",
                    version,
                    workflow,
                )

    def create(self, request: q.Create) -> "asyncio.Future[q.Created]":
        """Starts the run here if there is room, and otherwise leaves it for any node to claim."""
        check_may_write(self.storage.store)
        claims, actor = self.claims, None
        if (request.workflow, request.version) not in self.definitions:
            self.expect(request.workflow, request.version)
        elif claims.open and request.start_at is None and not claims.backlog and claims.room() > 0:
            request.owner = self.id
            if request.fingerprint or names_of(request) or request.signal or request.machine:
                claims.reserved += 1
            else:
                # No other run can stand for it, so its first turn need not wait, and may share this commit.
                row = new_row(request, q.UNBORN, self.host.now())
                row.owner, row.epoch, row.head = self.id, row.epoch + 1, 1
                actor = self.directory.adopt(row, Stored(row, [LogRow(row.seq, 1, request.events)]))
        future: asyncio.Future[q.Created] = self.loop.create_future()
        self.storage.submit(request, functools.partial(self._created, request, actor, future))
        return future

    def _created(
        self,
        request: q.Create,
        actor: RunActor | None,
        future: "asyncio.Future[q.Created]",
        outcome: q.Created | Exception,
    ) -> None:
        row = outcome.row if isinstance(outcome, q.Created) and outcome.new else None
        mine = row if row is not None and row.owner == self.id and not self.stopped else None
        if actor is not None and mine is not None:
            actor.born(mine)
        elif actor is not None:
            actor.leave()
        elif request.owner is not None:
            self.claims.reserved -= 1
            if mine is not None:
                self.directory.adopt(mine)
        resolve(future, outcome)

    async def send(
        self, run: str, kind: Kind, content: MessageContent, id: str | None = None, token: str | None = None
    ) -> Answer:
        """Returns once the message is durable, or for a kind that has an answer, once that is."""
        check_may_write(self.storage.store)
        message, stored = id or self.host.new_id(), False
        # A caller's own id is checked against the store's receipts, so it goes through the inbox.
        if id is None and (actor := await self._actor_with_room(run, kind)) is not None:
            local = LocalMessage(kind, message, content, token, self.host.now(), self.loop.create_future())
            actor.mailbox.put(local)
            if (answer := await local.reply) is not None:
                return answer.check()
            stored = local.stored
        if not stored:
            receipt = None if id is None else receipt_key(token or run, id, hook=token is not None)
            post, pause = q.Post(run, kind, message, self.codec.pack(content), receipt, token), 0.001
            while await self.storage.write(post) is q.Posted.LATER:
                await asyncio.sleep(pause := min(pause * 2, 0.1))
        if not KINDS[kind].answered:
            return Answer()
        try:
            answer = await self.waiters.answer(run, receipt_key(run, message))
        except WrongState:
            if kind is Kind.ASK:
                raise Unanswered(message) from None
            raise
        return answer.check()

    async def _actor_with_room(self, run: str, kind: Kind) -> RunActor | None:
        """The run's actor, if it is here and can take a message directly."""
        actor = self.directory.actors.get(run)
        if actor is None or not self.storage.store.capabilities.fence:
            return None
        if actor.mailbox.full and not KINDS[kind].stops:
            await actor.mailbox.room()
        if (
            not actor.direct
            or actor.phase in (LOADING, GONE)
            or check_message_kind(run, actor.claim.machine, kind)
        ):
            return None
        return actor

    # What the parts tell each other

    def _notice(self, notices: q.Notices) -> None:
        if self.stopped:
            return
        for run in notices.needs_read:
            self.directory.inbox_changed(run)
        for run in notices.news:
            self.waiters.recheck(run)
        if notices.everything:
            self.waiters.recheck_all()
            # The store may also have failed over and lost commits, so what is loaded is compared with it.
            self.claims.needs_reconcile = True
            for actor in self.directory.actors.values():
                actor.inbox_changed()
        if notices.tasks or notices.everything:
            self.remote.look_now()
        if not self.claims.open:
            return
        if notices.everything or notices.notes or (notices.due and self.claims.room() > 0):
            self.sweeper.sweep_now(census=notices.everything or notices.notes)
        elif notices.due:
            self.claims.backlog = True

    def _capacity_freed(self) -> None:
        if self._progress is not None:
            self._made_progress()
        elif self.claims.backlog and self.claims.room() > 0:
            self.sweeper.sweep_now()

    def _made_progress(self) -> None:
        if self._progress is not None:
            resolve(self._progress, None)

    def _observers_told(self, run: str) -> None:
        if run not in self.directory.actors:
            self.context.quarantine.forget(run)
        self._capacity_freed()

    def _reply_lost(self) -> None:
        self.claims.needs_reconcile = True

    def _lease_lost(self) -> None:
        self.directory.drop_all()
        self.remote.abort_all()
        self.claims.needs_reconcile = True
        self.sweeper.sweep_now()

    def _pauses_changed(self, pauses: Pauses) -> None:
        self.context.pauses = pauses
        for actor in self.directory.actors.values():
            if actor.state is not None and actor.state.was_paused:
                actor.schedule_turn()

    def _clock_lag(self, seconds: float) -> None:
        self.directory.clock_lag = seconds

    def _step_names(self) -> list[str]:
        local = {task.name for actor in self.directory.actors.values() for task in actor.steps.tasks.values()}
        return sorted(local | {each.task.name for each in self.remote.running.values()})

    def _runs_nothing(self) -> bool:
        return not (self.observers.telling or self.remote.running) and not self.directory.runs_a_step()
