"""Each head's largest attention logit: the first product of flash attention, and a running maximum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.attention import Layout, Rule

QUERIES, KEYS = 128, 64


@triton.jit
def kernel(
    query: tl.tensor,
    key: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    tokens: int,
    heads: int,
    key_heads: int,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    rows, dims = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, PADDED)
    first = tl.load(firsts + rows, mask=rows < tokens, other=tokens)  # the first key that each query sees
    places = (rows[:, None].to(tl.int64) * heads + head) * SIZE + dims[None, :]
    q = tl.load(query + places, mask=(rows[:, None] < tokens) & (dims[None, :] < SIZE), other=0.0)
    best, end = tl.full((QUERIES,), float("-inf"), tl.float32), tl.minimum(tokens, (tile + 1) * QUERIES)
    for start in range(tl.min(first), end, KEYS):
        columns = start + tl.arange(0, KEYS)
        keys = key + (columns[None, :].to(tl.int64) * key_heads + head // (heads // key_heads)) * SIZE + dims[:, None]
        k = tl.load(keys, mask=(columns[None, :] < end) & (dims[:, None] < SIZE), other=0.0)
        seen = (first[:, None] <= columns[None, :]) & (columns[None, :] <= rows[:, None]) & (rows[:, None] < tokens)
        best = tl.maximum(best, tl.max(tl.where(seen, tl.dot(q, k), float("-inf")), 1))
    tl.store(out + tile * heads + head, tl.max(best))


def max_logits(query: Tensor, key: Tensor, layout: Layout, rule: Rule) -> Tensor:
    tokens, (_, heads, size) = sum(layout.samples), query.shape
    if not tokens:
        return query.new_full((heads,), -torch.inf, dtype=torch.float32)
    places = torch.arange(tokens, dtype=torch.int32, device=query.device)
    firsts = layout.bounds[torch.searchsorted(layout.bounds, places, right=True) - 1]
    if rule.window:
        firsts = torch.maximum(firsts, places - (rule.window - 1))
    out = query.new_empty(triton.cdiv(tokens, QUERIES), heads, dtype=torch.float32)
    sizes = tokens, heads, key.shape[1], size, max(16, triton.next_power_of_2(size))
    with torch.cuda.device_of(query):
        kernel[tuple(out.shape)](query.contiguous(), key.contiguous(), firsts, out, *sizes, QUERIES, KEYS, num_stages=2)
    return out.amax(0) * rule.scale
