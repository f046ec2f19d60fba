"""Each head's largest `scale * q . k` over the pairs that attention allows, before any soft cap. [heads], in fp32.

Fused attention never shows its logits, so they are formed again. Padding is left out.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from treadle.kernels import triton
from treadle.kernels.attention import Layout, Rule, repeated
from treadle.kernels.slots import choose

MaxLogits = Callable[[Tensor, Tensor, Layout, Rule], Tensor]

LOGITS = 2**24  # the most that exist at once


def reference(query: Tensor, key: Tensor, layout: Layout, rule: Rule) -> Tensor:
    heads, tokens = query.shape[1], sum(layout.samples)
    best = query.new_full((heads,), -torch.inf, dtype=torch.float32)
    queries, keys = (repeated(x[:tokens], heads).transpose(0, 1).float().split(layout.samples, 1) for x in (query, key))
    for q, k in zip(queries, keys, strict=True) if tokens else ():
        length = q.shape[1]
        window, places = rule.window or length, torch.arange(length, device=q.device)
        for start in range(0, length, step := max(1, LOGITS // (heads * length))):
            rows, columns = slice(start, start + step), slice(max(0, start + 1 - window), start + step)
            distance = places[rows, None] - places[columns]
            logits = (q[:, rows] @ k[:, columns].mT).masked_fill_((distance < 0) | (distance >= window), -torch.inf)
            best = torch.maximum(best, logits.amax((1, 2)))
    return best * rule.scale


def tiles(query: Tensor, key: Tensor, layout: Layout, rule: Rule) -> Tensor:
    from treadle.kernels.triton.max_logits import max_logits

    return max_logits(query, key, layout, rule)


ENTRIES: dict[str, MaxLogits] = {"triton": tiles, "reference": reference}


def pick(wanted: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    wide = "it needs a head size of up to 256" if head_size > 256 else None
    return choose("max_logits", wanted, {"triton": triton.obstacle(device, dtype) or wide, "reference": None})
