"""What can be asked of a commit, and what each request gets back. A refusal for a caller is an `Error`."""

from enum import Enum
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from msgspec import Raw, Struct

from perdure.core.data import Change, Version
from perdure.core.errors import WrongState
from perdure.core.ledger.records import MailRow, NodeRow, NoteRow, OutboxRow, RunRow, TaskName, TaskRow
from perdure.core.messages import Kind
from perdure.core.status import Status
from perdure.core.values import NULL

T_co = TypeVar("T_co", covariant=True)

NOW = 0.0
"""A `wake_at` that is due at once, on any clock."""
UNBORN = 0
"""The `seq` in an append that is queued behind its own run's start."""


class Request(Struct, Generic[T_co], gc=False):
    """One write. Its parameter is the type of its outcome."""


class Posted(Enum):
    ACCEPTED = 1
    REPEATED = 2
    LATER = 3
    """The inbox is shut for a moment; send it again."""


class Post(Request[Posted]):
    """Puts mail in a run's inbox."""

    run: str
    kind: Kind
    id: str
    body: Raw = NULL
    receipt: str | None = None
    """Makes a second post with this key a no-op."""
    token: str | None = None
    """The name of a token that the run must hold."""
    to_parent: bool = False
    """In an append: the run must be the sender's parent."""


class Slot(Struct, frozen=True):
    """A name that a start takes besides its key.

    `unique` refuses the start while the name is held: for `period`, or else until its run ends.
    `debounce` takes the place of a holder that has not begun.
    """

    name: str
    mode: Literal["unique", "debounce"]
    period: float | None = None


class Created(Struct, gc=False):
    row: RunRow
    new: bool
    clash: bool = False
    """The id exists, with another workflow or other arguments. Nothing was written."""


class Forked(Struct):
    """What a fork takes from its original."""

    run: str
    log: list[tuple[int, Raw]]
    """Its rows, each with the position of its last event."""
    settled: int
    ended: list[int]
    attributes: dict[str, str]
    answers: list[tuple[str, Raw]] = []
    """By receipt, for the requests in its log: a repeat of one is not handled again."""


class Create(Request[Created]):
    id: str
    workflow: str
    version: int
    events: Raw
    machine: bool = False
    start_at: float | None = None
    key: str | None = None
    labels: dict[str, str] = {}
    priority: int = 0
    fingerprint: str | None = None
    data: Raw | None = None
    signal: Post | None = None
    """Goes to the new run or to the key's holder."""
    slots: tuple[Slot, ...] = ()
    owner: str | None = None
    parent: str | None = None
    entity: int = 0
    """The parent's entity for this run."""
    detached: bool = False
    epoch: int = 0
    """A large random number, from which the run's epochs count."""
    forked: Forked | None = None


class Claim(Struct):
    """A token that a hook wants. One of the two events joins the log."""

    name: str
    entity: int
    won: Raw
    lost: Raw


RETRIED_RUNS_PLACE = -1
"""Returned in place of an entity: a retried run's place in line, but not a permit that it holds."""


class Gate(Struct, frozen=True):
    name: str
    size: int
    per: float = 0.0
    line: str = ""


class Dispatch(Struct):
    """An attempt at a remote step, for any node that lists it."""

    entity: int
    step: str
    execution: int
    call: Raw
    cleans_up: bool
    rate: Gate | None


Recall: TypeAlias = Literal["cancel", "stop", "drop"]
"""The body has cancelled a remote step, or the whole run is stopping, or nobody waits for the step."""


class PermitRequest(Struct):
    """Permits that a step, or with entity 0 the run, needs. Its start event joins the log with the last."""

    entity: int
    gates: list[Gate]
    won: Raw
    """Null for a run that has started before."""
    dispatch: Dispatch | None = None


class Chunk(Struct):
    stream: str
    value: Raw
    call: int = 0
    execution: int = 0
    origin: int = 0
    """For a body's chunk, the position of the event that it reacted to."""


