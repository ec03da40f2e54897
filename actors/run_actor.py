"""One run's actor: it loads the run, has `decide` play each turn, and carries out what has committed.

It starts no step and gives no answer before the commit. It has no task of its own: the turn queue calls its
turns, and the storage actor and the loader call back with their replies. `phases.py` has its life cycle.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec

from perdure.actors.failure_log import log_failure
from perdure.actors.host import Host, Timer
from perdure.actors.loader import Loader
from perdure.actors.mailbox import Mailbox
from perdure.actors.phases import (
    COMMITTING,
    GONE,
    IDLE,
    LOADING,
    NEXT,
    READING_INBOX,
    REPLAYING,
    SCHEDULED,
    Phase,
)
from perdure.actors.services.quarantine import Quarantine
from perdure.actors.steps.executor import Executor
from perdure.actors.steps.running import RunningSteps, Slots
from perdure.actors.storage_actor import StorageActor
from perdure.actors.turn_queue import TurnQueue
from perdure.core.blame import BODY
from perdure.core.codec import Codec
from perdure.core.data import Version
from perdure.core.errors import CorruptedLog, Unavailable
from perdure.core.failures import Failure, capture
from perdure.core.ledger import requests as q
from perdure.core.ledger.damage import UNREADABLE, Damaged
from perdure.core.ledger.queries import InboxPage, Stored
from perdure.core.ledger.records import NO_PAUSES, LogRow, Pauses, RunRow
from perdure.core.log import events as ev
from perdure.core.log import history
from perdure.core.run import decide
from perdure.core.run.appending import ending_of
from perdure.core.run.behaviour import Definition, Divergence
from perdure.core.run.decision import Decision, Inputs, StepReport
from perdure.core.run.replay import Replay, events_of
from perdure.core.run.state import RunRef, RunState
from perdure.core.run.turn import Turn
from perdure.core.status import Status

logger = logging.getLogger("perdure")

RECOVERY_BUDGET = 3
"""Fresh loads after a divergence, before the run fails."""
_KEPT_ERRORS = 8


class Supervisor(Protocol):
    """Whoever keeps the node's actors."""

    def woke(self, actor: "RunActor") -> None: ...
    def committed(self, actor: "RunActor") -> None: ...
    def rested(self, actor: "RunActor", *, idle: bool) -> None: ...
    def ended(self, actor: "RunActor", ending: ev.Event | None) -> None:
        """Its ending has committed; with `None`, before this node claimed it."""

    def left(self, actor: "RunActor") -> None: ...
    def pause_after_crash(self, run: str) -> float: ...


class ActorContext(msgspec.Struct, kw_only=True):
    """What all of a node's run actors share."""

    node_id: str
    host: Host
    codec: Codec
    definitions: Mapping[tuple[str, int], Definition]
    storage: StorageActor
    loader: Loader
    turns: TurnQueue
    executor: Executor
    slots: Slots
    quarantine: Quarantine
    expect: Callable[[str, int], None]
    """Is told the definition of each child that is started."""
    observed: bool
    closing: bool = False
    """No more steps may start."""
    pauses: Pauses = NO_PAUSES
    new_turn: type[Turn] = Turn


