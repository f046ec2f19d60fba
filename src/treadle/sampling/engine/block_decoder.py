"""The block decoder: each block starts as masks, and is filled in by confidence over a few forward passes."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels import attention
from treadle.kernels.attention import AttentionRule
from treadle.kernels.layout import AttentionLayout
from treadle.models.attention import use_packed_attention
from treadle.models.network import logits_at
from treadle.models.stock import Model
from treadle.runtime.errors import InputError
from treadle.sampling.engine.decoder import inference, use_decoding_kernels
from treadle.sampling.engine.requests import PendingRequest, RequestQueue, check_request
from treadle.sampling.engine.token_sampling import candidates
from treadle.sampling.sampler import Completion, Request


@dataclass(frozen=True)
class BlockConfig:
    """How a block-diffusion model was trained."""

    mask: int
    size: int | None = 32  # None: the whole sequence is one block
    shift: bool = False  # a place's token is predicted from the place before it


class BlockSequence:
    """One completion in progress."""

    def __init__(self, pending: PendingRequest, index: int, config: BlockConfig) -> None:
        self.pending = pending
        self.index = index  # among the request's completions
        self.request = pending.request
        self.mask = config.mask
        self.rng = np.random.default_rng(self.request.seed + index)
        self.tokens = list(self.request.prompt)  # then the answer, up to the end of the current block
        self.prompt_length = len(self.tokens)
        self.block_size = config.size or self.prompt_length + self.request.max_tokens
        self.block_start = 0
        self.block_passes = 0  # the forward passes on the current block
        self.passes = 0
        self.finished = False
        self.cached = 0  # the number of tokens whose keys and values are final
        self.kv_cache: list[Tensor] = []  # keys and values in turn, [heads, length, head size]
        self.first_logits: Tensor | None = None  # with shifted labels: those for the block's first token
        self._open_block()

    def open_places(self) -> list[int]:
        """Return the places of the current block that are still masked."""
        start = max(self.block_start, self.prompt_length)
        return [place for place in range(start, len(self.tokens)) if self.tokens[place] == self.mask]

    def fill(self, logits: Tensor) -> None:
        """Accept the most confident tokens. `logits` has a row for each open place."""
        params = self.request.params
        places = self.open_places()
        budget = min(params.block_passes or self.block_size, self.block_size)
        quota = self.block_size // budget + (self.block_passes < self.block_size % budget)
        tokens, confidences = candidates(logits, params, self.rng, self.mask)
        for index in _accepted(confidences, params.threshold, quota):
            self.tokens[places[index]] = tokens[index]
        self.block_passes += 1
        self.passes += 1

        answer = self.tokens[self.prompt_length :]
        if self.request.on_tokens:
            self.request.on_tokens(self.index, Completion(self._through_stop(answer)))
        settled = list(itertools.takewhile(lambda token: token != self.mask, answer))
        completion = self.pending.completions[self.index]
        for token in settled[len(completion.tokens) :]:
            if not self.pending.append(self.index, token, math.nan):
                self.finished = True
                completion.passes = self.passes
                self.pending.finish_one()
                return
        if len(settled) == len(answer):
            self._open_block()

    def _through_stop(self, tokens: list[int]) -> list[int]:
        """Return the tokens up to and including the first stop token."""
        ends = (place + 1 for place, token in enumerate(tokens) if token in self.request.stop_ids)
        return tokens[: next(ends, len(tokens))]

    def _open_block(self) -> None:
        self.block_start = len(self.tokens) // self.block_size * self.block_size
        self.block_passes = 0
        self.tokens += [self.mask] * (self.block_start + self.block_size - len(self.tokens))


class BlockDecoder:
    """The `Sampler` for block-diffusion models.

    Completions start in batches of up to `slots`, and share each forward pass until all of the batch have ended.
    """

    def __init__(
        self, model: Model, dtype: torch.dtype, config: BlockConfig, slots: int, tokenizer: Any = None
    ) -> None:
        use_decoding_kernels(model)
        use_packed_attention(model.eval())
        self.model = model
        self.dtype = dtype
        self.config = config
        self.slots = slots
        self._requests = RequestQueue(tokenizer)
        self._waiting: deque[BlockSequence] = deque()
        self._running: list[BlockSequence] = []

    def submit(self, request: Request) -> Future[list[Completion]]:
        return self._requests.submit(request)

    def step(self) -> bool:
        """Run one forward pass, which fills in at least one token of each running completion."""
        self._update_requests()
        if not self._running:
            self._running = [self._waiting.popleft() for _ in range(min(len(self._waiting), self.slots))]
        if not self._running:
            return False
        try:
            with inference(self.model.device, self.dtype):
                for sequence, logits in zip(self._running, self._forward(self._running), strict=True):
                    _fill_or_fail(sequence, logits)
        except Exception as error:
            for sequence in self._running:
                sequence.pending.fail(error)
        self._running = [one for one in self._running if not one.finished and not one.pending.ended]
        return True

    def _update_requests(self) -> None:
        for pending in self._requests.take_submitted():
            try:
                check_request(pending.request, None, self.model)
                if pending.request.score_prompt or not pending.request.max_tokens:
                    raise InputError("A diffusion model cannot score a prompt, and needs max_tokens of at least 1")
                self._waiting += [BlockSequence(pending, index, self.config) for index in range(pending.request.count)]
            except Exception as error:
                pending.fail(error)
        self._requests.take_cancelled()
        self._waiting = deque(sequence for sequence in self._waiting if not sequence.pending.ended)
        self._running = [sequence for sequence in self._running if not sequence.pending.ended]

    def _forward(self, sequences: list[BlockSequence]) -> list[Tensor]:
        """Return the logits for each sequence's open places.

        A finished block must be run once more, since its keys were computed from masks. It joins the next block's
        first pass, as the prompt joins the first block's.
        """
        device = self.model.device
        positions = [torch.arange(sequence.cached, len(sequence.tokens), device=device) for sequence in sequences]
        lengths = list(map(len, positions))
        tokens = [token for sequence in sequences for token in sequence.tokens[sequence.cached :]]
        # The places whose outputs predict the open ones. With a shift, the first may lie before this pass's tokens.
        sources = [[place - self.config.shift for place in sequence.open_places()] for sequence in sequences]
        offsets = itertools.accumulate(lengths, initial=0)
        outputs = [
            [offset + place - sequence.cached for place in places if place >= sequence.cached]
            for sequence, places, offset in zip(sequences, sources, offsets, strict=False)
        ]
        all_logits = logits_at(
            self.model,
            torch.tensor(tokens, device=device),
            torch.cat(positions),
            AttentionLayout.of(lengths),
            _cached_attention(sequences, positions),
            torch.tensor(list(itertools.chain(*outputs)), dtype=torch.int64, device=device),
        )
        results = []
        for sequence, places, logits in zip(sequences, sources, all_logits.split(list(map(len, outputs))), strict=True):
            if places[0] < sequence.cached and sequence.first_logits is not None:
                logits = torch.cat([sequence.first_logits, logits])
            sequence.first_logits = logits[:1].clone()
            sequence.cached = sequence.block_start
            results.append(logits)
        return results


def _fill_or_fail(sequence: BlockSequence, logits: Tensor) -> None:
    """Fill in a sequence's tokens. If that raises, as its callback may, only its request fails."""
    try:
        if not sequence.pending.ended:
            sequence.fill(logits)
    except Exception as error:
        sequence.pending.fail(error)