class Finish(Struct, gc=False):
    position: int
    keep: bool = False
    """Keeps the key, the tokens and the inbox."""
    owed: bool = False
    """An observer has yet to be told."""


class Restart(Struct):
    workflow: str
    version: int


class Extras(Struct):
    """What commits with a turn's events, beyond the log and the status."""

    attributes: list[tuple[int, dict[str, str | None]]] = []
    """Each patch with the entity that wrote it."""
    data: list[Change] = []
    chunks: list[Chunk] = []
    starts: list[Create] = []
    cancels: list[str] = []
    posts: list[Post] = []
    answers: list[tuple[str, Raw]] = []
    disposed: list[str] = []
    claims: list[Claim] = []
    returned: list[int] = []
    permit_requests: list[PermitRequest] = []
    dispatches: list[Dispatch] = []
    recalls: list[tuple[int, Recall]] = []
    progress: list[tuple[int, Raw]] = []
    """By entity. Null removes it."""
    restart: Restart | None = None


class Appended(Struct, gc=False):
    needs_read: bool = False
    behind: bool = False
    """Only without the fence: the events were added, but after others that the writer has not seen."""
    claims: tuple[bool, ...] = ()
    granted: tuple[int, ...] = ()
    """The entities whose asks were met, in log order, after the claims."""
    ask_again: dict[int, float] = {}
    """In how many seconds a rate will have room, for an entity that is first in its line."""


class Refused(Struct):
    reason: Literal["lost", "stale", "finished", "mail", "version", "paused"]
    version: Version | None = None


class Append(Request[Appended | Refused]):
    """One turn of a run, by its owner."""

    run: str
    seq: int
    node: str
    epoch: int
    head: int
    turn: int
    generation: int
    entries: list[tuple[int, Raw]]
    """Blobs of events, each with how many it holds."""
    marks: list[int]
    """The entity of each event that has one, negated where the event ends it."""
    status: Status
    wake_at: float | None
    settled: int
    inbox_read: int
    ordered: bool = False
    """It must not overtake mail."""
    summary: Raw = NULL
    state: str | None = None
    snapshot: Raw = NULL
    recall: int = 0
    acquitted: bool = False
    """All that was in flight at the deaths of its earlier owners has ended."""
    finish: Finish | None = None
    extras: Extras | None = None
    paused: bool = False
    """What the owner takes the row's `paused` to be."""
    held: tuple[str, ...] = ()
    last_mail: MailRow | None = None
    """The last that the turn has read from the inbox."""


class ForceCancel(Request[None]):
    """Ends a run at once, with no help from its owner."""

    run: str
    events: Raw


class Reopening(Struct):
    run: str
    epoch: int
    head: int
    events: Raw
    tokens: dict[str, int]
    ended: list[int]
    unfinished: tuple[int, float, int] | None = None
    """For a run that has not ended, its `birth` and generation. Its epoch moves with each claim."""
    answers: list[tuple[str, Raw]] = []


class Moved(WrongState):
    """The run has changed since its log was read."""


class RetryRun(Request[None]):
    """Takes a run and its children back, for a retry or a rewind: all of them or none."""

    runs: list[Reopening]


class PauseRun(Request[None]):
    run: str
    paused: bool


class PauseName(Request[int]):
    """Pauses or resumes a workflow or a step. The outcome is the revision of the pauses."""

    name: str
    paused: bool


class WakeHeld(Request[bool]):
    """Wakes a batch of the runs that an ended pause has held. The outcome says whether more are left."""


class Readmit(Request[None]):
    """Lets in the waiters that a new size has made room for."""

    gates: list[str]


class Drain(Request[list[OutboxRow]]):
    """Applies the first entries that wait in the outbox, and returns them, each with its refusal if any."""


class Delete(Request[None]):
    run: str


class Purge(Request[bool]):
    """Removes a small batch of what has expired. The outcome says whether more is left."""

    retention: float | None


class RenewLease(Request[bool]):
    """Renews a node's lease. The outcome is false if the node had none."""

    node: NodeRow
    blocked: bool = False
    """The node's own code has kept it from renewing in time."""


