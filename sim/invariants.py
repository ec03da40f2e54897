"""The rules that any store's contents must obey. They apply to a real store as they do to the simulated one:

violations = list(check(await store.read(Everything())))
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from perdure.core.codec import Codec
from perdure.core.ledger import tables as t
from perdure.core.ledger import tallies
from perdure.core.ledger.queries import Query, Stored, pauses_note
from perdure.core.ledger.records import (
    NO_PAUSES,
    DataRow,
    GateRow,
    NameRow,
    Pauses,
    PermitRow,
    RunRow,
    pauses_in,
)
from perdure.core.log import packing
from perdure.core.log.events import type_name
from perdure.core.status import Status
from perdure.sim.fold import Fold
from perdure.sim.trace import Violation


class Contents(Struct):
    now: float
    runs: list[Stored]
    """Each with its whole log, its inbox and all its data versions."""
    names: list[NameRow]
    gates: list[GateRow] = []
    permits: list[PermitRow] = []
    leftovers: list[tuple[str, int]] = []
    """The table and the run's `seq`, for rows whose run is not in the store."""
    pauses: Pauses = NO_PAUSES
    finished: dict[tuple[str, str], int] = {}
    """What the store's tallies say, by workflow and status."""


class Everything(Query[Contents]):
    async def answer(self, tables: t.Tables) -> Contents:
        runs = {row.seq: Stored(row) for row in await tables.find(t.RUNS, order=("seq",))}
        leftovers: set[tuple[str, int]] = set()

        async def rows_of(table: t.Table[Any], *order: str) -> list[Any]:
            rows = await tables.find(table, order=order)
            leftovers.update((table.name, row.run) for row in rows if row.run not in runs)
            return [row for row in rows if row.run in runs]

        for entry in await rows_of(t.LOG, "run", "position"):
            runs[entry.run].log.append(entry)
        for mail in await rows_of(t.MAIL, "run", "number"):
            runs[mail.run].mail.append(mail)
        for version in await rows_of(t.DATA, "run", "number"):
            runs[version.run].data.append(version)
        for table in (t.RECEIPTS, t.CHUNKS, t.TAGS, t.TASKS):
            await rows_of(table)
        names, gates, permits = (
            await tables.find(t.NAMES),
            await tables.find(t.GATES),
            await rows_of(t.PERMITS),
        )
        contents = Contents(tables.now, list(runs.values()), names, gates, permits, sorted(leftovers))
        contents.pauses = pauses_in(await pauses_note(tables))
        contents.finished = await tallies.Finished().answer(tables)
        return contents


def label(row: RunRow) -> str:
    return f"{row.workflow}#{row.seq}"


