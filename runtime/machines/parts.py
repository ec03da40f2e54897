"""The parts that a machine is declared with. Each checks itself; `Machine` checks how they fit together."""

import enum
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

from perdure.core import checks
from perdure.core.checks import Duration
from perdure.core.data import Bump, Json, check_bump, encode_object
from perdure.core.errors import Invalid
from perdure.core.values import Shape, encode_set_fields, shape_of
from perdure.definitions.startable import Startable
from perdure.definitions.steps import Step, step_spec


class _Parent(enum.Enum):
    PARENT = "PARENT"

    def __repr__(self) -> str:
        return "PARENT"


PARENT = _Parent.PARENT
"""As a target: the run that spawned this one, or whose subflow it is."""

Target: TypeAlias = Literal[_Parent.PARENT] | Callable[[Json], str]
Guard: TypeAlias = Callable[[Json], object]

_TYPE_MODULES = ("types", "typing", "typing_extensions")
"""Where annotations that are not classes come from: unions, literals, `list[int]`."""


class Spawn:
    """A task that starts an independent child, and stores its id under `into`.

    `input`, `key` and `into` may be functions of the data.
    """

    def __init__(
        self,
        definition: Startable,
        *,
        input: object = None,
        key: str | Callable[[Json], str] | None = None,
        into: str | Callable[[Json], str] | None = None,
    ) -> None:
        self.definition, self.input = _definition(definition, "Spawn"), _setting(input, "Spawn's input")
        self.key = None if key is None else _setting(key, "Spawn's key", checks.text)
        self.into = None if into is None else _setting(into, "Spawn's into", checks.text)


class Send:
    """A task that queues a transition at another machine, and does not wait.

    `target` is `PARENT`, or a function from the data to a run's id. `payload` may be a function of the data.
    """

    name: str
    """The transition's."""

    def __init__(self, target: Target, name: str, payload: object = None) -> None:
        self.target, self.name = _target(target, "Send"), checks.text(name, "Send's name")
        self.payload = _setting(payload, f"the payload of Send({name!r})", encode_set_fields)


class Update:
    """A task that queues an update at another machine, and does not wait.

    `target` is as for `Send`. `delta` is a JSON Merge Patch, or a function of the data that gives one.
    """

    def __init__(self, target: Target, delta: object) -> None:
        self.target, self.delta = _target(target, "Update"), _setting(delta, "Update's delta", encode_object)


Task: TypeAlias = Step[..., Any] | Spawn | Send | Update
Tasks: TypeAlias = Sequence[Task | tuple[Task, ...]]
"""Run in order. The members of a tuple run in parallel."""
Groups: TypeAlias = tuple[tuple[Task, ...], ...]


class On:
    """A transition that is sent from outside. With no `to` it re-enters the current state.

    `payload` is the type of what the sender gives. That is merged into the data, under the key `into` if
    there is one, and raises the part of the version that `bump` names. Then the `tasks` run. `only` names
    the states in which a shared transition applies.

    `when(data)` is a guard. `check` is a step that gets the document and the payload before the payload is
    merged; if it raises, the sender gets that error, and the transition is not taken.
    """

    def __init__(
        self,
        name: str,
        *,
        to: str | None = None,
        tasks: Tasks = (),
        payload: object = None,
        into: str | None = None,
        when: Guard | None = None,
        bump: Bump = "none",
        only: Iterable[str] | None = None,
        check: Step[..., Any] | None = None,
    ) -> None:
        self.name = checks.text(name, "a transition's name")
        place = f"On({name!r})"
        self.to = None if to is None else checks.text(to, f"to of {place}")
        self.tasks = groups(tasks, f"tasks of {place}")
        self.payload = None if payload is None else shape(payload, f"payload of {place}")
        self.into = None if into is None else checks.text(into, f"into of {place}")
        if into is not None and payload is None:
            raise Invalid(f"{place} has into= but no payload=; declare the payload's type")
        self.when = plain_function(when, f"when of {place}")
        if check is not None and not isinstance(check, Step):
            raise Invalid(f"check of {place} must be a @step, not {check!r}")
        self.check = groups([] if check is None else [check], f"check of {place}")
        self.bump = check_bump(bump, f"bump of {place}")
        if only is not None and not isinstance(only, Iterable):
            raise Invalid(f"only of {place} must be a list of states' names, not {only!r}")
        names = [only] if isinstance(only, str) else only
        self.only = None if names is None else tuple(checks.text(each, f"only of {place}") for each in names)


