"""Matmuls with a packed matrix or a packed stack of experts. Both passes decode it, so no decoded weight is saved."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.experts import ExpertGroups, multiply_each
from treadle.kernels.four_bit.decoding import backend_of
from treadle.kernels.four_bit.layout import RowLayout

# The most of a stack that is decoded at once, unless one expert is larger. A CPU's should stay in its cache.
DECODED_BYTES = {"cpu": 2**22, "accelerator": 2**28}
COLUMN_MULTIPLE = 128  # of a slice of a stack, so that it fills the grouped matmul's tiles

_kernels: dict[str, tuple[RowLayout, str]] = {}


@functools.cache
def kernel_key(layout: RowLayout, backend: str) -> str:
    """Return the string that stands for a layout and its decoding back end, since an operator takes no objects."""
    key = f"{backend}-{hashlib.sha256(repr(layout).encode()).hexdigest()[:16]}"
    _kernels[key] = layout, backend
    return key


def layout_of(kernel: str) -> RowLayout:
    """Return the layout that a `kernel_key` stands for."""
    return _kernels[kernel][0]


def packed_matmul(rows: Tensor, packed: Tensor, kernel: str, groups: ExpertGroups | None = None) -> Tensor:
    """Return `rows @ weight.T`, where `kernel` is a `kernel_key`.

    `packed` is [outputs, bytes]. With `groups` it is [experts, outputs, bytes], and each row takes its expert's matrix.
    """
    if groups is None:
        return _PackedMatmul.apply(rows, packed, kernel, None, None)
    return _PackedMatmul.apply(rows, packed, kernel, groups.ends, groups.sizes)


def decoded_bytes(packed: Tensor, kernel: str, dtype: torch.dtype, device: torch.device) -> int:
    """Return the most bytes of decoded weights that a matmul with this weight holds on such a device."""
    matrix_bytes = packed.shape[-2] * layout_of(kernel).inputs * dtype.itemsize
    return matrix_bytes * min(packed.shape[:-2].numel(), _experts_at_once(matrix_bytes, device))


def _experts_at_once(matrix_bytes: int, device: torch.device) -> int:
    return max(1, DECODED_BYTES["cpu" if device.type == "cpu" else "accelerator"] // matrix_bytes)


def _matmul(
    rows: Tensor, packed: Tensor, kernel: str, ends: Tensor | None, sizes: list[int] | None, backward: bool
) -> Tensor:
    """Return `rows @ weight.T`, or `rows @ weight` if `backward`."""
    layout, backend = _kernels[kernel]
    result = _empty_result(rows, packed, kernel, ends, sizes, backward)
    if ends is None:
        _by_expert(rows, packed[None], layout, backend, [len(rows)], backward, result)
    elif sizes is None and _has_grouped_kernel(rows):
        _by_slice(rows.contiguous(), packed, layout, backend, ends, backward, result)
    else:
        sizes = sizes or ends.diff(prepend=ends.new_zeros(1)).tolist()
        _by_expert(rows, packed, layout, backend, sizes, backward, result)
    return result


def _has_grouped_kernel(rows: Tensor) -> bool:
    """Return whether a grouped matmul is one kernel. A GPU that has none always brings the groups' sizes."""
    return rows.is_cuda


def _empty_result(
    rows: Tensor, packed: Tensor, kernel: str, ends: Tensor | None, sizes: list[int] | None, backward: bool
) -> Tensor:
    return rows.new_empty(rows.shape[0], layout_of(kernel).inputs if backward else packed.shape[-2])


def _by_expert(
    rows: Tensor, packed: Tensor, layout: RowLayout, backend: str, sizes: list[int], backward: bool, result: Tensor
) -> None:
    """Decode the experts that have rows, a few at a time, and run one matmul for each."""
    decode = backend_of(backend)
    at_once = _experts_at_once(packed.shape[1] * layout.inputs * rows.itemsize, rows.device)
    inputs = rows.split(sizes)
    outputs = result.split(sizes)
    for experts in _busy_runs(sizes, at_once):
        weights = decode(packed[experts], layout, slice(0, layout.blocks), rows.dtype, None)
        multiply_each(inputs[experts], (weights if backward else weights.mT).unbind(), outputs[experts])
        del weights  # before the next are decoded


def _busy_runs(sizes: list[int], longest: int) -> Iterator[slice]:
    """Yield the runs of neighbouring experts that all have rows, cut to at most `longest` experts."""
    for busy, run in itertools.groupby(range(len(sizes)), lambda expert: sizes[expert] > 0):
        experts = list(run)
        if busy:
            for first in experts[::longest]:
                yield slice(first, min(first + longest, experts[-1] + 1))


def _by_slice(
    rows: Tensor, packed: Tensor, layout: RowLayout, backend: str, ends: Tensor, backward: bool, result: Tensor
) -> None:
    """Fill the result a few columns at a time, each by one grouped matmul with a slice of every expert.

    The host does not know which rows belong to which expert, and asking would make it wait for the device. So it
    cannot take some experts at a time. The decoding kernel reads `ends`, and skips the idle ones.
    """
    decode = backend_of(backend)
    columns = result.shape[1]
    multiple = math.lcm(COLUMN_MULTIPLE, layout.block)
    column_bytes = len(packed) * rows.shape[1] * rows.itemsize
    step = max(1, DECODED_BYTES["accelerator"] // column_bytes // multiple) * multiple
    for start in range(0, columns, step):
        stop = min(start + step, columns)
        if backward:
            weights = decode(packed, layout, slice(start // layout.block, stop // layout.block), rows.dtype, ends)
        else:
            weights = decode(packed[:, start:stop], layout, slice(0, layout.blocks), rows.dtype, ends).mT
        result[:, start:stop] = torch._grouped_mm(rows, weights, ends)
        del weights  # before the next are decoded


# This is one operator so that selective activation checkpointing saves its output and decodes nothing again, and so
# that the compiler cannot merge the two passes' decoding and save the result.
torch.library.define("treadle::packed_matmul", torch.library.infer_schema(_matmul, mutates_args=()))
torch.library.impl("treadle::packed_matmul", "CompositeExplicitAutograd", _matmul)
torch.library.register_fake("treadle::packed_matmul", _empty_result)
PACKED_MATMUL = torch.ops.treadle.packed_matmul.default


class _PackedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, packed: Tensor, kernel: str, ends: Tensor | None, sizes: list[int] | None
    ) -> Tensor:
        ctx.save_for_backward(packed, ends)
        ctx.kernel = kernel
        ctx.sizes = sizes
        return PACKED_MATMUL(rows, packed, kernel, ends, sizes, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        packed, ends = ctx.saved_tensors
        return PACKED_MATMUL(grad, packed, ctx.kernel, ends, ctx.sizes, True), None, None, None, None
