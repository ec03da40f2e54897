"""Claims and runs the remote steps that this node lists, and reports what each writes and how it ends."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from perdure.actors.futures import resolve
from perdure.actors.host import Host
from perdure.actors.mailbox import Mailbox
from perdure.actors.polling import POLL_FASTEST, POLL_SLOWEST, SLOW_POLL
from perdure.actors.steps.executor import Execution, Executor
from perdure.actors.steps.running import Slots
from perdure.actors.storage_actor import StorageActor
from perdure.actors.tasks import Tasks
from perdure.core.codec import Codec
from perdure.core.errors import Error, Unavailable
from perdure.core.failures import capture
from perdure.core.ledger import lookups
from perdure.core.ledger.damage import UNREADABLE
from perdure.core.ledger.queries import Query
from perdure.core.ledger.records import TaskName, TaskRow
from perdure.core.ledger.requests import Chunk, ClaimTasks, ReportTask
from perdure.core.ledger.tables import Tables
from perdure.core.log.events import AttrSet
from perdure.core.run.behaviour import Invocation
from perdure.core.run.decision import REMOTE_CALL, RemoteCall, StepOutcome, StepReport, StepTask
from perdure.core.run.remote import RemoteReport

logger = logging.getLogger("perdure")

_MAX_CLAIM = 50
_REPORT_BYTES = 4 * 1024 * 1024
_PAUSE_AFTER_OUTAGE = 0.2


class _Look(Query[tuple[list[TaskRow], bool]]):
    """The node's tasks, and whether any waits for it."""

    node: str
    steps: list[str]

    async def answer(self, tables: Tables) -> tuple[list[TaskRow], bool]:
        owned = await lookups.owned_tasks(tables, self.node)
        for step in self.steps:
            if await lookups.waiting_tasks(tables, step, 1):
                return owned, True
        return owned, False


class _Running(NamedTuple):
    task: StepTask
    execution: Execution
    reporter: "asyncio.Task[None]"
    is_suspect: bool