def _accepted(confidences: Sequence[float], threshold: float, quota: int) -> list[int]:
    """Return the indices above the threshold, and at least the `quota` most confident. The earliest wins a tie."""
    ranked = sorted(range(len(confidences)), key=lambda index: -confidences[index])
    return ranked[: max(quota, sum(confidence > threshold for confidence in confidences))]


def _cached_attention(sequences: list[BlockSequence], positions: list[Tensor]) -> attention.Attend:
    """Return the attention function for one forward pass. A token sees its own block and all earlier ones."""
    lengths = list(map(len, positions))
    cache_indices = itertools.count(0, 2)
    masks = []
    for sequence, queried in zip(sequences, positions, strict=True):
        key_blocks = torch.arange(len(sequence.tokens), device=queried.device) // sequence.block_size
        masks.append(key_blocks <= queried[:, None] // sequence.block_size)

    def attend(query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, rule: AttentionRule) -> Tensor:
        index = next(cache_indices)
        parts = (tensor.transpose(0, 1).split(lengths, 1) for tensor in (query, key, value))
        outputs = []
        for sequence, mask, q, new_k, new_v in zip(sequences, masks, *parts, strict=True):
            if len(sequence.kv_cache) == index:
                capacity = sequence.prompt_length + sequence.request.max_tokens + sequence.block_size
                sequence.kv_cache += [x.new_empty(len(x), capacity, x.shape[2]) for x in (new_k, new_v)]
            k = sequence.kv_cache[index][None, :, : len(sequence.tokens)]
            v = sequence.kv_cache[index + 1][None, :, : len(sequence.tokens)]
            k[0, :, sequence.cached :] = new_k
            v[0, :, sequence.cached :] = new_v
            outputs.append(_masked_attention(q[None], k, v, mask, rule)[0].transpose(0, 1))
        return torch.cat(outputs)

    return attend


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    if not rule.cap and rule.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=rule.scale, enable_gqa=True)
    repeats = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(repeats, 1)
    v = v.repeat_interleave(repeats, 1)
    return attention.eager_attention(q, k, v, mask, rule, sinks=(-1, 1))
