"""The chunked head with its softmax in Triton.

The logits stay in the compute dtype, and are overwritten with their own gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.head import LogitTransform
from treadle.kernels.triton import launch
from treadle.kernels.two_pass_head import Softmax, TwoPassHead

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


def _statistics(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    stats = logits.new_empty(len(logits), 4, dtype=torch.float32)
    _launch(softmax_forward, 1, transform, logits, targets, stats)
    return stats


def _gradient(logits: Tensor, targets: Tensor, transform: LogitTransform, stats: Tensor, grad_stats: Tensor) -> Tensor:
    tiles_per_row = triton.cdiv(logits.shape[1], TILE)
    _launch(softmax_backward, tiles_per_row, transform, logits, targets, stats, grad_stats.contiguous())
    return logits


def _launch(kernel: Any, tiles_per_row: int, transform: LogitTransform, logits: Tensor, *tensors: Tensor) -> None:
    scale = float(transform.scale)
    cap = float(transform.cap or 0)
    grid = (len(logits), tiles_per_row)
    launch(kernel, grid, logits, *tensors, logits.shape[1], scale, cap, bool(cap), TILE)


SOFTMAX = Softmax(_statistics, _gradient)


@dataclass(frozen=True)
class TritonHead(TwoPassHead):
    """The chunked head with its softmax and the softmax's gradient in one kernel each."""

    softmax: Softmax = SOFTMAX
