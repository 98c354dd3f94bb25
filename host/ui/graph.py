"""A flow's steps as boxes and arrows. A large flow's like steps share a box."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from operator import eq
from statistics import fmean

from attrs import define, field, frozen

WIDTH, HEIGHT = 164, 46
_MOST_BOXES_UNGROUPED = 30
_MOST_IN_A_LAYER = 4
_MOST_LAYERS = 14
_MOST_LAYERS_ACROSS = 4
_MARGIN = 4
_WORST_FIRST = (
    "failed",
    "child_failed",
    "suspended",
    "retrying",
    "running",
    "not started",
    "finished",
)


@define(eq=False)
class Box:
    steps: list[str]
    states: Counter[str] = field(factory=Counter)
    x: int = 0
    y: int = 0

    @property
    def state(self) -> str:
        return next(state for state in _WORST_FIRST if self.states[state])

    @property
    def prefix(self) -> str:
        first, last = min(self.steps), max(self.steps)
        return first[: sum(takewhile(bool, map(eq, first, last)))]

    @property
    def name(self) -> str:
        stems = {_stem(step) for step in self.steps}
        if len(self.steps) == 1:
            return self.steps[0]
        return stems.pop() if len(stems) == 1 and stems != {"*"} else f"{self.steps[0]} and others"


@frozen
class Drawing:
    boxes: list[Box]
    arrows: list[str]
    """As SVG paths."""
    width: int
    height: int


def draw(parents: Mapping[str, Sequence[str]], states: Mapping[str, str]) -> Drawing:
    """Each of `parents` comes after its own."""
    layers = _layers(parents)
    if len(parents) > _MOST_BOXES_UNGROUPED:
        boxes = [_grouped(layer) for layer in _fewer(layers)]
    else:
        boxes = [[Box([step]) for step in layer] for layer in layers]
    box_of = {step: box for layer in boxes for box in layer for step in box.steps}
    feeding: dict[Box, dict[Box, None]] = {box: {} for box in box_of.values()}
    for step, box in box_of.items():
        box.states[states.get(step, "not started")] += 1
        feeding[box] |= {box_of[p]: None for p in parents[step] if box_of[p] is not box}
    widest = max(map(len, boxes), default=0)
    across = len(boxes) <= _MOST_LAYERS_ACROSS and len(parents) <= _MOST_BOXES_UNGROUPED
    along, aside = (WIDTH + 36, HEIGHT + 14) if across else (HEIGHT + 30, WIDTH + 14)
    for depth, layer in enumerate(boxes):
        layer.sort(key=lambda box: fmean([b.y if across else b.x for b in feeding[box]] or [0]))
        for place, box in enumerate(layer):
            spot = depth * along, round((place + (widest - len(layer)) / 2) * aside)
            box.x, box.y = (_MARGIN + n for n in (spot if across else spot[::-1]))
    arrows = [_arrow(a, b, across=across) for b, sources in feeding.items() for a in sources]
    width = max((box.x for box in feeding), default=0) + WIDTH + _MARGIN
    width += 0 if across else WIDTH // 4
    height = max((box.y for box in feeding), default=0) + HEIGHT + _MARGIN
    return Drawing(list(feeding), arrows, width, height)


def _layers(parents: Mapping[str, Sequence[str]]) -> list[list[str]]:
    depths: dict[str, int] = {}
    layers: dict[int, list[str]] = {}
    for step, earlier in parents.items():
        depths[step] = 1 + max((depths[parent] for parent in earlier), default=0)
        layers.setdefault(depths[step], []).append(step)
    return [layers[depth] for depth in sorted(layers)]


def _stem(step: str) -> str:
    return re.sub(r"\d+", "*", step)


def _fewer(layers: list[list[str]]) -> list[list[str]]:
    """Joins neighbours whose steps are named alike, and then any, until few are left."""
    alike = groupby(layers, key=lambda layer: set(map(_stem, layer)))
    joined = [[step for layer in run for step in layer] for _, run in alike]
    size = -(-len(joined) // _MOST_LAYERS)
    starts = range(0, len(joined), size)
    return [[step for layer in joined[at : at + size] for step in layer] for at in starts]


def _grouped(layer: list[str]) -> list[Box]:
    by_stem: dict[str, list[str]] = {}
    for step in layer:
        by_stem.setdefault(_stem(step), []).append(step)
    groups = sorted(by_stem.values(), key=len, reverse=True)
    if len(groups) > _MOST_IN_A_LAYER:
        last = _MOST_IN_A_LAYER - 1
        groups[last:] = [[step for group in groups[last:] for step in group]]
    return list(map(Box, groups))


def _arrow(start: Box, end: Box, *, across: bool) -> str:
    if across:
        x, y, to_x, to_y = start.x + WIDTH, start.y + HEIGHT // 2, end.x, end.y + HEIGHT // 2
        return f"M{x} {y}C{x + 20} {y} {to_x - 24} {to_y} {to_x - 2} {to_y}"
    x, y, to_x, to_y = start.x + WIDTH // 2, start.y + HEIGHT, end.x + WIDTH // 2, end.y
    if to_y - y > HEIGHT:  # It passes other layers, so it swings out and isn't lost behind them.
        x, to_x, out = x + WIDTH // 3, to_x + WIDTH // 3, max(x, to_x) + WIDTH * 3 // 4
        return f"M{x} {y}C{out} {y + 30} {out} {to_y - 30} {to_x} {to_y - 2}"
    return f"M{x} {y}C{x} {y + 16} {to_x} {to_y - 20} {to_x} {to_y - 2}"
