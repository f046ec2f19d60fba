"""The settings of supervised tuning, DFT and ASFT."""

from typing import Literal

from treadle.recipe.objectives.section import ObjectiveSection, ReferenceSettings
from treadle.recipe.sections.values import NonNegative, Positive


class _TokenSettings(ObjectiveSection):
    z_loss: NonNegative = 0
    """The weight of `logsumexp(logits)` squared, which keeps logits small. 1e-4 is usual, if any."""


class SftSettings(_TokenSettings):
    name: Literal["sft", "dft"] = "sft"
    """Cross-entropy on the supervised tokens, which is the default. `dft` weighs each token by its own probability."""

    @property
    def is_cross_entropy(self) -> bool:
        return self.name == "sft"


class AsftSettings(ReferenceSettings, _TokenSettings):
    name: Literal["asft"]
    """DFT, anchored to the reference model."""
    alpha: Positive = 0.1
    """The weight of the KL divergence."""
