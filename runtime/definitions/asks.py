"""`Ask`: the name of a request to a workflow, with the types of its payload and its reply."""

from typing import Any, Generic, TypeVar, overload

from perdure.core import checks
from perdure.core.values import shape_of

T = TypeVar("T")
R = TypeVar("R")
# An annotation of `self` may not use the class's own type variables.
Payload = TypeVar("Payload")
Reply = TypeVar("Reply")


class Ask(Generic[T, R]):
    """A body answers it inside `async with handle(...)`, and `run.ask` sends it.

    Raises `Invalid` for a type that cannot be stored.
    """

    @overload
    def __init__(self, name: str, type: type[T], *, reply: type[R]) -> None: ...
    @overload
    def __init__(
        self: "Ask[Payload, Any]", name: str, type: type[Payload], *, reply: object = Any
    ) -> None: ...
    @overload
    def __init__(self: "Ask[None, Reply]", name: str, type: None, *, reply: type[Reply]) -> None: ...
    @overload
    def __init__(self: "Ask[Any, Reply]", name: str, type: object = Any, *, reply: type[Reply]) -> None: ...
    @overload
    def __init__(self: "Ask[Any, Any]", name: str, type: object = Any, *, reply: object = Any) -> None: ...
    def __init__(self, name: str, type: object = Any, *, reply: object = Any) -> None:
        self.name = checks.text(name, "a request's name")
        self.type = type
        self.reply = reply
        # As for a signal, the shapes are looked up again at each use.
        shape_of(type)
        shape_of(reply)

    def __repr__(self) -> str:
        return f"Ask({self.name!r}, {self.type!r}, reply={self.reply!r})"
