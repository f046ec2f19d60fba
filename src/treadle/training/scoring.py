"""Forward passes without gradients, of the policy or of the frozen reference. The loop lends them to an objective."""

import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.data.pack import Pack
from treadle.data.packer import Packer
from treadle.data.sample import Sample
from treadle.errors import InputError
from treadle.kernels import attention
from treadle.kernels.head import Head
from treadle.models import nf4
from treadle.models.lora import adapters_off
from treadle.models.moe import Routing
from treadle.models.network import Network
from treadle.models.probe import probe
from treadle.models.pruning import prune_last_layer
from treadle.models.stock import lower_frozen
from treadle.models.swaps import fill_slots
from treadle.models.weights import SourceModel
from treadle.parallel.fit import check_fit
from treadle.parallel.model import ParallelModel
from treadle.recipe.settings import KernelSettings, Recipe


@dataclass
class Scoring:
    policy: ParallelModel
    reference: ParallelModel | None  # None also where switching the adapters off gives it
    packer: Packer

    @property
    def together(self) -> int:
        return self.packer.together

    def visit(self, packs: Sequence[Pack], visit: Callable[[Pack, Head], None], *, reference: bool) -> None:
        def score(pack: Pack, head: Head | None) -> Tensor:
            if head:
                visit(pack, head)
            return pack.weights.new_zeros(())

        model = self.reference if reference and self.reference else self.policy
        model.network.eval()
        with adapters_off(model.network) if reference else nullcontext():
            model.run(packs, score, backward=False)

    def log_probs(self, samples: Sequence[Sample], *, reference: bool) -> list[float]:
        mesh, places = self.policy.mesh, {sample: index for index, sample in enumerate(samples)}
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
) -> ParallelModel:
    """A reference or a teacher, split as the policy is, which can read the policy's packs."""
    mesh, dtype, model = policy.mesh, policy.network.dtype, source.skeleton().requires_grad_(False)
    traits = probe(source.config, source.trust_remote_code, longest, mesh.device)
    check_fit(model, traits, mesh.sizes)
    if traits.unpackable and policy.network.attend:
        raise InputError(
            f"objective.teacher: it cannot be packed, since {traits.unpackable}; set kernels.attention: stock"
        )
    filled = fill_slots(model, traits, kernels, mesh.device, dtype)
    nf4.pack_layers(model, source.nf4, dtype)
    lower_frozen(model, dtype)
    squash = None if filled.head == "reference" else traits.squash
    network = Network(
        model, attention.ENTRIES.get(filled.attention), squash, dtype, policy.network.towers.loader
    ).eval()
    if traits.prunable:
        prune_last_layer(model)
    routing, thrift = Routing(model, mesh.device), policy.sharding.thrift
    return ParallelModel(network, routing, mesh, recipe.parallel, thrift, "none", filled.head)
