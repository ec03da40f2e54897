"""Applies one action to every run that matches a filter."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from perdure.actors.node import Node
from perdure.client import search
from perdure.client.filters import Filter
from perdure.core.errors import Error, NotStarted, Unavailable
from perdure.core.ledger.queries import Find
from perdure.core.ledger.records import RunRow
from perdure.core.ledger.tables import RUNS

MAX_REASONS = 1000


@dataclass(frozen=True, kw_only=True, slots=True)
class BulkResult:
    """What an action on a `Selection` has done."""

    done: int
    refused: int
    reasons: dict[str, str]
    """Why each of the first 1,000 was refused, by the run's id."""


async def apply(
    node: Node,
    filter: Filter,
    action: Callable[[RunRow], Awaitable[object]],
    report: Callable[[int], object],
    *,
    at_once: int,
    parents_first: bool = False,
) -> BulkResult:
    """Goes from the oldest run to the one that was newest at the call, and tells `report` how far it is.

    A page is read just before it is acted on, so a run that has stopped matching meanwhile is left alone.
    """
    filter = await without_later_runs(node, filter)
    done, refused, reasons, last = 0, 0, dict[str, str](), None
    while True:
        rows, last, _ = await node.storage.read(search.Search(filter, node.codec, at_once, "oldest", last))
        if parents_first and (end := _first_child(rows)):
            rows, last = rows[:end], rows[end - 1]
        rows = await search.having_data(node, filter, rows)
        outcomes = await asyncio.gather(*map(action, rows), return_exceptions=True)
        for row, outcome in zip(rows, outcomes, strict=True):
            if not isinstance(outcome, BaseException):
                done += 1
            elif not isinstance(outcome, Error) or isinstance(outcome, Unavailable | NotStarted):
                raise outcome
            elif (refused := refused + 1) <= MAX_REASONS:
                reasons[row.id] = str(outcome)
        report(done + refused)
        if last is None:
            return BulkResult(done=done, refused=refused, reasons=reasons)


async def without_later_runs(node: Node, filter: Filter) -> Filter:
    newest = await node.storage.read(Find(RUNS, [], ("seq",), descending=True, limit=1))
    return replace(filter, where=[*filter.where, ("seq", "<=", newest[0].seq if newest else 0)])


def _first_child(rows: list[RunRow]) -> int:
    """The place of the first row whose parent comes before it, or 0."""
    places = {row.id: place for place, row in enumerate(rows)}
    return next((place for place, row in enumerate(rows) if places.get(row.parent or "", place) < place), 0)