class Evict(Request[None]):
    """Frees all of a node's runs. If its lease `expired`, that is checked again."""

    node: str
    why: Literal["left", "died", "disconnected", "expired"]


class ClaimRuns(Request[list[RunRow]]):
    """Claims due runs."""

    node: str
    definitions: list[str]
    limit: int
    only: list[str] | None = None
    """Looks at these runs and no others."""
    owned: bool = False
    """Returns the runs that the node already owns, and claims none."""


class ClaimTasks(Request[list[TaskRow]]):
    node: str
    steps: list[str]
    limit: int
    idle: bool
    """The node runs no other task."""
    number: int
    """The node counts its own claims, since a failover can turn back any count in the store."""


class ReportTask(Request[bool]):
    """The outcome says whether the task was still this node's. A repeated `number` is passed over."""

    task: TaskName
    node: str
    body: Raw = NULL
    number: int = 0
    last: bool = False
    cancelled: bool = False
    """The attempt was told to stop."""


class Release(Request[None]):
    run: str
    node: str
    epoch: int
    delay: float | None = None
    """Makes the run due after this long."""
    observed: bool = False
    """Its ending has reached the observers."""
    damage: str | None = None
    """Sets the run aside, for this reason, until a message comes for it."""


class CompareAndSet(Request[bool]):
    """Writes a note, or removes it, unless another writer came first. `start` commits with it."""

    note: NoteRow
    """With the revision that was read, or 0 for a note that was absent."""
    remove: bool = False
    start: Create | None = None


class Notices(Struct):
    """What a commit has made worth a look. They only make things sooner, and may be lost."""

    needs_read: list[str] = []
    """Owned runs with something for their owner to read."""
    news: list[str] = []
    """Runs with an ending, an answer or a chunk."""
    due: bool = False
    """An unowned run has a new time to wake."""
    notes: bool = False
    """A note has a new time to be due."""
    tasks: bool = False
    """A remote step has been dispatched or recalled."""
    everything: bool = False
    """Notices were dropped: look at all of it."""

    def add(self, other: "Notices") -> None:
        self.needs_read += other.needs_read
        self.news += other.news
        self.due, self.notes = self.due or other.due, self.notes or other.notes
        self.tasks = self.tasks or other.tasks


class Committed(Struct):
    outcomes: list[Any]
    notices: Notices
    new_runs: list[Create] = []
    """The starts that made a run, whether a caller, a parent or a schedule asked for it."""


def run_of(request: Request[Any]) -> str | None:
    """The id of the run that the request is about. Requests about one run must commit in order."""
    if isinstance(request, Append | Post | Release | ForceCancel | Delete | PauseRun):
        return request.run
    if isinstance(request, Create):
        return request.id
    return request.runs[-1].run if isinstance(request, RetryRun) else None


def may_start_runs(request: Request[Any]) -> bool:
    return (
        request.extras is not None
        if type(request) is Append
        else isinstance(request, Create | CompareAndSet | Drain)
    )


def weight_of(request: Request[Any]) -> int:
    """About how many bytes of users' values it writes."""
    if isinstance(request, Append):
        weight = len(request.snapshot)
        for _, events in request.entries:
            weight += len(events)
        if (extras := request.extras) is not None:
            weight += sum(len(each.value) for each in extras.data)
            weight += sum(len(each.value) for each in extras.chunks)
            weight += sum(len(each.call) for each in extras.dispatches)
            weight += sum(len(blob) for _, blob in (*extras.answers, *extras.progress))
            weight += sum(len(each.dispatch.call) for each in extras.permit_requests if each.dispatch)
            weight += sum(map(weight_of, (*extras.starts, *extras.posts)))
        return weight
    if isinstance(request, Create) and request.forked is not None:
        return sum(len(events) for _, events in request.forked.log) + len(request.data or b"")
    if isinstance(request, Create):
        return (
            len(request.events)
            + len(request.data or b"")
            + len(request.signal.body if request.signal else b"")
        )
    return len(request.body) if isinstance(request, Post | ReportTask) else 0
