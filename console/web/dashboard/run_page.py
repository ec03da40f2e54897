"""What the page of one run shows."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from perdure import Chunk, CorruptedLog, DataVersion, MachineRun, RunInfo
from perdure.console import excerpts
from perdure.console.abridging import abridge, beginning
from perdure.console.differences import Change, differences
from perdure.console.web import pages, paths, wire
from perdure.console.web.dashboard import step_rows
from perdure.console.web.dashboard.diagram import draw
from perdure.console.web.masking import masked
from perdure.console.web.pages import VALUE_WIDTH
from perdure.tooling.inspection import Progress, progress_of, statuses_of
from perdure.tooling.log_index import index_of
from perdure.views import Diagram

_VERSIONS_SHOWN, _CHANGES_SHOWN, _CHILDREN_SHOWN, _STREAMS_SHOWN, _CHUNKS_SHOWN = 20, 20, 10, 10, 200
_VERSIONS_READ = _VERSIONS_SHOWN + 5
"""The version that one builds on is not the one before it, if that was published to an older line."""
_REDRAW = 5
"""Seconds after which an unfinished run is drawn anew though nothing has happened, since its bars grow."""


class _Query(Struct):
    search: Annotated[str, Meta(max_length=1000)] = ""
    status: Literal["", "pending", "running", "retrying", "completed", "failed", "cancelled"] = ""
    upto: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None


class _Tail(NamedTuple):
    name: str
    length: int
    shown: int
    text: str


async def show(request: Request) -> Response:
    runtime, query = wire.runtime_of(request), wire.query(request, _Query)
    run = runtime.get(paths.segment(request, "id"))
    info, progress = await run.info(), await progress_of(run)
    counts = {status: count for status, count in (await runtime.counts(parent=run.id)).items() if count}
    values = {
        "info": info,
        "progress": progress,
        "query": query,
        "child_counts": counts,
        "children": [
            each async for each in runtime.runs(parent=run.id, limit=_CHILDREN_SHOWN * bool(counts))
        ],
        "related": await statuses_of(run, filter(None, [info.parent, info.forked_from])),
    }
    shown = str if request.state.may_write else masked
    tick = None if info.status.finished else time.time() // (_REDRAW + progress.events // 1000)
    return await pages.render_live(
        request, "run.html", (values, tick), values, lambda: _gather(run, info, progress, query, shown)
    )


async def _gather(
    run: MachineRun[Any], info: RunInfo, progress: Progress, query: _Query, shown: Callable[[str], str]
) -> dict[str, Any]:
    shape = await run.diagram() if progress.machine else None
    values = {
        "unread": Counter((mail.kind, mail.name) for mail in progress.unread if mail.kind != "probe"),
        "shape": shape,
        "drawing": shape and draw(shape),
        "signals": awaited(info, "signal "),
        "requests": awaited(info, "request "),
        "transitions": _transitions(info, shape),
        "sleeping": bool(awaited(info, "sleep until ") or awaited(info, "its start, ")),
    }
    try:
        return values | await _stored(run, progress, query, shown) | {"damage": None}
    except CorruptedLog as damage:  # the page must still offer to cancel such a run
        return values | {"damage": str(damage), "hooks": [], "landmarks": {}, "culprit": None}


async def _stored(
    run: MachineRun[Any], progress: Progress, query: _Query, shown: Callable[[str], str]
) -> dict[str, Any]:
    index = await index_of(run, query.search, shown)
    wanted = {1, index.stop_request, index.ending} - {0}
    landmarks = {event.position: event.data for event in await excerpts.scattered(run, wanted, VALUE_WIDTH)}
    history = await run.history(last=_VERSIONS_READ)
    streams = list(progress.streams.items())[:_STREAMS_SHOWN]
    return await step_rows.gather(run, index, query.status, query.upto) | {
        "indexed_from": index.first,
        "hooks": index.open_hooks,
        "landmarks": {
            "creation": landmarks.get(1),
            "stop": landmarks.get(index.stop_request),
            "ending": landmarks.get(index.ending),
        },
        "versions": await _versions(history),
        "document": next((each for each in history if each.latest), None) or (history and await run.data()),
        "streams": [await _tail(run, name, length) for name, length in streams if length],
    }


def awaited(info: RunInfo, kind: str) -> list[str]:
    return [reason.removeprefix(kind) for reason in info.waiting_on if reason.startswith(kind)]


def _transitions(info: RunInfo, shape: Diagram | None) -> list[str]:
    """`waiting_on` lists only the first few, and the diagram has the rest among its other arrows."""
    names = awaited(info, "transition ")
    if shape is not None and any(each.endswith(" more transitions") for each in info.waiting_on):
        labels = (label for source, _, label in shape.edges if source == info.state)
        names += [each for each in labels if each != "auto" and not each.startswith(("after ", "catch "))]
    return list(dict.fromkeys(names))


async def _versions(history: Sequence[DataVersion]) -> list[tuple[DataVersion, list[Change], int]]:
    """Newest first, each with the changes that are shown and the number of the others."""
    versions = []
    for version, changes in zip(history, differences(history), strict=True):
        versions.append((version, changes[:_CHANGES_SHOWN], max(0, len(changes) - _CHANGES_SHOWN)))
        await asyncio.sleep(0)  # a large document takes a while to compare
    return versions[::-1][:_VERSIONS_SHOWN]


async def _tail(run: MachineRun[Any], name: str, length: int) -> _Tail:
    """Text is run together, and other values get a line each. What a broken attempt wrote is left out."""
    chunks: list[tuple[int, int, str]] = []
    stream: Any = run.stream(name, start=max(0, length - _CHUNKS_SHOWN))
    async with contextlib.aclosing(stream):
        async for chunk in stream:
            chunks.append((chunk.call, chunk.execution, _text(chunk)))
            if chunk.index >= length - 1:
                break
    latest = {call: execution for call, execution, _ in chunks}
    text = "".join(text for call, execution, text in chunks if not call or execution == latest[call])
    return _Tail(name, length, len(chunks), text)


def _text(chunk: Chunk) -> str:
    if isinstance(chunk.value, str):
        return str(abridge(chunk.value, VALUE_WIDTH))
    return beginning(chunk.value, excerpts.LINE_WIDTH) + "\n"
