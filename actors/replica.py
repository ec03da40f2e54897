"""A run's state in memory, rebuilt from what the store holds: its behaviour, its effects, its document."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import msgspec
from msgspec import Raw

from perdure.actors.behaviour import Command, Definition, Origin
from perdure.actors.effects import Effects, Open
from perdure.core import history
from perdure.core.codec import Codec
from perdure.core.data import OBJECT, Document, Json, merge
from perdure.core.events import EVENTS, Event, RunRetried
from perdure.core.history import Entry
from perdure.core.ledger.queries import Stored
from perdure.core.ledger.records import Boxed, DataRow, LogRow
from perdure.core.values import NULL

T = TypeVar("T")

SLICE = 2000
"""Events replayed before the loop is given back, so that a long log does not cost the node its lease."""
BOXED = msgspec.json.Decoder(Boxed)


class Snapshot(msgspec.Struct):
    effects: Open
    behaviour: Raw


_SNAPSHOT = msgspec.json.Decoder(Snapshot)


def events_of(rows: Sequence[LogRow], codec: Codec) -> list[Event]:
    return [event for row in rows for event in codec.unpack(row.events, EVENTS)]


def documents(rows: Sequence[DataRow], codec: Codec) -> Iterator[tuple[DataRow, Json]]:
    """Each version of a chain, whole. They share their unchanged parts."""
    latest: Json = {}
    for row in rows:
        value = OBJECT.decode(codec.unpack(row.value, BOXED).value)
        if row.base != row.number:
            value = merge(latest, value)
        if not row.aside:
            latest = value
        yield row, value


def document_of(rows: Sequence[DataRow], codec: Codec) -> Document:
    """The last version of a chain, at a cost that is linear in its deltas."""
    document = Document()
    for row in rows:
        value, aside = codec.unpack(row.value, BOXED).value, row.aside and row is not rows[-1]
        document.load(value, row.version, whole=row.base == row.number, aside=aside)
    return document


class Replica:
    """Call it from a loop callback: from Python 3.14, a body cannot run inside another task."""

    __slots__ = ("_unapplied", "at", "behaviour", "document", "effects", "head", "retried")

    def __init__(self, definition: Definition, stored: Stored, codec: Codec) -> None:
        row, events = stored.row, events_of(stored.log, codec)
        snapshot = None if row.snapshot == NULL else codec.unpack(row.snapshot, _SNAPSHOT)
        entries: list[Entry]
        recalled: list[Entry] = []
        if snapshot:
            entries = list(enumerate(events, row.head - len(events) + 1))
            before = len(events) - (row.head - row.settled)
            recalled, entries = entries[:before], entries[before:]
        else:
            entries = history.effective(events)
        self.head = row.head
        """The position of the last event applied, once the replay has ended."""
        self.at = events[-1].at if events else 0.0
        self.retried = RunRetried in map(type, events[len(events) - (row.head - row.settled) :])
        self.effects = Effects(snapshot.effects if snapshot else None)
        self.document = document_of(stored.data, codec)
        state = snapshot.behaviour if snapshot else None
        origin = Origin(row.id, row.parent, self.document, entries, row.settled, state, recalled)
        self.behaviour = definition._behave(origin)
        self._unapplied = iter(entries)

    def replay(self) -> bool:
        """Applies a slice of the stored events, and says whether that was the last. Raises `Divergence`."""
        count = 0
        for position, event in islice(self._unapplied, SLICE):
            count += 1
            if self.behaviour.apply(event, position):
                self.effects.absorb(event)
        if count < SLICE:
            self._unapplied = iter(())
        return count < SLICE

    def apply(self, event: Event) -> None:
        """Applies the next event."""
        self.head += 1
        if self.behaviour.apply(event, self.head):
            self.effects.absorb(event)

    def snapshot(self, codec: Codec) -> Raw:
        state = self.behaviour.snapshot()
        return NULL if state is None else codec.pack(Snapshot(self.effects.open, state))


async def dry_run(definition: Definition, stored: Stored, codec: Codec) -> Sequence[Command]:
    """Replays a run and returns what it would do next, doing none of it. Raises `Divergence`."""
    replica = await _in_callback(lambda: Replica(definition, stored, codec))
    try:
        while not await _in_callback(replica.replay):
            pass
        return await _in_callback(lambda: replica.behaviour.commands(last=True))
    finally:
        await _in_callback(replica.behaviour.close)


async def _in_callback(function: Callable[[], T]) -> T:
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def call() -> None:
        if not future.cancelled():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    asyncio.get_running_loop().call_soon(call)
    return await future
