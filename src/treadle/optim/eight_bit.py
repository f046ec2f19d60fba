"""8-bit optimizer state, with bitsandbytes' blockwise dynamic quantisation.

Blocks lie along a matrix's rows, not along the flattened shard, so the state is the same in every parallel layout.
"""

import dataclasses
import functools

import torch
from torch import Tensor

from treadle.kernels.rounding import as_rows
from treadle.parallel.shard import Shard
from treadle.runtime.errors import InputError
from treadle.runtime.extras import import_bitsandbytes

BLOCK = 64


def fits(shard: Shard) -> bool:
    """Return whether a weight's state can be 8-bit.

    Vectors, and matrices whose rows are not whole blocks, stay fp32.
    """
    if len(shard.global_shape) < 2 or shard.global_shape[-1] % BLOCK:
        return False
    if shard.local.shape[-1] % BLOCK:
        raise InputError(
            f"parallel.tensor: with optimizer.bits: 8, each rank's part of {shard.name} must be a "
            f"multiple of {BLOCK} wide. Lower parallel.tensor, or set optimizer.bits: 32"
        )
    return True


@functools.cache
def _code_table(signed: bool, device: torch.device) -> Tensor:
    import_bitsandbytes()  # every `QuantisedState` calls this before it imports bitsandbytes itself
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed).to(device)


class QuantisedState:
    """One of AdamW's two state tensors for one weight: a byte for each element, and a scale for each block."""

    def __init__(self, like: Tensor, signed: bool) -> None:
        self.table = _code_table(signed, like.device)
        # A second moment never takes the code for 0. Were its first moment to survive the rounding, the next update
        # without a gradient, as of a rare token's row, would divide that by eps alone.
        self.lowest_code = 0 if signed else 1
        self.codes = torch.zeros_like(like, dtype=torch.uint8)
        self.scales = like.new_zeros(*like.shape[:-1], like.shape[-1] // BLOCK, dtype=torch.float32)

    def dequantise(self, rows: slice) -> Tensor:
        """Return some rows of the state in fp32. They are numbered as by `as_rows`."""
        from bitsandbytes.functional import dequantize_blockwise

        scales = as_rows(self.scales)[rows].flatten()
        return dequantize_blockwise(as_rows(self.codes)[rows], absmax=scales, code=self.table, blocksize=BLOCK)

    def quantise(self, rows: slice, values: Tensor) -> None:
        """Store these rows of the state."""
        from bitsandbytes.functional import quantize_blockwise

        codes, state = quantize_blockwise(values, self.table, blocksize=BLOCK)
        as_rows(self.codes)[rows] = codes.clamp_(min=self.lowest_code)
        as_rows(self.scales)[rows] = state.absmax.view(len(values), -1)

    def shards(self, kind: str, weight: Shard) -> list[Shard]:
        """Return the codes and the scales as shards for a checkpoint. `kind` is `exp_avg` or `exp_avg_sq`."""
        codes = weight.with_tensor(f"{kind}_codes/{weight.name}", self.codes)
        scales = weight.with_tensor(f"{kind}_scales/{weight.name}", self.scales)
        scales = dataclasses.replace(
            scales, offset=_in_blocks(weight.offset), global_shape=_in_blocks(weight.global_shape)
        )
        return [codes, scales]


def _in_blocks(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes[:-1], sizes[-1] // BLOCK)
