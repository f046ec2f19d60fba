"""A model's sizes before any parallelism. Time is estimated from these alone, so trying a layout builds no model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from treadle.models.moe import experts_of, picks_per_token
from treadle.models.stock import Model, layers_of
from treadle.models.weights.four_bit.modules import packed_weights
from treadle.optim.memory import state_bytes
from treadle.planning.workload import Workload

NEWTON_SCHULZ_ROUNDS = 5


@dataclass(frozen=True)
class WeightGroup:
    """The totals of some weights."""

    count: float  # elements, with a quantised matrix's counted unpacked
    trained_count: float
    gathered_bytes: float  # as a forward pass reads them: in the compute dtype, or packed
    stored_bytes: float
    gradient_bytes: float
    state_bytes: float  # of the optimizer
    outputs: float  # features that their matmuls give for a token; of experts, for one pick in each layer


@dataclass(frozen=True)
class ModelShape:
    """The weights of a whole model, grouped by how they are computed with and how they are split."""

    dense: WeightGroup  # in the layers, outside the experts
    experts: WeightGroup
    root: WeightGroup  # outside the layers: the embedding, the head and the towers
    head: WeightGroup  # a part of `root`
    dense_mlp_count: float  # the part of `dense.count` that is in the MLPs
    muon_flops: float  # of one step's Newton-Schulz iterations
    width: int
    layers: int
    moe_layers: int
    top_k: int
    expert_share: float  # of the experts that one token meets

    @classmethod
    def of(cls, model: Model, workload: Workload, muon_weights: Collection[str]) -> Self:
        """Measure a model that has its adapters and its quantisation, and is not yet split."""
        muon = {model.get_parameter(name) for name in muon_weights}
        unpacked = {weight: weight.shape[:-1].numel() * layout.inputs for weight, layout in packed_weights(model)}

        def group(weights: Iterable[nn.Parameter]) -> WeightGroup:
            return _group(list(weights), unpacked, muon, workload)

        layers = layers_of(model)
        stacks = list(experts_of(layers).values())
        in_layers = set(layers.parameters())
        in_experts = {weight for stack in stacks for weight in stack.parameters()}
        in_mlps = {weight for name, weight in layers.named_parameters() if ".mlp." in name}
        head = model.get_output_embeddings().weight
        top_k = picks_per_token(model.config.get_text_config())
        return cls(
            dense=group(in_layers - in_experts),
            experts=group(in_experts),
            root=group(set(model.parameters()) - in_layers),
            head=group([head]),
            dense_mlp_count=group(in_mlps - in_experts).count,
            muon_flops=sum(_newton_schulz_flops(weight.shape) for weight in muon),
            width=head.shape[1],
            layers=len(layers),
            moe_layers=len(stacks),
            top_k=top_k,
            expert_share=top_k / stacks[0].num_experts if stacks else 0,
        )

    @property
    def groups(self) -> tuple[WeightGroup, ...]:
        """All the weights, each once."""
        return self.dense, self.experts, self.root

    @property
    def model_state_bytes(self) -> float:
        """The bytes of weights, gradients and optimizer state over all ranks, which no layout reduces."""
        return sum(group.stored_bytes + group.gradient_bytes + group.state_bytes for group in self.groups)

    @property
    def outputs(self) -> float:
        """The features that all the layers' matmuls give for one token."""
        return self.dense.outputs + self.top_k * self.experts.outputs


def _group(
    weights: list[nn.Parameter], unpacked: dict[Tensor, int], muon: set[nn.Parameter], workload: Workload
) -> WeightGroup:
    trained = [weight for weight in weights if weight.requires_grad]
    bits = workload.recipe.optimizer.bits
    return WeightGroup(
        count=sum(unpacked.get(weight, weight.numel()) for weight in weights),
        trained_count=sum(weight.numel() for weight in trained),
        gathered_bytes=sum(weight.numel() * _compute_bytes(weight, workload.dtype) for weight in weights),
        stored_bytes=sum(weight.nbytes for weight in weights),
        gradient_bytes=sum(weight.nbytes for weight in trained),
        state_bytes=sum(weight.numel() * state_bytes(weight.shape, weight in muon, bits) for weight in trained),
        outputs=sum(weight.shape[-2] for weight in weights if weight.ndim > 1),
    )


def _compute_bytes(weight: nn.Parameter, compute_dtype: torch.dtype) -> int:
    """Return the bytes of an element as a forward pass reads it. Packed weights are never cast."""
    return compute_dtype.itemsize if weight.is_floating_point() else weight.element_size()


def _newton_schulz_flops(shape: torch.Size) -> float:
    """Return the FLOPs of orthogonalising a matrix, or a stack of them. A round has X X^T, its square, and R X."""
    short, long = sorted(shape[-2:])
    return NEWTON_SCHULZ_ROUNDS * shape[:-2].numel() * (4 * short**2 * long + 2 * short**3)
