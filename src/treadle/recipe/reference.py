"""The key `objective.reference`, for the objectives that compare the policy with a frozen model."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.recipe.model import AnotherModel, ModelSettings
from treadle.recipe.values import ObjectiveSection

Reference = Literal["start", "base"] | ModelSettings


class ReferenceSettings(ObjectiveSection):
    reference: Annotated[Literal["start", "base"] | AnotherModel, Field(union_mode="left_to_right")] = "start"
    """The frozen reference model. `start` is the model as this run begins, with any `lora.init` adapter; `base` is
    without that adapter. Or another model with the same tokenizer: its name, or the keys of `model`."""

    @property
    def reference_model(self) -> Reference | None:
        return self.reference
