"""`beta * addend + alpha * left @ right` for a batch whose results are known to be symmetric.

The sum is formed inside the product: rounding the two apart gives Muon's iteration two to three times the error. Nor
may a factor stand in for its transpose: it is symmetric only to rounding, and the Gram iteration magnifies the rest.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.kernels import triton
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import choose

Product = Callable[..., Tensor]

STRIP = 144  # the fewest rows in a strip; with fewer, the products lose more speed than they save work
MOST_STRIPS = 8
TRITON_FROM = 1024  # rows; below it the library's whole product is as quick


def reference(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    if addend is None:
        return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=alpha)
    return torch.baddbmm(addend, left, right, beta=beta, alpha=alpha)


def strips(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    """Each strip of rows up to the diagonal, mirrored above it."""
    size = left.shape[1]
    if (count := min(size // STRIP, MOST_STRIPS)) < 2:
        return reference(left, right, addend, beta, alpha)
    out = left.new_empty(len(left), size, size)
    for start, end in itertools.pairwise([*(size * i // count // 16 * 16 for i in range(count)), size]):
        part = None if addend is None else addend[:, start:end, :end]
        out[:, start:end, :end] = strip = reference(left[:, start:end], right[:, :, :end], part, beta, alpha)
        out[:, :start, start:end] = strip[:, :, :start].mT
    return out


def tiles(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    from treadle.kernels.triton.symmetric import product

    return (product if left.shape[1] >= TRITON_FROM else reference)(left, right, addend, beta, alpha)


ENTRIES: dict[str, Product] = {"triton": tiles, "strips": strips, "reference": reference}


def trial(device: torch.device, dtype: torch.dtype) -> str | None:
    def products(product: Product, x: Tensor) -> list[Tensor]:
        square = product(x / 8, x.mT / 8)
        return [square, product(square, square, square, -3, 0.5)]

    entry, plain = (functools.partial(products, product) for product in (tiles, reference))
    return disagreement(entry, plain, [(1, TRITON_FROM + 8, 72)], device, dtype, backward=False)


def pick(wanted: str, device: torch.device, dtype: torch.dtype) -> str:
    obstacles = {
        "triton": triton.unsupported_reason(device, dtype) or functools.partial(trial, device, dtype),
        "strips": None if device.type == "cpu" else "it is for a CPU",
        "reference": None,
    }
    return choose("symmetric", wanted, obstacles)
