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
    block = expert.size * local_experts  # the experts of one tensor-parallel rank
    counts = torch.bincount(top_k_index.flatten(), minlength=tensor.size * block).view(tensor.size, block)
    incoming_counts = all_to_all(counts[tensor.index], expert)  # [senders x local experts]
    offset = int(counts[: tensor.index].sum())
    sent = counts[tensor.index].view(-1, local_experts).sum(1).tolist()
    received = incoming_counts.view(-1, local_experts).sum(1).tolist()

    # Dispatch the tokens, sorted by expert.
    order = top_k_index.flatten().argsort(stable=True)[offset : offset + sum(sent)]
    tokens = order // top_k_index.shape[1]
    rows = all_to_all(hidden.index_select(0, tokens), expert, sent, received)
    expert_ids = (
        torch.arange(local_experts, device=rows.device)
        .repeat(expert.size)
        .repeat_interleave(incoming_counts, output_size=len(rows))
    )

    # One padding row keeps a rank that got no tokens in the autograd graph: it must join the backward all-to-alls.
    outputs = forward(F.pad(rows, (0, 0, 0, 1)), F.pad(expert_ids, (0, 1))[:, None], rows.new_ones(len(rows) + 1, 1))[
        :-1
    ]

    # Send the outputs back, and sum each token's by routing weight.
    outputs = all_to_all(outputs, expert, received, sent)
    outputs = outputs * top_k_weights.flatten().index_select(0, order)[:, None].float()
    combined = outputs.new_zeros(hidden.shape).index_add_(0, tokens, outputs).to(hidden.dtype)
    return all_reduce(combined, tensor)
