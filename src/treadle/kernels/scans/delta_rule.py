"""The gated delta rule, in plain PyTorch. For each head, with a state S of [key size, value size]:

    S <- exp(g) S;  S <- S + beta k (v - S^T k)^T;  output = S^T q / sqrt(key size)

Queries and keys are scaled to unit length first. In Gated DeltaNet (Yang et al. 2024) g is one number for each head,
and in Kimi's delta attention one for each row of S. Within a chunk, the corrected values solve a triangular system.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.chunks import Chunks, decay, pairwise_decay


def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, layout: AttentionLayout) -> Tensor:
    """Run the gated delta rule. `g` is [tokens, heads, 1 or key size], and `beta` is [tokens, heads, 1]."""
    chunks = Chunks(layout)
    key_heads, key_size = key.shape[1:]
    dtype = value.dtype

    def by_head(tensor: Tensor) -> Tensor:
        """Return [chunks, key heads, value heads of each (or 1), tokens, size]."""
        return chunks.cut(tensor).transpose(1, 2).unflatten(1, (key_heads, -1)).contiguous()

    query = _unit(by_head(query)) * key_size**-0.5
    key = _unit(by_head(key))
    value = by_head(value)
    beta = by_head(beta)
    cumulative = by_head(g).cumsum(3)
    from_start = decay(cumulative)
    total = cumulative[..., -1:, :]

    scores, overlaps = _decayed_products(torch.stack([query, key]), key, cumulative)
    identity = torch.eye(chunks.size, device=key.device)
    inverse = torch.linalg.solve_triangular(overlaps * beta, identity, upper=False, unitriangular=True)
    correction = F.hardshrink(inverse, 1e-18) * beta.mT  # without denormal numbers, as in `decay`
    inputs = (
        query * from_start,
        key * decay(total - cumulative),
        correction @ value,
        correction @ (key * from_start),
        scores,
        decay(total).mT,
    )
    output = chunks.carry(_step, inputs, (*value.shape[1:3], key_size, value.shape[4]))
    return chunks.join(output.flatten(1, 2).transpose(1, 2)).to(dtype)


def _step(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, erased: Tensor, scores: Tensor, chunk_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the chunks' output and last states. `erased` maps a first state to what it takes from each value."""
    corrected = value - erased @ states
    output = query @ states + scores @ corrected
    return output, torch.addcmul(key.mT @ corrected, states, chunk_decay)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _decayed_products(rows: Tensor, key: Tensor, cumulative: Tensor) -> Tensor:
    """Return sum(rows[i] * key[j] * exp(cumulative[i] - cumulative[j])) for j <= i, and zero elsewhere: [..., i, j].

    With a decay for each channel, exp(-cumulative[j]) alone would overflow. So the triangle is built from blocks of
    doubling size. In each, the decay is split at a token between all its j and all its i, and neither part exceeds 1.
    """
    if cumulative.shape[-1] == 1:
        return (rows @ key.mT) * pairwise_decay(cumulative.squeeze(-1))
    key = key.expand_as(cumulative)
    triangles = (rows * key).sum(-1)[..., None, None]  # [..., blocks, size, size]
    while triangles.shape[-3] > 1:
        size = triangles.shape[-1]
        _, later_rows = _pairs(rows, size)
        earlier_keys, _ = _pairs(key, size)
        earlier, later = _pairs(cumulative, size)
        middle = earlier[..., -1:, :]
        across = (later_rows * decay(later - middle)) @ (earlier_keys * decay(middle - earlier)).mT
        upper, lower = triangles.unflatten(-3, (-1, 2)).unbind(-3)
        triangles = torch.cat([F.pad(upper, (0, size)), torch.cat([across, lower], -1)], -2)
    return triangles.squeeze(-3)


def _pairs(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """Cut [..., tokens, channels] into blocks of `size` tokens, and return the even ones and the odd ones."""
    return x.unflatten(-2, (-1, 2, size)).unbind(-3)
