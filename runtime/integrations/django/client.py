"""`runtime()`: each process's own runtime, whose starts join Django's open transaction."""

import atexit
import os
import threading
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from perdure.blocking.bridge import Bridge
from perdure.blocking.runtime import BlockingRun, BlockingRuntime, runtime_behind
from perdure.core.errors import Invalid, NotFound, Unsupported
from perdure.integrations.django import project, testing
from perdure.runtime import Runtime
from perdure.tooling import lending

_REMEDY = "this start cannot join the open atomic(), so make it in transaction.on_commit(lambda: ...)"


class CannotJoin(Unsupported):
    """The `Unsupported` of a start inside `atomic()`, whose remedy is not another store."""

    def __init__(self, refusal: Unsupported) -> None:
        super().__init__(refusal.field, refusal.missing)
        self.reason = str(refusal)

    def __str__(self) -> str:
        return f"{_REMEDY}: {self.reason}"


class _Opened:
    """The runtime of one process, opened when it is first used."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runtime: BlockingRuntime | None = None

    def get(self) -> BlockingRuntime:
        if testing.is_active():
            return testing.runtime()
        with self._lock:
            if self._runtime is None:
                self._runtime = _open()
                atexit.register(self._runtime.__exit__)
            return self._runtime


def _open() -> BlockingRuntime:
    made = BlockingRuntime(project.definitions(), **(options := project.options()))
    if options["worker"] or _sqlite_database() not in _open_transactions():
        return made.__enter__()
    # Opening a runtime writes to its store, and the caller's own transaction may hold SQLite's one lock.
    lending.as_guest(lending.redirected(made, "runtime()", None, create=False))
    try:
        return made.__enter__()
    except NotFound as error:
        raise NotFound(f"{error}; run `manage.py migrate`, which makes perdure's tables") from None


_by_process: dict[int, _Opened] = {}
"""A forked child keeps its parent's entry, since it must not close what the parent has open."""


def _opened() -> BlockingRuntime:
    return _by_process.setdefault(os.getpid(), _Opened()).get()


def _sqlite_database() -> BaseDatabaseWrapper | None:
    """The caller's connection to the file that holds the store, if Django's SQLite file does."""
    given = project.setting()
    connection = connections[given["database"]]
    return connection if given.get("store") is None and project.is_sqlite_file(connection) else None


def _open_transactions() -> list[BaseDatabaseWrapper]:
    """The caller's connections that are inside `atomic()`."""
    return [each for each in connections.all(initialized_only=True) if testing.in_own_atomic(each)]


class _Client(BlockingRuntime):
    """Stands in front of the calling process's runtime, so a reference to it survives a fork."""

    def __init__(self) -> None:
        pass

    @property
    def _bridge(self) -> Bridge:  # type: ignore[override]
        return _opened()._bridge  # noqa: SLF001 - another of its own kind

    @property
    def _behind(self) -> Runtime:  # type: ignore[override]
        return runtime_behind(_opened())

    def __enter__(self) -> Any:
        raise Invalid("runtime() opens by itself and stays open, so use it without `with`")

    def within(self, transaction: object) -> Any:
        return _opened().within(transaction)

    def start(self, definition: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (transactions := _open_transactions()):
            return _opened().start(definition, *args, **kwargs)
        alias = project.setting()["database"]
        connection = next((each for each in transactions if each.alias == alias), transactions[0])
        try:
            run: BlockingRun[Any] = self.within(connection).start(definition, *args, **kwargs)
        except Unsupported as refusal:
            raise CannotJoin(refusal) from None
        except Invalid as refusal:
            if "within()" not in str(refusal):  # it is about the start, and not the transaction
                raise
            raise Invalid(f"{_REMEDY}: {refusal}") from None
        return run


_CLIENT = _Client()


def runtime() -> BlockingRuntime:
    """The project's runtime, for any thread of any process. It opens when first used, and again after a fork.

    Inside `atomic()` its `start` takes effect if and only if that transaction commits. A start that cannot
    join the transaction raises `Invalid` or `Unsupported`; make it in `transaction.on_commit` instead.
    """
    return _CLIENT


def before_request(**_: object) -> None:
    """Opens a web process that is a worker, which must not wait for a view, or open inside its `atomic()`."""
    if project.setting().get("worker"):
        _opened()


def after_migrate(using: str, **_: object) -> None:
    """Makes the store's tables on SQLite, where a first start inside `atomic()` could not."""
    if testing.is_active():
        return
    if (database := _sqlite_database()) and database.alias == using and not database.in_atomic_block:
        with BlockingRuntime(project.definitions(), **project.options(worker=False)):
            pass
