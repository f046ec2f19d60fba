"""What decides a run's memory and time, apart from its layout and the settings that save memory."""

import functools
import math
from dataclasses import dataclass

import torch

from treadle.models.probe import ModelTraits
from treadle.models.weights.source_model import SourceModel
from treadle.objectives.objective import Needs
from treadle.parallel.mesh import MeshSizes
from treadle.planning.cluster import Cluster
from treadle.recipe.settings import Recipe


@dataclass(frozen=True)
class RowStats:
    """The samples' lengths in tokens. A rollout counts as the longest that it may be."""

    longest: int
    mean: float
    deviation: float = 0  # the standard deviation
    media: float = 0  # the share of a pack's tokens that may stand for media
    common: int = 0  # the length of the prefix that all samples have in common


@dataclass(frozen=True)
class RankLoad:
    """What a rank gets in a step, before `parallel.sequence` slices it."""

    tokens: int  # in one pack
    packs: int
    total_tokens: float  # in all of them


@dataclass(frozen=True)
class Workload:
    """A run as the planner sees it: no weights, no rows and no ranks."""

    recipe: Recipe
    model: SourceModel  # none of its tensors are read
    other: SourceModel | None  # a teacher, or a reference that the recipe names
    traits: ModelTraits
    needs: Needs
    rows: RowStats
    device: torch.device  # it need not be on this machine
    dtype: torch.dtype
    memory: float  # the bytes that a rank may plan with
    cluster: Cluster
    shares: bool = True  # samples compute a common prefix once
    trains: bool = True  # false if it only evaluates, and so has no optimizer
    steps: int | None = None  # of the whole run, if they are known

    @property
    def on_accelerator(self) -> bool:
        """Whether a rank's device has memory of its own, apart from the host's."""
        return self.device.type not in ("cpu", "mps")

    @property
    def emulates_bf16(self) -> bool:
        """Whether it computes in bf16 on a GPU whose tensor cores lack that dtype."""
        return self.device.type == "cuda" and self.dtype == torch.bfloat16 and not self.cluster.card.has_bf16

    @property
    def uses_tensor_cores(self) -> bool:
        """Whether an accelerator's matmuls can reach its 16-bit peak."""
        return self.dtype.itemsize == 2 and not self.emulates_bf16

    @property
    def packable(self) -> bool:
        """Whether several samples can share a forward pass."""
        return not self.traits.unpackable and self.recipe.kernels.attention != "stock"

    @property
    def reference_is_init(self) -> bool:
        """Whether the reference is the policy with its trained tensors set back to `lora.init`."""
        lora = self.recipe.lora
        return bool(self.needs.reference and lora and lora.init and self.recipe.objective.reference_model == "start")

    @functools.cached_property
    def reference(self) -> SourceModel | None:
        """The reference or the teacher, if it needs a model of its own. Under LoRA the policy can usually stand in."""
        if not self.needs.reference or self.reference_is_init:
            return None
        lora = self.recipe.lora
        if self.other:
            return self.other
        adapters_off_is_base = lora and not lora.modules_to_save and not self.model.adaptation.base_change
        return None if adapters_off_is_base else self.model.bare().as_frozen()

    @functools.cached_property
    def reference_ratio(self) -> float:
        """The reference model's size, as a multiple of the policy's."""
        if not self.other:
            return 1
        return float(self.other.architecture.num_parameters() / self.model.architecture.num_parameters())

    @functools.cached_property
    def reference_bytes_ratio(self) -> float:
        """The bytes of the reference's weights, as a multiple of what the policy's would take if frozen."""
        if not self.reference:
            return 1
        return self.reference.frozen_bytes(self.dtype) / self.model.frozen_bytes(self.dtype)

    @property
    def group_size(self) -> int:
        """The number of samples that one row gives."""
        return max(self.recipe.objective.samples_in_row, self.needs.family)

    @property
    def group_tokens(self) -> int:
        """The tokens of one prompt with all its rollouts, or 0 unless they are known to share the prompt."""
        sampling = self.recipe.objective.sampling
        if not sampling or sampling.agent or not self.shares or not self.packable or self.group_size <= 1:
            return 0
        return self.rows.longest + (self.group_size - 1) * (sampling.max_completion_length + 1)

    @property
    def sharing_tokens(self) -> int:
        """The pack size that gains most of what prefix sharing can give."""
        if not self.shares or not self.packable:
            return 0
        sampling = self.recipe.objective.sampling
        if sampling and sampling.agent:  # its episodes most likely begin alike, and may be of any length
            return self.group_size * self.rows.longest // 2
        return max(self.group_tokens, 5 * self.rows.common)

    @property
    def bundles(self) -> int:
        """The number of bundles in a step. A bundle is a sample, or samples that must stay in one pack."""
        batch = self.recipe.batch
        bundle_size = self.recipe.objective.samples_in_row
        if batch.tokens:
            return max(1, int(batch.tokens / self.rows.mean / bundle_size))
        sampling = self.recipe.objective.sampling
        return (batch.rows or 1) * (sampling.num_generations if sampling else 1)

    @property
    def step_tokens(self) -> float:
        """The tokens of an average step's samples, over all ranks."""
        return self.bundles * self.recipe.objective.samples_in_row * self.rows.mean

    def typical_load(self, sizes: MeshSizes, micro_tokens: int) -> RankLoad:
        """Return what the busiest rank gets in an average step."""
        bundles = math.ceil(self.bundles / (sizes.replicate * sizes.shard))
        bundle_tokens = self.step_tokens / self.bundles
        if self.group_tokens and self.group_tokens <= micro_tokens:
            bundle_tokens = min(bundle_tokens, self.group_tokens / self.group_size)
        in_one_pack = max(1, micro_tokens // bundle_tokens) if self.packable else 1
        packs = min(bundles, max(sizes.fewest_packs, math.ceil(bundles / in_one_pack)))
        total = bundles * bundle_tokens
        return RankLoad(math.ceil(total / packs), packs, total)

    def rank_load(self, sizes: MeshSizes, micro_tokens: int) -> RankLoad:
        """Bound what one rank gets in a step, to three standard deviations of the samples' total length."""
        rows = self.rows
        bundle_size = self.recipe.objective.samples_in_row
        bundles = math.ceil(self.bundles / (sizes.replicate * sizes.shard))
        largest_bundle = bundle_size * rows.longest
        expected = bundles * bundle_size * rows.mean
        margin = 3 * bundle_size * rows.deviation * math.sqrt(bundles)
        if self.group_tokens:
            expected = min(expected, math.ceil(bundles / self.group_size) * self.group_tokens)
        total = max(largest_bundle, min(bundles * largest_bundle, expected + margin))

        # The fewest packs are the fullest. A pipeline cuts a step finer, to stay busy.
        capacity = micro_tokens if self.packable else 1
        fewest_packs = min(bundles, max(1, sizes.fewest_packs, math.ceil((expected - margin) / capacity)))
        most_packs = min(bundles, max(fewest_packs, math.ceil(total / capacity)))
        tokens = min(
            capacity,
            math.ceil(bundles / fewest_packs) * largest_bundle,
            (total + (fewest_packs - 1) * largest_bundle) / fewest_packs,
        )
        return RankLoad(max(largest_bundle, math.ceil(tokens)), most_packs, total)