class RunActor:
    __slots__ = (
        "_context", "_divergences", "_errors", "_failures_in_a_row", "_inbox", "_lost_reply_to", "_published",
        "_replay", "_supervisor", "_timer", "_turn_committed", "_turn_wanted", "_unanswered", "_unread_mail",
        "claim", "definition", "direct", "id", "mailbox", "phase", "run", "state", "steps",
    )  # fmt: skip

    def __init__(self, context: ActorContext, supervisor: Supervisor, claim: RunRow) -> None:
        self._context, self._supervisor = context, supervisor
        self.claim = claim
        """The run's row, as this node was given it."""
        self.id, self.definition = claim.id, context.definitions[claim.workflow, claim.version]
        self.run = RunRef(claim.id, claim.workflow, claim.parent, claim.labels, claim.attributes)
        self.phase = LOADING
        self.state: RunState | None = None
        self.mailbox = Mailbox(self.schedule_turn)
        self.steps = RunningSteps(context.executor, context.slots, self.mailbox, context.quarantine)
        self.direct = True
        """Whether this node's callers may skip the inbox. Not once they have collided with mail in it."""
        self._replay: Replay | None = None
        self._inbox: Stored | None = None
        """Mail that has been read for the next turn."""
        self._turn_wanted = self._unread_mail = False
        self._unanswered: Decision | None = None
        """The turn whose append is with the storage actor."""
        self._lost_reply_to: Decision | None = None
        """The decision whose append may or may not have committed."""
        self._timer: tuple[float, Timer] | None = None
        self._failures_in_a_row = self._divergences = self._turn_committed = 0
        self._published: tuple[Version, ...] = ()
        self._errors: Sequence[tuple[Failure, Exception]] = ()
        """The last few exceptions that failed a step for good, until the run rests. One may fail the run."""

    @property
    def title(self) -> tuple[str, str]:
        return self.id, self.definition.name

    @property
    def held(self) -> bool:
        quarantine = self._context.quarantine
        return quarantine.active and self.phase is not GONE and not quarantine.may_turn(self.id)

    @property
    def wakes_at(self) -> float | None:
        return None if self._timer is None else self._timer[0]

    def schedule_turn(self) -> None:
        if self.phase is IDLE:
            self._enqueue(SCHEDULED, self._take_turn)
        else:
            self._turn_wanted = True

    def inbox_changed(self) -> None:
        self._unread_mail = True
        self.schedule_turn()

    def born(self, row: RunRow) -> None:
        """Its start has committed, which its first turn did not wait for."""
        self.claim.seq, self.claim.created_at = row.seq, row.created_at
        if self.state is not None:
            self.state.cursor.seq = row.seq

    def _enter(self, phase: Phase) -> None:
        if phase not in NEXT[self.phase]:
            raise RuntimeError(f"the actor of run {self.id!r} cannot go from {self.phase} to {phase}")
        self.phase = phase

    def _enqueue(self, phase: Phase, work: Callable[[], None]) -> None:
        if self.phase is IDLE:
            self._supervisor.woke(self)
        self._enter(phase)
        self._context.turns.put(self, work)

    def _set_timer(self, due: float | None) -> None:
        if self._timer is not None:
            if self._timer[0] == due:
                return
            self._timer[1].cancel()
        self._timer = None if due is None else (due, self._context.host.call_at(due, self._ring))

    def _ring(self) -> None:
        self._timer = None
        self.schedule_turn()

    # Loading

    def load(self) -> None:
        if self.phase is LOADING:
            self._context.loader.load(self.id, self.loaded)

    def loaded(self, stored: Stored | Exception | None) -> None:
        if self.phase is GONE:
            return
        if isinstance(stored, Exception):
            self._reload(patiently=True)
            return
        if stored is not None and self._lost_reply_to is not None:
            self._learn_outcome(self._lost_reply_to, stored.row)
        if stored is not None and self._went_back(stored.row):
            self.release()  # its running steps may belong to calls that the log will now never have
        elif stored is None or not self._owns(stored.row):
            self.leave()
        elif stored.damage is not None:
            self.crash(Damaged(stored.damage))
        else:
            self._lost_reply_to, self._unread_mail = None, False
            self._replay = Replay(self.definition, stored, self._context.codec, self.run)
            self._enqueue(REPLAYING, self._replay_a_slice)

    def _learn_outcome(self, decision: Decision, row: RunRow) -> None:
        assert decision.append is not None
        if row.epoch == self.claim.epoch and row.turn > decision.append.turn:
            self.mailbox.drop_sent_reports()
            if isinstance(decision.ending, ev.RunFailed) and row.status is Status.FAILED:
                log_failure(*self.title, decision.ending, [*self._errors, *decision.errors], None)

    def _went_back(self, row: RunRow) -> bool:
        """The run is this node's, but a failover has lost commits that this actor made."""
        mine = (row.owner, row.epoch) == (self._context.node_id, self.claim.epoch)
        return mine and (row.seq != self.claim.seq or row.turn < self._turn_committed)

    def _owns(self, row: RunRow) -> bool:
        return (row.seq, row.owner, row.epoch) == (self.claim.seq, self._context.node_id, self.claim.epoch)

    def _replay_a_slice(self) -> None:
        if (replay := self._replay) is None or self._ends_unreplayed(replay.stored):
            return
        try:
            done = replay.advance()
        except Divergence as divergence:
            self._diverged(divergence, replay.stored.row)
            return
        if replay.wanted is not None:
            self._enter(LOADING)
            self._context.loader.read_page(replay.wanted, functools.partial(self._page_read, replay))
        elif not done:
            self._enqueue(REPLAYING, self._replay_a_slice)
        else:
            state = self.state = replay.state
            assert state is not None
            state.document.taken = self._published
            state.behaviour.set_wakeup(self.mailbox.notify)
            self._replay, self._inbox, self._divergences = None, replay.stored, 0
            self._decide(state)

    def _page_read(self, replay: Replay, page: list[LogRow] | Exception | None) -> None:
        if replay is not self._replay:
            return
        if isinstance(page, Damaged):
            self.crash(page)
        elif page is None or isinstance(page, Exception):
            self._reload(patiently=True)
        else:
            replay.give(page)
            self._enqueue(REPLAYING, self._replay_a_slice)

    def _ends_unreplayed(self, stored: Stored) -> bool:
        """Deals with a run that has ended already, or whose body must not run because it kills processes."""
        row, suspicion = stored.row, self._context.quarantine.suspicions.get(self.id)
        if suspicion is not None and suspicion.verdict_in:
            logger.warning(
                "run %r is held apart for %.0f s, in case the nodes that it seems to have killed come back",
                self.id,
                suspicion.verdict_in,
            )
            self.release(suspicion.verdict_in)
            return True
        convicted = suspicion if suspicion is not None and suspicion.convicted == BODY else None
        if row.status.finished and convicted:
            logger.error("run %r will not be observed: %s", self.id, convicted.error("its observers"))
            self._give_up(q.Release(self.id, self._context.node_id, row.epoch, observed=True))
        elif row.status.finished:
            self._ended(None)
        elif row.ending:  # without the fence, a late writer has added the ending and left the status
            self._finish(row, history.first_ending(events_of(stored.log, self._context.codec)))
        elif convicted:
            self._fail(row, convicted.error(f"the body of {self.definition.name!r}"))
        return bool(row.ending or convicted)

    def _diverged(self, divergence: Divergence, row: RunRow) -> None:
        self._divergences += 1
        if self._divergences <= RECOVERY_BUDGET:
            self._reload()
            return
        remedy = (
            "Put the old code back and retry() the run; "
            "to change a workflow that has unfinished runs, give it a new version or use patched()"
        )
        self._fail(row, CorruptedLog(f"run {self.id!r} cannot be replayed: {divergence}. {remedy}"))

    def _fail(self, row: RunRow, error: Exception) -> None:
        self._finish(row, ev.RunFailed(capture(error), at=self._context.host.now()))

    def _finish(self, row: RunRow, ending: ev.Event) -> None:
        """Ends the run with no turn of its behaviour, and so with no clean-up."""

        def committed(outcome: q.Appended | q.Refused | Exception) -> None:
            if isinstance(outcome, q.Appended) and not outcome.behind:
                if isinstance(ending, ev.RunFailed):
                    log_failure(*self.title, ending, (), None)
                self._ended(ending)
            elif self.phase is not GONE:
                self._reload(patiently=True)

        self._enter(COMMITTING)
        context = self._context
        context.storage.submit(ending_of(row, ending, context.codec, observed=context.observed), committed)

    def _reload(self, *, patiently: bool = False) -> None:
        self._enter(LOADING)
        self._forget()
        if patiently:
            self._failures_in_a_row += 1
            delay = min(0.01 * 2 ** min(self._failures_in_a_row, 10), 1.0)
            self._timer = 0.0, self._context.host.call_idle(delay, self.load)
        else:
            self.load()

    def _forget(self) -> None:
        if (state := self.state if self._replay is None else self._replay.state) is not None:
            self._context.turns.put(None, state.behaviour.close)
        self.state = self._replay = self._inbox = None
        self.steps.give_back()
        self.mailbox.turn_callers_away()
        self._set_timer(None)

    # Turns

    def _take_turn(self) -> None:
        if self.state is None:
            return
        if self._unread_mail and self._inbox is None:
            self._enter(READING_INBOX)
            self._unread_mail = False
            self._context.loader.load(self.id, self._inbox_read, inbox_only=True)
        else:
            self._decide(self.state)

    def _inbox_read(self, stored: Stored | Exception | None) -> None:
        if self.state is None:
            return
        if isinstance(stored, Damaged):
            self.crash(stored)
        elif isinstance(stored, Exception):
            self._reload(patiently=True)
        elif (
            stored is None
            or stored.damage
            or not self._owns(stored.row)
            or stored.row.turn != self.state.cursor.turn
        ):
            self._reload()
        elif stored.more_mail and not stored.mail:
            self._context.loader.read_page(InboxPage(self.id), self._inbox_read)
        else:
            self._inbox, cursor = stored, self.state.cursor
            cursor.paused, cursor.resumed_at = stored.row.paused, stored.row.resumed_at
            if stored.row.needs_read:
                cursor.shown = None  # only an append clears that mark
            self._enqueue(SCHEDULED, self._take_turn)

    def _decide(self, state: RunState) -> None:
        self._enter(COMMITTING)
        context, mailbox, steps, offered = self._context, self.mailbox, self.steps, self.mailbox.inputs[:]
        free_slots, quarantine = 0 if context.closing else steps.free_slots, context.quarantine
        restriction = quarantine.restriction(self.id) if quarantine.active or quarantine.suspicions else None
        inputs = Inputs(
            offered,
            (),
            False,
            steps.tasks,
            mailbox.callers,
            free_slots,
            restriction,
            context.observed,
            context.pauses,
        )
        if (inbox := self._inbox) is not None:
            inputs.inbox, inputs.more_mail, self._inbox = inbox.mail, inbox.more_mail, None
            self._unread_mail = self._unread_mail or inbox.more_mail
        self._turn_wanted = False
        decision = decide.decide(state, inputs, context.host.now(), context.new_turn)
        self._turn_wanted = self._turn_wanted or decision.heavy
        mailbox.decided(decision, len(offered))
        if context.closing:  # runs that cannot use a slot would pass it round for ever
            decision.wants_slot = False
        steps.reserve(decision)
        if restriction is not None:
            quarantine.decided(self.id, decision, state.effects.open.steps, self.schedule_turn)
        if decision.append is None:
            self._carry_out(state, decision)
            return
        if type(decision.ending) is ev.RunCompleted:
            # A refused commit reloads the run, so the state can be freed now, which spares the collector.
            self.state = None
            state.behaviour.close()
        self._unanswered = decision
        context.storage.submit(decision.append, self._replied)

    def _replied(self, outcome: q.Appended | q.Refused | Exception) -> None:
        assert self._unanswered is not None
        decision, self._unanswered = self._unanswered, None
        if not isinstance(outcome, q.Appended) or outcome.behind:
            self._not_committed(decision, outcome)
        else:
            self.mailbox.committed(decision)
            self._committed(decision, outcome)
        if self.phase is GONE:
            self.mailbox.close()

    def _committed(self, decision: Decision, outcome: q.Appended) -> None:
        assert decision.append is not None
        state, extras = self.state, decision.append.extras
        self._failures_in_a_row, self._turn_committed = 0, decision.append.turn + 1
        if decision.errors:
            self._errors = [*self._errors, *decision.errors][-_KEPT_ERRORS:]
        for warning in decision.warnings:
            logger.warning("%s", warning)
        decision.warnings = ()
        for child in extras.starts if extras else ():
            self._context.expect(child.workflow, child.version)
        if isinstance(ending := decision.ending, ev.RunFailed):
            log_failure(*self.title, ending, self._errors, None if state is None else state.behaviour.error)
        if self.phase is GONE:
            return
        self._supervisor.committed(self)
        self._unread_mail = self._unread_mail or outcome.needs_read
        if ending is not None:
            self._ended(ending)
            return
        assert state is not None
        if extras and extras.restart is not None:
            self._continue_as(extras.restart)
        elif decide.runs_behaviour(decision):  # a body runs only from the turn queue
            self._turn_wanted = True
            self._context.turns.put(self, functools.partial(self._advance, state, decision, outcome))
        else:
            self._advance(state, decision, outcome)

    def _advance(self, state: RunState, decision: Decision, outcome: q.Appended) -> None:
        if self.phase is not GONE:
            decide.committed(state, decision, outcome, self._context.host.now())
            for warning in decision.warnings:
                logger.warning("%s", warning)
            self._carry_out(state, decision)

    def _carry_out(self, state: RunState, decision: Decision) -> None:
        effects, steps, quarantine = state.effects, self.steps, self._context.quarantine
        steps.carry_out(decision, whole_run=bool(decision.cancel) and state.behaviour.stopping)
        if self.id in quarantine.suspicions and state.cursor.suspected:
            quarantine.rested(self.id, {*steps.tasks, *effects.ready})
        elif self.id in quarantine.suspicions:
            quarantine.forget(self.id)
        if self._turn_wanted or self._unread_mail or (self.mailbox.inputs and not state.behaviour.full):
            self._enqueue(SCHEDULED, self._take_turn)
            return
        self._enter(IDLE)
        if effects.timers.due or self._timer is not None:
            self._set_timer(None if decision.timers_wait else effects.timers.earliest())
        if idle := not steps.tasks and not effects.ready:
            self._errors = ()
        self._supervisor.rested(self, idle=idle)

    def _not_committed(self, decision: Decision, outcome: q.Appended | q.Refused | Exception) -> None:
        if isinstance(outcome, q.Appended):  # without the fence, its reports have been written all the same
            decision.taken = [each for each in decision.taken if not isinstance(each, StepReport)]
        unknown = outcome if isinstance(outcome, Exception) else None
        self.mailbox.not_committed(decision, unknown)
        refusal = outcome if isinstance(outcome, q.Refused) else q.Refused("stale")
        if self.phase is GONE or refusal.reason == "lost":
            self.leave()
        elif refusal.reason == "finished":
            self.crash(RuntimeError("it wrote to what had finished"))
        elif unknown is not None and not isinstance(unknown, Unavailable):
            self.crash(unknown)
        else:
            if refusal.version is not None:
                self._published += (refusal.version,)
            self.direct = self.direct and refusal.reason != "mail"
            self._lost_reply_to = None if unknown is None else decision
            self._reload(patiently=unknown is not None)

    # Leaving

    def _continue_as(self, restart: q.Restart) -> None:
        self.steps.abort_all()
        if (definition := self._context.definitions.get((restart.workflow, restart.version))) is None:
            self.release()
        else:
            self.definition = definition
            self._reload()

    def _ended(self, ending: ev.Event | None) -> None:
        self._supervisor.ended(self, ending)
        self.leave()

    def crash(self, error: Exception) -> None:
        """Gives the run back to the store, to be loaded again after a pause, or a repair."""
        release = q.Release(self.id, self._context.node_id, self.claim.epoch)
        if isinstance(error, (Damaged, *UNREADABLE)):
            release.damage = (
                str(error) if isinstance(error, Damaged) else f"one of its rows is damaged ({error})"
            )
            logger.error(
                "run %r is set aside, because %s; cancel it, or restore the row and wake it",
                self.id,
                release.damage,
            )
        else:
            logger.error("run %r was set aside, and will be loaded again: %s", self.id, error, exc_info=error)
            release.delay = self._supervisor.pause_after_crash(self.id)
        self._give_up(release)

    def release(self, delay: float | None = None) -> None:
        """Unloads the run, and lets any node claim it: when it is due, or after `delay`."""
        self._give_up(q.Release(self.id, self._context.node_id, self.claim.epoch, delay))

    def _give_up(self, release: q.Release) -> None:
        if self.phase is not GONE:
            self.leave()
            self._context.storage.submit(release, lambda _: None)

    def leave(self) -> None:
        """Drops the run from this node, and writes nothing."""
        if self.phase is GONE:
            return
        self._enter(GONE)
        if self.steps.tasks:
            self.steps.abort_all()
        self._forget()
        self.mailbox.notify, self._errors = _no_turn, ()  # so that no cycle is left for the collector
        self._supervisor.left(self)
        if self._unanswered is None:  # else the commit's outcome decides what its callers are told
            self.mailbox.close()


def _no_turn() -> None:
    """A run that has left takes none."""
