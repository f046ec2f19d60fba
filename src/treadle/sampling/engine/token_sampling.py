"""From logits to tokens. Each row has its own random generator, so its neighbours in the batch do not matter."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.sampling.sampler import SamplingParams


def draw(
    logits: Tensor,
    params: SamplingParams,
    rngs: Sequence[np.random.Generator],
    seen: Sequence[Sequence[int]] = (),
) -> tuple[Tensor, Tensor]:
    """Return each row's token, and its log-probability before any filter.

    `seen` has each row's tokens so far. Only the repetition penalty reads it.
    """
    logits = logits.float()
    tempered = logits if params.temperature in (0, 1) else logits / params.temperature
    log_probs = tempered.log_softmax(-1)
    if params.repetition_penalty != 1:
        logits = _penalised(logits, params.repetition_penalty, seen)
    if not params.temperature:
        tokens = logits.argmax(-1)
    elif params.filters:
        tokens = _categorical(_filtered(logits, params), rngs)
    else:
        tokens = _categorical(log_probs.exp(), rngs)
    return tokens, log_probs.gather(1, tokens[:, None]).squeeze(1)


def candidates(
    logits: Tensor, params: SamplingParams, rng: np.random.Generator, mask: int
) -> tuple[list[int], list[float]]:
    """Return a token for each open place of a diffusion block, and its probability after the filters.

    The `mask` token is never drawn, and there is no repetition penalty.
    """
    logits = logits.float().index_fill(1, torch.tensor([mask], device=logits.device), -torch.inf)
    if params.temperature:
        probs = _filtered(logits, params)
        tokens = _categorical(probs, [rng] * len(logits))
    else:
        probs = logits.softmax(-1)
        tokens = logits.argmax(-1)
    confidences = probs.gather(1, tokens[:, None]).squeeze(1) / probs.sum(-1)
    return tokens.tolist(), confidences.tolist()


def _penalised(logits: Tensor, penalty: float, seen: Sequence[Sequence[int]]) -> Tensor:
    logits = logits.clone()
    for row, tokens in zip(logits, seen, strict=True):
        row[tokens] = torch.where(row[tokens] > 0, row[tokens] / penalty, row[tokens] * penalty)
    return logits


def _filtered(logits: Tensor, params: SamplingParams) -> Tensor:
    """Return unnormalised probabilities after the temperature, top-k, top-p and min-p, in transformers' order."""
    probs = (logits / params.temperature).softmax(-1)
    if 0 < params.top_k < probs.shape[1]:
        probs = probs.where(probs >= probs.topk(params.top_k).values[:, -1:], 0)
    if params.top_p < 1:
        ranked = probs.sort(descending=True).values
        totals = ranked.cumsum(-1)
        last = (totals < params.top_p * totals[:, -1:]).sum(-1, keepdim=True)
        probs = probs.where(probs >= ranked.gather(1, last), 0)
    return probs.where(probs >= params.min_p * probs.amax(-1, keepdim=True), 0)


def _categorical(probs: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    """Draw one token for each row of unnormalised probabilities, by the exponential form of the Gumbel-max trick.

        token = argmax_i p_i / e_i

    p_i is token i's probability and each e_i is drawn from Exp(1). Rounding hardly ever changes this result, as it
    would with a cumulative sum. It picks a block of tokens and then a token inside it, which needs few random numbers.
    """
    rows, vocabulary = probs.shape
    size = math.isqrt(vocabulary - 1) + 1
    draws = np.stack([rng.standard_exponential((2, size), np.float32) for rng in rngs])
    noise = torch.from_numpy(draws).to(probs.device).clamp(min=1e-30)
    blocks = F.pad(probs, (0, size * size - vocabulary)).view(rows, size, size)
    block = (blocks.sum(-1) / noise[:, 0]).argmax(-1)
    offset = (blocks[torch.arange(rows), block] / noise[:, 1]).argmax(-1)
    return block * size + offset
