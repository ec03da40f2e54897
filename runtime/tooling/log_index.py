"""Where in a run's log each step, child, wait, hook, signal and state is, so that a few can be shown.

It reads the log once. Steps and children have the status that `run.steps()` gives them.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from perdure.client import logs, step_infos
from perdure.client.engine import engine_of
from perdure.client.step_infos import StepInfo
from perdure.core.codec import Codec
from perdure.core.ledger.damage import UNREADABLE
from perdure.core.ledger.mail import no_run
from perdure.core.ledger.queries import Find
from perdure.core.ledger.records import LogRow, RunRow
from perdure.core.ledger.tables import RUNS
from perdure.core.log import events as ev
from perdure.core.log import history
from perdure.core.log.history import Entry
from perdure.core.run.replay import entries_of, events_of
from perdure.handles import Run

MAX_INDEXED = 150_000
"""Of a longer log, only this many of the last events are read."""
_SMALL_EVENT = 500
"""Values are dropped from a row whose events have more bytes each. Dropping all would take longer."""
_WITHOUT_ENTITY = {ev.HookReceived: "signal", ev.RequestReceived: "request", ev.StateEntered: "state"}
_SEARCHED = "name", "workflow", "id", "token", "state", "args", "payload", "result", "error"
_FIELDS = {kind: [name for name in _SEARCHED if name in kind.__struct_fields__] for kind in ev.RULES}


class Item(NamedTuple):
    id: str
    """Its entity, such as "step-3". What has none goes by its event's position, as in "state-12"."""
    positions: list[int]
    """Of its events. A state also has the event that began the next."""
    call: StepInfo | None
    """For a step or a child, without its values."""


class LogIndex:
    """An item's key is its entity, or else minus the position of its event."""

    def __init__(self, row: RunRow, entries: list[Entry], matches: set[int] | None) -> None:
        self.first = entries[0][0] if entries else 1
        self._entries, self._matches = entries, matches
        self._positions: dict[int, list[int]] = {}
        self.turning_points: list[int] = []
        """The positions of the run's endings, retries and rewinds."""
        self.ending = row.ending
        self.stop_request = 0
        """The position of the request to stop that the run is cleaning up for, or 0."""
        self._rejections: dict[str, int] = {}
        self._has_hooks = False
        effective = history.Effective(self._scan()).of(entries)
        self._calls = step_infos.calls_in(effective, ended=row.status.finished)
        self.open_hooks = _open_hooks(effective) if self._has_hooks and not row.ending else []
        """For each, the position at which it was made, and whether it is a webhook."""
        if effective is not entries:
            kept = {event.entity for _, event in effective}
            self._positions = {key: at for key, at in self._positions.items() if key < 0 or key in kept}

    def _scan(self) -> history.Landmarks:
        landmarks, positions, state = history.Landmarks(), self._positions, list[int]()
        for position, event in self._entries:
            if (known := positions.get(event.entity)) is not None:
                known.append(position)
            elif (kind := type(event)) in ev.CREATIONS:
                positions[event.entity] = [position]
                self._has_hooks |= kind is ev.HookCreated
            elif kind in _WITHOUT_ENTITY and not event.entity:
                positions[-position] = [position]
                if kind is ev.StateEntered:
                    state.append(position)
                    state = positions[-position]
            elif isinstance(event, ev.PayloadRejected):
                self._rejections[event.message] = position
            elif kind is ev.StopRequested:
                self.stop_request = position
            elif kind in ev.ENDINGS or isinstance(event, ev.RunRetried):
                self.turning_points.append(position)
                self.stop_request = 0
                if isinstance(event, ev.RunRetried):  # its `aside` may name calls from before `first`
                    landmarks.retries.append((position, replace(event, aside=[])))
        return landmarks

    def keys(self, *statuses: str) -> list[int]:
        """Oldest first: the items that match the search, and of those the calls with one of the statuses."""
        keys: Iterable[int] = self._positions
        if statuses:
            keys = (key for key, call in self._calls.items() if call.status in statuses)
        return [key for key in keys if self._matches is None or key in self._matches]

    def statuses(self) -> list[str]:
        """Of every step and child."""
        return [call.status for call in self._calls.values()]

    def item(self, key: int) -> Item:
        positions, call = self._positions[key], self._calls.get(key)
        event = self._event(positions[0])
        id = ev.entity_name(event) if key > 0 else f"{_WITHOUT_ENTITY[type(event)]}-{-key}"
        return Item(id, positions, None if call is None else call.info)

    def rejections(self, positions: Iterable[int]) -> set[int]:
        """The positions of the events that reject the payloads at these."""
        received = (event for event in map(self._event, positions) if isinstance(event, ev.HookReceived))
        return {self._rejections[each.message] for each in received if each.message in self._rejections}

    def culprit(self) -> int | None:
        """The call whose failure has failed the run."""
        ending = self._event(self.ending) if self.ending >= self.first else None
        if not isinstance(ending, ev.RunFailed) or ending.setback is None:
            return None
        failed = (key for key, call in self._calls.items() if call.status == "failed")
        return next((key for key in failed if self._calls[key].outcome_at == ending.setback.position), None)

    def calls_from(self, id: str, run: str) -> list[tuple[str, str, bool]]:
        """What a rewind to this call sets aside. Each is a kind, a name, and whether it has begun.

        The kind is "step", "transactional", "child" or "spawn". Raises `NotFound`.
        """
        chosen = step_infos.find(self._calls, id, run).created.entity
        return [
            (*_kind_and_name(call.created), bool(call.attempts))
            for entity, call in self._calls.items()
            if entity >= chosen
        ]

    def unfinished_before(self, id: str, run: str) -> list[str]:
        """The names of the earlier calls that a rewind to this one takes up again. Raises `NotFound`.

        They have no outcome, or they failed or were cancelled only after this call was made.
        """
        chosen = step_infos.find(self._calls, id, run)
        return [
            _kind_and_name(call.created)[1]
            for entity, call in self._calls.items()
            if entity < chosen.created.entity
            and call.status != "completed"
            and not call.spawned
            and (call.finished is None or self._positions[entity][-1] > chosen.created_at)
        ]

    def _event(self, position: int) -> ev.Event:
        return self._entries[position - self.first][1]


