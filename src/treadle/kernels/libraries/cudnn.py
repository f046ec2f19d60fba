"""cuDNN's attention for a pack's long samples, and torch's flash attention for the rest of it.

cuDNN builds a kernel for each new shape. Its variable-length form counts a pack's tokens as part of the shape, so it
would build one for nearly every pack. Here each long sample is a call of its own, padded to one of a few lengths.
Attention is causal, so padding at the end needs no mask.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.keep import keep
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.libraries import flash

MIN_TOKENS = 3072  # in a shorter sample, the copies and the extra launches would cost about what cuDNN saves
LENGTHS_PER_DOUBLING = 8
TILE = 128
MAX_HEAD_SIZE = 128  # that cuDNN's backward pass takes on every card


def unsupported_reason(head_size: int) -> str | None:
    """Return why cuDNN cannot be used, on a card that it supports, or None if it can."""
    if torch.version.hip:
        return "it needs an NVIDIA GPU"
    if torch.are_deterministic_algorithms_enabled():
        return "its backward pass is not deterministic, which train.deterministic asks for"
    return f"it needs a head size of up to {MAX_HEAD_SIZE}" if head_size > MAX_HEAD_SIZE else None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: AttentionLayout,
    scale: float,
    window: int | None,
    min_tokens: int = MIN_TOKENS,
) -> Tensor:
    """Run attention, with keys and values that are laid along the layout's paths."""
    # torch gives cuDNN no sliding window, and aligns the first query with the first key, which is right only for roots.
    for_cudnn = [
        min_tokens <= queries == keys <= (window or keys)
        for queries, keys in zip(layout.lengths, layout.key_lengths, strict=True)
    ]
    if not layout.causal or not any(for_cudnn):
        return flash.torch_attention(query, key, value, layout, scale, window)
    if len(for_cudnn) == 1:
        return _one_sample(query, key, value, scale)

    runs = list(_runs(for_cudnn))
    queries = query.split([sum(layout.lengths[run]) for run in runs])
    keys, values = (tensor.split([sum(layout.key_lengths[run]) for run in runs]) for tensor in (key, value))
    results = []
    for run, q, k, v in zip(runs, queries, keys, values, strict=True):
        if for_cudnn[run.start]:
            results.append(_one_sample(q, k, v, scale))
        else:
            results.append(flash.torch_attention(q, k, v, _part_of(layout, run), scale, window))
    return torch.cat(results)


def padded_length(tokens: int) -> int:
    """Round a sample's length up to one for which a kernel is built."""
    step = max(TILE, 2 ** (tokens.bit_length() - 1) // LENGTHS_PER_DOUBLING)
    return tokens + -tokens % step


def _runs(for_cudnn: list[bool]) -> Iterator[slice]:
    """Yield the segments of each call: one that is for cuDNN, or all those between two such."""
    starts = [index for index, alone in enumerate(for_cudnn) if index == 0 or alone or for_cudnn[index - 1]]
    return itertools.starmap(slice, itertools.pairwise([*starts, len(for_cudnn)]))


def _part_of(layout: AttentionLayout, run: slice) -> AttentionLayout:
    """Return the layout of some consecutive segments, without a copy from the host."""
    edges = slice(run.start, run.stop + 1)
    return dataclasses.replace(
        layout,
        lengths=layout.lengths[run],
        bounds=layout.bounds[edges] - sum(layout.lengths[: run.start]),
        key_lengths=layout.key_lengths[run],
        key_bounds=layout.key_bounds[edges] - sum(layout.key_lengths[: run.start]),
        paths=None,
    )


def _one_sample(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    tokens = len(query)
    padding = padded_length(tokens) - tokens

    def as_batch(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x
        return padded.contiguous()[None].transpose(1, 2)  # strides are part of the shape

    # The operator is called directly, because `sdpa_kernel` would switch every thread of the process to cuDNN.
    outputs = keep(
        torch._scaled_dot_product_cudnn_attention,
        *map(as_batch, (query, key, value)),
        attn_bias=None,
        compute_log_sumexp=torch.is_grad_enabled(),
        is_causal=True,
        scale=scale,
    )
    result = outputs[0].transpose(1, 2).squeeze(0)
    if result.requires_grad:  # torch reuses a backward kernel without comparing the strides of the gradient
        result.register_hook(Tensor.contiguous)
    return result[:tokens] if padding else result
