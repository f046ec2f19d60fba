"""Measures how much of a run's update an export holds.

A quantised tensor is further from the trained one than the source model's is, so its distance cannot tell the two
apart. But rounding errors point in no particular direction, and cancel over millions of weights in

    share = <exported - start, trained - start> / |trained - start|^2

which is 1 for the trained model and 0 for the source model.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ROWS_AT_ONCE = 4096
DEVIATIONS = 6  # of the rounding noise, beyond which a share is known to differ from 1


@dataclass(frozen=True)
class UpdateShare:
    """The sums of the formula, over any number of tensors."""

    held: float = 0
    whole: float = 0
    variance: float = 0  # of `held`, from rounding

    def __add__(self, other: "UpdateShare") -> "UpdateShare":
        return UpdateShare(self.held + other.held, self.whole + other.whole, self.variance + other.variance)

    @property
    def share(self) -> float | None:
        """The share, or None if the update is too small to be seen through the rounding."""
        return self.held / self.whole if self.whole > DEVIATIONS * math.sqrt(self.variance) else None

    def is_below(self, least: float) -> bool:
        """Return whether the share is under `least`, and noise cannot have brought it there from 1."""
        return self.held < least * self.whole and self.whole - self.held > DEVIATIONS * math.sqrt(self.variance)


def update_share(found: Tensor, trained: Tensor, start: Tensor, rounding: float) -> UpdateShare:
    """Return the sums for a matrix or a stack of them. `rounding` is the usual relative error of its type."""
    total = UpdateShare()
    if found.ndim < 2 or found.shape != trained.shape:
        return total
    bands = (tensor.flatten(0, -2).split(ROWS_AT_ONCE) for tensor in (found, trained, start))
    for found_rows, trained_rows, start_rows in zip(*bands, strict=True):
        update = trained_rows - start_rows
        # Quantisers shrink a row slightly, which is no noise, so the update's part along the row is left out.
        direction = torch.nn.functional.normalize(start_rows, dim=-1)
        across = update - direction * (update * direction).sum(-1, keepdim=True)
        sizes = across.square().sum(-1)
        noise = rounding**2 * trained_rows.square().mean(-1)
        held = ((found_rows - start_rows) * across).sum()
        total += UpdateShare(float(held), float(sizes.sum()), float((noise * sizes).sum()))
    return total
