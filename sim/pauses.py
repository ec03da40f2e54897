"""Checks that nothing starts and no timer fires under a pause. It goes by the callers, not by the rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from perdure.core.ledger import requests as q
from perdure.core.log import events as ev
from perdure.sim.database import Database, Life


class Pauses:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.stored: set[str] = set()
        """The pauses of workflows and steps that have committed, named as in "step charge"."""
        self._in_force: set[str] = set()
        """Those whose caller has been answered."""
        self._resumes: Counter[str] = Counter()
        self._runs: set[int] = set()
        """The `seq` of each run that is paused by itself."""
        self._in_line: set[str] = set()
        """The runs that have asked for a permit of their own."""
        self.woken: set[str] = set()
        """The runs that have been sent a `wake`, which works in a pause."""

    def pausing(self, name: str) -> Callable[[], None]:
        """Gives what to call once the pause has returned."""
        resumes = self._resumes[name]
        return lambda: self._in_force.add(name) if self._resumes[name] == resumes else None

    def before_events(self, requests: Sequence[q.Request[Any]], outcomes: Sequence[Any]) -> None:
        """A resume frees all that is in its commit."""
        for request in requests:
            if isinstance(request, q.Append) and request.extras:
                self._in_line.update(request.run for ask in request.extras.permit_requests if not ask.entity)
            elif isinstance(request, q.PauseName) and request.paused:
                self.stored.add(request.name)
            elif isinstance(request, q.PauseName):
                self.stored.discard(request.name)
                self._in_force.discard(request.name)
                self._resumes[request.name] += 1
        self._runs -= {seq for seq, paused in self._switches(requests, outcomes) if not paused}

    def after_events(self, requests: Sequence[q.Request[Any]], outcomes: Sequence[Any]) -> None:
        """A run's pause holds from the next commit on, and ends with the run."""
        self._runs |= {seq for seq, paused in dict(self._switches(requests, outcomes)).items() if paused}
        if self._runs:
            self._runs &= {life.row.seq for life in self._database.lives.values() if not life.row.ending}

    def _switches(
        self, requests: Sequence[q.Request[Any]], outcomes: Sequence[Any]
    ) -> Iterator[tuple[int, bool]]:
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(request, q.PauseRun) and outcome is None and request.run in self._database.lives:
                yield self._database.lives[request.run].row.seq, request.paused

    def breach(self, life: Life, event: ev.Event, fresh: Sequence[ev.Event]) -> str | None:
        """Why the event may not come next in the log. `fresh` are all the events of its commit."""
        row, fold = life.row, life.fold
        if not (self._runs or self._in_force) or fold.ending is not None or event.entity in fold.ended:
            return None
        made = fold.open.get(event.entity)
        if isinstance(event, ev.StepStarted) and made and f"step {made.name}" in self._in_force:
            return "that step is paused"
        woken = row.id in self.woken
        fires = (isinstance(event, ev.WaitCompleted) and not (woken and made and made.sleep)) or (
            isinstance(event, ev.StopRequested) and event.how == "timeout"
        )
        starts = (
            isinstance(event, ev.StepStarted)
            or (isinstance(event, ev.ChildCreated) and not row.machine)
            or (isinstance(event, ev.RunStarted) and not (woken and row.id not in self._in_line))
        )
        if (fires or starts) and not fold.stopping:
            if row.seq in self._runs:
                return "the run is paused"
            if f"workflow {row.workflow}" in self._in_force:
                return "its workflow is paused"
        # A run that has been reopened may be waiting for its own permit, and not have come to its steps.
        for step in fold.unstarted() if fires and not (fold.retried and row.id in self._in_line) else ():
            if f"step {step.name}" in self._in_force and step not in fresh:
                return f"the run is held at the paused step {step.name}"
        return None
