"""From logits to tokens. Each row has its own random generator, so its neighbours in the batch do not matter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from treadle.sampling.sampler import SamplingParams

MIN_TEMPERATURE = 1e-30  # a lower one would overflow the logits

Tokens = Sequence[int] | NDArray[np.int64]


class History(NamedTuple):
    """A row's tokens so far, which the penalties read."""

    prompt: Tokens  # in any order, and each at least once
    completion: Sequence[int]


def draw(
    logits: Tensor,
    params: SamplingParams,
    rngs: Sequence[np.random.Generator],
    histories: Sequence[History] = (),
) -> tuple[Tensor, Tensor]:
    """Return each row's token, and its log-probability before any filter."""
    logits = logits.float()
    log_probs = log_probabilities(logits, params)
    logits = _penalised(logits, params, histories)
    if not params.temperature:
        tokens = _argmax(logits)
    elif params.filters:
        tokens = _categorical(_filtered(logits, params), rngs)
    else:
        tokens = _categorical(log_probs.exp(), rngs)
    return tokens, log_probs.gather(1, tokens[:, None]).squeeze(1)


def log_probabilities(logits: Tensor, params: SamplingParams) -> Tensor:
    """Return the log-probabilities that a completion records: after the temperature, and before any filter."""
    return _tempered(logits.float(), params.temperature).log_softmax(-1)


def likeliest(log_probs: Tensor, counts: Sequence[int]) -> list[dict[int, float]]:
    """Return as many of each row's likeliest tokens as its count, likeliest first, with their log-probabilities."""
    top = log_probs.topk(min(max(counts), log_probs.shape[1]))
    rows = zip(top.indices.tolist(), top.values.tolist(), counts, strict=True)
    return [dict(zip(tokens[:count], values[:count], strict=True)) for tokens, values, count in rows]


def candidates(
    logits: Tensor, params: SamplingParams, rng: np.random.Generator, mask: int
) -> tuple[list[int], list[float]]:
    """Return a token for each open place of a diffusion block, and its probability after the filters.

    The `mask` token is never drawn, and there are no penalties.
    """
    logits = logits.float().index_fill(1, torch.tensor([mask], device=logits.device), -torch.inf)
    if params.temperature:
        probs = _filtered(logits, params)
        tokens = _categorical(probs, [rng] * len(logits))
    else:
        probs = logits.softmax(-1)
        tokens = _argmax(logits)
    confidences = probs.gather(1, tokens[:, None]).squeeze(1) / probs.sum(-1)
    return tokens.tolist(), confidences.tolist()


def _argmax(rows: Tensor) -> Tensor:
    """Return the index of each row's first maximum. On a CPU, NumPy's vector code is several times as fast."""
    return torch.from_numpy(rows.numpy(force=True).argmax(-1)) if rows.is_cpu else rows.argmax(-1)


def _descending(rows: Tensor) -> Tensor:
    """Sort each row's values. On a CPU torch's sort would take longer than the model, as it orders indices too."""
    return (
        torch.from_numpy(np.sort(rows.numpy(force=True))).flip(-1) if rows.is_cpu else rows.sort(descending=True).values
    )


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    if temperature in (0, 1):
        return logits
    return logits / max(temperature, MIN_TEMPERATURE)


def _penalised(logits: Tensor, params: SamplingParams, histories: Sequence[History]) -> Tensor:
    """Apply the bias and the penalties. The repetition penalty counts the prompt, and OpenAI's two do not."""
    if params.logit_bias:
        tokens, biases = zip(*params.logit_bias, strict=True)
        bias = logits.new_zeros(logits.shape[1])
        bias[list(tokens)] = logits.new_tensor(biases)
        logits = logits + bias
    if (penalty := params.repetition_penalty) != 1:
        seen = _counts([np.concatenate(history) for history in histories], logits) > 0
        logits = logits.where(~seen, torch.where(logits > 0, logits / penalty, logits * penalty))
    if params.presence_penalty or params.frequency_penalty:
        counts = _counts([history.completion for history in histories], logits)
        logits = logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    return logits


def _counts(rows: Sequence[Tokens], logits: Tensor) -> Tensor:
    """Return how often each row has each token, in the shape of the logits."""
    vocabulary = logits.shape[1]
    places = np.concatenate([np.asarray(tokens, np.int64) + row * vocabulary for row, tokens in enumerate(rows)])
    indices = torch.from_numpy(places).to(logits.device)
    return logits.new_zeros(logits.numel()).index_add_(0, indices, logits.new_ones(len(indices))).view_as(logits)


def _filtered(logits: Tensor, params: SamplingParams) -> Tensor:
    """Return unnormalised probabilities after the temperature, top-k, top-p and min-p, in transformers' order."""
    probs = _tempered(logits, params.temperature).softmax(-1)
    if 0 < params.top_k < probs.shape[1]:
        probs = probs.where(probs >= probs.topk(params.top_k).values[:, -1:], 0)
    if params.top_p < 1:
        ranked = _descending(probs)
        totals = ranked.cumsum(-1)
        last = (totals < params.top_p * totals[:, -1:]).sum(-1, keepdim=True)
        probs = probs.where(probs >= ranked.gather(1, last), 0)
    if params.min_p:
        probs = probs.where(probs >= params.min_p * probs.amax(-1, keepdim=True), 0)
    return probs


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
