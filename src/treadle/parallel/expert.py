"""Expert parallelism: each rank keeps some experts, and tokens go to their experts and back by all-to-all.

Tensor-parallel ranks split the experts further. They all hold the same tokens, so each computes the outputs of its own
block of experts, and the results are summed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.experts import TokenPermutation, known_group_sizes, sort_by_expert
from treadle.kernels.keep import keep
from treadle.models.moe import experts_of
from treadle.models.patching import wrap_forward
from treadle.models.stock import Model
from treadle.parallel.collectives import all_reduce, all_reduce_gradient, all_to_all
from treadle.parallel.mesh import Axis
from treadle.parallel.shard import Cut, cut


def split_experts(model: Model, expert: Axis, tensor: Axis) -> dict[str, Cut]:
    """Keep only this rank's experts in each MoE layer, and add the token dispatch. Return the cuts by weight name."""
    cuts = {}
    parts = expert.size * tensor.size
    for path, stack in experts_of(model).items():
        for name, _ in list(stack.named_parameters(recurse=False)):
            cuts[f"{path}.{name}"] = cut(stack, name, 0, tensor.index * expert.size + expert.index, parts)
        stack.num_experts //= parts
        wrap_forward(stack, functools.partial(_dispatch, expert, tensor, stack.num_experts))
    return cuts


def _dispatch(
    expert: Axis, tensor: Axis, local_experts: int, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Run an MoE layer's experts across ranks. `forward` runs this rank's `local_experts` experts."""
    hidden, top_k_index, top_k_weights = *args, *kwargs.values()  # [tokens, width], [tokens, k], [tokens, k]
    hidden = all_reduce_gradient(hidden, tensor)
    top_k_weights = all_reduce_gradient(top_k_weights, tensor)

    # Tell each rank how many rows it will get for each of its experts.
    order, groups = sort_by_expert(top_k_index, tensor.size * expert.size * local_experts)
    counts = groups.counts.view(tensor.size, expert.size, local_experts)
    incoming_counts = all_to_all(counts[tensor.index], expert)  # [senders, local experts]

    # The layer's one wait for the device: an all-to-all takes its sizes from the host.
    *outgoing, incoming = keep(torch.cat([counts, incoming_counts[None]]).tolist)
    sent_by_block = [[sum(to_rank) for to_rank in block] for block in outgoing]
    received = [sum(from_rank) for from_rank in incoming]
    rows_by_expert = [sum(from_ranks) for from_ranks in zip(*incoming, strict=True)]
    sent = sent_by_block[tensor.index]
    offset = sum(map(sum, sent_by_block[: tensor.index]))

    # Send the tokens to their experts, and the outputs back.
    permutation = TokenPermutation.of(order[offset : offset + sum(sent)], top_k_index)
    rows = all_to_all(permutation.dispatch(hidden), expert, sent, received)
    outputs = _run_local_experts(forward, rows, incoming_counts, rows_by_expert)
    outputs = all_to_all(outputs, expert, received, sent)
    return all_reduce(permutation.combine(outputs, top_k_weights).to(hidden.dtype), tensor)


def _run_local_experts(forward: Callable[..., Tensor], rows: Tensor, counts: Tensor, sizes: list[int]) -> Tensor:
    """Run each received row through its expert.

    `counts` is [senders, local experts], in the order of the rows. `sizes` is its sum over the senders, on the host.
    """
    if not len(rows):  # a padding row keeps this rank in the autograd graph: it must join the backward all-to-alls
        padding = F.pad(rows, (0, 0, 0, 1))
        with known_group_sizes([1, *sizes[1:]]):
            return forward(padding, rows.new_zeros(1, 1, dtype=torch.int64), rows.new_ones(1, 1))[:0]
    senders, local_experts = counts.shape
    expert_ids = torch.arange(local_experts, device=rows.device).repeat(senders)
    expert_ids = expert_ids.repeat_interleave(counts.flatten(), output_size=len(rows))
    with known_group_sizes(sizes):
        return forward(rows, expert_ids[:, None], rows.new_ones(len(rows), 1))
