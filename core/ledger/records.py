"""The rows that a store keeps. A `Raw` field is a blob: it has been through the codec, and is opaque."""

from msgspec import Raw, Struct, field, json

from perdure.core.blame import Trial
from perdure.core.codec import digest
from perdure.core.data import Version
from perdure.core.messages import Answer, Kind
from perdure.core.status import Status
from perdure.core.values import NULL


class DataHead(Struct):
    """Points at the one latest version of a run's document."""

    count: int
    latest: int
    base: int
    """The whole version that the latest one's deltas start from."""
    version: Version
    ordinal: int


class Damage(Struct, omit_defaults=True):
    """Why a run is set aside."""

    reason: str
    document: str | None = None
    """What the run's own row held, if that is the damaged one. The row is then made from its columns."""


class RunRow(Struct, omit_defaults=True, gc=False):
    seq: int
    """The run's key in every other table. It grows with each new run."""
    id: str
    workflow: str
    version: int
    status: Status
    created_at: float
    updated_at: float
    finished_at: float | None = None
    machine: bool = False
    state: str | None = None
    key: str | None = None
    labels: dict[str, str] = {}
    attributes: dict[str, str] = {}
    priority: int = 0
    parent: str | None = None
    watchers: tuple[tuple[str, int], ...] = ()
    """The runs that await this one, each with its entity for it."""
    watcher_births: dict[str, tuple[int, float]] = {}
    """The `birth` of each watcher whose id was chosen by a caller, and so may be used again."""
    fingerprint: str | None = None
    """Of the workflow and arguments that an explicit id was first started with."""

    owner: str | None = None
    epoch: int = 0
    reopened: int = 0
    """Only without the fence: the epoch of its last retry. A write from before that would be no copy."""
    wake_at: float | None = None
    ready: bool = False
    """It is due whatever the clock says, since a clock can go back. `wake_at` is when it became so."""
    orphaned: bool = False
    """Its last owner died, and no other has written since."""
    deaths: tuple[str, ...] = ()
    """The notes of the nodes that died under work of this run's that is still unfinished."""

    head: int = 0
    turn: int = 0
    """Counts writes to the log, including those with no event."""
    generation: int = field(default=0, name="lap")
    """Counts `continue_as_new`."""
    settled: int = 0
    """The body's reactions to events up to this position are stored."""
    ending: int = 0
    """The position of the run's ending."""
    ended: list[int] = []
    """The entities that have ended, as `spans`."""

    inbox_head: int = field(default=0, name="mailed")
    """The number of the last message that was put in its inbox."""
    inbox_read: int = field(default=0, name="taken")
    """The number of the last that a turn has read."""
    urgent: int = 0
    """The number of the last mail that must be read before a timer, a disposal or the ending."""
    needs_read: bool = field(default=False, name="knocked")
    """Someone else has written something that the owner must read."""
    shut_until: float = 0.0
    """New mail waits until then, or until the owner has caught up."""

    names: dict[str, int] = {}
    """The names that it holds: tokens with their hook's entity, keys with 0."""
    gated: bool = False
    streams: dict[str, int] = {}
    data: DataHead | None = None
    summary: Raw = NULL
    snapshot: Raw = NULL
    recall: int = 0
    """The position of the oldest event that the snapshot relies on, if any."""
    damage: Damage | None = None
    paused: bool = False
    resumed_at: float = 0.0
    held: tuple[str, ...] = ()
    """The pauses of workflows and steps whose end must wake it."""
    forked_from: str | None = None
    tasks: int = 0
    """How many of its remote steps have a row."""
    task_deaths: dict[int, tuple[str, ...]] = {}
    """As `deaths`, for each remote step since its last outcome."""
    progress: dict[int, Raw] = {}
    """By entity, what unfinished steps have last given to `heartbeat`."""

    @property
    def is_stand_in(self) -> bool:
        return self.damage is not None and self.damage.document is not None

    def is_due(self, now: float) -> bool:
        return self.ready or (self.wake_at is not None and self.wake_at <= now)

    def wake(self, at: float | None) -> None:
        """Makes it due at a time, or never."""
        self.wake_at, self.ready = at, False


