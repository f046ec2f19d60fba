"""Applying every kind of parallelism to a network, from the outside. With one process, each of them does nothing."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.models.linears import add_rows_in_place, linear_backend_is_faster, use_linear_backend
from treadle.models.network import Network
from treadle.models.objective_head import HEAD_PREFIX
from treadle.models.replacements.activation_checkpoint import ActivationCheckpointing
from treadle.models.replacements.block_compile import compile_layers
from treadle.models.stock import allocate, stored_names, tensors_of
from treadle.parallel.activation_offload import offload_activations
from treadle.parallel.expert import split_experts
from treadle.parallel.fsdp import FsdpPolicy, FsdpUnits
from treadle.parallel.mesh import Axis, Mesh
from treadle.parallel.model import ParallelModel
from treadle.parallel.pipeline import keep_stage
from treadle.parallel.sequence import split_mixers, split_sparse, with_ulysses
from treadle.parallel.shard import Cut, Shard
from treadle.parallel.tensor import split_layers
from treadle.parallel.vocabulary import split_vocabulary
from treadle.recipe.sections.hardware import ParallelSettings


@dataclass
class LayerSplit:
    """What tensor and expert parallelism did to the weights, by their paths in the model."""

    cuts: dict[str, Cut] = field(default_factory=dict)
    partial_gradients: set[str] = field(default_factory=set)  # whole on each rank, with a gradient that must be summed

    def add(self, cuts: dict[str, Cut], partial_gradients: set[str]) -> None:
        self.cuts |= cuts
        self.partial_gradients |= partial_gradients


def parallelize(
    network: Network,
    mesh: Mesh,
    settings: ParallelSettings,
    fsdp_policy: FsdpPolicy,
    recompute: str = "none",
    compiled: bool | Literal["auto"] = False,
    offloads_activations: bool = False,
) -> ParallelModel:
    """Lay out a network that is on the meta device over the mesh, and allocate only this rank's shards.

    `recompute` is the mode of activation checkpointing. With `compiled` as `auto`, layers that fail to compile run
    eagerly. The shards have no values until `ParallelModel.load`.
    """
    model = network.model
    # Both are found now, since a pipeline stage drops the modules of the others.
    names = stored_names(model)
    tied_weights = set(model.get_input_embeddings().parameters()) & set(model.get_output_embeddings().parameters())
    tied_names = {names[path] for path, tensor in tensors_of(model) if tensor in tied_weights}

    # Gradients in bf16 must all arrive through autograd, where the optimizer can take over their sum.
    fp32_gradients = all(weight.dtype == torch.float32 for weight in model.parameters() if weight.requires_grad)
    if fp32_gradients and tied_names and mesh.pipeline.size == 1 and mesh.device.type == "cpu":
        add_rows_in_place(model.get_input_embeddings())
    split = split_within_layers(network, mesh.tensor, mesh.expert, mesh.sequence)
    own_matmuls = linear_backend_is_faster(model, mesh.device, network.dtype)
    adds_in_place = own_matmuls and fp32_gradients and mesh.dense is None
    if own_matmuls:
        use_linear_backend(model, adds_in_place)
    runners = compile_layers(model, required=compiled is True) if compiled else None
    checkpointing = ActivationCheckpointing(network, recompute, runners)
    if offloads_activations:
        offload_activations(model, mesh.device)
    if mesh.pipeline.size > 1:
        keep_stage(network, mesh.pipeline)
    if not network.has_head:
        network.objective_head = None
    sharding = FsdpUnits(network, mesh, settings, fsdp_policy)

    home = torch.device("cpu") if settings.offload else mesh.device
    allocate(model, mesh.device, home)
    shards = {}  # by name, so that a tied weight comes once
    for path, tensor in tensors_of(model):
        name = names[path]
        partial = path in split.partial_gradients
        shards[name] = _shard(name, tensor, mesh, split.cuts.get(path), partial, tied=name in tied_names)
    if network.objective_head is not None:
        allocate(network.objective_head, mesh.device, home)
        for path, tensor in tensors_of(network.objective_head):
            name = HEAD_PREFIX + path
            shards[name] = _shard(name, tensor, mesh, cut=None, partial=False, tied=False)
    return ParallelModel(network, mesh, sharding, list(shards.values()), checkpointing, adds_in_place)


def split_within_layers(network: Network, tensor: Axis, expert: Axis, sequence: Axis) -> LayerSplit:
    """Apply tensor, expert and sequence parallelism.

    This part of `parallelize` changes what a layer computes, and needs no peers yet, so the planner runs it too.
    """
    model = network.model
    split = LayerSplit()
    if tensor.size > 1:
        split.add(*split_layers(model, tensor))
        split.add(*split_vocabulary(network, tensor))
    if tensor.size * expert.size > 1:
        split.cuts |= split_experts(model, expert, tensor)
    network.tiler.wrap_experts(across_ranks=expert.size > 1)
    if sequence.size > 1 and network.attend:
        network.attend = with_ulysses(network.attend, sequence)
        split_mixers(model, sequence)
        split_sparse(model, sequence)
    return split


def _shard(name: str, tensor: Tensor, mesh: Mesh, cut: Cut | None, partial: bool, tied: bool) -> Shard:
    """Describe this rank's part of a tensor: where it lies in the whole, and whether this rank's copy is the owner."""
    if isinstance(tensor, DTensor):
        offset = list(tensor.__create_chunk_list__()[0].offsets)
        first_replica = tensor.device_mesh.ndim == 1 or tensor.device_mesh.get_local_rank("replicate") == 0
    else:
        offset = [0] * tensor.ndim
        first_replica = mesh.data.index == mesh.sequence.index == 0
    if cut:
        offset[cut.dim] += cut.start
    tensor_parallel_copy = cut is None and mesh.tensor.index > 0
    last_stage_copy = tied and bool(mesh.ends.index)
    owner = first_replica and not tensor_parallel_copy and not last_stage_copy

    summed_over = []  # the ranks whose gradients of it add up to the whole gradient
    if partial:
        summed_over.append(mesh.tensor)
    if tied and mesh.ends.size > 1:
        summed_over.append(mesh.ends)
    whole_shape = cut.global_shape if cut else tuple(tensor.shape)
    return Shard(name, tensor, whole_shape, tuple(offset), owner, tuple(summed_over))
