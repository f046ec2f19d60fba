"""A recipe's sections as a protocol, for the checks that `Recipe` itself imports."""

from typing import Protocol

from treadle.recipe.sections.data import DataSettings
from treadle.recipe.sections.hardware import KernelSettings, ParallelSettings
from treadle.recipe.sections.media import TowerSettings
from treadle.recipe.sections.model import LoraSettings, ModelSettings
from treadle.recipe.sections.optimizer import OptimizerSettings
from treadle.recipe.sections.rl import SamplerSettings
from treadle.recipe.sections.training import BatchSettings, EvalSettings, MoeSettings, TrainSettings


class RecipeSections(Protocol):
    """The sections of a recipe that can conflict with each other or with the objective."""

    model: ModelSettings
    lora: LoraSettings | None
    towers: TowerSettings
    data: DataSettings
    sampler: SamplerSettings
    moe: MoeSettings
    optimizer: OptimizerSettings
    batch: BatchSettings
    train: TrainSettings
    eval: EvalSettings
    parallel: ParallelSettings
    kernels: KernelSettings

    @property
    def quantised(self) -> bool:
        """Whether the frozen weights are held in 4 bits."""