class Summary(Struct, omit_defaults=True, gc=False):
    waiting_on: list[str] = []
    error: str | None = None
    remote_steps: tuple[str, ...] = ()


class LogRow(Struct, gc=False):
    """The events of one turn. `position` is that of the last."""

    run: int
    position: int
    events: Raw


class MailRow(Struct, omit_defaults=True):
    run: int
    number: int
    kind: Kind
    at: float
    id: str = ""
    entity: int = 0
    subject: str = ""
    body: Raw = NULL


class ReceiptRow(Struct, omit_defaults=True):
    """Remembers a message id, and in time its answer."""

    key: str
    run: int
    run_id: str
    answer: Raw = NULL


class NameRow(Struct, omit_defaults=True):
    """A key or token, unique in the store."""

    name: str
    run_id: str
    expires: float | None = None


class TagRow(Struct):
    """Finds runs by label, attribute, key or parent."""

    tag: str
    run: int


class DataRow(Struct, omit_defaults=True):
    run: int
    number: int
    version: Version
    ordinal: int
    at: float
    base: int
    """The whole version that this one's deltas start from: `number`, if this one is whole."""
    value: Raw
    """`{"value": …}`, with the document or a delta."""
    aside: bool = False
    """Published on an older line, so no delta builds on it."""


class ChunkRow(Struct):
    run: int
    stream: str
    number: int
    call: int
    execution: int
    value: Raw


class Boxed(Struct):
    """Makes a blob of a bare value."""

    value: Raw


class NodeLoad(Struct, frozen=True, array_like=True):
    runs: int = 0
    steps: int = 0
    max_steps: int = 0


class NodeRow(Struct, omit_defaults=True):
    id: str
    expires: float
    lease: float
    definitions: list[str]
    since: float = 0.0
    trial: Trial | None = None
    claims: int = 0
    """Grows whenever the node takes a run, so that an eviction which has missed that run fails its guard."""
    tallies: dict[str, int] = {}
    """What its commits have added to the numbers of finished runs; see `tallies.py`."""
    remote_steps: list[str] = []
    format: int = 1
    """Of the store, as its code knows it."""
    pauses_seen: int = 0
    """The revision of the pauses that it obeys."""
    load: NodeLoad = NodeLoad()
    pauses_missed: int = 0
    """Their revision when it joined, or came back from an eviction. No pause up to then has waited for it."""

    @property
    def may_take_runs(self) -> bool:
        return not self.was_evicted and self.pauses_seen >= self.pauses_missed

    @property
    def was_evicted(self) -> bool:
        """The stored row of an evicted node stays, with no lease, while one of its runs is locked."""
        return not self.expires and self.lease > 0  # the stand-in for a damaged row has neither

    def has_expired(self, now: float) -> bool:
        """After the clock has gone back, a lease that was last renewed in the future has ended too."""
        return self.expires <= now or self.expires > now + 2 * self.lease


class GateRow(Struct, omit_defaults=True):
    """One limit or rate, for one key."""

    name: str
    size: int
    per: float = 0.0
    """A rate's window; 0 for a limit."""
    held: int = 0
    waiting: int = 0
    arrivals: int = 0
    starts: list[float] = []
    """A rate's latest starts, on the gate's own clock."""
    pages: int = 0
    """How many rows of their own hold its earlier starts."""
    lead: float = 0.0
    """How far the gate's clock is ahead of the store's, which can go back."""
    line: str = ""
    """The name by which `set_limit` knows it."""


class PermitRow(Struct, omit_defaults=True):
    key: str
    gate: str
    run: int
    run_id: str
    entity: int
    rank: int
    arrival: int
    held: bool = False
    called: bool = False
    """It is waiting, and has been told to ask again."""
    remote: bool = False
    """Its step goes on when the run's node is lost."""


TaskName = tuple[str, int, int]


