"""How much of a run's update is lost when the trained weights are rounded to 16 bits.

bf16 has 8 significant bits, so a weight that moved by less than about 0.3% rounds back to where it was. Short runs,
low learning rates and merged adapters move most weights by less than that.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# An export is to keep 90% of what was learned. Half of the rest is a margin, since the loss is not measured itself.
MAX_LOST = 0.05


@dataclass
class _Sums:
    changed: float = 0  # elements
    update: float = 0  # squared norm
    error: float = 0  # squared norm


class RoundingLoss:
    """Compares the rounding error with the update, tensor by tensor."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._sums: dict[str, _Sums] = defaultdict(_Sums)

    def add(self, name: str, before: Tensor, after: Tensor, stands_for: float = 1) -> None:
        """Add a part of a tensor. As a sample, it `stands_for` that many parts of its size."""
        after = after.float()
        update = after - before.float()
        changed = update != 0
        error = (after.to(self.dtype).float() - after).where(changed, 0)
        sums = self._sums[name]
        sums.changed += stands_for * changed.count_nonzero().item()
        sums.update += stands_for * update.double().square().sum().item()
        sums.error += stands_for * error.double().square().sum().item()

    @property
    def share(self) -> float:
        """The share of the update that is lost: a mean over tensors, weighted by their changed elements, of

            min(1, |error|^2 / |update|^2)

        where `update` is the trained tensor minus its start, and `error` is the rounding error of the changed elements.
        One ratio over the whole model would let a few tensors that moved far hide all the others.
        """
        moved = [sums for sums in self._sums.values() if sums.update]
        lost = sum(sums.changed * min(1, sums.error / sums.update) for sums in moved)
        return lost / sum(sums.changed for sums in moved) if moved else 0


def describe(lost: float | None) -> str:
    """Put a lost share into words."""
    if lost is None:
        return "an unknown share of this run's update (lora.init is not known to be as it was at the start)"
    return f"about {lost:.0%} of this run's update"


def choose_dtype(
    requested: torch.dtype | None, narrow: torch.dtype, lost: float | None
) -> tuple[torch.dtype | None, str | None]:
    """Return the dtype to write (None: as the source), and a note for the user.

    `lost` is the share of the update that rounding to `narrow` loses, or None if that could not be measured.
    """
    if lost is not None and lost <= MAX_LOST:
        return requested, None
    amount = describe(lost)
    if requested:
        return requested, f"Rounding to {NAMES[narrow]} has lost {amount}. With dtype auto or fp32 the export keeps it."
    return torch.float32, (
        f"The weights are in fp32, because rounding them to {NAMES[narrow]} would lose {amount}. "
        f"Loading them in {NAMES[narrow]} loses the same, so load them in float32."
    )
