"""The chunked head in two passes over a chunk of logits: one for each row's statistics, and one for its gradient.

Nothing but the statistics goes from the first pass to the second. So each pass can be one kernel, and ranks that split
the vocabulary need to exchange only a few numbers for each target.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.chunked_head import ChunkedHead, EarlyGradients, HeadGradients
from treadle.kernels.head import FLOOR, LogitTransform, Scores

# The columns of a chunk's statistics, which are [rows, 4] in fp32.
LOG_PROB, ENTROPY, CORRECT, LOGSUMEXP = range(4)


def softmax_statistics(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    """Return the statistics of a chunk's raw logits."""
    transformed = transform(logits.float()).clamp(min=FLOOR)
    correct = transformed.argmax(-1) == targets
    logsumexp = transformed.logsumexp(-1)
    log_probs = transformed.sub_(logsumexp[:, None])
    target_log_probs = log_probs.gather(1, targets[:, None]).squeeze(1)
    entropy = -log_probs.exp().mul_(log_probs).sum(-1)
    return torch.stack([target_log_probs, entropy, correct.float(), logsumexp], dim=1)


def softmax_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, stats: Tensor, grad_stats: Tensor
) -> Tensor:
    """Return the gradient of a chunk's scaled logits z, before their soft cap.

        dz = a * one_hot(target) - p * (a + b * (log p + H))

    Here p is the softmax, H its entropy, and a and b the gradients of the target's log-probability and of H. A target
    that lies outside the logits' columns has no one-hot term.
    """
    transformed = transform(logits.float()).clamp(min=FLOOR)
    cap_derivative = transform.cap_derivative(transformed)
    log_probs = transformed.sub_(stats[:, LOGSUMEXP, None])
    grad_log_prob = grad_stats[:, LOG_PROB, None]
    factor = (log_probs + stats[:, ENTROPY, None]).mul_(grad_stats[:, ENTROPY, None]).add_(grad_log_prob)
    grad = log_probs.exp_().mul_(factor).neg_()
    columns = targets.clamp(0, logits.shape[1] - 1)
    grad.scatter_add_(1, columns[:, None], grad_log_prob * (columns == targets)[:, None])
    return grad if cap_derivative is None else grad.mul_(cap_derivative)


@dataclass(frozen=True)
class Softmax:
    """A back end of the two passes. The second may overwrite the logits."""

    statistics: Callable[[Tensor, Tensor, LogitTransform], Tensor]
    gradient: Callable[[Tensor, Tensor, LogitTransform, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class TwoPassHead(ChunkedHead):
    """A chunked head whose scores and cross-entropy come from a `Softmax`."""

    softmax: Softmax = Softmax(softmax_statistics, softmax_gradient)

    def scores(self, temperature: float = 1.0) -> Scores:
        stats = _Scores.apply(self.hidden, self.weight, self.bias, self.with_temperature(temperature))
        return Scores(stats[:, LOG_PROB], stats[:, ENTROPY], stats[:, CORRECT].detach())

    def cross_entropy(self, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().cross_entropy(weights)
        return _CrossEntropy.apply(self.hidden, self.weight, self.bias, self, weights)

    def statistics(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.softmax.statistics(logits, targets, self.logit_transform)

    def gradient(self, logits: Tensor, targets: Tensor, stats: Tensor, grad_stats: Tensor) -> Tensor:
        return self.softmax.gradient(logits, targets, self.logit_transform, stats, grad_stats)

    def recorded_statistics(self, rows: slice, logits: Tensor) -> Tensor:
        """Return the statistics of these rows, and write their log-probabilities where `recording` asked."""
        stats = self.statistics(logits, self.targets[rows])
        if self.log_probs_out is not None:
            self.log_probs_out[rows] = stats[:, LOG_PROB]
        return stats


class _Scores(torch.autograd.Function):
    """Per-target statistics. The backward pass recomputes each chunk's logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: TwoPassHead) -> Tensor:
        cast_weight = weight.to(hidden.dtype)
        ctx.head = head
        chunks = [head.recorded_statistics(rows, head.raw_logits(rows, cast_weight)) for rows in head.chunks()]
        stats = torch.cat(chunks)
        ctx.save_for_backward(stats)
        return stats

    @staticmethod
    def backward(ctx: Any, grad_stats: Tensor) -> tuple[Tensor | None, ...]:
        head = ctx.head
        (stats,) = ctx.saved_tensors
        grads = HeadGradients(head, ctx.needs_input_grad)
        for rows in head.chunks():
            logits = head.raw_logits(rows, grads.cast_weight)
            grads.add(rows, head.gradient(logits, head.targets[rows], stats[rows], grad_stats[rows]), None, 1)
            del logits  # free this chunk before the next is allocated
        return *grads.finish(), None


class _CrossEntropy(EarlyGradients):
    """Weighted cross-entropy, with each chunk's gradient computed in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: TwoPassHead, weights: Tensor
    ) -> Tensor:
        loss = weights.new_zeros(())
        grads = HeadGradients(head, ctx.needs_input_grad)
        grad_stats = F.pad(weights[:, None] * -head.gain, (0, 3)).float()
        for rows in head.chunks():
            logits = head.raw_logits(rows, grads.cast_weight)
            stats = head.recorded_statistics(rows, logits)
            loss -= (weights[rows] * stats[:, LOG_PROB]).sum()
            grads.add(rows, head.gradient(logits, head.targets[rows], stats, grad_stats[rows]), None, 1)
            del logits  # free this chunk before the next is allocated
        ctx.grads = grads
        return loss
