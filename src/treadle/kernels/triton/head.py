"""The chunked head with its softmax in Triton.

The logits stay in the compute dtype, and are overwritten with their own gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.chunked_head import ChunkedHead, EarlyGradients, HeadGradients
from treadle.kernels.head import Scores
from treadle.kernels.triton import launch

TILE = 8192


@triton.jit
def _transform(logits: tl.tensor, scale: float, cap: float, CAPS: tl.constexpr) -> tl.tensor:
    """Apply the `LogitTransform`, in fp32."""
    z = logits.to(tl.float32) * scale
    if CAPS:
        z = cap * (2 * tl.sigmoid(2 * z / cap) - 1)
    return tl.where(z < -1e30, -1e30, z)  # zero times -inf would be NaN


@triton.jit
def softmax_forward(
    logits: tl.tensor,
    targets: tl.tensor,
    stats: tl.tensor,  # [rows, 4]: the target's log-probability, entropy, whether the target is the arg-max, logsumexp
    width: tl.int64,
    scale: float,
    cap: float,
    CAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Compute one row's statistics with an online softmax."""
    row = tl.program_id(0).to(tl.int64)
    running_max = tl.full((), -1e30, tl.float32)
    argmax = tl.zeros((), tl.int64)
    exp_sum = tl.zeros((), tl.float32)  # sum(exp(z - running_max))
    weighted_sum = tl.zeros((), tl.float32)  # sum(z * exp(z - running_max))
    lanes = tl.arange(0, TILE)  # within a tile 32 bits are enough, and are faster to compare
    for start in range(0, width, TILE):
        in_bounds = lanes < tl.minimum(width - start, TILE).to(tl.int32)
        values = tl.load(logits + row * width + start + lanes, mask=in_bounds, other=0.0)
        z = tl.where(in_bounds, _transform(values, scale, cap, CAPS), -1e30)
        new_max = tl.max(z)
        argmax = tl.where(new_max > running_max, start + tl.min(tl.where(z == new_max, lanes, TILE)), argmax)
        new_max = tl.maximum(running_max, new_max)
        rescale = tl.exp(running_max - new_max)
        exps = tl.exp(z - new_max)
        exp_sum = exp_sum * rescale + tl.sum(exps)
        weighted_sum = weighted_sum * rescale + tl.sum(exps * z)
        running_max = new_max
    target = tl.load(targets + row)
    logsumexp = running_max + tl.log(exp_sum)
    tl.store(stats + 4 * row, _transform(tl.load(logits + row * width + target), scale, cap, CAPS) - logsumexp)
    tl.store(stats + 4 * row + 1, logsumexp - weighted_sum / exp_sum)
    tl.store(stats + 4 * row + 2, (argmax == target).to(tl.float32))
    tl.store(stats + 4 * row + 3, logsumexp)


@triton.jit
def softmax_backward(
    logits: tl.tensor,
    targets: tl.tensor,
    stats: tl.tensor,
    grad_stats: tl.tensor,  # [rows, 4]: the gradient of `stats`, of which only the first two columns are used
    width: tl.int64,
    scale: float,
    cap: float,
    CAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Overwrite one tile of a row's logits with their gradient."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)
    pointers = logits + row * width + columns
    z = _transform(tl.load(pointers, mask=columns < width, other=0.0), scale, cap, CAPS)
    log_probs = z - tl.load(stats + 4 * row + 3)
    probs = tl.exp(log_probs)
    one_hot = (columns == tl.load(targets + row)).to(tl.float32)
    grad = tl.load(grad_stats + 4 * row) * (one_hot - probs)
    grad -= tl.load(grad_stats + 4 * row + 1) * (probs * (log_probs + tl.load(stats + 4 * row + 1)))
    if CAPS:
        grad *= 1 - (z / cap) * (z / cap)
    tl.store(pointers, grad, mask=columns < width)


class TritonHead(ChunkedHead):
    """The chunked head with its softmax and the softmax's gradient in one kernel each."""

    def scores(self, temperature: float = 1.0) -> Scores:
        stats = _Scores.apply(self.hidden, self.weight, self.bias, self.with_temperature(temperature))
        return Scores(stats[:, 0], stats[:, 1], stats[:, 2].detach())

    def cross_entropy(self, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().cross_entropy(weights)
        return _CrossEntropy.apply(self.hidden, self.weight, self.bias, self, weights)

    def statistics(self, rows: slice, logits: Tensor) -> Tensor:
        """Return the statistics of a chunk's raw logits, [rows, 4]."""
        stats = logits.new_empty(len(logits), 4, dtype=torch.float32)
        self._launch(softmax_forward, 1, logits, rows, stats)
        if self.log_probs_out is not None:
            self.log_probs_out[rows] = stats[:, 0]
        return stats

    def gradient(self, rows: slice, logits: Tensor, stats: Tensor, grad_stats: Tensor) -> Tensor:
        """Overwrite a chunk's raw logits with their gradient, and return them."""
        self._launch(softmax_backward, triton.cdiv(logits.shape[1], TILE), logits, rows, stats, grad_stats.contiguous())
        return logits

    def _launch(self, kernel: Any, tiles_per_row: int, logits: Tensor, rows: slice, *tensors: Tensor) -> None:
        scale = float(self.logit_transform.scale)
        cap = float(self.logit_transform.cap or 0)
        grid = (len(logits), tiles_per_row)
        launch(kernel, grid, logits, self.targets[rows], *tensors, logits.shape[1], scale, cap, bool(cap), TILE)


class _Scores(torch.autograd.Function):
    """Per-target statistics. The backward pass recomputes each chunk's logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: TritonHead) -> Tensor:
        cast_weight = weight.to(hidden.dtype)
        ctx.head = head
        stats = torch.cat([head.statistics(rows, head.raw_logits(rows, cast_weight)) for rows in head.chunks()])
        ctx.save_for_backward(stats)
        return stats

    @staticmethod
    def backward(ctx: Any, grad_stats: Tensor) -> tuple[Tensor | None, ...]:
        head = ctx.head
        (stats,) = ctx.saved_tensors
        grads = HeadGradients(ctx.head, ctx.needs_input_grad)
        for rows in head.chunks():
            logits = head.raw_logits(rows, grads.cast_weight)
            grads.add(rows, head.gradient(rows, logits, stats[rows], grad_stats[rows]), None, 1)
            del logits  # free this chunk before the next is allocated
        return *grads.finish(), None


class _CrossEntropy(EarlyGradients):
    """Weighted cross-entropy, with each chunk's gradient computed in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: TritonHead, weights: Tensor
    ) -> Tensor:
        loss = weights.new_zeros(())
        grads = HeadGradients(head, ctx.needs_input_grad)
        grad_stats = F.pad(weights[:, None] * -head.gain, (0, 3)).float()
        for rows in head.chunks():
            logits = head.raw_logits(rows, grads.cast_weight)
            stats = head.statistics(rows, logits)
            loss -= (weights[rows] * stats[:, 0]).sum()
            grads.add(rows, head.gradient(rows, logits, stats, grad_stats[rows]), None, 1)
            del logits  # free this chunk before the next is allocated
        ctx.grads = grads
        return loss
