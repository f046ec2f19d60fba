"""The key `objective.reference`, for the objectives that compare the policy with a frozen model."""

import unicodedata
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from treadle.recipe.sections.model import AnotherModel, ModelSettings
from treadle.recipe.sections.values import ObjectiveSection

Reference = Literal["start", "base"] | ModelSettings


class ReferenceSettings(ObjectiveSection):
    reference: Annotated[Literal["start", "base"] | AnotherModel, Field(union_mode="left_to_right")] = "start"
    """The frozen reference model. `start` is the model as this run begins, with any `lora.init` adapter; `base` is
    without that adapter. Or another model with the same tokenizer: its name, or the keys of `model`."""

    @field_validator("reference", mode="before")
    @classmethod
    def _not_misspelt(cls, value: Any) -> Any:
        """Refuse `Base` or `start.`, which would otherwise pass for a model's name."""
        word = unicodedata.normalize("NFKC", value).lower().strip().rstrip(".,;") if isinstance(value, str) else None
        if word in ("start", "base") and word != value:
            raise ValueError(f"write {word}, not {value!r}; a folder of that name is ./{value}")
        return value

    @property
    def reference_model(self) -> Reference | None:
        return self.reference
