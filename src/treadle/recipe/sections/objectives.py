"""The objectives' settings. `objective.name` decides which keys may stand beside it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from treadle.recipe.sections.defaults import default_beta
from treadle.recipe.sections.model import AnotherModel
from treadle.recipe.sections.reference import Reference, ReferenceSettings
from treadle.recipe.sections.rl import GrpoSettings, ImportPath, RolloutSettings
from treadle.recipe.sections.values import Count, Name, NonNegative, ObjectiveSection, Positive, Rows, Share


class _TokenSettings(ObjectiveSection):
    z_loss: NonNegative = 0
    """The weight of `logsumexp(logits)` squared, which keeps logits small. 1e-4 is usual, if any."""


class SftSettings(_TokenSettings):
    name: Literal["sft", "dft"] = "sft"
    """Cross-entropy on the supervised tokens, which is the default. `dft` weighs each token by its own probability."""


class AsftSettings(ReferenceSettings, _TokenSettings):
    name: Literal["asft"]
    """DFT, anchored to the reference model."""
    alpha: Positive = 0.1
    """The weight of the KL divergence."""


class DistillSettings(ObjectiveSection):
    name: Literal["distill"]
    """Learn a teacher's distribution over each token."""
    teacher: AnotherModel
    """A model with the same tokenizer: its name, or the keys of `model`."""
    beta: Share | None = None
    """0 is KL(teacher, student), 1 the reverse, and between them Jensen-Shannon. If absent 0, or 1 with `on_policy`."""
    temperature: Positive = 1
    """Divides both models' logits."""
    on_policy: bool = False
    """The rows are prompts, and the text is what the student samples."""
    num_generations: Count = 1
    """With `on_policy`: completions of each prompt."""
    max_completion_length: Count = 512
    """With `on_policy`: the most tokens in one."""

    @property
    def reference_model(self) -> Reference:
        return self.teacher

    @property
    def sampling(self) -> RolloutSettings | None:
        if not self.on_policy:
            return None
        return RolloutSettings(
            temperature=self.temperature,
            num_generations=self.num_generations,
            max_completion_length=self.max_completion_length,
            max_staleness=0,
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (idle := self.changed("num_generations", "max_completion_length")) and not self.on_policy:
            raise ValueError(f"objective.{idle[0]} has no effect without objective.on_policy: true")
        return self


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


class _AnchoredSettings(ReferenceSettings, _PreferenceSettings):
    cache_reference: bool = False
    """Score the whole run's rows with the reference before the first step, and then free it."""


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
    """The weight of the good ones."""
    undesirable_weight: NonNegative = 1
    """And of the bad."""

    @property
    def reads(self) -> Rows:
        return "labelled"


class CustomSettings(ReferenceSettings):
    name: Literal["custom"]
    """Your own. See [objectives.md](objectives.md)."""
    path: ImportPath
    """A subclass of `treadle.Objective`, as `file.py:Class` or `package.module:Class`."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments for its constructor."""
    rows: Literal["answers", "pairs", "labelled"] = "answers"
    """What the rows hold."""

    @property
    def code(self) -> list[tuple[str, str]]:
        return [("path", self.path)]

    @property
    def reads(self) -> Rows:
        return self.rows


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

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        without_blocks = "block_size" in given and given["block_size"] is None
        return {"fill": "max_length"} if without_blocks else {}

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


AnyObjective = (
    SftSettings
    | AsftSettings
    | DistillSettings
    | DpoSettings
    | SimpoSettings
    | OrpoSettings
    | KtoSettings
    | GrpoSettings
    | DiffusionSettings
    | CustomSettings
)
OBJECTIVES: dict[str, type[ObjectiveSection]] = {
    name: section for section in get_args(AnyObjective) for name in get_args(section.model_fields["name"].annotation)
}


def _named(value: Any) -> Any:
    """Fill in the name, and let null remove a key of another objective, so that overrides can switch between them."""
    if not isinstance(value, Mapping):
        return value
    name = "sft" if value.get("name") is None else value["name"]
    own = OBJECTIVES.get(str(name), SftSettings).model_fields
    others = {key for section in OBJECTIVES.values() for key in section.model_fields if key not in own}
    kept = {key: item for key, item in value.items() if item is not None or key not in others}
    return kept | {"name": name}


ObjectiveSettings = Annotated[AnyObjective, Field(discriminator="name"), BeforeValidator(_named)]
