"""The head: from hidden states to what an objective needs, at the targets only."""

import contextlib
import math
import mmap
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint


class Head(Protocol):
    def log_probs(self) -> Tensor:
        """[targets], fp32 and differentiable."""

    def cross_entropy(self, weights: Tensor) -> Tensor:
        """`-(weights * log_probs).sum()`, which can be had for less."""


@dataclass(frozen=True)
class Squash:
    """What a model does to its logits: `cap * tanh(scale * z / cap)`, or `scale * z` without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


@dataclass(frozen=True)
class ReferenceHead:
    logits: Tensor  # [targets, vocabulary]
    targets: Tensor

    def log_probs(self) -> Tensor:
        return self.logits.float().log_softmax(-1).gather(1, self.targets[:, None]).squeeze(1)

    def cross_entropy(self, weights: Tensor) -> Tensor:
        return -(weights * self.log_probs()).sum()


def chunk_logits(device: torch.device) -> int:
    """How many logits exist at a time: enough rows for an efficient product, and no more."""
    return 1 << (24 if device.type == "cpu" else 28)


@dataclass(frozen=True)
class ChunkedHead:
    hidden: Tensor  # [targets, width], in the compute dtype
    targets: Tensor
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None
    squash: Squash

    def log_probs(self) -> Tensor:
        def scored(rows: slice) -> Tensor:
            return ReferenceHead(self.logits(rows, weight), self.targets[rows]).log_probs()

        weight = self.weight.to(self.hidden.dtype)
        return torch.cat([checkpoint(scored, rows, use_reentrant=False) for rows in self.chunks()])

    def cross_entropy(self, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return -(weights * self.log_probs()).sum()
        return _CrossEntropy.apply(self.hidden, self.weight, self.bias, self, weights)

    def chunks(self) -> list[slice]:
        """Of even size, and one even without targets: every rank must give the weight a gradient."""
        count = len(self.targets)
        most = max(128, chunk_logits(self.hidden.device) // len(self.weight))
        size = math.ceil(count / math.ceil(count / most)) if count else 1
        return [slice(start, start + size) for start in range(0, max(count, 1), size)]

    def logits(self, rows: slice, weight: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(weight.dtype)
        return self.squash(F.linear(self.hidden[rows], weight, bias).float())


class _CrossEntropy(torch.autograd.Function):
    """The loss is linear in the log-probabilities, so a chunk's gradient is known while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead, scales: Tensor
    ) -> Tensor:
        low, squash = weight.to(hidden.dtype), head.squash
        loss = scales.new_zeros(())
        grad_hidden = torch.empty_like(hidden)
        grad_weight, grad_bias = None, scales.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        for rows in head.chunks():
            targets, scale = head.targets[rows, None], scales[rows, None]
            logits = head.logits(rows, low)
            slope = 1 - (logits / squash.cap).square() if squash.cap else None
            log_probs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu else None)
            picked = log_probs.gather(1, targets)
            loss -= (scale * picked).sum()
            grad = log_probs.exp_().scatter_(1, targets, picked.expm1())  # softmax minus the one-hot target
            grad = (grad if slope is None else grad.mul_(slope)).to(hidden.dtype)
            scale = scale * squash.scale  # applied to the narrow side of each product
            grad_hidden[rows] = (grad @ low) * scale
            if ctx.needs_input_grad[1]:
                grad_weight = _add_product(grad_weight, grad.T, (hidden[rows] * scale).to(hidden.dtype))
            if grad_bias is not None:
                grad_bias += (grad * scale).sum(0)
            del logits, log_probs, grad, slope  # before the next chunk's are made
        ctx.grads = [grad_hidden, grad_weight, grad_bias]
        return loss

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # scaled in place, so a second backward pass must fail
        return (*(None if grad is None else grad.mul_(outer) for grad in grads), None, None)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None and not left.is_cpu:
        return (left @ right).float()
    total = _mapped_zeros(len(left), right.shape[1]) if total is None else total
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)


def _mapped_zeros(rows: int, columns: int) -> Tensor:
    """In pages of its own. The heap seldom has so large a hole among the activations, and would grow by one again."""
    pages = mmap.mmap(-1, 4 * rows * columns, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32).view(rows, columns).detach()
