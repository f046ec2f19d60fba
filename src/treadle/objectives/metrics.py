"""An objective's metrics. Each is taken over the whole step, so it too is the same on every split."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["mean", "max", "min"]
Totals = dict[str, tuple[Kind, float, float]]  # one rank's: the sum or extreme, and the count


@dataclass(frozen=True)
class Measure:
    """A metric: the mean, largest or smallest of these values and those of the step's other packs."""

    values: Tensor
    kind: Kind = "mean"
    where: Tensor | None = None  # which of them count


class MetricAccumulator:
    """Collects one rank's metrics. They stay on the device until the step ends."""

    def __init__(self) -> None:
        self._parts: list[tuple[str, Kind, Tensor]] = []

    def add(self, name: str, measure: Measure) -> None:
        values = measure.values.detach().float()
        if not values.numel():
            return
        where = torch.ones_like(values, dtype=torch.bool) if measure.where is None else measure.where
        neutral, reduce = _REDUCE[measure.kind]
        value_and_count = torch.stack([reduce(values.where(where, neutral)), where.sum()])
        self._parts.append((name, measure.kind, value_and_count))

    def totals(self) -> Totals:
        """Return each metric's total over the packs so far, with one read from the device."""
        if not self._parts:
            return {}
        numbers = torch.stack([part for *_, part in self._parts]).tolist()
        pairs = zip(self._parts, numbers, strict=True)
        return _joined({name: (kind, value, count)} for (name, kind, _), (value, count) in pairs)


def metrics_of(ranks: Iterable[Totals]) -> dict[str, float]:
    """Return the metrics of all ranks' totals. A metric that nothing counted towards is left out."""
    totals = _joined(ranks).items()
    return {name: value / count if kind == "mean" else value for name, (kind, value, count) in totals if count}


_REDUCE: dict[Kind, tuple[float, Callable[[Tensor], Tensor]]] = {
    "mean": (0.0, torch.sum),
    "max": (-math.inf, torch.max),
    "min": (math.inf, torch.min),
}
_COMBINE: dict[Kind, Callable[[float, float], float]] = {"mean": operator.add, "max": max, "min": min}


def _joined(parts: Iterable[Mapping[str, tuple[Kind, float, float]]]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, (kind, value, count) in part.items():
            _, before, counted = totals.get(name, (kind, _REDUCE[kind][0], 0))
            totals[name] = kind, _COMBINE[kind](before, value), counted + count
    return totals
