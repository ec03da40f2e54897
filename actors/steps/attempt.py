"""The executor that runs a step in this process: as a task on the loop, which may hand over to a thread."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterator

import msgspec
from msgspec import Raw

from perdure.actors.asyncio_internals import running_loop
from perdure.actors.exits import exit_as_error, is_programs_exit
from perdure.actors.host import Host, Timer
from perdure.actors.mailbox import Mailbox
from perdure.actors.tasks import Tasks, start_task
from perdure.core import checks
from perdure.core.codec import Codec
from perdure.core.errors import HeartbeatTimeout, Invalid, StepError, StepTimeout
from perdure.core.ledger.records import Boxed
from perdure.core.ledger.requests import Chunk
from perdure.core.log.events import AttrSet
from perdure.core.run.decision import Progress, StepOutcome, StepReport, StepTask
from perdure.core.run.replay import BOXED
from perdure.core.values import NULL
from perdure.storage.sql import LOCKED_FILES

logger = logging.getLogger("perdure")

_EXIT_PAUSE = 0.1
_PROGRESS_DELAY = 0.5
"""The heartbeats of this long share one commit."""

CURRENT: "contextvars.ContextVar[Attempt]" = contextvars.ContextVar("perdure.attempt")


class Interrupted(BaseException):
    """Ends an attempt that is no longer wanted, with neither a result nor an error."""


class Unstorable(Exception):
    """Carries the `Invalid` of a step's arguments or result, which another attempt would not mend."""

    def __init__(self, error: Invalid) -> None:
        self.error = error


class LocalExecutor(msgspec.Struct):
    host: Host
    codec: Codec
    tasks: Tasks
    loop: asyncio.AbstractEventLoop
    perform: Callable[["Attempt"], Awaitable[Raw]]
    """Calls the step's function, and gives its encoded result."""
    cancel_grace: float

    def start(self, task: StepTask, mailbox: Mailbox, finished: Callable[[StepOutcome], None]) -> "Attempt":
        attempt = Attempt(self, task, mailbox, finished)
        attempt.launch()
        return attempt


