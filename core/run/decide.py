"""A turn of a run, as a function: `decide(state, inputs, now)` gives a `Decision`.

It does no I/O and reads no clock. It advances `state` in place, since a suspended body cannot be copied, so
a caller whose append does not commit must throw the state away.

The order of a turn is: stored mail, then the mailbox, each input after the timers that were due before it;
then the behaviour's commands; then the steps that can start.
"""

from collections.abc import Callable, Sequence

from perdure.core import checks
from perdure.core.errors import Duplicate
from perdure.core.failures import capture
from perdure.core.ledger.records import MailRow, token_name
from perdure.core.ledger.requests import Appended, Gate, PermitRequest
from perdure.core.log import events as ev
from perdure.core.log import history, packing
from perdure.core.log.effects import DEADLINE, START
from perdure.core.messages import KINDS, MESSAGE_CONTENT, Kind, MessageContent
from perdure.core.run import pausing, remote, settling, steps
from perdure.core.run.appending import append_of, is_active
from perdure.core.run.decision import Decision, Inputs, Message, StepOutcome, StepReport
from perdure.core.run.state import RunState
from perdure.core.run.turn import Turn
from perdure.core.values import NULL, PLAIN

MAX_WEIGHT = 32 * 1024 * 1024
"""A turn takes no more from the mailbox once the values that it has taken have this many bytes."""


def decide(state: RunState, inputs: Inputs, now: float, new_turn: type[Turn] = Turn) -> Decision:
    state.clock = history.run_clock(state.clock, now)
    turn = new_turn(state, inputs, state.clock)
    if state.loaded:
        _after_load(turn)
    if turn.pausing:
        pausing.begin_turn(turn)
    state.loaded = False
    if not turn.effects.open.started and not any(KINDS[mail.kind].stops for mail in inputs.inbox):
        _begin(turn)
    resumed_at = pausing.mail_comes_first_until(turn) if inputs.inbox else 0.0
    for mail in inputs.inbox:
        if mail.at > resumed_at:
            _fire_timers(turn, min(mail.at, turn.now))
        _read(turn, mail)
    if inputs.more_mail:
        # Nothing may overtake the rest of the inbox. The timers so far were due before all of it.
        turn.ordered, turn.decision.left = False, list(inputs.mailbox)
    else:
        _empty_mailbox(turn)
        _act(turn)
    turn.decision.append = append_of(turn)
    return turn.decision


def committed(state: RunState, decision: Decision, outcome: Appended, now: float) -> None:
    """Advances the state past its decision's commit, with what the store decided of claims and permits.

    The attempts that got no permit are taken out of `decision.start`.
    """
    cursor, request, before = state.cursor, decision.append, state.cursor.head
    assert request is not None
    cursor.head, cursor.turn = cursor.head + len(decision.events), cursor.turn + 1
    cursor.inbox_read, cursor.settled = request.inbox_read, request.settled
    cursor.suspected = cursor.suspected and not request.acquitted
    if runs_behaviour(decision):
        decided = [
            won if mine else lost for (won, lost), mine in zip(decision.claims, outcome.claims, strict=True)
        ]
        decided += _take_permits(state, decision, outcome, max(now, decision.now))
        cursor.head += len(decided)
        for event in (*decision.unapplied, *decided):
            state.apply(event)
    if before < checks.WARN_EVENTS <= cursor.head and not state.machine:
        decision.warnings += (
            f"run {cursor.run!r} has {cursor.head} events; use continue_as_new to keep its replay short",
        )


def runs_behaviour(decision: Decision) -> bool:
    """Whether `committed` may give the behaviour events, to which another turn must then react."""
    return bool(decision.claims or decision.permit_requests or decision.unapplied)


def _take_permits(state: RunState, decision: Decision, outcome: Appended, now: float) -> list[ev.Event]:
    refused = dict(decision.permit_requests)
    granted = [refused.pop(entity) for entity in outcome.granted]
    state.in_line |= dict.fromkeys(refused)
    decision.start = [task for task in decision.start if task.entity not in refused]
    for entity, delay in outcome.ask_again.items():
        if entity in refused:
            state.effects.timers.set(entity, now + delay)
    if state.effects.held_back is None:
        return granted
    if granted:
        state.effects.readmit()
    return []


def _after_load(turn: Turn) -> None:
    if turn.effects.open.steps or turn.inputs.running:
        steps.resume(turn)
    if turn.state.retried:  # what the children said while the run was failed has been dropped
        for child in turn.effects.open.children.values():
            turn.start_child(child)


