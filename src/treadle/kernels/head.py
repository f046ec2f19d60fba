"""The LM head's interface and its reference: from hidden states to what a loss needs, at the target positions only."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = -1e30  # replaces a log-probability of -inf, since 0 * -inf is NaN


@dataclass(frozen=True)
class Scores:
    """Per-target statistics of the model's distribution. Each is [targets], in fp32."""

    log_probs: Tensor
    entropy: Tensor
    correct: Tensor  # 1 where the target is the most likely token, else 0


# A per-token loss: (logits, targets, a frozen model's logits or None) -> {term's name: its value for each token}.
TokenLoss = Callable[[Tensor, Tensor, Tensor | None], dict[str, Tensor]]


class Head(Protocol):
    """The LM head, bound to one pack's hidden states and targets."""

    def scores(self, temperature: float = 1.0) -> Scores:
        """Return each target's scores under the softmax of `logits / temperature`."""

    def cross_entropy(self, weights: Tensor) -> Tensor:
        """Return `-(weights * log_probs).sum()`, more cheaply than through `scores`."""

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: "Head | None" = None) -> dict[str, Tensor]:
        """Return the weighted sum of each term of `loss`. The terms share one gradient, so scale them all alike."""

    def logits(self, rows: slice) -> Tensor:
        """Return the logits of some of this rank's targets, in fp32."""

    def recording(self, log_probs: Tensor) -> "Head":
        """Return this head, set to also write the targets' log-probabilities to `log_probs` when it computes them."""

    def detached(self, like: "Head | None") -> "Head":
        """Return a detached copy that outlives the forward pass. It shares its weight with `like`, an earlier copy."""


@dataclass(frozen=True)
class LogitTransform:
    """The scale and soft cap that a model applies to its logits z.

    cap * tanh(scale * z / cap)    with a cap
    scale * z                      without one
    """

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def cap_derivative(self, capped: Tensor) -> Tensor | None:
        """Return the derivative of the soft cap at these capped logits, or None if there is no cap."""
        return 1 - (capped / self.cap).square() if self.cap else None


@dataclass(frozen=True)
class ReferenceHead:
    """A `Head` over the full logits."""

    full_logits: Tensor  # [targets, vocabulary]
    targets: Tensor

    def scores(self, temperature: float = 1.0) -> Scores:
        log_probs = (self.full_logits.float() / temperature).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs.clamp(min=FLOOR)).sum(-1)
        target_log_probs = log_probs.gather(1, self.targets[:, None]).squeeze(1)
        correct = (log_probs.argmax(-1) == self.targets).float()
        return Scores(target_log_probs, entropy, correct)

    def cross_entropy(self, weights: Tensor) -> Tensor:
        return (weights * F.cross_entropy(self.full_logits.float(), self.targets, reduction="none")).sum()

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: Head | None = None) -> dict[str, Tensor]:
        terms = loss(self.full_logits.float(), self.targets, frozen.logits(slice(None)) if frozen else None)
        return {name: (weights * term).sum() for name, term in terms.items()}

    def logits(self, rows: slice) -> Tensor:
        return self.full_logits[rows].float()

    def recording(self, log_probs: Tensor) -> Head:
        log_probs.copy_(-F.cross_entropy(self.full_logits.detach().float(), self.targets, reduction="none"))
        return self

    def detached(self, like: Head | None) -> Head:
        return replace(self, full_logits=self.full_logits.detach())
