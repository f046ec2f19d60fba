"""The chunked head with its softmax in two kernels. Logits stay in the compute dtype, and become their own gradient."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.chunked_head import ChunkedHead, EarlyGradients, Gradients
from treadle.kernels.head import Scores
from treadle.kernels.triton import launch

TILE = 8192


@triton.jit
def _squashed(raw: tl.tensor, scale: float, cap: float, CAPS: tl.constexpr) -> tl.tensor:
    z = raw.to(tl.float32) * scale
    if CAPS:
        z = cap * (2 * tl.sigmoid(2 * z / cap) - 1)
    return tl.where(z < -1e30, -1e30, z)  # zero times -inf would be NaN


@triton.jit
def measure(
    logits: tl.tensor,
    targets: tl.tensor,
    found: tl.tensor,  # [rows, 4]: the target's log-probability, the entropy, whether it is likeliest, logsumexp
    width: int,
    scale: float,
    cap: float,
    CAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((), -1e30, tl.float32)
    best = tl.zeros((), tl.int32)
    mass, moment = tl.zeros((), tl.float32), tl.zeros((), tl.float32)  # the sums of exp(z - top), and of z times that
    for start in range(0, width, TILE):
        columns = start + tl.arange(0, TILE)
        raw = tl.load(logits + row * width + columns, mask=columns < width, other=0.0)
        z = tl.where(columns < width, _squashed(raw, scale, cap, CAPS), -1e30)
        highest = tl.max(z)
        best = tl.where(highest > top, tl.min(tl.where(z == highest, columns, width)), best)
        highest = tl.maximum(top, highest)
        shrink = tl.exp(top - highest)
        shares = tl.exp(z - highest)
        mass = mass * shrink + tl.sum(shares)
        moment = moment * shrink + tl.sum(shares * z)
        top = highest
    target = tl.load(targets + row)
    total = top + tl.log(mass)
    tl.store(found + 4 * row, _squashed(tl.load(logits + row * width + target), scale, cap, CAPS) - total)
    tl.store(found + 4 * row + 1, total - moment / mass)
    tl.store(found + 4 * row + 2, (best == target).to(tl.float32))
    tl.store(found + 4 * row + 3, total)


@triton.jit
def differentiate(
    logits: tl.tensor,
    targets: tl.tensor,
    found: tl.tensor,
    outer: tl.tensor,  # [rows, 4]: the gradient of `found`, of which the first two count
    width: int,
    scale: float,
    cap: float,
    CAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    places = logits + row * width + columns
    z = _squashed(tl.load(places, mask=columns < width, other=0.0), scale, cap, CAPS)
    log_probs = z - tl.load(found + 4 * row + 3)
    probs = tl.exp(log_probs)
    hit = (columns == tl.load(targets + row)).to(tl.float32)
    grad = tl.load(outer + 4 * row) * (hit - probs)
    grad -= tl.load(outer + 4 * row + 1) * (probs * (log_probs + tl.load(found + 4 * row + 1)))
    if CAPS:
        grad *= 1 - (z / cap) * (z / cap)
    tl.store(places, grad, mask=columns < width)


class Head(ChunkedHead):
    def scores(self, temperature: float = 1.0) -> Scores:
        found = _Scores.apply(self.hidden, self.weight, self.bias, self.tempered(temperature))
        return Scores(found[:, 0], found[:, 1], found[:, 2].detach())

    def cross_entropy(self, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().cross_entropy(weights)
        return _CrossEntropy.apply(self.hidden, self.weight, self.bias, self, weights)

    def measured(self, rows: slice, logits: Tensor) -> Tensor:
        self._launch(measure, 1, logits, rows, found := logits.new_empty(len(logits), 4, dtype=torch.float32))
        if self.noted is not None:
            self.noted[rows] = found[:, 0]
        return found

    def gradient(self, rows: slice, logits: Tensor, found: Tensor, outer: Tensor) -> Tensor:
        self._launch(differentiate, triton.cdiv(logits.shape[1], TILE), logits, rows, found, outer.contiguous())
        return logits

    def _launch(self, kernel: Any, across: int, logits: Tensor, rows: slice, *tensors: Tensor) -> None:
        logit_transform = (
            float(self.logit_transform.scale),
            float(self.logit_transform.cap or 0),
            bool(self.logit_transform.cap),
        )
        launch(
            kernel, (len(logits), across), logits, self.targets[rows], *tensors, logits.shape[1], *logit_transform, TILE
        )


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head) -> Tensor:
        low = weight.to(hidden.dtype)
        ctx.head = head
        ctx.save_for_backward(found := torch.cat([head.measured(rows, head.raw(rows, low)) for rows in head.chunks()]))
        return found

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        head = ctx.head
        (found,) = ctx.saved_tensors
        grads = Gradients(ctx.head, ctx.needs_input_grad)
        for rows in head.chunks():
            grads.add(rows, head.gradient(rows, head.raw(rows, grads.low), found[rows], outer[rows]), None, 1)
        return *grads.handed(), None


class _CrossEntropy(EarlyGradients):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, scales: Tensor) -> Tensor:
        loss = scales.new_zeros(())
        grads = Gradients(head, ctx.needs_input_grad)
        outer = F.pad(scales[:, None] * -head.gain, (0, 3)).float()
        for rows in head.chunks():
            found = head.measured(rows, logits := head.raw(rows, grads.low))
            loss -= (scales[rows] * found[:, 0]).sum()
            grads.add(rows, head.gradient(rows, logits, found, outer[rows]), None, 1)
            del logits  # before the next chunk's are made
        ctx.grads = grads
        return loss
