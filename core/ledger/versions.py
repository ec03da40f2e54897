"""Numbering a run's data versions."""

from perdure.core.data import Change, Version, bumped
from perdure.core.ledger import tables as t
from perdure.core.ledger.records import DataHead, DataRow, RunRow
from perdure.core.ledger.transaction import Transaction


def matching(run: int, version: tuple[int, ...]) -> list[t.Condition]:
    parts = zip(("major", "minor", "patch"), version, strict=False)
    return [("run", "=", run), *((column, "=", number) for column, number in parts)]


async def exists(tx: Transaction, row: RunRow, version: Version) -> bool:
    await tx.flush()
    return bool(await tx.tables.find(t.DATA, *matching(row.seq, version), limit=1))


def append(tx: Transaction, row: RunRow, change: Change) -> None:
    head = row.data
    version = change.version or bumped(None if head is None else head.version, change.bump)
    number = 1 if head is None else head.count + 1
    ordinal = head.ordinal + 1 if head is not None and version == head.version else 1
    base = number if change.whole or head is None else head.base
    if head is not None and version < head.version:
        head.count = number
    else:
        row.data = DataHead(number, number, base, version, ordinal)
    aside = row.data is head
    tx.inserts[t.DATA].append(DataRow(row.seq, number, version, ordinal, tx.now, base, change.value, aside))
