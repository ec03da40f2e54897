"""What goes into a turn, and what comes out. All of it is data."""

from collections.abc import Container, Mapping, Sequence
from typing import TypeAlias

from msgspec import Raw, Struct, json

from perdure.core.blame import Restriction
from perdure.core.failures import Failure
from perdure.core.ledger.records import NO_PAUSES, MailRow, Pauses
from perdure.core.ledger.requests import Append, Chunk
from perdure.core.log.events import AttrSet, Event
from perdure.core.log.history import idempotency_key
from perdure.core.messages import Answer, Kind, MessageContent
from perdure.core.run.behaviour import Invocation
from perdure.core.run.state import RunRef
from perdure.core.values import NULL


class StepTask(Struct, eq=False):
    """One attempt at a step, as an executor is given it."""

    run: RunRef
    entity: int
    name: str
    attempt: int
    execution: int
    """Counts every start of this call, also those that a crash or a shutdown cut short."""
    invocation: Invocation
    key: str | None = None
    progress: Raw = NULL
    """What an earlier attempt has last given to `heartbeat`, as a blob."""
    ending: Event | None = None
    """With one, the task is no attempt: it settles a transactional step's key, before this is recorded."""

    @property
    def idempotency_key(self) -> str:
        return self.key or idempotency_key(self.run.secret, self.entity)


class RemoteCall(Struct):
    """What a node needs to make a remote step's `StepTask`, besides the step's own code."""

    run: RunRef
    key: str
    attempt: int
    progress: Raw
    form: str
    values: list[Raw]
    timeout: float | None
    heartbeat: float | None
    wait_on_cancel: bool | None


REMOTE_CALL = json.Decoder(RemoteCall)


class Progress(Struct):
    value: Raw


class StepOutcome(Struct, eq=False):
    """How an attempt ended. With neither a result nor an error it was interrupted, and may start again."""

    task: StepTask
    at: float
    result: Raw | None = None
    error: Exception | None = None
    final: bool = False
    """Another attempt would fail in the same way."""
    cancelled: bool = False
    """It had been given a `CancelledError`."""
    jitter: float = 0.5
    """A random number in [0, 1), for the delay before the next attempt."""


class StepReport(Struct, eq=False):
    """Something that a running step has written."""

    task: StepTask
    content: Chunk | AttrSet | Progress
    at: float
    sent: bool = False
    """It went out in a commit whose outcome is unknown."""


class Message(Struct, eq=False):
    """A message from a caller on the run's own node, which need not pass through the stored inbox."""

    kind: Kind
    id: str
    content: MessageContent
    token: str | None
    at: float


Input: TypeAlias = Message | StepOutcome | StepReport


class Inputs(Struct, gc=False):
    mailbox: Sequence[Input] = ()
    inbox: Sequence[MailRow] = ()
    more_mail: bool = False
    """`inbox` is only the first page of what is stored."""
    running: Mapping[int, StepTask] = {}
    """The attempts that this node has started, and whose outcome is not recorded."""
    callers: Container[str] = ()
    """The ids of earlier messages whose senders wait on this node for an answer."""
    free_slots: int = 0
    restriction: Restriction | None = None
    observed: bool = False
    """This node has observers to tell of an ending."""
    pauses: Pauses = NO_PAUSES


class Decision(Struct):
    """An append, and what is to happen once it has committed. Until then none of it may.

    What most turns lack is a tuple, since an empty list would be one more object for the collector to visit.
    """

    now: float
    append: Append | None = None
    """`None` if the turn has changed nothing."""
    events: list[Event] = []
    ending: Event | None = None

    taken: list[Input] = []
    """The inputs that it has acted on."""
    left: Sequence[Input] = ()
    """The inputs that wait for a later turn."""
    heavy: bool = False
    """It left inputs only to keep the append small, so the next turn can follow at once."""
    undeliverable: tuple[Message, ...] = ()
    """Deliveries to a hook that is not open."""
    answers: tuple[tuple[str, Answer], ...] = ()

    start: list[StepTask] = []
    cancel: tuple[StepTask, ...] = ()
    """Attempts to tell to stop. Each is recorded as cancelled once it has."""
    drop: list[int] = []
    """The entities whose attempt is over as far as the run is concerned."""
    wants_slot: bool = False
    timers_wait: bool = False
    """A pause holds the run, so its timers are not to ring."""
    held: Sequence[int] = ()
    """The steps that the restriction keeps from starting."""

    claims: tuple[tuple[Event, Event], ...] = ()
    """For each token that it claims, the events that say that it has won and lost. The store picks one."""
    permit_requests: dict[int, Event] = {}
    """For each entity that asks for permits, the event that the store adds if it grants them."""
    unapplied: tuple[Event, ...] = ()
    """Events that the behaviour is to see only after the commit. Under the fence there are none."""

    errors: tuple[tuple[Failure, Exception], ...] = ()
    """The exceptions behind the failures of steps that it records."""
    warnings: tuple[str, ...] = ()
