"""`transactional`: a step whose writes to the application's database happen exactly once."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from perdure.core.annotations import signature_of
from perdure.core.decorators import innermost, is_async
from perdure.core.errors import Invalid
from perdure.definitions.steps import SETTLE, Step
from perdure.execution.transactions import Transactional
from perdure.storage.store import finish_now

__all__ = ["transactional"]

P = ParamSpec("P")
R = TypeVar("R")
Connection = TypeVar("Connection")
Connection_co = TypeVar("Connection_co", covariant=True)


class _Decorator(Protocol[Connection_co]):
    def __call__(self, function: Callable[Concatenate[Connection_co, P], R], /) -> Callable[P, R]: ...


@overload
def transactional(begin: Callable[[], AbstractContextManager[None]]) -> _Decorator[Any]: ...
@overload
def transactional(begin: Callable[[], AbstractAsyncContextManager[Connection]]) -> _Decorator[Connection]: ...
@overload
def transactional(begin: Callable[[], AbstractContextManager[Connection]]) -> _Decorator[Connection]: ...
def transactional(begin: Callable[[], Any]) -> _Decorator[Any]:
    """Goes under `@step`, and makes the step's writes happen exactly once.

    `begin()` gives a context manager, sync or async, that yields a session or a connection and commits at
    its end, such as SQLAlchemy's `Session.begin` or Django's `atomic`. The function gets what it yields as
    its first argument, which callers leave out. The step's result commits with its writes, in the table
    `perdure_step_results`, and a repeat of the step gets that result.

    Raises `Invalid` if `begin` is no function, or if the decorated one has no parameter for the session.
    """
    if not callable(begin) or hasattr(type(begin), "__enter__") or hasattr(type(begin), "__aenter__"):
        raise Invalid(
            "transactional takes a function that begins a transaction, as in transactional(Session.begin); "
            f"got a {type(begin).__name__}"
        )
    return functools.partial(_wrap, begin)


def _wrap(begin: Callable[[], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, Step) or not callable(function):
        raise Invalid(f"@transactional(begin) takes a function, and goes under @step; got {function!r}")
    title = f"transactional {getattr(function, '__name__', 'function')!r}"
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise Invalid(f"{title} is a generator, and must return")
    signature = signature_of(function)
    parameters = list(signature.parameters.values())
    if (
        not parameters
        or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD
        or parameters[0].name in ("self", "cls")
    ):
        raise Invalid(f"the first parameter of {title} must be for the session or connection")
    step = Transactional(begin, function, is_async(function) or is_async(innermost(function)), title)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await step.call(args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return finish_now(step.call(args, kwargs))

    wrapper = functools.wraps(function)(call_async if step.is_async else call)
    vars(wrapper)["__signature__"] = signature.replace(parameters=parameters[1:])
    vars(wrapper)[SETTLE] = step.settle if step.is_async else lambda: finish_now(step.settle())
    return wrapper
