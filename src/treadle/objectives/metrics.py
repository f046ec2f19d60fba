"""An objective's metrics. Each is taken over the whole step, so it too is the same on every split."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["mean", "max", "min"]
Totals = dict[str, tuple[Kind, float, float]]  # one rank's: the sum or extreme, and the count


@dataclass(frozen=True)
class Measure:
    """The mean, largest or smallest of these values and those of the step's other packs."""

    values: Tensor
    kind: Kind = "mean"
    where: Tensor | None = None  # which of them count


class MetricAccumulator:
    """It stays on the device until the step ends."""

    def __init__(self) -> None:
        self._parts: list[tuple[str, Kind, Tensor]] = []

    def add(self, name: str, measure: Measure) -> None:
        values = measure.values.detach().float()
        if values.numel():
            where = torch.ones_like(values, dtype=torch.bool) if measure.where is None else measure.where
            neutral, reduce = _REDUCE[measure.kind]
            self._parts.append((name, measure.kind, torch.stack([reduce(values.where(where, neutral)), where.sum()])))

    def totals(self) -> Totals:
        numbers = torch.stack([part for *_, part in self._parts]).tolist() if self._parts else []
        pairs = zip(self._parts, numbers, strict=True)
        return _joined({name: (kind, value, count)} for (name, kind, _), (value, count) in pairs)


def metrics_of(ranks: Iterable[Totals]) -> dict[str, float]:
    """A metric that nothing counted towards is left out."""
    totals = _joined(ranks).items()
    return {name: value / count if kind == "mean" else value for name, (kind, value, count) in totals if count}


_REDUCE: dict[Kind, tuple[float, Callable[[Tensor], Tensor]]] = {
    "mean": (0.0, torch.sum),
    "max": (-math.inf, torch.max),
    "min": (math.inf, torch.min),
}


def _joined(parts: Iterable[Mapping[str, tuple[Kind, float, float]]]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, (kind, value, count) in part.items():
            _, before, counted = totals.get(name, (kind, _REDUCE[kind][0], 0))
            value = before + value if kind == "mean" else max(before, value) if kind == "max" else min(before, value)
            totals[name] = kind, value, counted + count
    return totals
