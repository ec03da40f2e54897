"""What the console reads of a store, beyond the public API."""

import contextlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure.actors.node import Node
from perdure.client import infos, search
from perdure.client.engine import engine_of
from perdure.client.filters import Filter, filter_of
from perdure.client.listing import Order
from perdure.core.errors import Error
from perdure.core.ledger import queries
from perdure.core.ledger.mail import no_run
from perdure.core.ledger.records import (
    LIMIT_KIND,
    PAUSES_NOTE,
    MailRow,
    RunRow,
    birth,
    pauses_in,
    receipt_key,
    token_name,
)
from perdure.core.ledger.tables import GATES, MAIL, RECEIPTS, RUNS, Condition, Tables
from perdure.core.messages import KINDS, MESSAGE_CONTENT
from perdure.core.status import Status
from perdure.handles import Run
from perdure.runtime import Runtime
from perdure.views import RunInfo

MAX_GATES = 2000
_MOST_IDS = 200_000
_RECENT_RUNS, _RECENT_EVENTS = 50, 200


class Unread(NamedTuple):
    """A caller's message that no worker has read yet."""

    number: int
    kind: str
    name: str | None
    at: datetime


class Progress(NamedTuple):
    """How far a run has come, at one moment."""

    birth: str
    """Tells it from the other runs that have had its id."""
    generation: int
    events: int
    messages: int
    messages_read: int
    machine: bool
    paused: bool
    """The run itself, and not its workflow or a step."""
    streams: dict[str, int]
    """How many chunks each has."""
    unread: list[Unread]
    """As many as one page of the inbox holds."""


class _RowAndInbox(queries.Query[tuple[RunRow, list[MailRow]] | None]):
    run: str

    async def answer(self, tables: Tables) -> tuple[RunRow, list[MailRow]] | None:
        for row in await tables.find(RUNS, ("id", "=", self.run)):
            if row.ending or row.inbox_head == row.inbox_read:
                return row, []
            return row, await tables.page(
                MAIL, ("run", "=", row.seq), order=("number",), size=queries.PAGE_BYTES
            )
        return None


async def progress_of(run: Run[Any]) -> Progress:
    """Raises `NotFound`."""
    node = engine_of(run).running()
    if (found := await node.storage.read(_RowAndInbox(run.id))) is None:
        raise no_run(run.id)
    row, inbox = found
    unread = [
        Unread(
            mail.number, mail.kind.value, node.codec.unpack(mail.body, MESSAGE_CONTENT).name, _time(mail.at)
        )
        for mail in inbox
        if KINDS[mail.kind].urgent
    ]
    return Progress(
        "{}-{}".format(*birth(row)), row.generation, row.head, row.inbox_head, row.inbox_read,
        row.machine, row.paused, row.streams, unread,
    )  # fmt: skip


async def has_message(run: Run[Any], id: str, token: str | None = None, *, web: bool = False) -> bool:
    """Whether a message with this id has been stored for the run, or for the hook with this token."""
    key = receipt_key(run.id, id) if token is None else receipt_key(token_name(token, web), id, hook=True)
    return bool(await engine_of(run).running().storage.read(queries.Find(RECEIPTS, [("key", "=", key)])))


async def statuses_of(holder: Runtime | Run[Any], others: Iterable[str]) -> dict[str, Status]:
    """Of those runs with these ids that its store has."""
    storage, ids = engine_of(holder).running().storage, list(others)
    rows = await storage.read(queries.Find(RUNS, [("id", "in", ids)])) if ids else []
    return {row.id: row.status for row in rows}


class Place(NamedTuple):
    """A place in a list of runs. Unlike a run's id, it stays good when that run changes or is deleted."""

    seq: int
    updated: float


