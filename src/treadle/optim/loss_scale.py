"""fp16's loss scale, which keeps small gradients from rounding to zero."""

import math
from dataclasses import dataclass

PATIENCE = 1000  # steps without an overflow, after which the scale doubles


@dataclass(frozen=True)
class LossScale:
    """A step that overflows is done again at half the scale. To skip it would make the model depend on the layout.

    It follows only from numbers that are summed over all ranks, so they all have the same.
    """

    value: float = 2.0**16
    steady: int = 0  # steps since it changed

    def too_high(self, loss: float, squared_norm: float) -> bool:
        return self.value > 1 and math.isfinite(loss) and not math.isfinite(squared_norm)

    def halved(self) -> "LossScale":
        return LossScale(self.value / 2)

    def after_step(self) -> "LossScale":
        return LossScale(2 * self.value) if self.steady + 1 >= PATIENCE else LossScale(self.value, self.steady + 1)
