"""Forward passes without gradients, of the policy or of the frozen reference. The loop lends them to an objective."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.packing.packer import Packer
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.models.build import ModelSpec, build_model
from treadle.models.lora.adapters import adapters_off
from treadle.models.probe import probe
from treadle.models.weights.source_model import SourceModel
from treadle.parallel.devices import DTYPES
from treadle.parallel.fit import check_fit
from treadle.parallel.model import ParallelModel
from treadle.parallel.parallelize import parallelize
from treadle.parallel.shard import Shard
from treadle.planning.workload import Workload
from treadle.recipe.sections.hardware import KernelSettings
from treadle.runtime.errors import InputError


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
    def samples_in_row(self) -> int:
        return self.packer.samples_in_row

    def visit(self, packs: Sequence[Pack], visit: Callable[[Pack, Head], None], *, reference: bool) -> None:
        def score(pack: Pack, head: Head | None) -> Tensor:
            if head:
                visit(pack, head)
            return pack.weights.new_zeros(())

        if reference:  # it chooses its own experts
            packs = [replace(pack, routes=None, has_route=None) for pack in packs]
        model = self.reference.model if reference and isinstance(self.reference, FrozenModel) else self.policy
        model.network.eval()
        model.checkpointing.mode = self.policy.checkpointing.mode  # without gradients, only `tiled` has an effect
        with self._policy_as_reference() if reference and model is self.policy else nullcontext():
            model.run(packs, score, backward=False)

    def _policy_as_reference(self) -> AbstractContextManager[None]:
        if isinstance(self.reference, StartingValues):
            return self.reference.in_place()
        return adapters_off(self.policy.network)

    def log_probs(self, samples: Sequence[Sample], *, reference: bool) -> list[float]:
        def summed(pack: Pack, head: Head) -> Tensor:
            return pack.sums(head.scores().log_probs)[:, None]

        return self.per_sample(samples, self.packer.in_parts(samples), summed, 1, reference=reference)[:, 0].tolist()

    def per_sample(
        self,
        samples: Sequence[Sample],
        packs: Sequence[Pack],
        measure: Callable[[Pack, Head], Tensor],
        width: int,
        *,
        reference: bool,
    ) -> Tensor:
        mesh = self.policy.mesh
        places = {sample: index for index, sample in enumerate(samples)}
        found = torch.zeros(len(samples), width, device=mesh.device)

        def keep(pack: Pack, head: Head) -> None:
            values = measure(pack, head)
            if pack.samples and mesh.tensor.index == mesh.sequence.index == 0:
                indices = torch.tensor([places[sample] for sample in pack.samples])
                found[indices.to(mesh.device, non_blocking=True)] = values

        self.visit(packs, keep, reference=reference)
        return mesh.sum(found)

    def drop_reference(self) -> None:
        self.reference = None
        gc.collect()


def build_reference(policy: ParallelModel, workload: Workload, positions: int) -> FrozenModel | StartingValues | None:
    """Build the reference or the teacher, laid out as the policy is, so that it can read the policy's packs.

    `positions` is the most that a sample has. Returns None if there is no reference, or if it is the policy with its
    adapters off.
    """
    if workload.reference_is_init:
        return StartingValues(policy)
    source = workload.reference
    if source is None:
        return None
    recipe = workload.recipe
    mesh = policy.mesh
    packed = policy.network.attend is not None
    traits = probe(source.config, source.trust_remote_code, positions, mesh.device)
    check_fit(source.architecture, traits, mesh.sizes, source.packed)
    if traits.unpackable and packed:
        raise InputError(
            f"{recipe.objective.reference_key}: it cannot be packed, since {traits.unpackable}; "
            "set kernels.attention: stock"
        )
    kernels = recipe.kernels
    if workload.other:  # another model chooses its own kernels, but must take samples in the same form
        kernels = KernelSettings(attention="auto" if packed else "stock")
    # The policy's own start is rounded as the policy is, so that the two begin equal.
    weight_dtype = torch.float32 if workload.other or recipe.lora else DTYPES[recipe.train.weights]
    spec = ModelSpec(
        source, traits, mesh.device, workload.dtype, kernels, weight_dtype, frozen=True, prune_last_layer=True
    )
    network = build_model(spec).network(policy.network.towers.loader).eval()
    return FrozenModel(parallelize(network, mesh, recipe.parallel, policy.sharding.fsdp_policy), source)
