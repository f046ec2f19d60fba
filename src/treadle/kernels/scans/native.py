"""The native back ends of the scans and the convolution. Their C code is in `kernels/cpu/`, and computes in fp32."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.cpu import call, library
from treadle.kernels.cpu.buffers import empty
from treadle.kernels.cpu.elementwise import rms_norm
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans.chunks import chunks_of
from treadle.kernels.scans.convolution import convolve
from treadle.kernels.scans.paths import ALL_TOKENS, TokenSlice

BLOCK = 64  # as in blocks.h
MOST_UNIT_HEADS = 4  # that one thread runs in turn, summing the gradients of the queries and keys that they share
TOKENS_PER_SUM = 64  # that one thread sums into one partial gradient of a convolution's weights


def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, layout: AttentionLayout) -> Tensor:
    size = key.shape[2]
    # x / sqrt(sum(x^2) + eps) is an RMSNorm with eps / size and a weight of 1 / sqrt(size).
    query = rms_norm(query, torch.full((size,), 1 / size), 1e-6 / size)
    key = rms_norm(key, torch.full((size,), size**-0.5), 1e-6 / size)
    return _MatrixScan.apply(query, key, value, g.float(), beta.float(), torch.zeros(value.shape[1], 1), layout, True)


def mamba2_scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, layout: AttentionLayout) -> Tensor:
    return _MatrixScan.apply(c, b, x, dt * a, dt, d, layout, False)


def mamba1_scan(
    x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, layout: AttentionLayout
) -> Tensor:
    steps = F.softplus(dt.float() + dt_bias)
    return _ChannelScan.apply(*(tensor.flatten(1) for tensor in (x, steps, b, c)), a.T, d[:, 0], layout)[..., None]


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor, layout: AttentionLayout, silu: bool, own: TokenSlice = ALL_TOKENS
) -> Tensor:
    taps = weight.flip(1).T
    if layout.paths is None and own.ranks == 1:
        return _Convolution.apply(x, taps, bias, layout.lengths, silu)
    return convolve(lambda row: _Convolution.apply(row, taps, bias, [len(row)], silu), x, layout, len(taps) - 1, own)


def _dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _rows(x: Tensor) -> Tensor:
    """Return [tokens, ...] in fp32, with each token's numbers side by side. A slice of a projection needs no copy."""
    return x if x.dtype == torch.float32 and x[0].is_contiguous() else _dense(x)


class _Blocks:
    """A pack's blocks, as `Block` in blocks.h, and the bounds of its trees: the runs of blocks that share no state."""

    def __init__(self, layout: AttentionLayout) -> None:
        blocks = chunks_of(layout, BLOCK)
        followed = sorted({block.previous for block in blocks if block.previous is not None})
        places = {index: place for place, index in enumerate(followed)}
        rows = [
            (block.start, block.length, -1 if block.previous is None else block.previous, places.get(index, -1))
            for index, block in enumerate(blocks)
        ]
        bounds = [len(blocks)]
        earliest = len(blocks)  # the first block that any block from here on needs
        for index, block in reversed(list(enumerate(blocks))):
            earliest = min(earliest, index if block.previous is None else block.previous)
            if earliest == index:
                bounds.append(index)
        self.saved = len(followed)
        self.trees = len(bounds) - 1
        self.arguments = (torch.tensor(rows), torch.tensor(bounds[::-1]), self.trees)


