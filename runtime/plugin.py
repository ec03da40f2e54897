"""`Plugin`, which wraps every start and every attempt, and what it is shown: `Start` and `StepContext`."""

import contextlib
import contextvars
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
from msgspec import Raw

from perdure.actors.host import Host
from perdure.actors.steps.attempt import CURRENT, Attempt
from perdure.core import call_note, checks
from perdure.core.codec import digest
from perdure.core.decorators import is_async
from perdure.core.errors import DuplicatePlugin, Invalid, NotStarted
from perdure.core.ledger.requests import Create, Slot
from perdure.core.log.events import Options
from perdure.core.values import PLAIN, canonical_with_defaults
from perdure.definitions.startable import Spec
from perdure.execution.processes.pool import ChildContext, ProcessPool
from perdure.execution.threads import Call
from perdure.handles import Run
from perdure.views import RunInfo
from perdure.workflows.spec import WorkflowSpec

if TYPE_CHECKING:
    # A runtime takes plugins, and a plugin is shown the runtime: the public types refer to each other.
    from perdure.runtime import Runtime

logger = logging.getLogger("perdure")


RUNTIME: "contextvars.ContextVar[Runtime]" = contextvars.ContextVar("perdure.runtime")
"""The runtime whose step is running."""


@attrs.frozen(kw_only=True)
class StepContext:
    """Where a step is running. Outside a workflow its `run_id` and `workflow` are "direct"."""

    run_id: str
    parent: str | None
    workflow: str
    step: str
    attempt: int
    labels: Mapping[str, str]
    idempotency_key: str
    """The same for all attempts of this call, and different for every other call."""
    progress: Any = None
    """What an earlier attempt has last given to `heartbeat`, or `None`."""
    _runtime: "Runtime | None" = attrs.field(repr=False)

    @property
    def runtime(self) -> "Runtime":
        """For reaching other runs."""
        if self._runtime is None:
            refuse_in_child(
                "current().runtime", "return what the body needs, and let that start or signal runs"
            )
            raise NotStarted(f"step {self.step!r} was called outside a workflow, so it has no runtime")
        return self._runtime


def refuse_in_child(what: str, advice: str) -> None:
    """For a caller that has found no runtime. An attempt lacks one only in a child process."""
    if (attempt := CURRENT.get(None)) is not None:
        raise Invalid(
            f"{what} belongs to the worker's process, and step {attempt.task.name!r} runs in a child "
            f"(executor='process'); {advice}"
        )


def context_of(attempt: Attempt) -> StepContext:
    run = attempt.task.run
    return StepContext(
        run_id=run.id,
        parent=run.parent,
        workflow=run.workflow,
        step=attempt.task.name,
        attempt=attempt.task.attempt,
        labels=dict(run.labels),
        idempotency_key=attempt.task.idempotency_key,
        progress=PLAIN.decode(attempt.earlier_progress, "the step's progress"),
        runtime=RUNTIME.get(None),
    )


@attrs.frozen
class StartRequest:
    """The part of a `Start` that only perdure and its stock plugins see."""

    spec: Spec = attrs.field(repr=False)
    args: Raw = attrs.field(repr=False)
    options: Options
    slots: tuple[Slot, ...] = ()


@attrs.frozen
class Start:
    """A start on its way to the store, as `around_start` sees it."""

    runtime: "Runtime" = attrs.field(repr=False)
    workflow: str
    version: int
    _request: StartRequest

    @property
    def arguments(self) -> dict[str, Any]:
        """As plain JSON, by parameter name. Where the definition is known, with defaults, and sets sorted."""
        arguments: dict[str, Any] = call_note.without_note(self._request.args)
        if isinstance(spec := self._request.spec, WorkflowSpec):
            for name, value in spec.signature.by_name(self._request.args).items():
                with contextlib.suppress(Invalid, TypeError):  # a default need not be storable
                    arguments[name] = msgspec.json.decode(canonical_with_defaults(value))
        return arguments

    @property
    def id(self) -> str | None:
        """The id that the caller chose, if any."""
        return self._request.options.id

    @property
    def key(self) -> str | None:
        """The key that the caller chose, if any."""
        return self._request.options.key

    @property
    def labels(self) -> Mapping[str, str]:
        """A copy of its labels; `with_labels` adds to them."""
        return dict(self._request.options.labels)

    def with_labels(self, labels: Mapping[str, str]) -> "Start":
        """The same start with these labels added."""
        merged = checks.tags({**self._request.options.labels, **labels}, "labels")
        return with_request(self, options=msgspec.structs.replace(self._request.options, labels=merged))


def request_of(start: Start) -> StartRequest:
    return start._request  # noqa: SLF001 - an attribute without the underscore would be public API


