"""What can be read from a store. Each query sees one moment of it."""

from collections import defaultdict
from typing import Generic, TypeVar

from msgspec import Raw, Struct

from perdure.core.checks import MAX_SECONDS
from perdure.core.ledger import lookups
from perdure.core.ledger import tables as t
from perdure.core.ledger.damage import Damaged
from perdure.core.ledger.records import (
    PAUSES_NOTE,
    ChunkRow,
    DataRow,
    LogRow,
    MailRow,
    NodeRow,
    NoteRow,
    RunRow,
)
from perdure.core.ledger.tables import Condition, R, Table, Tables
from perdure.core.values import NULL

T_co = TypeVar("T_co", covariant=True)


class Query(Struct, Generic[T_co]):
    async def answer(self, tables: Tables) -> T_co:
        raise TypeError(f"{type(self).__name__} does not say how it is answered")


class Find(Query[list[R]]):
    table: Table[R]
    where: list[Condition]
    order: tuple[str, ...] = ()
    descending: bool = False
    limit: int | None = None

    async def answer(self, tables: Tables) -> list[R]:
        return await tables.find(
            self.table, *self.where, order=self.order, descending=self.descending, limit=self.limit
        )


PAGE_BYTES = 2 * 1024 * 1024
"""Of logs, mail or chunks in one answer. A page of one row may be larger."""


class Stored(Struct):
    """What an actor needs of one run."""

    row: RunRow
    log: list[LogRow] = []
    """A workflow's whole log, a machine's since its snapshot, or the row of the ending."""
    mail: list[MailRow] = []
    data: list[DataRow] = []
    """The latest version's chain."""
    more_log: bool = False
    """The log did not fit, and is to be read by `LogPage`."""
    more_mail: bool = False
    """The rest of the inbox did not fit."""
    damage: str | None = None
    """Names a row of the run's that does not decode."""


class Load(Query[dict[str, Stored]]):
    runs: list[str]
    inbox_only: bool = False

    async def answer(self, tables: Tables) -> dict[str, Stored]:
        rows = await tables.find(t.RUNS, ("id", "in", self.runs))
        damaged: dict[int, Stored] = {}
        while True:
            found = {row.seq: Stored(row) for row in rows if row.seq not in damaged}
            try:
                await _load_mail(tables, found)
                if not self.inbox_only:
                    await _load_logs(tables, found)
                return {run.row.id: run for run in (found | damaged).values()}
            except Damaged as damage:
                if damage.run is None:
                    raise
                damaged[damage.run] = Stored(found[damage.run].row, damage=str(damage))


async def _load_mail(tables: Tables, found: dict[int, Stored]) -> None:
    """A machine keeps its requests in memory anyway, so its inbox is read whole."""
    unread = [run for run in found.values() if run.row.inbox_head > run.row.inbox_read]
    messages: list[MailRow] = []
    if machines := [run.row.seq for run in unread if run.row.machine]:
        messages += await tables.find(t.MAIL, ("run", "in", machines), order=("run", "number"))
    if workflows := [run.row.seq for run in unread if not run.row.machine]:
        messages += await tables.page(
            t.MAIL, ("run", "in", workflows), order=("run", "number"), size=PAGE_BYTES
        )
    for content in messages:
        found[content.run].mail.append(content)
    for run in unread:
        run.more_mail = not run.row.machine and (not run.mail or run.mail[-1].number < run.row.inbox_head)


async def _load_logs(tables: Tables, found: dict[int, Stored]) -> None:
    whole = []
    for seq, run in found.items():
        row = run.row
        if row.ending:
            run.log = [] if row.status.finished else await _ending(tables, row)
            continue
        if row.snapshot == NULL:
            whole.append(seq)
        elif row.head >= (first := row.recall or row.settled + 1):
            run.log = await tables.find(
                t.LOG, ("run", "=", seq), ("position", ">=", first), order=("position",)
            )
        if row.data is not None:
            run.data = await _chain(tables, seq, row.data.base, row.data.latest)
    if whole:
        for entry in await tables.page(
            t.LOG, ("run", "in", whole), order=("run", "position"), size=PAGE_BYTES
        ):
            found[entry.run].log.append(entry)
    for seq in whole:
        run = found[seq]
        if not run.log or run.log[-1].position < run.row.head:
            run.log, run.more_log = [], True


class LogPage(Query[list[LogRow] | None]):
    """The next rows of a log. `None` if the run is no longer the one that `row` shows."""

    row: RunRow
    after: int

    async def answer(self, tables: Tables) -> list[LogRow] | None:
        row, now = self.row, await _run(tables, self.row.id)
        if now is None or (now.seq, now.created_at, now.generation) != (
            row.seq,
            row.created_at,
            row.generation,
        ):
            return None
        where: list[Condition] = [
            ("run", "=", row.seq),
            ("position", ">", self.after),
            ("position", "<=", row.head),
        ]
        if page := await _page(tables, t.LOG, where, "position"):
            return page
        raise Damaged(
            f"the rows of perdure_log with run {row.seq} and a position above {self.after} are missing"
        )


