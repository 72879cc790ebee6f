"""Where a line chart's points and ticks go, in the units of its SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import ClassVar, Literal, NamedTuple

Point = tuple[float, float]
_TICKS = 5


class Line(NamedTuple):
    name: str
    points: Sequence[Point]
    style: Literal["curve", "baseline", "lexical", "probe", "dots"] = "curve"


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from at most `low` to at least `high`."""
    if high - low <= 1e-9 * max(abs(high), 1e-100):
        margin = abs(high) / 10 or 1
        if low != 0:
            low -= margin
        high += margin
    unit = 10 ** math.floor(math.log10((high - low) / _TICKS))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * _TICKS >= high - low)
    return [step * n for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def tick_label(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    lines: Sequence[Line]
    caption: str = ""
    includes: Sequence[float] = ()  # values that the y axis reaches, wherever the points are

    left: ClassVar = 52
    right: ClassVar = 388
    top: ClassVar = 10
    bottom: ClassVar = 190

    @cached_property
    def _points(self) -> list[Point]:
        return list(chain.from_iterable(line.points for line in self.lines))

    @cached_property
    def _x_end(self) -> float:
        return max(x for x, _ in self._points) or 1

    @cached_property
    def _y_ticks(self) -> list[float]:
        values = [*self.includes, *(y for _, y in self._points)]
        return ticks(min(values), max(values))

    def x(self, value: float) -> float:
        return round(self.left + (self.right - self.left) * value / self._x_end, 1)

    def y(self, value: float) -> float:
        low = self._y_ticks[0]
        high = self._y_ticks[-1]
        return round(self.bottom - (self.bottom - self.top) * (value - low) / (high - low), 1)

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        return [(self.x(tick), tick_label(tick)) for tick in ticks(0, self._x_end) if tick <= self._x_end * 1.001]

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(tick), tick_label(tick)) for tick in self._y_ticks]

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in line.points)