def _open_hooks(entries: list[Entry]) -> list[tuple[int, bool]]:
    closed = {e.entity for _, e in entries if isinstance(e, ev.HookDisposed | ev.HookConflicted)}
    return [(at, e.web) for at, e in entries if isinstance(e, ev.HookCreated) and e.entity not in closed]


def _kind_and_name(event: ev.StepCreated | ev.ChildCreated) -> tuple[str, str]:
    if isinstance(event, ev.StepCreated):
        return "transactional" if event.transactional else "step", event.name
    return "spawn" if event.detached else "child", event.workflow


async def index_of(run: Run[Any], search: str = "", shown: Callable[[str], str] = str) -> LogIndex:
    """`search` is an item's id, or text in its name, arguments, payload, result or error, in any case.

    It looks only in what `shown` gives of each, or searches could spell out what is kept from the caller.
    """
    node, search = engine_of(run).running(), search.strip().lower()
    while rows := await node.storage.read(Find(RUNS, [("id", "=", run.id)])):
        entries, matches = list[Entry](), set[int]()
        try:
            async for page in logs.pages(node, rows[0], start := max(0, rows[0].head - MAX_INDEXED)):
                if start and not entries:  # its first row may begin before `start`
                    start = page[0].position - len(events_of(page[:1], node.codec))
                new = _entries(page, node.codec, start + len(entries))
                matches.update(_matching(new, search, shown) if search else ())
                _drop_large_values(page, new)
                entries += new
                await asyncio.sleep(0)
        except logs.LogReplaced:
            continue
        return LogIndex(rows[0], entries, matches if search else None)
    raise no_run(run.id)


def _entries(page: list[LogRow], codec: Codec, after: int) -> list[Entry]:
    """As `entries_of`, which is slower, and is needed only to say which row is damaged."""
    with contextlib.suppress(*UNREADABLE):
        events = events_of(page, codec)
        if after + len(events) == page[-1].position:
            return list(enumerate(events, after + 1))
    return entries_of(page, codec, after)


def _matching(entries: list[Entry], search: str, shown: Callable[[str], str]) -> Iterable[int]:
    if named := re.fullmatch(r"(?:step|child|wait|hook)-([0-9]{1,9})", search):
        yield int(named[1])
        return
    as_json, as_string = _without_spacing(search), json.dumps(search, ensure_ascii=False)[1:-1]
    for position, event in entries:
        for name in _FIELDS[type(event)]:
            value = getattr(event, name)
            text = shown(bytes(value).decode() if type(value) is Raw else str(value or "")).lower()
            if search in text or as_json in text or as_string in text:
                yield event.entity or -position


def _without_spacing(text: str) -> str:
    """A page shows JSON with spaces between its parts, and the log has none."""
    return re.sub(r'("(?:[^"\\]|\\.)*")|(?<=[,:{\[])\s+|\s+(?=[}\]])', r"\1", text)


def _drop_large_values(page: list[LogRow], entries: list[Entry]) -> None:
    first, before = entries[0][0], entries[0][0] - 1
    for row in page:
        if len(row.events) > _SMALL_EVENT * (row.position - before):
            for _, event in entries[before + 1 - first : row.position + 1 - first]:
                logs.without_values(event)
        before = row.position
