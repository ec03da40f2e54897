"""The events of a run's log, and the table that gives each type its entity and its class.

An entity is one step, wait, hook, child or one-off write. Entities are numbered from 1 in the order
that the run made them; 0 is the run itself. Two writers that saw the same prefix can commit the same
event. Of the events of one class for one entity, the first decides and the copies are inert.
"""

import re
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, Union

import msgspec
from msgspec import Raw

from perdure.core.failures import Failure
from perdure.core.messages import Answer
from perdure.core.status import Status
from perdure.core.values import NULL

SCHEDULING_RULES = 2
"""The version of the rules by which a body's tasks and timers are ordered and numbered."""


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Event(msgspec.Struct, tag=_snake_case, omit_defaults=True, kw_only=True, gc=False):
    entity: int = 0
    at: float = 0.0


Shared: TypeAlias = tuple[int, int]
"""Only in a stored row: the index of the event whose result was cut out of this one, and at which byte."""


class Options(msgspec.Struct, omit_defaults=True, frozen=True):
    """The options of one start."""

    id: str | None = None
    key: str | None = None
    labels: dict[str, str] = {}
    delay: float | None = None
    at: float | None = None
    priority: int = 0
    timeout: float | None = None
    signal: tuple[str, Raw] | None = None
    trace_context: dict[str, str] | None = None


class RunCreated(Event):
    workflow: str
    version: int
    args: Raw
    rules: int
    secret: str
    """Seeds tokens, child ids and the body's chance. It is never shown."""
    start_at: float | None = None
    timeout: float | None = None
    first: int = 1
    """The first entity's number. This field and those below are set by `continue_as_new`."""
    deadline: float | None = None
    attributes: dict[str, str] = {}
    trace_context: dict[str, str] | None = None
    """Tracing headers for the run's steps, which its children inherit. They are never shown."""


class RunStarted(Event):
    deadline: float | None = None


HowToStop = Literal["cancel", "complete", "fail", "timeout"]


class StopRequested(Event):
    """The run is to end once its clean-up has run."""

    how: HowToStop
    reason: str | None = None
    overdue: bool = False
    """A pause had put off the run's timeout, which would now cut the clean-up short at once."""


class Setback(msgspec.Struct, gc=False):
    """Where a run began to end: what `retry()` sets aside."""

    position: int
    entities: int
    """The highest entity made before then. Higher ones are a reaction to the setback."""


class RunCompleted(Event):
    result: Raw = NULL
    shared: Shared | None = None


class RunFailed(Event):
    error: Failure
    setback: Setback | None = None
    """`None` where the log is sound and only the code is at fault: children, key and tokens are kept."""
    step: str | None = None
    attempt: int | None = None


class RunCancelled(Event):
    reason: str | None = None
    setback: Setback | None = None


class RunDiscarded(Event):
    reason: str | None = None


class Aside(msgspec.Struct, array_like=True, gc=False):
    """An earlier call of a step, with its idempotency key."""

    entity: int
    key: str
    kept: bool = False
    """It must not happen twice: its result, if it has one, answers an equal call."""


class Boundary(msgspec.Struct, array_like=True, frozen=True, order=True, gc=False):
    """How far a body had come when it had made certain calls. A rewind keeps what it had drawn by then."""

    calls: int
    """Timers are left out, and calls that it gave up at once are counted."""
    draws: int
    """Of tokens and UUIDs."""


class RunRetried(Event):
    setback: Setback
    first: int
    """The first entity of the new generation."""
    deadline: float | None = None
    forced: bool = False
    unfinished: list[Aside] | None = None
    """The steps that are open again, whose calls the body may change. `None` for a machine, and in 0.1."""
    aside: list[Aside] = []
    """The calls that are set aside, and whose keys equal calls take over."""
    passed_over: list[str] = []
    """The requests that have had their answer, and that the body is not to be given again."""


class RunRewound(RunRetried):
    """Its setback is just before a chosen call. A fork's log is a copy of its original's, and then this."""

    secret: str = ""
    """Takes the place of the run's own, except as the seed of `rng()`."""
    last_kept: int = 0
    """The last earlier entity that is no timer. Once the body has made it, what it draws is new."""
    forked_from: str | None = None
    boundary: Boundary | None = None
    """The chosen call's."""