class RemoteSteps(msgspec.Struct, kw_only=True):
    node: str
    steps: Mapping[str, Callable[[RemoteCall], Invocation]]
    storage: StorageActor
    host: Host
    codec: Codec
    tasks: Tasks
    executor: Executor
    slots: Slots
    may_claim: Callable[[], bool]
    ended: Callable[[], None]
    """Is called when a task has left the node."""
    running: dict[TaskName, _Running] = {}
    """Until the store has their last report."""
    looking: bool = False
    _again: bool = False
    _claims: int = 0
    _looker: "asyncio.Task[None] | None" = None
    _pause: "asyncio.Future[None] | None" = None

    @property
    def busy(self) -> bool:
        return self.looking or bool(self.running)

    def look_now(self) -> None:
        if self._pause is not None:
            self._again = self.looking = True
            resolve(self._pause, None)

    def start(self) -> None:
        if self.steps:
            self.looking, self._looker = True, self.tasks.spawn(self._keep_looking())

    def stop(self) -> None:
        if self._looker is not None:
            self._looker.cancel()
        self._pause, self.looking = None, False
        self.abort_all()

    async def _keep_looking(self) -> None:
        poll, loop = POLL_SLOWEST, asyncio.get_running_loop()
        while True:
            self._again, self.looking, self._pause, found = False, True, loop.create_future(), False
            try:
                found = await self._look()
            except Unavailable as error:
                logger.debug("the look for remote steps did not reach the store: %s", error)
            except Exception:
                logger.exception("a look for remote steps failed, and will be tried again")
            poll = POLL_FASTEST if found else min(poll * 1.5, POLL_SLOWEST)
            if not self._again:
                delay = SLOW_POLL if self.storage.store.capabilities.notifications else poll
                timer, self.looking = self.host.call_idle(delay, self.look_now), False
                try:
                    await self._pause
                finally:
                    timer.cancel()

    def abort_all(self) -> None:
        for name in list(self.running):
            self._abort(name)

    async def _look(self) -> bool:
        before = set(self.running)
        has_room = self.slots.free > 0 and not any(each.is_suspect for each in self.running.values())
        steps = list(self.steps) if has_room and self.may_claim() else []
        if not steps and not before and not self.may_claim():
            return False
        owned, waiting = await self.storage.read(_Look(self.node, steps))
        for name in before - {task.name for task in owned}:
            self._abort(name)
        for task in owned:
            if task.name not in before:  # the reply to its claim was lost with its call, or it is damaged
                await self.storage.write(ReportTask(task.name, self.node, last=True))
            elif task.recall and (running := self.running.get(task.name)):
                running.execution.cancel(whole_run=task.recall == "stop")
        if waiting and (room := min(self.slots.free, _MAX_CLAIM)) > 0:
            await self._claim(room)
        return waiting

    async def _claim(self, room: int) -> None:
        self.slots.free -= room
        self._claims += 1
        claimed: list[TaskRow] = []
        try:
            claimed = await self.storage.write(
                ClaimTasks(self.node, list(self.steps), room, not self.running, self._claims)
            )
        finally:
            self.slots.release(room - len(claimed))
        self._again = self._again or len(claimed) == _MAX_CLAIM
        for row in claimed:
            self._start(row)

    def _start(self, row: TaskRow) -> None:
        try:
            call = self.codec.unpack(row.call, REMOTE_CALL)
            invocation = self.steps[row.step](call)
        except (Error, *UNREADABLE) as error:
            self.slots.release()
            body = self.codec.pack(RemoteReport(error=capture(error), final=True))
            self.storage.submit(ReportTask(row.name, self.node, body, last=True), lambda _: None)
            return
        task = StepTask(
            call.run, row.entity, row.step, call.attempt, row.execution, invocation, call.key, call.progress
        )
        written = asyncio.Event()
        mailbox = Mailbox(written.set)

        def finished(outcome: StepOutcome) -> None:
            self.slots.release()
            mailbox.put(outcome)

        execution = self.executor.start(task, mailbox, finished)
        reporter = self.tasks.spawn(self._report(row, mailbox, written))
        reporter.add_done_callback(lambda _: self._reported(row.name))
        self.running[row.name] = _Running(task, execution, reporter, row.is_suspect)

    async def _report(self, row: TaskRow, mailbox: Mailbox, written: asyncio.Event) -> None:
        request, wanted = ReportTask(row.name, self.node), True
        while wanted and not request.last:
            while not mailbox.inputs:
                written.clear()
                await written.wait()
            report, last = _next_report(mailbox)
            request = ReportTask(row.name, self.node, self.codec.pack(report), request.number + 1, last)
            request.cancelled = report.cancelled
            while True:
                with contextlib.suppress(Unavailable):
                    wanted = await self.storage.write(request)
                    break
                await asyncio.sleep(_PAUSE_AFTER_OUTAGE)

    def _reported(self, name: TaskName) -> None:
        """Also if the store has refused a report. The next look then hands the task back."""
        self._abort(name)
        self.look_now()

    def _abort(self, name: TaskName) -> None:
        if (running := self.running.pop(name, None)) is None:
            return
        running.reporter.cancel()
        if not running.execution.done:
            running.execution.abort()
            self.slots.release()
        self.ended()


def _next_report(mailbox: Mailbox) -> tuple[RemoteReport, bool]:
    """Takes from the front of the mailbox, and says whether that had the attempt's outcome."""
    report, size, count, last = RemoteReport(), 0, 0, False
    for each in mailbox.inputs:
        if size > _REPORT_BYTES:
            break
        count += 1
        if isinstance(each, StepOutcome):
            report.result = [] if each.result is None else [each.result]
            report.error = None if each.error is None else capture(each.error)
            report.final, report.cancelled, report.jitter, last = (
                each.final,
                each.cancelled,
                each.jitter,
                True,
            )
        elif isinstance(each, StepReport) and isinstance(each.content, Chunk):
            report.chunks.append(each.content)
            size += len(each.content.value)
        elif isinstance(each, StepReport) and isinstance(each.content, AttrSet):
            report.attributes.append(each.content)
        elif isinstance(each, StepReport) and not isinstance(each.content, Chunk | AttrSet):
            report.progress = [each.content]
    mailbox.take(count)
    return report, last
