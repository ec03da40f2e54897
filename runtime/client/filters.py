"""The filters of `rt.runs`, `rt.counts` and `rt.select`: conditions for the store, and tests for the rest."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, TypeAlias, TypedDict

import msgspec

from perdure.core import checks
from perdure.core.codec import Codec, digest
from perdure.core.errors import Invalid, Unsupported
from perdure.core.ledger.records import Pauses, RunRow
from perdure.core.ledger.tables import Condition
from perdure.core.status import Status
from perdure.core.values import encode_for_receiver, without_notes
from perdure.definitions.startable import Startable
from perdure.views import pauses_on, summary_of

Statuses: TypeAlias = Status | str | Iterable[Status | str]

UNFINISHED: Condition = ("status", "in", [status.value for status in Status if not status.finished])
_TIMES: dict[str, tuple[str, Literal[">=", "<"]]] = {
    "since": ("created_at", ">="),
    "until": ("created_at", "<"),
    "finished_since": ("finished_at", ">="),
    "finished_until": ("finished_at", "<"),
}


class MoreFilters(TypedDict, total=False):
    id_contains: str | None
    parent: str | None
    error: str | None
    """The name of the type of the error that failed the run, such as "KeyError"."""
    finished_since: datetime | None
    finished_until: datetime | None
    paused: bool | None
    data: Mapping[str, object] | None
    """Values that the latest document has, each by its path, such as "address.city"."""


class Filters(MoreFilters, total=False):
    workflow: Startable | str | None
    status: Statuses | None
    labels: Mapping[str, str] | None
    attributes: Mapping[str, str] | None
    state: str | None
    since: datetime | None
    until: datetime | None


class _DataIsEncrypted(Unsupported):
    def __str__(self) -> str:
        return "an encrypted store cannot be searched by data; put what you search by in labels or attributes"


class Filter(msgspec.Struct, frozen=True):
    """The store applies `where`. The others have no column, so each row that it finds is tested here."""

    where: list[Condition]
    id_contains: str | None = None
    error: str | None = None
    paused: bool | None = None
    data: dict[str, Any] = {}

    @property
    def scans(self) -> bool:
        return bool(self.id_contains or self.error or self.data) or self.paused is not None

    def matches_row(self, row: RunRow, pauses: Pauses, codec: Codec) -> bool:
        return (
            (self.id_contains is None or self.id_contains in row.id)
            and (self.paused is None or self.paused == bool(pauses_on(row, pauses)))
            and (self.error is None or self.error == (summary_of(row, codec).error or "").partition(":")[0])
            and (row.data is not None or not self.data)
        )

    def matches_document(self, document: object) -> bool:
        return all(_has(document, path, value) for path, value in self.data.items())


def _has(found: object, path: str, value: object) -> bool:
    for key in path.split("."):
        if not isinstance(found, dict) or key not in found:
            return False
        found = found[key]
    return found == value and isinstance(found, bool) == isinstance(value, bool)


def name_of(workflow: Startable | str) -> str:
    return workflow.name if isinstance(workflow, Startable) else checks.text(workflow, "workflow")


def filter_of(codec: Codec, /, **filters: Any) -> Filter:
    """Takes `Filters`. One that is `None` or an empty mapping matches every run."""
    if unknown := filters.keys() - Filters.__optional_keys__:
        known = ", ".join(sorted(Filters.__optional_keys__))
        raise Invalid(f"there is no filter {min(unknown)!r}; the filters are {known}")
    given = {name: value for name, value in filters.items() if value is not None}
    id_contains, error = (
        checks.text(given[name], name) if name in given else None for name in ("id_contains", "error")
    )
    if not isinstance(paused := given.get("paused"), bool | None):
        raise Invalid(f"paused must be True or False, not {paused!r}")
    return Filter(_conditions(given), id_contains, error, paused, _data(given.get("data", {}), codec))


def _conditions(given: Mapping[str, Any]) -> list[Condition]:
    where: list[Condition] = []
    if "workflow" in given:
        where.append(("workflow", "=", name_of(given["workflow"])))
    if (status := given.get("status")) is not None:
        statuses = status if isinstance(status, Iterable) and not isinstance(status, str) else [status]
        where.append(("status", "in", [_status(each) for each in statuses]))
    if "error" in given:
        where.append(("status", "=", Status.FAILED.value))
    for kind in ("label", "attribute"):
        tags = checks.tags(given.get(f"{kind}s", {}), f"{kind}s")
        where += [("seq", "tagged", digest(kind, *pair)) for pair in tags.items()]
    if "parent" in given:
        where.append(("seq", "tagged", digest("parent", checks.text(given["parent"], "parent"))))
    if "state" in given:
        where.append(("state", "=", checks.text(given["state"], "state")))
    return where + [(*_TIMES[name], checks.instant(given[name], name)) for name in _TIMES if name in given]


def _status(status: object) -> str:
    try:
        return Status(str(status).strip().lower()).value
    except ValueError:
        raise Invalid(f"status must be one of {', '.join(Status)}; got {status!r}") from None


def _data(data: object, codec: Codec) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        raise Invalid(f'data must map paths to values, as {{"address.city": "Oslo"}} does; got {data!r:.100}')
    if data and codec.key_ids:
        raise _DataIsEncrypted("data", "unencrypted values")
    return {
        checks.text(path, "a path in data"): msgspec.json.decode(
            without_notes(encode_for_receiver(value, f"data[{path!r}]"))
        )
        for path, value in data.items()
    }
