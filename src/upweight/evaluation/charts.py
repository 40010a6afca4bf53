"""Chart geometry, in percent of the plot area.

The template turns it into SVG that stretches with the page while its text keeps its size.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upweight.evaluation.intervals import Interval
from upweight.evaluation.labels import SIDES
from upweight.evaluation.summary import AdvantageStats

MAX_POINTS = 240
SMOOTH_ABOVE = 40

Series = Sequence[tuple[float, float]]


class Tick(NamedTuple):
    """A label on an axis."""

    at: float
    text: str


class Shape(NamedTuple):
    """An SVG path and its CSS classes."""

    path: str
    style: str


class Dot(NamedTuple):
    """A point and its CSS classes."""

    x: float
    y: float
    style: str


@dataclass(frozen=True, slots=True)
class Chart:
    """All that the template needs to draw one plot."""

    x_ticks: list[Tick]
    y_ticks: list[Tick]
    shapes: list[Shape]
    dots: list[Dot] = field(default_factory=list)


class Axis:
    """Maps values to percentages. A vertical axis runs upwards, against SVG's direction."""

    def __init__(self, values: Iterable[float], vertical: bool = False, pad: float = 0) -> None:
        listed = list(values)
        low, high = min(listed), max(listed)
        flat = math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-12)
        margin = (abs(high) / 2 or 1) if flat else (high - low) * pad
        self.low, self.high, self.vertical = low - margin, high + margin, vertical

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(100 * (1 - share if self.vertical else share), 2)

    def ticks(self, whole: bool = False) -> list[Tick]:
        """Two to seven round values."""
        least = max((self.high - self.low) / 6, 1 if whole else 0)
        power = 10 ** math.floor(math.log10(least))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [Tick(self(k * step), f"{k * step:,.6g}") for k in multiples]


def curves(series: Mapping[str, Series], marked: float | None = None) -> Chart:
    """One line of (step, value) points per style, with a ring at the `marked` step."""
    thinned = {style: _averaged(points, MAX_POINTS) for style, points in series.items()}
    x = Axis(step for points in series.values() for step, _ in points)
    y = Axis((value for points in thinned.values() for _, value in points), True, pad=0.08)
    shapes, dots = [], []
    for style, points in thinned.items():
        if len(points) > SMOOTH_ABOVE:
            shapes.append(Shape(_path(points, x, y), f"line faint {style}"))
            shapes.append(Shape(_path(_smoothed(points), x, y), f"line {style}"))
        else:
            shapes.append(Shape(_path(points, x, y), f"line {style}"))
            dots += [Dot(x(step), y(value), style) for step, value in points]
        dots += [Dot(x(s), y(value), f"ring {style}") for s, value in series[style] if s == marked]
    return Chart(x.ticks(whole=True), y.ticks(), shapes, dots)


def histogram(stats: AdvantageStats) -> Chart:
    x, y = Axis([*stats.edges, 0], pad=0.02), Axis([0, max(stats.counts) * 1.08], True)
    shapes = []
    for (left, right), count in zip(pairwise(stats.edges), stats.counts, strict=True):
        gap = (right - left) * 0.07
        corners = [(left + gap, 0), (left + gap, count), (right - gap, count), (right - gap, 0)]
        shapes.append(Shape(_path(corners, x, y), "bar after" if left >= 0 else "bar before"))
    shapes.append(Shape(f"M{x(0)},0V100", "rule"))
    return Chart(x.ticks(), y.ticks(whole=True), shapes)


def violins(groups: Mapping[str, Sequence[float]]) -> Chart:
    """One violin per style, with a bar over its middle half and a dot at its mean."""
    x = Axis([-0.5, len(groups) - 0.5])
    y = Axis((value for values in groups.values() for value in values), True, pad=0.06)
    shapes, dots = [], []
    for place, (style, values) in enumerate(groups.items()):
        levels, widths = _density(np.array(values, dtype=float))
        right = zip(place + 0.38 * widths, levels, strict=True)
        left = zip(place - 0.38 * widths[::-1], levels[::-1], strict=True)
        quartiles = [(place, value) for value in np.quantile(values, [0.25, 0.75])]
        shapes.append(Shape(_path([*right, *left], x, y) + "Z", f"violin {style}"))
        shapes.append(Shape(_path(quartiles, x, y), f"line {style}"))
        dots.append(Dot(x(place), y(float(np.mean(values))), f"mean {style}"))
    ticks = [Tick(x(place), SIDES[style].capitalize()) for place, style in enumerate(groups)]
    return Chart(ticks, y.ticks(), shapes, dots)


def whisker(interval: Interval, style: str, among: Sequence[Interval] = ()) -> Chart:
    """An interval against zero, on a scale that also fits those it stands `among`."""
    x = Axis([0, *(end for i in (interval, *among) for end in (i.low, i.high))], pad=0.15)
    shapes = [
        Shape(f"M{x(0)},0V100", "rule"),
        Shape(f"M{x(interval.low)},50H{x(interval.high)}", f"band {style}"),
    ]
    return Chart(x.ticks(), [], shapes, [Dot(x(interval.mean), 50, f"mean {style}")])


def share_whisker(interval: Interval, style: str, chance: float, rival: float | None) -> Chart:
    """A share's interval against `chance`, with a dot for what a simpler rule gets."""
    x = Axis([0, 1])
    shapes = [
        Shape(f"M{x(chance)},0V100", "rule"),
        Shape(f"M{x(interval.low)},35H{x(interval.high)}", f"band {style}"),
    ]
    dots = [Dot(x(interval.mean), 35, f"mean {style}")]
    dots += [] if rival is None else [Dot(x(rival), 80, "mean gold")]
    return Chart([Tick(x(n / 4), f"{n / 4:.0%}") for n in range(5)], [], shapes, dots)


def _path(points: Iterable[tuple[float, float]], x: Axis, y: Axis) -> str:
    return "M" + " ".join(f"{x(a):g},{y(b):g}" for a, b in points)


def _averaged(points: Series, limit: int) -> Series:
    if len(points) <= limit:
        return points
    return [tuple(part.mean(axis=0)) for part in np.array_split(np.array(points), limit)]


def _smoothed(points: Series) -> Series:
    steps, values = np.array(points, dtype=float).T
    weights = _kernel(steps, steps, width=np.ptp(steps) / 40 or 1)
    return list(zip(steps, weights @ values / weights.sum(axis=1), strict=True))


def _density(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A kernel estimate that peaks at 1 and, like the scores, ends at their extremes."""
    levels = np.linspace(values.min(), values.max(), 48)
    width = max(0.7 * values.std() * len(values) ** -0.2, levels[1] - levels[0]) or 1
    density = _kernel(levels, values, width).sum(axis=1)
    return levels, density / density.max()


def _kernel(at: np.ndarray, points: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-0.5 * ((at[:, None] - points[None, :]) / width) ** 2)
