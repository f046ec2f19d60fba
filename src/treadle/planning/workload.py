"""All that decides a run's memory, but for its layout and the settings that save memory."""

import math
from dataclasses import dataclass

import torch

from treadle.models.probe import ModelTraits
from treadle.models.weights.source_model import SourceModel
from treadle.objectives.objective import Needs
from treadle.parallel.mesh import MeshSizes
from treadle.recipe.settings import Recipe


@dataclass(frozen=True)
class RowStats:
    """The samples' tokens. A sampled answer counts as the longest that it may be."""

    longest: int
    mean: float
    deviation: float = 0
    media: float = 0  # the share of a pack's tokens that may stand for media
    common: int = 0  # tokens that they all begin with


@dataclass(frozen=True)
class Load:
    """The most that a rank gets in a step, before `parallel.sequence` slices it."""

    tokens: int  # in a pack
    packs: int
    total: float  # tokens in all of them


@dataclass(frozen=True)
class Workload:
    recipe: Recipe
    model: SourceModel  # none of its tensors are read
    other: SourceModel | None  # a teacher, or a reference that the recipe names
    traits: ModelTraits
    needs: Needs
    rows: RowStats
    device: torch.device  # it need not be on this machine
    dtype: torch.dtype
    memory: float  # the bytes that a rank may plan with
    shares: bool = True  # samples compute a common prefix once
    compiled: bool = False

    @property
    def packable(self) -> bool:
        return not self.traits.unpackable and self.recipe.kernels.attention != "stock"

    @property
    def reference_is_init(self) -> bool:
        """Whether the reference is the policy with its trained tensors set back to `lora.init`."""
        lora = self.recipe.lora
        return bool(self.needs.reference and lora and lora.init and self.recipe.objective.reference_model == "start")

    @property
    def reference(self) -> SourceModel | None:
        """The reference or the teacher, if it needs a model of its own. Under LoRA the policy can usually stand in."""
        if not self.needs.reference or self.reference_is_init:
            return None
        lora = self.recipe.lora
        adapters_off_is_base = lora and not lora.modules_to_save and not self.model.adaptation.base_change
        return self.other or (None if adapters_off_is_base else self.model.bare())

    @property
    def family(self) -> int:
        """The samples that one row gives."""
        return max(self.recipe.objective.samples_in_row, self.needs.family)

    @property
    def family_tokens(self) -> int:
        """Of the answers to one prompt, if they share it, and else 0."""
        if not (sampling := self.recipe.objective.sampling) or not (self.shares and self.packable and self.family > 1):
            return 0
        return self.rows.longest + (self.family - 1) * (sampling.max_completion_length + 1)

    @property
    def sharing_tokens(self) -> int:
        """A pack of this size gains most of what sharing a prefix can give."""
        return max(self.family_tokens, 5 * self.rows.common * (self.shares and self.packable))

    @property
    def bundles(self) -> int:
        """How many parts of a step can go to different ranks."""
        batch = self.recipe.batch
        together = self.recipe.objective.samples_in_row
        if batch.tokens:
            return max(1, int(batch.tokens / self.rows.mean / together))
        sampling = self.recipe.objective.sampling
        return (batch.rows or 1) * (sampling.num_generations if sampling else 1)

    def load(self, sizes: MeshSizes, capacity: int) -> Load:
        rows = self.rows
        together = self.recipe.objective.samples_in_row
        count = math.ceil(self.bundles / (sizes.replicate * sizes.shard))
        largest = together * rows.longest
        usual = count * together * rows.mean
        margin = 3 * together * rows.deviation * math.sqrt(count)
        if self.family_tokens:
            usual = min(usual, math.ceil(count / self.family) * self.family_tokens)
        most = max(largest, min(count * largest, usual + margin))
        capacity = capacity if self.packable else 1
        # The fewest packs are the fullest. A pipeline cuts a step finer, to stay busy.
        fewest = min(count, max(1, sizes.fewest_packs, math.ceil((usual - margin) / capacity)))
        tokens = min(capacity, math.ceil(count / fewest) * largest, (most + (fewest - 1) * largest) / fewest)
        return Load(max(largest, math.ceil(tokens)), min(count, max(fewest, math.ceil(most / capacity))), most)
