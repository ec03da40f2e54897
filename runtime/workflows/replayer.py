"""A workflow as a behaviour: apply one event, drain the body's loop, collect what it asks for."""

import asyncio
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any

from msgspec import Raw

from perdure.actors.asyncio_internals import WAKE_SLEEPER, running_loop
from perdure.core import checks
from perdure.core.codec import digest
from perdure.core.errors import Invalid, WrongState
from perdure.core.failures import Failure
from perdure.core.ledger.requests import Gate
from perdure.core.log import events as ev
from perdure.core.log.effects import first_few
from perdure.core.log.events import Event, Setback
from perdure.core.log.history import run_clock
from perdure.core.messages import Kind, MessageContent
from perdure.core.run.behaviour import Command, Continue, Divergence, Emit, Invocation, Origin
from perdure.core.run.creation import child_created
from perdure.core.values import PLAIN
from perdure.definitions.startable import Spec
from perdure.definitions.steps import Settlement, StepInvocation, StepSpec
from perdure.workflows.calls import Calls
from perdure.workflows.consumers import STOPPED, ChildConsumer, Consumer, StepConsumer, WaitConsumer
from perdure.workflows.lifecycle import Lifecycle
from perdure.workflows.loop import Call, Handle, Spinning, WorkflowLoop
from perdure.workflows.payloads import Payloads
from perdure.workflows.requests import Requests
from perdure.workflows.spec import WorkflowSpec

logger = logging.getLogger("perdure")

_DEADLOCK = (
    "{} waits for a lock, a queue or a task, and none of its tasks can go on to end that wait. Nothing "
    "outside a run may wake its body: use a signal for that, or asyncio.sleep(math.inf) to wait for a cancel"
)


