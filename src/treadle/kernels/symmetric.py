"""The symmetric slot: Muon's batched matmul, for results that are known to be symmetric.

    beta * addend + alpha * left @ right

The addition happens inside the matmul, because rounding the two terms separately gives the Newton-Schulz iteration two
to three times the error. An operand is never used in place of its transpose: it is symmetric only up to rounding, and
the Gram iteration magnifies the difference.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.kernels import triton
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import choose

Matmul = Callable[..., Tensor]

MIN_STRIP_ROWS = 144  # the fewest rows in a strip; narrower matmuls lose more speed than they save work
MAX_STRIPS = 8
MIN_TRITON_ROWS = 1024  # for smaller matrices, torch's full matmul is as fast


def reference(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    if addend is None:
        return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=alpha)
    return torch.baddbmm(addend, left, right, beta=beta, alpha=alpha)


def strips(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    """Compute the lower triangle in strips of rows, and mirror each strip above the diagonal."""
    size = left.shape[1]
    count = min(size // MIN_STRIP_ROWS, MAX_STRIPS)
    if count < 2:
        return reference(left, right, addend, beta, alpha)
    out = left.new_empty(len(left), size, size)
    starts = [size * i // count // 16 * 16 for i in range(count)]
    for start, end in itertools.pairwise([*starts, size]):
        part = None if addend is None else addend[:, start:end, :end]
        strip = reference(left[:, start:end], right[:, :, :end], part, beta, alpha)
        out[:, start:end, :end] = strip
        out[:, :start, start:end] = strip[:, :, :start].mT
    return out


def with_triton(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    from treadle.kernels.triton.symmetric import symmetric_matmul

    if left.shape[1] < MIN_TRITON_ROWS:
        return reference(left, right, addend, beta, alpha)
    return symmetric_matmul(left, right, addend, beta, alpha)


BACKENDS: dict[str, Matmul] = {"triton": with_triton, "strips": strips, "reference": reference}


def self_test(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare the Triton kernel with the reference, with and without an addend."""

    def outputs(matmul: Matmul, x: Tensor) -> list[Tensor]:
        square = matmul(x / 8, x.mT / 8)
        return [square, matmul(square, square, square, -3, 0.5)]

    backend = functools.partial(outputs, with_triton)
    expected = functools.partial(outputs, reference)
    return disagreement(backend, expected, [(1, MIN_TRITON_ROWS + 8, 72)], device, dtype, backward=False)


def choose_backend(wanted: str, device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the back end to use. `wanted` is a name or `auto`."""
    reasons = {
        "triton": triton.unsupported_reason(device, dtype) or functools.partial(self_test, device, dtype),
        "strips": None if device.type == "cpu" else "it is for a CPU",
        "reference": None,
    }
    return choose("symmetric", wanted, reasons)