def _act(turn: Turn) -> None:
    effects, decision = turn.effects, turn.decision
    if effects.timers.due:
        _fire_timers(turn, turn.now)
    limits = (
        () if effects.held_back is None else [gate for gate in turn.state.behaviour.gates() if not gate.per]
    )
    # A machine's commands cannot wait for a later turn, since its snapshot does not keep them.
    waits = (limits and not effects.open.stopping) or (
        turn.paused and turn.stands_still and not turn.state.machine
    )
    if decision.ending is None and not decision.unapplied and not waits:
        _react(turn)
    if effects.held_back is not None and not turn.stands_still:
        _hold_back(turn, limits)
    if turn.pausing and turn.goes_on():
        pausing.hold_steps(turn)
    if turn.state.settling and not decision.unapplied and turn.goes_on():
        settling.start(turn)
    if effects.ready and not decision.unapplied and turn.goes_on():
        steps.start_ready(turn)
    if not decision.start and (unhandled := turn.state.behaviour.unhandled()) and _comes_to_rest(turn):
        for request in unhandled:
            turn.record(ev.RequestRefused(request.name, request.message))


def _comes_to_rest(turn: Turn) -> bool:
    """A run that has not begun, or that a pause or a permit holds back, is still on its way."""
    on_its_way = not turn.effects.open.started or turn.effects.held_back is not None or turn.timers_wait
    return not (on_its_way or is_active(turn)) and turn.goes_on()


def _react(turn: Turn) -> None:
    """After a kept result, or a cancellation that is recorded at once, the behaviour is asked again."""
    decision = turn.decision
    while True:
        turn.obey(commands := turn.state.behaviour.commands(last=True))
        kept = 0
        while kept < len(commands) and type(commands[-1 - kept]) is ev.StepCompleted:
            kept += 1
        turn.reacted = (
            turn.state.applied + (decision.ending is not None) - (0 if decision.unapplied else kept)
        )
        cancelled = turn.cancels and turn.goes_on() and steps.cancel(turn)
        if not (cancelled or (kept and turn.goes_on())):
            return
        if decision.claims or decision.unapplied:  # what it has asked for so far must be in the log first
            return


def _hold_back(turn: Turn, limits: Sequence[Gate]) -> None:
    """A retried run asks for its permit at each load. The store knows whether it has it, so no event says."""
    effects = turn.effects
    if not limits:
        effects.readmit()
        return
    effects.held_back, effects.ready = (effects.held_back or {}) | effects.ready, {}
    if START not in turn.state.in_line and turn.goes_on():
        turn.decision.permit_requests[START] = ev.RunStarted()
        turn.extras.permit_requests.append(PermitRequest(START, list(limits), NULL))


def _begin(turn: Turn, *, at_once: bool = False) -> None:
    state, created = turn.state, turn.effects.open.created
    assert created is not None
    if (
        turn.started()
        or turn.decision.permit_requests
        or START in state.in_line
        or turn.effects.open.stopping
    ):
        return
    if not at_once and (turn.paused or (created.start_at is not None and created.start_at > turn.now)):
        return
    if (gates := state.behaviour.gates()) and turn.paused:  # not even a `wake` takes it to a line
        return
    turn.effects.timers.clear(START)
    timeout = created.timeout or state.definition.timeout
    started = ev.RunStarted(created.deadline or (None if timeout is None else turn.now + timeout))
    if gates:
        turn.ask(started, gates)
    else:
        turn.record(started)


def _stop(turn: Turn, event: ev.StopRequested) -> None:
    if turn.decision.permit_requests.pop(START, None) is not None:
        turn.extras.permit_requests.clear()
        turn.room += 1
    turn.obey(turn.state.behaviour.commands(last=False))
    turn.record(event)


# Timers


def _fire_timers(turn: Turn, until: float) -> None:
    effects = turn.effects
    while not turn.timers_wait and (entity := effects.timers.pop_due(until)) is not None:
        if entity in effects.open.waits:
            _end_wait(turn, entity)
        elif entity == DEADLINE:
            turn.ordered = True
            _stop(turn, ev.StopRequested("timeout"))
        else:
            _unblock(turn, entity)


def _end_wait(turn: Turn, entity: int) -> None:
    turn.ordered = True
    turn.record(ev.WaitCompleted(entity=entity))


def _unblock(turn: Turn, entity: int) -> None:
    """A back-off or a delay has run out, or it is time to ask for a permit again."""
    turn.state.in_line.pop(entity, None)
    if entity == START and not turn.effects.open.started:
        _begin(turn, at_once=True)
    elif entity in turn.effects.open.steps and turn.running(entity) is None:
        turn.effects.ready[entity] = None


# Inputs


def _empty_mailbox(turn: Turn) -> None:
    decision, timers = turn.decision, turn.effects.timers.due
    left = []
    for each in turn.inputs.mailbox:
        if turn.weight > MAX_WEIGHT:
            left.append(each)
            decision.heavy = True
            continue
        if timers:
            _fire_timers(turn, min(each.at, turn.now))
        if isinstance(each, StepOutcome):
            steps.take_outcome(turn, each)
        elif isinstance(each, StepReport):
            steps.take_report(turn, each)
        elif turn.state.behaviour.full and (each.kind is Kind.UPDATE or each.content.queue):
            left.append(each)
        else:
            _take(turn, each)
    decision.left = left or ()


