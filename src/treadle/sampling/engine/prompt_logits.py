"""The logits of a pass over prompts: those after each chunk, and those that score a prompt, a few rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.models.stock import Model
from treadle.sampling.engine.token_sampling import likeliest
from treadle.sampling.sampler import PromptScores, Request

SCORED_ROWS = 128  # of logits at once


@dataclass(frozen=True)
class Scoring:
    """The log-probabilities of a request's prompt, as far as they are known."""

    request: Request
    scores: PromptScores

    @property
    def missing(self) -> range:
        """The places whose logits are still needed. Each scores the token after it."""
        return range(len(self.scores.log_probs), len(self.request.prompt) - 1)

    def add(self, logits: Tensor) -> None:
        """Record the scores of the first missing places."""
        first = self.missing.start + 1
        targets = torch.tensor(self.request.prompt[first : first + len(logits)], device=logits.device)
        log_probs = logits.float().log_softmax(-1)
        top = likeliest(log_probs, [self.request.top_log_probs] * len(logits)) if self.request.top_log_probs else []
        self.scores.log_probs.extend(log_probs.gather(1, targets[:, None])[:, 0].tolist())
        self.scores.top_log_probs.extend(top)


class PromptLogits:
    """Runs a forward pass whose head sees only the tokens at `last`, and computes other tokens' logits on demand.

    A model may scale or cap its head's output. So for those it runs again, on any one token, and its head is given
    their hidden states in place of that token's.
    """

    def __init__(
        self, model: Model, forward: Callable[[], Tensor], last: Sequence[int], tiny_forward: Callable[[], Tensor]
    ) -> None:
        """Both functions run the model, and return the logits of all their tokens, [tokens, vocabulary]."""
        self._head = model.get_output_embeddings() or nn.Identity()
        self._tiny_forward = tiny_forward
        self._hidden: Tensor | None = None  # [1, tokens, width], the head's input
        self._all: Tensor | None = None  # the logits of a model that does not call its head on such a tensor
        rows = list(last)
        logits = self._run(forward, rows)
        if self._hidden is None:
            self._all = logits
            logits = logits[rows]
        self.last = logits

    def score(self, scoring: Scoring, offset: int, stop: int) -> None:
        """Add the missing scores of the places before `stop`. Place p is token `offset + p` of the pass."""
        missing = scoring.missing
        stop = min(stop, missing.stop)
        for start in range(missing.start, stop, SCORED_ROWS):
            rows = slice(offset + start, offset + min(start + SCORED_ROWS, stop))
            scoring.add(self._run(self._tiny_forward, rows) if self._all is None else self._all[rows])

    def _run(self, forward: Callable[[], Tensor], rows: list[int] | slice) -> Tensor:
        def select(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            if self._hidden is None and args and args[0].ndim == 3 and len(args[0]) == 1:
                self._hidden = args[0]
            return args if self._hidden is None else (self._hidden[:, rows], *args[1:])

        with self._head.register_forward_pre_hook(select):
            return forward()
