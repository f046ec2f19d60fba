"""The max_logits slot: each head's largest attention logit, which QK-clip needs.

    max of scale * (q . k), over the pairs of a query q and a key k that attention allows

The result is [heads], in fp32, before any soft cap and without padding. Fused attention kernels do not return their
logits, so they are computed again here.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.kernels import triton
from treadle.kernels.attention import AttentionRule, repeat_kv
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import choose

MaxLogits = Callable[[Tensor, Tensor, AttentionLayout, AttentionRule], Tensor]

CHUNK_LOGITS = 2**24  # the most logits that the reference holds at once


def reference(query: Tensor, key: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    """Compute the maxima in plain torch, a chunk of queries at a time."""
    layout = layout.for_layer(rule.chunk, rule.two_way)
    heads = query.shape[1]
    maxima = query.new_full((heads,), -torch.inf, dtype=torch.float32)
    queries = query.transpose(0, 1).float().split(layout.lengths, 1)
    keys = repeat_kv(layout.along_paths(key), heads).transpose(0, 1).float().split(layout.key_lengths, 1)
    aheads = [None] * len(queries) if layout.ahead is None else layout.ahead[:, None].split(layout.lengths)
    most_ahead = max(map(len, layout.two_way), default=0)
    for q, k, ahead in zip(queries[: len(queries) - layout.padded], keys, aheads, strict=False):
        length = k.shape[1]
        prefix = k.shape[1] - q.shape[1]  # the keys that belong to the segment's ancestors
        window = rule.window or length
        positions = torch.arange(length, device=q.device)
        step = max(1, CHUNK_LOGITS // (heads * length))
        for start in range(prefix, length, step):
            columns = slice(max(0, start + 1 - window), start + step + most_ahead)
            distance = positions[start : start + step, None] - positions[columns]
            logits = q[:, start - prefix :][:, :step] @ k[:, columns].mT
            least = 0 if ahead is None else -ahead[start - prefix :][:step]
            logits.masked_fill_((distance < least) | (distance >= window), -torch.inf)
            maxima = torch.maximum(maxima, logits.amax((1, 2)))
    return maxima * rule.scale


def with_triton(query: Tensor, key: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    from treadle.kernels.triton.max_logits import max_logits

    return max_logits(query, key, layout.for_layer(rule.chunk, rule.two_way), rule)


BACKENDS: dict[str, MaxLogits] = {"triton": with_triton, "reference": reference}


def self_test(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Compare the Triton kernel with the reference."""
    layout = AttentionLayout.of((149, 1, 118), (None, 0, 0)).to(device)
    rule = AttentionRule(0.3)
    backend = functools.partial(with_triton, layout=layout, rule=rule)
    expected = functools.partial(reference, layout=layout, rule=rule)
    return disagreement(backend, expected, [(268, 4, head_size), (268, 2, head_size)], device, dtype, backward=False)


def choose_backend(wanted: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """Return the name of the back end to use. `wanted` is a name or `auto`."""
    too_wide = "it needs a head size of up to 256" if head_size > 256 else None
    test = functools.partial(self_test, device, dtype, head_size)
    reason = triton.unsupported_reason(device, dtype) or too_wide or test
    return choose("max_logits", wanted, {"triton": reason, "reference": None})
