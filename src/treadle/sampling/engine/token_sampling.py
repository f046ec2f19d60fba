"""From logits to tokens. Each row has its own random stream, so its neighbours in the batch do not matter."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.recipe.sections.rl import SamplingSettings


def draw(
    logits: Tensor,
    settings: SamplingSettings,
    streams: Sequence[np.random.Generator],
    seen: Sequence[Sequence[int]] = (),
) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-probability before any filter. Temperature 0 takes the likeliest.

    Only a penalty reads `seen`, the tokens so far.
    """
    logits = logits.float()
    log_probs = (logits if settings.temperature in (0, 1) else logits / settings.temperature).log_softmax(-1)
    if settings.temperature:
        tokens = _race(_filtered(logits, settings, seen) if settings.filters else log_probs.exp(), streams)
    else:
        tokens = logits.argmax(-1)
    return tokens, log_probs.gather(1, tokens[:, None]).squeeze(1)


def candidates(
    logits: Tensor, settings: SamplingSettings, stream: np.random.Generator, never: int
) -> tuple[list[int], list[float]]:
    """For diffusion: each row's token, and its probability in the distribution that it was drawn from."""
    logits = logits.float().index_fill(1, torch.tensor([never], device=logits.device), -torch.inf)
    shares = _filtered(logits, settings, [[]] * len(logits)) if settings.temperature else logits.softmax(-1)
    tokens = _race(shares, [stream] * len(logits)) if settings.temperature else logits.argmax(-1)
    return tokens.tolist(), (shares.gather(1, tokens[:, None]).squeeze(1) / shares.sum(-1)).tolist()


def _filtered(logits: Tensor, settings: SamplingSettings, seen: Sequence[Sequence[int]]) -> Tensor:
    """Probabilities, up to a factor. The order is transformers'."""
    if (penalty := settings.repetition_penalty) != 1:
        logits = logits.clone()
        for row, tokens in zip(logits, seen, strict=True):
            row[tokens] = torch.where(row[tokens] > 0, row[tokens] / penalty, row[tokens] * penalty)
    shares = (logits / settings.temperature).softmax(-1)
    if 0 < settings.top_k < shares.shape[1]:
        shares = shares.where(shares >= shares.topk(settings.top_k).values[:, -1:], 0)
    if settings.top_p < 1:
        ranked = shares.sort(descending=True).values
        totals = ranked.cumsum(-1)
        last = (totals < settings.top_p * totals[:, -1:]).sum(-1, keepdim=True)
        shares = shares.where(shares >= ranked.gather(1, last), 0)
    return shares.where(shares >= settings.min_p * shares.amax(-1, keepdim=True), 0)


def _race(shares: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """The largest `share / Exp(1)` is an exact draw. Unlike a cumulative sum's, rounding hardly ever changes it.

    It is held twice, among blocks of tokens and then inside the winner, which takes few random numbers.
    """
    rows = len(shares)
    size = math.isqrt(shares.shape[1] - 1) + 1
    noise = np.stack([stream.standard_exponential((2, size), np.float32) for stream in streams])
    clocks = torch.from_numpy(noise).to(shares.device).clamp(min=1e-30)
    blocks = F.pad(shares, (0, size * size - shares.shape[1])).view(rows, size, size)
    block = (blocks.sum(-1) / clocks[:, 0]).argmax(-1)
    return block * size + (blocks[torch.arange(rows), block] / clocks[:, 1]).argmax(-1)
