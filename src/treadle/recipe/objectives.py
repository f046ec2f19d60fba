"""The objectives' settings. `objective.name` decides which keys may stand beside it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from treadle.recipe.rl import GrpoSettings
from treadle.recipe.values import Count, Name, NonNegative, ObjectiveSection, Positive, Share


class SftSettings(ObjectiveSection):
    name: Literal["sft"] = "sft"
    """Cross-entropy on the supervised tokens. It is the default."""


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

    @model_validator(mode="before")
    @classmethod
    def _fill_without_blocks(cls, value: Any) -> Any:
        whole = isinstance(value, Mapping) and value.get("block_size", 1) is None
        return {"fill": "max_length", **value} if whole else value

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


def _named(value: Any) -> Any:
    return {"name": "sft", **value} if isinstance(value, Mapping) else value


ObjectiveSettings = Annotated[
    SftSettings | GrpoSettings | DiffusionSettings, Field(discriminator="name"), BeforeValidator(_named)
]
