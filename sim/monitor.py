"""Watches each commit, read, answer and start of a step: it writes the timeline and checks the rules
that the store's final contents could not show."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import attrs

from perdure.actors.steps.attempt import Attempt
from perdure.core.ledger import requests as q
from perdure.core.ledger.queries import Stored
from perdure.core.ledger.records import NodeRow
from perdure.core.ledger.tables import MAIL
from perdure.core.log import events as ev
from perdure.core.log import packing
from perdure.sim.blame import Blame
from perdure.sim.database import Change, Database, Life
from perdure.sim.director import Director
from perdure.sim.identity import Identities
from perdure.sim.invariants import label
from perdure.sim.keys import Call
from perdure.sim.limits import Limits
from perdure.sim.pauses import Pauses
from perdure.storage.store import finish_now
from perdure.views import RunInfo, info_of


class Execution(NamedTuple):
    """One time that a step's function began to run."""

    step: str
    run: str
    node: str
    attempt: int
    entity: int


class Copy(NamedTuple):
    """A duplicate in a log, with the node that wrote it."""

    type: str
    run: str
    node: str
    position: int


class Monitor:
    def __init__(self, director: Director, database: Database) -> None:
        self._director, self._database = director, database
        self.executions: list[Execution] = []
        self.copies: list[Copy] = []
        self.refusals: list[tuple[str, str]] = []
        """The node and the reason, for each append that was refused or was `behind`."""
        self._starts: defaultdict[tuple[str, str, int], list[Call | None]] = defaultdict(list)
        """By writer, run and entity, the call of each committed start that no execution has followed yet."""
        self.logged: set[tuple[str, str]] = set()
        """The run and the id of each message that has taken effect."""
        self._reads: list[tuple[str, Life, list[ev.Event], int]] = []
        self._acknowledged: list[tuple[Life, int, str, int | None]] = []
        self.identities, self._limits = Identities(database), Limits(database)
        self.blame, self.pauses = Blame(), Pauses(database)
        self._observed: dict[tuple[object, ...], set[int]] = defaultdict(set)
        """For each ending, the numbers of the observers that have heard of it and returned."""

    def committed(
        self,
        node: str,
        writer: str,
        requests: Sequence[q.Request[Any]],
        outcomes: Sequence[Any],
        changes: Sequence[Change],
    ) -> None:
        """`writer` is the id of the node's present process."""
        behind: set[str] = set()
        before = {change.life.row.id: change.before for change in changes}
        for request, outcome in zip(requests, outcomes, strict=True):
            if text := self._describe(node, request, outcome):
                self._director.note(node, text)
                self._director.mark_activity()
            if isinstance(request, q.Append) and isinstance(outcome, q.Appended):
                row = before.get(request.run)
                if outcome.behind:
                    behind.add(request.run)
                elif row is not None and (row.owner, row.epoch) != (writer, request.epoch):
                    self._director.violate("owner", f"{node} wrote to {label(row)}, which it did not own")
        self.pauses.before_events(requests, outcomes)
        for change in changes:
            self._director.mark_activity()
            self._fold(node, writer, change, change.life.row.id in behind)
        self.pauses.after_events(requests, outcomes)
        for detail in self.identities.check(node, requests, outcomes, changes):
            self._director.violate("identity", detail)
        for detail in self._limits.check(requests, outcomes, changes):
            self._director.violate("limit", detail)
        for detail in self.blame.check(changes):
            self._director.violate("blame", detail)

    def _fold(self, node: str, writer: str, change: Change, behind: bool) -> None:
        life, director = change.life, self._director
        row, fold, name, shown = life.row, life.fold, label(life.row), []
        for event in life.events[fold.length :]:
            if not (behind or change.is_fork) and (why := self.pauses.breach(life, event, change.events)):
                director.violate("pause", f"{name} has {describe(event)}, though {why}")
            copy = fold.add(event, behind=behind or (change.is_fork and not self._database.fence))
            for detail in () if copy else life.calls.add(event, fold):
                director.violate("key", f"{name}: {detail}")
            if change.is_fork:
                shown = [f"forked from {self._label(row.forked_from or '')}"]
                continue
            shown.append(describe(event) + " (copy)" * copy)
            if copy:
                self.copies.append(Copy(ev.type_name(event), row.id, node, fold.length))
            is_open = fold.ending is None and event.entity in fold.open
            # A late writer runs no step itself, but the store offers its remote ones to all nodes.
            if isinstance(event, ev.StepStarted) and ((event.remote and is_open) if behind else not copy):
                start = "" if event.remote else writer, row.id, event.entity
                self._starts[start].append(life.calls.by_entity.get(event.entity))
            if message := getattr(event, "message", None):
                self.logged.add((row.id, message))
        if shown:
            director.note(node, f"{name}{' (behind)' * behind}: {', '.join(shown)}")
        if self._database.fence:
            for detail in fold.differences(row, director.now):
                director.violate("row", f"{name}: {detail}")

    def _describe(self, node: str, request: q.Request[Any], outcome: Any) -> str | None:
        match request:
            case q.Append() if isinstance(outcome, q.Refused):
                self.refusals.append((node, outcome.reason))
                return f"{self._label(request.run)}: append refused ({outcome.reason})"
            case q.Append() if isinstance(outcome, q.Appended) and outcome.behind:
                self.refusals.append((node, "behind"))
            case q.Post():
                what = outcome.name.lower() if isinstance(outcome, q.Posted) else "refused"
                return f"{self._label(request.run)}: {request.kind} mail {what}"
            case q.ClaimRuns(owned=False) if outcome:
                return f"claims {', '.join(map(label, outcome))}"
            case q.Release():
                return f"gives up {self._label(request.run)}"
            case q.Delete() if outcome is None:
                return f"deletes {request.run}"
            case q.PauseRun() if outcome is None:
                return f"{'pauses' if request.paused else 'resumes'} {self._label(request.run)}"
            case q.PauseName():
                return f"{'pauses' if request.paused else 'resumes'} {request.name}"
            case q.Evict():
                return f"evicts {request.node} ({request.why})"
            case q.RenewLease(node=NodeRow(id=id)) if outcome is False:
                return f"takes a lease as {id}"
            case q.CompareAndSet(note=note) if note.kind != "definition":
                return f"writes {note.kind} {note.name}" if outcome else f"loses {note.kind} {note.name}"
        return None

    def _label(self, run: str) -> str:
        life = self._database.lives.get(run)
        return run if life is None else label(life.row)

    def executing(self, node: str, writer: str, attempt: Attempt) -> None:
        run = attempt.task.run.id
        self.executions.append(
            Execution(attempt.task.name, run, node, attempt.task.attempt, attempt.task.entity)
        )
        what = f"step {attempt.task.name} of {self._label(run)}"
        self._director.note(node, f"runs {what}, attempt {attempt.task.attempt}")
        if attempt.task.invocation.remote:
            if (life := self._database.lives.get(run)) is not None:
                self.blame.runs_a_remote_step(writer, life.row.seq)
            writer = ""  # any node may take it
        if not (starts := self._starts[writer, run, attempt.task.entity]):
            self._director.violate("step", f"{node} ran {what} without a committed start, or after its end")
            return
        # A node that thaws may run a step of a run whose id has gone to another meanwhile.
        key = attempt.task.idempotency_key
        call = next((each for each in starts if each and each.has_key(key)), starts[-1])
        starts.remove(call)
        if call is not None:
            for detail in self._database.keys.check(call, attempt.task):
                self._director.violate("key", f"{what} {detail}")

    def read(self, node: str, stored: Stored) -> None:
        """The node was given this as a run's whole log."""
        database, row = self._database, stored.row
        life = database.lives.get(row.id)
        if life is not None and (life.row.seq, life.row.generation) == (row.seq, row.generation):
            seen = [event for entry in stored.log for event in packing.unpack(entry.events, database.codec)]
            # The copy shares this log's lists, and keeps them when the run continues as new.
            self._reads.append((node, attrs.evolve(life), seen, row.head))

    def check_reads(self) -> None:
        """Each must have been the final log, up to the head that it named."""
        for node, life, seen, head in self._reads:
            final = self._database.log(life)
            for position, (read, kept) in enumerate(zip_longest(seen, final[:head]), 1):
                if read != kept:
                    self._director.violate(
                        "prefix",
                        f"{node} read {label(life.row)} with {_or_nothing(read)} at position {position}, "
                        f"where its final log has {_or_nothing(kept)}",
                    )
                    break

    def holds(self, run: str, message: str) -> bool:
        """Whether the message is in the run's log or its inbox."""
        if (run, message) in self.logged:
            return True
        life = self._database.lives.get(run)
        inbox = [] if life is None else finish_now(self._database.find(MAIL, ("run", "=", life.row.seq)))
        return any(mail.id == message for mail in inbox)

    def sending(self, run: str, message: str, *, to_hook: bool) -> Callable[[], None]:
        """Gives what to call once the sender has been told that its payload is stored."""
        life = self._database.lives.get(run)
        generation = 0 if life is None else life.row.generation
        head = life.row.head if life is not None and to_hook else None

        def acknowledged() -> None:
            # If that run has been deleted since, a new one of the same id may have taken the message.
            if life is not None and self._database.lives.get(run) is life:
                self._acknowledged.append((life, generation, message, head))
                if self._lacks(life, generation, message, head):
                    detail = f"a message to {label(life.row)} was answered before its commit"
                    self._director.violate("answer", detail)

        return acknowledged

    def finish(self) -> None:
        """Called at rest. A second effect shows as a duplicate; this looks for none at all."""
        for life, generation, message, head in self._acknowledged:
            if self._database.lives.get(life.row.id) is life and self._lacks(life, generation, message, head):
                self._director.violate("mail", f"a message that {label(life.row)} acknowledged had no effect")

    def observed(self, observer: int, info: RunInfo) -> None:
        self._observed[_ending(info)].add(observer)

    def check_observed(self, observers: int) -> None:
        """Called at rest. Each observer must have heard of every ending that still stands."""
        for life in self._database.lives.values():
            if observers and life.row.status.finished:
                heard = self._observed[_ending(info_of(life.row, [], self._database.codec))]
                if len(heard) < observers:
                    self._director.violate(
                        "observer", f"an observer never heard that {label(life.row)} ended"
                    )

    def _lacks(self, life: Life, generation: int, message: str, head: int | None) -> bool:
        """A forced cancel drops the inbox, and a turn that continues as new does not log its mail.

        For a hook's payload, `head` is where the log stood. A rewind since may have set the hook aside.
        """
        forced = any(isinstance(each, ev.RunCancelled) and each.setback is None for each in life.events)
        rewound = head is not None and any(isinstance(each, ev.RunRewound) for each in life.events[head:])
        return not (forced or rewound or life.row.generation > generation or self.holds(life.row.id, message))


def _ending(info: RunInfo) -> tuple[object, ...]:
    return info.id, info.created_at, info.finished_at, info.status


def _or_nothing(event: ev.Event | None) -> str:
    return "nothing" if event is None else describe(event)


def describe(event: ev.Event) -> str:
    """Users' values are left out, so that one seed has one timeline whatever their order in a set."""
    names = [getattr(event, field, None) for field in ("name", "state", "trigger", "how")]
    words = [ev.type_name(event), event.entity and f"#{event.entity}", *names]
    if isinstance(event, ev.RunFailed | ev.StepFailed | ev.ChildFailed):
        words.append(str(event.error).partition(":")[0])
    return " ".join(word for word in words if word)
