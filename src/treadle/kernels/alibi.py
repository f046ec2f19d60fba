"""ALiBi (Press et al., 2022) as eight more channels of the queries and keys, so that any kernel computes it."""

import torch
from torch import Tensor

BASE = 256  # bf16 holds the integers up to this exactly, so two digits hold any position up to 65,536


def with_alibi(query: Tensor, key: Tensor, positions: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Widen queries and keys, [1, heads, tokens, size], so that their scaled product gains ALiBi's bias:

        bias = slope of the head * (the key's position - the query's position)

    To stay exact in 16 bits, a position is split into two digits, and a slope into its rounding and the remainder.
    """
    _, heads, tokens, _ = query.shape
    slopes = _slopes(heads, query.device) / scale
    rounded = slopes.to(query.dtype).float()
    remainder = slopes - rounded
    factors = torch.stack([BASE * rounded, rounded, BASE * remainder, remainder], -1)
    factors = factors.to(query.dtype)[None, :, None].expand(-1, -1, tokens, -1)
    digits = torch.stack([positions // BASE, positions % BASE] * 2, -1)
    digits = digits.to(query.dtype).expand(1, heads, -1, -1)
    return torch.cat([query, factors, -digits], -1), torch.cat([key, digits, factors], -1)


def _slopes(heads: int, device: torch.device) -> Tensor:
    """Return 2^(-8i/n) for i = 1..n, with n the largest power of two in `heads`. Other heads lie in between."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, heads + 1, device=device)
    return torch.exp2(-8 / power * torch.where(steps <= power, steps, steps - power - 0.5))
