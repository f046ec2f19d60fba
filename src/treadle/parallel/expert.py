"""Expert parallelism: each rank keeps some experts, and tokens travel to theirs and back.

Tensor-parallel ranks split the experts further. They hold the same tokens, so each serves the picks of its own block
of experts, and their results add up.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.models.moe import experts_of
from treadle.models.stock import Model, wrap_forward
from treadle.parallel.collectives import exchange, fan_in, fan_out
from treadle.parallel.mesh import Axis
from treadle.parallel.shard import Cut, cut


def split_experts(model: Model, expert: Axis, tensor: Axis) -> dict[str, Cut]:
    cuts = {}
    parts = expert.size * tensor.size
    for path, stack in experts_of(model).items():
        for name, _ in list(stack.named_parameters(recurse=False)):
            cuts[f"{path}.{name}"] = cut(stack, name, 0, tensor.index * expert.size + expert.index, parts)
        stack.num_experts //= parts
        wrap_forward(stack, functools.partial(_dispatch, expert, tensor, stack.num_experts))
    return cuts


def _dispatch(
    expert: Axis, tensor: Axis, held: int, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    hidden, picked, weights = *args, *kwargs.values()  # [tokens, width], [tokens, picks], [tokens, picks]
    hidden = fan_out(hidden, tensor)
    weights = fan_out(weights, tensor)
    block = expert.size * held
    counts = torch.bincount(picked.flatten(), minlength=tensor.size * block).view(tensor.size, block)
    arriving = exchange(counts[tensor.index], expert)  # [sender x my expert]
    before = int(counts[: tensor.index].sum())
    sent = counts[tensor.index].view(-1, held).sum(1).tolist()
    received = arriving.view(-1, held).sum(1).tolist()
    order = picked.flatten().argsort(stable=True)[before : before + sum(sent)]
    tokens = order // picked.shape[1]

    rows = exchange(hidden.index_select(0, tokens), expert, sent, received)
    ids = torch.arange(held, device=rows.device).repeat(expert.size).repeat_interleave(arriving, output_size=len(rows))
    # One more row, dropped again, keeps a rank that got no tokens in the graph: it must join the backward exchanges.
    results = forward(F.pad(rows, (0, 0, 0, 1)), F.pad(ids, (0, 1))[:, None], rows.new_ones(len(rows) + 1, 1))[:-1]
    results = exchange(results, expert, received, sent) * weights.flatten().index_select(0, order)[:, None].float()
    return fan_in(results.new_zeros(hidden.shape).index_add_(0, tokens, results).to(hidden.dtype), tensor)
