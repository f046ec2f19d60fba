"""The settings of DPO, IPO, SimPO, ORPO and KTO."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from treadle.recipe.objectives.section import ObjectiveSection, ReferenceSettings
from treadle.recipe.sections.all_sections import RecipeSections
from treadle.recipe.sections.defaults import default_beta
from treadle.recipe.sections.values import NonNegative, Positive, Rows, Share


class _PreferenceSettings(ObjectiveSection):
    beta: Positive = default_beta("dpo")
    """How sharply the loss follows the margin."""

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        names = get_args(cls.model_fields["name"].annotation)
        return {"beta": default_beta(given["name"])} if given.get("name") in names else {}

    @property
    def reads(self) -> Rows:
        return "pairs"

    def check(self, recipe: RecipeSections) -> None:
        if recipe.lora and recipe.lora.dropout:
            raise ValueError(f"lora.dropout cannot be used with {self.name}, which runs without dropout; set it to 0")


class _AnchoredSettings(ReferenceSettings, _PreferenceSettings):
    cache_reference: bool = False
    """Score the whole run's rows with the reference before the first step, and then free it."""

    free_on_resume = ("cache_reference",)

    @property
    def caches_reference(self) -> bool:
        return self.cache_reference


class DpoSettings(_AnchoredSettings):
    name: Literal["dpo", "ipo"]
    """Prefer each pair's chosen answer, relative to the reference model."""
    label_smoothing: Annotated[Share, Field(lt=0.5)] = 0
    """With `dpo`: the share of pairs taken to be the wrong way round."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.label_smoothing and self.name == "ipo":
            raise ValueError("objective.label_smoothing has no effect with ipo")
        return self


class SimpoSettings(_PreferenceSettings):
    name: Literal["simpo"]
    """Prefer the chosen answer by its mean log-probability, with no reference."""
    beta: Positive = default_beta("simpo")
    """Scales the mean log-probabilities, and so is much larger than DPO's."""
    gamma: NonNegative = 0.5
    """The margin that is aimed for."""
    cpo_alpha: NonNegative = 0
    """The weight of an added cross-entropy on the chosen answers' tokens, as in CPO-SimPO."""


class OrpoSettings(_PreferenceSettings):
    name: Literal["orpo"]
    """Cross-entropy on the chosen answer, and its odds against the rejected one."""
    beta: Positive = default_beta("orpo")
    """The weight of the odds ratio."""


class KtoSettings(_AnchoredSettings):
    name: Literal["kto"]
    """Learn from single answers that are labelled good or bad."""
    desirable_weight: NonNegative = 1
    """The weight of the good answers."""
    undesirable_weight: NonNegative = 1
    """The weight of the bad answers."""

    @property
    def reads(self) -> Rows:
        return "labelled"

    def check(self, recipe: RecipeSections) -> None:
        if recipe.batch.rows == 1:
            raise ValueError("batch.rows must be at least 2 with kto, whose baseline mismatches prompts and answers")
        super().check(recipe)