class InboxPage(Query[Stored | None]):
    """The front of one run's inbox, however large its first message is."""

    run: str

    async def answer(self, tables: Tables) -> Stored | None:
        if (row := await _run(tables, self.run)) is None:
            return None
        mail = await _page(tables, t.MAIL, [("run", "=", row.seq)], "number")
        if not mail and row.inbox_head > row.inbox_read:
            raise Damaged(f"the rows of perdure_mail with run {row.seq} are missing")
        return Stored(row, mail=mail, more_mail=bool(mail) and mail[-1].number < row.inbox_head)


async def _page(tables: Tables, table: Table[R], where: list[Condition], column: str) -> list[R]:
    """It holds the first row, if there is one, even where that is larger than a page."""
    page = await tables.page(table, *where, order=(column,), size=PAGE_BYTES)
    return page or await tables.find(table, *where, order=(column,), limit=1)


async def _ending(tables: Tables, row: RunRow) -> list[LogRow]:
    where: list[Condition] = [("run", "=", row.seq), ("position", ">=", row.ending)]
    return await tables.find(t.LOG, *where, order=("position",), descending=row.is_stand_in, limit=1)


async def _chain(tables: Tables, run: int, first: int, last: int) -> list[DataRow]:
    where: list[Condition] = [("run", "=", run), ("number", ">=", first), ("number", "<=", last)]
    return await tables.find(t.DATA, *where, order=("number",))


async def _run(tables: Tables, run: str) -> RunRow | None:
    return next(iter(await tables.find(t.RUNS, ("id", "=", run))), None)


class WaitedState(Struct):
    rows: dict[str, RunRow]
    endings: dict[str, Raw]
    """For each finished run, the events among which its ending is."""
    answers: dict[str, Raw]


class WaitersQuery(Query[WaitedState]):
    runs: list[str]
    endings: set[str]
    """Those of the runs whose ending is wanted."""
    receipts: list[str]

    async def answer(self, tables: Tables) -> WaitedState:
        rows = {row.id: row for row in await tables.find(t.RUNS, ("id", "in", self.runs))}
        heard = WaitedState(rows, {}, {})
        by_position: dict[int, dict[int, RunRow]] = defaultdict(dict)
        for row in rows.values():
            if row.status.finished and row.id in self.endings:
                by_position[0 if row.is_stand_in else row.ending][row.seq] = row
        for position, ended in by_position.items():
            for entry in await tables.find(t.LOG, ("run", "in", list(ended)), ("position", "=", position)):
                heard.endings[ended.pop(entry.run).id] = entry.events
        if self.receipts:
            receipts = await tables.find(t.RECEIPTS, ("key", "in", self.receipts))
            heard.answers = {receipt.key: receipt.answer for receipt in receipts if receipt.answer != NULL}
        # This is last because it raises if it finds nothing, and Redis collects a query's searches that way.
        for ended in by_position.values():
            for row in ended.values():
                heard.endings[row.id] = (await _ending(tables, row))[0].events
        return heard


async def pauses_note(tables: Tables) -> NoteRow | None:
    return next(iter(await tables.find(t.NOTES, ("kind", "=", PAUSES_NOTE[0]))), None)


class EntriesWait(Query[bool]):
    """Whether the outbox has any to apply."""

    async def answer(self, tables: Tables) -> bool:
        return bool(await tables.find(t.OUTBOX, t.WAITING_ENTRIES, order=("number",), limit=1))


class SweepState(Struct):
    now: float
    needs_read: dict[str, int]
    """The node's runs that have something to read, each with its epoch."""
    unowned_mail: list[str]
    next_due: float | None
    nodes: list[NodeRow] = []
    next_note: float | None = None
    pauses: NoteRow | None = None
    entries_wait: bool = False


class SweepQuery(Query[SweepState]):
    """What a sweeper looks at. The `census` adds what changes seldom."""

    node: str
    definitions: list[str]
    census: bool
    saturated: bool

    async def answer(self, tables: Tables) -> SweepState:
        needs_read = await tables.find(t.RUNS, ("knock", "=", self.node))
        first = await tables.due(self.definitions, tables.now + MAX_SECONDS, 1)
        epochs = {row.id: row.epoch for row in needs_read}
        next_due = first[0].wake_at if first else None
        sweep = SweepState(tables.now, epochs, [], tables.now if first and first[0].ready else next_due)
        if self.saturated and first:
            where: list[Condition] = [("knock", "=", ""), ("definition", "in", self.definitions)]
            sweep.unowned_mail = [
                row.id for row in await tables.find(t.RUNS, *where, limit=50) if row.urgent > row.inbox_read
            ]
        if self.census:
            sweep.nodes = await tables.find(t.NODES, order=("id",))
            notes = await tables.find(t.NOTES, ("due", ">", -MAX_SECONDS), order=("due",), limit=1)
            sweep.next_note = notes[0].due if notes else None
            sweep.pauses = await pauses_note(tables)
            sweep.entries_wait = await EntriesWait().answer(tables)
        return sweep


