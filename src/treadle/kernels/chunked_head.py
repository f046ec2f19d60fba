"""The head that forms its logits a chunk at a time, and never keeps them all."""

import contextlib
import math
import mmap
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.head import FLOOR, Head, LogitTransform, Scores, TokenLoss
from treadle.kernels.linear import ENTRIES, add_to_gradient, linear

PIECES = 4  # autograd holds several copies of a chunk, so its chunks are smaller by this much


def chunk_logits(device: torch.device) -> int:
    """How many logits exist at a time: enough rows for an efficient product, and no more."""
    return 1 << (24 if device.type == "cpu" else 28)


@dataclass(frozen=True)
class ChunkedHead:
    hidden: Tensor  # [targets, width], in the compute dtype
    targets: Tensor
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None
    logit_transform: LogitTransform
    entry: str = "reference"  # of the linear slot
    noted: Tensor | None = None
    # About what the backward pass will multiply a sum by. Gradients that are formed before it include this factor, so
    # that in fp16 they underflow and overflow as the loss scale intends.
    gain: float = 1.0
    adds_in_place: bool = False  # the backward pass may write to `weight.grad` itself

    def scores(self, temperature: float = 1.0) -> Scores:
        return Scores(*_Scores.apply(self.hidden, self.weight, self.bias, self.tempered(temperature)))

    def tempered(self, temperature: float) -> Self:
        logit_transform = LogitTransform(
            self.logit_transform.scale / temperature,
            self.logit_transform.cap and self.logit_transform.cap / temperature,
        )
        return replace(self, logit_transform=logit_transform)

    def cross_entropy(self, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return -(weights * self.scores().log_probs).sum()
        return _CrossEntropy.apply(self.hidden, self.weight, self.bias, self, weights)

    def sums(self, loss: TokenLoss, weights: Tensor, frozen: Head | None = None) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}

        def weighted(rows: slice, logits: Tensor) -> Tensor:
            if self.noted is not None:
                self.noted[rows] = -F.cross_entropy(logits.detach(), self.targets[rows], reduction="none")
            terms = loss(logits, self.targets[rows], frozen.logits(rows) if frozen else None)
            sums = {name: (weights[rows] * term).sum() for name, term in terms.items()}
            found.update({name: value.detach() + found.get(name, 0) for name, value in sums.items()})
            return torch.stack(list(sums.values())).sum()

        if not torch.is_grad_enabled():
            low = replace(self, weight=self.weight.to(self.hidden.dtype))
            for rows in self.chunks(PIECES):
                weighted(rows, low.logits(rows))
            return found
        total = _Sum.apply(self.hidden, self.weight, self.bias, self, weighted)
        first = next(iter(found))
        return found | {first: found[first] + (total - total.detach())}

    def logits(self, rows: slice, weight: Tensor | None = None) -> Tensor:
        weight = self.weight.to(self.hidden.dtype) if weight is None else weight
        return self.logit_transform(self.raw(rows, weight).float())

    def raw(self, rows: slice, weight: Tensor) -> Tensor:
        return linear(self.hidden[rows], weight, None if self.bias is None else self.bias.to(weight.dtype), self.entry)

    def noting(self, log_probs: Tensor) -> Head:
        return replace(self, noted=log_probs)

    def kept(self, like: Head | None) -> Head:
        if isinstance(like, ChunkedHead):
            return replace(like, hidden=self.hidden.detach(), targets=self.targets)
        # Copies, since FSDP frees what it has gathered.
        weight = self.weight.detach().to(self.hidden.dtype, copy=True)
        bias = None if self.bias is None else self.bias.detach().clone()
        return ChunkedHead(self.hidden.detach(), self.targets, weight, bias, self.logit_transform, self.entry)

    def slope(self, logits: Tensor) -> Tensor | None:
        return 1 - (logits / self.logit_transform.cap).square() if self.logit_transform.cap else None

    def chunks(self, pieces: int = 1) -> list[slice]:
        """Of even size, and one even without targets: every rank must give the weight a gradient."""
        count = len(self.targets)
        most = max(128, chunk_logits(self.hidden.device) // len(self.weight) // pieces)
        size = math.ceil(count / math.ceil(count / most)) if count else 1
        return [slice(start, start + size) for start in range(0, max(count, 1), size)]

    def log_softmax(self, rows: slice, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """[rows, vocabulary], and the slope of the cap if there is one. Not for autograd."""
        logits = self.logits(rows, weight)
        slope = self.slope(logits)
        log_probs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu else None)
        if self.noted is not None:
            self.noted[rows] = log_probs.gather(1, self.targets[rows, None]).squeeze(1)
        return log_probs, slope


class Gradients:
    """Those of the hidden states, the weight and the bias, built up from the logits' a chunk at a time."""

    def __init__(self, head: ChunkedHead, needed: tuple[bool, ...], gain: float = 1.0) -> None:
        self.gain = gain
        self.product = ENTRIES[head.entry]
        self.head = head
        self.low = head.weight.to(head.hidden.dtype)
        self.trains_weight = needed[1]
        self.hidden = torch.empty_like(head.hidden)
        self.weight: Tensor | None = None
        self.bias = self.hidden.new_zeros(len(self.low), dtype=torch.float32) if needed[2] else None
        # With few targets the two factors of the weight's gradient are smaller than it, so they are kept instead.
        self.defers = head.adds_in_place and head.weight.is_leaf and len(head.hidden) <= head.hidden.shape[1]
        self.factors: list[tuple[Tensor, Tensor]] = []

    def add(self, rows: slice, grad: Tensor, slope: Tensor | None, scale: Tensor | float) -> None:
        """The squashed logits' gradient is `scale * grad`. The scale is applied to the narrow side of each product."""
        hidden = self.head.hidden[rows]
        scale = scale * self.head.logit_transform.scale
        grad = grad if slope is None else grad.mul_(slope)
        grad = (grad if self.gain == 1 else grad * self.gain).to(hidden.dtype)
        self.hidden[rows] = self.product(grad, self.low) * scale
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
            self.product(left, right, self.weight)

    def handed(self, outer: Tensor | None = None) -> tuple[Tensor | None, ...]:
        """To autograd, times `outer`. They are scaled in place, so this works only once."""
        weight = self.head.weight
        grads = (self.hidden, self.weight, self.bias)
        for left, right in self.factors:
            add_to_gradient(weight, left, right if outer is None else right * outer, self.head.entry)
        return tuple(grad if grad is None or outer is None else grad.mul_(outer) for grad in grads)


class _Scores(torch.autograd.Function):
    """The backward pass forms the logits again, but for the last chunk's, which are still at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead) -> tuple[Tensor, ...]:
        low = weight.to(hidden.dtype)
        picked, entropy, correct = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        for rows in head.chunks():
            ctx.last = log_probs = None  # before the next chunk's are made
            ctx.last = log_probs, _ = head.log_softmax(rows, low)
            picked[rows] = log_probs.gather(1, head.targets[rows, None]).squeeze(1)
            correct[rows] = log_probs.argmax(-1) == head.targets[rows]
            entropy[rows] = -log_probs.exp().mul_(log_probs.clamp_(min=FLOOR)).sum(-1)
        ctx.head = head
        ctx.save_for_backward(entropy)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(correct)
        return picked, entropy, correct

    @staticmethod
    def backward(ctx: Any, of_picked: Tensor | None, of_entropy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        head = ctx.head
        (entropy,) = ctx.saved_tensors
        grads = Gradients(head, ctx.needs_input_grad)
        of_picked = torch.zeros_like(entropy) if of_picked is None else of_picked
        for rows in reversed(head.chunks()):
            (log_probs, slope) = ctx.last or head.log_softmax(rows, grads.low)
            ctx.last = None
            factor = outer = of_picked[rows, None]
            if of_entropy is not None:
                factor = (log_probs.clamp_(min=FLOOR) + entropy[rows, None]).mul_(of_entropy[rows, None]).add_(outer)
            grads.add(rows, log_probs.exp_().mul_(factor).scatter_add_(1, head.targets[rows, None], -outer), slope, -1)
            del log_probs, slope, factor
        return *grads.handed(), None


class EarlyGradients(torch.autograd.Function):
    """A sum whose forward pass leaves its gradients in `ctx.grads`, times the head's gain."""

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        ctx.grads = None
        return *grads.handed(outer / grads.head.gain), None, None


class _CrossEntropy(EarlyGradients):
    """The loss is linear in the log-probabilities, so a chunk's gradient is known while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead, scales: Tensor
    ) -> Tensor:
        loss = scales.new_zeros(())
        grads = Gradients(head, ctx.needs_input_grad, head.gain)
        for rows in head.chunks():
            targets = head.targets[rows, None]
            scale = scales[rows, None]
            log_probs, slope = head.log_softmax(rows, grads.low)
            picked = log_probs.gather(1, targets)
            loss -= (scale * picked).sum()
            grads.add(
                rows, log_probs.exp_().scatter_(1, targets, picked.expm1()), slope, scale
            )  # softmax minus one-hot
            del log_probs, slope  # before the next chunk's are made
        ctx.grads = grads
        return loss


class _Sum(EarlyGradients):
    """The same for any sum over tokens, whose gradient in a chunk's logits autograd finds."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead, weighted: Any
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grads = Gradients(head, ctx.needs_input_grad, head.gain)
        for rows in head.chunks(PIECES):
            logits = head.logits(rows, grads.low).requires_grad_()
            with torch.enable_grad():
                (grad,) = torch.autograd.grad(loss := weighted(rows, logits), logits)
            total += loss
            grads.add(rows, grad, head.slope(logits), 1)
            del logits, grad, loss
        ctx.grads = grads
        return total


def _mapped_zeros(rows: int, columns: int) -> Tensor:
    """In pages of its own. The heap seldom has so large a hole among the activations, and would grow by one again."""
    pages = mmap.mmap(-1, 4 * rows * columns, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32).view(rows, columns).detach()
