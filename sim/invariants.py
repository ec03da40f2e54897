"""The rules that any store's contents must obey. They apply to a real store as they do to the simulated one:

violations = list(check(await store.read(Everything())))
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from perdure.core.codec import Codec
from perdure.core.events import EVENTS, type_name
from perdure.core.ledger import tables as t
from perdure.core.ledger.queries import Query, Stored
from perdure.core.ledger.records import DataRow, NameRow, RunRow
from perdure.core.status import Status
from perdure.sim.fold import Fold
from perdure.sim.trace import Violation


class Contents(Struct):
    now: float
    runs: list[Stored]
    """Each with its whole log, its inbox and all its data versions."""
    names: list[NameRow]


class Everything(Query[Contents]):
    async def answer(self, tables: t.Tables) -> Contents:
        runs = {row.seq: Stored(row) for row in await tables.find(t.RUNS, order=("seq",))}
        for entry in await tables.find(t.LOG, order=("run", "position")):
            runs[entry.run].log.append(entry)
        for letter in await tables.find(t.MAIL, order=("run", "number")):
            runs[letter.run].mail.append(letter)
        for version in await tables.find(t.DATA, order=("run", "number")):
            runs[version.run].data.append(version)
        return Contents(tables.now, list(runs.values()), await tables.find(t.NAMES))


def label(row: RunRow) -> str:
    return f"{row.workflow}#{row.seq}"


def check(
    contents: Contents, codec: Codec | None = None, *, fence: bool = True, at_rest: bool = True
) -> Iterator[Violation]:
    """With `at_rest`, nothing may be busy or owed. Without the `fence`, a log may hold copies."""
    holders: dict[tuple[str, bool], list[str]] = defaultdict(list)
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
        if at_rest and (owed := unrest(row, contents.now)):
            yield Violation("rest", f"{name} {owed}")
    for (token, _), runs in holders.items():
        if len(runs) > 1:
            yield Violation("token", f"{token!r} is held by {' and '.join(runs)}")
    claimed = {name: run.row.id for run in contents.runs for name in run.row.names}
    if claimed != {each.name: each.run_id for each in contents.names if each.expires is None}:
        yield Violation("token", "the table of tokens and keys differs from what the runs say that they hold")


def unrest(row: RunRow, now: float) -> str | None:
    """Why the run is not at rest."""
    if row.wake_at is not None and row.wake_at <= now:
        return "is owed to an observer" if row.status.finished else "is due, and nobody serves it"
    if not row.status.finished and row.mailed > row.taken:
        return "has unread mail"
    if row.status is Status.BUSY and not (row.machine and row.gated):
        return "is still busy"
    return None


def _read(run: Stored, fold: Fold, codec: Codec, fence: bool) -> Iterator[tuple[str, str]]:
    for entry in run.log:
        for event in codec.unpack(entry.events, EVENTS):
            if fold.add(event) and fence:
                yield (
                    "duplicate",
                    f"{type_name(event)} at position {fold.length} is a copy, despite the fence",
                )
        if entry.position != fold.length:
            yield "positions", f"event number {fold.length} has the position {entry.position}"
    if run.row.head != fold.length:
        yield "positions", f"its head is {run.row.head}, but its log has {fold.length} events"
    numbers = [letter.number for letter in run.mail]
    if numbers != list(range(run.row.taken + 1, run.row.mailed + 1)):
        yield (
            "mail",
            f"it has read {run.row.taken} of {run.row.mailed} letters, but its inbox holds {numbers}",
        )
    for problem in fold.problems:
        yield "life cycle", problem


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
