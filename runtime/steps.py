"""`@step`: a function whose calls are recorded, retried, and never repeated once they have finished."""

import asyncio
import copy
import functools
import inspect
import types
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from msgspec import Raw

from perdure import context
from perdure.core import checks
from perdure.core.checks import Duration
from perdure.core.errors import Invalid
from perdure.core.ledger.requests import Gate
from perdure.core.retry import Retry
from perdure.core.signature import Signature
from perdure.limits import Limit, Rate, check_limits, gates
from perdure.workflows.loop import WorkflowLoop

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

DEFAULT_RETRY = Retry()


class Step(Generic[P, R_co]):
    """Made by `@step`. Calling it gives an awaitable, whether the function is async or plain."""

    def __init__(self, function: Callable[..., Any], name: str | None, **options: Any) -> None:
        if isinstance(function, Step) or not callable(function):
            raise Invalid(
                f"@step takes a function, not {function!r}; give options by keyword, as in @step(name=…)"
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Invalid(f"{function.__name__!r} is a generator, and a step must return; stream with emit()")
        functools.update_wrapper(self, function, updated=())
        self.name = checks.text(
            getattr(function, "__name__", None) if name is None else name, "a step's name"
        )
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._signature = Signature(function, f"step {self.name!r}")
        self._retry: Retry | None = None
        self._timeout: float | None = None
        self._heartbeat: float | None = None
        self._limits: tuple[Limit | Rate, ...] = ()
        self._check_args = True
        self._set(**options)

    def __repr__(self) -> str:
        return f"<step {self.name!r}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R_co]:
        loop = asyncio._get_running_loop()
        if type(loop) is WorkflowLoop:
            return loop.replayer.call_step(self, args, kwargs)
        return context.run_directly(self.name, self._function, self._is_async, args, kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Step[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Step[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method it is bound to its instance, which is no argument and is not stored."""
        if instance is None or not inspect.isfunction(self._function):
            return self
        bound = copy.copy(self)
        bound._function = types.MethodType(self._function, instance)
        bound._signature = Signature(bound._function, self._signature.title)
        return bound

    def options(
        self,
        *,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        heartbeat: Duration | None = None,
        concurrency: Limit | None = None,
        rate: Rate | None = None,
        check_args: bool | None = None,
    ) -> Self:
        """The same step, with these in place of its own options."""
        changed = copy.copy(self)
        if name is not None:
            changed.name = checks.text(name, "a step's name")
        changed._set(retry, timeout, heartbeat, concurrency, rate, check_args)
        return changed

    def _set(
        self,
        retry: Retry | None,
        timeout: Duration | None,
        heartbeat: Duration | None,
        concurrency: Limit | None,
        rate: Rate | None,
        check_args: bool | None,
    ) -> None:
        title = f"step {self.name!r}"
        self._retry = check_retry(retry, title) or self._retry
        self._timeout = checks.time_limit(timeout, f"timeout of {title}") or self._timeout
        self._heartbeat = checks.time_limit(heartbeat, f"heartbeat of {title}") or self._heartbeat
        limits = self._limits + check_limits(concurrency, rate, title)
        self._limits = tuple({type(limit): limit for limit in limits}.values())
        self._check_args = self._check_args if check_args is None else check_args

    def _gates(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Gate]:
        if not self._limits:
            return []
        call = self._signature.python.bind(*args, **kwargs)
        call.apply_defaults()
        return gates(self._limits, f"step {self.name!r}", call.args, call.kwargs)


def check_retry(retry: object, title: str) -> Retry | None:
    if retry is not None and not isinstance(retry, Retry):
        raise Invalid(f"retry of {title} must be a Retry, such as Retry(attempts=3); got {retry!r}")
    return retry


class StepInvocation:
    """One call of a step, as the run actor needs it. Each attempt decodes its own copy of the arguments."""

    __slots__ = ("args", "gates", "heartbeat", "retry", "step", "timeout")

    def __init__(
        self,
        step: Step[..., Any],
        args: Raw,
        gates: list[Gate],
        retry: Retry | None = None,
        timeout: float | None = None,
    ) -> None:
        """`retry` and `timeout` are for a step that has none of its own."""
        self.step, self.args, self.gates = step, args, gates
        self.retry = step._retry or retry or DEFAULT_RETRY
        self.timeout, self.heartbeat = step._timeout or timeout, step._heartbeat

    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return self.step._signature.decode(self.args)

    def store(self, result: Any) -> Raw:
        signature = self.step._signature
        return signature.result.encode(result, signature.result_title)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Step[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Step[P, R]: ...


@overload
def step(function: Callable[P, Coroutine[Any, Any, R]], /) -> Step[P, R]: ...
@overload
def step(function: Callable[P, R], /) -> Step[P, R]: ...
@overload
def step(
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    heartbeat: Duration | None = None,
    concurrency: Limit | None = None,
    rate: Rate | None = None,
    check_args: bool = True,
) -> _Decorator: ...
def step(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    heartbeat: Duration | None = None,
    concurrency: Limit | None = None,
    rate: Rate | None = None,
    check_args: bool = True,
) -> Any:
    """Marks work with side effects. A plain function runs in a thread.

    `timeout` bounds one attempt, and `heartbeat` the time between its calls of `heartbeat()`.
    With `check_args=False` its arguments may differ on replay.
    """
    make = functools.partial(
        Step[..., Any],
        name=name,
        retry=retry,
        timeout=timeout,
        heartbeat=heartbeat,
        concurrency=concurrency,
        rate=rate,
        check_args=check_args,
    )
    return make if function is None else make(function)