class Replayer:
    state = None
    busy = None
    full = False
    recall = 0

    def __init__(self, workflow: WorkflowSpec, origin: Origin) -> None:
        self.workflow, self.run = workflow, origin.run
        self.loop = WorkflowLoop(self)  # type: ignore[abstract]
        self.calls = Calls(origin.run, origin.retries)
        self.life = Lifecycle(workflow, origin.run, self.loop, self)
        self.rules = ev.SCHEDULING_RULES
        """The version of the scheduling rules that the run began under."""
        self.position = 0
        """Of the event being applied."""
        self.cause = Setback(0, 0)
        """What the body reacts to: that event, or if it ends a cancelled step, the one that cancelled it."""
        self.attributes: dict[str, str] = {}
        self._reached = 0
        """The highest position so far: after a retry, the events that were kept come again, out of order."""
        self._settled = origin.settled
        self._patches = dict(origin.patches)
        self._signals: dict[str, Payloads] = {}
        self.messages: dict[tuple[str, int], int] = {}
        """The position at which each message was first seen, by its id and its hook."""
        self._seed = ("", 0)
        self._rewinds = tuple(each for each in origin.retries if isinstance(each, ev.RunRewound))
        self._retries = origin.retries
        self._requests: Requests | None = None
        self._stalled = False
        """Whether the body waits, though nothing that could come into its log would wake it."""
        self._rng: random.Random | None = None

    # As a behaviour

    @property
    def awaits_cancels(self) -> bool:
        return self.rules >= 2

    @property
    def stopping(self) -> bool:
        return self.life.stopping

    @property
    def error(self) -> BaseException | None:
        return self.life.error

    def apply(self, event: Event, position: int) -> bool:
        self.position = position
        if position > self._reached:
            self._reached = position
        self.cause = Setback(position, self.calls.next - 1)
        self.loop.thread = get_ident()
        try:
            if self._offer(event):
                if event.at != self.loop.clock:
                    self._advance_clock(event)
                if self.loop.ready:
                    self._drain()
                return True
        finally:
            self.loop.thread = None
        if not self._is_copy(event):
            raise self.calls.mismatch(event, position, self.life.failure)
        logger.debug("run %r: skipped the copy of %s at position %d", self.run, ev.type_name(event), position)
        return False

    def _offer(self, event: Event) -> bool:
        if event.entity:
            taken = self.calls.offer(event, self)
            if taken and type(event) is ev.AttrSet:
                self.attributes = checks.patch_tags(self.attributes, event.changes)
            return taken
        self.calls.finish_matching(self)
        match event:
            case ev.HookReceived(name=str(name)):
                if self.first_sight(event):
                    self.signal(name).put(event)
            case ev.RequestReceived():
                if self.first_sight(event):
                    self.requests.put(event)
            case ev.RequestRefused():
                self.requests.refused(event)
            case ev.RunCreated() if not self._seed[0]:
                self._created(event)
            case ev.RunStarted():
                return self.life.begin()
            case ev.StopRequested():
                self.life.stop(event.how, event.reason)
            case ev.AttrSet():
                if event.step in self.calls.open:
                    self.attributes = checks.patch_tags(self.attributes, event.changes)
            case ev.RunRetried():
                self.calls.next = max(self.calls.next, event.first)
            case ev.Reopened():
                self.calls.reopened(event)
            case ev.PatchTaken():
                self.calls.pending.pop(("patch", event.name), None)
            case _:
                return False
        return True

    def _is_copy(self, event: Event) -> bool:
        return self.calls.is_copy(event) if event.entity else type(event) is ev.RunStarted

    def _advance_clock(self, event: Event) -> None:
        if event.at > self.loop.clock:
            self.loop.clock = event.at
        # What a retry has kept is old, not late.
        elif event.at < self.loop.clock and self.rules >= 2 and self.position == self._reached:
            self.loop.clock = run_clock(self.loop.clock, event.at)

    def _created(self, event: ev.RunCreated) -> None:
        if event.rules > ev.SCHEDULING_RULES:
            raise Divergence(
                f"it was begun under version {event.rules} of the scheduling rules, by a later perdure"
            )
        self.rules = event.rules
        self.loop.follow_rules(event.rules)
        self.calls.unrecorded.exact = event.rules >= 2
        self.life.args, self.attributes = event.args, event.attributes
        self._seed, self.calls.next = (event.secret, event.first), event.first

    def _drain(self) -> None:
        try:
            self._run_body()
            if self._stalled and self.rules >= 2:
                self._break_deadlock()
        except Spinning:
            error = Invalid(f"{self.workflow.title} loops without awaiting a step, a sleep or a message")
            self.life.abort(error, self.cause)
        self.calls.number()

    def _run_body(self) -> None:
        self.loop.drain()
        while self.life.check(self.cause):
            self.loop.drain()
        self._stalled = not (
            self.calls.awaited
            or self.life.over
            or (self._requests is not None and self._requests.blocks)
            or any(payloads.awaited for payloads in reversed(self._signals.values()))
        )

    def _break_deadlock(self) -> None:
        """The waits raise, so that the traceback shows them and the body's clean-up runs."""
        if (waits := self.loop.deadlock()) is None:
            return
        text = _DEADLOCK.format(self.workflow.title)
        for wait in waits:
            wait.set_exception(Invalid(text))
        self._run_body()
        if self._stalled and self.loop.deadlock() is not None:
            self.life.abort(Invalid(text), self.cause)

    def commands(self, *, last: bool) -> Sequence[Command]:
        # Held until the turn's end, so that mail is in the log before a disposal or the ending.
        if not last:
            return ()
        self.calls.finish_matching(self)
        if self.loop.intrusion is not None and not self.life.over:
            self.life.abort(self.loop.intrusion, Setback(self._reached + 1, self.calls.next - 1))
        try:
            commands = self.calls.hand_out()
        except WrongState as refusal:  # no clean-up runs, so that a forced retry finds the run as it was
            commands = []
            self.life.abort(refusal, Setback(self._reached + 1, self.calls.next - 1))
        if (ending := self.life.ending()) is not None:
            if self._requests is not None:
                commands += self._requests.last_replies(continues=isinstance(ending, Continue))
            commands.append(ending)
        return commands

    def unhandled(self) -> Sequence[ev.RequestReceived]:
        return () if self._requests is None else self._requests.unhandled()

    def gates(self) -> list[Gate]:
        return self.life.gates()

    def invocation(self, entity: int) -> Invocation:
        self.calls.finish_matching(self)
        consumer = self.calls.open[entity]
        assert isinstance(consumer, StepConsumer)
        return consumer.invocation

    def settlement(self, entity: int, name: str) -> Invocation | None:
        self.calls.finish_matching(self)
        consumer = self.calls.open[entity]
        return Settlement(consumer.invocation.step) if isinstance(consumer, StepConsumer) else None

    def waiting_on(self) -> list[str]:
        if self._stalled and not self.life.over and not self.loop.sleeps():
            return ["a cancel: it awaits an event or a future that nothing in the run will set"]
        lines = [] if self._requests is None else self._requests.waiting_on()
        if not self._signals:
            return lines
        signals = [f"signal {name}" for name, payloads in self._signals.items() if payloads.awaited]
        return lines + first_few(signals, "signals")

    def take(self, kind: Kind, message: str, content: MessageContent) -> None:
        raise TypeError(f"{kind} is for machines, and the store lets no workflow get it")

    def set_wakeup(self, schedule_turn: Callable[[], None]) -> None:
        self.loop.on_intrusion = schedule_turn

    def snapshot(self) -> None:
        return None

    def close(self) -> None:
        if self.loop.unload():
            # No cycle is left for the collector to find.
            self.life.forget_body()
            del self.life, self.calls, self._requests, self.loop.replayer

    # For the body

    @property
    def replaying(self) -> bool:
        """Whether the body has been here before."""
        return self._reached <= self._settled or self.loop.unloading

    def call_step(self, step: StepSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call[Any]:
        workflow = self.workflow
        data = step.signature.encode(args, kwargs)
        gates = step.gates(args, kwargs) if step.limits else ()
        invocation = StepInvocation(step, data, gates, workflow.retry, workflow.step_timeout)
        invocation.checks_result_type = self.rules >= 2
        return Call(self.run_step(invocation), step.name, self.loop.number())

    async def run_step(self, invocation: StepInvocation, *, handler: bool = False) -> Any:
        command = ev.StepCreated(invocation.step.name, invocation.args, bool(invocation.gates), handler)
        command.transactional = invocation.step.transactional
        consumer = StepConsumer(command, future := self.loop.future_of_call())
        consumer.invocation, consumer.ended, consumer.awaited_since = invocation, False, None
        self.calls.add(consumer)
        try:
            return await future
        except asyncio.CancelledError:
            self.calls.abandon(consumer)
            begun = consumer.command.entity and not consumer.ended
            if not (begun and self.awaits_cancels) or (result := await self._stopped(consumer)) is STOPPED:
                raise
            return result

    async def _stopped(self, consumer: StepConsumer) -> Any:
        """Waits for a cancelled step. If it has caught the cancellation, this returns or raises as it did."""
        consumer.awaited_since, cancelled_again, was_stopping = self.cause, False, self.stopping
        runs_cancel: asyncio.CancelledError | None = None
        self.calls.awaited.add(consumer)
        while not consumer.ended and not self.loop.unloading:
            consumer.future = self.loop.create_future()
            try:
                result = await consumer.future
            except asyncio.CancelledError as cancel:
                cancelled_again = True
                if runs_cancel is None and self.stopping and not was_stopping:
                    runs_cancel = cancel  # it has the reason, and no cancel scope takes it for its own
            except Exception:
                if not cancelled_again:
                    raise
            else:
                if not cancelled_again:
                    return result
        if runs_cancel is not None:
            raise runs_cancel
        return STOPPED

    def call_child(
        self, definition: Spec, args: Sequence[Any], kwargs: Mapping[str, Any], *, detached: bool
    ) -> Call[Any]:
        arguments = self.workflow.encode_start(definition, args, kwargs)
        command = child_created(definition, arguments, detached=detached)
        return Call(self._run_child(definition, command), definition.name, self.loop.number())

    async def _run_child(self, definition: Spec, command: ev.ChildCreated) -> Any:
        consumer = ChildConsumer(command, future := self.loop.future_of_call())
        consumer.definition = definition
        self.calls.add(consumer)
        try:
            result = await future
        except asyncio.CancelledError:
            self.calls.abandon(consumer)
            raise
        return PLAIN.decode(result, "an id") if command.detached else definition.result(result)

    def start_timer(self, when: float, handle: Handle, *, fixed: bool = False) -> None:
        if when - self.loop.clock <= checks.MAX_SECONDS:  # a longer one, such as sleep(math.inf), never fires
            due, sleep = max(when, self.loop.clock), handle.callback is WAKE_SLEEPER
            seconds = None if sleep or fixed else round(due - self.loop.clock, 6)
            consumer = WaitConsumer(ev.WaitCreated(due, sleep, fixed=fixed, seconds=seconds))
            consumer.handle, handle.on_cancel = handle, lambda: self.calls.abandon(consumer)
            self.calls.add(consumer)

    def signal(self, name: str) -> Payloads:
        if name not in self._signals:
            self._signals[name] = Payloads(f"signal {name!r}")
        return self._signals[name]

    @property
    def requests(self) -> Requests:
        if self._requests is None:
            self._requests = Requests(self.run, self.loop, self.life, self.calls, self._retries)
        return self._requests

    def unread(self) -> list[ev.HookReceived | ev.RequestReceived]:
        """The signals and requests that go on with `continue_as_new`."""
        signals = [event for payloads in self._signals.values() for event in payloads.unread]
        unread: list[ev.HookReceived | ev.RequestReceived] = [*signals, *self.requests.waiting()]
        return sorted(unread, key=lambda event: self.messages[event.message, 0])

    def first_sight(self, event: ev.HookReceived | ev.RequestReceived) -> bool:
        """Two writers can each turn one message into an event."""
        hook = event.entity if self.rules >= 2 else 0  # a sender may use one id for several tokens
        return self.messages.setdefault((event.message, hook), self.position) == self.position

    def reject(self, event: ev.HookReceived, error: Invalid) -> None:
        self.calls.add(Consumer(ev.PayloadRejected(event.message, checks.printable(str(error)))))
        if not self.replaying:
            logger.warning("run %r passed over a payload, which stays in its log: %s", self.run, error)

    def set_attributes(self, mapping: object) -> None:
        changes = checks.attribute_changes(self.attributes, mapping)
        self.attributes = checks.patch_tags(self.attributes, changes)
        self.calls.add(Consumer(ev.AttrSet(changes)))

    def emit(self, stream: str, value: Raw) -> None:
        if not self.replaying:
            self.calls.pending["chunk", len(self.calls.pending), self._reached] = Emit(
                stream, value, self._reached
            )

    def patched(self, name: str) -> bool:
        if name not in self._patches and not self.replaying:
            self._patches[name] = self._reached
            self.calls.pending["patch", name] = ev.PatchTaken(name, self._reached)
        return self._patches.get(name, self._reached + 1) <= self._reached

    def draw(self, purpose: str) -> str:
        """128 bits that are the same on every replay, and reveal nothing of other draws."""
        self.calls.records_boundaries = True
        self.calls.draws += 1
        passed = (each.secret for each in reversed(self._rewinds) if self._has_passed(each, drawing=True))
        return digest(next(passed, self._seed[0]), self._seed[1], purpose, self.calls.draws)

    def run_id(self) -> str:
        """Until a fork has made the calls that it keeps, it must repeat its original's id."""
        self.calls.records_boundaries = True
        id = self.run
        for rewound in reversed(self._rewinds):
            if self._has_passed(rewound, drawing=False):
                break
            id = rewound.forked_from or id
        return id

    def _has_passed(self, rewound: ev.RunRewound, *, drawing: bool) -> bool:
        """Whether the body has made the calls that a rewind keeps. Until the log has them, counts tell."""
        calls, boundary = self.calls, rewound.boundary
        if calls.highest_recorded >= rewound.last_kept:
            return True
        if boundary is None:  # this can be true too early, as a call may yet be given up within its instant
            return calls.last >= rewound.last_kept
        # Reads of the id are not counted, since new code is free to log it more or less often.
        return calls.draws > boundary.draws if drawing else calls.rank >= boundary.calls

    def rng(self) -> random.Random:
        if self._rng is None:
            self._rng = random.Random(int(digest(*self._seed, "rng"), 16))
        return self._rng

    # For the loop and the calls

    @property
    def calls_made(self) -> int:
        return self.calls.made

    def exit(self, exit: SystemExit) -> None:
        self.life.exit(exit)

    def cancel(self, consumer: Consumer) -> None:
        self.calls.cancel(consumer)

    def expire(self) -> None:
        self.life.expire()

    def raised(self, failure: Failure, step: str | None, attempt: int | None) -> Exception:
        return self.life.raised(failure, step, attempt)

    def discard(self, reason: str) -> bool:
        return self.life.stop("discard", reason)


def current_replayer() -> Replayer | None:
    """The replayer of the body that is calling, if a body is."""
    loop = running_loop()
    return loop.replayer if type(loop) is WorkflowLoop else None  # type: ignore[return-value]


def running_replayer(what: str, hint: str = "") -> Replayer:
    if (replayer := current_replayer()) is None:
        raise Invalid(f"{what} works only in a workflow's body{hint}")
    return replayer
