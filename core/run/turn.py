"""A `Decision` in the making: recording an event, and all that must commit with it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from perdure.core import checks
from perdure.core.codec import digest
from perdure.core.errors import Invalid
from perdure.core.failures import capture
from perdure.core.ledger import requests as q
from perdure.core.ledger.records import Boxed, receipt_key, token_name
from perdure.core.log import events as ev
from perdure.core.log.events import ENDINGS, RULES, Event
from perdure.core.messages import Kind, MessageContent, refused_request
from perdure.core.run.behaviour import Command, Continue, Emit, Reply
from perdure.core.run.creation import child_id, creation
from perdure.core.run.decision import Decision, Inputs, StepTask
from perdure.core.run.state import RunState
from perdure.core.values import NULL


class Turn:
    """An event is applied to the state as soon as it is recorded, so that a step's result and the next
    step's start share one commit. That is safe because the store refuses the whole append if anyone else
    has written, and the state is then thrown away.
    """

    __slots__ = (
        "callers", "cancels", "decision", "dropped", "effects", "inputs", "marks", "now", "ordered",
        "paused", "pausing", "reacted", "restarts", "room", "state", "weight", "written",
    )  # fmt: skip

    def __init__(self, state: RunState, inputs: Inputs, now: float) -> None:
        self.state, self.effects, self.inputs, self.now = state, state.effects, inputs, now
        self.decision = Decision(now)
        self.written: q.Extras | None = None
        self.marks: list[int] = []
        """See `Append.marks`."""
        self.ordered = False
        """See `Append.ordered`."""
        self.reacted: int | None = None
        """The position up to which the behaviour's commands have been obeyed, if it was asked for them."""
        self.weight = 0
        """Bytes of the values taken from the mailbox."""
        self.cancels: list[ev.StepCancelled] = []
        """Asked for by a behaviour that awaits them, and neither recorded nor put off yet."""
        self.dropped: set[int] = set()
        self.callers: set[str] = set()
        """Adds this turn's to `Inputs.callers`."""
        self.pausing = bool(inputs.pauses.paused) or state.cursor.paused or state.was_paused
        """Some pause may concern the run; see `pausing.py`."""
        self.paused = False
        """The run itself, or its workflow, is paused."""
        self.restarts = False
        """The run goes on as new."""
        self.room = sys.maxsize if state.machine else checks.MAX_EVENTS - 1 - state.cursor.head
        """How many more events the log can take before its ending. It is 0 once a workflow has ended."""

    # The simulator's unfenced turn replaces the next four.

    def apply(self, event: Event) -> None:
        self.state.apply(event)

    def started(self) -> bool:
        return self.effects.open.started

    def stopping(self) -> bool:
        return self.effects.open.stopping

    def child(self, entity: int) -> ev.ChildCreated | None:
        return self.effects.open.children.get(entity)

    @property
    def extras(self) -> q.Extras:
        if self.written is None:
            self.written = q.Extras()
        return self.written

    @property
    def stands_still(self) -> bool:
        return self.paused and not self.stopping()

    @property
    def timers_wait(self) -> bool:
        return self.pausing and (self.stands_still or bool(self.state.held))

    def goes_on(self) -> bool:
        return self.decision.ending is None and not self.restarts and (self.room > 0 or self._overflow())

    def running(self, entity: int) -> StepTask | None:
        return None if entity in self.dropped else self.inputs.running.get(entity)

    def drop(self, entity: int) -> None:
        if entity in self.inputs.running and entity not in self.dropped:
            self.dropped.add(entity)
            self.decision.drop.append(entity)

    def record(self, event: Event) -> None:
        if self.room <= 0:
            self._overflow()
            return
        self.room -= 1
        event.at = self.now
        kind = type(event)
        if (consequence := _CONSEQUENCES.get(kind)) is not None:
            consequence(self, event)
        self.decision.events.append(event)
        if event.entity:
            self.marks.append(-event.entity if RULES[kind].ends else event.entity)
        self.apply(event)

    def ask(self, started: Event, gates: Sequence[q.Gate], dispatch: q.Dispatch | None = None) -> None:
        """The store records `started` if it has permits for all the gates."""
        if self.room > 0 or self._overflow():
            self.room -= 1
            started.at = self.now
            self.decision.permit_requests[started.entity] = started
            self.extras.permit_requests.append(
                q.PermitRequest(started.entity, list(gates), self.state.codec.pack([started]), dispatch)
            )

    def obey(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if isinstance(command, Event):
                self._record_command(command)
            elif isinstance(command, Reply):
                self.reply(command)
            elif isinstance(command, Emit):
                value = self.state.codec.pack(Boxed(command.value))
                self.extras.chunks.append(q.Chunk(command.stream, value, origin=command.origin))
            else:
                self._continue(command)
            if self.decision.ending is not None:
                return

    def start_child(self, child: ev.ChildCreated) -> None:
        run = self.state.run
        request = creation(
            self.state.codec,
            id=child.id,
            workflow=child.workflow,
            version=child.version,
            machine=child.machine,
            args=child.args,
            options=replace(child.options, trace_context=run.trace_context),
            secret=digest(run.secret, "secret", child.entity),
            now=self.now,
            parent_epoch=self.state.cursor.epoch,
        )
        request.parent, request.entity, request.detached = run.id, child.entity, child.detached
        self.extras.starts.append(request)

    def _overflow(self) -> bool:
        """Fails a workflow whose log has room for nothing but its ending. Returns false."""
        if self.decision.ending is None:
            self._fail(
                Invalid(f"the log is full at {checks.MAX_EVENTS:,} events; use continue_as_new before then")
            )
        return False

    def _fail(self, error: Exception) -> None:
        """Ends the run without asking its behaviour."""
        position = self.state.cursor.head + len(self.decision.events) + 1
        self._end(ev.RunFailed(capture(error), ev.Setback(position, 0)))

    def _end(self, ending: Event) -> None:
        ending.at = self.now
        self.decision.events.append(ending)
        self.decision.ending, self.ordered = ending, True
        self.room = self.room if self.state.machine else 0
        self._leave_effects()

    def _record_command(self, event: Event) -> None:
        kind = type(event)
        if kind in ENDINGS:
            self._end(event)
        elif isinstance(event, ev.StepCancelled) and self.state.behaviour.awaits_cancels:
            self.cancels.append(event)
        elif isinstance(event, ev.HookCreated):
            self._claim(event)
        elif isinstance(event, ev.DataUpdated):
            self._update_data(event)
        else:
            self.record(event)

    def _claim(self, won: ev.HookCreated) -> None:
        if self.room > 0 or self._overflow():
            self.room -= 1
            won.at, pack = self.now, self.state.codec.pack
            lost = ev.HookConflicted(won.token, entity=won.entity, at=self.now)
            self.extras.claims.append(
                q.Claim(token_name(won.token, won.web), won.entity, pack([won]), pack([lost]))
            )
            self.decision.claims += ((won, lost),)

    def _update_data(self, event: ev.DataUpdated) -> None:
        if self.room > 0 or self._overflow():
            try:
                self.state.document.update(event.delta, "patch", entity=event.entity)
            except Invalid as error:
                self._fail(error)
            else:
                self.record(event)

    def reply(self, reply: Reply) -> None:
        pack = self.state.codec.pack
        if reply.sender is not None:
            if reply.answer.code is not None:
                body = pack(MessageContent(reason=reply.answer.reason))
                self.extras.posts.append(q.Post(reply.sender, Kind.REFUSED, reply.message, body))
        elif reply.message in self.callers or reply.message in self.inputs.callers:
            self.decision.answers += ((reply.message, reply.answer),)
        else:
            self.extras.answers.append((receipt_key(self.state.run.id, reply.message), pack(reply.answer)))

    def _continue(self, command: Continue) -> None:
        self._leave_effects()
        run = self.state.run
        created = ev.RunCreated(
            command.workflow,
            command.version,
            command.args,
            ev.SCHEDULING_RULES,
            run.secret,
            first=command.first,
            deadline=self.effects.open.deadline,
            attributes=run.attributes,
            trace_context=run.trace_context,
            at=self.now,
        )
        self.decision.events, self.marks = [created, *command.unread], []
        self.extras.restart, self.restarts = q.Restart(command.workflow, command.version), True

    def _leave_effects(self) -> None:
        """The log ends here, so awaited children are cancelled, and nothing more is claimed or asked for."""
        now_open = self.effects.open
        if now_open.children:
            self.extras.cancels += [child.id for child in now_open.children.values() if not child.detached]
        if self.written is not None:
            self.written.claims, self.written.permit_requests = [], []
            self.decision.claims, self.decision.permit_requests = (), {}
        self.ordered = self.ordered or bool(now_open.hooks)


def _return_permits(turn: Turn, event: Event) -> None:
    step = turn.effects.open.steps.get(event.entity)
    if step is not None and step.gated:
        turn.extras.returned.append(event.entity)
        turn.state.in_line.pop(event.entity, None)


def _step_completed(turn: Turn, event: Event) -> None:
    _return_permits(turn, event)
    if turn.state.progress.pop(event.entity, None) is not None:
        turn.extras.progress.append((event.entity, NULL))


def _step_cancelled(turn: Turn, event: Event) -> None:
    _return_permits(turn, event)
    if (step := turn.effects.open.steps.get(event.entity)) is not None and step.running and step.remote:
        turn.extras.recalls.append((event.entity, "drop"))
    turn.drop(event.entity)


def _hook_disposed(turn: Turn, event: Event) -> None:
    hook = turn.effects.open.hooks[event.entity]
    turn.extras.disposed.append(token_name(hook.token, hook.web))
    turn.ordered = True


def _child_created(turn: Turn, event: ev.ChildCreated) -> None:
    event.id = event.id or child_id(turn.state.run.secret, event.entity)
    turn.start_child(event)


def _child_cancelled(turn: Turn, event: Event) -> None:
    child = turn.child(event.entity)
    assert child is not None
    if not child.detached:
        turn.extras.cancels.append(child.id)


def _attr_set(turn: Turn, event: ev.AttrSet) -> None:
    run = turn.state.run
    run.attributes = checks.patch_tags(run.attributes, event.changes)
    turn.extras.attributes.append((event.entity or event.step, event.changes))


def _message_sent(turn: Turn, event: ev.MessageSent) -> None:
    content = MessageContent(event.name, event.payload, wait=False, queue=True, sender=turn.state.run.id)
    body = turn.state.codec.pack(content)
    turn.extras.posts.append(
        q.Post(event.to, Kind(event.kind), event.message, body, to_parent=event.to_parent)
    )


def _request_refused(turn: Turn, event: ev.RequestRefused) -> None:
    turn.reply(Reply(event.message, refused_request(turn.state.run.id, event.name)))


_CONSEQUENCES: dict[type[Event], Callable[[Turn, Any], None]] = {
    ev.StepCompleted: _step_completed,
    ev.StepFailed: _return_permits,
    ev.StepRetrying: _return_permits,
    ev.StepCancelled: _step_cancelled,
    ev.HookDisposed: _hook_disposed,
    ev.ChildCreated: _child_created,
    ev.ChildCancelled: _child_cancelled,
    ev.AttrSet: _attr_set,
    ev.MessageSent: _message_sent,
    ev.RequestAnswered: lambda turn, event: turn.reply(Reply(event.message, event.answer)),
    ev.RequestRefused: _request_refused,
}
"""What commits with an event. Each is called before the event is applied."""