def _take(turn: Turn, message: Message) -> None:
    entity = 0
    if message.token is not None:
        hooks = turn.effects.open.hooks.items()
        entity = next(
            (entity for entity, hook in hooks if token_name(hook.token, hook.web) == message.token), 0
        )
        if not entity:
            turn.decision.undeliverable += (message,)
            return
    turn.decision.taken.append(message)
    turn.ordered = True
    turn.weight += len(message.content.payload)
    turn.callers.add(message.id)
    _ON_MESSAGE[message.kind](turn, message, entity)


def _read(turn: Turn, mail: MailRow) -> None:
    if (handler := _ON_LEDGER_MAIL.get(mail.kind)) is not None:
        handler(turn, mail)
        return
    content = (
        MessageContent(reason=mail.subject or None)
        if mail.body == NULL
        else turn.state.codec.unpack(mail.body, MESSAGE_CONTENT)
    )
    _ON_MESSAGE[mail.kind](turn, Message(mail.kind, mail.id, content, None, mail.at), mail.entity)


def _on_payload(turn: Turn, message: Message, hook: int) -> None:
    if message.kind is Kind.SIGNAL or hook in turn.effects.open.hooks:
        turn.record(ev.HookReceived(message.content.payload, message.id, message.content.name, entity=hook))


def _on_ask(turn: Turn, message: Message, hook: int) -> None:
    turn.record(ev.RequestReceived(message.content.name or "", message.content.payload, message.id))


_HOW_TO_STOP: dict[Kind, ev.HowToStop] = {Kind.CANCEL: "cancel", Kind.COMPLETE: "complete", Kind.FAIL: "fail"}


def _on_stop(turn: Turn, message: Message, hook: int) -> None:
    if not turn.stopping():
        deadline = turn.effects.open.deadline
        overdue = turn.timers_wait and deadline is not None and deadline <= turn.now
        _stop(turn, ev.StopRequested(_HOW_TO_STOP[message.kind], message.content.reason, overdue))


def _on_wake(turn: Turn, message: Message, hook: int) -> None:
    _begin(turn, at_once=True)
    for sleep in [entity for entity, wait in turn.effects.open.waits.items() if wait.sleep]:
        turn.effects.timers.clear(sleep)
        _end_wait(turn, sleep)


def _on_refusal(turn: Turn, message: Message, hook: int) -> None:
    turn.record(ev.MessageRefused(message.id, message.content.reason or ""))


def _on_request(turn: Turn, message: Message, hook: int) -> None:
    turn.state.behaviour.take(message.kind, message.id, message.content)
    turn.obey(turn.state.behaviour.commands(last=False))


_ON_MESSAGE: dict[Kind, Callable[[Turn, Message, int], None]] = {
    Kind.SIGNAL: _on_payload,
    Kind.DELIVERY: _on_payload,
    Kind.WAKE: _on_wake,
    Kind.REFUSED: _on_refusal,
    **{kind: _on_stop for kind, treatment in KINDS.items() if treatment.stops},
    **{kind: _on_request for kind, treatment in KINDS.items() if treatment.answered},
    Kind.ASK: _on_ask,
}


# Mail that the ledger itself has written


def _on_permit(turn: Turn, mail: MailRow) -> None:
    if mail.entity in turn.state.in_line:
        turn.effects.timers.clear(mail.entity)
        _unblock(turn, mail.entity)


def _on_child_refused(turn: Turn, mail: MailRow) -> None:
    if turn.child(mail.entity) is not None:
        turn.record(ev.ChildFailed(capture(Duplicate(mail.subject)), entity=mail.entity))


def _on_child_started(turn: Turn, mail: MailRow) -> None:
    child = turn.child(mail.entity)
    if child is not None and child.detached:
        turn.record(ev.ChildCompleted(PLAIN.encode(mail.subject, "an id"), entity=mail.entity))
    elif child is not None:
        turn.record(ev.ChildStarted(mail.subject, entity=mail.entity))


def _on_child_ended(turn: Turn, mail: MailRow) -> None:
    child, entity = turn.child(mail.entity), mail.entity
    if child is None or child.id != mail.subject:
        return
    ending = history.first_ending(packing.unpack(mail.body, turn.state.codec))
    if isinstance(ending, ev.RunCompleted):
        turn.record(ev.ChildCompleted(ending.result, entity=entity))
    elif isinstance(ending, ev.RunFailed):
        turn.record(ev.ChildFailed(ending.error, entity=entity))
    else:
        turn.record(ev.ChildFailed(capture(history.why_stopped(mail.subject, ending)), entity=entity))


_ON_LEDGER_MAIL: dict[Kind, Callable[[Turn, MailRow], object]] = {
    Kind.PERMIT: _on_permit,
    Kind.STEP_REPORTED: remote.read_report,
    Kind.STEP_ENDED: remote.read_end,
    Kind.CHILD_REFUSED: _on_child_refused,
    Kind.CHILD_STARTED: _on_child_started,
    Kind.CHILD_ENDED: _on_child_ended,
}
