"""Lays a machine out as a picture: states in columns by their distance from the first, and arrows between."""

from collections import defaultdict
from typing import NamedTuple

import attrs
from rich.cells import cell_len

from perdure.console.timeline import clip
from perdure.views import Diagram

_HEIGHT, _ROW, _MARGIN, _TRACK = 36, 92, 28, 24
_LETTER = 7.4
"""The width of a character of the monospaced font."""


@attrs.define
class Box:
    name: str
    text: str
    final: bool
    column: int
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = _HEIGHT


class Arrow(NamedTuple):
    source: str
    label: str
    text: str
    path: str
    x: float
    y: float

    @property
    def width(self) -> float:
        """Of the patch that keeps lines from showing through its text."""
        return cell_len(self.text) * _LETTER + 6


class Drawing(NamedTuple):
    boxes: list[Box]
    arrows: list[Arrow]
    width: float
    height: float


def draw(diagram: Diagram) -> Drawing:
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    for source, target, label in diagram.edges:
        labels[source, target].append(label)
    boxes = _in_columns(diagram)
    texts = {pair: clip(", ".join(names), 24) for pair, names in labels.items()}
    width = _place(boxes, texts)
    floor = max(box.y for box in boxes.values()) + _HEIGHT
    arrows = []
    for (source, target), names in labels.items():
        start, end = boxes[source], boxes[target]
        if start is end:
            route = _loop(start)
        elif end.column == start.column + 1:
            route = _onward(start, end)
        else:
            floor += _TRACK
            route = _detour(start, end, floor)
        arrows.append(Arrow(source, ", ".join(names), texts[source, target], *route))
    return Drawing(list(boxes.values()), arrows, width, floor + _MARGIN / 2)


def _in_columns(diagram: Diagram) -> dict[str, Box]:
    """Breadth first, so that no arrow leads more than one column onward."""
    targets: dict[str, list[str]] = defaultdict(list)
    for source, target, _ in diagram.edges:
        targets[source].append(target)
    columns, queue = {diagram.states[0]: 0}, [diagram.states[0]]
    for name in queue:
        for target in targets[name]:
            if target not in columns:
                columns[target] = columns[name] + 1
                queue.append(target)
    return {
        name: Box(name, clip(name, 24), name in diagram.finals, column) for name, column in columns.items()
    }


def _place(boxes: dict[str, Box], texts: dict[tuple[str, str], str]) -> float:
    """Gives each box its place, and returns the width of the whole."""
    columns: dict[int, list[Box]] = defaultdict(list)
    room: dict[int, int] = defaultdict(int)
    for box in boxes.values():
        columns[box.column].append(box)
    for (source, target), text in texts.items():
        if boxes[target].column == boxes[source].column + 1:
            room[boxes[source].column] = max(room[boxes[source].column], cell_len(text))
    top = _MARGIN + 18 * any(source == target for source, target in texts)
    x = float(_MARGIN)
    for column, members in columns.items():
        width = max(cell_len(box.text) for box in members) * _LETTER + 32
        # A final state goes below the others, so that the main line is straight.
        for row, box in enumerate(sorted(members, key=lambda box: box.final)):
            box.x, box.y, box.width = x, top + row * _ROW, width
        x += width + room[column] * _LETTER + 52
    return x


def _onward(start: Box, end: Box) -> tuple[str, float, float]:
    x1, y1, x2, y2 = start.x + start.width, start.y + _HEIGHT / 2, end.x, end.y + _HEIGHT / 2
    middle = (x1 + x2) / 2
    return f"M{x1:g} {y1:g}C{middle:g} {y1:g} {middle:g} {y2:g} {x2:g} {y2:g}", middle, (y1 + y2) / 2


def _loop(box: Box) -> tuple[str, float, float]:
    x, y = box.x + box.width / 2, box.y
    return f"M{x - 12:g} {y:g}c-12 -32 36 -32 24 0", x, y - 33


def _detour(start: Box, end: Box, floor: float) -> tuple[str, float, float]:
    """Out to the right, along a track of its own below the boxes, and in from the left."""
    x1, y1, x2, y2 = start.x + start.width, start.y + _HEIGHT - 8, end.x, end.y + _HEIGHT - 8
    path = (
        f"M{x1:g} {y1:g}h6q8 0 8 8V{floor - 8:g}q0 8 -8 8H{x2 - 12:g}q-8 0 -8 -8V{y2 + 8:g}q0 -8 8 -8H{x2:g}"
    )
    return path, start.x + start.width / 2, floor
