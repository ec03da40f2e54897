"""Handles on runs. They hold only an id, so they work from any process and outlive any worker."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
from typing import Any, Generic, TypeAlias, TypeVar, overload

from perdure import views
from perdure.actors.node import Node
from perdure.actors.services.waiters import Ended, replaced
from perdure.client import asking, infos, reopening, routing, step_infos
from perdure.client.engine import Engine
from perdure.client.finding import Handle, finding
from perdure.client.step_infos import StepInfo, StepStatus
from perdure.core import checks
from perdure.core.checks import Duration
from perdure.core.data import Bump, check_bump, encode_object, parse_version
from perdure.core.errors import Invalid, NotFound, Unavailable, WrongState
from perdure.core.ledger import queries
from perdure.core.ledger.mail import SetAside, no_run
from perdure.core.ledger.records import OutboxRow, RunRow, birth
from perdure.core.ledger.requests import Delete, ForceCancel, PauseRun
from perdure.core.log import events as ev
from perdure.core.messages import Kind, MessageContent
from perdure.core.run.replay import BOXED, document_of, documents, events_of
from perdure.core.values import PLAIN, encode_set_fields
from perdure.definitions.asks import Ask
from perdure.definitions.signals import Signal, encode_signal
from perdure.definitions.startable import Spec
from perdure.definitions.steps import Step
from perdure.views import Chunk, DataVersion, Diagram, Event, RunInfo

T = TypeVar("T")
Reply = TypeVar("Reply")
R_co = TypeVar("R_co", covariant=True)
Kept: TypeAlias = Iterable[Step[..., Any] | str] | Step[..., Any] | str


@finding
class Run(Handle, Generic[R_co]):
    """A handle on one run, from `rt.start` or `rt.get`. Its calls raise `NotFound` for an unknown id."""

    def __init__(self, engine: Engine, id: str, of: Spec | None, created: bool = False) -> None:
        self._engine, self._of = engine, of
        self.id = id
        self.created = created
        """Whether the start that returned this handle made the run."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    @property
    def _node(self) -> Node:
        return self._engine.running()

    async def result(self, *, timeout: Duration | None = None) -> R_co:
        """Waits for the ending. Raises `RunError` or `Cancelled`. A `TimeoutError` leaves the run alone."""
        watch = self._node.waiters
        seconds = None if timeout is None else checks.seconds(timeout, "timeout")
        if not seconds:
            ended = await watch.ending(self.id, patient=seconds is None)
        else:
            try:
                async with asyncio.timeout(seconds):
                    ended = await watch.ending(self.id)
            except TimeoutError:
                ended = None
        if ended is None:
            raise TimeoutError(
                f"run {self.id!r} did not finish within {seconds:g} s; it goes on: see info().waiting_on"
            )
        result: R_co = self._outcome(ended)
        return result

    def _outcome(self, ended: Ended) -> Any:
        workflow, version, ending = ended
        if (failure := views.failure_of(self.id, workflow, ending)) is not None:
            raise failure
        assert isinstance(ending, ev.RunCompleted)
        definition = self._engine.registry.definitions.get((workflow, version))
        if definition is None and self._of is not None and self._of.name == workflow:
            definition = self._of
        return (
            PLAIN.decode(ending.result, "the result")
            if definition is None
            else definition.result(ending.result)
        )

    async def info(self) -> RunInfo:
        """The run as it is now. Raises `NotFound`."""
        return (await self._row_and_info())[1]

    async def watch(self) -> AsyncIterator[RunInfo]:
        """The run now, and after each change of its status, state or data, until it ends.

        Changes that come faster than they are read are given as one, so the last item is always the newest.
        After the first item it waits through an outage. Raises `NotFound` if the run is deleted.
        """
        row, info = await self._row_and_info()
        born, seen = birth(row), _watched(row)
        yield info
        while not info.status.finished:
            await self._node.waiters.change(self.id, functools.partial(_differs, seen))
            try:
                row, info = await self._row_and_info()
            except Unavailable:
                continue
            if birth(row) != born:
                raise replaced(self.id)
            if _differs(seen, row):  # else it has changed back
                seen = _watched(row)
                yield info

    async def _row_and_info(self) -> tuple[RunRow, RunInfo]:
        return await infos.read_one(self._node, self.id)

    async def events(
        self, *, after: int = 0, limit: int | None = None, last: int | None = None
    ) -> list[Event]:
        """The log, oldest first: what follows the position `after`, at most `limit`, or the `last` few."""
        node = self._node
        query = queries.Excerpt(
            self.id,
            checks.whole(after, "after", least=0),
            None if limit is None else checks.whole(limit, "limit"),
            None if last is None else checks.whole(last, "last"),
            # Copies get in only where there is no fence, and only the events before one can show it up.
            from_start=not node.storage.store.capabilities.fence,
        )
        if (found := await node.storage.read(query)) is None:
            raise no_run(self.id)
        stored, wanted = found
        log = events_of(stored.log, node.codec)
        first = stored.log[-1].position - len(log) + 1 if log else 1
        return views.events_shown(log, first)[wanted.start - first : wanted.stop - first]

    @overload
    async def signal(self, name: Signal[T], payload: T, *, id: str | None = None) -> None: ...
    @overload
    async def signal(
        self, name: str | Signal[None], payload: object = None, *, id: str | None = None
    ) -> None: ...
    async def signal(self, name: str | Signal[Any], payload: object = None, *, id: str | None = None) -> None:
        """Durable on return. A repeated `id` is ignored."""
        await self._node.send(
            self.id, Kind.SIGNAL, MessageContent(*encode_signal(name, payload)), message_id(id)
        )

    @overload
    async def ask(
        self, what: Ask[T, Reply], payload: T, *, id: str | None = None, timeout: Duration | None = None
    ) -> Reply: ...
    @overload
    async def ask(
        self,
        what: Ask[None, Reply],
        payload: None = None,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Reply: ...
    @overload
    async def ask(
        self,
        what: str,
        payload: object = None,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    async def ask(
        self,
        what: str | Ask[Any, Any],
        payload: object = None,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Sends a request to the workflow's handler, and returns its reply or raises what it raised.

        A repeated `id` gets the first answer. It raises `WrongState` if the run rests or ends with no handler
        open, `Cancelled` if the handler was cancelled, and `TimeoutError`, after which the request may
        still be handled.
        """
        return await asking.ask(self._node, self.id, what, payload, message_id(id), timeout)

    async def cancel(self, reason: str | None = None, *, force: bool = False) -> None:
        """Cancels the body and lets it clean up; `force` ends the run at once, and needs no worker."""
        node = self._node
        reason = None if reason is None else checks.printable(str(reason))
        PLAIN.encode(reason, "the reason")
        if not force:
            with contextlib.suppress(SetAside):  # a damaged run has no body that could clean up
                return await self._unless_finished(Kind.CANCEL, MessageContent(reason=reason))
        await node.storage.write(
            ForceCancel(self.id, node.codec.pack([ev.RunCancelled(reason, at=node.host.now())]))
        )

    async def fail(self, reason: str) -> None:
        """Stops it as `cancel` does, but it ends as failed, with `FailedByOperator`, and can be retried.

        It has no effect on a run that has finished, or is being stopped already.
        """
        if not isinstance(reason, str):
            raise Invalid(f"the reason must be a string, not {type(reason).__name__}")
        reason = checks.printable(reason)
        PLAIN.encode(reason, "the reason")
        await self._unless_finished(Kind.FAIL, MessageContent(reason=reason))

    async def retry(self, *, force: bool = False) -> None:
        """Reopens a failed run. It keeps finished steps, and gives the failed one fresh attempts.

        The body may have been mended from the failure on. Without `force`, it raises `WrongState` if steps
        ran in reaction to the failure, and the run fails again before it repeats a begun call
        with other arguments.
        """
        await reopening.retry(self._node, self.id, force)

    async def steps(
        self,
        *,
        status: StepStatus | None = None,
        name: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[StepInfo]:
        """Its calls of steps and children, oldest first. `after` is the last id of an earlier page."""
        return await step_infos.listed(self._node, self.id, status, name, after, limit)

    async def rewind(self, to: str, keep: Kept = (), dry_run: bool = False) -> list[StepInfo]:
        """Takes a workflow's run back to just before the call with the id `to`. Returns the calls set aside.

        The steps in `keep` do not happen twice: each of their results answers an equal call.
        Raises `NotFound` for an unknown call or step, and `WrongState` while a step or an awaited child is
        running, or if a parent has taken the run's result.
        """
        return await reopening.rewind(self._node, self.id, to, _step_names(keep), dry_run)

    async def fork(
        self, at: str, keep: Kept = (), id: str | None = None, version: int | None = None
    ) -> "Run[R_co]":
        """As `rewind`, in a new run with this `id` and `version` of the workflow. This run stays as it is.

        It also raises `WrongState` if a hook or an earlier call would be open in both, and `Duplicate` for an
        `id` that is taken.
        """
        node = self._node
        id = node.host.new_id() if id is None else checks.text(id, "id")
        version = None if version is None else checks.whole(version, "version")
        await reopening.fork(node, self._engine.registry, self.id, at, _step_names(keep), id, version)
        return type(self)(self._engine, id, self._of, created=True)

    async def pause(self) -> None:
        """Until `resume`, it starts no step and its timers wait. Running steps finish, and a cancel works.

        Raises `WrongState` for a run that has finished.
        """
        await self._node.storage.write(PauseRun(self.id, paused=True))

    async def resume(self) -> None:
        """Ends a `pause`. The mail that came meanwhile goes before the timers that fell due."""
        await self._node.storage.write(PauseRun(self.id, paused=False))

    async def wake(self) -> None:
        """Ends its current sleeps, and the delay before its start. Timeouts stay."""
        await self._unless_finished(Kind.WAKE, MessageContent())

    async def delete(self) -> None:
        """Removes a finished run, with its log, data and streams."""
        await self._node.storage.write(Delete(self.id))

    async def stream(self, name: str = "default", *, start: int = 0) -> AsyncIterator[Chunk]:
        """The chunks from index `start`, as they are stored. Ends when the run does."""
        name, index = checks.text(name, "a stream's name"), checks.whole(start, "start", least=0)
        while True:
            node = self._node
            row, chunks = await node.storage.read(queries.Chunks(self.id, name, index))
            if row is None:
                raise no_run(self.id)
            for chunk in chunks:
                value = PLAIN.decode(node.codec.unpack(chunk.value, BOXED).value, "a chunk")
                yield Chunk(index=chunk.number, value=value, call=chunk.call, execution=chunk.execution)
            index += len(chunks)
            if index >= row.streams.get(name, 0):
                if row.status.finished:
                    return
                await node.waiters.until(self.id, functools.partial(_has_more, name, index))

    async def data(self, version: str = "latest") -> DataVersion:
        """The run's document. "1" and "1.2" give the highest version that they match."""
        prefix = () if version == "latest" else parse_version(version)
        stored = await self._read(queries.Versions(self.id, prefix))
        if not stored.data:
            raise NotFound(f"run {self.id!r} has no data" + (f" of version {version}" if prefix else " yet"))
        return views.version_of(stored.data[-1], document_of(stored.data, self._node.codec).value, stored.row)

    async def history(self, *, last: int | None = None) -> list[DataVersion]:
        """The versions of its document, oldest first: all, or the `last` few. They share unchanged parts."""
        count = None if last is None else checks.whole(last, "last")
        stored = await self._read(queries.Versions(self.id, None, count))
        skip = 0 if count is None else len(stored.data) - count
        chain = enumerate(documents(stored.data, self._node.codec))
        return [views.version_of(row, data, stored.row) for index, (row, data) in chain if index >= skip]

    async def _read(self, query: queries.Query[queries.Stored | None]) -> queries.Stored:
        stored = await self._node.storage.read(query)
        if stored is None:
            raise no_run(self.id)
        return stored

    async def _unless_finished(self, kind: Kind, content: MessageContent) -> None:
        try:
            await self._node.send(self.id, kind, content)
        except WrongState:
            if not (await self.info()).status.finished:
                raise


@finding
class MachineRun(Run[R_co]):
    """A machine's run. On a workflow's, its own calls raise `WrongState`."""

    async def send(
        self,
        name: str,
        payload: object = None,
        *,
        wait: bool = True,
        queue: bool = False,
        id: str | None = None,
    ) -> RunInfo:
        """Takes a transition, and returns once the chain rests; with `wait=False`, once it is accepted.

        Raises `Busy` while another is in flight, unless `queue` lets it wait its turn; and whatever
        the transition's `check` raises.
        """
        name = checks.text(name, "a transition's name")
        content = MessageContent(
            name, encode_set_fields(payload, f"the payload of transition {name!r}"), wait=wait, queue=queue
        )
        await routing.send(self._node, self.id, content, message_id(id))
        return await self.info()

    async def update(
        self, delta: object, *, bump: Bump = "none", wait: bool = True, id: str | None = None
    ) -> None:
        """Merges a delta and runs `on_update`, busy or not. `wait=False` returns once it is accepted."""
        content = MessageContent(payload=encode_object(delta, "the delta"), bump=check_bump(bump), wait=wait)
        await self._node.send(self.id, Kind.UPDATE, content, message_id(id))

    async def complete(self) -> None:
        """Like `cancel`, but the run ends as completed, with its data as the result."""
        await self._unless_finished(Kind.COMPLETE, MessageContent())

    async def publish(self, version: str, document: object) -> None:
        """Stores a whole document under an explicit version. An older line never becomes the latest."""
        major, minor, patch = parse_version(version, parts=3)
        content = MessageContent(
            payload=encode_object(document, "the document"), version=(major, minor, patch)
        )
        await self._node.send(self.id, Kind.PUBLISH, content)

    async def diagram(self) -> Diagram | None:
        """The machine's shape, even for a client without its definition. `None` for a workflow."""
        info = await self.info()
        outline = await self._engine.registry.outline(self._node, info.workflow, info.version)
        if outline is None or not outline.machine:
            return None
        finals = tuple(name for name, final in outline.states if final)
        return Diagram(
            states=tuple(name for name, _ in outline.states), finals=finals, edges=tuple(outline.edges)
        )


def same_run_through(engine: Engine, run: Run[Any]) -> MachineRun[Any]:
    """The same handle, for another runtime on the run's store."""
    return MachineRun(engine, run.id, run._of, run.created)  # noqa: SLF001 - a copy of a handle


def handle_of_entry(engine: Engine, entry: OutboxRow, of: Spec, created: bool) -> Run[Any]:
    """For a start in the outbox. Only one with an id of the caller's can be refused."""
    run: Run[Any] = (MachineRun if of.machine else Run)(engine, entry.run_id, of, created)
    if entry.fingerprint is not None:
        run._entry = OutboxRow(entry.key, entry.run_id, fingerprint=entry.fingerprint)  # noqa: SLF001
    return run


def step_name(step: object, what: str) -> str:
    return step.name if isinstance(step, Step) else checks.text(step, what)


def _step_names(keep: Kept) -> reopening.Keep:
    several = isinstance(keep, Iterable) and not isinstance(keep, str)
    steps: Any = keep if several else [keep]
    return {step_name(each, "a step to keep"): isinstance(each, str) for each in steps}


def _has_more(stream: str, index: int, row: RunRow) -> bool:
    return row.status.finished or row.streams.get(stream, 0) > index


def _watched(row: RunRow) -> object:
    return birth(row), row.status, row.state, row.data and row.data.count


def _differs(seen: object, row: RunRow) -> bool:
    return _watched(row) != seen


def message_id(id: str | None) -> str | None:
    return None if id is None else checks.text(id, "a message's id")