class Auto:
    """A transition that is taken when `when(data)` holds. The first declared wins."""

    def __init__(self, to: str, *, when: Guard | None = None, tasks: Tasks = ()) -> None:
        self.to = checks.text(to, "to of an Auto")
        self.when = plain_function(when, f"when of Auto(to={to!r})")
        self.tasks = groups(tasks, f"tasks of Auto(to={to!r})")


class After:
    """A transition that is armed on entry and dropped on exit. `duration` may be a function of the data."""

    def __init__(
        self, duration: Duration | Callable[[Json], Duration], to: str, *, tasks: Tasks = ()
    ) -> None:
        self.to = checks.text(to, "to of an After")
        field = f"duration of After(to={to!r})"
        self.duration = _setting(duration, field) if callable(duration) else checks.seconds(duration, field)
        self.tasks = groups(tasks, f"tasks of After(to={to!r})")


class Subflow:
    """A child that a state awaits. `input` maps the data to its argument, `output` its result to a delta."""

    def __init__(
        self, definition: Startable, *, input: object = None, output: Callable[[Any], object] | None = None
    ) -> None:
        self.definition, self.input = _definition(definition, "Subflow"), _setting(input, "Subflow's input")
        self.output = plain_function(output, "Subflow's output")


class Catch:
    """What follows a task's final error: go `to` a state, or `ignore` it. With no types it takes any.

    With `when`, it takes only those errors of its types for which `when(error)` is true.
    """

    def __init__(
        self,
        *error_types: type[Exception],
        to: str | None = None,
        ignore: bool = False,
        when: Callable[[Any], object] | None = None,
    ) -> None:
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in error_types):
            raise Invalid(f"Catch takes exception types, not {error_types!r}")
        if (to is not None) == ignore:
            raise Invalid("Catch needs either to= or ignore=True")
        self.error_types = error_types or (Exception,)
        self.to, self.ignore = None if to is None else checks.text(to, "to of a Catch"), ignore
        if isinstance(when, type) and issubclass(when, BaseException):
            raise Invalid(f"when of a Catch must be a function of the error; write Catch({when.__name__}, …)")
        self.when = plain_function(when, "when of a Catch")


class State:
    """One state of a machine, with the transitions that leave it. Raises `Invalid` for a wrong part.

    `on_entry` and `on_exit` are tasks, and `catch` handles their errors. A `final` state completes the run.
    """

    def __init__(
        self,
        name: str,
        *transitions: On | Auto | After,
        on_entry: Tasks = (),
        on_exit: Tasks = (),
        subflow: Subflow | None = None,
        catch: Catch | Sequence[Catch] = (),
        final: bool = False,
    ) -> None:
        self.name = checks.text(name, "a state's name")
        place = f"state {name!r}"
        for transition in transitions:
            if not isinstance(transition, On | Auto | After):
                raise Invalid(f"the transitions of {place} must be On, Auto or After, not {transition!r}")
        if subflow is not None and not isinstance(subflow, Subflow):
            raise Invalid(f"subflow of {place} must be a Subflow, not {subflow!r}")
        self.on = by_name([each for each in transitions if isinstance(each, On)], place)
        self.autos = [each for each in transitions if isinstance(each, Auto)]
        self.afters = [each for each in transitions if isinstance(each, After)]
        self.on_entry, self.on_exit = (
            groups(on_entry, f"on_entry of {place}"),
            groups(on_exit, f"on_exit of {place}"),
        )
        self.subflow, self.catch, self.final = subflow, catches(catch, place), final
        if final and (transitions or subflow or self.on_exit):
            raise Invalid(f"{place} is final, so it can have no transitions, subflow or on_exit")
        for each in self.on.values():
            if each.only is not None:
                raise Invalid(f"On({each.name!r}) in {place} has only=, which is for shared transitions")


