"""Stand-ins for the scans of flash-linear-attention, mamba-ssm and causal-conv1d, which allocate as those do."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.attention import repeat_kv
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans import backends
from treadle.kernels.scans.convolution import convolve
from treadle.kernels.scans.libraries import FLA_CHUNK, MAMBA2_CHUNK
from treadle.kernels.scans.paths import TokenSlice
from treadle.models.mixers.packing import mixers_of
from treadle.models.stock import Model


def use_scan_stand_ins(model: Model, device_type: str) -> None:
    """Give each scan its library's stand-in, if the run would find that library on this machine."""
    for mixer in mixers_of(model).values():
        for scan in mixer.kernels:
            if backends.candidate(scan.operation, device_type) == "library":
                mixer.kernels[scan] = STAND_INS[scan.operation]


class _FakeKernel(torch.autograd.Function):
    """Saves its inputs and `saved` more bytes. Its output is like its first input."""

    @staticmethod
    def forward(ctx: Any, saved: int, scratch: int, *inputs: Tensor) -> Tensor:
        """`scratch` is the bytes that the forward pass frees again. The backward pass takes twice as many."""
        ctx.scratch = 2 * scratch
        ctx.save_for_backward(*inputs, inputs[0].new_empty(saved, dtype=torch.uint8))
        return _allocate(inputs[:1], scratch)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_allocate(ctx.saved_tensors[:-1], ctx.scratch)


def _allocate(like: Sequence[Tensor], scratch: int) -> list[Tensor]:
    _held_meanwhile = like[0].new_empty(scratch, dtype=torch.uint8)
    return [x.new_empty(x.shape) for x in like]


def _state_elements(value: Tensor, key_size: int, chunk: int) -> int:
    """Return the size of the states of all chunks."""
    return math.ceil(len(value) / chunk) * value[0].numel() * key_size


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, layout: AttentionLayout) -> Tensor:
    """It keeps scaled copies of the queries and keys, and each chunk's triangle (two with a decay for each channel)."""
    tokens, heads, _ = value.shape
    query, key = (repeat_kv(x, heads).clone() for x in (query, key))
    triangles = tokens * heads * FLA_CHUNK * (2 if g.shape[2] > 1 else 1)
    scratch = _state_elements(value, key.shape[2], FLA_CHUNK) + key.numel() + 2 * value.numel()
    inputs = (value.contiguous(), query, key, g.clone(), beta)
    return _FakeKernel.apply(triangles * value.itemsize, scratch * value.itemsize, *inputs)


def _mamba2_scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, layout: AttentionLayout) -> Tensor:
    """It keeps its output, and forms each chunk's state in fp32 and again in the compute dtype."""
    scratch = _state_elements(x, b.shape[2], MAMBA2_CHUNK) * (4 + x.itemsize)
    return _FakeKernel.apply(x.numel() * x.itemsize, scratch, x, dt, b, c, a, d)


def _mamba1_scan(x: Tensor, dt: Tensor, *others: Any) -> Tensor:
    """It keeps transposed copies of each sample, and their outputs are then joined."""
    return _FakeKernel.apply(0, x.numel() * x.itemsize, x.clone(), dt.clone(), *others[:-1])


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor, layout: AttentionLayout, silu: bool, own: TokenSlice
) -> Tensor:
    def on_row(row: Tensor) -> Tensor:
        return _FakeKernel.apply(0, 0, row, weight, bias)

    if layout.paths is None and own.ranks == 1:
        return on_row(x)
    return convolve(on_row, x, layout, weight.shape[1] - 1, own)


STAND_INS: dict[str, backends.Kernel] = {
    "convolution": _convolution,
    "delta rule": _delta_rule,
    "Mamba-2 scan": _mamba2_scan,
    "Mamba-1 scan": _mamba1_scan,
}
