"""A moment in 8 bits, with bitsandbytes' dynamic codes.

Blocks lie along the rows, and not along the flattened shard, so the state is the same on every layout.
"""

import dataclasses
import functools

import torch
from torch import Tensor

from treadle.parallel.shard import Shard
from treadle.runtime.errors import InputError
from treadle.runtime.extras import import_bitsandbytes

BLOCK = 64


def fits(shard: Shard) -> bool:
    """Vectors, and matrices whose rows are not whole blocks, stay in fp32."""
    if len(shard.whole) < 2 or shard.whole[-1] % BLOCK:
        return False
    if shard.local.shape[-1] % BLOCK:
        raise InputError(
            f"parallel.tensor: with optimizer.bits: 8, each rank's part of {shard.name} must be a "
            f"multiple of {BLOCK} wide. Lower parallel.tensor, or set optimizer.bits: 32"
        )
    return True


@functools.cache
def _codes(signed: bool, device: torch.device) -> Tensor:
    import_bitsandbytes()  # every Moment comes through here before it imports anything else
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed).to(device)


class Moment:
    def __init__(self, like: Tensor, signed: bool) -> None:
        self.table = _codes(signed, like.device)
        self.codes = torch.zeros_like(like, dtype=torch.uint8)
        self.scales = like.new_zeros(*like.shape[:-1], like.shape[-1] // BLOCK)

    def read(self) -> Tensor:
        from bitsandbytes.functional import dequantize_blockwise

        return dequantize_blockwise(self.codes, absmax=self.scales.flatten(), code=self.table, blocksize=BLOCK)

    def write(self, values: Tensor) -> None:
        from bitsandbytes.functional import quantize_blockwise

        self.codes, state = quantize_blockwise(values, self.table, blocksize=BLOCK)
        self.scales = state.absmax.view(self.scales.shape)

    def shards(self, kind: str, weight: Shard) -> list[Shard]:
        offset, whole = ((*sizes[:-1], sizes[-1] // BLOCK) for sizes in (weight.offset, weight.whole))
        scales = dataclasses.replace(
            weight.holding(f"{kind}_scales/{weight.name}", self.scales), offset=offset, whole=whole
        )
        return [weight.holding(f"{kind}_codes/{weight.name}", self.codes), scales]
