"""The settings of masked diffusion."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from treadle.recipe.objectives.section import ObjectiveSection
from treadle.recipe.sections.all_sections import RecipeSections
from treadle.recipe.sections.values import (
    Count,
    Name,
    NonNegative,
    Positive,
    Share,
)


class DiffusionSettings(ObjectiveSection):
    name: Literal["diffusion"]
    """Masked diffusion, in blocks or on whole sequences. See [diffusion.md](diffusion.md)."""
    block_size: Count | None = 32
    """Tokens in a block. With null the whole sequence is one, and there is no clean copy."""
    shift: bool = False
    """Read each target from the position before it. It adapts an autoregressive model."""
    mask_token: Name = "<|mask|>"
    """It is added if the model lacks it."""
    fill: Literal["block", "max_length"] = "block"
    """How far EOS fills an answer up: to the end of a block, or to `data.max_length`, as it must without blocks."""
    noise_low: Share = 0.3
    """Each sample's rate of masking is drawn between this and `noise_high`."""
    noise_high: Share = 0.8
    """The highest rate."""
    complementary: bool = False
    """Each row also gives a second sample, which masks exactly the other tokens."""
    normalisation: Literal["sample", "token", "elbo"] = "sample"
    """The mean of each sample's mean; the mean over targets; or the sum over the rate, for each response token."""
    confidence_loss: NonNegative = 0
    """The weight of the entropy of the targets that are predicted right. 2 is usual, if any."""
    confidence_temperature: Positive = 1
    """Divides the logits in that entropy."""

    autoregressive = False

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        without_blocks = "block_size" in given and given["block_size"] is None
        return {"fill": "max_length"} if without_blocks else {}

    def check(self, recipe: RecipeSections) -> None:
        data = recipe.data
        if data.max_length != "auto" and data.max_length % (self.block_size or 1):
            raise ValueError("data.max_length must be a multiple of objective.block_size")
        attention = recipe.kernels.attention
        if attention not in ("auto", "flex", "sdpa", "reference"):
            raise ValueError(f"kernels.attention: {attention} cannot express diffusion's mask; use auto")
        if recipe.optimizer.qk_clip:
            raise ValueError("optimizer.qk_clip cannot be used with diffusion: it sees only causal logits; remove it")
        if data.supervises_prompts:
            raise ValueError("data.supervise: all leaves no prompt for diffusion; use answers")

    def miniature(self) -> dict[str, Any]:
        return {"block_size": min(self.block_size, 32)} if self.block_size else {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.noise_low > self.noise_high or not self.noise_high:
            raise ValueError("objective.noise_high must be above 0, and at least objective.noise_low")
        if self.normalisation == "elbo" and (not self.noise_low or (self.complementary and self.noise_high == 1)):
            raise ValueError(
                "elbo divides by the rate of masking, so objective.noise_low must be above 0, and with "
                "complementary masks objective.noise_high below 1"
            )
        if self.block_size is None and self.fill == "block":
            raise ValueError("objective.fill: block needs an objective.block_size")
        return self
