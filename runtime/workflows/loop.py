"""A workflow's private event loop. It has no I/O and no clock of its own, and its timers are durable."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from threading import get_ident
from types import FrameType
from typing import Any, NoReturn, Protocol, TypeVar

import msgspec

from perdure.actors import asyncio_internals as internals
from perdure.actors.asyncio_internals import Purpose
from perdure.actors.exits import is_programs_exit
from perdure.core.errors import Invalid
from perdure.core.log.events import SCHEDULING_RULES
from perdure.definitions.steps import BodyLoop, StepRecorder
from perdure.workflows.generators import Generators
from perdure.workflows.ordering import Batch, numbers_under

T = TypeVar("T")
logger = logging.getLogger("perdure")

MAX_ROUNDS = 1_000_000
"""Passes over the ready queue for one event, after which the body is taken to be spinning."""
_UNLOAD_TRIES = 1000
"""Each await of a clean-up takes one, and an exit stack may hold hundreds."""
_UNLOAD_ROUNDS = 200
_POLL_ROUNDS = 10
_POLL_ROUNDS_UNDER_RULES_1 = 1000
"""Those rules never set a poll aside, so it is done only where the body would have spun."""
_THIS_MODULE = globals()

FOREIGN = (
    "a workflow's body cannot share a future, lock, event or queue with the program, a thread or another "
    "run, since no replay could repeat that; make it inside the body, wait for it in a step, or use a signal"
)


class Spinning(Exception):
    """The loop never ran out of ready callbacks."""


class Handle:
    __slots__ = ("args", "callback", "context", "on_cancel", "time")
    time: float

    def __init__(
        self, callback: Callable[..., object], args: tuple[Any, ...], context: contextvars.Context | None
    ) -> None:
        self.callback: Callable[..., object] | None = callback
        self.args = args
        self.context = contextvars.copy_context() if context is None else context
        self.on_cancel: Callable[[], None] | None = None

    def cancel(self) -> None:
        self.callback, self.args = None, ()
        if self.on_cancel is not None:
            on_cancel, self.on_cancel = self.on_cancel, None
            on_cancel()

    def cancelled(self) -> bool:
        return self.callback is None

    def when(self) -> float:
        return self.time


# asyncio keeps tasks and futures in sets. Hashed by number, they are in one order on every replay.


class Future(asyncio.Future[Any]):
    __slots__ = ("number", "purpose")
    number: int
    purpose: Purpose

    def __hash__(self) -> int:
        return self.number


class Task(asyncio.Task[Any]):
    __slots__ = ("cleans_up", "number", "numbers")
    number: int
    numbers: Iterator[int]
    """For what it makes."""
    cleans_up: bool
    """It closes an async generator, so the run's end awaits it and does not cancel it."""

    def __hash__(self) -> int:
        return self.number


class Call(Coroutine[Any, Any, T]):
    """The coroutine of a step or a child."""

    __slots__ = ("coroutine", "number")

    def __init__(self, coroutine: Coroutine[Any, Any, T], name: str, number: int) -> None:
        # For Python's warning, if it is never awaited.
        coroutine.__qualname__ = name  # type: ignore[attr-defined]
        self.coroutine, self.number = coroutine, number

    def __hash__(self) -> int:
        return self.number

    def __await__(self) -> Generator[Any, None, T]:
        return self.coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self.coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self.coroutine.throw(*error)

    def close(self) -> None:
        self.coroutine.close()


class _NumberedGather(internals.GatheringFuture):  # type: ignore[misc]
    __slots__ = ()
    number: int

    def __hash__(self) -> int:
        return self.number


class _Pin(msgspec.Struct, gc=False):
    """Keeps an object for good, even through the interpreter's exit, when modules lose their globals.

    A pin refers to itself, and the cycle collector does not track it, so it is never freed.
    """

    kept: object
    itself: object = None


class LoopDriver(StepRecorder, Protocol):
    """What the loop needs of the replayer."""

    run: str

    @property
    def replaying(self) -> bool: ...
    @property
    def calls_made(self) -> int: ...
    def start_timer(self, when: float, handle: Handle) -> None: ...
    def exit(self, exit: SystemExit) -> None: ...


