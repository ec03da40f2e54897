"""What a log says by itself, with no workflow code: what retries set aside, its copies, its outcome."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from perdure.core import events as ev
from perdure.core.errors import Cancelled, Discarded
from perdure.core.events import ENDINGS, RULES, Event, Setback

Entry: TypeAlias = tuple[int, Event]
"""An event with its position."""

_UNDONE = (ev.StepFailed, ev.StepCancelled, ev.StepRetrying, ev.ChildFailed, ev.ChildCancelled)
_CLOSED = (ev.WaitCancelled, ev.HookDisposed, ev.HookConflicted)


def effective(log: Sequence[Event]) -> list[Entry]:
    """The events that a body is to see, in order. Replay stops at the first ending among them."""
    entries: list[Entry] = []
    for entry in enumerate(log, 1):
        event = entry[1]
        if type(event) is ev.RunRetried:
            before, kept, _ = split(entries, event.setback)
            restarted = ev.RunStarted(event.deadline, at=event.at)
            entries = [
                *before,
                entry,
                *((at, restarted if type(e) is ev.RunStarted else e) for at, e in kept),
            ]
            entries = [(at, _renewed(log[at - 1], event.at) or e) for at, e in entries]
        else:
            entries.append(entry)
    return entries


def _renewed(event: Event, now: float) -> Event | None:
    """A retry gives each timeout its whole time again. A sleep keeps its end."""
    if type(event) is ev.WaitCreated and not event.sleep:
        return replace(event, due=now + event.due - event.at)
    return None


def split(entries: Sequence[Entry], setback: Setback) -> tuple[list[Entry], list[Entry], list[Entry]]:
    """What came before a setback, what of the rest is kept (siblings' work, signals), and what is not."""
    positions = [position for position, _ in entries]
    cut = positions.index(setback.position) if setback.position in positions else len(entries)
    kept: list[Entry] = []
    dropped: list[Entry] = []
    timeouts = {e.entity for _, e in entries if type(e) is ev.WaitCreated and not e.sleep}
    for position, event in entries[cut:]:
        expired = type(event) is ev.WaitCompleted and event.entity in timeouts
        (kept if _survives(event, setback) and not expired else dropped).append((position, event))
    return list(entries[:cut]), kept, dropped


def _survives(event: Event, setback: Setback) -> bool:
    if not event.entity:
        return isinstance(event, ev.HookReceived | ev.RunRetried | ev.RunStarted | ev.AttrSet | ev.PatchTaken)
    return event.entity <= setback.entities and not isinstance(event, _UNDONE + _CLOSED)


def copies(log: Iterable[Event]) -> list[bool]:
    """For each event, whether its entity had ended earlier, or it is a second `run_started`."""
    ended: dict[int, int] = {}
    started = False
    marks = []
    for position, event in enumerate(log, 1):
        if event.entity:
            marks.append(event.entity in ended)
            if RULES[type(event)].ends and not marks[-1]:
                ended[event.entity] = position
            continue
        marks.append(started and type(event) is ev.RunStarted)
        started = started or type(event) is ev.RunStarted
        if type(event) is ev.RunRetried:
            ended = {entity: at for entity, at in ended.items() if at < event.setback.position}
    return marks


def first_ending(events: Iterable[Event]) -> ev.Ending:
    return next(event for event in events if type(event) in ENDINGS)  # type: ignore[return-value]


def why_stopped(run: str, ending: ev.RunCancelled | ev.RunDiscarded) -> Cancelled:
    kind = Discarded if isinstance(ending, ev.RunDiscarded) else Cancelled
    reason = f": {ending.reason}" if ending.reason else ""
    return kind(f"run {run!r} was {ENDINGS[type(ending)]}{reason}")
