"""A completion in progress: drawing its next token, and deciding when it ends."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from treadle.sampling.engine.requests import PendingRequest
from treadle.sampling.engine.token_sampling import History, draw, likeliest, log_probabilities
from treadle.sampling.sampler import Completion, Request, SamplingParams


@dataclass
class RunningSequence:
    """One completion in progress."""

    pending: PendingRequest
    index: int  # among the request's completions
    rng: np.random.Generator
    position_shift: float = 0  # a token's position minus its index, after the prompt's media

    @property
    def request(self) -> Request:
        return self.pending.request

    @property
    def completion(self) -> Completion:
        return self.pending.completions[self.index]

    @property
    def cached(self) -> int:
        """The number of tokens in the KV cache. The newest token has yet to go through the model."""
        return len(self.request.prompt) + len(self.completion.tokens) - 1

    def append(self, token: int, log_prob: float) -> bool:
        """Add a token, and return whether the completion continues."""
        continues = self.pending.append(self.index, token, log_prob)
        if self.request.on_tokens:
            self.request.on_tokens(self.index, self.completion)
        if not continues:
            self.pending.finish_one()
        return continues


def extend(sequences: list[RunningSequence], logits: Tensor) -> list[bool]:
    """Draw a token for each sequence, with its own request's parameters. Return which of them continue."""
    groups: dict[SamplingParams, list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        groups[sequence.request.params].append(row)
    continues = [False] * len(sequences)
    for params, rows in groups.items():
        group = [sequences[row] for row in rows]
        histories = [History(sequence.request.prompt, sequence.completion.tokens) for sequence in group]
        group_logits = logits if len(groups) == 1 else logits[rows]
        tokens, log_probs = draw(group_logits, params, [sequence.rng for sequence in group], histories)
        _record_top_log_probs(group, group_logits, params)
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
