"""Dynamic loss scaling for fp16, which keeps small gradients from underflowing to zero."""

import math
from dataclasses import dataclass

GROWTH_INTERVAL = 1000  # steps without an overflow, after which the scale doubles


@dataclass(frozen=True)
class LossScale:
    """The current loss scale.

    A step that overflows is repeated at half the scale. Skipping it, as torch's `GradScaler` does, would make the model
    depend on the parallel layout. The scale changes only on numbers that are summed over all ranks, so every rank has
    the same one.
    """

    value: float = 2.0**16
    steady: int = 0  # steps since the scale last changed

    def too_high(self, loss: float, squared_norm: float) -> bool:
        """Return whether the gradients overflowed although the loss is finite, and the scale can still be lowered."""
        return self.value > 1 and math.isfinite(loss) and not math.isfinite(squared_norm)

    def halved(self) -> "LossScale":
        return LossScale(self.value / 2)

    def after_step(self) -> "LossScale":
        """Return the scale for the next step, after a step without an overflow."""
        if self.steady + 1 >= GROWTH_INTERVAL:
            return LossScale(2 * self.value)
        return LossScale(self.value, self.steady + 1)
