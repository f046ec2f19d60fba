"""A completion in progress: drawing its next token, and deciding when it ends."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from treadle.sampling.engine.requests import PendingRequest
from treadle.sampling.engine.token_sampling import draw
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
        request = self.request
        completion = self.completion
        completion.tokens.append(token)
        completion.log_probs.append(log_prob)
        stopped = token in request.stop_ids
        completion.truncated = not stopped and len(completion.tokens) == request.max_tokens
        if request.on_tokens:
            request.on_tokens(self.index, completion)
        if stopped or completion.truncated:
            self.pending.finish_one()
            return False
        return True


def extend(sequences: list[RunningSequence], logits: Tensor) -> list[bool]:
    """Draw a token for each sequence, with its own request's parameters. Return which of them continue."""
    groups: dict[SamplingParams, list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        groups[sequence.request.params].append(row)
    continues = [False] * len(sequences)
    for params, rows in groups.items():
        group = [sequences[row] for row in rows]
        penalised = group if params.repetition_penalty != 1 else ()
        seen = [[*sequence.request.prompt, *sequence.completion.tokens] for sequence in penalised]
        group_logits = logits if len(groups) == 1 else logits[rows]
        tokens, log_probs = draw(group_logits, params, [sequence.rng for sequence in group], seen)
        for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
            continues[row] = sequences[row].append(token, log_prob)
    return continues