class WorkflowLoop(BodyLoop):
    replayer: LoopDriver

    def __init__(self, replayer: LoopDriver) -> None:
        self.replayer = replayer
        self.clock = 0.0
        self.ready: list[Handle] = []
        self.unloading = False
        self.thread: int | None = None
        """The thread that is applying an event. Whoever calls the loop at another time is an intruder."""
        self.intrusion: Invalid | None = None
        """Set once something outside the run has tried to wake the body."""
        self.on_intrusion: Callable[[], None] | None = None
        """Called on the host's loop."""
        self._run = replayer.run
        self._rules = SCHEDULING_RULES
        self._host: asyncio.AbstractEventLoop | None = None
        self._numbers: Iterator[int] = itertools.count(1)
        self._tasks: list[Task] = []
        self._prune_at = 16
        self._tasks_made = 0
        self._batches: dict[FrameType, Batch[tuple[Task, Handle]]] = {}
        self._polls: tuple[Handle, ...] = ()
        self._intruders: tuple[Handle, ...] = ()
        """Callbacks from outside the run. Only unloading runs them, as their tasks cannot end otherwise."""
        self._generators = Generators()
        self._has_unknown_futures = False

    def follow_rules(self, version: int) -> None:
        """Under version 1, all numbers come from one count, `as_completed` refuses bare coroutines, what
        `gather` returns has no number, and async generators are closed only at the run's end."""
        self._rules, self._generators.hold_all = version, version < 2

    def number(self) -> int:
        """The hash of something that the running task makes; see `ordering.py`."""
        task = asyncio.current_task(self) if self._rules >= 2 else None
        return next(task.numbers if type(task) is Task else self._numbers)

    def drain(self, rounds: int = MAX_ROUNDS) -> None:
        """Runs until every task waits for an event. Call it from a callback of the host's loop."""
        self._host, hooks = internals.running_loop(), sys.get_asyncgen_hooks()
        internals.set_running_loop(self)
        # The host's hooks would run a generator's `finally` on the host's loop, where steps are not recorded.
        sys.set_asyncgen_hooks(self._generators.first_iteration, self._generator_dropped)
        try:
            self._run_rounds(rounds)
        finally:
            sys.set_asyncgen_hooks(*hooks)
            internals.set_running_loop(self._host)

    def _run_rounds(self, rounds: int) -> None:
        # An anyio scope that is cancelled polls, in every round, until its tasks have ended. While one of
        # them awaits a step, the loop would never come to rest. So polls are set aside after a few rounds,
        # and are taken up again only when something has happened.
        patience = _POLL_ROUNDS if self._rules >= 2 else _POLL_ROUNDS_UNDER_RULES_1
        progress = None
        for count in range(1, rounds + 1):
            if self._batches:
                self._start_batches()
            if not self.ready:
                if not self._polls or progress == (progress := self._progress()):
                    return
                self.ready, self._polls = list(self._polls), ()
            batch, self.ready = self.ready, []
            for handle in batch:
                if handle.callback is not None:
                    try:
                        handle.context.run(handle.callback, *handle.args)
                    except BaseException as error:
                        if is_programs_exit(error):
                            raise
                        self._callback_raised(error)
            if count % patience == 0:
                self._set_polls_aside()
        self.ready = []
        raise Spinning

    def _callback_raised(self, error: BaseException) -> None:
        if not isinstance(error, SystemExit):
            self.call_exception_handler({"message": "a callback failed", "exception": error})
        elif not self.unloading:
            self.replayer.exit(error)

    def _set_polls_aside(self) -> None:
        self._polls += tuple(each for each in self.ready if internals.is_cancellation_poll(each.callback))
        self.ready = [each for each in self.ready if not internals.is_cancellation_poll(each.callback)]

    def _progress(self) -> tuple[int, int, int]:
        return self._tasks_made, len(self.unfinished()), self.replayer.calls_made

    def _start_batches(self) -> None:
        for batch in self._batches.values():
            for task, first_step in batch.in_order():
                self._tasks.append(task)
                self.ready.append(first_step)
        self._batches.clear()

    def unfinished(self) -> list[Task]:
        self._tasks = [task for task in self._tasks if not task.done()]
        return list(self._tasks)

    def deadlock(self) -> list[Future] | None:
        """For a body with no call open. If each task waits for another, the waits for locks and queues.

        A wait for an event, an endless sleep or a bare future is how a program waits to be cancelled.
        """
        locks = []
        for task in self.unfinished():
            awaited = internals.awaited_by(task)
            if type(awaited) is not Future:
                continue
            if awaited.purpose is Purpose.LOCK:
                locks.append(awaited)
            elif awaited.purpose not in (Purpose.JOIN, Purpose.SHIELD):
                return None
        return None if self._has_unknown_futures or not self._tasks else locks

    def sleeps(self) -> bool:
        """Whether some task is in `asyncio.sleep`."""
        awaited = map(internals.awaited_by, self.unfinished())
        return any(type(each) is Future and each.purpose is Purpose.SLEEP for each in awaited)

    def close_generators(self) -> bool:
        """Starts a task to close each suspended async generator, and says whether there was one."""
        suspended = self._generators.release()
        for generator in suspended:
            self.create_task(_close(generator), context=contextvars.Context())
        return bool(suspended)

    def _generator_dropped(self, generator: Any) -> None:
        if internals.running_loop() is self:
            self.create_task(_close(generator)).cleans_up = True
        else:
            self._generators.hold(generator)

    def unload(self) -> bool:
        """Unwinds every task. What their `finally` blocks await never completes, and is cancelled in turn.

        Says whether that ended them all.
        """
        self.unloading, self.on_intrusion = True, None
        self.ready += self._intruders
        self._intruders = ()
        for _ in range(_UNLOAD_TRIES):
            tasks = self.unfinished()
            if not tasks and not self.close_generators():
                return True
            for task in tasks:
                task.cancel()
            try:
                self.drain(_UNLOAD_ROUNDS)
            except Spinning:
                break
            for task in tasks:
                _drop_cancellation(task)
        # The body swallows every cancellation. Collecting it would resume it outside this loop,
        # where its steps would really run, so it is kept for good.
        pin = _Pin(self)
        pin.itself = pin
        return False

    def _intrude(self, error: Invalid) -> None:
        """Called from any thread. The log would not show what woke the body, so the run fails instead."""
        if self.intrusion is not None:
            return
        self.intrusion = error
        if self.unloading:
            logger.error("in run %r, which has ended or been unloaded since: %s", self._run, error)
        elif (notify := self.on_intrusion) is not None and self._host is not None:
            with contextlib.suppress(RuntimeError):  # the host's loop has closed
                self._host.call_soon_threadsafe(notify, context=contextvars.Context())

    # The part of asyncio's interface that a body may use.

    def time(self) -> float:
        return self.clock

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = Handle(callback, args, context)
        if self.thread == get_ident() or self.unloading:
            self.ready.append(handle)
        else:
            self._intruders += (handle,)
            self._intrude(Invalid(FOREIGN))
        return handle

    def call_soon_threadsafe(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        self._intrude(error := _refusal("loop.call_soon_threadsafe"))
        if internals.running_loop() is self:
            raise error
        return Handle(callback, args, context)  # an exception would only end a library's thread

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> Any:
        return self.call_at(self.clock + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = Handle(callback, args, context)
        handle.time = when
        self.replayer.start_timer(when, handle)
        return handle

    def create_future(self) -> Future:
        maker = sys._getframe(1)
        purpose = internals.purpose_of_future(maker)
        if purpose is not Purpose.PERDURE:
            self._check_future(purpose, maker)
        future = Future(loop=self)
        future.purpose = purpose
        # Which futures asyncio makes for itself depends on its version, and it puts none of them in a set.
        counts = self._rules < 2 or purpose is Purpose.UNKNOWN or purpose is Purpose.SHIELD
        future.number = self.number() if counts else id(future) >> 4
        return future

    def future_of_call(self) -> Future:
        """As `create_future`, for the outcome of a step or a child, with no need to ask who calls."""
        future = Future(loop=self)
        future.purpose, future.number = Purpose.PERDURE, self.number() if self._rules < 2 else id(future) >> 4
        return future

    def _check_future(self, purpose: Purpose, maker: FrameType) -> None:
        if purpose is Purpose.THREAD:
            raise _refusal(internals.thread_starter(maker))
        if purpose is Purpose.UNKNOWN:
            self._has_unknown_futures = True
        elif purpose is Purpose.JOIN and any(
            each.get_loop() is not self and not each.done() for each in internals.inputs_of_wait(maker)
        ):
            raise Invalid(FOREIGN)

    def create_task(
        self, coro: Any, *, name: Any = None, context: Any = None, eager_start: Any = None
    ) -> Task:
        starter = internals.task_starter(sys._getframe(1))
        if starter is not None and not internals.is_wait_for(starter):
            if self._rules >= 2:
                return self._hold_back(coro, starter)
            if type(coro) is not Call:
                coro.close()
                raise Invalid(
                    "asyncio.as_completed starts bare coroutines in an order that differs on replay; "
                    "wrap each in asyncio.create_task first"
                )
        task = self._new_task(coro, name, context)
        if starter is not None and self._rules >= 2 and type(parent := asyncio.current_task(self)) is Task:
            # Since Python 3.12, `wait_for` makes no task. So its task counts as the one that called it.
            task.number, task.numbers = parent.number, parent.numbers
        else:
            task.number = self.number()
            task.numbers = numbers_under(task.number)
        self._tasks.append(task)
        if len(self._tasks) > self._prune_at:
            self._prune_at = 2 * len(self.unfinished()) + 16
        return task

    def _new_task(self, coroutine: Any, name: Any = None, context: Any = None) -> Task:
        task = Task.__new__(Task)
        # asyncio files it in one set with the tasks of all other runs, whose numbers are the same as its own.
        task.number, task.cleans_up = id(task) >> 4, False
        coroutine = coroutine.coroutine if type(coroutine) is Call else coroutine
        Task.__init__(task, coroutine, loop=self, name=name, context=context)
        self._tasks_made += 1
        return task

    def _hold_back(self, coroutine: Any, as_completed: FrameType) -> Task:
        """Makes a task for `as_completed`, which starts in the next round, once its batch is in order."""
        if as_completed not in self._batches:
            self._batches[as_completed] = Batch(internals.input_of_as_completed(as_completed), self.number())
        batch = self._batches[as_completed]
        try:
            place, number = batch.place(coroutine, coroutine.number if type(coroutine) is Call else None)
        except Invalid:
            coroutine.close()
            for task, _ in batch.in_order():
                task.cancel()
            raise
        task = self._new_task(coroutine)
        task.number, task.numbers = number, numbers_under(number)
        batch.add(place, (task, self.ready.pop()))
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.unloading and not self.replayer.replaying:
            logger.error(
                "in run %r: %s", self.replayer.run, context["message"], exc_info=context.get("exception")
            )

    def get_debug(self) -> bool:
        # Every new future asks this, which is the loop's only sight of those that it does not make itself.
        maker = sys._getframe(1)
        if maker.f_globals is not _THIS_MODULE:
            purpose = internals.purpose_of_future(maker)
            self._check_future(purpose, maker)
            if purpose is Purpose.GATHER and self._rules >= 2:
                future = internals.gathering_future(maker)
                future.__class__, future.number = _NumberedGather, self.number()
        return False

    def get_task_factory(self) -> None:
        return None

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False


async def _close(generator: AsyncGenerator[Any, Any]) -> None:
    await generator.aclose()


def _drop_cancellation(task: Task) -> None:
    """A task keeps the error until asked for it, and its traceback leads through `drain` back to the task."""
    if task.cancelled():
        with contextlib.suppress(asyncio.CancelledError):
            task.result()


def _refusal(what: str) -> Invalid:
    return Invalid(f"a workflow's body cannot do I/O or use threads ({what}); move that work into a step")


def _forbidden(name: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal(f"loop.{name}")

    return method


for _name, _member in vars(asyncio.AbstractEventLoop).items():
    if callable(_member) and not _name.startswith("_") and _name not in vars(WorkflowLoop):
        setattr(WorkflowLoop, _name, _forbidden(_name))