def with_request(start: Start, **changes: Any) -> Start:
    return attrs.evolve(start, request=attrs.evolve(request_of(start), **changes))


def _name(name: str) -> str:
    return checks.text(name, "a plugin's name")


def _callable(plugin: "Plugin", field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None and not callable(value):
        raise Invalid(f"{field.name} of plugin {plugin.name!r} must be a function, not {value!r}")


def _plain(plugin: "Plugin", field: "attrs.Attribute[Any]", value: object) -> None:
    if is_async(value):
        raise Invalid(f"{field.name} of plugin {plugin.name!r} runs on a thread, so it must be a plain def")


@attrs.frozen
class Plugin:
    """Each `around_` function gets a `proceed` to call, and returns what that returned.

    `around_start(start, proceed)` awaits `proceed(start)`, and `around_step(context, proceed)` `proceed()`.
    `around_thread(context, proceed)` is a plain function, which wraps a plain step on that step's own thread.
    """

    name: str = attrs.field(converter=_name)
    around_start: Callable[[Start, Callable[[Start], Awaitable[Run[Any]]]], Awaitable[Run[Any]]] | None = (
        attrs.field(default=None, kw_only=True, validator=_callable)
    )
    around_step: Callable[[StepContext, Callable[[], Awaitable[Any]]], Awaitable[Any]] | None = attrs.field(
        default=None, kw_only=True, validator=_callable
    )
    around_thread: Callable[[StepContext, Callable[[], Any]], Any] | None = attrs.field(
        default=None, kw_only=True, validator=[_callable, _plain]
    )
    on_finished: Callable[[RunInfo], object] | None = attrs.field(
        default=None, kw_only=True, validator=_callable
    )


@attrs.frozen
class StockPlugin(Plugin):
    """One of perdure's own plugins, which may also hear of the runs that `around_start` never sees."""

    on_new_run: Callable[[Create], None] = attrs.field(kw_only=True)
    """Is called after the commit that made a run, on the node that made that commit."""


@attrs.frozen
class ProcessPlugin(Plugin):
    """One of perdure's own plugins, which also has a say in how process steps run."""

    around_child: ChildContext | None = attrs.field(default=None, kw_only=True)
    on_threads: bool = attrs.field(default=False, kw_only=True)
    """Process steps run as ordinary ones, since a child could not see what this process holds."""


def process_pool(plugins: Sequence[Plugin], size: int, host: Host) -> ProcessPool:
    own = [plugin for plugin in plugins if isinstance(plugin, ProcessPlugin)]
    contexts = [plugin.around_child for plugin in own if plugin.around_child is not None]
    return ProcessPool(size, host, contexts, in_use=not any(plugin.on_threads for plugin in own))


def step_wrapper(
    arounds: Sequence[Callable[[StepContext, Call], Any] | None],
) -> Callable[[Attempt, Call], Call] | None:
    """A function that puts the plugins' `around_step`s or `around_thread`s around a call, if there is any."""
    innermost_first = [around for around in reversed(arounds) if around is not None]

    def wrap(attempt: Attempt, call: Call) -> Call:
        for around in innermost_first:
            call = functools.partial(around, context_of(attempt), call)
        return call

    return wrap if innermost_first else None


def new_run_listener(plugins: Sequence[Plugin]) -> Callable[[list[Create]], None] | None:
    """A function that tells the plugins of a commit's new runs, or `None` if no plugin listens."""
    listening = [plugin for plugin in plugins if isinstance(plugin, StockPlugin)]

    def tell(new_runs: list[Create]) -> None:
        for plugin in listening:
            try:
                for run in new_runs:
                    plugin.on_new_run(run)
            except Exception:  # the commit has happened, and its callers must still get their answers
                logger.exception("plugin %r failed when it was told of a new run", plugin.name)

    return tell if listening else None


def name_for(kind: str, covered: Sequence[str]) -> str:
    """A stock plugin is named for what it covers, so that one runtime can have several of a kind."""
    name = f"{kind}({', '.join(covered)})" if covered else kind
    return name if len(name) <= checks.MAX_NAME else f"{kind}({digest(*covered)})"


def check_plugins(plugins: object) -> tuple[Plugin, ...]:
    if not isinstance(plugins, Iterable):
        raise Invalid(f"plugins must be a list of Plugin objects, not {plugins!r}")
    named: dict[str, Plugin] = {}
    for plugin in plugins:
        if not isinstance(plugin, Plugin):
            hint = "; call it to make one" if callable(plugin) else ""
            raise Invalid(f"plugins must be Plugin objects, not {plugin!r}{hint}")
        if plugin.name in named:
            raise DuplicatePlugin(f"two plugins are named {plugin.name!r}; list it once, or rename one")
        named[plugin.name] = plugin
    return tuple(named.values())