async def page_of_runs(
    runtime: Runtime, filters: Mapping[str, Any], order: Order, after: Place | None, size: int
) -> tuple[list[RunInfo], Place | None]:
    """As `rt.runs`, with the `after` of the next page if there is one."""
    node = engine_of(runtime).running()
    filter, listed = filter_of(node.codec, **filters), list[tuple[RunRow, RunInfo]]()
    anchor = after and RunRow(after.seq, "", "", 0, Status.PENDING, 0.0, after.updated)
    query = search.Search(filter, node.codec, size + 1, order, anchor)
    while len(listed) <= size:
        found, shown = await infos.read(node, query)
        listed += [(row, shown[row.id]) for row in await search.having_data(node, filter, found.rows)]
        if found.last is None:
            break
        if query.after is anchor and len(listed) <= size:  # the first rows had few matches
            query = replace(query, filter=await _narrowed_by_id(node, filter))
        query = replace(query, after=found.last)
    last = listed[size - 1][0] if len(listed) > size else None
    return [info for _, info in listed[:size]], None if last is None else Place(last.seq, last.updated_at)


class _Ids(queries.Query[list[str] | None]):
    """Of all the runs that meet the conditions, or `None` if there are too many to hold."""

    where: list[Condition]

    async def answer(self, tables: Tables) -> list[str] | None:
        if sum((await tables.count(RUNS, "status", *self.where)).values()) > _MOST_IDS:
            return None
        return list(await tables.count(RUNS, "id", *self.where))


async def _narrowed_by_id(node: Node, filter: Filter) -> Filter:
    """Looks for a rare part of an id in the ids alone, which is several times quicker than reading rows."""
    if not (text := filter.id_contains) or (ids := await node.storage.read(_Ids(filter.where))) is None:
        return filter
    found = [id for id in ids if text in id]
    return filter if len(found) > search.PAGE else replace(filter, where=[*filter.where, ("id", "in", found)])


async def paused_names(runtime: Runtime) -> list[tuple[str, str, datetime]]:
    """Each pause of a "workflow" or a "step", with its name and its beginning."""
    notes = await engine_of(runtime).running().storage.read(queries.notes(PAUSES_NOTE[0]))
    paused = pauses_in(next(iter(notes), None)).paused
    return [(*each.partition(" ")[::2], _time(at)) for each, at in sorted(paused.items())]


async def recent_steps(runtime: Runtime) -> set[str]:
    """The names of the steps that runs have called lately. The store keeps no list of all steps."""
    names = set[str]()
    async for info in runtime.runs(order="updated", limit=_RECENT_RUNS):
        with contextlib.suppress(Error):  # it has been deleted, is damaged, or needs a key
            events = await runtime.get(info.id).events(last=_RECENT_EVENTS)
            names.update(event.data["name"] for event in events if event.type == "step_created")
    return names


class Line(NamedTuple):
    """A `Limit` or a `Rate` that is in use or has been resized, over all its keys."""

    name: str
    per: float
    """A rate's window in seconds, or 0."""
    size: int | None = None
    """The code's, which is known only while it is in use."""
    resized: int | None = None
    keys: int = 0
    held: int = 0
    waiting: int = 0


async def lines(runtime: Runtime) -> tuple[list[Line], bool]:
    """The longest first, and whether there were more than `MAX_GATES` keys to count."""
    storage = engine_of(runtime).running().storage
    sizes = {note.name: int(bytes(note.value)) for note in await storage.read(queries.notes(LIMIT_KIND))}
    gates = await storage.read(queries.Find(GATES, [], ("name",), limit=MAX_GATES + 1))
    found: dict[tuple[str, float], Line] = {}
    for gate in gates:
        if gate.size:  # else it is a page of a rate's earlier starts
            line = found.get(
                (gate.line, gate.per), Line(gate.line, gate.per, gate.size, sizes.get(gate.line))
            )
            found[gate.line, gate.per] = line._replace(
                keys=line.keys + 1, held=line.held + gate.held, waiting=line.waiting + gate.waiting
            )
    idle = [Line(name, 0, resized=sizes[name]) for name in sizes.keys() - {name for name, _ in found}]
    ordered = sorted([*found.values(), *idle], key=lambda line: (-line.waiting, line.name))
    return ordered, len(gates) > MAX_GATES


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
