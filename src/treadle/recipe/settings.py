"""A recipe's keys, with their types, defaults and meanings. `docs/recipe.md` is generated from them."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from treadle.recipe.conflicts import check
from treadle.recipe.objectives.registry import ObjectiveSettings
from treadle.recipe.objectives.sft import SftSettings
from treadle.recipe.sections.data import DataSettings
from treadle.recipe.sections.defaults import default_lr
from treadle.recipe.sections.hardware import KernelSettings, ParallelSettings
from treadle.recipe.sections.media import MediaSettings, TowerSettings
from treadle.recipe.sections.model import LoraSettings, ModelSettings
from treadle.recipe.sections.optimizer import OptimizerSettings
from treadle.recipe.sections.output import OutputSettings, RecoverySettings
from treadle.recipe.sections.rl import SamplerSettings
from treadle.recipe.sections.training import BatchSettings, EvalSettings, MoeSettings, TrainSettings
from treadle.recipe.sections.values import Section


class Recipe(Section):
    """All the settings of a run."""

    version: Literal[1] = 1
    model: ModelSettings
    lora: LoraSettings | None = None
    towers: TowerSettings = Field(default_factory=TowerSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    media: MediaSettings = Field(default_factory=MediaSettings)
    objective: ObjectiveSettings = Field(default_factory=SftSettings)
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)
    moe: MoeSettings = Field(default_factory=MoeSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings, validate_default=True)
    batch: BatchSettings = Field(default_factory=BatchSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    parallel: ParallelSettings = Field(default_factory=ParallelSettings)
    kernels: KernelSettings = Field(default_factory=KernelSettings)
    output: OutputSettings = Field(default_factory=OutputSettings)
    recovery: RecoverySettings = Field(default_factory=RecoverySettings)

    @property
    def quantised(self) -> bool:
        """Whether the frozen weights are held in 4 bits (QLoRA)."""
        return bool(self.lora and self.lora.quantize)

    @property
    def merged_adapter(self) -> str | None:
        """The folder of the adapter that is merged into the model. Under LoRA it is `lora.init` instead."""
        return None if self.lora else self.model.adapter

    @field_validator("optimizer", mode="wrap")
    @classmethod
    def _default_lr(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """Fill in the objective's learning rate. It stays unset, so that it follows a later change of objective."""
        given = value.model_dump(exclude_unset=True) if isinstance(value, OptimizerSettings) else value
        if not isinstance(given, Mapping) or given.get("lr") is not None or "objective" not in info.data:
            return validate(value)
        lr = default_lr(info.data["objective"].name, lora=info.data.get("lora") is not None)
        optimizer = validate({**given, "lr": lr})
        optimizer.model_fields_set.discard("lr")
        return optimizer

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check(self, self.objective)
        return self