def check(
    contents: Contents, codec: Codec | None = None, *, fence: bool = True, at_rest: bool = True
) -> Iterator[Violation]:
    """With `at_rest`, nothing may be busy or owed. Without the `fence`, a log may hold copies."""
    holders: dict[tuple[str, bool], list[str]] = defaultdict(list)
    permits: dict[int, list[PermitRow]] = defaultdict(list)
    for permit in contents.permits:
        permits[permit.run].append(permit)
    for run in contents.runs:
        row, fold, name = run.row, Fold(run.row.machine), label(run.row)
        for rule, detail in _read(run, fold, codec or Codec(), fence):
            yield Violation(rule, f"{name}: {detail}")
        if fence or at_rest:
            for detail in fold.differences(row, contents.now):
                yield Violation("row", f"{name}: {detail}")
            for entity, token in fold.tokens.items():
                holders[token, fold.open[entity].web].append(name)
        for detail in _versions(row, run.data):
            yield Violation("data", f"{name}: {detail}")
        for detail in _permits(row, fold, permits[row.seq]) if fence or at_rest else ():
            yield Violation("limit", f"{name}: {detail}")
        if at_rest and (owed := unrest(row, contents.now)):
            yield Violation("rest", f"{name} {owed}")
        for pause in row.held:
            if pause not in contents.pauses.paused and (at_rest or pause not in contents.pauses.waking):
                yield Violation("pause", f"{name} is left asleep, though {pause} has been resumed")
    counted = Counter((run.row.workflow, str(run.row.status)) for run in contents.runs if run.row.finished_at)
    for workflow, status in sorted(counted.keys() | contents.finished.keys()):
        if (tally := contents.finished.get((workflow, status), 0)) != (count := counted[workflow, status]):
            yield Violation("tally", f"{count} runs of {workflow} are {status}, but the tally says {tally}")
    for (token, _), runs in holders.items():
        if len(runs) > 1:
            yield Violation("token", f"{token!r} is held by {' and '.join(runs)}")
    claimed = {name: run.row.id for run in contents.runs for name in run.row.names}
    if claimed != {each.name: each.run_id for each in contents.names if each.expires is None}:
        yield Violation("token", "the table of tokens and keys differs from what the runs say that they hold")
    places = Counter((permit.gate, permit.held) for permit in contents.permits)
    for gate in contents.gates:
        if (found := (places[gate.name, True], places[gate.name, False])) != (gate.held, gate.waiting):
            detail = f"a gate counts {gate.held} holders and {gate.waiting} waiters, but has {found}"
            yield Violation("limit", detail)
    for table, seq in contents.leftovers:
        yield Violation("identity", f"the table {table} has rows of run #{seq}, which was deleted")


def unrest(row: RunRow, now: float) -> str | None:
    """Why the run is not at rest."""
    if row.wake_at is not None and row.wake_at <= now:
        return "is owed to an observer" if row.status.finished else "is due, and nobody serves it"
    if not row.status.finished and row.inbox_head > row.inbox_read:
        return "has unread mail"
    if row.status is Status.BUSY and not (row.machine and (row.gated or row.paused or row.held)):
        return "is still busy"
    return None


def _read(run: Stored, fold: Fold, codec: Codec, fence: bool) -> Iterator[tuple[str, str]]:
    for entry in run.log:
        for event in packing.unpack(entry.events, codec):
            if fold.add(event) and fence:
                yield (
                    "duplicate",
                    f"{type_name(event)} at position {fold.length} is a copy, despite the fence",
                )
        if entry.position != fold.length:
            yield "positions", f"event number {fold.length} has the position {entry.position}"
    if run.row.head != fold.length:
        yield "positions", f"its head is {run.row.head}, but its log has {fold.length} events"
    numbers = [mail.number for mail in run.mail]
    if numbers != list(range(run.row.inbox_read + 1, run.row.inbox_head + 1)):
        yield (
            "mail",
            f"it has read {run.row.inbox_read} of {run.row.inbox_head}, but its inbox holds {numbers}",
        )
    for problem in fold.problems:
        yield "life cycle", problem


def _permits(row: RunRow, fold: Fold, permits: Sequence[PermitRow]) -> Iterator[str]:
    for permit in permits:
        what = "a permit" if permit.held else "a place in line"
        if row.status.finished:
            yield f"it has ended, and still has {what}"
        elif permit.entity > 0 and permit.entity not in fold.open:
            yield f"its step #{permit.entity} has ended, and still has {what}"


def _versions(row: RunRow, versions: Sequence[DataRow]) -> Iterator[str]:
    count = 0 if row.data is None else row.data.count
    if (numbers := [each.number for each in versions]) != list(range(1, count + 1)):
        yield f"it counts {count} versions, but has those numbered {numbers}"
    ordinals: dict[object, list[int]] = defaultdict(list)
    for each in versions:
        ordinals[each.version].append(each.ordinal)
    for version, found in ordinals.items():
        if found != list(range(1, len(found) + 1)):
            yield f"version {version} has the ordinals {found}"
    highest = max(versions, key=lambda each: (each.version, each.ordinal), default=None)
    if highest is not None and row.data is not None and row.data.latest != highest.number:
        yield f"its latest version is number {row.data.latest}, but the highest is number {highest.number}"
