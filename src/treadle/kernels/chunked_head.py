"""The chunked LM head, a fused linear cross-entropy: it computes the logits a chunk of rows at a time."""

import contextlib
import math
import mmap
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.head import FLOOR, Head, LogitTransform, Scores, TokenLoss
from treadle.kernels.linear import BACKENDS, add_to_gradient, linear

PIECES = 4  # autograd holds several copies of a chunk, so the chunks that go through it are this many times smaller


def chunk_logits(device: torch.device) -> int:
    """Return how many logits may exist at a time: enough rows for an efficient matmul, and no more."""
    return 1 << (24 if device.type == "cpu" else 28)


@dataclass(frozen=True)
class ChunkedHead:
    """A `Head` that never holds the logits of all targets at once."""

    hidden: Tensor  # [targets, width], in the compute dtype
    targets: Tensor
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None
    logit_transform: LogitTransform
    linear_backend: str = "reference"
    log_probs_out: Tensor | None = None  # [targets], where the targets' log-probabilities are also written
    # Roughly the factor that the backward pass will multiply a sum by, such as the loss scale. Gradients computed in
    # the forward pass include it, so that in fp16 they underflow and overflow as the loss scale intends.
    gain: float = 1.0
    adds_in_place: bool = False  # whether the backward pass may accumulate into `weight.grad` directly

    @property
    def vocabulary_size(self) -> int:
        return len(self.weight)

    @property
    def columns(self) -> slice:
        """The columns of `logits` that come from this weight. Tensor parallelism narrows them."""
        return slice(None)

    def scores(self, temperature: float = 1.0) -> Scores:
        return Scores(*_Scores.apply(self.hidden, self.weight, self.bias, self.with_temperature(temperature)))

    def with_temperature(self, temperature: float) -> Self:
        """Return this head with its logits divided by `temperature`."""
        scale = self.logit_transform.scale / temperature
        cap = self.logit_transform.cap / temperature if self.logit_transform.cap else None
        return replace(self, logit_transform=LogitTransform(scale, cap))

    def cross_entropy(self, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return -(weights * self.scores().log_probs).sum()
        return _CrossEntropy.apply(self.hidden, self.weight, self.bias, self, weights)

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: Head | None = None) -> dict[str, Tensor]:
        """Return the weighted sum of each term of `loss`, computed a chunk at a time. See `Head.sums`."""
        totals: dict[str, Tensor] = {}

        def chunk_loss(rows: slice, logits: Tensor) -> Tensor:
            """Add one chunk's terms to `totals`, and return their sum."""
            if self.log_probs_out is not None:
                self.log_probs_out[rows] = -F.cross_entropy(logits.detach(), self.targets[rows], reduction="none")
            terms = loss(logits, self.targets[rows], frozen.logits(rows) if frozen else None)
            sums = {name: (weights[rows] * term).sum() for name, term in terms.items()}
            for name, value in sums.items():
                totals[name] = value.detach() + totals.get(name, 0)
            return torch.stack(list(sums.values())).sum()

        if not torch.is_grad_enabled():
            cast_head = replace(self, weight=self.weight.to(self.hidden.dtype))
            for rows in self.chunks(PIECES):
                chunk_loss(rows, cast_head.logits(rows))
            return totals
        total = _Sum.apply(self.hidden, self.weight, self.bias, self, chunk_loss)
        # The first term carries the gradient of them all, without a change of its value.
        first = next(iter(totals))
        return totals | {first: totals[first] + (total - total.detach())}

    def logits(self, rows: slice, weight: Tensor | None = None) -> Tensor:
        weight = self.weight.to(self.hidden.dtype) if weight is None else weight
        return self.logit_transform(self.raw_logits(rows, weight).float())

    def raw_logits(self, rows: slice, weight: Tensor) -> Tensor:
        """Return the logits of some rows before the logit transform, in the compute dtype."""
        bias = None if self.bias is None else self.bias.to(weight.dtype)
        return linear(self.hidden[rows], weight, bias, self.linear_backend)

    def recording(self, log_probs: Tensor) -> Head:
        return replace(self, log_probs_out=log_probs)

    def detached(self, like: Head | None) -> Head:
        if isinstance(like, ChunkedHead):
            return replace(like, hidden=self.hidden.detach(), targets=self.targets)
        # These are copies, because FSDP frees the parameters that it has gathered.
        weight = self.weight.detach().to(self.hidden.dtype, copy=True)
        bias = None if self.bias is None else self.bias.detach().clone()
        return replace(self, hidden=self.hidden.detach(), weight=weight, bias=bias, log_probs_out=None)

    def chunks(self, pieces: int = 1) -> list[slice]:
        """Split the targets into chunks of even size, each `1 / pieces` of the usual size.

        With no targets there is still one chunk, because every rank must give the weight a gradient.
        """
        count = len(self.targets)
        max_rows = max(128, chunk_logits(self.hidden.device) // self.vocabulary_size // pieces)
        size = math.ceil(count / math.ceil(count / max_rows)) if count else 1
        return [slice(start, start + size) for start in range(0, max(count, 1), size)]

    def log_softmax(self, rows: slice, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a chunk's log-probabilities, [rows, vocabulary], and the soft cap's derivative. Not differentiable."""
        logits = self.logits(rows, weight)
        cap_derivative = self.logit_transform.cap_derivative(logits)
        log_probs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu else None)
        if self.log_probs_out is not None:
            self.log_probs_out[rows] = log_probs.gather(1, self.targets[rows, None]).squeeze(1)
        return log_probs, cap_derivative


class HeadGradients:
    """The gradients of the hidden states, the weight and the bias, accumulated from one chunk of logits at a time."""

    def __init__(self, head: ChunkedHead, needs_grad: tuple[bool, ...], gain: float = 1.0) -> None:
        self.gain = gain
        self.matmul = BACKENDS[head.linear_backend]
        self.head = head
        self.cast_weight = head.weight.to(head.hidden.dtype)
        self.trains_weight = needs_grad[1]
        self.hidden = torch.empty_like(head.hidden)
        self.weight: Tensor | None = None
        self.bias = self.hidden.new_zeros(len(self.cast_weight), dtype=torch.float32) if needs_grad[2] else None
        # With few targets, the two factors of the weight's gradient are smaller than their matmul, so they are kept and
        # multiplied in the backward pass.
        self.defers = head.adds_in_place and head.weight.is_leaf and len(head.hidden) <= head.hidden.shape[1]
        self.factors: list[tuple[Tensor, Tensor]] = []

    def add(self, rows: slice, grad: Tensor, cap_derivative: Tensor | None, scale: Tensor | float) -> None:
        """Add a chunk. The gradient of its transformed logits is `scale * grad`.

        The scale is applied to the narrow operand or result of each matmul, where it costs least.
        """
        hidden = self.head.hidden[rows]
        scale = scale * self.head.logit_transform.scale
        if cap_derivative is not None:
            grad = grad.mul_(cap_derivative)
        if self.gain != 1:
            grad = grad * self.gain
        grad = grad.to(hidden.dtype)
        self.hidden[rows] = self.matmul(grad, self.cast_weight) * scale
        if self.trains_weight and self.defers:
            self.factors.append((grad.T, hidden * scale))
        elif self.trains_weight:
            self._add_to_weight(grad.T, (hidden * scale).to(hidden.dtype))
        if self.bias is not None:
            self.bias += (grad * scale).sum(0, dtype=torch.float32)

    def _add_to_weight(self, left: Tensor, right: Tensor) -> None:
        if self.weight is None and left.is_cpu:
            self.weight = _mapped_zeros(len(left), right.shape[1])
        if self.weight is None:
            self.weight = (left @ right).float()
        else:
            self.matmul(left, right, self.weight)

    def finish(self, grad_output: Tensor | None = None) -> tuple[Tensor | None, ...]:
        """Return the three gradients for autograd, times `grad_output`. They are scaled in place, so call it once."""
        weight = self.head.weight
        grads = (self.hidden, self.weight, self.bias)
        for left, right in self.factors:
            scaled = right if grad_output is None else right * grad_output
            add_to_gradient(weight, left, scaled, self.head.linear_backend)
        if grad_output is None:
            return grads
        return tuple(None if grad is None else grad.mul_(grad_output) for grad in grads)


class _Scores(torch.autograd.Function):
    """Per-target scores. The backward pass recomputes the logits of every chunk but the last, which is kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead) -> tuple[Tensor, ...]:
        cast_weight = weight.to(hidden.dtype)
        target_log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = torch.empty_like(target_log_probs)
        correct = torch.empty_like(target_log_probs)
        for rows in head.chunks():
            ctx.last_chunk = log_probs = None  # free the previous chunk before the next is allocated
            ctx.last_chunk = head.log_softmax(rows, cast_weight)
            log_probs = ctx.last_chunk[0]
            target_log_probs[rows] = log_probs.gather(1, head.targets[rows, None]).squeeze(1)
            correct[rows] = log_probs.argmax(-1) == head.targets[rows]
            entropy[rows] = -log_probs.exp().mul_(log_probs.clamp_(min=FLOOR)).sum(-1)
        ctx.head = head
        ctx.save_for_backward(entropy)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(correct)
        return target_log_probs, entropy, correct

    @staticmethod
    def backward(
        ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        """Recompute each chunk, and accumulate the gradients that follow from that of its logits z:

            dz = a * one_hot(target) - p * (a + b * (log p + H))

        Here p is the softmax, H its entropy, and a and b the gradients of the target's log-probability and of H.
        """
        head = ctx.head
        (entropy,) = ctx.saved_tensors
        grads = HeadGradients(head, ctx.needs_input_grad)
        grad_log_probs = torch.zeros_like(entropy) if grad_log_probs is None else grad_log_probs
        for rows in reversed(head.chunks()):
            log_probs, cap_derivative = ctx.last_chunk or head.log_softmax(rows, grads.cast_weight)
            ctx.last_chunk = None
            factor = grad_target = grad_log_probs[rows, None]
            if grad_entropy is not None:
                factor = log_probs.clamp_(min=FLOOR) + entropy[rows, None]
                factor.mul_(grad_entropy[rows, None]).add_(grad_target)
            minus_grad = log_probs.exp_().mul_(factor).scatter_add_(1, head.targets[rows, None], -grad_target)
            grads.add(rows, minus_grad, cap_derivative, -1)
            del log_probs, cap_derivative, factor, minus_grad
        return *grads.finish(), None


class EarlyGradients(torch.autograd.Function):
    """A sum that computes its gradients in the forward pass, times the head's gain, and leaves them in `ctx.grads`."""

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        ctx.grads = None
        return *grads.finish(grad_output / grads.head.gain), None, None


class _CrossEntropy(EarlyGradients):
    """Weighted cross-entropy. It is linear in the log-probabilities, so a chunk's gradient is known at once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead, weights: Tensor
    ) -> Tensor:
        loss = weights.new_zeros(())
        grads = HeadGradients(head, ctx.needs_input_grad, head.gain)
        for rows in head.chunks():
            targets = head.targets[rows, None]
            scale = weights[rows, None]
            log_probs, cap_derivative = head.log_softmax(rows, grads.cast_weight)
            target_log_probs = log_probs.gather(1, targets)
            loss -= (scale * target_log_probs).sum()
            grad = log_probs.exp_().scatter_(1, targets, target_log_probs.expm1())  # softmax - one_hot(target)
            grads.add(rows, grad, cap_derivative, scale)
            del log_probs, cap_derivative, grad  # free this chunk before the next is allocated
        ctx.grads = grads
        return loss


class _Sum(EarlyGradients):
    """Any sum over tokens. Autograd finds the gradient of each chunk's logits, within the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead, chunk_loss: Any
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grads = HeadGradients(head, ctx.needs_input_grad, head.gain)
        for rows in head.chunks(PIECES):
            logits = head.logits(rows, grads.cast_weight).requires_grad_()
            with torch.enable_grad():
                loss = chunk_loss(rows, logits)
                (grad,) = torch.autograd.grad(loss, logits)
            total += loss
            cap_derivative = head.logit_transform.cap_derivative(logits[:, head.columns])
            grads.add(rows, grad[:, head.columns], cap_derivative, 1)
            del logits, grad, loss, cap_derivative
        ctx.grads = grads
        return total


def _mapped_zeros(rows: int, columns: int) -> Tensor:
    """Return an fp32 matrix of zeros in memory pages of its own.

    The heap seldom has a gap this large between the activations, so it would grow for each such matrix.
    """
    pages = mmap.mmap(-1, 4 * rows * columns, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32).view(rows, columns).detach()