class StepCreated(Event):
    name: str
    args: Raw
    gated: bool = False
    """It needs permits, which its ending gives back."""
    handler: bool = False
    """It runs because the run is ending, and was not called by the body."""
    key: str | None = None
    """The idempotency key that it has taken over from a call that was set aside."""
    transactional: bool = False
    shared: Shared | None = None
    execution: int = 0
    """Its executions are counted from here, where a machine's retry creates it again."""
    boundary: Boundary | None = None
    """Behind the earlier calls. `None` in 0.1, and until the body draws, reads its id or is reopened."""


class StepStarted(Event):
    attempt: int
    remote: bool = False
    """It is dispatched to any node that lists the step, and does not depend on the run's own."""


class StepRetrying(Event):
    attempt: int
    """The attempt to come."""
    due: float
    errors: int = 0
    crashes: int = 0
    error: Failure | None = None
    """`None` after a crash, which spends no attempt."""
    execution: int = 0
    """Of a remote attempt that has come back with no outcome."""


class StepCompleted(Event):
    result: Raw = NULL
    after_cancel: bool = False
    """The step got the body's cancellation, and returned instead of passing it on."""


class StepFailed(Event):
    error: Failure
    attempt: int
    discard: bool = False
    after_cancel: bool = False
    """The step got the body's cancellation, and its clean-up raised."""


class StepCancelled(Event):
    pass


class WaitCreated(Event):
    due: float
    sleep: bool = False
    """`run.wake()` ends sleeps, and leaves timeouts alone."""
    original_due: float | None = None
    """The `due` that the log holds, where a retry has given a timeout its time again. It is never stored."""
    fixed: bool = False
    """A timeout that was given as an instant, which a retry does not move."""
    seconds: float | None = None
    """The length of any other timeout. After a pause, its event is stored later than it began."""


class WaitCompleted(Event):
    pass


class WaitCancelled(Event):
    pass


class HookCreated(Event):
    token: str
    web: bool = False


class HookConflicted(Event, tag="hook_conflict"):
    token: str


class HookReceived(Event):
    """A payload: for a hook, or with no entity for the signal `name`."""

    payload: Raw
    message: str
    name: str | None = None


class HookDisposed(Event):
    pass


class PayloadRejected(Event):
    """Marks a message whose payload does not fit the type that the body asked for."""

    message: str
    reason: str


class RequestReceived(Event):
    name: str
    payload: Raw
    message: str


class RequestTaken(Event):
    """Its handler begins."""

    message: str


class RequestAnswered(Event):
    message: str
    answer: Answer


class RequestRefused(Event):
    """The run has come to rest with no handler open for it."""

    name: str
    message: str


class ChildCreated(Event):
    workflow: str
    version: int
    args: Raw
    id: str
    options: Options
    detached: bool = False
    machine: bool = False
    shared: Shared | None = None
    boundary: Boundary | None = None


class ChildStarted(Event):
    """The id names an existing run, where the child's key had a holder."""

    id: str


class ChildCompleted(Event):
    result: Raw = NULL


class ChildFailed(Event):
    error: Failure


class ChildCancelled(Event):
    pass


class AttrSet(Event):
    changes: dict[str, str | None]
    step: int = 0
    """The step that wrote it, if the body did not."""


class DataUpdated(Event):
    delta: Raw


class PatchTaken(Event):
    name: str
    since: int
    """The position of the event after which code with the patch first asked."""


class TransitionAccepted(Event):
    name: str
    message: str
    queued: bool = False
    queued_as: Raw = NULL
    """In a long line, the request itself, which the snapshot then leaves out."""


class TransitionStarted(Event):
    trigger: str
    to: str | None = None


class StateEntered(Event):
    state: str


class MachineRested(Event):
    """The chain of transitions has ended, and the mutex is free."""


class UpdateAccepted(Event):
    message: str
    queued_as: Raw = NULL
    """In a long line, the request itself, which the snapshot then leaves out."""


class DataPublished(Event):
    version: str


