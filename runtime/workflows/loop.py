"""A workflow's private event loop. It has no I/O and no clock of its own, and its timers are durable."""

import asyncio
import contextlib
import contextvars
import logging
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from perdure.core.errors import Invalid

if TYPE_CHECKING:
    from perdure.workflows.replayer import Replayer

T = TypeVar("T")
logger = logging.getLogger("perdure")

MAX_ROUNDS = 1_000_000
"""Passes over the ready queue for one event, after which the body is taken to be spinning."""
_UNLOAD_TRIES = 1000
"""Each await of a clean-up takes one, and an exit stack may hold hundreds."""
_UNLOAD_ROUNDS = 200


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


# asyncio keeps tasks and futures in sets. Hashed by creation number, they are in one order on every replay.


class Future(asyncio.Future[Any]):
    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number


class Task(asyncio.Task[Any]):
    __slots__ = ("number",)
    number: int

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


class WorkflowLoop(asyncio.AbstractEventLoop):
    def __init__(self, replayer: "Replayer") -> None:
        self.replayer = replayer
        self.clock = 0.0
        self.ready: list[Handle] = []
        self.unloading = False
        self._count = 0
        self._tasks: list[Task] = []
        self._generators: list[AsyncGenerator[Any, Any]] = []
        self._prune_at = 16

    def number(self) -> int:
        self._count += 1
        return self._count

    def drain(self, rounds: int = MAX_ROUNDS) -> None:
        """Runs until every task waits for an event. Call it from a callback of the host's loop."""
        outer, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        asyncio._set_running_loop(self)
        # The host's hooks would run a generator's `finally` on the host's loop, where steps are not recorded.
        sys.set_asyncgen_hooks(self._keep_generator, None)
        try:
            for _ in range(rounds):
                if not self.ready:
                    return
                batch, self.ready = self.ready, []
                for handle in batch:
                    if handle.callback is not None:
                        try:
                            handle.context.run(handle.callback, *handle.args)
                        except Exception as error:
                            self.call_exception_handler({"message": "a callback failed", "exception": error})
            self.ready = []
            raise Spinning
        finally:
            sys.set_asyncgen_hooks(*hooks)
            asyncio._set_running_loop(outer)

    def unfinished(self) -> list[Task]:
        self._tasks = [task for task in self._tasks if not task.done()]
        return list(self._tasks)

    def close_generators(self) -> bool:
        """Starts a task to close each suspended async generator, and says whether there was one."""
        generators, self._generators = self._generators, []
        suspended = [each for each in generators if each.ag_frame is not None]  # type: ignore[attr-defined]
        for generator in suspended:
            self.create_task(_close(generator), context=contextvars.Context())
        return bool(suspended)

    def unload(self) -> bool:
        """Unwinds every task. What their `finally` blocks await never completes, and is cancelled in turn.

        Says whether that ended them all.
        """
        self.unloading = True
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
        # where its steps would really run, so it is kept for good, even through the interpreter's exit.
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return False

    def _keep_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        self._generators.append(generator)
        self._prune()

    def _prune(self) -> None:
        if len(self._tasks) + len(self._generators) > self._prune_at:
            self._generators = [each for each in self._generators if each.ag_frame is not None]  # type: ignore[attr-defined]
            self._prune_at = 2 * (len(self.unfinished()) + len(self._generators)) + 16

    # The part of asyncio's interface that a body may use.

    def time(self) -> float:
        return self.clock

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = Handle(callback, args, context)
        self.ready.append(handle)
        return handle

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
        future = Future(loop=self)
        self._count = future.number = self._count + 1
        return future

    def create_task(
        self, coro: Any, *, name: Any = None, context: Any = None, eager_start: Any = None
    ) -> Task:
        if type(coro) is Call:
            coro = coro.coroutine
        elif self._tasks:
            _refuse_address_order(coro)
        task = Task.__new__(Task)
        # asyncio files it in one set with the tasks of all other runs, whose numbers are the same as its own.
        task.number = id(task) >> 4
        Task.__init__(task, coro, loop=self, name=name, context=context)
        self._count = task.number = self._count + 1
        self._tasks.append(task)
        self._prune()
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.unloading and not self.replayer.replaying:
            logger.error(
                "in run %r: %s", self.replayer.run, context["message"], exc_info=context.get("exception")
            )

    def get_debug(self) -> bool:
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


def _refuse_address_order(coroutine: Any) -> None:
    """`as_completed` puts bare coroutines in a set, and so starts them in an order that no replay repeats."""
    frame = sys._getframe(2)
    while frame.f_globals is vars(asyncio.tasks) and frame.f_back is not None:
        if frame.f_code.co_qualname in ("as_completed", "_AsCompletedIterator.__init__"):
            coroutine.close()
            raise Invalid(
                "asyncio.as_completed starts bare coroutines in an order that differs on replay; "
                "wrap each in asyncio.create_task first"
            )
        frame = frame.f_back


def _forbidden(name: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise Invalid(
            f"a workflow's body cannot do I/O or use threads (loop.{name}); move that work into a step"
        )

    return method


for _name, _member in vars(asyncio.AbstractEventLoop).items():
    if callable(_member) and not _name.startswith("_") and _name not in vars(WorkflowLoop):
        setattr(WorkflowLoop, _name, _forbidden(_name))
