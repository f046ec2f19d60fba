"""Variable-length flash attention: torch's own, and versions 2, 3 and 4 of the flash-attention package.

Keys and values are laid along the layout's paths. Each kernel aligns a segment's last query with its last key.
"""

import functools
import importlib
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from treadle.kernels.keep import keep
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.slots import PLATFORMS


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, scale: float, window: int | None
) -> Tensor:
    """Run torch's `varlen_attn`, which is FlashAttention 2."""
    options: dict[str, Any] = {"scale": scale, "window_size": _window_size(layout, window)}
    if _has_gqa_switch(varlen.varlen_attn):  # torch 2.11 passes grouped heads to the kernel without being asked
        options["enable_gqa"] = True
    sizes = layout.bounds, layout.key_bounds, max(layout.lengths), max(layout.key_lengths)
    result = keep(varlen.varlen_attn, query, key, value, *sizes, **options)
    assert isinstance(result, Tensor)
    return result


def _window_size(layout: AttentionLayout, window: int | None) -> tuple[int, int]:
    """Return how many keys a query attends to on its left and on its right, with -1 for all."""
    if not window:
        return -1, 0 if layout.causal else -1
    return window - 1, 0 if layout.causal else max(layout.lengths)


@functools.cache
def _has_gqa_switch(varlen_attn: Any) -> bool:
    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def package_attention(
    backend: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: AttentionLayout,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Run the flash-attention package, in the version that `backend` names.

    torch can route `varlen_attn` to versions 3 and 4 as well, but only for the whole process, and without soft caps.
    """
    options: dict[str, Any] = {}
    if window:  # the versions spell "no window" differently, so that is left to their defaults
        options["window_size"] = _window_size(layout, window)
    if sinks is not None:
        options["learnable_sink"] = sinks.to(query.dtype)
    result = keep(
        importlib.import_module(PLATFORMS[backend].module).flash_attn_varlen_func,
        query,
        key,
        value,
        cu_seqlens_q=layout.bounds,  # by name, since version 4 has another argument before them
        cu_seqlens_k=layout.key_bounds,
        max_seqlen_q=max(layout.lengths),
        max_seqlen_k=max(layout.key_lengths),
        softmax_scale=scale,
        causal=layout.causal,
        softcap=cap or 0.0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        **options,
    )
    return result[0] if isinstance(result, tuple) else result  # version 4 and early builds of 3 add the logsumexp
