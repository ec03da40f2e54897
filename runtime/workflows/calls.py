"""Matches what a body asks for with the events of its log.

Each call is one of `consumers.py`, and `matching.py` decides which of them an entity belongs to.
"""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from perdure.core.failures import Failure
from perdure.core.log import events as ev
from perdure.core.log.events import RULES, Event, type_name
from perdure.core.run.behaviour import Command, Divergence
from perdure.core.values import with_notes_last
from perdure.workflows.consumers import (
    Body,
    Consumer,
    DroppedStep,
    HookConsumer,
    StepConsumer,
    WaitConsumer,
)
from perdure.workflows.matching import Unrecorded
from perdure.workflows.set_aside import SetAsideCalls, check_kept_result

logger = logging.getLogger("perdure")


class Calls:
    """A run's calls, from when the body makes each until the log ends it."""

    def __init__(self, run: str, retries: Sequence[ev.RunRetried] = ()) -> None:
        self.next = 1
        """The number of the next entity."""
        self.made = 0
        """How many calls the body has made, with those that it gave up at once."""
        self.rank = self.draws = 0
        """How many of those are no timers, and how many tokens and UUIDs it has drawn."""
        self.records_boundaries = bool(retries)
        """Whether new calls store their boundaries: once the body draws, reads its id or is reopened."""
        self.last = 0
        """The provisional number of the body's last call that is no timer."""
        self.highest_recorded = 0
        """The highest entity that the log has created so far."""
        self.awaited: set[Consumer] = set()
        """The steps, timers, hooks and children that could still wake the body."""
        self.open: dict[int, Consumer] = {}
        """The calls whose entities the log has created and not ended."""
        self.pending: dict[object, Command] = {}
        """Commands that are neither handed out nor found in the log.

        A creation's key is its consumer, and a cancellation's is `("cancel", consumer)`.
        """
        self.unrecorded: Unrecorded[Consumer] = Unrecorded()
        self._run = run
        self._fresh: list[Consumer] = []
        self._fresh_abandoned = 0
        self._set_aside = SetAsideCalls(retries) if retries else None
        self._highest_created = 0
        """Kept only while `unrecorded.loose`."""
        self._behind_recorded = ev.Boundary(0, 0)
        """Behind the calls that the log has so far, as today's code makes them."""
        self._dropped_timers: dict[Hashable, dict[Consumer, None]] = {}
        """Open timers that the body has given up, by deadline."""
        self._warned: dict[str, None] = {}

    def add(self, consumer: Consumer) -> None:
        self._fresh.append(consumer)
        self.made += 1
        if type(consumer) is not WaitConsumer:
            self.rank += 1
            consumer.boundary = ev.Boundary(self.rank, self.draws)
            self.last = self.next - 1 + len(self._fresh) - self._fresh_abandoned
        if type(consumer) is not Consumer:
            self.awaited.add(consumer)

    def number(self) -> None:
        """Follows each drain. What was asked for and given up within it leaves no trace."""
        for consumer in self._fresh:
            if not consumer.abandoned:
                consumer.command.entity = self.next
                self.unrecorded.add(self.next, consumer)
                self.pending[consumer] = consumer.command
                self.next += 1
        self._fresh.clear()
        self._fresh_abandoned = 0

    def abandon(self, consumer: Consumer) -> None:
        if consumer.abandoned:
            return
        consumer.abandoned = True
        self.awaited.discard(consumer)
        self._fresh_abandoned += not consumer.command.entity
        self.last = min(self.last, self.next - 1 + len(self._fresh) - self._fresh_abandoned)
        if consumer.recorded:
            if consumer.command.entity in self.open:
                self.cancel(consumer)
        # A token that is still being claimed is disposed of once it is won.
        elif consumer.command.entity and not isinstance(consumer, HookConsumer):
            self.cancel(consumer)

    def cancel(self, consumer: Consumer) -> None:
        assert consumer.cancellation is not None
        self.pending["cancel", consumer] = consumer.cancellation(entity=consumer.command.entity)
        if consumer.recorded and type(consumer) is WaitConsumer:
            self._note_dropped(consumer)

    def hand_out(self) -> list[Command]:
        """Hands out the pending commands. The calls get their final numbers, unless another writer is first.

        Raises `WrongState` for a call that might repeat the effect of one that was set aside.
        """
        if not self.pending and not self.unrecorded.numbers:
            return []
        for entity, consumer in self.unrecorded.renumber().items():
            self._move(consumer, entity)
        if len(self.unrecorded.numbers) > 1:
            self._warn_of_lookalikes()
        if self.records_boundaries:
            self._record_boundaries()
        commands = list(self.pending.values())
        self.pending.clear()
        return commands if self._set_aside is None else commands + self._take_over(self._set_aside, commands)

    def _record_boundaries(self) -> None:
        """Each new step or child notes the boundary behind the calls that a rewind to it would keep."""
        behind_earlier = self._behind_recorded
        for consumer in self.unrecorded.numbers.values():
            if consumer.boundary is not None:
                if isinstance(created := self.pending.get(consumer), ev.StepCreated | ev.ChildCreated):
                    created.boundary = behind_earlier
                behind_earlier = max(behind_earlier, consumer.boundary)

    def _take_over(self, set_aside: SetAsideCalls, commands: list[Command]) -> list[Command]:
        """Gives new calls the keys of equal ones that were set aside, and returns the kept results."""
        results: list[Command] = []
        unmatched = []
        for created in commands:
            if type(created) is ev.StepCreated and not created.handler:
                if (consumer := self.unrecorded.numbers[created.entity]).abandoned:
                    continue
                if (earlier := set_aside.take(created, consumer.matches)) is None:
                    unmatched.append(created)
                    continue
                created.key = earlier.key
                if earlier.result is not None:
                    assert isinstance(consumer, StepConsumer)
                    check_kept_result(earlier.result, consumer.invocation.step.signature)
                    results.append(ev.StepCompleted(earlier.result, entity=created.entity))
        for created in {each.name: each for each in reversed(unmatched)}.values():
            set_aside.check(created, _describe)
        return results

    def reopened(self, event: ev.Reopened) -> None:
        """The calls that the log lacks up to here were set aside or are new, and get new numbers."""
        assert self._set_aside is not None
        self._set_aside.reopened(event)
        for entity in self._set_aside.overlooked(event):
            consumer = self.open.get(entity)
            if type(consumer) is StepConsumer and not (consumer.abandoned or "step_started" in consumer.seen):
                self._make_again(consumer)
        numbers = self.unrecorded.renumber_from(event.retried.first)
        for entity, consumer in numbers.items():
            self._move(consumer, entity)
            if type(wait := consumer.command) is ev.WaitCreated and wait.seconds is not None:
                due = max(wait.due, event.at + wait.seconds)  # the body began it on the old clock
                consumer.command = self.pending[consumer] = replace(wait, due=due)
        self.next = event.retried.first + len(numbers)

    def _make_again(self, consumer: Consumer) -> None:
        """A call that was given up as it was made took over nothing. Now that it is to run, it must."""
        created = consumer.command
        assert isinstance(created, ev.StepCreated)
        dropped = self.open[created.entity] = DroppedStep(created)
        dropped.call, dropped.seen = ev.SetAsideCall(created, ""), consumer.seen
        dropped.recorded = dropped.abandoned = True
        self.cancel(dropped)
        consumer.recorded, consumer.seen = False, ()
        self.unrecorded.add(created.entity, consumer)
        self.pending[consumer] = created

    def offer(self, event: Event, replayer: Body) -> bool:
        """Whether a consumer takes the event of an entity."""
        if self._set_aside is not None and self._offer_after_retry(self._set_aside, event, replayer):
            return True
        if event.entity in self.unrecorded.numbers:
            return self._offer_creation(event, replayer)
        if self.unrecorded.holding:
            self.finish_matching(replayer)
        consumer = self.open.get(event.entity)
        if consumer is None:
            return False
        if type(event) is consumer.cancellation and not consumer.abandoned:
            # If the body has not given it up, nothing would ever wake the body again.
            consumer = self._trade_timer(consumer)
        if consumer is None or not consumer.take(event, replayer):
            return False
        self._taken(consumer, event)
        return True

    def finish_matching(self, replayer: Body) -> None:
        """Gives out the creation events that are held. It must come before anything that follows them."""
        if not self.unrecorded.holding:
            return
        for consumer, event, guessed in self.unrecorded.deal():
            self._move(consumer, event.entity)
            self._record(consumer, event, replayer)
            if guessed and isinstance(event, ev.StepCreated | ev.ChildCreated):
                self._warn(
                    f"calls of {_title(event)} at one instant differ only in unchecked arguments or options, "
                    "and those have changed, so they get the recorded results in the order of the calls. "
                    "If that order can vary, as over a set, give each call an argument that never changes"
                )

    def is_copy(self, event: Event) -> bool:
        """Whether its entity has ended, or has had an event of its class."""
        consumer = self.open.get(event.entity)
        if consumer is None:
            return 0 < event.entity < self.next and event.entity not in self.unrecorded.numbers
        # A late writer whose calls came in another order has created another kind of entity by this number.
        return RULES[type(event)].group in consumer.seen or type(event) in ev.CREATIONS

    def mismatch(self, event: Event, position: int, failure: Failure | None) -> Divergence:
        consumer = self.open.get(event.entity) or self.unrecorded.unmatched(event.entity)
        asked = "nothing" if consumer is None else _describe(consumer.command)
        if failure is not None:
            asked += f", having raised {failure!s:.500}"
        return Divergence(
            f"at position {position} the log holds {_describe(event)}, where the code asked for {asked}"
        )

    def _offer_after_retry(self, set_aside: SetAsideCalls, event: Event, replayer: Body) -> bool:
        """Takes a creation that the body need not repeat, and the later ones, whose numbers then differ."""
        entity, unrecorded = event.entity, self.unrecorded
        key = None
        if type(event) is ev.StepCreated:
            key = set_aside.note_created(event)
        if key is None and not (unrecorded.loose and entity > self._highest_created):
            return False
        if not self._offer_creation(event, replayer):
            if key is None or type(event) is not ev.StepCreated:
                return False
            unrecorded.loose = True
            unrecorded.numbers.pop(entity, None)
            dropped = DroppedStep(event)
            dropped.call, dropped.abandoned = set_aside.add_dropped(event, key), True
            self._record(dropped, event, replayer)
            self.cancel(dropped)
        self._highest_created, self.next = max(self._highest_created, entity), max(self.next, entity + 1)
        return True

    def _offer_creation(self, event: Event, replayer: Body) -> bool:
        if (consumer := self.unrecorded.take_in_order(event)) is not None:
            self._record(consumer, event, replayer)
            return True
        held = self.unrecorded.hold(event)
        # The body goes on as soon as a claim is decided, and a claim follows the other events of its turn.
        if not held or isinstance(event, ev.HookCreated | ev.HookConflicted):
            self.finish_matching(replayer)
        return held

    def _record(self, consumer: Consumer, event: Event, replayer: Body) -> None:
        consumer.recorded = True
        self.open[event.entity] = consumer
        self.pending.pop(consumer, None)
        self.highest_recorded = max(self.highest_recorded, event.entity)
        if consumer.boundary is not None:
            self._behind_recorded = max(self._behind_recorded, consumer.boundary)
        if consumer.abandoned and type(consumer) is WaitConsumer:
            self._note_dropped(consumer)
        consumer.created(event, replayer)
        self._taken(consumer, event)

    def _taken(self, consumer: Consumer, event: Event) -> None:
        rule = RULES[type(event)]
        if rule.ends:
            del self.open[event.entity]
            self.awaited.discard(consumer)
            if consumer.abandoned:
                self.pending.pop(("cancel", consumer), None)
                if type(consumer) is WaitConsumer:
                    self._forget_dropped(consumer)
        elif rule.group is not None and rule.group not in consumer.seen:
            consumer.seen += (rule.group,)

    def _move(self, consumer: Consumer, entity: int) -> None:
        """Gives a call another number. Its command is copied, since it may have been handed out."""
        if consumer.command.entity != entity:
            consumer.command = replace(consumer.command, entity=entity)
            for key in (consumer, ("cancel", consumer)):
                if isinstance(command := self.pending.get(key), Event):
                    self.pending[key] = replace(command, entity=entity)

    # Timers with one deadline cannot be told apart when they are created, as when each call from a set is
    # under the same timeout. They would fire together, so which is which matters only once one is cancelled.

    def _trade_timer(self, wanted: Consumer) -> Consumer | None:
        """The log cancels a call that the body still wants. Finds an equal timer that it has given up."""
        if type(wanted) is not WaitConsumer or wanted.deadline not in self._dropped_timers:
            return None
        dropped = next(reversed(self._dropped_timers[wanted.deadline]))
        cancelled, running = wanted.command.entity, dropped.command.entity
        self._move(wanted, running)
        self._move(dropped, cancelled)
        self.open[running], self.open[cancelled] = wanted, dropped
        return dropped

    def _note_dropped(self, timer: WaitConsumer) -> None:
        self._dropped_timers.setdefault(timer.deadline, OrderedDict())[timer] = None

    def _forget_dropped(self, timer: WaitConsumer) -> None:
        equal = self._dropped_timers[timer.deadline]
        del equal[timer]
        if not equal:
            del self._dropped_timers[timer.deadline]

    def _warn_of_lookalikes(self) -> None:
        """The log holds no instance, so equal calls of one method on two instances look the same in it."""
        functions: dict[tuple[str, bytes], object] = {}
        for consumer in self.unrecorded.numbers.values():
            if type(consumer) is StepConsumer and consumer in self.pending:
                step, arguments = consumer.invocation.step, bytes(consumer.invocation.args)
                if functions.setdefault((step.name, arguments), step.function) != step.function:
                    self._warn(
                        f"step {step.name!r} is called with equal arguments on different instances (or as "
                        "different functions) at one instant, so a replay tells the calls apart only by "
                        "their order. If that order can vary, as over a set, results reach the wrong calls. "
                        "Pass an argument that differs, or name each call with .options(name=…)"
                    )

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned[text] = None
            logger.warning("in run %r, %s", self._run, text)


def _title(event: ev.StepCreated | ev.ChildCreated) -> str:
    return f"step {event.name!r}" if isinstance(event, ev.StepCreated) else f"child {event.workflow!r}"


def _describe(event: Event) -> str:
    if isinstance(event, ev.StepCreated | ev.ChildCreated):
        return f"{_title(event)} with {_brief(with_notes_last(event.args))}"
    if isinstance(event, ev.HookCreated):
        return f"a hook with the token {event.token!r}"
    if isinstance(event, ev.WaitCreated):
        return "a sleep" if event.sleep else "a timeout"
    return f"{type_name(event)} of {ev.entity_name(event)}"


def _brief(arguments: bytes) -> str:
    text = arguments[:200].decode(errors="ignore")
    return text if len(arguments) <= 200 else f"{text}…"
