"""Continuous batching: a finished completion's slot goes to a waiting one before the next token."""

import itertools
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.recipe.sections.rl import SamplingSettings
from treadle.sampling.engine.decoder import Decoder
from treadle.sampling.engine.token_sampling import draw
from treadle.sampling.sampler import Completion, Request, chunked

PREFILL_TOKENS = 4096  # in one forward pass


@dataclass
class _Job:
    request: Request
    done: Callable[[list[Completion]], object]
    completions: list[Completion]
    unfinished: int
    prefilled: tuple[Tensor, Any] | None = None  # the logits and the state after the prompt
    shift: float = 0  # of positions from places, after its media


@dataclass
class _Row:
    job: _Job
    completion: Completion
    stream: np.random.Generator

    @property
    def cached(self) -> int:
        """The newest token has yet to go through the model."""
        return len(self.job.request.prompt) + len(self.completion.tokens) - 1


class Engine:
    def __init__(self, decoder: Decoder, slots: int, settings: SamplingSettings, stops: Collection[int]) -> None:
        self.decoder = decoder
        self.slots = slots
        self.settings = settings
        self.stops = frozenset(stops)
        self._waiting: deque[_Row] = deque()
        self._running: dict[int, _Row] = {}  # by slot
        self._pasts: dict[tuple[object, ...], Any] = {}  # of episodes that wait for their tools, the latest last

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request, done: Callable[[list[Completion]], object] = len) -> list[Completion]:
        """The completions grow with each `step`, and go to `done` when all have ended."""
        job = _Job(request, done, [Completion() for _ in range(request.count)], request.count)
        self._waiting += [_Row(job, c, np.random.default_rng(request.seed + i)) for i, c in enumerate(job.completions)]
        return job.completions

    def forget_prompts(self) -> None:
        """After a change of weights, no new completion starts from the old ones."""
        self._pasts.clear()
        for row in self._waiting:
            row.job.prefilled = None

    def step(self) -> None:
        while self._waiting and len(self._running) < self.slots:
            self._admit(
                [self._waiting.popleft() for _ in range(min(len(self._waiting), self.slots - len(self._running)))]
            )
        count = len(self._running)
        for hole, slot in zip(self._free(), [slot for slot in self._running if slot >= count], strict=False):
            self._running[hole] = self._running.pop(slot)
            self.decoder.move(slot, hole, self._running[hole].cached)
        if rows := [self._running[slot] for slot in range(count)]:
            logits = self.decoder.decode(
                [row.completion.tokens[-1] for row in rows],
                [row.cached for row in rows],
                [row.job.shift for row in rows],
            )
            self._running = {slot: rows[slot] for slot, going in enumerate(self._extend(rows, logits)) if going}
            for slot, row in enumerate(rows):
                if slot not in self._running and row.job.request.goes_on and not row.completion.truncated:
                    self._keep(slot, row)

    def _keep(self, slot: int, row: _Row) -> None:
        """So that an episode's next turn need not read it all again. They take at most as much room as the cache."""
        self._pasts[(row.job.request.media, *row.job.request.prompt, *row.completion.tokens)] = self.decoder.state(
            slot, row.cached
        )
        if len(self._pasts) > self.slots:
            del self._pasts[next(iter(self._pasts))]

    def _free(self) -> list[int]:
        return [slot for slot in range(self.slots) if slot not in self._running]

    def _admit(self, rows: list[_Row]) -> None:
        fresh = {id(row.job): row.job for row in rows if row.job.prefilled is None}.values()
        for jobs in chunked(((job, len(job.request.prompt)) for job in fresh), PREFILL_TOKENS):
            prompts = [job.request.prompt for job in jobs]
            pasts = [self._pasts.get((job.request.media, *job.request.prompt[: job.request.known])) for job in jobs]
            media = [job.request.media for job in jobs]
            for job, *prefilled in zip(jobs, *self.decoder.prefill(prompts, pasts, media), strict=True):
                job.prefilled, job.shift = tuple(prefilled), self.decoder.towers.shift(job.request.media)
        starts = [row.job.prefilled for row in rows if row.job.prefilled]
        going = self._extend(rows, torch.stack([logits for logits, _ in starts]))
        for slot, (row, (_, state)) in zip(
            self._free(), itertools.compress(zip(rows, starts, strict=True), going), strict=False
        ):
            self.decoder.place(slot, state)
            self._running[slot] = row
        for row in rows:
            if row.completion is row.job.completions[-1]:
                row.job.prefilled = None

    def _extend(self, rows: list[_Row], logits: Tensor) -> list[bool]:
        """Draw a token for each row. Returns which of them go on."""
        penalised = rows if self.settings.repetition_penalty != 1 else ()
        seen = [[*row.job.request.prompt, *row.completion.tokens] for row in penalised]
        tokens, log_probs = draw(logits, self.settings, [row.stream for row in rows], seen)
        going = []
        for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
            completion = row.completion
            job = row.job
            completion.tokens.append(token)
            completion.log_probs.append(log_prob)
            completion.truncated = token not in self.stops and len(completion.tokens) == job.request.max_tokens
            going.append(token not in self.stops and not completion.truncated)
            job.unfinished -= not going[-1]
            if not job.unfinished:
                job.done(job.completions)
        return going