class Listing(Query[tuple[list[RunRow], list[NodeRow]]]):
    """Runs, newest first, and the nodes that are alive."""

    where: list[Condition]
    limit: int

    async def answer(self, tables: Tables) -> tuple[list[RunRow], list[NodeRow]]:
        rows = await tables.find(t.RUNS, *self.where, order=("seq",), descending=True, limit=self.limit)
        return rows, [node for node in await tables.find(t.NODES) if node.expires > tables.now]


class Counts(Query[dict[str, int]]):
    where: list[Condition]

    async def answer(self, tables: Tables) -> dict[str, int]:
        return await tables.count(t.RUNS, "status", *self.where)


class Log(Query[Stored | None]):
    run: str
    limit: int | None = None

    async def answer(self, tables: Tables) -> Stored | None:
        if (row := await _run(tables, self.run)) is None:
            return None
        return Stored(
            row, await tables.find(t.LOG, ("run", "=", row.seq), order=("position",), limit=self.limit)
        )


class Excerpt(Query[tuple[Stored, range] | None]):
    """The positions that a reader asks for, and the rows of the log that hold them."""

    run: str
    after: int
    limit: int | None
    last: int | None
    from_start: bool
    """Whether the rows before them are needed too."""

    async def answer(self, tables: Tables) -> tuple[Stored, range] | None:
        if (row := await _run(tables, self.run)) is None:
            return None
        wanted = range(self.after + 1, row.head + 1)[: self.limit][-(self.last or row.head) :]
        if not wanted:
            return Stored(row), wanted
        mine: Condition = ("run", "=", row.seq)
        first = 1 if self.from_start else wanted[0]
        log = await tables.find(
            t.LOG, mine, ("position", ">=", first), ("position", "<", wanted[-1]), order=("position",)
        )
        log += await tables.find(t.LOG, mine, ("position", ">=", wanted[-1]), order=("position",), limit=1)
        return Stored(row, log), wanted


class Versions(Query[Stored | None]):
    """The chain of the highest version that starts with `prefix`; or without one, of the `last` few."""

    run: str
    prefix: tuple[int, ...] | None
    last: int | None = None

    async def answer(self, tables: Tables) -> Stored | None:
        if (row := await _run(tables, self.run)) is None:
            return None
        if row.data is None:
            return Stored(row)
        if self.prefix is None:
            first = 1 if self.last is None else max(1, row.data.count - self.last + 1)
            wanted = await _chain(tables, row.seq, first, row.data.count)
            return Stored(
                row, data=await _chain(tables, row.seq, min(v.base for v in wanted), first - 1) + wanted
            )
        if not self.prefix:
            return Stored(row, data=await _chain(tables, row.seq, row.data.base, row.data.latest))
        best = await lookups.data_version(tables, row.seq, self.prefix)
        return Stored(row, data=await _chain(tables, row.seq, best[0].base, best[0].number) if best else [])


class Chunks(Query[tuple[RunRow | None, list[ChunkRow]]]):
    run: str
    stream: str
    start: int

    async def answer(self, tables: Tables) -> tuple[RunRow | None, list[ChunkRow]]:
        row = await _run(tables, self.run)
        if row is None or row.streams.get(self.stream, 0) <= self.start:
            return row, []
        where: list[Condition] = [
            ("run", "=", row.seq),
            ("stream", "=", self.stream),
            ("number", ">=", self.start),
        ]
        return row, await _page(tables, t.CHUNKS, where, "number")


class Addressee(Query[tuple[str | None, bool]]):
    """The run that a delivery is for, and whether it has had this one already."""

    token: str
    receipt: str | None

    async def answer(self, tables: Tables) -> tuple[str | None, bool]:
        if self.receipt is not None and (seen := await tables.find(t.RECEIPTS, ("key", "=", self.receipt))):
            return seen[0].run_id, True
        held = await tables.find(t.NAMES, ("name", "=", self.token))
        return held[0].run_id if held else None, False


class _Notes(Find[NoteRow]):
    async def answer(self, tables: Tables) -> list[NoteRow]:
        """A damaged note has no revision. It counts as absent, and the next writer replaces it."""
        return [note for note in await super().answer(tables) if note.revision]


def notes(kind: str, name: str | None = None) -> Find[NoteRow]:
    where: list[Condition] = [("kind", "=", kind)]
    return _Notes(t.NOTES, where if name is None else [*where, ("name", "=", name)], ("name",))
