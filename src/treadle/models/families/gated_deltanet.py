"""Gated DeltaNet in a pack. Its state and its short convolution would run on from one sample into the next.

The projections go token by token, so they take the pack whole. What lies between them gets each path as a row of a
batch. It is the stock forward pass, on a twin whose projections are already done.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from treadle.kernels.layout import AttentionLayout
from treadle.models.stock import twin

PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
CHUNK = 64  # the stock code pads each row to a multiple of this


@dataclass(frozen=True)
class Heads:
    """This rank's share of the heads, and how [tokens, heads, size] is traded for it and back."""

    index: int = 0
    ranks: int = 1
    gather: Callable[[Tensor], Tensor] = lambda x: x
    scatter: Callable[[Tensor], Tensor] = lambda x: x


def recurrent_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if all(hasattr(module, name) for name in (*PROJECTIONS, "A_log"))]


def run_apart(module: Any, hidden: Tensor, layout: AttentionLayout) -> Tensor:
    heads = getattr(module, "treadle_heads", Heads())
    widths = [module.key_dim, module.key_dim, module.value_dim]
    mixed, *gates = (getattr(module, name)(hidden)[0] for name in PROJECTIONS)
    parts = [part.unflatten(1, (module.num_k_heads, -1)) for part in (*mixed.split(widths, 1), *gates)]
    joined = layout.along_paths(heads.gather(torch.cat(parts, 2)))

    def mine(weight: Tensor) -> Tensor:
        return weight.chunk(heads.ranks)[heads.index]

    share = {
        name: getattr(module, name) // heads.ranks for name in ("num_k_heads", "num_v_heads", "key_dim", "value_dim")
    }
    filters = torch.cat(list(map(mine, module.conv1d.weight.split(widths)))).to(joined.dtype)
    convolution = twin(module.conv1d, weight=filters, groups=len(filters))
    core = twin(module, **share, conv1d=convolution, A_log=mine(module.A_log), dt_bias=mine(module.dt_bias))
    paths = joined.split(list(layout.key_lengths))
    alike = defaultdict(list)
    results = dict[int, Tensor]()
    for index, path in enumerate(paths):
        alike[((len(path) - 1) // CHUNK).bit_length()].append(index)
    for indices in alike.values():  # padding comes last, where nothing sees it
        batch = pad_sequence([paths[index] for index in indices], batch_first=True)
        query, key, value, *rest = (part.flatten(2) for part in batch.split([part.shape[2] for part in parts], 3))
        done = zip(PROJECTIONS, (torch.cat([query, key, value], 2), *rest), strict=True)
        projected = twin(core, **{name: lambda _, y=y: y for name, y in done}, out_proj=lambda x: x)
        with torch.autocast(hidden.device.type, enabled=False):  # it would round the state, which is meant to be fp32
            results |= dict(zip(indices, projected.forward(query).unbind(), strict=True))
    ends = enumerate(zip(layout.key_lengths, layout.lengths, strict=True))
    result = torch.cat([results[index][end - length : end] for index, (end, length) in ends])
    return module.out_proj(heads.scatter(result.unflatten(1, (core.num_k_heads, -1))).flatten(1)[None])