class _MatrixScan(torch.autograd.Function):
    """The delta rule, or Mamba-2's scan without `corrects`. It saves the state after each block."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        skip: Tensor,
        layout: AttentionLayout,
        corrects: bool,
    ) -> Tensor:
        kernels = library("matrix_scan")
        ctx.blocks = _Blocks(layout)
        ctx.corrects = corrects
        given = (query, key, value, log_decay, beta, skip)
        inputs, sizes = _matrix_inputs(given, corrects)
        output = empty(inputs[0], *value.shape)
        errors = empty(output, value.numel() if corrects else 0)
        states = empty(output, ctx.blocks.saved, value.shape[1], key.shape[2], kernels.padded_size(value.shape[2]))
        call(kernels.matrix_scan_forward, *inputs, errors, states, output, sizes, *ctx.blocks.arguments)
        ctx.save_for_backward(*given, errors, states)
        return output.to(value.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *given, errors, states = ctx.saved_tensors
        inputs, sizes = _matrix_inputs(given, ctx.corrects)
        _, key, value, decay, beta, _ = inputs
        tokens, groups, size = key.shape
        units = value.shape[1] // groups // _unit_heads(key, value)  # in each group
        grad_query, grad_key = (key.new_zeros(tokens, groups, units, size) for _ in range(2))
        grad_value, grad_log, grad_beta, grad_skip = (empty(x, *x.shape) for x in (value, decay, beta, beta))
        grads = (grad_query, grad_key, grad_value, grad_log, grad_beta, grad_skip)
        backward = library("matrix_scan").matrix_scan_backward
        call(backward, *inputs, errors, states, _dense(grad), *grads, sizes, *ctx.blocks.arguments)
        grad_query, grad_key = (x.sum(2) if units > 1 else x.squeeze(2) for x in (grad_query, grad_key))
        return grad_query, grad_key, grad_value, grad_log, grad_beta, grad_skip.sum(0), None, None


def _matrix_inputs(given: Sequence[Tensor], corrects: bool) -> tuple[list[Tensor], Tensor]:
    """Return the inputs as matrix_scan.c takes them, and its `Sizes`."""
    query, key, value = map(_rows, given[:3])
    log_decay, beta, skip = map(_dense, given[3:])
    shape = (value.shape[1], key.shape[1], key.shape[2], value.shape[2], log_decay.shape[2])
    sizes = (*shape, int(corrects), _unit_heads(key, value), query.stride(0), key.stride(0), value.stride(0))
    return [query, key, value, log_decay.exp(), beta, skip], torch.tensor(sizes)


def _unit_heads(key: Tensor, value: Tensor) -> int:
    return math.gcd(value.shape[1] // key.shape[1], MOST_UNIT_HEADS)


class _ChannelScan(torch.autograd.Function):
    """Mamba-1's scan. It saves the state after each block."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, rates: Tensor, skip: Tensor, layout: AttentionLayout
    ) -> Tensor:
        ctx.blocks = _Blocks(layout)
        given = (x, dt, b, c, rates, skip)
        inputs = list(map(_dense, given))
        size, channels = rates.shape
        output = empty(inputs[0], *x.shape)
        states = empty(output, ctx.blocks.saved, size, channels)
        forward = library("channel_scan").channel_scan_forward
        call(forward, *inputs, states, output, channels, size, *ctx.blocks.arguments)
        ctx.save_for_backward(*given, states)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels = library("channel_scan")
        saved = list(map(_dense, ctx.saved_tensors))
        x, _, b, _, rates, _, states = saved
        grad = _dense(grad)
        size, channels = rates.shape
        grad_x, grad_dt = (empty(x, *x.shape) for _ in range(2))
        grad_b, grad_c = (empty(b, math.ceil(channels / kernels.panel_size()), *b.shape) for _ in range(2))
        grad_rates = rates.new_zeros(ctx.blocks.trees, size, channels)
        grads = (grad_x, grad_dt, grad_b, grad_c, grad_rates, torch.zeros_like(states))
        call(kernels.channel_scan_backward, *saved, grad, *grads, len(x), channels, size, *ctx.blocks.arguments)
        return grad_x, grad_dt, grad_b.sum(0), grad_c.sum(0), grad_rates.sum(0), (grad * x).sum(0), None


class _Convolution(torch.autograd.Function):
    """The convolution of samples that lie end to end, with its SiLU. It saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor, lengths: Sequence[int], silu: bool) -> Tensor:
        ctx.save_for_backward(x, taps, bias)
        ctx.earlier = torch.cat([torch.arange(length) for length in lengths])
        ctx.silu = silu
        rows = _rows(x)
        output = empty(rows, *x.shape)
        sizes = (len(x), rows.stride(0), x.shape[1], len(taps), int(silu))
        call(library("convolution").convolution_forward, rows, _dense(taps), _dense(bias), ctx.earlier, output, *sizes)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, bias = ctx.saved_tensors
        rows = _rows(x)
        grad_x = empty(rows, *x.shape)
        partial_sums = rows.new_zeros(math.ceil(len(x) / TOKENS_PER_SUM), len(taps) + 1, x.shape[1])
        inputs = (rows, _dense(taps), _dense(bias), ctx.earlier, _dense(grad))
        sizes = (TOKENS_PER_SUM, len(x), rows.stride(0), x.shape[1], len(taps), int(ctx.silu))
        call(library("convolution").convolution_backward, *inputs, grad_x, partial_sums, *sizes)
        sums = partial_sums.sum(0)
        return grad_x, sums[:-1], sums[-1], None, None
