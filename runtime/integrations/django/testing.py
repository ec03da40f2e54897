"""What `runtime()` is under Django's test runner: a worker on a memory store, new for each test.

A test must not reach the project's real store. And a `TestCase` runs inside a transaction that never commits,
which neither an outbox nor another thread's connection could see into. So a start waits in Django's list of
`on_commit` callbacks, which a rollback prunes, and a step borrows the test's own connections.
"""

import contextlib
import contextvars
import functools
import logging
import sys
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import attrs
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from perdure.blocking.bridge import Bridge
from perdure.blocking.runtime import BlockingRun, BlockingRuntime
from perdure.client import drivers
from perdure.core.errors import NotFound, Unsupported, WrongState
from perdure.definitions.signals import encode_signal
from perdure.definitions.startable import spec_of
from perdure.integrations.django import project
from perdure.plugin import ProcessPlugin, StepContext
from perdure.runtime import Runtime

T = TypeVar("T")
logger = logging.getLogger("perdure")

_HAS_TURN = contextvars.ContextVar("perdure.django.has_turn", default=False)
_GRACE = 5
"""Seconds for the steps that a `TransactionTestCase` leaves running to end, before its rows are deleted."""


def is_active() -> bool:
    """Django's runner and pytest-django both call `setup_test_environment`, which leaves this mark.

    The mail's `outbox` is no such mark, since a project may keep its mail in memory outside tests.
    """
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def _test_cases(connection: BaseDatabaseWrapper) -> list[object]:
    """The `atomic()` blocks that `TestCase` has opened: one for the class, and one for the test."""
    return [block for block in connection.atomic_blocks if getattr(block, "_from_testcase", False)]


def in_own_atomic(connection: BaseDatabaseWrapper) -> bool:
    """Whether it is inside an `atomic()` other than a `TestCase`'s."""
    return len(connection.atomic_blocks) > len(_test_cases(connection))


@attrs.define(eq=False)
class _OnCommit:
    """A call that is made once, by the commit or by `_TestBridge`."""

    call: Callable[[], object]
    starts: str | None = None
    """The id of the run that it starts."""
    made: bool = False

    def __call__(self) -> None:
        if not self.made:
            self.made = True
            self.call()


class _TestBridge(Bridge):
    """Under a `TestCase`, the test and the steps take turns with its connections.

    The test has the turn except while it waits in a call of the runtime.
    """

    def __init__(self, runtime: Runtime, lent: list[BaseDatabaseWrapper], turn: threading.Lock) -> None:
        super().__init__(runtime)
        self._lent, self._turn, self._test = lent, turn, threading.get_ident()

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        if not self._lent or threading.get_ident() != self._test or any(map(in_own_atomic, self._lent)):
            return super().call(work)
        for connection in self._lent:
            for _, callback, _ in list(connection.run_on_commit):
                if isinstance(callback, _OnCommit):
                    callback()
        self._turn.release()
        try:
            return super().call(work)
        finally:
            self._turn.acquire()


class _TestRuntime(BlockingRuntime):
    def __init__(self, test: list[object]) -> None:
        self.test, self.thread = test, threading.get_ident()
        self._lent = [each for each in connections.all(initialized_only=True) if _test_cases(each)]
        self._turn, self._over = threading.Lock(), False
        options = project.options(store="memory://", worker=True, shutdown_grace=0 if self._lent else _GRACE)
        if self._lent:
            self._turn.acquire()
        lend = self._lend if self._lent else None
        # A child process would read the project's settings, and so reach its real database.
        options["plugins"].append(ProcessPlugin("django test", around_thread=lend, on_threads=True))
        super().__init__(project.definitions(), **options)
        self._bridge = _TestBridge(self._behind, self._lent, self._turn)

    def _lend(self, context: StepContext, proceed: Callable[[], Any]) -> Any:
        # A plain step that another has called is part of that one's turn.
        with contextlib.nullcontext() if _HAS_TURN.get() else self._turn:
            if self._over:
                raise RuntimeError("the test that started this run has ended")
            _HAS_TURN.set(True)
            with _lending(self._lent):
                return proceed()

    def close(self) -> None:
        self._over = True
        self.__exit__()
        if self._lent:
            self._turn.release()

    def within(self, transaction: Any) -> Any:
        return _Deferred(self, transaction)


@contextlib.contextmanager
def _lending(lent: list[BaseDatabaseWrapper]) -> Iterator[None]:
    """As `LiveServerTestCase` lends them to its server's thread."""
    for connection in lent:
        connection.inc_thread_sharing()
        connections[connection.alias] = connection
    try:
        yield
    finally:
        for connection in lent:
            del connections[connection.alias]
            connection.dec_thread_sharing()


@attrs.frozen
class _Deferred:
    """Stands in for `Within`."""

    runtime: BlockingRuntime
    connection: BaseDatabaseWrapper

    def start(self, definition: Any, /, *args: Any, **kwargs: Any) -> BlockingRun[Any]:
        found: Any = self.runtime.definition(definition) if isinstance(definition, str) else definition
        spec = spec_of(found)
        spec.encode(args, kwargs)  # raises now for a wrong call
        if spec.options.key is not None:
            raise Unsupported("key", "transactions")
        id = spec.options.id or uuid.uuid4().hex
        run: BlockingRun[Any] = self.runtime.get(id, of=found)
        run.created = not self._exists(run)
        self._defer(_OnCommit(lambda: self.runtime.start(found.options(id=id), *args, **kwargs), starts=id))
        return run

    def signal(self, run_id: str, name: Any, payload: object = None, *, id: str | None = None) -> None:
        def send() -> None:
            try:
                run.signal(name, payload, id=id)
            except (NotFound, WrongState) as refusal:
                logger.error("a signal from a transaction to run %r was refused: %s", run_id, refusal)

        run = self.runtime.get(run_id)
        encode_signal(name, payload)  # raises now for a wrong call
        self._defer(_OnCommit(send))

    def _defer(self, call: _OnCommit) -> None:
        if not self.connection.in_atomic_block:
            raise drivers.no_transaction("the transaction given to within()")
        self.connection.on_commit(call)

    def _exists(self, run: BlockingRun[Any]) -> bool:
        try:
            run.info()
        except NotFound:
            waiting = [callback for _, callback, _ in self.connection.run_on_commit]
            return any(
                isinstance(each, _OnCommit) and not each.made and each.starts == run.id for each in waiting
            )
        return True


_lock = threading.Lock()
_current: _TestRuntime | None = None


def runtime() -> BlockingRuntime:
    global _current
    test = [block for each in connections.all(initialized_only=True) for block in _test_cases(each)]
    if _current is not None and _current.thread == threading.get_ident() and _current.test != test:
        _reset()
    with _lock:
        if _current is None:
            _current = _TestRuntime(test).__enter__()
            _reset_after_each_test()
        return _current


def _reset() -> None:
    global _current
    try:
        if _current is not None:
            _current.close()  # a step that is still ending gets this runtime, and opens no other
    finally:
        _current = None


@functools.cache
def _reset_after_each_test() -> None:
    """Django has no signal for a test's end, so this wraps the method that then cleans its database."""
    from django.test import SimpleTestCase, TransactionTestCase

    def reset_and_tear_down(case: object, tear_down: Callable[[object], None]) -> None:
        _reset()
        tear_down(case)

    kinds: list[Any] = [SimpleTestCase, TransactionTestCase]
    for kind in kinds:
        kind._post_teardown = functools.partialmethod(reset_and_tear_down, kind._post_teardown)  # noqa: SLF001
