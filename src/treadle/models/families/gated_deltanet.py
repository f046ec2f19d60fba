"""Gated DeltaNet in a pack. Its state and its short convolution would run on from one sample into the next.

The projections and the norm go token by token, so they take the pack whole. The convolution and the delta rule between
them follow the pack's forest. They are the functions that the stock model calls, which on a GPU are the kernels of
causal-conv1d and flash-linear-attention if those are installed. `probe` checks the result against the stock model.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.kernels.layout import AttentionLayout
from treadle.models.families.forest import convolve, scan

PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
CHUNK = 64  # the delta rule's kernels pad each row to a multiple of this

# Takes activations of [tokens, heads, size] and then weights of [heads, ...], and treats each head by itself.
HeadWise = Callable[[Sequence[Tensor]], Tensor]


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
    """Run a Gated DeltaNet module on a pack. A head here is a key head, with the value heads that share it."""
    heads = getattr(module, "treadle_heads", Heads())
    mix: HeadWise = functools.partial(_mix, module, layout)
    if in_groups := getattr(module, "treadle_in_groups", None):  # under `train.recompute: tiled`
        mix = functools.partial(in_groups, mix)

    projected = heads.gather(_project(module, hidden))
    filters = torch.cat(_by_head(module, module.conv1d.weight.squeeze(1).split(_qkv_widths(module)), 0), 1)
    weights = (filters, *_by_head(module, (module.A_log, module.dt_bias), 0))
    own_weights = [weight.chunk(heads.ranks)[heads.index] for weight in weights]
    gate = module.in_proj_z(hidden)
    with torch.autocast(hidden.device.type, enabled=False):  # it would round the state, which is meant to be fp32
        mixed = heads.scatter(mix([projected, *own_weights]))
        normed = module.norm(mixed.reshape(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
    return module.out_proj(normed.view(1, -1, module.value_dim))


def _qkv_widths(module: Any) -> list[int]:
    return [module.key_dim, module.key_dim, module.value_dim]


def _by_head(module: Any, tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
    return [tensor.unflatten(dim, (module.num_k_heads, -1)) for tensor in tensors]


def _project(module: Any, hidden: Tensor) -> Tensor:
    """Return [tokens, heads, size], with each head's query, key, values and gate inputs (b and a) side by side."""
    qkv = module.in_proj_qkv(hidden)[0].split(_qkv_widths(module), 1)
    return torch.cat(_by_head(module, (*qkv, module.in_proj_b(hidden)[0], module.in_proj_a(hidden)[0]), 1), 2)


def _mix(module: Any, layout: AttentionLayout, tensors: Sequence[Tensor]) -> Tensor:
    """Run the convolution and the delta rule on some heads, and return [tokens, heads, value heads of each x size].

        S <- exp(g) S;  S <- S + beta k (v - S^T k)^T;  output = S^T q

    With g and beta at zero, as they are in padding, the state S stays as it is.
    """
    projected, filters, a_log, dt_bias = tensors
    stock: Any = inspect.getmodule(type(module))
    heads, channels, kernel_size = filters.shape
    group = module.num_v_heads // module.num_k_heads
    qkv, b, a = projected.split([channels, group, group], 2)

    def convolution(row: Tensor) -> Tensor:
        weight = filters.flatten(0, 1).to(row.dtype)
        return stock.causal_conv1d_fn(row.T[None], weight, None, activation=module.activation)[0].T

    def delta_rule(rows: Sequence[Tensor], state: Tensor | None, keeps_state: bool) -> tuple[Tensor, Tensor | None]:
        query, key, value, g, beta = rows
        # Always the chunked form: flash-linear-attention's token-by-token kernel has no backward pass.
        return stock.torch_chunk_gated_delta_rule(
            query.repeat_interleave(group, 2),
            key.repeat_interleave(group, 2),
            value,
            g=g,
            beta=beta,
            initial_state=state,
            output_final_state=keeps_state,
            use_qk_l2norm_in_kernel=True,
        )

    qkv = convolve(convolution, qkv.flatten(1), layout, kernel_size - 1).unflatten(1, (heads, channels))
    query, key, value = qkv.split([module.head_k_dim, module.head_k_dim, group * module.head_v_dim], 2)
    value = value.reshape(len(value), heads * group, module.head_v_dim)
    g = -a_log.float().exp() * F.softplus(a.float() + dt_bias)
    output = scan(delta_rule, (query, key, value, g.flatten(1), b.sigmoid().flatten(1)), layout, CHUNK)
    return output.view(len(output), heads, -1)
