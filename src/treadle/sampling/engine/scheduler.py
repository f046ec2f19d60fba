"""Continuous batching: a finished completion's slot goes to a waiting one before the next token."""

import itertools
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.sampling.engine.decoder import Decoder
from treadle.sampling.engine.requests import PendingRequest, RequestQueue
from treadle.sampling.engine.sequence import RunningSequence, extend
from treadle.sampling.sampler import Completion, Request, chunked

PREFILL_TOKENS = 4096  # in one forward pass


@dataclass(frozen=True)
class _Prefill:
    """What the model made of a prompt. All completions of the request start from it."""

    logits: Tensor  # for the first token
    state: Any  # the decoder's


class Engine:
    """The `Sampler` for autoregressive models. It decodes up to `slots` completions at once."""

    def __init__(self, decoder: Decoder, slots: int, tokenizer: Any = None) -> None:
        self.decoder = decoder
        self.slots = slots
        self._requests = RequestQueue(tokenizer)
        self._waiting: deque[RunningSequence] = deque()
        self._running: dict[int, RunningSequence] = {}  # by slot
        self._prefills: dict[PendingRequest, _Prefill] = {}  # of requests that still have completions to start
        self._prefixes: dict[tuple[object, ...], Any] = {}  # of episodes that wait for their tools, the latest last

    def submit(self, request: Request) -> Future[list[Completion]]:
        return self._requests.submit(request)

    def step(self) -> bool:
        """Fill the free slots, and draw one token for each slot in use."""
        self._update_requests()
        if not self._waiting and not self._running:
            return False
        while self._waiting and len(self._running) < self.slots:
            count = min(len(self._waiting), self.slots - len(self._running))
            self._admit([self._waiting.popleft() for _ in range(count)])
        self._compact()
        if self._running:
            self._decode()
        return True

    def clear_prefix_cache(self) -> None:
        """Forget the prompts that were read, so that no new completion starts from weights that have changed since."""
        self._prefixes.clear()
        self._prefills.clear()

    def _update_requests(self) -> None:
        for pending in self._requests.take_submitted():
            for index in range(pending.request.count):
                self._waiting.append(
                    RunningSequence(pending, index, np.random.default_rng(pending.request.seed + index))
                )
        if cancelled := self._requests.take_cancelled():
            self._waiting = deque(one for one in self._waiting if one.pending not in cancelled)
            self._running = {slot: one for slot, one in self._running.items() if one.pending not in cancelled}
            for pending in cancelled:
                self._prefills.pop(pending, None)

    def _free_slots(self) -> list[int]:
        return [slot for slot in range(self.slots) if slot not in self._running]

    def _admit(self, sequences: list[RunningSequence]) -> None:
        """Draw each sequence's first token, and give a slot to those that continue."""
        requests = dict.fromkeys(sequence.pending for sequence in sequences)
        unread = [(pending, len(pending.request.prompt)) for pending in requests if pending not in self._prefills]
        for chunk in chunked(unread, PREFILL_TOKENS):
            self._prefill(chunk)
        logits = torch.stack([self._prefills[sequence.pending].logits for sequence in sequences])
        continuing = itertools.compress(sequences, extend(sequences, logits))
        for slot, sequence in zip(self._free_slots(), continuing, strict=False):
            self.decoder.place(slot, self._prefills[sequence.pending].state)
            sequence.position_shift = self.decoder.towers.shift(sequence.request.media)
            self._running[slot] = sequence
        for sequence in sequences:
            if sequence.index == sequence.request.count - 1:
                del self._prefills[sequence.pending]

    def _prefill(self, chunk: list[PendingRequest]) -> None:
        requests = [pending.request for pending in chunk]
        prompts = [request.prompt for request in requests]
        prefixes = [self._prefixes.get((one.media, *one.prompt[: one.cached_prefix])) for one in requests]
        media = [request.media for request in requests]
        all_logits, states = self.decoder.prefill(prompts, prefixes, media)
        for pending, logits, state in zip(chunk, all_logits, states, strict=True):
            self._prefills[pending] = _Prefill(logits, state)

    def _compact(self) -> None:
        """Move the running sequences into the first slots, which are the ones that the decoder advances."""
        outside = [slot for slot in self._running if slot >= len(self._running)]
        for target, source in zip(self._free_slots(), outside, strict=False):
            self._running[target] = self._running.pop(source)
            self.decoder.move(source, target, self._running[target].cached)

    def _decode(self) -> None:
        sequences = [self._running[slot] for slot in range(len(self._running))]
        logits = self.decoder.decode(
            [sequence.completion.tokens[-1] for sequence in sequences],
            [sequence.cached for sequence in sequences],
            [sequence.position_shift for sequence in sequences],
        )
        continues = extend(sequences, logits)
        self._running = {slot: sequence for slot, sequence in enumerate(sequences) if continues[slot]}
        for slot, sequence in enumerate(sequences):
            if not continues[slot] and sequence.request.keep_cache and not sequence.completion.truncated:
                self._keep_prefix(slot, sequence)

    def _keep_prefix(self, slot: int, sequence: RunningSequence) -> None:
        """Copy a slot's KV cache for the episode's next turn. The copies take at most as much memory as the slots."""
        key = (sequence.request.media, *sequence.request.prompt, *sequence.completion.tokens)
        self._prefixes[key] = self.decoder.state(slot, sequence.cached)
        if len(self._prefixes) > self.slots:
            del self._prefixes[next(iter(self._prefixes))]
