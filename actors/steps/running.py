"""The node's slots for steps, and the attempts with which one run holds some of them."""

from collections.abc import Callable
from typing import Protocol

from perdure.actors.mailbox import Mailbox
from perdure.actors.steps.executor import Execution, Executor
from perdure.core.run.decision import Decision, StepOutcome, StepTask


class Slots:
    """The node's `max_steps`. A slot that becomes free goes to the run that has waited longest."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._waiting: dict[Callable[[], None], None] = {}

    @property
    def wanted(self) -> int:
        """How many are in use or waited for."""
        return self.size - self.free + len(self._waiting)

    def wait(self, grant: Callable[[], None]) -> None:
        """`grant` is called when a slot has been set aside for the caller."""
        self._waiting[grant] = None

    def stop_waiting(self, grant: Callable[[], None]) -> None:
        if self._waiting:
            self._waiting.pop(grant, None)

    def release(self, count: int = 1) -> None:
        while count and self._waiting:
            grant = next(iter(self._waiting))
            del self._waiting[grant]
            count -= 1
            grant()
        self.free += count


class Trials(Protocol):
    """The node's quarantine. While it is active, it is told of each outcome before the run is."""

    active: bool

    def step_returned(self, task: StepTask) -> None: ...


class RunningSteps:
    __slots__ = (
        "_executor",
        "_granted",
        "_mailbox",
        "_quarantine",
        "_reserved",
        "_slots",
        "executions",
        "tasks",
    )

    def __init__(self, executor: Executor, slots: Slots, mailbox: Mailbox, quarantine: Trials) -> None:
        self._executor, self._slots, self._mailbox, self._quarantine = executor, slots, mailbox, quarantine
        self.tasks: dict[int, StepTask] = {}
        """By entity, the attempts that have started and whose outcome is not recorded."""
        self.executions: dict[int, Execution] = {}
        self._granted = 0
        """Slots that were set aside for this run while it waited."""
        self._reserved = 0
        """Slots for the attempts of a decision that has not committed yet."""

    @property
    def free_slots(self) -> int:
        return self._granted + self._slots.free

    def reserve(self, decision: Decision) -> None:
        self._reserved, granted, self._granted = len(decision.start), self._granted, 0
        if granted > self._reserved:
            self._slots.release(granted - self._reserved)
        else:
            self._slots.free -= self._reserved - granted
        if decision.wants_slot:
            self._slots.wait(self._grant)

    def carry_out(self, decision: Decision, *, whole_run: bool) -> None:
        """Follows the decision's commit. `whole_run` says that it is the run that is being stopped."""
        for entity in decision.drop:
            self._abort(entity)
        for task in decision.cancel:
            self.executions[task.entity].cancel(whole_run=whole_run)
        for task in decision.start:
            self.tasks[task.entity] = task
            self.executions[task.entity] = self._executor.start(task, self._mailbox, self._finished)
        unused, self._reserved = self._reserved - len(decision.start), 0
        if unused:
            self._slots.release(unused)

    def give_back(self) -> None:
        """Returns the slots that no attempt is using."""
        unused, self._granted, self._reserved = self._granted + self._reserved, 0, 0
        self._slots.stop_waiting(self._grant)
        self._slots.release(unused)

    def abort_all(self) -> None:
        self.give_back()
        for entity in list(self.tasks):
            self._abort(entity)

    def _abort(self, entity: int) -> None:
        del self.tasks[entity]
        if not (execution := self.executions.pop(entity)).done:
            execution.abort()
            self._slots.release()

    def _grant(self) -> None:
        self._granted += 1
        self._mailbox.notify()

    def _finished(self, outcome: StepOutcome) -> None:
        self._slots.release()
        if self._quarantine.active:
            self._quarantine.step_returned(outcome.task)
        self._mailbox.put(outcome)
