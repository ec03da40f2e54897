"""What a script can do to the store: hold a commit before or after its effect, and hide an event."""

import asyncio
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

import attrs
from msgspec import Raw

from perdure.core.codec import Codec
from perdure.core.errors import Invalid
from perdure.core.ledger import requests as q
from perdure.core.ledger.queries import Stored
from perdure.core.log import events as ev
from perdure.core.log import packing
from perdure.core.messages import MESSAGE_CONTENT, Kind
from perdure.core.values import NULL
from perdure.handles import Run
from perdure.sim.database import Database

N = TypeVar("N")

_WRITES = {
    q.ClaimRuns: "claim",
    q.Release: "release",
    q.Delete: "delete",
    q.ForceCancel: "run_cancelled",
}
EVENT_TYPES = frozenset(str(kind.__struct_config__.tag) for kind in ev.RULES)
_KNOWN = EVENT_TYPES | {*Kind, *_WRITES.values(), "pause", "resume"}
_NAMED_MAIL = (Kind.SIGNAL, Kind.SEND)


def _known(event: str) -> str:
    if event not in _KNOWN:
        raise Invalid(
            f"{event!r} is no event type, kind of mail, 'claim', 'release', 'delete', 'pause' or 'resume'"
        )
    return event


@attrs.frozen
class Pattern:
    """An event type, a kind of mail, or a write such as `claim`; perhaps of one run, step or signal."""

    event: str = attrs.field(converter=_known)
    name: str | None = None
    run: str | None = None

    @classmethod
    def of(cls, event: str, name: str | None, run: Run[Any] | None) -> Self:
        """From a script's arguments."""
        if not isinstance(name, str | None):
            raise Invalid(f"name must be a step's or a signal's name, as a string, not {name!r}")
        if not isinstance(run, Run | None):
            raise Invalid(f"run must be a run's handle, as world.get(id) gives, not {run!r}")
        return cls(event, name, None if run is None else run.id)

    def __str__(self) -> str:
        return self.event if self.name is None else f"{self.event} of {self.name}"

    def fits(self, run: str, event: ev.Event, log: Sequence[ev.Event]) -> bool:
        """`log` holds the event that made the entity, which has its name."""
        if ev.type_name(event) != self.event or self.run not in (None, run):
            return False
        named = [each for each in log if each.entity == event.entity] if event.entity else []
        return self.name is None or any(getattr(each, "name", None) == self.name for each in (event, *named))

    def fits_mail(self, kind: str, body: Raw, codec: Codec) -> bool:
        if kind != self.event or self.name is None:
            return kind == self.event
        return kind in _NAMED_MAIL and body != NULL and codec.unpack(body, MESSAGE_CONTENT).name == self.name

    def is_in(self, requests: Sequence[q.Request[Any]], database: Database) -> bool:
        for request in requests:
            run = getattr(request, "run", None) or getattr(request, "id", "")
            if isinstance(request, q.Append | q.Create):
                events = list(_events(request, database.codec))
                log = database.lives[run].events + events if run in database.lives else events
                if any(self.fits(run, event, log) for event in events):
                    return True
                continue
            if isinstance(request, q.Post):
                fits = self.fits_mail(request.kind, request.body, database.codec)
            elif isinstance(request, q.RetryRun):
                [event] = packing.unpack(request.runs[-1].events, database.codec)
                fits = ev.type_name(event) == self.event
            elif isinstance(request, q.PauseRun | q.PauseName):
                fits = self.event == ("pause" if request.paused else "resume")
            else:
                fits = _WRITES.get(type(request)) == self.event
            if fits and (not run or self.run in (None, run)):
                return True
        return False


def _events(request: q.Append | q.Create, codec: Codec) -> Iterator[ev.Event]:
    if isinstance(request, q.Create):
        blobs = [request.events]
    else:
        extras = request.extras or q.Extras()
        blobs = [blob for _, blob in request.entries] + [ask.won for ask in extras.permit_requests]
        blobs += [blob for claim in extras.claims for blob in (claim.won, claim.lost)]
    for blob in blobs:
        yield from packing.unpack(blob, codec)


class Hold(Generic[N]):
    """Stops the first commit that fits, and with it that node's later ones. Await it to know that it has.

    Awaiting gives the node that is held, or `None` for the scenario's own client.
    """

    def __init__(
        self, pattern: Pattern, after: bool, only: str | None, skip: int, node_named: Callable[[str], N]
    ) -> None:
        self.pattern, self.after, self.only, self.skip = pattern, after, only, skip
        self._node_named = node_named
        self.reached: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.released = False
        self._gate: asyncio.Future[None] | None = None

    def __str__(self) -> str:
        writer = "a writer" if self.only is None else self.only
        return f"the hold of {writer} {'after' if self.after else 'before'} {self.pattern}"

    def __await__(self) -> Generator[Any, None, N]:
        return self._node_named((yield from asyncio.shield(self.reached).__await__()))

    def release(self) -> None:
        self.released = True
        if self._gate is not None and not self._gate.done():
            self._gate.set_result(None)

    def catches(
        self, writer: str, after: bool, requests: Sequence[q.Request[Any]], database: Database
    ) -> bool:
        if self.reached.done() or self.released or after != self.after or self.only not in (None, writer):
            return False
        if not self.pattern.is_in(requests, database):
            return False
        self.skip -= 1
        return self.skip < 0

    async def keep(self, writer: str) -> None:
        self._gate = asyncio.get_running_loop().create_future()
        self.reached.set_result(writer)
        await self._gate


class Veil:
    """Hides an event or a message from one node's loads, until it is lifted or the node's write is stale.

    On the append-only log all that follows is hidden too, as every read is a prefix. The mint-ordered log
    leaves a hole.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.lifted = False
        self.reads = 0
        """How many loads it has changed."""

    def lift(self) -> None:
        self.lifted = True

    def cover(self, stored: Stored, database: Database) -> None:
        row, pattern = stored.row, self.pattern
        if self.lifted or row.ending or pattern.run not in (None, row.id):
            return
        log = [event for entry in stored.log for event in packing.unpack(entry.events, database.codec)]
        cut = next((index for index, event in enumerate(log) if pattern.fits(row.id, event, log)), None)
        fitting = [pattern.fits_mail(mail.kind, mail.body, database.codec) for mail in stored.mail]
        hidden = fitting.index(True) if any(fitting) else None
        if cut is not None and database.mint_ordered:
            database.show(stored, log[:cut] + log[cut + 1 :])
        elif cut is not None:
            database.show(stored, log[:cut])
            row.head, row.turn, row.settled = cut, row.turn - 1, min(row.settled, cut)
        elif hidden is not None:
            row.inbox_head, row.needs_read = row.inbox_read + hidden, hidden > 0
            del stored.mail[hidden:]
        else:
            return
        self.reads += 1
