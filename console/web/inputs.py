"""What the HTTP API takes: one type for each query string and each body."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from perdure import Status
from perdure.client.step_infos import StepStatus
from perdure.console.notation import parse_data, parse_pairs
from perdure.console.timeouts import PATIENCE
from perdure.core.checks import MAX_NAME, MAX_SECONDS, MAX_TAGS
from perdure.core.data import Bump

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
Pair = Annotated[str, Meta(pattern="=", description="`name=value`")]
Instant = Annotated[datetime, Meta(tz=True)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Position = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
PageSize = Annotated[int, Meta(ge=1, le=1000)]


class Input(Struct, forbid_unknown_fields=True):
    """A misspelt field is refused, since a filter or an id that was passed over would do harm."""


class Filter(Input):
    workflow: Name | None = None
    state: Name | None = None
    label: list[Pair] = []
    attribute: list[Pair] = []
    since: Instant | None = None
    until: Instant | None = None
    status: list[Status] = []
    finished_since: Instant | None = None
    finished_until: Instant | None = None
    id_contains: Name | None = None
    parent: Name | None = None
    error: Annotated[Name, Meta(description="The name of the error's type.")] | None = None
    paused: bool | None = None
    data: list[Annotated[str, Meta(pattern="=", description="`path=value`; the value is JSON, or text")]] = []

    def arguments(self) -> dict[str, Any]:
        return {
            "workflow": self.workflow,
            "state": self.state,
            "labels": parse_pairs(self.label, "label"),
            "attributes": parse_pairs(self.attribute, "attribute"),
            "since": self.since,
            "until": self.until,
            "status": self.status or None,
            "finished_since": self.finished_since,
            "finished_until": self.finished_until,
            "id_contains": self.id_contains,
            "parent": self.parent,
            "error": self.error,
            "paused": self.paused,
            "data": parse_data(self.data, "data"),
        }


class Listing(Filter):
    order: Literal["created", "updated"] = "created"
    limit: PageSize = 50
    after: Annotated[Name, Meta(description="The `next` of the page before.")] | None = None


class Steps(Input):
    status: StepStatus | None = None
    name: Name | None = None
    limit: PageSize = 100
    after: Annotated[Name, Meta(description="The `next` of the page before.")] | None = None


class Excerpt(Input):
    after: Annotated[Position, Meta(description="The `next` of the page before.")] = 0
    limit: PageSize = 1000


class Waiting(Input):
    timeout: Annotated[float, Meta(ge=0, le=300, description="Seconds to wait for the ending.")] = 0


class Version(Input):
    version: Annotated[str, Meta(pattern=r"^(latest|[0-9]{1,9}(\.[0-9]{1,9}){0,2})$")] = "latest"


class Recent(Input):
    last: PageSize = 100


class Resume(Input):
    start: Annotated[Position, Meta(description="The first index. `Last-Event-ID` overrides it.")] = 0


class Start(Input):
    """A machine takes one argument, its first data. `delay` and `timeout` are in seconds."""

    workflow: Name
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    id: Name | None = None
    key: Name | None = None
    labels: Annotated[dict[Name, Annotated[str, Meta(max_length=MAX_NAME)]], Meta(max_length=MAX_TAGS)] = {}
    delay: Seconds | None = None
    at: Instant | None = None
    priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None
    timeout: Annotated[float, Meta(gt=0, le=MAX_SECONDS)] | None = None


class Signal(Input):
    """A repeated `id` has no effect."""

    name: Name
    payload: Any = None
    id: Name | None = None


class Ask(Input):
    """A repeated `id` gets the first answer."""

    name: Name
    payload: Any = None
    id: Name | None = None
    timeout: Annotated[float, Meta(gt=0, le=300, description="Seconds to wait.")] = PATIENCE


class Delivery(Input):
    """A repeated `id` has no effect."""

    token: Name
    payload: Any = None
    id: Name | None = None


class Send(Input):
    """`queue` waits in line while the machine is busy. Without `wait`, it answers once it is accepted."""

    name: Name
    payload: Any = None
    wait: bool = True
    queue: bool = False
    id: Name | None = None


class Update(Input):
    """`delta` is a JSON Merge Patch."""

    delta: dict[str, Any]
    bump: Bump = "none"
    wait: bool = True
    id: Name | None = None


class Publish(Input):
    """A whole document. A version from an older line does not become the latest."""

    version: Annotated[str, Meta(pattern=r"^[0-9]{1,9}(\.[0-9]{1,9}){2}$")]
    document: dict[str, Any]


class Fail(Input):
    """`reason` becomes the message of the run's error."""

    reason: str


class Cancel(Input):
    """`force` ends the run at once, with no clean-up."""

    reason: str | None = None
    force: bool = False


class Retry(Input):
    """`force` retries a run that ran steps in reaction to its failure, or whose begun call has changed."""

    force: bool = False


class Rewind(Input):
    """`to` is a call's id, and `keep` names steps that must not happen twice.

    Spawned runs, hook payloads and answered requests are not undone.
    """

    to: Name
    keep: list[Name] = []
    dry_run: bool = False


class Fork(Input):
    """`at` is a call's id. `id` and `version` are the new run's."""

    at: Name
    keep: list[Name] = []
    id: Name | None = None
    version: Positive | None = None


class Pause(Input):
    """Exactly one of the three."""

    workflow: Name | None = None
    step: Name | None = None
    schedule: Name | None = None

    def name(self) -> str:
        return self.workflow or self.step or self.schedule or ""


class SetLimit(Input):
    """Null restores the code's size."""

    name: Name
    n: Positive | None


class Span(Input):
    """From `start` until before `end`."""

    start: Instant
    end: Instant


class Nothing(Input):
    """Filters go in the query."""
