"""Curves and a heat map, as SVG."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.runtime.terminal import printable

COLOURS = ("#2b6fd6", "#e0701a", "#1f9e6e", "#c2458f", "#8062d0", "#9a8a12", "#1b9db3", "#d23f3f")
LEFT = 52
RIGHT = 328
TOP = 10
BOTTOM = 160
POINTS = 200  # in a curve. More steps are averaged, with a band from their least to their greatest


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    points: Sequence[tuple[int, float]]  # not empty


def escape(name: str) -> str:
    """Return HTML that shows a name as text, with its control characters spelt out."""
    return html.escape(printable(name))


def short(value: float) -> str:
    for size, suffix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e18:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def swatch(colour: str) -> str:
    return f'<span style="color:{colour}">&#9632;</span> '


def chart(title: str, curves: Sequence[Curve]) -> str:
    steps, values = zip(*(point for curve in curves for point in curve.points), strict=True)
    first = min(steps)
    last = max(steps)
    low = min(values)
    high = max(values)
    if high - low <= max(1e-9 * abs(high), 1e-30):
        low = low - (room := abs(high) / 2 if abs(high) > 1e-30 else 1)
        high = high + room

    def x(step: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * ((step - first) / (last - first) if last > first else 0.5):.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * ((value - low) / (high - low)):.1f}"

    parts = [
        f'<path class="grid" d="M{LEFT} {y(tick)}H{RIGHT}"/>'
        f'<text x="{LEFT - 5}" y="{y(tick)}" dy="4" text-anchor="end">{short(tick)}</text>'
        for tick in _ticks(low, high)
    ]
    parts += [
        f'<text x="{x(tick)}" y="{BOTTOM + 17}" text-anchor="middle">{short(tick)}</text>'
        for tick in _ticks(first, last, least=1)
    ]
    for curve in curves:
        size = math.ceil(len(curve.points) / POINTS)
        groups = [list(zip(*curve.points[at : at + size], strict=True)) for at in range(0, len(curve.points), size)]
        spots = [(x(sum(at) / len(at)), found) for at, found in groups]
        if size > 1:
            edge = [f"{at},{y(max(found))}" for at, found in spots] + [f"{a},{y(min(f))}" for a, f in spots[::-1]]
            parts.append(f'<polygon fill="{curve.colour}" stroke="{curve.colour}" points="{" ".join(edge)}"/>')
        line = " ".join(f"{at},{y(sum(found) / len(found))}" for at, found in spots)
        parts.append(f'<polyline stroke="{curve.colour}" points="{line}"/>')
        parts += [
            f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{curve.colour}">'
            f"<title>{escape(curve.label)}, step {step}: {short(value)}</title></circle>"
            for step, value in (curve.points if len(curve.points) <= 30 else curve.points[-1:])
        ]
    latest = " ".join(f"{swatch(c.colour) if curves[1:] else ''}{short(c.points[-1][1])}" for c in curves)
    return (
        f"<figure><figcaption>{escape(title)}: <span>{latest}</span></figcaption>"
        f'<svg viewBox="0 0 344 184" role="img" aria-label="{escape(title)} by step">{"".join(parts)}</svg></figure>'
    )


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round numbers, at most six."""
    rough = max(least, (high - low) / 5)
    if not 0 < rough < math.inf:
        return []
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(size * unit for size in (1, 2, 5, 10, 20) if size * unit >= rough)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def heat_map(counts: Sequence[Sequence[int]]) -> str:
    """A row for each layer and a column for each expert."""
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