class TaskRow(Struct, omit_defaults=True):
    """One attempt at a remote step."""

    key: str
    run: int
    run_id: str
    entity: int
    step: str
    rank: int
    arrival: int
    execution: int
    call: Raw = NULL
    """It leaves the row with the claim, which keeps later writes small."""
    cleans_up: bool = False
    """Its run is being stopped, which a pause of that run does not hold."""
    rate: tuple[str, int, float, str] | None = None
    """The fields of its `Gate`."""
    owner: str | None = None
    claim: int = 0
    """The number of its owner's claim. A later run may have this `key` and `execution`, but not that too."""
    is_suspect: bool = False
    recall: str = ""
    reports: int = 0

    @property
    def name(self) -> TaskName:
        return self.key, self.execution, self.claim

    @property
    def is_stand_in(self) -> bool:
        """The stored row is damaged, and this has only what its columns say."""
        return not self.run_id


class NoteRow(Struct, omit_defaults=True):
    """A small named record outside any run: a definition, a schedule, a plugin's state."""

    kind: str
    name: str
    revision: int
    value: Raw
    due: float | None = None


class OutboxRow(Struct, omit_defaults=True):
    """An application's start, signal or both, in the outbox. The fields are `Create`'s and `Post`'s."""

    key: str
    run_id: str
    workflow: str = ""
    version: int = 0
    events: Raw = NULL
    machine: bool = False
    start_at: float | None = None
    labels: dict[str, str] = {}
    priority: int = 0
    fingerprint: str | None = None
    data: Raw = NULL
    epoch: int = 0
    message: str = ""
    body: Raw = NULL
    receipt: str | None = None
    number: int = 0
    """Its place in the outbox. The database adds it to the end of the document."""
    refusal: Answer | None = None
    refused_at: float | None = None


class Pauses(Struct, omit_defaults=True, frozen=True):
    """The pauses of workflows and steps, as `workflow_pause` and `step_pause` name them."""

    paused: dict[str, float] = {}
    """Each with the time at which it began."""
    resumed: dict[str, float] = {}
    """When each earlier pause ended."""
    waking: list[str] = []
    """The ended pauses that may still hold runs."""
    revision: int = 0


PAUSES_NOTE = ("pauses", "")
LIMIT_KIND = "limit"
"""Of the notes in which `set_limit` keeps a size for a line, in place of the code's."""
FORMAT = 2
NO_PAUSES = Pauses()
PAUSED_TAG = digest("paused")


def workflow_pause(name: str) -> str:
    return f"workflow {name}"


def step_pause(name: str) -> str:
    return f"step {name}"


def pauses_in(note: NoteRow | None) -> Pauses:
    return Pauses() if note is None else json.decode(note.value, type=Pauses)


def definition_name(workflow: str, version: int) -> str:
    return f"{workflow}@{version}"


def key_name(workflow: str, key: str) -> str:
    return digest("key", workflow, key)


def token_name(token: str, web: bool) -> str:
    return digest("webhook" if web else "hook", token)


def receipt_key(scope: str, message: str, *, hook: bool = False) -> str:
    """`scope` is a run's id, or a token's name."""
    return digest("delivery" if hook else "message", scope, message)


def birth(row: RunRow) -> tuple[int, float]:
    """Tells apart the runs that have had one id. SQLite may give a deleted run's `seq` to the next."""
    return row.seq, row.created_at


def is_parent(row: RunRow, child: RunRow) -> bool:
    """A run that took the id of a deleted parent is younger than the child."""
    return child.parent == row.id and row.seq < child.seq


def tags_of(row: RunRow) -> list[str]:
    tags = [digest("label", *pair) for pair in row.labels.items()]
    tags += [digest("attribute", *pair) for pair in row.attributes.items()]
    if row.key is not None:
        tags.append(key_name(row.workflow, row.key))
    if row.parent is not None:
        tags.append(digest("parent", row.parent))
    if row.paused or row.held:
        tags += [PAUSED_TAG, *(digest("held", name) for name in row.held)]
    return tags
