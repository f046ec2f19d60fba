"""Each head's largest `scale * q . k` over the pairs that attention allows, before any soft cap. [heads], in fp32.

Fused attention never shows its logits, so they are formed again. Padding is left out.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.kernels import triton
from treadle.kernels.attention import AttentionRule, repeated
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import choose

MaxLogits = Callable[[Tensor, Tensor, AttentionLayout, AttentionRule], Tensor]

LOGITS = 2**24  # the most that exist at once


def reference(query: Tensor, key: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    heads = query.shape[1]
    best = query.new_full((heads,), -torch.inf, dtype=torch.float32)
    queries = query.transpose(0, 1).float().split(layout.lengths, 1)
    keys = repeated(layout.along_paths(key), heads).transpose(0, 1).float().split(layout.key_lengths, 1)
    for q, k in zip(queries[: len(queries) - layout.padded], keys, strict=False):
        length = k.shape[1]
        above = k.shape[1] - q.shape[1]
        window = rule.window or length
        places = torch.arange(length, device=q.device)
        for start in range(above, length, step := max(1, LOGITS // (heads * length))):
            columns = slice(max(0, start + 1 - window), start + step)
            distance = places[start : start + step, None] - places[columns]
            logits = q[:, start - above :][:, :step] @ k[:, columns].mT
            best = torch.maximum(
                best, logits.masked_fill_((distance < 0) | (distance >= window), -torch.inf).amax((1, 2))
            )
    return best * rule.scale


def tiles(query: Tensor, key: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    from treadle.kernels.triton.max_logits import max_logits

    return max_logits(query, key, layout, rule)


ENTRIES: dict[str, MaxLogits] = {"triton": tiles, "reference": reference}


def trial(device: torch.device, dtype: torch.dtype, size: int) -> str | None:
    layout = AttentionLayout.of((149, 1, 118), (None, 0, 0)).to(device)
    entry, plain = (functools.partial(f, layout=layout, rule=AttentionRule(0.3)) for f in (tiles, reference))
    return disagreement(entry, plain, [(268, 4, size), (268, 2, size)], device, dtype, backward=False)


def pick(wanted: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    wide = "it needs a head size of up to 256" if head_size > 256 else None
    unsupported_reason = (
        triton.unsupported_reason(device, dtype) or wide or functools.partial(trial, device, dtype, head_size)
    )
    return choose("max_logits", wanted, {"triton": unsupported_reason, "reference": None})
