"""`rt.stats` and `rt.nodes`. They read the tallies of finished runs, and never those runs themselves."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from perdure.actors.node import Node
from perdure.client.filters import UNFINISHED
from perdure.core.ledger.queries import Find, Listing, Query, pauses_note
from perdure.core.ledger.records import Pauses, pauses_in, workflow_pause
from perdure.core.ledger.tables import NODES, OUTBOX, PERMITS, RUNS, Condition, Tables
from perdure.core.ledger.tallies import Finished
from perdure.core.status import Status

_WAITERS_AT_ONCE = 5000


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkflowStats:
    """The runs of one workflow or machine, over all its versions."""

    counts: dict[Status, int]
    due: int
    """Those that need a worker now, and that none has taken."""
    oldest_due_age: float
    """For how many seconds the first of those has been due, or 0."""
    in_line: int
    """Those that wait at a `Limit` or a `Rate`."""
    unserved: int
    """The unfinished ones whose version no live node has."""
    refused_entries: int
    """Starts and signals from `within` that the store has refused. One for no run counts under no name."""
    paused: bool
    """The workflow itself is paused."""


@dataclass(frozen=True, kw_only=True, slots=True)
class NodeInfo:
    """A live worker. Its load is as of its last beat."""

    id: str
    definitions: tuple[str, ...]
    """Each as in "order@2"."""
    remote_steps: tuple[str, ...]
    loaded_runs: int
    running_steps: int
    max_steps: int
    started_at: datetime
    last_beat: datetime
    """When it last renewed its lease."""


class _Moment(NamedTuple):
    finished: dict[tuple[str, str], int]
    unfinished: dict[Status, dict[str, int]]
    due: dict[str, int]
    served: set[str]
    pauses: Pauses
    refused: dict[str, int]


class _Counts(Query[_Moment]):
    """It groups by definition. Grouping by workflow would tempt a database to walk that column's index."""

    async def answer(self, tables: Tables) -> _Moment:
        return _Moment(
            await Finished().answer(tables),
            {
                status: await tables.count(RUNS, "definition", ("status", "=", status.value))
                for status in Status
                if not status.finished
            },
            await tables.count(RUNS, "definition", UNFINISHED, ("due", "<=", tables.now)),
            {
                name
                for node in await tables.find(NODES)
                if node.expires > tables.now
                for name in node.definitions
            },
            pauses_in(await pauses_note(tables)),
            await tables.count(OUTBOX, "workflow", ("refused_at", ">=", 0.0)),
        )


class _OldestDueAge(Query[float]):
    definition: str

    async def answer(self, tables: Tables) -> float:
        """The `due` column has all ready runs before all timers, so the first of each is looked at."""
        where: list[Condition] = [("definition", "=", self.definition), UNFINISHED, ("due", "<=", tables.now)]
        rows = await tables.find(RUNS, *where, order=("due",), limit=1)
        rows += await tables.find(RUNS, *where, ("due", ">=", 0.0), order=("due",), limit=1)
        return max([0.0, *(tables.now - row.wake_at for row in rows if row.wake_at and not row.is_stand_in)])


class _Definitions(Query[dict[str, int]]):
    runs: list[int]

    async def answer(self, tables: Tables) -> dict[str, int]:
        return await tables.count(RUNS, "definition", ("seq", "in", self.runs))


async def _in_line(node: Node) -> Counter[str]:
    """By definition."""
    found, after = Counter[str](), 0
    while waiters := await node.storage.read(
        Find(PERMITS, [("run", ">", after), ("queue", ">", "")], ("run",), limit=_WAITERS_AT_ONCE)
    ):
        found.update(await node.storage.read(_Definitions(sorted({each.run for each in waiters}))))
        after = waiters[-1].run
    return found


async def workflow_stats(node: Node) -> dict[str, WorkflowStats]:
    moment, in_line = await node.storage.read(_Counts()), await _in_line(node)
    ages = {name: await node.storage.read(_OldestDueAge(name)) for name in moment.due}
    versions: dict[str, list[str]] = defaultdict(list, {workflow: [] for workflow, _ in moment.finished})
    versions |= {workflow: [] for workflow in moment.refused}
    for name in moment.served.union(*moment.unfinished.values()):
        versions[name.rpartition("@")[0]].append(name)

    def shown(workflow: str, names: list[str]) -> WorkflowStats:
        counts = {status: moment.finished.get((workflow, status.value), 0) for status in Status}
        counts |= {status: sum(by.get(name, 0) for name in names) for status, by in moment.unfinished.items()}
        unserved = set(names) - moment.served
        return WorkflowStats(
            counts=counts,
            due=sum(moment.due.get(name, 0) for name in names),
            oldest_due_age=max((ages.get(name, 0.0) for name in names), default=0.0),
            in_line=sum(in_line[name] for name in names),
            unserved=sum(by.get(name, 0) for by in moment.unfinished.values() for name in unserved),
            refused_entries=moment.refused.get(workflow, 0),
            paused=workflow_pause(workflow) in moment.pauses.paused,
        )

    return {workflow: shown(workflow, versions[workflow]) for workflow in sorted(versions)}


async def live_nodes(node: Node) -> list[NodeInfo]:
    _, live = await node.storage.read(Listing([], 0))
    return [
        NodeInfo(
            id=row.id,
            definitions=tuple(sorted(row.definitions)),
            remote_steps=tuple(sorted(row.remote_steps)),
            loaded_runs=(load := node.load() if row.id == node.id else row.load).runs,
            running_steps=load.steps,
            max_steps=load.max_steps,
            started_at=datetime.fromtimestamp(row.since, UTC),
            last_beat=datetime.fromtimestamp(row.expires - row.lease, UTC),
        )
        for row in sorted(live, key=lambda row: row.id)
    ]
