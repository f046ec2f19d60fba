"""Forward passes without gradients, of the policy or of the frozen reference. The loop lends them to an objective."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.packing.packer import Packer
from treadle.data.sample import Sample
from treadle.kernels import attention
from treadle.kernels.head import Head
from treadle.models.last_layer import prune_last_layer
from treadle.models.lora.adapters import adapters_off
from treadle.models.moe import Routing
from treadle.models.network import Network
from treadle.models.probe import probe
from treadle.models.replacements.kernel_slots import fill_slots
from treadle.models.stock import lower_frozen
from treadle.models.weights import nf4
from treadle.models.weights.source_model import SourceModel
from treadle.parallel.fit import check_fit
from treadle.parallel.model import ParallelModel
from treadle.parallel.shard import Shard
from treadle.recipe.settings import KernelSettings, Recipe
from treadle.runtime.errors import InputError
from treadle.training.inputs.run_inputs import reference_key


@dataclass(frozen=True)
class FrozenModel:
    """A reference or a teacher with weights of its own."""

    model: ParallelModel
    source: SourceModel

    def load(self) -> None:
        self.model.load(self.source, lambda shard: None, skip=lambda shard: False)


class StartingValues:
    """The first values of this rank's trained shards. With them in place, the policy is the model that it started as.

    This costs a copy of the adapter, where a frozen model would cost a copy of the base.
    """

    def __init__(self, policy: ParallelModel) -> None:
        self._device = policy.mesh.device
        self._shards: list[Shard] = [shard for shard in policy.shards if shard.tensor.requires_grad]
        self._first: list[Tensor] = []

    def remember(self) -> None:
        self._first = self._copies()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        present = self._copies()
        self._assign(self._first)
        try:
            yield
        finally:
            self._assign(present)

    def _copies(self) -> list[Tensor]:
        return [shard.local.detach().clone() for shard in self._shards]

    @torch.no_grad()
    def _assign(self, values: list[Tensor]) -> None:
        if any(value.device.type != self._device.type for value in values):
            torch.accelerator.synchronize()  # offloaded shards may still be on their way to the device
        for shard, value in zip(self._shards, values, strict=True):
            shard.local.copy_(value)


@dataclass
class ForwardScorer:
    policy: ParallelModel
    reference: FrozenModel | StartingValues | None  # None also where switching the adapters off gives it
    packer: Packer

    @property
    def together(self) -> int:
        return self.packer.together

    def visit(self, packs: Sequence[Pack], visit: Callable[[Pack, Head], None], *, reference: bool) -> None:
        def score(pack: Pack, head: Head | None) -> Tensor:
            if head:
                visit(pack, head)
            return pack.weights.new_zeros(())

        model = self.reference.model if reference and isinstance(self.reference, FrozenModel) else self.policy
        model.network.eval()
        with self._policy_as_reference() if reference and model is self.policy else nullcontext():
            model.run(packs, score, backward=False)

    def _policy_as_reference(self) -> AbstractContextManager[None]:
        if isinstance(self.reference, StartingValues):
            return self.reference.in_place()
        return adapters_off(self.policy.network)

    def log_probs(self, samples: Sequence[Sample], *, reference: bool) -> list[float]:
        mesh = self.policy.mesh
        places = {sample: index for index, sample in enumerate(samples)}
        found = torch.zeros(len(samples), device=mesh.device)

        def keep(pack: Pack, head: Head) -> None:
            sums = pack.sums(head.scores().log_probs)
            if pack.samples and mesh.tensor.index == mesh.sequence.index == 0:
                found[[places[sample] for sample in pack.samples]] = sums

        self.visit(self.packer.in_parts(samples), keep, reference=reference)
        return mesh.sum(found).tolist()

    def drop_reference(self) -> None:
        self.reference = None
        gc.collect()


def frozen_like(
    policy: ParallelModel, source: SourceModel, recipe: Recipe, kernels: KernelSettings, longest: int
) -> FrozenModel:
    """Build a reference or a teacher, split as the policy is, which can read the policy's packs."""
    mesh = policy.mesh
    dtype = policy.network.dtype
    model = source.skeleton().requires_grad_(False)
    traits = probe(source.config, source.trust_remote_code, longest, mesh.device)
    check_fit(model, traits, mesh.sizes)
    if traits.unpackable and policy.network.attend:
        raise InputError(
            f"{reference_key(recipe)}: it cannot be packed, since {traits.unpackable}; set kernels.attention: stock"
        )
    filled = fill_slots(model, traits, kernels, mesh.device, dtype)
    nf4.pack_layers(model, source.nf4, dtype)
    lower_frozen(model, dtype)
    logit_transform = None if filled.head == "reference" else traits.logit_transform
    network = Network(
        model, attention.BACKENDS.get(filled.attention), logit_transform, dtype, policy.network.towers.loader
    ).eval()
    if traits.prunable:
        prune_last_layer(model)
    routing = Routing(model, mesh.device)
    fsdp_policy = policy.sharding.fsdp_policy
    return FrozenModel(ParallelModel(network, routing, mesh, recipe.parallel, fsdp_policy, "none", filled.head), source)
