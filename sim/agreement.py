"""Checks that a workflow's body is a function of its log: on every pass, and on a cold replay at the end."""

from collections.abc import Sequence
from typing import Any

import msgspec

from perdure.core.codec import Codec
from perdure.core.ledger.queries import Stored
from perdure.core.ledger.records import LogRow, RunRow
from perdure.core.log import events as ev
from perdure.core.log import history
from perdure.core.run.behaviour import Command, Divergence, Origin, Reply
from perdure.core.run.replay import Replay
from perdure.definitions.startable import Spec
from perdure.sim.director import EPOCH, Director
from perdure.sim.invariants import label
from perdure.sim.monitor import describe
from perdure.workflows.consumers import Consumer, StepConsumer
from perdure.workflows.replayer import Replayer

_HINT = "Keep time.time(), random and outside state in steps, or use now(), rng() and new_uuid()"


class Agreement:
    """Remembers what the first pass did after each prefix of a log."""

    def __init__(self, director: Director, codec: Codec) -> None:
        self._director, self._codec = director, codec
        self._prefixes: dict[tuple[object, bytes], tuple[int, list[str]]] = {}

    def watched(self, definition: Spec) -> Any:
        return definition if definition.machine else _Definition(self, definition)

    def compare(self, title: str, prefix: object, event: ev.Event, reaction: list[str]) -> int:
        """Returns the name of the prefix that ends with this event."""
        key = prefix, msgspec.json.encode(event)
        name, first = self._prefixes.setdefault(key, (len(self._prefixes), reaction))
        if reaction != first:
            one, other = (
                [each for each in a if each not in b] for a, b in ((first, reaction), (reaction, first))
            )
            self.disagree(
                f"after {describe(event)}, one pass over {title} had {_list(one)} and another had "
                f"{_list(other)}. {_HINT}"
            )
        return name

    def disagree(self, detail: str) -> None:
        if not any(violation.rule == "agreement" for violation in self._director.violations):
            self._director.violate("agreement", detail)

    def replay_cold(self, definition: Spec, row: RunRow, log: Sequence[ev.Event]) -> None:
        """A fresh node must derive the same ending from the log, and find nothing left to do."""
        entries = history.effective(log)
        position, ending = next(((at, e) for at, e in entries if type(e) in ev.ENDINGS), (len(log) + 1, None))
        if isinstance(ending, ev.RunFailed | ev.RunCancelled):
            if isinstance(ending, ev.RunFailed) and ending.setback is None:
                self._director.violate("corrupted", f"{label(row)}: {ending.error}")
            if ending.setback is None or ending.setback.position == position:
                return  # it was ended from outside its body
        stored = Stored(row, [LogRow(row.seq, position - 1, self._codec.pack(log[: position - 1]))])
        replay = Replay(self.watched(definition), stored, self._codec)
        try:
            while not replay.advance():
                pass
            assert replay.state is not None
            commands = [
                each for each in replay.state.behaviour.commands(last=True) if type(each) is not Reply
            ]
            # A turn that ends the run claims no token.
            derived = [_outcome(each) for each in commands if not (ending and type(each) is ev.HookCreated)]
        except Divergence as divergence:
            derived = [f"a divergence ({divergence})"]
        finally:
            if replay.state is not None:
                replay.state.behaviour.close()
        recorded = [] if ending is None else [_outcome(ending)]
        if derived != recorded:
            self._director.violate(
                "cold replay",
                f"{label(row)} has {_list(recorded)}, but a replay of its log gives {_list(derived)}",
            )


class _Definition:
    def __init__(self, agreement: Agreement, definition: Spec) -> None:
        self._agreement, self._definition = agreement, definition

    def __getattr__(self, name: str) -> Any:
        return getattr(self._definition, name)

    def behave(self, origin: Origin) -> "_Pass":
        replayer = self._definition.behave(origin)
        assert isinstance(replayer, Replayer)
        return _Pass(self._agreement, replayer, self._definition, origin)


class _Pass:
    """One pass over a run. It stands in for the replayer, and reports what follows each event."""

    def __init__(self, agreement: Agreement, replayer: Replayer, definition: Spec, origin: Origin) -> None:
        self._agreement, self._replayer, self._title = agreement, replayer, definition.title
        # A rewind changes what the body draws for the chosen call, which is before the log comes to it.
        rewinds = [each.secret for each in origin.retries if isinstance(each, ev.RunRewound)]
        self._prefix: object = definition.name, definition.version, *rewinds
        self._taken: set[object] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replayer, name)

    def apply(self, event: ev.Event, position: int) -> bool:
        replayer = self._replayer
        calls, clock = replayer.calls, replayer.loop.clock
        first = calls.next
        mark = type(event), event.entity, getattr(event, "attempt", None)
        if not replayer.apply(event, position):
            if (replayer.loop.clock, calls.next) != (clock, first):
                self._agreement.disagree(f"{self._title} skipped {describe(event)}, yet its clock moved")
            elif event.entity in calls.open and mark not in self._taken:
                self._agreement.disagree(f"{self._title} skipped {describe(event)}, which is no copy")
            return False
        self._taken.add(mark)
        reaction = [f"the clock at {replayer.loop.clock - EPOCH!r} s"]
        made = calls.unrecorded.numbers
        # Replay bears any order of the calls of one instant.
        reaction += sorted(_call(made[entity]) for entity in range(first, calls.next) if entity in made)
        if (ending := replayer.life.ending()) is not None:
            reaction.append(_outcome(ending))
        self._prefix = self._agreement.compare(self._title, self._prefix, event, reaction)
        return True


def _call(consumer: Consumer) -> str:
    command = msgspec.structs.replace(consumer.command, entity=0)
    if isinstance(consumer, StepConsumer) and not consumer.invocation.step.check_args:
        return describe(command)
    if isinstance(command, ev.WaitCreated):
        return f"{describe(command)} until {command.due - EPOCH!r} s"
    values = (getattr(command, field, None) for field in ("workflow", "args", "token", "changes", "delta"))
    return " ".join([describe(command), *(_text(value) for value in values if value is not None)])


def _outcome(command: Command) -> str:
    if not isinstance(command, ev.Event):
        return type(command).__name__.lower()
    if isinstance(command, ev.RunCompleted):
        return f"run_completed {_text(command.result)}"
    return describe(command)


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _list(items: Sequence[str]) -> str:
    return ", ".join(item if len(item) <= 200 else f"{item[:200]}…" for item in items) or "nothing"
