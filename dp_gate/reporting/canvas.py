"""Axes, marks and a legend, as SVG.

Drawn directly: importing a plotting library takes longer than all of a daily run's reporting,
and this text stays selectable and follows the page's theme.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import count

from dp_gate.days import Window
from dp_gate.reporting.render import render

_LETTER = 7.4  # the mean width of a character in the widest common fonts
_LONGEST_LABEL = 24

Point = tuple[float, float]


@dataclass(frozen=True)
class Shape:
    tag: str
    attributes: dict[str, str]
    text: str = ""


class Canvas:
    """A plot of ``span`` against 0 to ``top``. A day runs from its ordinal to the next."""

    def __init__(self, span: Window, top: float, *, width: int, left: int = 46) -> None:
        self.width, self.top, self.span = width, top, span
        self.left, self.right, self.upper, self.lower = left, width - 14, 14, 204
        self._shapes: list[Shape] = []
        self._keys: list[tuple[str, str, str]] = []

    def x(self, ordinal: float) -> float:
        share = (ordinal - self.span.first.toordinal()) / len(self.span)
        return self.left + min(max(share, 0), 1) * (self.right - self.left)

    def middle(self, day: date) -> float:
        return self.x(day.toordinal() + 0.5)

    def edges(self, window: Window) -> tuple[float, float]:
        return self.x(window.first.toordinal()), self.x(window.last.toordinal() + 1)

    def y(self, value: float) -> float:
        """Anything past the top, infinity too, is drawn at the top."""
        return self.lower - min(value / self.top, 1) * (self.lower - self.upper)

    def axes(self, ticks: Iterable[tuple[float, str]]) -> None:
        for value, label in ticks:
            self.line([(self.left, self.y(value)), (self.right, self.y(value))], "grid")
            self.text(self.left - 6, self.y(value) + 4, label, "end")
        for day, label in _day_ticks(self.span, (self.right - self.left) // 64):
            x = self.middle(day)
            self.line([(x, self.lower), (x, self.lower + 4)], "axis")
            self.text(min(x, self.width - len(label) * _LETTER / 2), self.lower + 19, label)
        self.line([(self.left, self.lower), (self.right, self.lower)], "axis")

    def line(self, points: Sequence[Point], style: str) -> None:
        """Of points in a level run, only the ends are kept."""
        near = [(round(x, 1), round(y, 1)) for x, y in points]
        kept = [
            point
            for at, point in enumerate(near)
            if at in (0, len(near) - 1) or not near[at - 1][1] == point[1] == near[at + 1][1]
        ]
        path = "L".join(f"{x:g} {y:g}" for x, y in kept)
        self._path(f"M{path}{'h0' * (len(kept) == 1)}" if kept else "", f"line {style}")

    def boxes(self, boxes: Iterable[tuple[float, float, float, float]], style: str) -> None:
        """Each is left, right, top and bottom. None is too thin to see."""
        parts = (
            f"M{a:.1f} {top:.1f}H{max(b, a + 1):.1f}V{max(bottom, top + 0.5):.1f}H{a:.1f}z"
            for a, b, top, bottom in boxes
        )
        self._path("".join(parts), f"fill {style}")

    def crosses(self, points: Iterable[Point], style: str) -> None:
        spaced: list[Point] = []
        for point in sorted(points):
            if not spaced or point[0] - spaced[-1][0] >= 10:
                spaced.append(point)
        parts = (f"M{x - 3.5:.1f} {y - 3.5:.1f}l7 7m0-7l-7 7" for x, y in spaced)
        self._path("".join(parts), f"line {style}")

    def dot(self, x: float, y: float, style: str) -> None:
        self._path(f"M{x:.1f} {y:.1f}h0", f"line dot {style}")

    def text(self, x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> None:
        where = {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor, "class": style}
        self._shapes.append(Shape("text", where, text))

    def key(self, mark: str, style: str, label: str) -> None:
        """Add a ``line``, ``box`` or ``cross`` to the legend."""
        if len(label) > _LONGEST_LABEL:
            label = f"{label[: _LONGEST_LABEL - 9]}…{label[-8:]}"
        self._keys.append((mark, style, label))

    def finish(self, description: str) -> "Drawing":
        x, y = 8.0, self.lower + 42.0
        for mark, style, label in self._keys:
            size = 38 + len(label) * _LETTER
            if x + size > self.width + 12:
                x, y = 8, y + 20
            if mark == "line":
                self.line([(x, y - 4), (x + 18, y - 4)], style)
            elif mark == "box":
                self.boxes([(x + 6, x + 18, y - 10, y + 1)], style)
            else:
                self.crosses([(x + 12, y - 4)], style)
            self.text(x + 23, y, label, "start")
            x += size
        return Drawing(self.width, round(y + 12), description, self._shapes)

    def _path(self, path: str, style: str) -> None:
        if path:
            self._shapes.append(Shape("path", {"d": path, "class": style}))


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    description: str
    shapes: list[Shape]

    def file(self) -> str:
        """An image with its own styles and background, legible on a light or a dark page."""
        return render("chart.svg", drawing=self, standalone=True)


def round_ticks(top: float) -> list[float]:
    """Up to six round values from 0 to ``top``."""
    scale = 10.0 ** math.floor(math.log10(top / 5))
    step = next(scale * factor for factor in (1, 2, 2.5, 5, 10) if top / (scale * factor) < 6)
    return [step * n for n in range(int(top / step) + 1)]


def _day_ticks(span: Window, most: int) -> list[tuple[date, str]]:
    for step in (1, 2, 4, 7, 14):
        if len(span) <= step * most:
            return [(day, f"{day:%b} {day.day}") for day in list(span)[::step]]
    first, last = (day.year * 12 + day.month - 1 for day in (span.first, span.last))
    starts = range(first + (span.first.day > 1), last + 1)
    steps = (step for step in count(1) if 12 % step == 0 or step % 12 == 0)
    step = next(step for step in steps if len(starts) <= step * most)
    months = [date(at // 12, at % 12 + 1, 1) for at in starts if at % step == 0]
    return [(day, f"{day:%Y}" if day.month == 1 else f"{day:%b}") for day in months]
