"""Each head's largest attention logit in Triton: flash attention's first matmul, and a running maximum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.attention import AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.spans import spans

QUERIES = 128
KEYS = 64


@triton.jit
def kernel(
    query: tl.tensor,
    key: tl.tensor,
    ranges: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    heads: tl.int64,
    key_heads: tl.int64,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Compute the largest logit of one head over one tile of queries."""
    tile = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    rows = tile * QUERIES + tl.arange(0, QUERIES)
    dims = tl.arange(0, PADDED)
    # The range of keys that each query attends to.
    first = tl.load(ranges + 2 * rows, mask=rows < tokens, other=2**31 - 1)
    last = tl.load(ranges + 2 * rows + 1, mask=rows < tokens, other=-1)
    offsets = (rows[:, None] * heads + head) * SIZE + dims[None, :]
    q = tl.load(query + offsets, mask=(rows[:, None] < tokens) & (dims[None, :] < SIZE), other=0.0)
    maxima = tl.full((QUERIES,), float("-inf"), tl.float32)
    end = tl.max(last) + 1
    for start in range(tl.min(first), end, KEYS):
        columns = start + tl.arange(0, KEYS)
        keys = key + (columns[None, :].to(tl.int64) * key_heads + head // (heads // key_heads)) * SIZE + dims[:, None]
        k = tl.load(keys, mask=(columns[None, :] < end) & (dims[:, None] < SIZE), other=0.0)
        allowed = (first[:, None] <= columns[None, :]) & (columns[None, :] <= last[:, None])
        maxima = tl.maximum(maxima, tl.max(tl.where(allowed, tl.dot(q, k), float("-inf")), 1))
    tl.store(out + tile * heads + head, tl.max(maxima))


def max_logits(query: Tensor, key: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
    """Return each head's largest scaled logit, [heads]."""
    tokens = sum(layout.lengths[: len(layout.lengths) - layout.padded])
    _, heads, size = query.shape
    if not tokens:
        return query.new_full((heads,), -torch.inf, dtype=torch.float32)
    out = query.new_empty(triton.cdiv(tokens, QUERIES), heads, dtype=torch.float32)
    sizes = tokens, heads, key.shape[1], size, max(16, triton.next_power_of_2(size))
    tensors = query.contiguous(), layout.along_paths(key).contiguous(), torch.stack(spans(layout, rule.window), 1)
    with torch.cuda.device_of(query):
        kernel[tuple(out.shape)](*tensors, out, *sizes, QUERIES, KEYS, num_stages=2)
    return out.amax(0) * rule.scale
