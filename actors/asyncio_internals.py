"""What a workflow's private event loop relies on, of asyncio and anyio, that they do not promise.

The loop is only told "make a future" or "make a task". To keep a body deterministic it must sometimes know
what for, and it learns that from the function that asks. Each assumption here has a test in
tests/actors/test_asyncio_internals.py, so that a new Python which breaks one says which.
"""

import asyncio
import enum
from collections.abc import Callable
from types import FrameType
from typing import Any

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
"""This thread's running loop, or `None` where `asyncio.get_running_loop` would raise."""

set_running_loop: Callable[[asyncio.AbstractEventLoop | None], None] = asyncio._set_running_loop

WAKE_SLEEPER: Callable[..., None] = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]
"""The callback of the timers of `asyncio.sleep`, and of no timeout's."""

GatheringFuture: Any = asyncio.tasks._GatheringFuture  # type: ignore[attr-defined]
"""The class of what `asyncio.gather` returns."""


class Purpose(enum.Enum):
    """What a future is made for."""

    LOCK = enum.auto()
    """A wait for a lock, a semaphore, a condition or a queue, which only another task can end."""
    EVENT = enum.auto()
    SLEEP = enum.auto()
    JOIN = enum.auto()
    """A wait for other tasks. The future stays inside asyncio."""
    SHIELD = enum.auto()
    GATHER = enum.auto()
    THREAD = enum.auto()
    """The result of a thread, which is about to be asked for."""
    PERDURE = enum.auto()
    """The outcome of a step, a child, a claim or a `receive`."""
    UNKNOWN = enum.auto()


_BY_MODULE = {
    "asyncio.locks": Purpose.LOCK,
    "asyncio.queues": Purpose.LOCK,
    "asyncio.tasks": Purpose.JOIN,
    "asyncio.taskgroups": Purpose.JOIN,
}
_BY_FUNCTION = {
    ("asyncio.locks", "Event.wait"): Purpose.EVENT,
    ("asyncio.tasks", "sleep"): Purpose.SLEEP,
    ("asyncio.tasks", "shield"): Purpose.SHIELD,
    ("asyncio.tasks", "gather"): Purpose.SHIELD,  # of nothing: a plain future, which the caller also gets
    ("asyncio.tasks", "_GatheringFuture.__init__"): Purpose.GATHER,
    ("asyncio.futures", "wrap_future"): Purpose.THREAD,
}
_TASKS_MODULE = vars(asyncio.tasks)
_AS_COMPLETED = {"as_completed": "fs", "_AsCompletedIterator.__init__": "aws"}
"""Where `as_completed` starts its tasks, before and since Python 3.13, with the name of its input there."""
_FOREIGN_LOOP = (
    "attached to a different loop",
    "bound to a different event loop",
    "belongs to a different loop",
)


def purpose_of_future(maker: FrameType) -> Purpose:
    """`maker` is the frame that calls `loop.create_future`, or `Future()`, which calls `loop.get_debug`."""
    module = maker.f_globals.get("__name__", "")
    if module.startswith("perdure.workflows."):
        return Purpose.PERDURE
    if _anyio_thread_call(maker) is not None:
        return Purpose.THREAD
    return _BY_FUNCTION.get((module, maker.f_code.co_qualname)) or _BY_MODULE.get(module, Purpose.UNKNOWN)


def thread_starter(maker: FrameType) -> str:
    """The name of the function that asks for a thread, where the purpose is `THREAD`."""
    frame = _anyio_thread_call(maker) or maker
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"


def _anyio_thread_call(frame: FrameType | None) -> FrameType | None:
    # The function that makes the future differs between anyio's releases. Its public caller does not.
    while frame is not None and (module := frame.f_globals.get("__name__", "")).startswith("anyio."):
        if module == "anyio.to_thread":
            return frame
        frame = frame.f_back
    return None


def gathering_future(maker: FrameType) -> Any:
    """The future that is being made, where the purpose is `GATHER`. Nothing has hashed it yet."""
    return maker.f_locals["self"]


def inputs_of_wait(maker: FrameType) -> "set[asyncio.Future[Any]]":
    """What `asyncio.wait` was given, if it is the one that makes the future."""
    return maker.f_locals["fs"] if maker.f_code.co_qualname == "_wait" else set()


def task_starter(caller: FrameType | None) -> FrameType | None:
    """The frame of `as_completed` or `wait_for`, if one of them is behind this call of `loop.create_task`."""
    while caller is not None and caller.f_globals is _TASKS_MODULE:
        name = caller.f_code.co_qualname
        if name in _AS_COMPLETED or name == "wait_for":
            return caller
        caller = caller.f_back
    return None


def is_wait_for(starter: FrameType) -> bool:
    return starter.f_code.co_qualname == "wait_for"


def input_of_as_completed(starter: FrameType) -> object:
    return starter.f_locals[_AS_COMPLETED[starter.f_code.co_qualname]]


def awaited_by(task: "asyncio.Task[Any]") -> "asyncio.Future[Any] | None":
    """The future at which a task is suspended."""
    return task._fut_waiter  # type: ignore[attr-defined,no-any-return]


def is_about_a_foreign_loop(error: BaseException) -> bool:
    """Whether it is asyncio's refusal of a future, lock, event or queue that belongs to another loop."""
    return type(error) in (RuntimeError, ValueError) and any(words in str(error) for words in _FOREIGN_LOOP)


def is_cancellation_poll(callback: object) -> bool:
    """Whether it is the callback by which an anyio cancel scope cancels its tasks again in every round."""
    return getattr(callback, "__qualname__", None) == "CancelScope._deliver_cancellation"
