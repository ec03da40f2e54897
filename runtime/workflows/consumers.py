"""What a body asks for: a step, a timer, a hook, a child or a one-off write.

Each is a consumer. It holds the command that would record it, and takes the events of its entity.
"""

import asyncio
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace

from perdure.core import call_note
from perdure.core.errors import HookConflict, Invalid
from perdure.core.failures import Failure
from perdure.core.log import events as ev
from perdure.core.log.events import RULES, Event, Setback
from perdure.core.run.behaviour import Divergence
from perdure.core.signature import Signature
from perdure.definitions.startable import Spec
from perdure.definitions.steps import StepInvocation
from perdure.workflows.loop import Handle, WorkflowLoop
from perdure.workflows.payloads import Payloads

STOPPED = object()
"""What a cancelled step gives that has stopped, or ended without hearing of the cancellation."""


class Body(Protocol):
    """What a call needs of the replayer, to bring an event to the body."""

    loop: WorkflowLoop
    position: int
    cause: Setback

    def first_sight(self, event: ev.HookReceived) -> bool: ...
    def raised(self, failure: Failure, step: str | None, attempt: int | None) -> Exception: ...
    def cancel(self, consumer: "Consumer") -> None: ...
    def discard(self, reason: str) -> bool: ...
    def expire(self) -> None: ...


class Consumer:
    """By itself it stands for a one-off write, which has one event."""

    __slots__ = ("abandoned", "boundary", "command", "future", "recorded", "seen")
    cancellation: type[Event] | None = None

    def __init__(self, command: Event, future: "asyncio.Future[Any] | None" = None) -> None:
        self.command, self.future = command, future
        self.recorded = self.abandoned = False
        self.seen: tuple[str, ...] = ()
        """The classes of the events that it has taken."""
        self.boundary: ev.Boundary | None = None
        """Just behind this call, unless it is a timer."""

    # The next five are the `Matchable` protocol, which describes them.

    @property
    def checked_arguments(self) -> Raw | None:
        return None

    def matches(self, event: Event) -> bool:
        return type(event) is type(self.command)

    def same_details(self, event: Event) -> bool:
        return self.details(event) == self.details(self.command)

    def details(self, event: Event) -> Mapping[str, Hashable]:
        return {"write": msgspec.json.encode(replace(event, entity=0, at=0.0), order="sorted")}

    def read(self, arguments: Raw) -> object:
        return msgspec.json.decode(arguments)

    def created(self, event: Event, replayer: Body) -> None:
        """Follows a match."""

    def take(self, event: Event, replayer: Body) -> bool:
        """Whether it wants a later event of its entity."""
        return False

    def settle(self, outcome: Any, *, failed: bool = False) -> None:
        if self.future is not None and not self.future.done():
            self.future.set_exception(outcome) if failed else self.future.set_result(outcome)


class StepConsumer(Consumer):
    __slots__ = ("awaited_since", "ended", "invocation")
    cancellation = ev.StepCancelled
    invocation: StepInvocation
    ended: bool
    awaited_since: Setback | None
    """Where the body cancelled the step, if it is waiting for the step to stop."""

    @property
    def checked_arguments(self) -> Raw | None:
        return self.invocation.args if self.invocation.step.check_args else None

    def matches(self, event: Event) -> bool:
        step = self.invocation.step
        if type(event) is not ev.StepCreated or event.name != step.name:
            return False
        return not step.check_args or step.signature.same(event.args, self.invocation.args)

    def same_details(self, event: Event) -> bool:
        assert isinstance(event, ev.StepCreated)
        return self.invocation.step.check_args or event.args == self.invocation.args

    def details(self, event: Event) -> Mapping[str, Hashable]:
        assert isinstance(event, ev.StepCreated)
        if self.invocation.step.check_args:
            return {}
        return {name: bytes(value) for name, value in call_note.split(event.args)[0].items()}

    def read(self, arguments: Raw) -> object:
        return self.invocation.step.signature.by_name(arguments)

    def take(self, event: Event, replayer: Body) -> bool:
        step = self.invocation.step
        self.ended = RULES[type(event)].ends
        if self.ended and self.awaited_since is not None:
            replayer.cause = self.awaited_since
            if not getattr(event, "after_cancel", False):
                self.settle(STOPPED)
        if type(event) is ev.StepCompleted:
            handler = isinstance(self.command, ev.StepCreated) and self.command.handler
            try:
                self.settle(
                    None
                    if handler
                    else step.signature.result.decode_accepted(event.result, step.signature.result_title)
                )
            except Invalid as error:
                raise Divergence(f"at position {replayer.position}, {error}") from None
        elif type(event) is ev.StepFailed:
            if event.discard and not self.abandoned and replayer.discard(event.error.message):
                assert self.future is not None
                self.future.cancel()
            else:
                self.settle(replayer.raised(event.error, step.name, event.attempt), failed=True)
        else:
            return type(event) in (ev.StepStarted, ev.StepRetrying, ev.StepCancelled)
        return True