class MessageSent(Event):
    to: str
    kind: Literal["send", "update"]
    message: str
    name: str | None = None
    payload: Raw = NULL
    to_parent: bool = False
    """It is for the run's parent, and not for a later run of the same id."""


class MessageRefused(Event):
    message: str
    reason: str


class SetAsideCall(msgspec.Struct):
    created: StepCreated
    key: str
    kept: bool = False
    result: Raw | None = None
    begun: bool = False
    guarded: bool = False
    """Without `force`, a changed call may not take its place once it has begun."""


class Reopened(Event):
    """Never stored. A replay meets a retry twice: at its setback, and as this where the log has it."""

    retried: RunRetried
    calls: list[SetAsideCall]


class Rule(NamedTuple):
    kind: str
    """What sort of entity the event is about."""
    group: str | None = None
    """Its class. An event with none is never skipped by class."""
    ends: bool = False
    """Whether its entity takes no more events after it."""


RULES: dict[type[Event], Rule] = {
    RunCreated: Rule("run"),
    RunStarted: Rule("run", "run_started"),
    StopRequested: Rule("run"),
    RunCompleted: Rule("run"),
    RunFailed: Rule("run"),
    RunCancelled: Rule("run"),
    RunDiscarded: Rule("run"),
    RunRetried: Rule("run"),
    RunRewound: Rule("run"),
    StepCreated: Rule("step", "step_created"),
    StepStarted: Rule("step", "step_started"),
    StepRetrying: Rule("step", "step_retrying"),
    StepCompleted: Rule("step", "step_terminal", ends=True),
    StepFailed: Rule("step", "step_terminal", ends=True),
    StepCancelled: Rule("step", "step_terminal", ends=True),
    WaitCreated: Rule("wait", "wait_created"),
    WaitCompleted: Rule("wait", "wait_completed", ends=True),
    WaitCancelled: Rule("wait", "wait_completed", ends=True),
    HookCreated: Rule("hook", "hook_created"),
    HookConflicted: Rule("hook", ends=True),
    HookReceived: Rule("hook"),
    HookDisposed: Rule("hook", "hook_disposed", ends=True),
    PayloadRejected: Rule("mark", ends=True),
    RequestReceived: Rule("run"),
    RequestTaken: Rule("request", ends=True),
    RequestAnswered: Rule("request", ends=True),
    RequestRefused: Rule("run"),
    ChildCreated: Rule("child", "child_created"),
    ChildStarted: Rule("child", "child_started"),
    ChildCompleted: Rule("child", "child_terminal", ends=True),
    ChildFailed: Rule("child", "child_terminal", ends=True),
    ChildCancelled: Rule("child", "child_terminal", ends=True),
    AttrSet: Rule("attributes", ends=True),
    DataUpdated: Rule("data", ends=True),
    PatchTaken: Rule("run"),
    TransitionAccepted: Rule("run"),
    TransitionStarted: Rule("run"),
    StateEntered: Rule("run"),
    MachineRested: Rule("run"),
    UpdateAccepted: Rule("run"),
    DataPublished: Rule("run"),
    MessageSent: Rule("run"),
    MessageRefused: Rule("run"),
}

CREATIONS = (StepCreated, WaitCreated, HookCreated, ChildCreated)

Ending: TypeAlias = RunCompleted | RunFailed | RunCancelled | RunDiscarded
ENDINGS: dict[type[Event], Status] = {
    RunCompleted: Status.COMPLETED,
    RunFailed: Status.FAILED,
    RunCancelled: Status.CANCELLED,
    RunDiscarded: Status.DISCARDED,
}

if TYPE_CHECKING:
    AnyEvent: TypeAlias = Event
else:
    AnyEvent = Union[tuple(RULES)]  # noqa: UP007

EVENTS = msgspec.json.Decoder(list[AnyEvent])


def type_name(event: Event) -> str:
    return str(event.__struct_config__.tag)


def entity_name(event: Event) -> str:
    """As users see it: "step-3", "signal-packed" or "run"."""
    if event.entity:
        return f"{RULES[type(event)].kind}-{event.entity}"
    return f"signal-{event.name}" if isinstance(event, HookReceived) else "run"
