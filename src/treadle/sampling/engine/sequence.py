"""A completion in progress: drawing its next token, and deciding when it ends."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from treadle.models.towers import Towers
from treadle.sampling.engine.cache.context import Context
from treadle.sampling.engine.decoder import Chunk, Decoder
from treadle.sampling.engine.prompt_logits import Scoring
from treadle.sampling.engine.requests import PendingRequest
from treadle.sampling.engine.token_sampling import History, draw, likeliest, log_probabilities
from treadle.sampling.sampler import Completion, PromptScores, Request, SamplingParams


@dataclass(eq=False)
class RunningSequence:
    """One completion in progress."""

    pending: PendingRequest
    index: int  # among the request's completions
    rng: np.random.Generator
    context: Context
    slot: int | None = None  # while it decodes
    has_started: bool = False
    awaited: "RunningSequence | None" = None  # while it waits for that one to read a prefix of both
    awaited_length: int = 0  # how many tokens that one must have read, at least

    @property
    def request(self) -> Request:
        return self.pending.request

    @property
    def completion(self) -> Completion:
        return self.pending.completions[self.index]

    @property
    def scoring(self) -> Scoring | None:
        """The scores of the prompt, while the request lacks some."""
        scores = self.completion.prompt_scores
        scoring = Scoring(self.request, scores) if scores else None
        return scoring if scoring and scoring.missing else None

    @property
    def most_cached(self) -> int:
        """The most tokens that it can take from the cache."""
        scoring = self.scoring
        return scoring.missing.start if scoring else len(self.context.tokens)

    def start(self, towers: Towers) -> None:
        """Note that it has got its pages. That happens again after a preemption."""
        if not self.has_started:
            self.has_started = True
            self.completion.cached_tokens = self.context.length
            self.context.shifts = [towers.shift([item]) for item in self.request.media]

    def next_chunk(self, most_tokens: int | None) -> Chunk:
        """Return its next unread tokens, or all if there is no limit. An image or a clip is read whole."""
        context = self.context
        stop = len(context.tokens)
        if most_tokens:
            stop = min(stop, context.length + most_tokens)
            if context.length < context.branch < stop:
                stop = context.branch
        if item := context.media_across(stop):
            stop = item.end
        return Chunk(context, context.length, stop, self.scoring)

    def keep_routes(self, decoder: Decoder) -> None:
        """Copy the routes that the completion lacks, before it loses its slot.

        After a preemption it reads its tokens again, perhaps by other routes. It keeps those that they were drawn with.
        """
        if self.slot is None:
            return
        kept = [] if self.completion.routes is None else [self.completion.routes]
        new = decoder.routes(self.slot, self.context, self.request.routes_from + sum(map(len, kept)))
        if new is not None:
            self.completion.routes = np.concatenate([*kept, new.cpu().numpy()])

    def append(self, token: int, log_prob: float) -> bool:
        """Add a token, and return whether the completion continues. If that raises, only this request fails."""
        if self.pending.ended:
            return False
        self.context.tokens.append(token)
        try:
            continues = self.pending.append(self.index, token, log_prob)
            if self.request.on_tokens:
                self.request.on_tokens(self.index, self.completion)
        except Exception as error:
            self.pending.fail(error)
            return False
        return continues


def sequences_of(pending: PendingRequest) -> list[RunningSequence]:
    """Return a sequence for each completion of a new request."""
    request = pending.request
    scores = PromptScores([], []) if request.score_prompt else None
    sequences = []
    for index, completion in enumerate(pending.completions):
        completion.prompt_scores = scores
        context = Context(request.prompt, request.media, len(request.prompt) + request.max_tokens)
        sequences.append(RunningSequence(pending, index, np.random.default_rng(request.seed + index), context))
    return sequences


def extend(sequences: list[RunningSequence], logits: Tensor) -> list[bool]:
    """Draw a token for each sequence, with its own request's parameters. Return which of them continue."""
    groups: dict[SamplingParams, list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        groups[sequence.request.params].append(row)
    continues = [False] * len(sequences)
    for params, rows in groups.items():
        group = [sequences[row] for row in rows]
        histories = [History(sequence.pending.prompt_tokens, sequence.completion.tokens) for sequence in group]
        group_logits = logits if len(groups) == 1 else logits[rows]
        try:
            tokens, log_probs = draw(group_logits, params, [sequence.rng for sequence in group], histories)
            _record_top_log_probs(group, group_logits, params)
        except Exception as error:
            for sequence in group:
                sequence.pending.fail(error)
            continue
        for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
            continues[row] = sequences[row].append(token, log_prob)
    return continues


def _record_top_log_probs(sequences: list[RunningSequence], logits: Tensor, params: SamplingParams) -> None:
    """Add the likeliest next tokens to each completion whose request asks for them."""
    rows = [row for row, sequence in enumerate(sequences) if sequence.request.top_log_probs]
    if not rows:
        return
    counts = [sequences[row].request.top_log_probs for row in rows]
    for row, top in zip(rows, likeliest(log_probabilities(logits[rows], params), counts), strict=True):
        sequences[row].completion.top_log_probs.append(top)
