"""The head: from hidden states to what an objective needs, at the targets only."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = -1e30  # for a log-probability of -inf, whose product with its probability would be NaN


@dataclass(frozen=True)
class Scores:
    """Each is [targets], in fp32."""

    log_probs: Tensor
    entropy: Tensor
    correct: Tensor  # 1 where the target is the likeliest token, and else 0


# From some tokens' logits, their targets and a frozen model's logits, to each term for each token.
TokenLoss = Callable[[Tensor, Tensor, Tensor | None], dict[str, Tensor]]


class Head(Protocol):
    def scores(self, temperature: float = 1.0) -> Scores:
        """Under the softmax of `logits / temperature`."""

    def cross_entropy(self, weights: Tensor) -> Tensor:
        """`-(weights * log_probs).sum()`, which can be had for less."""

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: "Head | None" = None) -> dict[str, Tensor]:
        """The weighted sum of each of a loss's terms. Their gradients are found together, so scale them all alike."""

    def logits(self, rows: slice) -> Tensor:
        """Of some of this rank's targets, in fp32."""

    def noting(self, log_probs: Tensor) -> "Head":
        """The same head, which also writes the targets' log-probabilities there as it comes by them."""

    def kept(self, like: "Head | None") -> "Head":
        """A copy without gradients that outlives the forward pass. It shares its weight with an earlier one."""


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits: `cap * tanh(scale * z / cap)`, or `scale * z` without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


@dataclass(frozen=True)
class ReferenceHead:
    whole: Tensor  # the logits, [targets, vocabulary]
    targets: Tensor

    def scores(self, temperature: float = 1.0) -> Scores:
        log_probs = (self.whole.float() / temperature).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs.clamp(min=FLOOR)).sum(-1)
        return Scores(
            log_probs.gather(1, self.targets[:, None]).squeeze(1),
            entropy,
            (log_probs.argmax(-1) == self.targets).float(),
        )

    def cross_entropy(self, weights: Tensor) -> Tensor:
        return (weights * F.cross_entropy(self.whole.float(), self.targets, reduction="none")).sum()

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: Head | None = None) -> dict[str, Tensor]:
        terms = loss(self.whole.float(), self.targets, frozen.logits(slice(None)) if frozen else None)
        return {name: (weights * term).sum() for name, term in terms.items()}

    def logits(self, rows: slice) -> Tensor:
        return self.whole[rows].float()

    def noting(self, log_probs: Tensor) -> Head:
        log_probs.copy_(-F.cross_entropy(self.whole.detach().float(), self.targets, reduction="none"))
        return self

    def kept(self, like: Head | None) -> Head:
        return replace(self, whole=self.whole.detach())
