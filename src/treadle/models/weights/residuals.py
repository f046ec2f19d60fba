"""The base weights under a PiSSA, OLoRA or LoftQ adapter.

These methods move a part of each weight into the adapter. PEFT saves only the adapter, and takes that part out of the
base again whenever it loads one. Here that happens as the weight is read, so training, sampling and merging all see it.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.models.weights.adaptation import BaseChange
from treadle.models.weights.four_bit.selection import NF4_BLOCK
from treadle.models.weights.storage import TensorEntry
from treadle.runtime.extras import import_bitsandbytes, require

ALL = slice(None)


@dataclass(frozen=True, kw_only=True)
class Residual(TensorEntry):
    """A stored matrix that reads, in fp32, as what is left of it beside the adapter."""

    original: TensorEntry
    change: BaseChange
    transposed: bool  # stored as [inputs, outputs], as in GPT-2

    def read(self, region: tuple[slice, ...] = ()) -> Tensor:
        rows, columns = (*region, ALL, ALL)[:2]
        if self.transposed or self.shape[1] % NF4_BLOCK:  # quantisation blocks do not follow the stored rows
            whole = self._residual(self._whole(), ALL)
            return (whole.T if self.transposed else whole)[rows, columns]
        return self._residual(self.original.read((rows,)).float(), rows)[:, columns]

    def _residual(self, weight: Tensor, rows: slice) -> Tensor:
        left, right = self._factors
        residual = weight - left[rows] @ right
        return _quantised(residual, self.change.bits) if self.change.method == "loftq" else residual

    def _whole(self) -> Tensor:
        """Return the original weight as [outputs, inputs]."""
        weight = self.original.read().float()
        return weight.T if self.transposed else weight

    @functools.cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """Return the part that is taken out, as [outputs, rank] and [rank, inputs]."""
        weight = self._whole()
        change = self.change
        if change.method == "pissa":
            return _principal_part(weight, change.rank)
        if change.method == "olora":
            # The first columns of Q depend only on the first columns of the weight.
            basis = torch.linalg.qr(weight[:, : change.rank]).Q
            return change.scale * basis, basis.T @ weight
        left = weight.new_zeros(len(weight), 0)
        right = weight.new_zeros(0, weight.shape[1])
        for _ in range(change.iterations - 1):
            error = weight - _quantised(weight - left @ right, change.bits)
            left, right = _principal_part(error, change.rank)
        return left, right


def residual_of(entry: TensorEntry, change: BaseChange, transposed: bool) -> Residual:
    """Return an entry that reads as the stored matrix minus the adapter's first value."""
    return Residual(
        entry.file,
        entry.key,
        entry.shape,
        entry.dtype,
        entry.span,
        start=entry.start,
        original=entry,
        change=change,
        transposed=transposed,
    )


def original_of(entry: TensorEntry) -> TensorEntry:
    """Undo `residual_of`. Any other entry is returned as it is."""
    return entry.original if isinstance(entry, Residual) else entry


def _principal_part(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return two factors of the truncated SVD. The smaller Gram matrix gives it several times faster than an SVD."""
    if len(matrix) > matrix.shape[1]:
        left, right = _principal_part(matrix.T, rank)
        return right.T, left.T
    wide = matrix.double()
    basis = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -rank:]
    return basis.float(), (basis.T @ wide).float()


def _quantised(weight: Tensor, bits: int) -> Tensor:
    """Round a weight as LoftQ does: to nf4, or to int8 with a scale for each row."""
    require("bitsandbytes", "lora.init")
    import_bitsandbytes()
    from bitsandbytes import functional

    weight = weight.contiguous()
    if bits == 4:
        return functional.dequantize_4bit(*functional.quantize_4bit(weight, blocksize=NF4_BLOCK, quant_type="nf4"))
    codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
    return functional.int8_vectorwise_dequant(codes, scales)