def by_name(transitions: Iterable[On], place: str) -> dict[str, On]:
    if not isinstance(transitions, Iterable):
        raise Invalid(f"{place} must be a list of On, not {transitions!r}")
    named: dict[str, On] = {}
    for transition in transitions:
        if not isinstance(transition, On):
            raise Invalid(f"the transitions of {place} must be On, not {transition!r}")
        if transition.name in named:
            raise Invalid(f"{place} has two transitions named {transition.name!r}")
        named[transition.name] = transition
    return named


def groups(tasks: Tasks, field: str) -> Groups:
    if not isinstance(tasks, list | tuple):
        raise Invalid(f"{field} must be a list of tasks, not {tasks!r}")
    grouped = tuple(each if isinstance(each, tuple) else (each,) for each in tasks)
    for task in (task for group in grouped for task in group):
        if not isinstance(task, Step | Spawn | Send | Update):
            raise Invalid(f"{field} must be steps, Spawn, Send or Update, not {task!r}; {_remedy(task)}")
        if isinstance(task, Step) and not any(map(step_spec(task).signature.accepts, (0, 1, 2))):
            raise Invalid(f"step {task.name!r} in {field} may take only the data, and then the payload")
    return grouped


def _remedy(task: object) -> str:
    if isinstance(task, Startable):
        return "start it with Spawn(…), or Subflow(…) to wait for it"
    return "tasks that run in parallel go in a tuple" if isinstance(task, list) else "is @step missing?"


def catches(catch: Catch | Sequence[Catch], place: str) -> tuple[Catch, ...]:
    found = tuple(catch) if isinstance(catch, list | tuple) else (catch,)
    if not all(isinstance(each, Catch) for each in found):
        raise Invalid(f"catch of {place} must be a list of Catch, not {catch!r}")
    return found


def shape(annotation: object, field: str) -> Shape:
    if not isinstance(annotation, type) and type(annotation).__module__ not in _TYPE_MODULES:
        raise Invalid(f"{field} must be a type, such as a dataclass or dict, not {annotation!r}")
    try:
        return shape_of(annotation)
    except Invalid as error:
        raise Invalid(f"{field}: {error}") from None


def _setting(value: object, field: str, check: Callable[[Any, str], object] | None = None) -> Any:
    """A value, or a function of the data that gives one."""
    if callable(value):
        return plain_function(value, field)
    if check is not None:
        check(value, field)
    return value


def _definition(definition: object, owner: str) -> Startable:
    if not isinstance(definition, Startable):
        raise Invalid(f"{owner} takes a machine or a workflow, not {definition!r}")
    return definition


def _target(target: Target, owner: str) -> Target:
    if target is not PARENT and not callable(target):
        raise Invalid(
            f"{owner}'s target must be PARENT or a function from the data to a run id, not {target!r}"
        )
    _setting(target, f"{owner}'s target")
    return target


def plain_function(function: Callable[[Any], object] | None, field: str) -> Callable[[Any], object] | None:
    if function is not None and (
        not callable(function) or inspect.iscoroutinefunction(function) or isinstance(function, Step)
    ):
        raise Invalid(f"{field} must be a plain function, not {function!r}")
    try:
        if function is not None:
            inspect.signature(function, follow_wrapped=False).bind(None)
    except ValueError:  # some built-in functions have no signature
        pass
    except TypeError as error:
        raise Invalid(f"{field} must be a function of one argument: {error}") from None
    return function
