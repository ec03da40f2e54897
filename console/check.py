"""`perdure check`: replays the unfinished runs against today's code, running no step and writing nothing."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from cyclopts import Parameter

from perdure.actors.behaviour import Divergence
from perdure.actors.node import Node
from perdure.actors.replica import dry_run, events_of
from perdure.console.loading import load_runtime
from perdure.console.terminal import say
from perdure.core.errors import Invalid
from perdure.core.events import RunCreated, RunFailed
from perdure.core.ledger import queries
from perdure.core.ledger.tables import Condition
from perdure.core.status import Status
from perdure.encrypted import check_keys
from perdure.runtime import Runtime
from perdure.workflows.definition import Workflow

_PAGE = 100


def check(
    target: Annotated[str, Parameter(help="`MODULE:NAME` of a Runtime, or of a list of definitions.")],
    /,
    *,
    store: Annotated[str | None, Parameter(help="A path or URL, in place of the runtime's own.")] = None,
) -> None:
    """Replay every unfinished run against today's code. Exits 1 if any could not go on."""
    if asyncio.run(_report(load_runtime(target, store, create=False))):
        raise SystemExit(1)


async def _report(runtime: Runtime) -> int:
    node, checked, unfit = runtime._new_node(), 0, 0
    for definition in runtime._registry.definitions.values():
        definition._outline()  # refuses what would keep a worker from starting
    try:
        await node.open()
        await check_keys(node)
        async for stored in _unfinished(node):
            checked += 1
            if (fault := await _fault(node, stored)) is not None:
                unfit += 1
                row = stored.row
                say(f"{row.id} ({row.workflow}, version {row.version}) {fault}")
    finally:
        await node.stop()
    say(f"{checked:,} unfinished run{'s' * (checked != 1)} checked; {unfit:,} could not go on")
    return unfit


async def _unfinished(node: Node) -> AsyncIterator[queries.Stored]:
    """In one pass by key, so a run that changes status meanwhile is still met once."""
    unfinished: Condition = ("status", "in", [status.value for status in Status if not status.finished])
    where = [unfinished]
    while rows := (await node.storage.read(queries.Listing(where, _PAGE)))[0]:
        loaded = await node.storage.read(queries.Load([row.id for row in rows]))
        for row in rows:
            if (stored := loaded.pop(row.id, None)) is not None and not stored.row.ending:
                yield stored
        where = [unfinished, ("seq", "<", rows[-1].seq)]


async def _fault(node: Node, stored: queries.Stored) -> str | None:
    row = stored.row
    definition = node.definitions.get((row.workflow, row.version))
    if definition is None or definition._machine != row.machine:
        return "has no definition"
    if isinstance(definition, Workflow):
        created = events_of(stored.log[:1], node.codec)[0]
        assert isinstance(created, RunCreated)
        try:
            definition._signature.decode(created.args)
        except Invalid as error:
            return f"would fail: {error}"
    try:
        commands = await dry_run(definition, stored, node.codec)
    except Divergence as divergence:
        return f"would diverge: {divergence}"
    # The old code had seen the whole log and was content, so a failure now is the new code's.
    if row.settled >= row.head and commands and isinstance(commands[-1], RunFailed):
        return f"would fail: {commands[-1].error}"
    return None
