"""A function's arguments as one JSON object, keyed by parameter, and its result as one value."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import msgspec
from msgspec import Raw

from perdure.core.errors import Invalid
from perdure.core.values import Shape, canonical, encode_for_receiver, shape_of

_START_OPTIONS = ("id", "key", "labels", "delay", "at", "priority", "timeout", "signal")
NO_ARGUMENTS = Raw(b"{}")
_split = msgspec.json.Decoder(dict[str, Raw]).decode
_join = msgspec.json.encode


class Signature:
    """Stores the calls of one function. `title` names it in errors, as in "step 'charge'"."""

    def __init__(self, function: Callable[..., Any], title: str) -> None:
        self._function = function
        self.title = title
        self.result_title = f"the result of {title}"
        self.python = inspect.signature(function)
        parameters = self.python.parameters
        self._names = tuple(parameters)
        self._simple = all(p.kind is Parameter.POSITIONAL_OR_KEYWORD for p in parameters.values())

    @functools.cached_property
    def hints(self) -> dict[str, Any]:
        """Read at first use, so that annotations may name classes defined further down."""
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        if not (inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__")):
            function = type(function).__call__
        try:
            return typing.get_type_hints(function, include_extras=True)
        except (NameError, TypeError, AttributeError, SyntaxError) as error:
            raise Invalid(
                f"the annotations of {self.title} cannot be read: {error}; define its types at module level"
            ) from None

    @functools.cached_property
    def result(self) -> Shape:
        hint = self.hints.get("return", Any)
        return shape_of(type(None) if hint in (typing.NoReturn, typing.Never) else hint)

    @functools.cached_property
    def parameters(self) -> dict[str, tuple[Shape, str]]:
        shapes = {}
        for name, parameter in self.python.parameters.items():
            hint = self.hints.get(name, Any)
            if parameter.kind is Parameter.VAR_POSITIONAL:
                hint = list[hint]  # type: ignore[valid-type]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                hint = dict[str, hint]  # type: ignore[valid-type]
            shapes[name] = shape_of(hint), f"argument {name!r} of {self.title}"
        return shapes

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Raw:
        if self._simple and not kwargs and len(args) == len(self._names):
            given = dict(zip(self._names, args, strict=False))
        else:
            given = _bind(self.python, self.title, args, kwargs)
        for name, value in given.items():
            shape, where = self.parameters[name]
            given[name] = shape.encode(value, where)
        return Raw(_join(given))

    def decode(self, data: Raw) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of a stored call, read by today's annotations."""
        given = self._values(data)
        if self._simple and tuple(given) == self._names:
            return tuple(given.values()), {}
        bound = inspect.BoundArguments(self.python, self._with_defaults(given))
        return bound.args, bound.kwargs

    def same(self, one: Raw, other: Raw) -> bool:
        """Whether two stored calls pass the same values, once today's defaults are filled in."""
        if one == other:
            return True
        try:
            left, right = self._values(one), self._values(other)
            passed = left.keys() | right.keys()
            left, right = self._with_defaults(left), self._with_defaults(right)
            return all(_equal(left.get(name), right.get(name)) for name in passed)
        except (Invalid, TypeError):
            return False

    def outline(self) -> list[tuple[str, int, bool]]:
        """Each parameter's name, kind, and whether it has a default: what a bare client needs."""
        return [(p.name, int(p.kind), p.default is not p.empty) for p in self.python.parameters.values()]

    def _values(self, data: Raw) -> dict[str, Any]:
        given: dict[str, Any] = _split(data)
        for name, value in given.items():
            if name not in self.parameters:
                raise Invalid(f"{self.title} has no parameter {name!r}, which a stored call passes")
            shape, where = self.parameters[name]
            given[name] = shape.decode(value, where)
        return given

    def _with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        filled = {}
        for name, parameter in self.python.parameters.items():
            if name in given:
                filled[name] = given[name]
            elif parameter.default is not parameter.empty:
                filled[name] = parameter.default
            elif parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                raise Invalid(f"{self.title} needs {name!r}, which a stored call lacks; give it a default")
        return filled


def _equal(left: Any, right: Any) -> bool:
    # Not every set can be sorted, and not every class can be compared.
    return (type(left) is type(right) and left == right) or canonical(left) == canonical(right)


def encode_by_outline(
    outline: Sequence[tuple[str, int, bool]], title: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Raw:
    """A call of a function that only another node has."""
    python = inspect.Signature(
        [
            Parameter(name, inspect._ParameterKind(kind), default=None if optional else Parameter.empty)
            for name, kind, optional in outline
        ]
    )
    given = _bind(python, title, args, kwargs)
    return Raw(_join({k: encode_for_receiver(v, f"argument {k!r} of {title}") for k, v in given.items()}))


def _bind(
    python: inspect.Signature, title: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    try:
        given = dict(python.bind(*args, **kwargs).arguments)
    except TypeError as error:
        options = _START_OPTIONS if not title.startswith("step") else ()
        stray = [name for name in kwargs if name in options and name not in python.parameters]
        hint = f"; an option goes in .options({stray[0]}=...)" if stray else ""
        raise Invalid(f"wrong arguments for {title}: {error}{hint}") from None
    for name, value in given.items():
        if python.parameters[name].kind is Parameter.VAR_POSITIONAL:
            given[name] = list(value)
    return given
