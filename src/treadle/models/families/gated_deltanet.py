"""Gated DeltaNet in a pack. Its state and its short convolution would run on from one sample into the next.

The projections go token by token, so they take the pack whole. What lies between them gets each path as a row of a
batch. It is the stock forward pass, on a copy of the module whose projections are already done.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from treadle.kernels.layout import AttentionLayout
from treadle.models.patching import shallow_copy

PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
SIZES = ("num_k_heads", "num_v_heads", "key_dim", "value_dim")  # the attributes that follow the number of heads
CHUNK = 64  # the stock code pads each row to a multiple of this


@dataclass(frozen=True)
class Heads:
    """This rank's heads under sequence parallelism, and the all-to-alls of [tokens, heads, size] to them and back."""

    index: int = 0
    ranks: int = 1
    gather: Callable[[Tensor], Tensor] = lambda x: x
    scatter: Callable[[Tensor], Tensor] = lambda x: x


def recurrent_of(model: nn.Module) -> list[Any]:
    """Return the model's Gated DeltaNet modules."""
    return [module for module in model.modules() if all(hasattr(module, name) for name in (*PROJECTIONS, "A_log"))]


def run_packed(module: Any, hidden: Tensor, layout: AttentionLayout) -> Tensor:
    """Run a Gated DeltaNet module on a pack, so that each path starts from an empty state."""
    heads = getattr(module, "treadle_heads", Heads())
    qkv, *gates = (getattr(module, name)(hidden)[0] for name in PROJECTIONS)
    parts = [part.unflatten(1, (module.num_k_heads, -1)) for part in (*qkv.split(_qkv_widths(module), 1), *gates)]
    part_sizes = [part.shape[2] for part in parts]
    joined = layout.along_paths(heads.gather(torch.cat(parts, 2)))
    core = _with_own_heads(module, heads, joined.dtype)

    paths = joined.split(list(layout.key_lengths))
    buckets = defaultdict(list)  # paths of like length are batched, which bounds the padding
    for index, path in enumerate(paths):
        buckets[((len(path) - 1) // CHUNK).bit_length()].append(index)
    outputs: dict[int, Tensor] = {}
    for indices in buckets.values():
        batch = pad_sequence([paths[index] for index in indices], batch_first=True)  # no token sees the padding
        outputs |= dict(zip(indices, _run_projected(core, batch.split(part_sizes, 3)).unbind(), strict=True))

    # A segment's own tokens are the last of its path.
    ends = enumerate(zip(layout.key_lengths, layout.lengths, strict=True))
    output = torch.cat([outputs[index][end - length : end] for index, (end, length) in ends])
    return module.out_proj(heads.scatter(output.unflatten(1, (core.num_k_heads, -1))).flatten(1)[None])


def _qkv_widths(module: Any) -> list[int]:
    return [module.key_dim, module.key_dim, module.value_dim]


def _with_own_heads(module: Any, heads: Heads, dtype: torch.dtype) -> Any:
    """Return a copy of the module that has only this rank's heads."""

    def own(weight: Tensor) -> Tensor:
        return weight.chunk(heads.ranks)[heads.index]

    sizes = {name: getattr(module, name) // heads.ranks for name in SIZES}
    filters = torch.cat([own(part) for part in module.conv1d.weight.split(_qkv_widths(module))]).to(dtype)
    convolution = shallow_copy(module.conv1d, weight=filters, groups=len(filters))
    return shallow_copy(module, **sizes, conv1d=convolution, A_log=own(module.A_log), dt_bias=own(module.dt_bias))


def _run_projected(module: Any, parts: Sequence[Tensor]) -> Tensor:
    """Run the stock forward pass between the projections. `parts` are their outputs, [batch, tokens, heads, size]."""
    query, key, value, *gates = (part.flatten(2) for part in parts)
    outputs = zip(PROJECTIONS, (torch.cat([query, key, value], 2), *gates), strict=True)
    projections = {name: lambda _, output=output: output for name, output in outputs}
    with torch.autocast(query.device.type, enabled=False):  # it would round the state, which is meant to be fp32
        return shallow_copy(module, **projections, out_proj=lambda x: x).forward(query)