class DroppedStep(Consumer):
    """Stands in for a step that was unfinished at a retry, and whose call the body no longer makes."""

    __slots__ = ("call",)
    cancellation = ev.StepCancelled
    call: ev.SetAsideCall

    def take(self, event: Event, replayer: Body) -> bool:
        self.call.begun = self.call.begun or type(event) is ev.StepStarted
        return type(event) in (ev.StepStarted, ev.StepRetrying, ev.StepCancelled)


class WaitConsumer(Consumer):
    __slots__ = ("handle",)
    cancellation = ev.WaitCancelled
    handle: Handle

    @property
    def deadline(self) -> Hashable:
        """Timers that have the same one fire together."""
        assert isinstance(self.command, ev.WaitCreated)
        return self.command.due, self.command.sleep, self.command.fixed

    def details(self, event: Event) -> Mapping[str, Hashable]:
        assert isinstance(event, ev.WaitCreated)
        return {"due": event.original_due or event.due, "sleep": event.sleep, "fixed": event.fixed}

    def take(self, event: Event, replayer: Body) -> bool:
        if type(event) is ev.WaitCompleted:
            self.handle.on_cancel = None
            if isinstance(self.command, ev.WaitCreated) and not self.command.sleep:
                replayer.expire()
            replayer.loop.ready.append(self.handle)
        return type(event) in (ev.WaitCompleted, ev.WaitCancelled)


class HookConsumer(Consumer):
    __slots__ = ("payloads",)
    cancellation = ev.HookDisposed
    payloads: Payloads

    def matches(self, event: Event) -> bool:
        assert isinstance(self.command, ev.HookCreated)
        return isinstance(event, ev.HookCreated | ev.HookConflicted) and event.token == self.command.token

    def details(self, event: Event) -> Mapping[str, Hashable]:
        return {}

    def created(self, event: Event, replayer: Body) -> None:
        if isinstance(event, ev.HookConflicted):
            error = HookConflict(
                f"another hook holds the token {event.token!r}; a token has one owner at a time"
            )
            self.settle(error, failed=True)
        elif self.abandoned:
            replayer.cancel(self)
        else:
            self.settle(None)

    def take(self, event: Event, replayer: Body) -> bool:
        if type(event) is ev.HookReceived and replayer.first_sight(event):
            self.payloads.put(event)
        return type(event) in (ev.HookReceived, ev.HookDisposed)


class ChildConsumer(Consumer):
    __slots__ = ("definition",)
    cancellation = ev.ChildCancelled
    definition: Spec

    @property
    def checked_arguments(self) -> Raw | None:
        assert isinstance(self.command, ev.ChildCreated)
        return self.command.args

    def matches(self, event: Event) -> bool:
        mine = self.command
        assert isinstance(mine, ev.ChildCreated)
        if type(event) is not ev.ChildCreated or (event.workflow, event.detached) != (
            mine.workflow,
            mine.detached,
        ):
            return False
        return self.definition.same_arguments(event.args, mine.args)

    def same_details(self, event: Event) -> bool:
        assert isinstance(event, ev.ChildCreated) and isinstance(self.command, ev.ChildCreated)
        return (event.version, event.options) == (self.command.version, self.command.options)

    def details(self, event: Event) -> Mapping[str, Hashable]:
        assert isinstance(event, ev.ChildCreated)
        options = {"version": event.version, **asdict(event.options)}
        return {name: msgspec.json.encode(value, order="sorted") for name, value in options.items()}

    def read(self, arguments: Raw) -> object:
        signature: Signature | None = getattr(self.definition, "signature", None)  # a machine has none
        return super().read(arguments) if signature is None else signature.by_name(arguments)

    def take(self, event: Event, replayer: Body) -> bool:
        if type(event) is ev.ChildCompleted:
            self.settle(event.result)
        elif type(event) is ev.ChildFailed:
            self.settle(replayer.raised(event.error, None, None), failed=True)
        else:
            return type(event) is ev.ChildCancelled or (
                type(event) is ev.ChildStarted and "child_started" not in self.seen
            )
        return True