class Attempt:
    __slots__ = (
        "_beat_at", "_coroutine", "_executor", "_finished", "_mailbox", "_progress", "_started_at", "_timer",
        "_told", "done", "host", "on_thread", "task", "timeout", "wanted",
    )  # fmt: skip

    def __init__(
        self,
        executor: LocalExecutor,
        task: StepTask,
        mailbox: Mailbox,
        finished: Callable[[StepOutcome], None],
    ) -> None:
        self._executor, self._mailbox, self._finished = executor, mailbox, finished
        self.host, self.task = executor.host, task
        self.done = False
        self.wanted = True
        """It has been neither cancelled nor timed out."""
        self.timeout: Exception | None = None
        """The error that it has failed with by running out of time, whatever its function does afterwards."""
        self.on_thread = False
        """Its function is running on a thread, where no cancellation can reach it."""
        self._told = False
        """A cancel has reached it as a `CancelledError`."""
        self._coroutine: asyncio.Task[None] | None = None
        self._timer: Timer | None = None
        self._progress: Raw | None = None
        """What it has last given to `heartbeat`, until that is reported."""

    def launch(self) -> None:
        if self.task.invocation.timeout is not None or self.task.invocation.heartbeat is not None:
            self._started_at = self._beat_at = self.host.now()
            self._check_time()
        self._coroutine = start_task(self._run())
        self._coroutine.add_done_callback(self._never_began)

    def abort(self) -> None:
        self._end()
        self._cancel_coroutine()

    def cancel(self, *, whole_run: bool) -> None:
        if self.done or not self.wanted:
            return
        self.wanted, always = False, self.task.invocation.wait_on_cancel
        if self._timer is not None:
            self._timer.cancel()
        if not (self.on_thread and (always or whole_run)):
            self._told = True
            self._cancel_coroutine()
        if not always:
            self._timer = self.host.call_at(self.host.now() + self._executor.cancel_grace, self._give_up)

    @property
    def codec(self) -> Codec:
        return self._executor.codec

    @property
    def on_loop(self) -> bool:
        """Whether the caller is on the runtime's own event loop."""
        return running_loop() is self._executor.loop

    @contextlib.contextmanager
    def queued(self) -> Iterator[None]:
        """Stops the clock of its timeout and heartbeat, while it waits for a thread or a process."""
        since = self.host.now()
        if self.wanted and self._timer is not None:
            self._timer.cancel()
        try:
            yield
        finally:
            if self.wanted and self._timer is not None and not self.done:
                waited = self.host.now() - since
                self._started_at, self._beat_at = self._started_at + waited, self._beat_at + waited
                self._check_time()

    # For the step. The first two may be called from its thread.

    def beat(self, progress: Raw | None = None) -> None:
        self._beat_at = self.host.now()
        if progress is not None and not self.done:
            first, self._progress = self._progress is None, progress
            if first:
                self._executor.loop.call_soon_threadsafe(
                    self.host.call_at, self._beat_at + _PROGRESS_DELAY, self._report_progress
                )

    @property
    def earlier_progress(self) -> Raw:
        blob = self.task.progress
        return NULL if blob == NULL else self._executor.codec.unpack(blob, BOXED).value

    def _report_progress(self) -> None:
        progress, self._progress = self._progress, None
        if progress is not None:
            self._report(Progress(self._executor.codec.pack(Boxed(progress))))

    def set_attributes(self, mapping: object) -> None:
        event = AttrSet(checks.attribute_changes(self.task.run.attributes, mapping), self.task.entity)
        if self.on_loop:
            self._report(event)
        elif not self.done:
            self._executor.loop.call_soon_threadsafe(self._report, event)

    async def emit(self, stream: str, value: Raw) -> None:
        # While the step has locked the store's file, no turn can commit to make room.
        if self._mailbox.full and not self.done and not LOCKED_FILES.get(None):
            await self._mailbox.room()
        self._report(
            Chunk(stream, self._executor.codec.pack(Boxed(value)), self.task.entity, self.task.execution)
        )

    def _report(self, content: Chunk | AttrSet | Progress) -> None:
        if not self.done:
            if isinstance(content, AttrSet):  # so that the step's next call is checked against the limit
                self.task.run.attributes = checks.patch_tags(self.task.run.attributes, content.changes)
            self._mailbox.put(StepReport(self.task, content, self.host.now()))

    async def _run(self) -> None:
        assert self._coroutine is not None
        self._coroutine.remove_done_callback(self._never_began)
        CURRENT.set(self)
        result: Raw | None = None
        error: Exception | None = None
        final, name = False, self.task.name
        try:
            result = await self._executor.perform(self)
        except Unstorable as unstorable:
            error, final = unstorable.error, True
        except Exception as failure:
            error = failure
        except Interrupted:
            pass
        except asyncio.CancelledError:
            if not self._coroutine.cancelling():
                error = StepError(f"step {name!r} raised CancelledError, though nothing had cancelled it")
        except (KeyboardInterrupt, SystemExit) as leaving:
            if isinstance(leaving, KeyboardInterrupt) or is_programs_exit(leaving):
                # The program is ending. A new attempt must not begin before the runtime has heard of that.
                self.host.call_at(self.host.now() + _EXIT_PAUSE, self._finish)
                raise
            error = exit_as_error(leaving, "the step")
        except GeneratorExit:
            raise
        except BaseException as strange:
            error = StepError(f"step {name!r} raised {strange!r}, which is not an Exception")
        self._coroutine = None  # its context refers back to this attempt
        self._finish(result, error, final)

    def _never_began(self, coroutine: "asyncio.Task[None]") -> None:
        """A loop that shuts down cancels every task, and the runtime must not wait for this one."""
        self._finish()

    def _finish(self, result: Raw | None = None, error: Exception | None = None, final: bool = False) -> None:
        if self.done:
            return
        if self._progress is not None and (result is None or self.timeout is not None):
            self._report_progress()
        self._end()
        if self.timeout is not None:
            result, error, final = None, self.timeout, False
        jitter = 0.5 if error is None else self.host.random.random()
        self._finished(StepOutcome(self.task, self.host.now(), result, error, final, self._told, jitter))

    def _end(self) -> None:
        self.done = True
        if self._timer is not None:
            self._timer.cancel()

    def _cancel_coroutine(self) -> None:
        if self._coroutine is not None and self._coroutine.cancel():
            self._executor.tasks.adopt(self._coroutine)

    def _give_up(self) -> None:
        logger.warning(
            "step %r of run %r is still running %g s after it was cancelled. The run goes on without it, so "
            "its clean-up may overlap the step; raise cancel_grace, or give the step wait_on_cancel=True",
            self.task.name,
            self.task.run.id,
            self._executor.cancel_grace,
        )
        self._finish()
        if not self._told:
            self._cancel_coroutine()

    def _check_time(self) -> None:
        invocation, name, now = self.task.invocation, self.task.name, self.host.now()
        timeout, heartbeat = invocation.timeout, invocation.heartbeat
        late = None if timeout is None else self._started_at + timeout
        silent = None if heartbeat is None else self._beat_at + heartbeat
        if late is not None and late <= now:
            self.timeout = StepTimeout(f"step {name!r} ran past its timeout of {timeout:g} s")
        elif silent is not None and silent <= now:
            self.timeout = HeartbeatTimeout(f"step {name!r} did not call heartbeat() for {heartbeat:g} s")
        else:
            self._timer = self.host.call_at(
                min(due for due in (late, silent) if due is not None), self._check_time
            )
            return
        self.wanted = False
        if not invocation.wait_on_cancel:
            self._finish()
        if self.done or not self.on_thread:
            self._cancel_coroutine()
