"""Reads runs as `RunInfo`s, each with the ending that its `failure` is made from."""

import contextlib
from typing import NamedTuple

from msgspec import Raw

from perdure.actors.node import Node
from perdure.client.filters import Filter
from perdure.client.search import Found, Search
from perdure.core.errors import Error
from perdure.core.ledger.damage import UNREADABLE, Damaged
from perdure.core.ledger.mail import no_run
from perdure.core.ledger.queries import PAGE_BYTES, Query, WaitersQuery
from perdure.core.ledger.records import NodeRow, RunRow
from perdure.core.ledger.tables import NODES, Tables
from perdure.core.log import packing
from perdure.core.log.history import first_ending
from perdure.core.status import Status
from perdure.views import RunInfo, info_of

_ENDINGS_AT_ONCE = 50


class _Page(NamedTuple):
    found: Found
    nodes: list[NodeRow]
    endings: dict[str, Raw]


class _SearchWithEndings(Query[_Page]):
    """One query, so that no retry comes between a row and its ending. Large endings make the page shorter."""

    search: Search

    async def answer(self, tables: Tables) -> _Page:
        found = await self.search.answer(tables)
        rows, nodes = found.rows, [node for node in await tables.find(NODES) if node.expires > tables.now]
        wanted = [row.id for row in rows if row.status.finished and row.status is not Status.COMPLETED]
        endings: dict[str, Raw] = {}
        for first in range(0, len(wanted), _ENDINGS_AT_ONCE):
            if sum(map(len, endings.values())) > PAGE_BYTES:
                end = [row.id for row in rows].index(wanted[first])
                return _Page(Found(rows[:end], rows[end - 1], found.pauses), nodes, endings)
            endings |= await _endings(tables, wanted[first : first + _ENDINGS_AT_ONCE])
        return _Page(found, nodes, endings)


async def _endings(tables: Tables, runs: list[str]) -> dict[str, Raw]:
    """A damaged or missing row of one log must not keep any run from being listed."""
    with contextlib.suppress(Damaged, IndexError):
        return (await WaitersQuery(runs, set(runs), []).answer(tables)).endings
    half = len(runs) // 2
    return await _endings(tables, runs[:half]) | await _endings(tables, runs[half:]) if half else {}


async def read(node: Node, search: Search) -> tuple[Found, dict[str, RunInfo]]:
    """A page of rows, and the info of each by its id."""
    page, infos = await node.storage.read(_SearchWithEndings(search)), {}
    for row in page.found.rows:
        ending = None
        if row.id in page.endings:
            with contextlib.suppress(Error, StopIteration, *UNREADABLE):
                ending = first_ending(packing.unpack(page.endings[row.id].copy(), node.codec))
        infos[row.id] = info_of(row, page.nodes, node.codec, ending, page.found.pauses)
    return page.found, infos


async def read_one(node: Node, run: str) -> tuple[RunRow, RunInfo]:
    found, infos = await read(node, Search(Filter([("id", "=", run)]), node.codec, 1))
    if not found.rows:
        raise no_run(run)
    return found.rows[0], infos[run]
