"""Curves and a heat map, as SVG."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from treadle.runtime.terminal import printable

COLOURS = ("#2b6fd6", "#e0701a", "#1f9e6e", "#c2458f", "#8062d0", "#9a8a12", "#1b9db3", "#d23f3f")
# The edges of a chart's plotting area, in the SVG's units.
LEFT = 52
RIGHT = 328
TOP = 10
BOTTOM = 160
MAX_POINTS = 200  # in a curve. More steps are averaged in groups, with a band from their minimum to their maximum
MAX_MARKERS = 30  # a longer curve marks only its last point


@dataclass(frozen=True)
class Curve:
    """One run's values of one metric."""

    label: str
    colour: str
    points: Sequence[tuple[int, float]]  # steps and values; never empty


def escape(name: str) -> str:
    """Return HTML that shows a name as text, with its control characters spelt out."""
    return html.escape(printable(name))


def format_number(value: float) -> str:
    """Return a number to four digits, from 10,000 on with an SI suffix."""
    for size, suffix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e18:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def swatch(colour: str) -> str:
    """Return the HTML of a small square of this colour."""
    return f'<span style="color:{colour}">&#9632;</span> '


@dataclass(frozen=True)
class _Axes:
    """The steps and values that a chart spans, and their SVG coordinates."""

    first: int
    last: int
    low: float
    high: float

    @classmethod
    def around(cls, curves: Sequence[Curve]) -> Self:
        steps = [step for curve in curves for step, _ in curve.points]
        values = [value for curve in curves for _, value in curve.points]
        low = min(values)
        high = max(values)
        if high - low <= max(1e-9 * abs(high), 1e-30):  # a constant is drawn in the middle
            margin = abs(high) / 2 if abs(high) > 1e-30 else 1
            low -= margin
            high += margin
        return cls(min(steps), max(steps), low, high)

    def x(self, step: float) -> str:
        share = (step - self.first) / (self.last - self.first) if self.last > self.first else 0.5
        return f"{LEFT + (RIGHT - LEFT) * share:.1f}"

    def y(self, value: float) -> str:
        share = (value - self.low) / (self.high - self.low)
        return f"{BOTTOM - (BOTTOM - TOP) * share:.1f}"


def chart(title: str, curves: Sequence[Curve]) -> str:
    """Return an HTML figure of the curves, with each one's latest value in the caption."""
    axes = _Axes.around(curves)
    shapes = list(_grid(axes))
    latest = []
    for curve in curves:
        shapes += _line(curve, axes)
        shapes += _markers(curve, axes)
        _, value = curve.points[-1]
        legend = swatch(curve.colour) if len(curves) > 1 else ""
        latest.append(legend + format_number(value))
    return (
        f"<figure><figcaption>{escape(title)}: <span>{' '.join(latest)}</span></figcaption>"
        f'<svg viewBox="0 0 344 184" role="img" aria-label="{escape(title)} by step">{"".join(shapes)}</svg></figure>'
    )


def _grid(axes: _Axes) -> Iterator[str]:
    """Yield the horizontal grid lines, and the labels of both axes."""
    for tick in _ticks(axes.low, axes.high):
        yield f'<path class="grid" d="M{LEFT} {axes.y(tick)}H{RIGHT}"/>'
        yield f'<text x="{LEFT - 5}" y="{axes.y(tick)}" dy="4" text-anchor="end">{format_number(tick)}</text>'
    for tick in _ticks(axes.first, axes.last, min_gap=1):
        yield f'<text x="{axes.x(tick)}" y="{BOTTOM + 17}" text-anchor="middle">{format_number(tick)}</text>'


def _line(curve: Curve, axes: _Axes) -> Iterator[str]:
    """Yield a curve's line and, where its points are averaged, the band around it."""
    group_size = math.ceil(len(curve.points) / MAX_POINTS)
    means = []
    maxima = []
    minima = []
    for start in range(0, len(curve.points), group_size):
        steps, values = zip(*curve.points[start : start + group_size], strict=True)
        x = axes.x(sum(steps) / len(steps))
        means.append(f"{x},{axes.y(sum(values) / len(values))}")
        maxima.append(f"{x},{axes.y(max(values))}")
        minima.append(f"{x},{axes.y(min(values))}")
    if group_size > 1:
        outline = " ".join(maxima + minima[::-1])
        yield f'<polygon fill="{curve.colour}" stroke="{curve.colour}" points="{outline}"/>'
    yield f'<polyline stroke="{curve.colour}" points="{" ".join(means)}"/>'


def _markers(curve: Curve, axes: _Axes) -> Iterator[str]:
    """Yield dots that show their step and value under the pointer."""
    marked = curve.points if len(curve.points) <= MAX_MARKERS else curve.points[-1:]
    for step, value in marked:
        yield (
            f'<circle cx="{axes.x(step)}" cy="{axes.y(value)}" r="2.5" fill="{curve.colour}">'
            f"<title>{escape(curve.label)}, step {step}: {format_number(value)}</title></circle>"
        )


def _ticks(low: float, high: float, min_gap: float = 0) -> list[float]:
    """Return at most six round numbers between `low` and `high`."""
    rough_gap = max(min_gap, (high - low) / 5)
    if not 0 < rough_gap < math.inf:
        return []
    unit = 10.0 ** math.floor(math.log10(rough_gap))
    gap = next(size * unit for size in (1, 2, 5, 10, 20) if size * unit >= rough_gap)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def heat_map(counts: Sequence[Sequence[int]]) -> str:
    """Return an SVG of each expert's tokens over its layer's mean: a row for each layer, a column for each expert."""
    cells = []
    for layer, row in enumerate(counts):
        mean = sum(row) / len(row) or 1
        for expert, count in enumerate(row):
            load = count / mean
            cells.append(
                f'<rect x="{expert}" y="{layer}" width="1" height="1" fill="{COLOURS[load > 1]}" '
                f'opacity="{min(1, 0.05 + abs(load - 1)):.2f}"><title>{layer}, {expert}: {load:.2f}</title></rect>'
            )
    width = len(counts[0])
    height = len(counts)
    return (
        f'<svg viewBox="0 0 {width} {height}" style="max-width:{24 * width}px" shape-rendering="crispEdges" role="img" '
        f'aria-label="The load of each expert">{"".join(cells)}</svg>'
    )
