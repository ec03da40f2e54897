"""Replays a store's unfinished runs against a runtime's code, running no step and writing nothing."""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from perdure.actors.node import Node
from perdure.client.engine import engine_of
from perdure.client.filters import UNFINISHED
from perdure.core.codec import Codec
from perdure.core.errors import CorruptedLog, Error, Invalid, NotFound, RunError
from perdure.core.failures import Failure, capture
from perdure.core.ledger import queries
from perdure.core.ledger.damage import UNREADABLE, Damaged
from perdure.core.ledger.queries import Stored
from perdure.core.ledger.records import LogRow
from perdure.core.log.events import RunCreated, RunFailed
from perdure.core.run.behaviour import Command, Definition, Divergence
from perdure.core.run.replay import Replay, document_of, events_of
from perdure.encrypted import check_keys
from perdure.machines.spec import MachineSpec
from perdure.runtime import Runtime, unopened_node
from perdure.storage import Store
from perdure.workflows.spec import WorkflowSpec

T = TypeVar("T")

_PAGE = 100


class Rehearsed(NamedTuple):
    id: str
    workflow: str
    version: int
    fault: Error | None
    """Why the run could not go on."""
    total: int
    """How many runs were unfinished when the first was read."""


class DryRun(NamedTuple):
    commands: Sequence[Command]
    """What the run would do next."""
    error: BaseException | None
    """What its body has raised."""


async def rehearse(runtime: Runtime) -> AsyncGenerator[Rehearsed, None]:
    """The runtime must not have been started."""
    node = unopened_node(runtime)
    for definition in engine_of(runtime).registry.definitions.values():
        definition.outline()  # refuses what would keep a worker from starting
    try:
        await node.open()
        await check_keys(node)
        total = sum((await node.storage.read(queries.Counts([UNFINISHED]))).values())
        async for stored in _unfinished(node):
            row, outcome = stored.row, await judge(node.definitions, stored, node.codec, node.storage.store)
            fault = outcome if isinstance(outcome, Error) else None
            yield Rehearsed(row.id, row.workflow, row.version, fault, total)
    finally:
        await node.stop()


async def _unfinished(node: Node) -> AsyncIterator[Stored]:
    """In one pass by key, so a run that changes status meanwhile is still met once."""
    where = [UNFINISHED]
    while rows := (await node.storage.read(queries.Listing(where, _PAGE)))[0]:
        loaded = await node.storage.read(queries.Load([row.id for row in rows]))
        for row in rows:
            if (stored := loaded.pop(row.id, None)) is not None and not stored.row.ending:
                yield stored
        where = [UNFINISHED, ("seq", "<", rows[-1].seq)]


async def judge(
    definitions: Mapping[tuple[str, int], Definition],
    stored: Stored,
    codec: Codec,
    store: Store,
    known_failure: Failure | None = None,
) -> DryRun | Error:
    """What the run would do next, or why it could not go on, in words that follow the run's name.

    To fail with the type of a `known_failure` is no fault: the run has done that before.
    """
    row = stored.row
    definition = definitions.get((row.workflow, row.version))
    if definition is None or (definition.machine != row.machine and not row.is_stand_in):
        return NotFound("has no definition")
    if row.damage is not None or stored.damage is not None:
        return CorruptedLog(f"is damaged: {stored.damage if row.damage is None else row.damage.reason}")
    known_type = None if known_failure is None else known_failure.name
    try:
        front = await store.read(queries.LogPage(row, 0)) if stored.more_log else stored.log
        mismatch = None if front is None else _type_mismatch(definition, stored, front, codec)
        if mismatch is not None and capture(mismatch).name != known_type:
            return _caused_by(mismatch, RunError(f"would fail: {mismatch}", row.id, row.workflow))
        replayed = await dry_run(definition, stored, codec, store)
    except Divergence as divergence:
        return _caused_by(divergence.__cause__, CorruptedLog(f"would diverge: {divergence}"))
    except (Damaged, *UNREADABLE) as damage:
        return CorruptedLog(f"is damaged: {damage}")
    # The old code had seen the whole log and was content, so a failure now is the new code's.
    ending = replayed.commands[-1] if replayed.commands and row.settled >= row.head else None
    if isinstance(ending, RunFailed) and ending.error.name != known_type:
        fault = RunError(f"would fail: {ending.error}", row.id, row.workflow, ending.step, ending.attempt)
        return _caused_by(replayed.error, fault)
    return replayed


def _caused_by(cause: BaseException | None, fault: Error) -> Error:
    fault.__cause__ = cause
    return fault


def _type_mismatch(
    definition: object, stored: queries.Stored, front: list[LogRow], codec: Codec
) -> Invalid | None:
    """Why today's types refuse a workflow's arguments or a machine's document."""
    check: Callable[[], object]
    if isinstance(definition, WorkflowSpec):
        created = events_of(front[:1], codec)[0]
        assert isinstance(created, RunCreated)
        check = functools.partial(definition.signature.decode, created.args)
    elif isinstance(definition, MachineSpec) and stored.data:
        check = functools.partial(definition.check_document, document_of(stored.data, codec).json)
    else:
        return None
    try:
        check()
    except Invalid as error:
        return error
    return None


async def dry_run(definition: Definition, stored: Stored, codec: Codec, store: Store) -> DryRun:
    """Replays a run and returns what it would do next, doing none of it. Raises `Divergence` or `Damaged`.

    A run that was deleted or continued as new meanwhile would do nothing.
    """
    replay = Replay(definition, stored, codec)
    try:
        while not await _in_callback(replay.advance):
            if replay.wanted is not None:
                if (page := await store.read(replay.wanted)) is None:
                    return DryRun((), None)
                replay.give(page)
        assert replay.state is not None
        behaviour = replay.state.behaviour
        return DryRun(await _in_callback(functools.partial(behaviour.commands, last=True)), behaviour.error)
    except Divergence as divergence:
        raise divergence from (None if replay.state is None else replay.state.behaviour.error)
    finally:
        if replay.state is not None:
            await _in_callback(replay.state.behaviour.close)


async def _in_callback(function: Callable[[], T]) -> T:
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def call() -> None:
        if not future.cancelled():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    asyncio.get_running_loop().call_soon(call)
    return await future
